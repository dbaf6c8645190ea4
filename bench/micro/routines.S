/* Enclaves of a few instructions. RDI: a struct request. RCX: where to return. */
#include "enclave/enclave.h"

#define A 8
#define B 16
#define RESULT 40

	.macro routine name
	.globl \name
\name:
	.endm

	.macro eexit
	mov	%rcx, %rbx
	mov	$LEAF_EEXIT, %eax
	enclu
	.endm

/* Adds up what `access` leaves in RAX for the first word of each of B pages at A. */
	.macro walk access:vararg
	mov	A(%rdi), %rsi
	mov	B(%rdi), %rdx
	xor	%r8d, %r8d
1:	mov	$1, %eax
	\access
	add	%rax, %r8
	add	$PAGE, %rsi
	dec	%rdx
	jnz	1b
	mov	%r8, RESULT(%rdi)
	eexit
	.endm

	.section .rodata
	.balign PAGE
routine routines

routine only_exit
	eexit

/* Counts A down to zero, and leaves that in RESULT. */
routine count_down
	mov	A(%rdi), %rax
1:	dec	%rax
	jnz	1b
	mov	%rax, RESULT(%rdi)
	eexit

/* Until B is zero: counts down from A, adds one to RESULT, and pauses. */
routine spin
1:	mov	A(%rdi), %rax
2:	dec	%rax
	jnz	2b
	incq	RESULT(%rdi)
	pause
	cmpq	$0, B(%rdi)
	jne	1b
	eexit

routine read_pages
	walk	mov (%rsi), %rax

/* Increments each word too. The first access to a page is a write. */
routine bump_pages
	walk	xadd %rax, (%rsi)

	.balign PAGE

	.section .note.GNU-stack, "", @progbits
