# Builds the libraries that `nsgx sdk patch` lays over an SDK, into OUT/lib and OUT/include.
# VERIFIER and TRUSTED are what cargo built from attestation/c, and HELPER from secrets/helper.
TARGET := $(abspath ../target)
OUT ?= $(TARGET)/lib/nsgx/sdk
OBJECTS ?= $(TARGET)/sdk-patches
VERIFIER ?= $(TARGET)/release/libnsgx_verify.a
TRUSTED ?= $(TARGET)/x86_64-unknown-none/portable/libnsgx_verify.a
HELPER ?= $(TARGET)/release/nsgx-secrets

# musl lacks the functions of _FORTIFY_SOURCE.
FLAGS := -O2 -Wall -Wextra -Werror -fPIC -fvisibility=hidden -fstack-protector-strong \
	-fcf-protection=none -D_GNU_SOURCE -U_FORTIFY_SOURCE -I../guest-driver -I../attestation/c/include
HEADERS := $(wildcard entry/*.h quote/*.h) ../guest-driver/uapi/nsgx.h \
	../attestation/c/include/nsgx_verify.h
ENTRY := $(addprefix $(OBJECTS)/entry/,desk.c.o enter.S.o layout.c.o vdso.c.o)
VERSIONED := libsgx_dcap_ql.so libsgx_dcap_quoteverify.so libnsgx_verify.so
# The libraries go into images that may have musl or an old glibc. So they are linked against an empty
# C library, and ask for no symbol's version. A first link finds what is missing. They can't ask for libdl and
# libpthread, which a small image with a new glibc lacks. With an old one, an SGX runtime has loaded those.
NAMES := $(OBJECTS)/names/libc.so.6
LINK = $(CC) -shared -Wl,-soname,$(@F),-z,now,-z,noexecstack -o $@ $(filter-out $(NAMES),$^) $(LIBRARY_FLAGS)
SHARE = mkdir -p $(@D) && $(LINK) -Wl,-z,defs && $(LINK) -nodefaultlibs -lgcc -Wl,--no-as-needed $(NAMES)

.PHONY: all
all: $(addprefix $(OUT)/lib/,libnsgx_entry.so libnsgx_entry.a libnsgx_vendor.so $(VERSIONED)) \
	$(OUT)/lib/libdcap_quoteprov.so $(OUT)/lib/libnsgx_tverify.a $(OUT)/bin/nsgx-secrets \
	$(OUT)/include/nsgx_verify.h $(OUT)/include/sgx_dcap_ql_wrapper.h

$(OBJECTS)/%.o: % $(HEADERS)
	mkdir -p $(@D)
	$(CC) $(FLAGS) -c -o $@ $<

$(OBJECTS)/names/%:
	mkdir -p $(@D)
	$(CC) -shared -nostdlib -Wl,-soname,$* -o $@ -xc /dev/null

$(addprefix $(OUT)/lib/,libnsgx_entry.so libnsgx_vendor.so libdcap_quoteprov.so $(VERSIONED:=.1)): $(NAMES)

$(OUT)/lib/libnsgx_entry.so: $(ENTRY) $(OBJECTS)/entry/by_name.c.o
	$(SHARE)

$(OUT)/lib/libnsgx_entry.a: $(ENTRY)
	mkdir -p $(@D)
	$(AR) rcsD $@ $^

$(OUT)/lib/libnsgx_vendor.so: $(OBJECTS)/vendor.c.o
	$(SHARE)

$(OUT)/lib/libsgx_dcap_ql.so.1: $(OBJECTS)/quote/generate.c.o $(OBJECTS)/quote/aesm.c.o
	$(SHARE)

$(OUT)/lib/libsgx_dcap_quoteverify.so.1: private LIBRARY_FLAGS = -Wl,-rpath,'$$ORIGIN'
$(OUT)/lib/libsgx_dcap_quoteverify.so.1: $(OBJECTS)/quote/verify.c.o $(OBJECTS)/quote/intel.c.o \
		$(OBJECTS)/quote/configure.c.o $(OBJECTS)/portable.c.o $(OUT)/lib/libnsgx_verify.so.1
	$(SHARE)

# It has no version, so that Intel's libraries still find their own provider first.
$(OUT)/lib/libdcap_quoteprov.so: LIBRARY_FLAGS = -Wl,-Bsymbolic
$(OUT)/lib/libdcap_quoteprov.so: $(OBJECTS)/quote/provider.c.o
	$(SHARE)

# One object that shows only the header's functions: Rust's own, such as memcpy, would clash with the SDK's.
$(OBJECTS)/error.c.o: FLAGS += -fno-PIC -fpie
$(OUT)/lib/libnsgx_tverify.a: $(OBJECTS)/error.c.o $(TRUSTED)
	$(LD) -r --gc-sections -S -z noexecstack -o $(OBJECTS)/tverify.o $^ \
		$$(nm -g --defined-only $^ 2>/dev/null | sed -n 's/.* T nsgx_/-u nsgx_/p')
	objcopy -w -G 'nsgx_*' -R .llvmbc -R .llvmcmd $(OBJECTS)/tverify.o
	mkdir -p $(@D)
	$(AR) rcsD $@ $(OBJECTS)/tverify.o

$(OUT)/bin/nsgx-secrets: $(HELPER)
	mkdir -p $(@D)
	strip -o $@ $<

$(OUT)/lib/libnsgx_verify.so.1: LIBRARY_FLAGS = -s -Wl,--gc-sections,--version-script=verify.map \
	$$(nm -g --defined-only $(VERIFIER) 2>/dev/null | sed -n 's/.* T nsgx_/-u nsgx_/p')
$(OUT)/lib/libnsgx_verify.so.1: $(OBJECTS)/portable.c.o $(OBJECTS)/unwind.c.o $(VERIFIER)
	$(SHARE)

$(addprefix $(OUT)/lib/,$(VERSIONED)): %: %.1
	ln -sf $(<F) $@

$(OUT)/include/%: include/%
	install -Dm644 $< $@

$(OUT)/include/%: ../attestation/c/include/%
	install -Dm644 $< $@
