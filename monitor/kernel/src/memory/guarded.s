// Instructions that touch a page which the host may have taken away. Each function returns
// 0xffffffff if that raised #VC (see kernel_trap), and none uses the stack.

.text
.global guarded_start
guarded_start:

// (to: rdi, from: rsi, bytes: rdx)
.global guarded_copy
guarded_copy:
    mov rcx, rdx
    shr rcx, 3
    rep movsq
    and edx, 7
    jz 1f
    mov ecx, edx
    rep movsb
1:  xor eax, eax
    ret

// (to: rdi, words: rsi)
.global guarded_zero
guarded_zero:
    mov rcx, rsi
    xor eax, eax
    rep stosq
    ret

// These two leave the offset as their result, and change no other register.
// (page: rdi, offset: rax, value: rsi)
.global guarded_load, guarded_store
guarded_load:
    mov rsi, [rdi + rax]
    ret
guarded_store:
    mov [rdi + rax], rsi
    ret

// (at: rdi, old: rsi, new: rdx) -> 1 if it was replaced
.global guarded_swap
guarded_swap:
    mov rax, rsi
    lock cmpxchg [rdi], rdx
    sete al
    movzx eax, al
    ret

// (page: rdi, large: rsi, attributes: rdx) -> the result
.global guarded_rmpadjust
guarded_rmpadjust:
    mov rax, rdi
    mov ecx, esi
    rmpadjust
    ret

// (page: rdi, large: rsi, validate: rdx) -> the result, or 0x10 for success with the carry flag
.global guarded_pvalidate
guarded_pvalidate:
    mov rax, rdi
    mov ecx, esi
    pvalidate
    // The host can also cause a #VC on the next fetch, or on RET's read of the stack. That must stop
    // the VM: as a failure, it would leave a valid page that the record shows as invalid.
.global guarded_end
guarded_end:
    jnc 1f
    test eax, eax
    jnz 1f
    mov eax, 0x10
1:  ret

.global guarded_fault
guarded_fault:
    mov eax, -1
    ret
