# Builds `micro` into OUT, with the loader and the enclave of the guest's checks.
TARGET := $(abspath ../../target)
OUT ?= $(TARGET)/bench/micro
GUEST := ../../tests/guest
SDK := ../../sdk-patches
DRIVER := ../../guest-driver

SOURCES := $(wildcard *.c *.S) meter.c aesm.c check.c loader.c random.c enter.S embedded.S
HEADERS := $(wildcard *.h ../meter/*.h $(GUEST)/checks/*.h $(GUEST)/enclave/*.h $(SDK)/quote/*.h \
	$(DRIVER)/uapi/*.h)
vpath %.c ../meter $(GUEST)/checks $(SDK)/quote
vpath %.S $(GUEST)/checks

.DELETE_ON_ERROR:
$(OUT)/micro: $(SOURCES:%=$(OUT)/objects/%.o)
	$(CC) -o $@ $^ -pthread -lcrypto -z noexecstack

$(OUT)/objects/%.o: % $(HEADERS)
	mkdir -p $(@D)
	$(CC) -Wall -Wextra -Werror -O2 -g -D_GNU_SOURCE -I../meter -I$(GUEST) -I$(SDK) -I$(DRIVER) \
		-Wa,-I$(OUT) -c -o $@ $<

$(OUT)/objects/embedded.S.o: $(OUT)/enclave.bin $(OUT)/signer.pem

$(OUT)/enclave.bin: $(wildcard $(GUEST)/enclave/*)
$(OUT)/enclave.bin $(OUT)/signer.pem:
	$(MAKE) -C $(GUEST) OUT=$(OUT) $@
