// SPDX-License-Identifier: GPL-2.0
/*
 * Does for an exception that the monitor reports what Linux does for one that
 * the CPU raises: resolves it, or hands it to the vDSO, or sends a signal.
 */
#include <linux/pagemap.h>
#include <linux/sched/signal.h>
#include <asm/debugreg.h>
#include <asm/trap_pf.h>
#include <asm/vdso.h>

#include "driver.h"

/* Linux keeps this layout to itself. */
struct vdso_extable_entry {
	int insn;
	int handler;
};

/* The vDSO's handler for an exception at @ip, or zero. */
static unsigned long vdso_fixup(unsigned long ip)
{
	const mm_context_t *context = &current->mm->context;
	const struct vdso_extable_entry *entry, *end;
	unsigned long base;

	if (!context->vdso)
		return 0;
	base = (unsigned long)context->vdso + context->vdso_image->extable_base;
	entry = context->vdso_image->extable;
	end = entry + context->vdso_image->extable_len / sizeof(*entry);
	for (; entry < end; entry++) {
		if (base + entry->insn == ip)
			return base + entry->handler;
	}
	return 0;
}

/* force_sig_fault(), which is not exported. */
static void force_fault(int signal, int code, unsigned long addr)
{
	struct sighand_struct *sighand = unrcu_pointer(current->sighand);
	__sighandler_t handler = READ_ONCE(sighand->action[signal - 1].sa.sa_handler);
	struct kernel_siginfo info;

	if (code == SI_KERNEL || handler == SIG_IGN || sigismember(&current->blocked, signal) ||
	    (handler == SIG_DFL && current->signal->flags & SIGNAL_UNKILLABLE)) {
		force_sig(signal);
		return;
	}
	clear_siginfo(&info);
	info.si_signo = signal;
	info.si_code = code;
	info.si_addr = (void __user *)addr;
	send_sig_info(signal, &info, current);
}

static void deliver(struct nsgx_user *user, unsigned int vector, unsigned long error_code,
		    unsigned long addr, int signal, int code)
{
	struct pt_regs *regs = user->regs;
	unsigned long fixup = user->fixup ?: vdso_fixup(regs->ip);

	if (fixup && vector != X86_TRAP_DB && vector != X86_TRAP_BP) {
		regs->ip = fixup;
		regs->di = vector;
		regs->si = error_code;
		regs->dx = addr;
		return;
	}
	current->thread.trap_nr = vector;
	current->thread.error_code = error_code;
	if (vector == X86_TRAP_PF)
		current->thread.cr2 = addr;
	force_fault(signal, code, vector == X86_TRAP_PF ? addr : regs->ip);
}

/* Any exception but a page fault. */
void nsgx_raise(struct nsgx_user *user, unsigned int vector, unsigned long error_code)
{
	static const struct { int signal, code; } signals[] = {
		[X86_TRAP_DE] = { SIGFPE, FPE_INTDIV },
		[X86_TRAP_DB] = { SIGTRAP, TRAP_TRACE },
		[X86_TRAP_BP] = { SIGTRAP, SI_KERNEL },
		[X86_TRAP_UD] = { SIGILL, ILL_ILLOPN },
		[X86_TRAP_NP] = { SIGBUS, SI_KERNEL },
		[X86_TRAP_SS] = { SIGBUS, SI_KERNEL },
		[X86_TRAP_AC] = { SIGBUS, BUS_ADRALN },
		/* An AEX's synthetic state shows an invalid operation, whatever happened. */
		[X86_TRAP_MF] = { SIGFPE, FPE_FLTINV },
		[X86_TRAP_XF] = { SIGFPE, FPE_FLTINV },
	};

	if (vector == X86_TRAP_DB)
		current->thread.virtual_dr6 = DR_STEP;
	if (vector < ARRAY_SIZE(signals) && signals[vector].signal)
		deliver(user, vector, error_code, 0, signals[vector].signal, signals[vector].code);
	else
		deliver(user, vector, error_code, 0, SIGSEGV, SI_KERNEL);
}

static bool bad_access(struct nsgx_user *user, unsigned long addr, unsigned long error_code,
		       int signal, int code)
{
	/* Linux does not let on which kernel addresses are mapped. */
	if (addr >= TASK_SIZE_MAX)
		error_code |= X86_PF_PROT;
	deliver(user, X86_TRAP_PF, error_code, addr, signal, code);
	return false;
}

static bool vma_permits(struct vm_area_struct *vma, unsigned long error_code)
{
	if (error_code & X86_PF_WRITE)
		return vma->vm_flags & VM_WRITE;
	return !(error_code & X86_PF_PROT) && vma_is_accessible(vma);
}

/* Returns with mmap_lock held for reading if it finds one. */
static struct vm_area_struct *lock_vma(unsigned long addr)
{
	struct mm_struct *mm = current->mm;
	struct vm_area_struct *vma;

	mmap_read_lock(mm);
	vma = find_vma(mm, addr);
	if (vma && addr < vma->vm_start && vma->vm_flags & VM_GROWSDOWN) {
		/* A module can grow a stack only by touching it. */
		mmap_read_unlock(mm);
		fault_in_readable((const char __user *)addr, 1);
		mmap_read_lock(mm);
		vma = find_vma(mm, addr);
	}
	if (vma && addr >= vma->vm_start)
		return vma;
	mmap_read_unlock(mm);
	return NULL;
}

/* A fault in the application's page table. Returns whether to try the access again. */
bool nsgx_page_fault(struct nsgx_user *user, unsigned long addr, unsigned long error_code)
{
	unsigned int flags = FAULT_FLAG_DEFAULT | FAULT_FLAG_USER;
	vm_fault_t fault;

	if (error_code & X86_PF_WRITE)
		flags |= FAULT_FLAG_WRITE;
	if (error_code & X86_PF_INSTR)
		flags |= FAULT_FLAG_INSTRUCTION;

	do {
		struct vm_area_struct *vma = lock_vma(addr);

		if (!vma)
			return bad_access(user, addr, error_code, SIGSEGV, SEGV_MAPERR);
		if (!vma_permits(vma, error_code)) {
			mmap_read_unlock(current->mm);
			return bad_access(user, addr, error_code, SIGSEGV, SEGV_ACCERR);
		}
		fault = handle_mm_fault(vma, addr, flags, user->regs);
		if (!(fault & (VM_FAULT_RETRY | VM_FAULT_COMPLETED)))
			mmap_read_unlock(current->mm);
		flags |= FAULT_FLAG_TRIED;
	} while (fault & VM_FAULT_RETRY && !signal_pending(current));

	if (!(fault & (VM_FAULT_ERROR | VM_FAULT_RETRY)))
		nsgx_prefault(addr & PAGE_MASK, error_code & X86_PF_WRITE);
	/* The allocator has called the OOM killer, and Linux too would try again. */
	if (!(fault & VM_FAULT_ERROR) || fault & VM_FAULT_OOM)
		return true;
	if (fault & VM_FAULT_SIGSEGV)
		return bad_access(user, addr, error_code, SIGSEGV, SEGV_MAPERR);
	return bad_access(user, addr, error_code, SIGBUS, BUS_ADRERR);
}

/**
 * nsgx_epcm_fault() - handle an access that the PTE allows and the monitor refused
 * @user:	the thread
 * @addr:	the address
 * @error_code:	the fault's error code
 * @encl:	the enclave that was running, if any
 * @clock:	its clock before the entry
 *
 * A page that was evicted or removed keeps its PTE, so this may be no error.
 * It is one only if the page has been in the EPC since before the entry.
 *
 * Return: whether to try the access again.
 */
bool nsgx_epcm_fault(struct nsgx_user *user, unsigned long addr, unsigned long error_code,
		     struct nsgx_encl *encl, u64 clock)
{
	struct vm_area_struct *vma;
	u64 since = 0;
	int err = 0;

	if (encl && nsgx_in_elrange(encl, addr)) {
		mmap_read_lock(current->mm);
		vma = vma_lookup(current->mm, addr);
		if (nsgx_vma_encl(vma) == encl) {
			err = nsgx_vma_supply(vma, addr, &since);
			nsgx_vma_grow_ahead(vma, addr & PAGE_MASK);
		}
		mmap_read_unlock(current->mm);
		/* It was unmapped meanwhile. */
		if (!vma)
			return true;
	}
	if (since > clock || err == -EINTR)
		return true;
	if (err)
		return bad_access(user, addr, error_code & ~(X86_PF_SGX | X86_PF_PROT),
				  SIGBUS, BUS_ADRERR);
	return bad_access(user, addr, error_code, SIGSEGV, SEGV_ACCERR);
}

/* Returns whether the thread left for a reason that the application need not see. */
bool nsgx_handle_exit(struct nsgx_user *user, const struct nsgx_exit *exit,
		      struct nsgx_encl *encl, u64 clock)
{
	if (exit->reason == NSGX_EXIT_INTERRUPT)
		return true;
	if (exit->reason == NSGX_EXIT_EEXIT) {
		/* A single step, over EEXIT or over a whole enclave that has not opted in. */
		if (user->regs->flags & X86_EFLAGS_TF)
			nsgx_raise(user, X86_TRAP_DB, 0);
		return false;
	}
	if (exit->vector != X86_TRAP_PF) {
		nsgx_raise(user, exit->vector, exit->error_code);
		return false;
	}
	if (exit->error_code & X86_PF_SGX)
		return nsgx_epcm_fault(user, exit->address, exit->error_code, encl, clock);
	return nsgx_page_fault(user, exit->address, exit->error_code);
}
