// From the reset vector to `main`, and the SEV metadata that `nsgx image` wants of a firmware.

.set TABLES, 0xfffc0000
.set START, 0xfffff000
.set TABLE, {c_bit} + {table}
.set GIGABYTE, {gigabyte}

// The first 4 GiB as they are, the first gigabyte shared at 512 GiB, and the fourth at -2 GiB.
.section .boot.tables, "aw"
    .quad TABLES + 0x1000 + TABLE, TABLES + 0x2000 + TABLE
    .fill 509, 8, 0
    .quad TABLES + 0x1000 + TABLE

    .irp index, 0, 1, 2, 3
    .quad (\index << 30) + {c_bit} + GIGABYTE
    .endr
    .fill 506, 8, 0
    .quad (3 << 30) + {c_bit} + GIGABYTE, 0

    .quad GIGABYTE
    .fill 511, 8, 0

.section .boot.start, "ax"
.code16
start16:
    lgdtl %cs:(0xf000 + gdt_pointer - start16)
    mov $0x11, %eax
    mov %eax, %cr0
    ljmpl $0x08, $(START + start32 - start16)

.code32
start32:
    mov $0x10, %eax
    mov %eax, %ds
    mov %eax, %es
    mov %eax, %ss
    mov ${cr4}, %eax
    mov %eax, %cr4
    mov $TABLES, %eax
    mov %eax, %cr3
    mov $0xc0000080, %ecx
    mov ${efer}, %eax
    xor %edx, %edx
    wrmsr
    mov ${cr0}, %eax
    mov %eax, %cr0
    ljmp $0x18, $(START + start64 - start16)

.code64
start64:
    mov ${stack_top}, %esp
    movabs ${main}, %rax
    call *%rax

.balign 8
gdt:
    .quad 0, 0x00cf9b000000ffff, 0x00cf93000000ffff, 0x00af9b000000ffff
gdt_pointer:
    .word 31
    .long START + gdt - start16

.balign 4
metadata:
    .ascii "ASEV"
    .long 64, 1, 4
    .long {secrets}, 0x1000, 2
    .long {secrets} + 0x1000, 0x1000, 3
    .long {calling_area}, 0x1000, 4
    .long {calling_area} + 0x1000, {stack_top} - {calling_area} - 0x1000, 1

.org 0x1000 - 32 - 40
    .long 0x1000 - (metadata - start16)
    .word 22
    .quad 0x4798984adc886566, 0xcc67bfa785555ea7
    .word 40
    .quad 0x45f71fb296b582de, 0x2d085ac566a3eaba

.org 0xff0
.code16
.global reset_vector
reset_vector:
    jmp start16
.org 0x1000
.code64
.text
