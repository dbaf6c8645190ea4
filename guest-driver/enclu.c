// SPDX-License-Identifier: GPL-2.0
/*
 * ENCLU is an invalid opcode on AMD. This catches it and carries it out, or does
 * the same for a program that asks by ioctl.
 */
#include <linux/compat.h>
#include <linux/entry-common.h>
#include <linux/kdebug.h>
#include <linux/srcu.h>
#include <linux/uaccess.h>
#include <asm/enclu.h>
#include <asm/trap_pf.h>
#include <asm/vdso.h>

#include "thread.h"
#include "uapi/nsgx.h"

/* Keeps the module while a task sleeps in finish_trap(). */
DEFINE_STATIC_SRCU(trap_srcu);

static bool is_entry(u32 leaf)
{
	return leaf == EENTER || leaf == ERESUME;
}

static __always_inline bool at_enclu(const struct pt_regs *regs)
{
	u8 __user *ip = (u8 __user *)regs->ip;
	u8 last = 0;
	u16 first;

	if (!user_access_begin(ip, NSGX_ENCLU_SIZE))
		return false;
	unsafe_get_user(first, (u16 __user *)ip, end);
	if (first == 0x010f)
		unsafe_get_user(last, ip + 2, end);
end:
	user_access_end();
	return last == 0xd7;
}

/* RBX points at no enclave: the fault is Linux's if it is not even writable. */
static void enter_nothing(struct nsgx_user *user)
{
	unsigned long error_code = X86_PF_USER | X86_PF_WRITE, tcs = user->regs->bx;

	if (nsgx_page_fault(user, tcs, error_code))
		nsgx_epcm_fault(user, tcs, error_code | X86_PF_PROT | X86_PF_SGX, NULL, 0);
}

/**
 * struct attempt - one ENCLU
 * @space:	a reference to its space, or NULL before the first entry
 * @ip:		its address
 * @tcs:	its TCS
 * @clock:	the enclave's clock before the last entry
 * @exit:	how that entry ended
 * @summons:	what nsgx_summon() takes, if a resident is wanted, or zero
 */
struct attempt {
	struct nsgx_space *space;
	unsigned long ip;
	unsigned long tcs;
	u64 clock;
	struct nsgx_exit exit;
	u64 summons;
};

/*
 * Enters once, with interrupts off. Returns true if that was all, and the
 * reference is dropped; else fills in @attempt for finish().
 *
 * A trap can return with interrupts still off. A tick that was held back then
 * lands in user mode, and the enclave's time is user time.
 */
static __always_inline bool enter(struct pt_regs *regs, bool trapped, struct nsgx_space *space,
				  struct attempt *attempt)
{
	unsigned long ip = regs->ip, tcs = regs->bx;
	u64 clock = READ_ONCE(space->encl->clock), summons = 0;
	const struct nsgx_exit *exit = nsgx_run_thread(space, regs, &summons);
	bool done;

	nsgx_count_exit(exit);
	nsgx_count_group_exit(space, exit);
	if (likely(exit->reason == NSGX_EXIT_EEXIT))
		done = !(regs->flags & X86_EFLAGS_TF);
	else
		done = trapped && exit->reason == NSGX_EXIT_INTERRUPT &&
		       !nsgx_before(rdtsc(), READ_ONCE(space->crew->calm_at));
	if (likely(done && !summons && nsgx_space_put_unless_last(space)))
		return true;
	*attempt = (struct attempt){ space, ip, tcs, clock, *exit, summons };
	return false;
}

/* As enter(), if a door leads on from the ENCLU. Nearly every call ends here. */
static __always_inline bool try_door(struct pt_regs *regs, bool trapped, struct attempt *attempt)
{
	struct nsgx_space *space = is_entry(regs->ax) ? nsgx_through_door(regs->bx) : NULL;

	return likely(space) && enter(regs, trapped, space, attempt);
}

/* Returns a reference to the space that the ENCLU is to enter, if there is one. */
static struct nsgx_space *find_space(struct nsgx_user *user)
{
	unsigned long tcs = user->regs->bx;
	struct nsgx_space *space;

	if (!is_entry(user->regs->ax) || !PAGE_ALIGNED(tcs) ||
	    !__is_canonical_address(tcs, __VIRTUAL_MASK_SHIFT + 1)) {
		nsgx_raise(user, X86_TRAP_GP, 0);
		return NULL;
	}
	space = nsgx_space_get(tcs);
	if (!space)
		enter_nothing(user);
	/* After an error, a signal or the OOM killer has its turn, and ENCLU runs again. */
	return IS_ERR(space) ? NULL : space;
}

/* The AEP is usually this very ENCLU, so going back to it gains nothing. */
static bool should_reenter(struct nsgx_user *user, const struct attempt *attempt)
{
	if (attempt->summons)
		nsgx_summon(attempt->space->crew, attempt->summons);
	if (attempt->exit.reason == NSGX_EXIT_INTERRUPT)
		nsgx_crew_await_calm(attempt->space->crew);
	return nsgx_handle_exit(user, &attempt->exit, attempt->space->encl, attempt->clock) &&
	       user->regs->ip == attempt->ip && user->regs->bx == attempt->tcs &&
	       !(read_thread_flags() & EXIT_TO_USER_MODE_WORK & ~_TIF_NEED_RESCHED);
}

/*
 * Does the rest of an ENCLU, until the application has to run. It may sleep, and
 * if the ENCLU @trapped it may return with interrupts off.
 */
static noinline void finish(struct nsgx_user *user, bool trapped, struct attempt *attempt)
{
	struct nsgx_space *space = attempt->space ?: find_space(user);

	if (!space)
		return;
	while (!attempt->space || should_reenter(user, attempt)) {
		cond_resched();
		local_irq_disable();
		if (enter(user->regs, trapped, space, attempt)) {
			if (!trapped)
				local_irq_enable();
			return;
		}
		local_irq_enable();
	}
	nsgx_space_put(space);
}

static __always_inline bool copy_params(struct nsgx_enter *to, const struct nsgx_enter __user *from)
{
	if (!user_access_begin(from, sizeof(*from)))
		return false;
	unsafe_get_user(to->rax, &from->rax, fault);
	unsafe_get_user(to->rcx, &from->rcx, fault);
	unsafe_get_user(to->rdx, &from->rdx, fault);
	unsafe_get_user(to->rsi, &from->rsi, fault);
	unsafe_get_user(to->rdi, &from->rdi, fault);
	unsafe_get_user(to->r11, &from->r11, fault);
	unsafe_get_user(to->rip, &from->rip, fault);
	unsafe_get_user(to->fixup, &from->fixup, fault);
	user_access_end();
	return true;
fault:
	user_access_end();
	return false;
}

long nsgx_ioctl_enter(void __user *arg)
{
	struct pt_regs *regs = current_pt_regs();
	struct attempt attempt __uninitialized;
	struct nsgx_enter params;
	bool done;

	if (!copy_params(&params, arg))
		return -EFAULT;
	if ((params.rax != EENTER && params.rax != ERESUME) || in_compat_syscall() ||
	    params.rip >= TASK_SIZE_MAX || params.fixup >= TASK_SIZE_MAX)
		return -EINVAL;

	regs->ax = params.rax;
	regs->cx = params.rcx;
	regs->dx = params.rdx;
	regs->si = params.rsi;
	regs->di = params.rdi;
	regs->r11 = params.r11;
	regs->ip = params.rip;
	nsgx_count(ioctl_entries, 1);

	attempt.space = NULL;
	local_irq_disable();
	done = try_door(regs, false, &attempt);
	local_irq_enable();
	if (unlikely(!done))
		finish(&(struct nsgx_user){ regs, params.fixup }, false, &attempt);
	/* This becomes RAX again. It is a leaf's number, so Linux takes it for no error. */
	return (u32)regs->ax;
}

/*
 * The trap came from user mode, so all that forbids sleeping is the die chain's
 * RCU section and the interrupt flag. This leaves both for a while.
 */
static noinline int finish_trap(struct notifier_block *block, struct pt_regs *regs, bool ours,
				struct attempt *attempt)
{
	bool last = !rcu_access_pointer(block->next);
	struct nsgx_user user = { .regs = regs };
	int index = srcu_read_lock(&trap_srcu);

	local_irq_enable();
	rcu_read_unlock();
	ours = ours || at_enclu(regs);
	if (ours)
		finish(&user, true, attempt);
	else
		ours = nsgx_desk_trap(regs);
	if (!ours && !last)
		nsgx_raise(&user, X86_TRAP_UD, 0);
	rcu_read_lock();
	local_irq_disable();
	srcu_read_unlock(&trap_srcu, index);

	/* The chain may go on only if it ends here: a pointer to the next would be stale. */
	return ours || !last ? NOTIFY_STOP : NOTIFY_DONE;
}

static __always_inline bool is_invalid_opcode(unsigned long event, const struct die_args *args)
{
	return event == DIE_TRAP && args->trapnr == X86_TRAP_UD &&
	       user_mode(args->regs) && user_64bit_mode(args->regs);
}

static __always_inline bool is_in_vdso(unsigned long ip)
{
	const mm_context_t *context = &current->mm->context;

	return context->vdso && ip - (unsigned long)context->vdso < context->vdso_image->size;
}

/* Takes an ENCLU whose opcode can be read without a fault. */
static int on_trap_first(struct notifier_block *block, unsigned long event, void *data)
{
	struct attempt attempt __uninitialized;
	struct die_args *args = data;
	bool ours;

	if (!is_invalid_opcode(event, args))
		return NOTIFY_DONE;
	pagefault_disable();
	ours = at_enclu(args->regs);
	pagefault_enable();
	if (unlikely(!ours))
		return NOTIFY_DONE;

	if (is_in_vdso(args->regs->ip) && args->regs->ax == EENTER)
		nsgx_count(vdso_entries, 1);
	attempt.space = NULL;
	if (likely(try_door(args->regs, true, &attempt)))
		return NOTIFY_STOP;
	return finish_trap(block, args->regs, true, &attempt);
}

/* To look at the others means to sleep, so that comes after all other notifiers. */
static int on_trap_last(struct notifier_block *block, unsigned long event, void *data)
{
	struct die_args *args = data;

	if (!is_invalid_opcode(event, args))
		return NOTIFY_DONE;
	return finish_trap(block, args->regs, false, &(struct attempt){});
}

static struct notifier_block first_notifier = {
	.notifier_call = on_trap_first,
	.priority = INT_MAX,
};

static struct notifier_block last_notifier = {
	.notifier_call = on_trap_last,
	.priority = INT_MIN,
};

int __init nsgx_enclu_init(void)
{
	int err = register_die_notifier(&last_notifier);

	if (err)
		return err;
	err = register_die_notifier(&first_notifier);
	if (err)
		nsgx_enclu_exit();
	return err;
}

void nsgx_enclu_exit(void)
{
	unregister_die_notifier(&first_notifier);
	unregister_die_notifier(&last_notifier);
	synchronize_srcu(&trap_srcu);
	/* For the last lines of finish_trap(). */
	synchronize_rcu();
}
