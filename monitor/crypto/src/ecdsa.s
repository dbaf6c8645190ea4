// The only instructions that look at one bit of a secret. It never leaves RAX and the flags.

// (masks: rdi, secret: rsi, bit: rdx). Of three numbers of six words, the last becomes the first
// minus the second if the bit is set, or else their sum.
.text
.global add_or_subtract
add_or_subtract:
    bt [rsi], rdx
    sbb rax, rax
    .set .Lword, 6
    .irp register, rdx, rsi, r8, r9, r10, r11
    mov \register, [rdi + 8 * .Lword]
    xor \register, rax
    .set .Lword, .Lword + 1
    .endr
    shl rax, 1
    .irp register, rdx, rsi, r8, r9, r10, r11
    adc \register, [rdi + 8 * (.Lword - 12)]
    mov [rdi + 8 * .Lword], \register
    .set .Lword, .Lword + 1
    .endr
    xor eax, eax
    ret
