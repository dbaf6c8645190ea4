// SHA-256's compression function with SHA-NI. SHA256RNDS2 wants the state as ABEF and CDGH, A and C
// in the highest words: xmm1 and xmm2. xmm3 to xmm6 are the last 16 words of the message schedule.

// Four rounds. Their words replace the oldest four, which are in w0.
.macro sha256_rounds w0, w1, w2, w3
.if .Lround < 16
    movdqu \w0, [rsi + 4 * .Lround]
    pshufb \w0, xmm7
.else
    sha256msg1 \w0, \w1
    movdqa xmm0, \w3
    palignr xmm0, \w2, 4
    paddd \w0, xmm0
    sha256msg2 \w0, \w3
.endif
    movdqu xmm0, [rip + {constants} + 4 * .Lround]
    paddd xmm0, \w0
    sha256rnds2 xmm2, xmm1
    pshufd xmm0, xmm0, 0x0e
    sha256rnds2 xmm1, xmm2
.set .Lround, .Lround + 4
.endm

.section .rodata
.Lswap_each_word: .long 0x00010203, 0x04050607, 0x08090a0b, 0x0c0d0e0f

// (state: rdi, first: rsi, rest: rdx, count: rcx)
.text
.global sha256_blocks
sha256_blocks:
    save_vectors
    movdqu xmm7, [rip + .Lswap_each_word]
    movdqu xmm0, [rdi]
    movdqu xmm1, [rdi + 16]
    movdqa xmm2, xmm1
    shufps xmm1, xmm0, 0x11
    shufps xmm2, xmm0, 0xbb
2:  movdqa xmm8, xmm1
    movdqa xmm9, xmm2
.set .Lround, 0
.rept 4
    sha256_rounds xmm3, xmm4, xmm5, xmm6
    sha256_rounds xmm4, xmm5, xmm6, xmm3
    sha256_rounds xmm5, xmm6, xmm3, xmm4
    sha256_rounds xmm6, xmm3, xmm4, xmm5
.endr
    paddd xmm1, xmm8
    paddd xmm2, xmm9
    mov rsi, rdx
    add rdx, 64
    sub rcx, 1
    jnc 2b
    movdqa xmm0, xmm1
    shufps xmm0, xmm2, 0xbb
    shufps xmm1, xmm2, 0x11
    movdqu [rdi], xmm0
    movdqu [rdi + 16], xmm1
    restore_vectors_and_return
