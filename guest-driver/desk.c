// SPDX-License-Identifier: GPL-2.0
/*
 * A thread that posts at a desk waits for its answer in user mode, where Linux may give
 * it a signal whose frame would land on the stack that the enclave is using. So the desk
 * has a piece of task work, which Linux runs before any signal, stop, freeze or exit.
 * That ends the binding, and puts the thread where the ioctl would have left it.
 */
#include <linux/module.h>
#include <linux/ptrace.h>
#include <linux/task_work.h>
#include <linux/uaccess.h>

#include "binding.h"
#include "thread.h"

/* Linux runs task work at other times too, so a desk is taken only at every so many ioctls. */
#define OFFER_EVERY	16

static_assert(offsetof(struct nsgx_desk, exit) == offsetof(struct nsgx_mailbox, thread.exit));
static_assert(offsetof(struct nsgx_desk, state) == offsetof(struct nsgx_mailbox, state));
static_assert(NSGX_DESK_POSTED == NSGX_MAIL_POSTED && NSGX_DESK_DONE == NSGX_MAIL_DONE);

/**
 * struct desk - one thread's desk, until the task work has run. Only that thread uses it.
 * @binding:	has the page
 * @work:	the task work
 * @hash:	its place in desks
 * @task:	the thread
 * @program:	the thread's self_exec_id
 * @params:	those of the last ioctl that offered the desk
 * @tcs:	that ioctl's TCS
 * @clock:	the enclave's clock then
 */
struct desk {
	struct nsgx_binding binding;
	struct callback_head work;
	struct hlist_node hash;
	const struct task_struct *task;
	u64 program;
	struct nsgx_enter_at_desk params;
	unsigned long tcs;
	u64 clock;
};

static DEFINE_HASHTABLE(desks, 8);
static DEFINE_SPINLOCK(desks_lock);
static DEFINE_PER_CPU(unsigned int, ioctls);
/* The TCS for which a desk that is still taken was last offered here. It only steers. */
static DEFINE_PER_CPU(unsigned long, last_tcs);

static struct desk *own_desk(void)
{
	struct desk *desk;

	spin_lock(&desks_lock);
	hash_for_each_possible(desks, desk, hash, (unsigned long)current) {
		if (desk->task == current)
			break;
	}
	spin_unlock(&desks_lock);
	return desk;
}

/* After an exec, the desk must not choose the registers of a program that may have more rights. */
static bool is_posting(const struct desk *desk, const struct pt_regs *regs)
{
	return desk->program == current->self_exec_id && !(current->flags & PF_EXITING) &&
	       regs->ip >= desk->params.start && regs->ip < desk->params.end;
}

static void report(const struct desk *desk, struct pt_regs *regs, const struct nsgx_exit *exit)
{
	struct nsgx_user user = { regs, desk->params.enter.fixup };
	struct nsgx_space *space;

	nsgx_count_exit(exit);
	nsgx_count(handed_over, 1);
	nsgx_count(posted_entries, 1);
	scoped_guard(rcu)
		space = nsgx_through_door(desk->tcs);
	nsgx_handle_exit(&user, exit, space ? space->encl : NULL, desk->clock);
	if (space) {
		nsgx_count_group_exit(space, exit);
		nsgx_space_put(space);
	}
}

/* The program may have made the answer up, but can only give itself a fault or a signal by that. */
static void take_back(struct desk *desk, struct pt_regs *regs)
{
	struct nsgx_desk *shared = desk->binding.desk;
	struct nsgx_thread answer;
	u64 state;

	nsgx_unbind(&desk->binding);
	state = xchg(&shared->state, NSGX_DESK_EMPTY);
	if (!is_posting(desk, regs))
		return;
	memcpy(&answer, shared, offsetof(struct nsgx_thread, page_table));
	/* So that the compiler reads only the copy. */
	barrier();
	if (state == NSGX_DESK_POSTED)
		nsgx_count(withdrawn, 1);
	if (state != NSGX_DESK_DONE || answer.exit.reason == NSGX_EXIT_FAULT) {
		regs->ip = desk->params.end;
		return;
	}
	store_registers(regs, &answer.registers);
	if (answer.exit.reason != NSGX_EXIT_EEXIT)
		report(desk, regs, &answer.exit);
}

/* After an invalid opcode in user mode. Returns whether that asked for the desk to be taken back. */
bool nsgx_desk_trap(struct pt_regs *regs)
{
	struct desk *desk = own_desk();

	if (!desk || !is_posting(desk, regs))
		return false;
	if (READ_ONCE(desk->binding.desk->state) != NSGX_DESK_DONE)
		nsgx_binding_was_slow(&desk->binding);
	take_back(desk, regs);
	return true;
}

static void put_away(struct callback_head *work)
{
	struct desk *desk = container_of(work, struct desk, work);
	struct page *page = virt_to_page(desk->binding.desk);

	take_back(desk, current_pt_regs());
	this_cpu_write(last_tcs, 0);
	scoped_guard(spinlock, &desks_lock)
		hash_del(&desk->hash);
	unpin_user_pages_dirty_lock(&page, 1, true);
	kfree(desk);
	module_put(THIS_MODULE);
}

static struct desk *new_desk(unsigned long addr)
{
	struct desk *desk __free(kfree) = kzalloc(sizeof(*desk), GFP_KERNEL_ACCOUNT);
	struct page *page;

	if (!desk || !PAGE_ALIGNED(addr) ||
	    pin_user_pages_fast(addr, 1, FOLL_WRITE | FOLL_LONGTERM, &page) != 1)
		return NULL;
	init_task_work(&desk->work, put_away);
	/* Another kind of page could be one that the host shares, or that a file system writes. */
	if (!folio_test_anon(page_folio(page)) || task_work_add(current, &desk->work, TWA_NONE)) {
		unpin_user_page(page);
		return NULL;
	}
	__module_get(THIS_MODULE);
	desk->binding.desk = page_address(page);
	desk->task = current;
	desk->program = current->self_exec_id;
	desk->params.desk = addr;
	scoped_guard(spinlock, &desks_lock)
		hash_add(desks, &desk->hash, (unsigned long)current);
	return no_free_ptr(desk);
}

static void offer(const struct nsgx_enter_at_desk *params, struct nsgx_space *space,
		  unsigned long tcs)
{
	struct desk *desk = own_desk() ?: new_desk(params->desk);

	if (!desk)
		return;
	if (desk->params.desk != params->desk || desk->program != current->self_exec_id) {
		/* The task work makes way for the next offer. */
		set_thread_flag(TIF_NOTIFY_RESUME);
		return;
	}
	/* It may still be bound, at another resident and for another enclave. */
	nsgx_unbind(&desk->binding);
	desk->params = *params;
	desk->tcs = tcs;
	desk->clock = READ_ONCE(space->encl->clock);
	this_cpu_write(last_tcs, tcs);
	nsgx_bind(&desk->binding, space, tcs);
}

static noinline void try_offer(const void __user *arg, unsigned long tcs)
{
	struct nsgx_enter_at_desk params;
	struct nsgx_space *space;

	this_cpu_write(last_tcs, 0);
	/* A debugger would step through the wait, which also needs RDTSC. */
	if (current->ptrace || test_thread_flag(TIF_NOTSC))
		return;
	scoped_guard(rcu)
		space = nsgx_through_door(tcs);
	if (!space)
		return;
	if (atomic_read(&space->crew->polling) && !copy_from_user(&params, arg, sizeof(params)) &&
	    params.desk && params.end < TASK_SIZE_MAX && params.enter.fixup < TASK_SIZE_MAX)
		offer(&params, space, tcs);
	nsgx_space_put(space);
}

long nsgx_ioctl_enter_at_desk(void __user *arg)
{
	unsigned long tcs = current_pt_regs()->bx;
	long result = nsgx_ioctl_enter(arg);

	if (NSGX_HAS_DESKS && result >= 0 &&
	    (!(this_cpu_inc_return(ioctls) % OFFER_EVERY) || this_cpu_read(last_tcs) == tcs ||
	     READ_ONCE(nsgx_residents) == NSGX_ALWAYS))
		try_offer(arg, tcs);
	return result;
}

void nsgx_desks_exit(void)
{
	/* For the last lines of put_away(). */
	synchronize_rcu_tasks();
}
