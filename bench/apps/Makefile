# Builds the apps suite into OUT: one image with every workload, and the harness that loads it.
ROOT := $(abspath ../..)
OUT ?= $(ROOT)/target/bench/apps
BUILD ?= $(ROOT)/target/bench-build/apps
CHECKS := $(ROOT)/tests/guest/checks

WARNINGS := -Wall -Wextra -Werror
# An enclave has no thread pointer to find a canary by, and no C library to fortify.
IMAGE_FLAGS := -O2 -fPIE -fvisibility=hidden -fno-stack-protector -U_FORTIFY_SOURCE -fno-math-errno \
	-fcf-protection=none -ffunction-sections -fdata-sections
# GCC would call calloc and sincos in their place.
NO_BUILTINS := -fno-builtin-malloc -fno-builtin-sin -fno-builtin-cos
SQLITE_FLAGS := -DSQLITE_OS_OTHER -DSQLITE_THREADSAFE=0 -DSQLITE_TEMP_STORE=3 -DSQLITE_OMIT_WAL \
	-DSQLITE_DEFAULT_MEMSTATUS=0 -DSQLITE_OMIT_LOAD_EXTENSION -DSQLITE_OMIT_LOCALTIME -DSQLITE_OMIT_JSON
HEADERS := $(wildcard *.h image/*.h harness/*.h $(CHECKS)/*.h ../meter/*.h)
RUST := $(BUILD)/rust/release/libbench_apps.a
IMAGE := $(patsubst %,$(BUILD)/%.o,$(wildcard image/*.c image/*.S))
HARNESS := $(wildcard harness/*.c harness/*.S) ../meter/meter.c \
	$(addprefix $(CHECKS)/,check.c loader.c enter.S embedded.S) $(ROOT)/target/lib/nsgx/sdk/lib/libnsgx_entry.a

.DELETE_ON_ERROR:
.PHONY: all
all: $(OUT)/apps $(OUT)/ecdsa.crt $(OUT)/rsa.crt

$(RUST): $(wildcard rust/Cargo.* rust/src/*.rs)
	CFLAGS=-fno-stack-protector cargo build -q --locked --release --manifest-path rust/Cargo.toml \
		--target-dir $(BUILD)/rust
	touch $@

$(BUILD)/sqlite3.c: rust/Cargo.lock
	mkdir -p $(@D)
	crate=$$(cargo metadata -q --locked --format-version 1 --manifest-path rust/Cargo.toml | \
		grep -o '/[^"]*/libsqlite3-sys-[^/"]*/' | head -n 1) && cp "$$crate"sqlite3/sqlite3.[ch] $(@D)

$(BUILD)/sqlite3.o: $(BUILD)/sqlite3.c
	$(CC) $(IMAGE_FLAGS) $(SQLITE_FLAGS) -c -o $@ $<

$(BUILD)/image/ycsb.c.o: $(BUILD)/sqlite3.c
# It must not turn its own loops into calls to itself.
$(BUILD)/image/libc.c.o: IMAGE_FLAGS += -ffreestanding -fno-tree-loop-distribute-patterns -mavx2 -mrdrnd

$(BUILD)/image/%.o: image/% $(HEADERS)
	mkdir -p $(@D)
	$(CC) $(WARNINGS) $(IMAGE_FLAGS) $(NO_BUILTINS) -I. -isystem $(BUILD) -c -o $@ $<

$(BUILD)/image.elf: image/image.lds $(BUILD)/sqlite3.o $(RUST) $(IMAGE)
	$(CC) -nostdlib -static-pie -Wl,-T,$<,--gc-sections,--build-id=none,-z,noexecstack -o $@ \
		$(IMAGE) $(BUILD)/sqlite3.o $(RUST)

$(BUILD)/enclave.bin: $(BUILD)/image.elf
	objcopy -O binary $< $@

$(BUILD)/signer.pem:
	$(MAKE) -C $(CHECKS)/.. OUT=$(BUILD) $@

$(OUT)/apps: $(HARNESS) $(HEADERS) $(BUILD)/enclave.bin $(BUILD)/signer.pem
	mkdir -p $(@D)
	$(CC) $(WARNINGS) -O2 -D_GNU_SOURCE -I. -I../meter -I$(CHECKS) -I$(CHECKS)/.. \
		-Wa,-I$(BUILD) -o $@ $(HARNESS) -pthread -lcrypto

KEY_ecdsa := -algorithm EC -pkeyopt group:P-256
KEY_rsa := -algorithm RSA -pkeyopt bits:2048

$(OUT)/%.crt:
	mkdir -p $(@D)
	openssl genpkey -quiet $(KEY_$*) -outform DER -out $(OUT)/$*.key
	openssl req -x509 -key $(OUT)/$*.key -subj /CN=localhost -days 365 -outform DER -out $@ \
		-addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE
