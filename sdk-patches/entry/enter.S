/*
 * nsgx_enter_enclave() keeps the contract of vdso_sgx_enter_enclave_t in <asm/sgx.h>, but enters
 * by a post at the thread's desk, or else by ioctl. Enclaves and exit handlers may change any
 * register but RBP, and an enclave moves RSP down to pass data out, so all state is found from RBP
 * and nothing is ever pushed under RSP between an exit and its handler.
 */
#include <asm/errno.h>
#include <asm/unistd.h>

#include "entry.h"

#define EENTER 2
#define ERESUME 3
#define EEXIT 4
/* IF, and the bit that is always set. */
#define PLAIN_FLAGS 0x202

#define RUN 16(%rbp)
#define SAVED_RBX -8(%rbp)
#define FRAME (8 + ENTER_SIZE)
#define ARGUMENT(field) (ENTER_##field - FRAME)(%rbp)

/* Where a desk has each register. */
	slot = 0
	.irp	r, rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15, rflags, rip
	.Ldesk_\r = slot
	slot = slot + 8
	.endr
/* Those that pass through an entry and an exit, and that nothing here has a use for. */
#define THEIRS rdx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15

	.text
	.globl	nsgx_enter_enclave
	.hidden	nsgx_enter_enclave, nsgx_device, nsgx_caller, nsgx_make_desk
	.type	nsgx_enter_enclave, @function
nsgx_enter_enclave:
	.cfi_startproc
	push	%rbp
	.cfi_def_cfa_offset 16
	.cfi_offset %rbp, -16
	mov	%rsp, %rbp
	.cfi_def_cfa_register %rbp
	sub	$FRAME, %rsp
	mov	%rbx, SAVED_RBX
	.cfi_offset %rbx, -24
	lea	.Lsite(%rip), %rax
	mov	%rax, ARGUMENT(RIP)
	lea	.Lexception(%rip), %rax
	mov	%rax, ARGUMENT(FIXUP)
	lea	.Lpost(%rip), %rax
	mov	%rax, ARGUMENT(START)
	lea	.Lioctl(%rip), %rax
	mov	%rax, ARGUMENT(END)
	mov	%ecx, %eax

/* EAX is the leaf. */
.Lcheck:
	lea	-EENTER(%rax), %ecx
	cmp	$(ERESUME - EENTER), %ecx
	ja	.Linvalid
	mov	nsgx_caller@gottpoff(%rip), %rcx
	incq	%fs:CALLER_CALLS(%rcx)
	cmpq	$CALLS_FOR_A_DESK, %fs:CALLER_CALLS(%rcx)
	je	.Lmake_desk
.Lcheck_run:
	mov	RUN, %rbx
	xor	%ecx, %ecx
	offset = RUN_RESERVED
	.rept	(RUN_SIZE - RUN_RESERVED) / 8
	or	offset(%rbx), %rcx
	offset = offset + 8
	.endr
	jnz	.Linvalid
	mov	RUN_TCS(%rbx), %rbx
	lea	.Lsite(%rip), %rcx

/* The registers are those of an ENCLU. */
.Lenter:
	mov	%rax, ARGUMENT(RAX)
	mov	%rcx, ARGUMENT(RCX)
	mov	%rdx, ARGUMENT(RDX)
	mov	%rsi, ARGUMENT(RSI)
	mov	%rdi, ARGUMENT(RDI)
	mov	%r11, ARGUMENT(R11)
	mov	nsgx_caller@gottpoff(%rip), %rcx
	mov	%fs:CALLER_DESK(%rcx), %rcx
	mov	%rcx, ARGUMENT(DESK)
	test	%rcx, %rcx
	jz	.Lioctl
	cmp	$EENTER, %eax
	jne	.Lioctl
	/* A desk that is not bound has a null TCS too. */
	test	%rbx, %rbx
	jz	.Lioctl

/*
 * From here to .Lioctl the driver may step in at any instruction. It goes on at .Lioctl if the
 * thread has not entered, so until the answer is there only the ioctl's own registers may change.
 */
.Lpost:
	cmp	%rbx, DESK_TCS(%rcx)
	jne	.Lioctl
	.irp	r, rax, rbx, THEIRS
	mov	%\r, .Ldesk_\r(%rcx)
	.endr
	mov	ARGUMENT(RCX), %rax
	mov	%rax, .Ldesk_rcx(%rcx)
	movq	$PLAIN_FLAGS, .Ldesk_rflags(%rcx)
	lea	.Lexit(%rip), %rdi
	mov	%rdi, .Ldesk_rip(%rcx)
	movq	$STATE_POSTED, DESK_STATE(%rcx)

	rdtsc
	mov	%eax, %esi
1:	pause
	cmpq	$STATE_DONE, DESK_STATE(%rcx)
	je	2f
	cmp	%rbx, DESK_TCS(%rcx)
	jne	.Lgive_up
	rdtsc
	sub	%esi, %eax
	cmp	DESK_PATIENCE(%rcx), %rax
	jb	1b
	jmp	.Lgive_up

2:	cmpl	$0, DESK_EXIT(%rcx)
	jne	.Lgive_up
	cmp	%rdi, .Ldesk_rip(%rcx)
	jne	.Lgive_up
	.irp	r, THEIRS
	mov	.Ldesk_\r(%rcx), %\r
	.endr
	jmp	.Lanswered
.Lgive_up:
	ud2

.Lioctl:
	mov	$__NR_ioctl, %eax
	mov	nsgx_device(%rip), %edi
	mov	$ENTER_REQUEST, %esi
	lea	ARGUMENT(RAX), %rdx
	syscall

	/* It failed. A daemon closes every descriptor, and may use the number again. */
	cmp	$-EBADF, %eax
	je	1f
	cmp	$-ENOTTY, %eax
	jne	.Ltrap
1:	mov	$__NR_open, %eax
	lea	.Ldevice_name(%rip), %rdi
	mov	$DEVICE_FLAGS, %esi
	syscall
	test	%eax, %eax
	js	.Ltrap
	mov	%eax, nsgx_device(%rip)
	jmp	.Lioctl

/* The last resort works too, but an exception after it is a signal. */
.Ltrap:
	mov	ARGUMENT(RAX), %rax
	mov	ARGUMENT(RCX), %rcx
	mov	ARGUMENT(RDX), %rdx
	mov	ARGUMENT(RSI), %rsi
	mov	ARGUMENT(RDI), %rdi
	mov	ARGUMENT(R11), %r11
	enclu
	jmp	.Lexit

.Lanswered:
	movq	$STATE_EMPTY, DESK_STATE(%rcx)
	jmp	.Lexit

.Lmake_desk:
	mov	%rsp, %rbx
	and	$-16, %rsp
	.irp	r, rax, rdx, rsi, rdi, r8, r9, r10, r11; push %\r; .endr
	call	nsgx_make_desk
	.irp	r, r11, r10, r9, r8, rdi, rsi, rdx, rax; pop %\r; .endr
	mov	%rbx, %rsp
	jmp	.Lcheck_run

/* The AEP, and the three bytes that stand for the ENCLU. They have room only for a short jump. */
1:	jmp	.Lenter
.Lsite:
	jmp	1b
	.org	.Lsite + 3, 0xcc
.Lexit:
	mov	RUN, %rbx
	movl	$EEXIT, RUN_FUNCTION(%rbx)

.Lreport:
	mov	RUN_HANDLER(%rbx), %rax
	test	%rax, %rax
	jz	.Lreturn
	/* RUN is the handler's seventh argument, and the enclave's last RSP its fourth. */
	mov	%rsp, %rcx
	and	$-16, %rsp
	sub	$16, %rsp
	mov	%rbx, (%rsp)
	mov	%rcx, %rbx
	cld
	call	*%rax
	mov	%rbx, %rsp
	test	%eax, %eax
	jg	.Lcheck

.Lreturn:
	.cfi_remember_state
	mov	SAVED_RBX, %rbx
	leave
	.cfi_def_cfa %rsp, 8
	ret
	.cfi_restore_state

.Lexception:
	mov	RUN, %rbx
	mov	%eax, RUN_FUNCTION(%rbx)
	mov	%di, RUN_VECTOR(%rbx)
	mov	%si, RUN_ERROR_CODE(%rbx)
	mov	%rdx, RUN_ADDRESS(%rbx)
	jmp	.Lreport

.Linvalid:
	mov	$-EINVAL, %eax
	jmp	.Lreturn
	.cfi_endproc
	.size	nsgx_enter_enclave, . - nsgx_enter_enclave

	.section .rodata
.Ldevice_name:
	.asciz	DEVICE

	.section .note.GNU-stack, "", @progbits
