// (product: rdi, left: rsi, right: rdx) Adds 48 limbs times 48 to a product that is zero. Each turn
// of the loop takes 12 limbs of the right. It goes by columns, whose sum gathers in r8 to r10.
.text
.global multiply_3072
multiply_3072:
    mov rcx, rdx
    lea r11, [rdx + 8 * 48]
2:  xor r8d, r8d
    xor r9d, r9d
.set .Lcolumn, 0
.rept 48 + 12
    xor r10d, r10d
    add r8, [rdi + 8 * .Lcolumn]
    adc r9, 0
.irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11
.if .Lcolumn >= \n && .Lcolumn < \n + 48
    mov rax, [rcx + 8 * \n]
    mul qword ptr [rsi + 8 * .Lcolumn - 8 * \n]
    add r8, rax
    adc r9, rdx
    adc r10, 0
.endif
.endr
    mov [rdi + 8 * .Lcolumn], r8
    mov r8, r9
    mov r9, r10
.set .Lcolumn, .Lcolumn + 1
.endr
    add rdi, 8 * 12
    add rcx, 8 * 12
    cmp rcx, r11
    jne 2b
    ret
