// The launch VMSA starts here, in 32-bit mode without paging, as today's hosts require.
// The tables are part of the measurement, so the host has no say in where the C-bit is.

.section .stub, "awx"
.code32
.global boot_entry
boot_entry:
    mov eax, 0x20                       // CR4.PAE
    mov cr4, eax
    mov eax, offset stub_root
    mov cr3, eax
    mov ecx, 0xc0000080
    mov eax, {efer}
    xor edx, edx
    wrmsr
    mov eax, {cr0}
    mov cr0, eax
    lgdt [stub_gdtr]
    .byte 0xea                          // a far jump
    .long stub_long_mode
    .word 8
.code64
stub_long_mode:
    movabs rsp, offset boot_stack_top
    movabs rax, offset {start}
    call rax

.balign 8
stub_gdt:
    .quad 0, 0x00af9b000000ffff, 0x00cf93000000ffff
stub_gdtr:
    .word 23
    .quad stub_gdt

.balign 4096
stub_root:
    .quad stub_identity + {table}
    .fill 256, 8, 0
    .quad stub_window + {table}         // the monitor's range in layout::WINDOW
    .fill 253, 8, 0
    .quad stub_top + {table}
stub_identity:
    .quad {c_bit} + {large}
    .fill 511, 8, 0
stub_window:
    .set gigabyte, 0
    .rept 512
    .quad {base} + (gigabyte << 30) + {c_bit} + {large}
    .set gigabyte, gigabyte + 1
    .endr
stub_top:
    .fill 510, 8, 0
    .quad stub_image + {table}, 0       // layout::IMAGE
stub_image:
    .quad {base} + {c_bit} + {large}
    .quad {shared} + {large}
    .fill 510, 8, 0

// No secret is handled before the boot CPU has left this stack.
.section .bss.boot_stack, "aw", @nobits
.balign 16
    .skip 0x8000
boot_stack_top:

.text
// (handover: rdi, root: rsi, stack: rdx)
.global leave_stub
leave_stub:
    mov cr3, rsi
    mov eax, {cr4}
    mov cr4, rax
    mov rsp, rdx
    call {second_stage}
