/* Enclaves of a few instructions. RDI: a struct request. RCX: where to return. */
#include "enclave/enclave.h"

#define A 8
#define B 16
#define C 24
#define RESULT 40

/* From the TCS: the first SSA frame's RIP. */
#define SAVED_RIP (2 * PAGE - 48)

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

/* Faults A times, by reading at B, or without one by UD2. The handler steps over the instruction. */
routine fault_and_handle
	test	%eax, %eax
	jnz	4f
	mov	A(%rdi), %rdx
	mov	B(%rdi), %rsi
1:	test	%rsi, %rsi
	jnz	2f
	ud2
	jmp	3f
2:	mov	(%rsi), %eax
3:	dec	%rdx
	jnz	1b
	eexit
4:	addq	$2, SAVED_RIP(%rbx)
	eexit

/* Stores at B a report for the target at A, with C as its data. It works in its SSA frame's gap. */
routine copy_report
	mov	%rcx, %r8
	mov	%rdi, %r9
	add	$PAGE + 1024, %rbx
	mov	A(%r9), %rsi
	mov	%rbx, %rdi
	mov	$512 / 8, %ecx
	rep movsq
	mov	%rdi, %rcx
	mov	C(%r9), %rax
	mov	%rax, (%rcx)
	lea	512(%rcx), %rdx
	mov	$LEAF_EREPORT, %eax
	enclu
	mov	%rdx, %rsi
	mov	B(%r9), %rdi
	mov	$432 / 8, %ecx
	rep movsq
	mov	%r8, %rcx
	eexit

	.balign PAGE

	.section .note.GNU-stack, "", @progbits
