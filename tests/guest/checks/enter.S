/* The three ways in. Each keeps the registers that C expects kept and that an AEX clears. */
#include "enclave/enclave.h"

	.macro save
	.irp r, rbp, rbx, r12, r13, r14, r15
	push	%\r
	.endr
	.endm

	.macro restore
	.irp r, r15, r14, r13, r12, rbx, rbp
	pop	%\r
	.endr
	.endm

/* int enter_vdso(void *argument, int leaf, struct sgx_enclave_run *, void *function) */
	.globl enter_vdso
enter_vdso:
	save
	mov	%rcx, %rax
	mov	%esi, %ecx
	push	%rdx
	call	*%rax
	pop	%rdx
	restore
	ret

/* void enter_directly(struct request *, int leaf, void *tcs) */
	.globl enter_directly, direct_enclu
enter_directly:
	save
	mov	%esi, %eax
	mov	%rdx, %rbx
	lea	direct_enclu(%rip), %rcx
	jmp	direct_enclu
	/* After a breakpoint in an enclave, plain gdb looks for the INT3 just before the AEP. */
	int3
direct_enclu:
	enclu
	restore
	ret

#define SYS_IOCTL 16
#define NSGX_IOC_ENTER 0x4040a481
#define NSGX_IOC_ENTER_AT_DESK 0x4058a482

/* void enter_at_desk(struct nsgx_enter_at_desk *, void *tcs), whose ENCLU is direct_enclu */
	.globl enter_at_desk
enter_at_desk:
	save
	mov	%rsi, %rbx
	mov	%rdi, %rdx
	mov	$SYS_IOCTL, %eax
	mov	nsgx_device(%rip), %edi
	mov	$NSGX_IOC_ENTER_AT_DESK, %esi
	syscall
	hlt

/* An invalid opcode, for the code of a desk. */
	.globl give_up
give_up:
	ud2

/*
 * int enter_by_ioctl(struct request *, int leaf, void *tcs, struct exception *)
 *
 * Returns 0 after EEXIT, 1 after an exception, or minus an errno. Without a struct exception,
 * exceptions become signals.
 */
	.globl enter_by_ioctl, ioctl_enclu
enter_by_ioctl:
	save
	push	%rcx
	mov	%esi, %eax
	mov	%rdx, %rbx
	lea	ioctl_enclu(%rip), %rcx
	sub	$64, %rsp
ioctl_enclu:
	jmp	1f
	nop
	xor	%eax, %eax
2:	add	$72, %rsp
	restore
	ret

	/* struct nsgx_enter */
1:	at = 0
	.irp r, rax, rcx, rdx, rsi, rdi, r11
	mov	%\r, at(%rsp)
	at = at + 8
	.endr
	lea	ioctl_enclu(%rip), %rax
	mov	%rax, 48(%rsp)
	lea	3f(%rip), %rax
	cmpq	$0, 64(%rsp)
	cmove	64(%rsp), %rax
	mov	%rax, 56(%rsp)
	mov	$SYS_IOCTL, %eax
	mov	nsgx_device(%rip), %edi
	mov	$NSGX_IOC_ENTER, %esi
	mov	%rsp, %rdx
	syscall
	jmp	2b

3:	mov	64(%rsp), %rcx
	mov	%rax, (%rcx)
	mov	%rdi, 8(%rcx)
	mov	%rsi, 16(%rcx)
	mov	%rdx, 24(%rcx)
	mov	$1, %eax
	jmp	2b

	.section .note.GNU-stack, "", @progbits
