# Our checks of Intel's SDK, built with the one in SGX_SDK. CHECKOUT is nsgx's.
OURS := $(CHECKOUT)/target/lib/nsgx/sdk
FLAGS := -O0 -g -Wall -Wextra -I$(SGX_SDK)/include
INSIDE := $(FLAGS) -nostdinc -fpie -fvisibility=hidden -I$(SGX_SDK)/include/tlibc

.PHONY: all
all: app enclave.signed.so

features_t.c features_u.c &: features.edl
	sgx_edger8r --search-path $(SGX_SDK)/include $<

app: app.c features_u.c
	$(CC) $(FLAGS) -o $@ $^ -L$(SGX_SDK)/lib64 -lsgx_urts -lsgx_uprotected_fs -lstdc++

features_t.o: features_t.c
	$(CC) $(INSIDE) -c $<

enclave.so: enclave.cpp features_t.o
	$(CXX) -I$(OURS)/include $(INSIDE) -std=c++14 -nostdinc++ -I$(SGX_SDK)/include/libcxx -o $@ $^ -nostdlib \
		-Wa,-I$(CHECKOUT)/tests/fixtures -L$(OURS)/lib -lnsgx_tverify \
		-L$(SGX_SDK)/lib64 -Wl,--no-undefined,-Bstatic,-Bsymbolic,-pie,-eenclave_entry \
		-Wl,--export-dynamic,--defsym,__ImageBase=0,--gc-sections \
		-Wl,--whole-archive -lsgx_trts -Wl,--no-whole-archive -Wl,--start-group -lsgx_tstdc \
		-lsgx_tcxx -lsgx_pthread -lsgx_tprotected_fs -lsgx_tcrypto -lsgx_tservice -Wl,--end-group

enclave.signed.so: enclave.so enclave.xml
	openssl genrsa -3 -out key.pem 3072
	sgx_sign sign -key key.pem -config enclave.xml -enclave $< -out $@
