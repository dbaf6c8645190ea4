// A routine that uses the XMM registers starts with one of these macros and ends with the other. So
// it may run in a leaf, while they are an enclave's, and none of its keys stays in them.

.macro save_vectors
    sub rsp, 256
.irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    movdqu [rsp + 16 * \n], xmm\n
.endr
.endm

.macro restore_vectors_and_return
.irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    movdqu xmm\n, [rsp + 16 * \n]
.endr
    add rsp, 256
    ret
.endm
