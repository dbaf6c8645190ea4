# Builds one program three ways into OUT, with the unpatched SDK in SGX_SDK. SGX_RUNTIME is the
# folder of libsgx_urts.so.2, if that is not where the loader looks.
TARGET := $(abspath ../../target)
OUT ?= $(TARGET)/bench/intel
NSGX ?= $(TARGET)/release/nsgx

ifeq ($(wildcard $(SGX_SDK)/include/sgx_urts.h),)
$(error SGX_SDK should name the folder of Intel's SDK)
endif

FLAGS := -Wall -Wextra -Werror -O2 -I$(OUT) -I$(SGX_SDK)/include
# The guest may not see the SDK, so the libraries are copied beside the programs.
LIBRARIES := $(wildcard $(SGX_SDK)/lib64/libsgx_*_sim.so \
	$(SGX_RUNTIME:%=%/libsgx_urts.so.2) $(SGX_RUNTIME:%=%/libsgx_enclave_common.so.1))
PROGRAMS := $(OUT)/stock $(OUT)/patched $(OUT)/simulation

.DELETE_ON_ERROR:
.PHONY: all always
all: $(PROGRAMS) $(OUT)/enclave.signed.so $(OUT)/enclave_sim.signed.so

# Everything is built again when the SDK is another one.
$(OUT)/libraries: always
	mkdir -p $(@D)
	cksum $(LIBRARIES) | cmp -s - $@ || \
		{ rm -rf $(OUT)/lib && install -Dt $(OUT)/lib $(LIBRARIES) && cksum $(LIBRARIES) >$@; }

$(OUT)/calls_t.c $(OUT)/calls_u.c &: calls.edl $(OUT)/libraries
	$(SGX_SDK)/bin/x64/sgx_edger8r --search-path $(SGX_SDK)/include \
		--trusted-dir $(OUT) --untrusted-dir $(OUT) $<

$(OUT)/sdk/nsgx-patch.toml: $(NSGX) $(TARGET)/lib/nsgx/sdk/lib/libnsgx_entry.a $(OUT)/libraries
	rm -rf $(@D)
	$(NSGX) sdk patch $(SGX_SDK) -o $(@D) >/dev/null

SDK := $(SGX_SDK)
$(OUT)/patched: private SDK := $(OUT)/sdk
$(OUT)/patched: $(OUT)/sdk/nsgx-patch.toml
$(OUT)/simulation $(OUT)/enclave_sim.so: private SIM := _sim

$(PROGRAMS): app.c $(OUT)/calls_u.c ../meter/meter.c $(wildcard ../meter/*.h)
	$(CC) $(FLAGS) -I../meter -DKIND='"$(@F)"' -DENCLAVE='"enclave$(SIM).signed.so"' -o $@ \
		$(filter %.c,$^) -L$(SDK)/lib64 -Wl,--whole-archive -lsgx_uswitchless \
		-Wl,--no-whole-archive -lsgx_urts$(SIM) -lstdc++ -pthread \
		-Wl,-rpath-link,$(OUT)/lib,--disable-new-dtags,-rpath,'$$ORIGIN/lib'

$(OUT)/enclave.so $(OUT)/enclave_sim.so: enclave.c $(OUT)/calls_t.c
	$(CC) $(FLAGS) -nostdinc -ffreestanding -fpie -fvisibility=hidden -fstack-protector-strong \
		-I$(SGX_SDK)/include/tlibc -o $@ $^ -nostdlib -L$(SGX_SDK)/lib64 \
		-Wl,--no-undefined,-Bstatic,-Bsymbolic,-pie,-eenclave_entry,--export-dynamic \
		-Wl,--defsym,__ImageBase=0,--gc-sections,-z,noexecstack \
		-Wl,--whole-archive -lsgx_tswitchless -lsgx_trts$(SIM) -Wl,--no-whole-archive \
		-Wl,--start-group -lsgx_tstdc -lsgx_tcrypto -lsgx_tservice$(SIM) -Wl,--end-group

$(OUT)/%.signed.so: $(OUT)/%.so enclave.xml $(OUT)/signer.pem
	$(SGX_SDK)/bin/x64/sgx_sign sign -key $(OUT)/signer.pem -config enclave.xml -enclave $< \
		-out $@ >$@.log 2>&1 || { cat $@.log >&2; false; }

$(OUT)/signer.pem: | $(OUT)/libraries
	openssl genrsa -3 -out $@ 3072
