# Builds what the tests run in the guest, into OUT:
#   checks, enclave.elf   our own checks, and their enclave with its symbols
#   {probe,leftovers}.ko  for the kernel whose headers are in KDIR
#   modules/              stock modules that the checks load, from MODULES
#   selftests/            Linux's SGX selftests, unmodified, from LINUX_SOURCE
TARGET := $(abspath ../../target)
OUT ?= $(TARGET)/tests/guest
KDIR ?= $(TARGET)/linux/build
MODULES ?= $(TARGET)/linux/modules
LINUX_SOURCE ?= $(TARGET)/linux/source

WARNINGS := -Wall -Wextra -Werror
HEADERS := $(wildcard checks/*.h enclave/*.h) ../../guest-driver/uapi/nsgx.h
OBJECTS := $(patsubst checks/%,$(OUT)/objects/%.o,$(wildcard checks/*.c checks/*.S))

.DELETE_ON_ERROR:
.PHONY: all probe
all: probe $(OUT)/checks $(OUT)/enclave.gdb $(OUT)/selftests/test_sgx
all: $(patsubst %,$(OUT)/modules/%.ko,brd loop sev-guest)
probe: $(OUT)/probe.ko

$(OUT)/probe.ko: $(wildcard probe/* ../../guest-driver/*.h) $(KDIR)/Module.symvers
	mkdir -p $(OUT)/probe
	cp $(filter-out %.symvers,$^) $(OUT)/probe
	$(MAKE) -C $(KDIR) M=$(OUT)/probe modules
	cp $(OUT)/probe/*.ko $(OUT)

$(OUT)/modules/%.ko: $(KDIR)/Module.symvers
	mkdir -p $(@D)
	xz -dc "$$(find $(MODULES)/ -name $*.ko.xz)" >$@

$(OUT)/selftests/test_sgx: $(LINUX_SOURCE)/tools/testing/selftests/sgx/main.c
	mkdir -p $(@D)
	$(MAKE) -C $(<D) OUTPUT=$(@D)

$(OUT)/enclave.elf: enclave/entry.S enclave/enclave.c enclave/enclave.lds enclave/enclave.h
	mkdir -p $(@D)
	$(CC) $(WARNINGS) -O1 -g -ffreestanding -fPIE -fvisibility=hidden -fno-stack-protector \
		-fno-jump-tables -fcf-protection=none -mgeneral-regs-only -nostdlib -static \
		-Wl,-T,enclave/enclave.lds,--build-id=none -o $@ $(filter %.S %.c,$^)

$(OUT)/enclave.bin: $(OUT)/enclave.elf
	objcopy -O binary $< $@

$(OUT)/enclave.gdb: enclave/enclave.gdb
	install -Dm644 $< $@

$(OUT)/signer.pem:
	mkdir -p $(@D)
	openssl genpkey -quiet -algorithm RSA -pkeyopt bits:3072 -pkeyopt e:3 -out $@

$(OUT)/objects/embedded.S.o: $(OUT)/enclave.bin $(OUT)/signer.pem

$(OUT)/objects/%.o: checks/% $(HEADERS)
	mkdir -p $(@D)
	$(CC) $(WARNINGS) -O1 -g -D_GNU_SOURCE -I. -I../../guest-driver -Wa,-I$(OUT) -c -o $@ $<

$(OUT)/checks: $(OBJECTS)
	$(CC) -o $@ $^ -pthread -lcrypto -z noexecstack
