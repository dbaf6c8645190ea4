# Builds `gramine` into OUT, and signs what it runs with the Gramine whose prefix is GRAMINE.
TARGET := $(abspath ../../target)
OUT ?= $(TARGET)/bench/gramine
REDIS := /usr/bin/redis-server
SHELL := bash

ifeq ($(wildcard $(GRAMINE)/bin/gramine-sgx),)
$(error GRAMINE should name Gramine's prefix, such as /usr)
endif
ifneq ($(words $(wildcard $(REDIS) /usr/bin/redis-benchmark)),2)
$(error Redis is missing: apt-get install redis-server)
endif

FLAGS := -Wall -Wextra -Werror -O2 -D_GNU_SOURCE
# Each is PROGRAM-SIZE-LOADING. With EDMM, Gramine 1.9 hangs under 128 MiB.
ENCLAVES := redis-256m-edmm $(foreach size,128m 512m,forker-$(size)-whole forker-$(size)-edmm)

.DELETE_ON_ERROR:
.PHONY: all always
all: $(OUT)/gramine $(ENCLAVES:%=$(OUT)/%.manifest.sgx)

$(OUT)/gramine: main.c redis.c start.c ../meter/meter.c gramine.h $(wildcard ../meter/*.h) | $(OUT)
	$(CC) $(FLAGS) -I../meter -o $@ $(filter %.c,$^)

$(OUT)/forker: forker.c | $(OUT)
	$(CC) $(FLAGS) -o $@ $<

# A manifest holds the hashes of Gramine's files and of the program, so it is made each time.
$(OUT)/redis-%: PROGRAM := $(REDIS)
$(OUT)/forker-%: PROGRAM := $(OUT)/forker
$(OUT)/%.manifest.sgx: program.manifest.template $(OUT)/forker $(OUT)/signer.pem always
	source ../../tests/sdk/gramine/environment.sh && \
	gramine-manifest -Dprogram=$(PROGRAM) -Dsize=$(word 2,$(subst -, ,$*)) \
		-Dloading=$(word 3,$(subst -, ,$*)) $< $(basename $@) && \
	gramine-sgx-sign --key $(OUT)/signer.pem --manifest $(basename $@) --output $@ >/dev/null

$(OUT)/signer.pem: | $(OUT)
	openssl genrsa -3 -out $@ 3072

$(OUT):
	mkdir -p $@
