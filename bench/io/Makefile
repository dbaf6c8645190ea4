# Builds `io` into OUT, and an initrd in which it is the init of the plain VM.
TARGET := $(abspath ../../target)
OUT ?= $(TARGET)/bench/io
INITRD := $(TARGET)/lib/nsgx/initrd.img

.DELETE_ON_ERROR:
# Linux unpacks one archive after the other. That of nsgx brings the network card's modules.
$(OUT)/plain.img: $(OUT)/io $(INITRD)
	cat $(INITRD) >$@
	cd $(OUT) && echo io | cpio --quiet -o -H newc -R 0:0 >>$(@F)

$(OUT)/io: $(wildcard *.c *.h) ../meter/emulator.h
	mkdir -p $(@D)
	$(CC) -Wall -Wextra -Werror -O2 -D_GNU_SOURCE -static -o $@ $(filter %.c,$^)
