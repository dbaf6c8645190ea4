#include "enclave.h"

/* RAX: CSSA. RBX: the TCS. RCX: where to return. RDI: the request. */
	.section .entry, "ax"
	.globl entry
entry:
	mov	%rsp, %r8
	imul	$-PAGE, %rax, %rsi
	lea	THREAD_SIZE(%rbx, %rsi), %rsp
	push	%r8
	push	%rcx
	mov	%rbx, %rsi
	mov	%r8, %rdx
	call	serve
	pop	%rbx
	pop	%rsp
	mov	$LEAF_EEXIT, %eax
	enclu

#define GENERAL rax, rbx, rcx, rdx, rsi, rbp, r8, r9, r10, r11, r12, r13, r14
#define VECTORS 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15

/* void run_registers(struct registers *) */
	.text
	.globl run_registers
run_registers:
	.irp r, rbx, rbp, r12, r13, r14, r15
	push	%\r
	.endr
	ldmxcsr	REGISTERS_MXCSR(%rdi)
	.irp v, VECTORS
	vmovdqu	32 * \v(%rdi), %ymm\v
	.endr
	at = REGISTERS_GENERAL
	.irp r, GENERAL
	mov	at(%rdi), %\r
	at = at + 8
	.endr
	xor	%r15, %r15

1:	.irp r, GENERAL, r15
	inc	%\r
	.endr
	.irp v, VECTORS
	vpaddq	ones(%rip), %ymm\v, %ymm\v
	.endr
	cmpq	$0, REGISTERS_STOP(%rdi)
	je	1b

	stmxcsr	REGISTERS_MXCSR(%rdi)
	.irp v, VECTORS
	vmovdqu	%ymm\v, 32 * \v(%rdi)
	.endr
	at = REGISTERS_GENERAL
	.irp r, GENERAL, r15
	mov	%\r, at(%rdi)
	at = at + 8
	.endr
	.irp r, r15, r14, r13, r12, rbp, rbx
	pop	%\r
	.endr
	ret

/* u64 run_leaf(struct registers *): stores the vectors again, and returns RAX */
	.globl run_leaf
run_leaf:
	push	%rbx
	.irp v, VECTORS
	vmovdqu	32 * \v(%rdi), %ymm\v
	.endr
	at = REGISTERS_GENERAL
	.irp r, rax, rbx, rcx, rdx
	mov	at(%rdi), %\r
	at = at + 8
	.endr
	enclu
	.irp v, VECTORS
	vmovdqu	%ymm\v, 32 * \v(%rdi)
	.endr
	pop	%rbx
	ret

	.section .rodata
ones:	.quad	1, 1, 1, 1

	.section .note.GNU-stack, "", @progbits
