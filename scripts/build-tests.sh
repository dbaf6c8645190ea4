#!/bin/bash
# Gets the tools of the lints and builds the programs that tests run in a guest, after `make`.
# With arguments it builds only those parts, and not the examples or the bindings.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

build_guest() {
    say "Building the guest's checks"
    make -s -j"$(nproc)" -C tests/guest
}

build_micro() {
    say "Building the micro benchmarks"
    make -s -j"$(nproc)" -C bench/micro OUT="$TARGET/tests/micro"
}

test_enclave() {
    local built=$EXAMPLES_BUILD/x86_64-fortanix-unknown-sgx/release/$1
    say "Building the enclave $1"
    CARGO_TARGET_DIR=$EXAMPLES_BUILD enclave_cargo build --locked --release \
        --manifest-path "tests/$1/Cargo.toml"
    "$TARGET/fortanix/bin/ftxsgx-elf2sgxs" "$built" --heap-size 0x20000 --stack-size 0x20000 \
        --threads 1 --output "$built.sgxs"
    publish "$built.sgxs" "$TARGET/tests/$1.sgxs"
}

build_sealer() { test_enclave sealer; }
build_spinner() { test_enclave spinner; }

build_hostile() {
    local built=$TARGET/x86_64-unknown-none/firmware/nsgx-hostile
    say "Building the hostile guest"
    build_firmware nsgx-hostile
    objcopy -O binary "$built" "$built.bin"
    publish "$built.bin" "$TARGET/tests/hostile.bin"
}

build_second-monitor() {
    say "Building a second monitor, with another launch digest"
    lock monitor
    build_firmware nsgx-monitor --config profile.firmware.package.nsgx-monitor.opt-level=2
    publish "$TARGET/x86_64-unknown-none/firmware/nsgx-monitor" "$TARGET/tests/rebuilt/monitor.elf"
}

# install_optional NAME=VERSION FOLDER FILE: for what no Debian release has. Without it, its test is skipped.
install_optional() {
    if [[ ! -e $TARGET/tools/$2/$3 ]] && command -v micromamba >/dev/null; then
        say "Installing $1"
        conda_install "$1" "$TARGET/tools/$2"
    fi
}

scripts/install-tools.sh test
scripts/fetch-guest.sh test
if (($# == 0)); then
    scripts/build-examples.sh
    scripts/build-bindings.sh
    install_optional vault=2.0.1 vault bin/vault
    install_optional sysroot_linux-64=2.17 old-glibc x86_64-conda-linux-gnu
    say "Building the apps benchmarks, to see that they link"
    make -s -j"$(nproc)" -C bench/apps
    # Their tests call cargo themselves, and should not have to wait for it.
    tests/sdk/fortanix/cargo.sh build
    tests/sdk/fortanix/cargo.sh test --no-run
fi
build_parts 'guest micro sealer spinner hostile second-monitor' "$@"
