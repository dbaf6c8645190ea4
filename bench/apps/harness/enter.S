/*
 * int enter(struct channel *channel, int leaf, struct sgx_enclave_run *run)
 * The vDSO's contract keeps only RBX and RBP, and wants `run` as a seventh argument.
 * Every call's figure counts this, so it is the direct call that an SDK makes, and not enter_vdso().
 */
	.text
	.globl	enter
enter:
	.irp	r, r12, r13, r14, r15, rdx
	push	%\r
	.endr
	mov	%esi, %ecx
	call	nsgx_enter_enclave
	.irp	r, rdx, r15, r14, r13, r12
	pop	%\r
	.endr
	ret

	.section .note.GNU-stack, "", @progbits
