// The block operations of AES-128-GCM, with AES-NI and PCLMULQDQ.

.section .rodata
.Lreverse: .octa 0x000102030405060708090a0b0c0d0e0f
.Lone: .octa 1
// The terms of POLYVAL's polynomial between x^64 and x^127.
.Lpolynomial: .octa 0xc200000000000000

// (round keys: rdi) Derives the other ten from the first.
.text
.global aes_expand
aes_expand:
    save_vectors
    movdqu xmm0, [rdi]
.irp constant, 0x01, 0x02, 0x04, 0x08, 0x10, 0x20, 0x40, 0x80, 0x1b, 0x36
    aeskeygenassist xmm1, xmm0, \constant
    pshufd xmm1, xmm1, 0xff
.rept 4
    pxor xmm1, xmm0
    pslldq xmm0, 4
.endr
    movdqa xmm0, xmm1
    add rdi, 16
    movdqu [rdi], xmm0
.endr
    restore_vectors_and_return

// (round keys: rdi, counter: rsi, blocks: rdx, count: rcx) XORs the key stream into the blocks. The
// counter is a number, of which the low 32 bits count. The CPU overlaps the turns of the loop.
.global aes_ctr
aes_ctr:
    save_vectors
.irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10
    movdqu xmm\n, [rdi + 16 * \n]
.endr
    movdqu xmm11, [rsi]
    movdqu xmm12, [rip + .Lone]
    movdqu xmm13, [rip + .Lreverse]
    jmp 3f
2:  movdqa xmm14, xmm11
    paddd xmm11, xmm12
    pshufb xmm14, xmm13
    pxor xmm14, xmm0
.irp n, 1, 2, 3, 4, 5, 6, 7, 8, 9
    aesenc xmm14, xmm\n
.endr
    aesenclast xmm14, xmm10
    movdqu xmm15, [rdx]
    pxor xmm15, xmm14
    movdqu [rdx], xmm15
    add rdx, 16
3:  sub rcx, 1
    jnc 2b
    restore_vectors_and_return

// (sum: rdi, factors: rsi, blocks: rdx, count: rcx, not zero) Adds the sum to the first block, and
// makes it the total of each block times its factor. The low, middle and high parts of the products
// gather in xmm1 to xmm3, and are reduced once.
.global ghash_blocks
ghash_blocks:
    save_vectors
    movdqu xmm0, [rdi]
    movdqu xmm7, [rip + .Lreverse]
.irp n, 1, 2, 3
    pxor xmm\n, xmm\n
.endr
2:  movdqu xmm4, [rdx]
    pshufb xmm4, xmm7
    pxor xmm4, xmm0
    pxor xmm0, xmm0
.macro ghash_product halves, total
    movdqu xmm5, [rsi]
    pclmulqdq xmm5, xmm4, \halves
    pxor \total, xmm5
.endm
    ghash_product 0x00, xmm1
    ghash_product 0x01, xmm2
    ghash_product 0x10, xmm2
    ghash_product 0x11, xmm3
    add rsi, 16
    add rdx, 16
    dec rcx
    jnz 2b
// A step of Montgomery's reduction: adds the multiple of the polynomial that clears the lowest 64 bits.
.macro ghash_fold low, high
    movdqu xmm5, [rip + .Lpolynomial]
    pclmulqdq xmm5, \low, 0x00
    pshufd \low, \low, 0x4e
    pxor \high, \low
    pxor \high, xmm5
.endm
    ghash_fold xmm1, xmm2
    ghash_fold xmm2, xmm3
    movdqu [rdi], xmm3
    restore_vectors_and_return
