/* The image builder loads each segment at its physical address. See src/layout.rs. */

ENTRY(boot_entry)

PHDRS {
    stub PT_LOAD;
    text PT_LOAD;
    rodata PT_LOAD;
    data PT_LOAD;
}

BASE = 512 << 30;
IMAGE = 0xffffffff80000000;

SECTIONS {
    . = 0x100000;
    .stub : { KEEP(*(.stub)) } :stub
    ASSERT(SIZEOF(.stub) == 6 * 4096, "launch::STUB is out of date")

    . = IMAGE + 0x10000;
    .text : AT(BASE + 0x10000) {
        text_start = .;
        *(.text .text.*)
        . = ALIGN(4096);
    } :text
    .rodata : {
        rodata_start = .;
        *(.rodata .rodata.* .data.rel.ro .data.rel.ro.* .got)
        . = ALIGN(4096);
    } :rodata
    .data : {
        data_start = .;
        *(.data .data.* .bss .bss.*)
        . = ALIGN(4096);
        data_end = .;
    } :data
    ASSERT(. <= IMAGE + 0x200000, "the program runs into the shared pages")

    /DISCARD/ : { *(.eh_frame .eh_frame_hdr) }
}
