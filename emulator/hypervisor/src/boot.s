// From reset, or from a start-up IPI, to `start` in long mode. Nested paging takes its depth from
// the host's, and the C-bit needs five levels.

.set TABLES, 0xfff80000
.set START, 0xfffff000
.set TABLE, {table}
.set GIGABYTE, {gigabyte}

.section .boot.tables, "a"
    .quad TABLES + 0x1000 + TABLE
    .fill 510, 8, 0
    .quad TABLES + 0x1000 + TABLE

    .quad TABLES + 0x2000 + TABLE
    .fill 510, 8, 0
    .quad TABLES + 0x3000 + TABLE

    .set address, 0
    .rept 512
    .quad address + GIGABYTE
    .set address, address + (1 << 30)
    .endr

    .fill 510, 8, 0
    .quad (3 << 30) + GIGABYTE, 0

// The ROM's last page, which is also seen at 0xff000.
.section .boot.start, "ax"
.code16
start16:
    cli
    lgdtl %cs:(gdt_pointer - start16)
    mov $0x11, %eax
    mov %eax, %cr0
    ljmpl $0x08, $(START + start32 - start16)

.code32
start32:
    mov $0x10, %eax
    mov %eax, %ds
    mov %eax, %es
    mov %eax, %ss
    mov $0x441220, %eax     // PKE, OSXSAVE, LA57, OSFXSR, PAE.
    mov %eax, %cr4
    mov $TABLES, %eax
    mov %eax, %cr3
    mov $0xc0000080, %ecx
    mov $0x1900, %eax       // SVME, NXE, LME.
    xor %edx, %edx
    wrmsr
    mov $0x80010033, %eax   // As in the guests, which spares QEMU a TLB flush at each exit.
    mov %eax, %cr0
    ljmp $0x18, $(START + start64 - start16)

.code64
start64:
    // From here on GIF alone holds interrupts back.
    clgi
    sti
    mov $1, %eax
    cpuid
    shr $24, %ebx
    mov %ebx, %edi
    mov {mailbox}, %rsi
    mov %rsi, %rsp
    imul ${stack_size}, %rbx
    sub %rbx, %rsp
    movabs ${start}, %rax
    call *%rax

.balign 8
gdt:
    .quad 0, 0x00cf9b000000ffff, 0x00cf93000000ffff, 0x00af9b000000ffff
gdt_pointer:
    .word 31
    .long START + gdt - start16

// For the test of nested paging, which must not get this far.
.org 0xfe0
    hlt

.org 0xff0
.code16
.global reset_vector
reset_vector:
    ljmp $0xff00, $0
.org 0x1000
.code64

// One entry of 16 bytes for each vector. An interrupt returns with its vector in EAX and IF clear.
.text
.balign 16
.global interrupt_entries
interrupt_entries:
    .set vector, 0
    .rept 256
    .balign 16
    mov $vector, %eax
    jmp 1f
    .set vector, vector + 1
    .endr
1:  cmp $16, %eax
    jb 2f
    andq $~0x200, 16(%rsp)
    iretq
    // Only the exception of `try_xsavec` is expected.
2:  lea 3f(%rip), %rdi
    cmp %rdi, (%rsp)
    jne 2f
    addq $(4f - 3f), (%rsp)
    iretq
2:  mov %eax, %edi
    mov %rsp, %rsi
    and $~15, %rsp
    call {exception}

// Runs XSAVEC for no component. Returns the vector that it raised, or 0.
.global try_xsavec
try_xsavec:
    xor %eax, %eax
    xor %edx, %edx
3:  xsavec (%rdi)
4:  ret
