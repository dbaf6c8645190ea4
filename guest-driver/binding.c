// SPDX-License-Identifier: GPL-2.0
/*
 * A binding lets a program post to a resident by itself. Its desk supplies only
 * registers: the address space and the enclave are in the resident's mailbox.
 *
 * A binding ends before its resident takes another interrupt. So it outlives neither the
 * process nor a page table that the monitor may walk, as Linux frees none while a CPU of
 * the process has interrupts off. And it counts as a thread inside, so no flush is put off.
 */
#include "binding.h"
#include "resident.h"
#include "thread.h"

static DEFINE_RAW_SPINLOCK(lock);
/* At most one for each CPU. */
static LIST_HEAD(bindings);

static u64 bound_state(const struct nsgx_binding *binding)
{
	return __pa(binding->desk) | NSGX_MAIL_BOUND;
}

/* Nobody times a desk's calls, so only a resident that has been saving time gets one. */
static bool has_paid(const struct resident *resident)
{
	return atomic_long_read(&resident->credit) > (long)(FIRST_CREDIT * nsgx_times.round_trip) ||
	       is_forced();
}

static void bind_to(struct resident *resident, struct nsgx_binding *binding,
		    struct nsgx_space *space, unsigned long tcs)
{
	binding->resident = resident;
	binding->space = space;
	binding->counted = READ_ONCE(resident->mailbox.answered);
	list_add(&binding->link, &bindings);
	WRITE_ONCE(resident->binding, binding);

	nsgx_come_inside(space, &resident->mailbox.thread);
	WRITE_ONCE(binding->desk->state, NSGX_DESK_EMPTY);
	WRITE_ONCE(binding->desk->patience, is_forced() ? nsgx_times.memory : nsgx_times.gap);
	WRITE_ONCE(binding->desk->tcs, tcs);
	/* The monitor reads the thread once it has claimed this. */
	smp_store_release(&resident->mailbox.state, bound_state(binding));
}

/* Binds the current thread's desk, which is not bound, if a resident is there for it. */
void nsgx_bind(struct nsgx_binding *binding, struct nsgx_space *space, unsigned long tcs)
{
	struct resident *resident;

	guard(irq)();
	resident = nsgx_take_resident(space->crew);
	if (!resident)
		return;
	raw_spin_lock(&lock);
	/* One that is still in the monitor has yet to call nsgx_end_binding(). */
	if (READ_ONCE(resident->cpu) >= 0 && has_paid(resident))
		bind_to(resident, binding, space, tcs);
	else
		clear_bit_unlock(0, &resident->taken);
	raw_spin_unlock(&lock);
}

static void count(struct nsgx_binding *binding)
{
	struct resident *resident = binding->resident;
	u64 calls = READ_ONCE(resident->mailbox.answered) - binding->counted;

	binding->counted += calls;
	WRITE_ONCE(resident->served, resident->served + calls);
	nsgx_count(entries, calls);
	nsgx_count(eexits, calls);
	nsgx_count(handed_over, calls);
	nsgx_count(posted_entries, calls);
	nsgx_group_count(binding->space->encl->group, NSGX_CALLS, calls);
}

/* Brings the counters up to date. */
void nsgx_count_bindings(void)
{
	struct nsgx_binding *binding;

	raw_spin_lock_irq(&lock);
	list_for_each_entry(binding, &bindings, link)
		count(binding);
	raw_spin_unlock_irq(&lock);
}

/* The monitor must have no more use for the desk. */
static void release(struct nsgx_binding *binding)
{
	struct resident *resident = binding->resident;

	count(binding);
	WRITE_ONCE(binding->desk->tcs, 0);
	list_del(&binding->link);
	binding->resident = NULL;
	WRITE_ONCE(resident->binding, NULL);
	/* The last use of the space, which nsgx_space_put() may be about to free. */
	smp_mb__before_atomic();
	atomic_dec(&binding->space->inside);
	clear_bit_unlock(0, &resident->taken);
}

/* Fails while a thread runs. */
static bool try_release(struct nsgx_binding *binding)
{
	u64 state = bound_state(binding);

	if (!try_cmpxchg(&binding->resident->mailbox.state, &state, NSGX_MAIL_EMPTY))
		return false;
	release(binding);
	return true;
}

/* For a caller who needs the mailbox. Interrupts must be off. */
void nsgx_try_unbind(struct resident *resident)
{
	if (READ_ONCE(resident->mailbox.state) == NSGX_MAIL_CLAIMED)
		return;
	raw_spin_lock(&lock);
	if (resident->binding)
		try_release(resident->binding);
	raw_spin_unlock(&lock);
}

/* The resident has left the monitor, and still has interrupts off. */
void nsgx_end_binding(struct resident *resident)
{
	raw_spin_lock(&lock);
	if (resident->binding) {
		WRITE_ONCE(resident->mailbox.state, NSGX_MAIL_EMPTY);
		release(resident->binding);
	}
	raw_spin_unlock(&lock);
}

/* Its thread has waited in vain. */
void nsgx_binding_was_slow(struct nsgx_binding *binding)
{
	raw_spin_lock_irq(&lock);
	if (binding->resident)
		atomic_long_sub(nsgx_times.gap, &binding->resident->credit);
	raw_spin_unlock_irq(&lock);
}

/* Returns whether a thread is still running, and then in which enclave. */
static bool release_idle(const struct nsgx_binding *only, const struct nsgx_space *space,
			 bool recall, u32 *secs)
{
	struct nsgx_binding *binding, *next;
	bool running = false;

	raw_spin_lock_irq(&lock);
	list_for_each_entry_safe(binding, next, &bindings, link) {
		if ((binding != only && binding->space != space) || try_release(binding))
			continue;
		/* Or the program could keep it claimed with one post after another. */
		if (recall)
			WRITE_ONCE(binding->resident->mailbox.recalled, 1);
		*secs = binding->space->encl->secs;
		running = true;
	}
	raw_spin_unlock_irq(&lock);
	return running;
}

/* Ends a binding, or all of a space's. A thread that takes more than a gap to leave gets an AEX. */
static void unbind(const struct nsgx_binding *only, const struct nsgx_space *space)
{
	u64 since = rdtsc();
	bool late = false;
	u32 secs;

	while (release_idle(only, space, late, &secs)) {
		if (late) {
			nsgx_call(NSGX_INTERRUPT, secs, 0, 0);
			nsgx_count(call_outs, 1);
			since = rdtsc();
		}
		cpu_relax();
		late = rdtsc() - since > nsgx_times.gap;
	}
}

void nsgx_unbind(const struct nsgx_binding *binding)
{
	unbind(binding, NULL);
}

void nsgx_unbind_space(const struct nsgx_space *space)
{
	unbind(NULL, space);
}
