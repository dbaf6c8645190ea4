PREFIX ?= /usr/local
# For `make test` and `make bench`: emulator or snp, and the QEMU for snp.
PLATFORM = emulator
QEMU = qemu-system-x86_64
# For the tests' VMs that don't choose: off or always.
ifdef RESIDENTS
export NSGX_TEST_RESIDENTS = $(RESIDENTS)
endif

.PHONY: all bindings demo test bench soak fuzz guards miri test-files test-crowd test-gramine test-packages test-cluster deb images install

all:
	@scripts/install-tools.sh
	@scripts/fetch-guest.sh
	@scripts/build.sh

demo: all
	@scripts/build-examples.sh key-vault
	@$(MAKE) -s -C tests/guest probe
	@scripts/demo.sh

# The verifier's Python wheel and npm package.
bindings:
	@scripts/install-tools.sh
	@scripts/build-bindings.sh

test: all
ifneq ($(PLATFORM),emulator)
	@target/release/nsgx doctor --platform "$(PLATFORM)" --qemu "$(QEMU)"
endif
	@scripts/build-tests.sh
	@scripts/lint.sh
	@scripts/fuzz.sh
	@NSGX_TEST_PLATFORM="$(PLATFORM)" NSGX_TEST_QEMU="$$(realpath -sq "$$(command -v "$(QEMU)")")" \
		scripts/test.sh

# With SGX_SDK or GRAMINE set, Intel's SDK or Gramine is measured too.
bench: all
ifneq ($(PLATFORM),emulator)
	@target/release/nsgx doctor --platform "$(PLATFORM)" --qemu "$(QEMU)"
endif
	@scripts/bench.sh --platform "$(PLATFORM)" --qemu "$(QEMU)"

soak: all
	@scripts/build-tests.sh
	@NSGX_SECONDS=1800 NEXTEST_PROFILE=slow scripts/test.sh --test stress soak

fuzz:
	@scripts/install-tools.sh
	@scripts/fuzz.sh 900

guards: all
	@scripts/build-tests.sh
	@scripts/guards.sh

miri:
	@scripts/install-tools.sh
	@scripts/miri.sh

# Outside suites for shared folders, and 100,000 files.
test-files: all
	@scripts/build-tests.sh
	@scripts/test-files.sh

# 10,000 clients that each download from a port.
test-crowd: all
	@scripts/build-tests.sh
	@scripts/test.sh --test run_ports -- --ignored

# Gramine's own suites, if GRAMINE and GRAMINE_SOURCE name a build of it. One VM takes 15 GiB.
test-gramine: all
	@scripts/build-tests.sh
	@NEXTEST_TEST_THREADS=1 scripts/test.sh --test gramine -- --ignored

# The tests that need root, a Debian disk or a second build.
test-packages: deb
	@scripts/build-tests.sh
	@tests/packages/prepare.sh
	@scripts/test.sh --test packages -- --ignored

# A control plane and two nodes, in a network namespace of their own. It needs root, Go and micromamba.
test-cluster: deb images
	@scripts/build-tests.sh
	@tests/cluster/prepare.sh
	@tests/cluster/run.sh

deb: all
	@packaging/deb.sh

# The OCI images of `nsgx node` and `nsgx serve`.
images: all
	@packaging/images.sh

# `sudo make install` takes what `make` built: root may have no Rust, and should not own target/.
install: $(if $(SUDO_USER),,all)
	@scripts/install.sh "$(DESTDIR)$(PREFIX)"
