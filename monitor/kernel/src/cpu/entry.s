// Ways into and out of ring 3, and all trap handlers.
//
// The host may inject #HV at any instruction, so RSP is at all times a stack of ours that the
// current page table maps. Above a CPU's entry stack lie its EntryPage and then its doorbell.

.text

// run_user(registers: rdi, root: rsi, entry_page: rdx) -> (vector: rax, error code: rdx)
.global run_user
run_user:
    .irp register, rbx, rbp, r12, r13, r14, r15, rdi
    push \register
    .endr
    mov [rdx + {kernel_stack}], rsp
    mov rsp, rdx
    xor eax, eax
    .irp segment, ds, es, fs, gs
    mov \segment, eax
    .endr
    mov rax, [rdi + 144]
    wrfsbase rax
    mov rax, [rdi + 152]
    wrgsbase rax
    push {user_data}
    push qword ptr [rdi + 32]           // rsp
    push qword ptr [rdi + 128]          // rflags
    push {user_code}
    push qword ptr [rdi + 136]          // rip
    push qword ptr [rdi + 48]           // rsi
    mov rax, [rdi]
    mov rcx, [rdi + 8]
    mov rdx, [rdi + 16]
    mov rbx, [rdi + 24]
    mov rbp, [rdi + 40]
    .irp number, 8, 9, 10, 11, 12, 13, 14, 15
    mov r\number, [rdi + 8 * \number]
    .endr
    mov rdi, [rdi + 56]
    mov cr3, rsi
    pop rsi
    verw word ptr [{selector}]
    // An event whose #HV came in ring 0 is not signalled again, so look at the doorbell last.
last_check:
    cmp word ptr [rsp + 40 + 4096], 0
    jne hv_from_user
last_instruction:
    iretq

// In ring 0 a #HV does nothing, except to repeat the last check if it came too late for it. With IF
// set it stops the VM: see Apic::undisturbed.
hv:
    test byte ptr [rsp + 8], 3
    jnz hv_from_user
    test byte ptr [rsp + 17], 2
    jnz hv_from_user                    // which finds that it is not, and so goes on to `fatal`
    cmp qword ptr [rsp], offset last_check
    jb 1f
    cmp qword ptr [rsp], offset last_instruction
    ja 1f
    mov qword ptr [rsp], offset last_check
1:  iretq

hv_from_user:
    push 0
    push {hv}
    // The stack holds the vector, the error code, and rip, cs, rflags, rsp and ss.
trap:
    test byte ptr [rsp + 24], 3
    jz kernel_trap
    lfence                              // not even speculatively on a stack of ring 0's
    cld
    clac
    push rdi
    mov rdi, [rsp + 64 + {kernel_root}]
    mov cr3, rdi
    mov rdi, [rsp + 64 + {kernel_stack}]
    mov rdi, [rdi]
    mov [rdi], rax
    mov [rdi + 8], rcx
    mov [rdi + 16], rdx
    mov [rdi + 24], rbx
    mov [rdi + 40], rbp
    mov [rdi + 48], rsi
    pop qword ptr [rdi + 56]
    .irp number, 8, 9, 10, 11, 12, 13, 14, 15
    mov [rdi + 8 * \number], r\number
    .endr
    // No value of the enclave's may steer speculation. The others are loaded below.
    .irp register, esi, r8d, r9d, r10d, r11d
    xor \register, \register
    .endr
    rdfsbase rax
    mov [rdi + 144], rax
    rdgsbase rax
    mov [rdi + 152], rax
    pop rax
    pop rdx
    pop qword ptr [rdi + 136]           // rip
    pop rcx                             // cs
    pop qword ptr [rdi + 128]           // rflags
    pop qword ptr [rdi + 32]            // rsp
    // This stack stays mapped under every other enclave.
    .rept 7
    push 0
    .endr
    mov rsp, [rsp + 64 + {kernel_stack}]
    .irp register, rdi, r15, r14, r13, r12, rbp, rbx
    pop \register
    .endr
    ret

// The one trap that ring 0 survives is a #VC for a missing page, in a guarded access.
kernel_trap:
    cmp qword ptr [rsp], {vc}
    jne fatal
    cmp qword ptr [rsp + 8], 0x404      // not validated
    je 1f
    cmp qword ptr [rsp + 8], 0x400      // the host made it MMIO
    jne fatal
1:  cmp qword ptr [rsp + 16], offset guarded_start
    jb fatal
    cmp qword ptr [rsp + 16], offset guarded_end
    jae fatal
    mov qword ptr [rsp + 16], offset guarded_fault
    add rsp, 16
    iretq

fatal:
    cld
    pop rdi
    pop rsi
    pop rdx
    and rsp, -16
    call {fatal}

// One handler for each vector, 16 bytes apart.
.balign 16
.global trap_handlers
trap_handlers:
    .set vector, 0
    .rept 32
    .balign 16
    .if vector == {hv}
    jmp hv
    .else
    .if ((0x60227d00 >> vector) & 1) == 0 // the processor pushes no error code
    push 0
    .endif
    .byte 0x6a, vector                  // push
    .if (vector == {df}) || (vector == {mc}) // on a stack of their own
    jmp fatal
    .else
    jmp trap
    .endif
    .endif
    .set vector, vector + 1
    .endr
