// SPDX-License-Identifier: GPL-2.0
/*
 * Hands a call to a resident. The mailbox is the driver's, and the caller waits for the
 * answer with interrupts off, so to the rest of Linux a call is the same whichever CPU
 * runs it.
 */
#include "resident.h"
#include "svsm.h"

/* At a post, before it is withdrawn. The time may have passed while the host ran neither CPU. */
#define FEWEST_LOOKS	4

/* Returns whether the monitor has claimed the thread. If not, it never will. */
static bool await_claim(struct resident *resident, u64 start)
{
	u64 end = start + (is_forced() ? nsgx_times.memory : 2 * nsgx_times.round_trip);
	u64 *state = &resident->mailbox.state;
	unsigned int looks = 0;

	do {
		cpu_relax();
		if (READ_ONCE(*state) != NSGX_MAIL_POSTED)
			return true;
	} while (READ_ONCE(resident->cpu) >= 0 &&
		 (++looks < FEWEST_LOOKS || nsgx_before(rdtsc(), end)));
	return cmpxchg(state, NSGX_MAIL_POSTED, NSGX_MAIL_EMPTY) != NSGX_MAIL_POSTED;
}

static void await_answer(struct resident *resident, struct nsgx_thread *thread)
{
	u64 *state = &resident->mailbox.state, since = rdtsc();

	/* Pairs with the store in stay_once(), which comes after the monitor's answer. */
	while (READ_ONCE(*state) != NSGX_MAIL_DONE && smp_load_acquire(&resident->cpu) >= 0) {
		/* A lengthy call goes on here, where it keeps to this CPU's timers and takes only one. */
		if (rdtsc() - since > nsgx_times.lengthy) {
			nsgx_call(NSGX_INTERRUPT, thread->secs, 0, 0);
			nsgx_count(call_outs, 1);
			since = rdtsc();
		}
		cpu_relax();
	}
	/* The monitor writes the results first. */
	if (smp_load_acquire(state) == NSGX_MAIL_DONE)
		memcpy(thread, &resident->mailbox.thread, offsetof(struct nsgx_thread, page_table));
	else
		thread->exit = NSGX_REFUSED_ENTRY;
}

static bool post(struct resident *resident, struct nsgx_thread *thread)
{
	u64 start = rdtsc();
	bool claimed;
	long gain;

	resident->mailbox.thread = *thread;
	/* The monitor reads the thread once it has claimed this. */
	smp_store_release(&resident->mailbox.state, NSGX_MAIL_POSTED);
	claimed = await_claim(resident, start);
	if (claimed) {
		await_answer(resident, thread);
		WRITE_ONCE(resident->served, resident->served + 1);
		nsgx_count(handed_over, 1);
	} else {
		nsgx_count(withdrawn, 1);
	}

	gain = (claimed ? READ_ONCE(resident->usual) : 0) - (rdtsc() - start);
	if (gain < 0 || atomic_long_read(&resident->credit) < MOST_CREDIT * nsgx_times.round_trip) {
		if (atomic_long_add_negative(gain, &resident->credit) && !is_forced())
			WRITE_ONCE(resident->mailbox.recalled, 1);
	}
	return claimed;
}

static __always_inline struct resident *take_resident(struct nsgx_crew *crew)
{
	struct resident *resident, *busy = NULL;

	list_for_each_entry_rcu(resident, &crew->residents, link, irqs_disabled()) {
		/* Pairs with the store in stay_once(). */
		int cpu = smp_load_acquire(&resident->cpu);

		if (cpu < 0 || !cpumask_test_cpu(cpu, current->cpus_ptr) || !is_the_callers(resident) ||
		    READ_ONCE(resident->cgroups) != cgroups_of(current))
			continue;
		if (!test_and_set_bit_lock(0, &resident->taken))
			return resident;
		if (READ_ONCE(resident->binding))
			busy = resident;
	}
	WRITE_ONCE(crew->crowded, true);
	if (!busy)
		return NULL;
	nsgx_try_unbind(busy);
	return test_and_set_bit_lock(0, &busy->taken) ? NULL : busy;
}

/*
 * Takes the mailbox of a resident that may serve the caller, if need be from a desk that
 * is between calls. Interrupts must be off.
 */
struct resident *nsgx_take_resident(struct nsgx_crew *crew)
{
	return take_resident(crew);
}

static __always_inline bool try_hand_over(struct nsgx_crew *crew, struct nsgx_thread *thread)
{
	struct resident *resident = take_resident(crew);
	bool done;

	if (!resident)
		return false;
	done = !READ_ONCE(resident->mailbox.recalled) && post(resident, thread);
	clear_bit_unlock(0, &resident->taken);
	return done;
}

/*
 * A call of its own would start the monitor's timer on this CPU, which costs more than the
 * wait. But a resident that is out for a TLB flush waits for this CPU's interrupts.
 */
static noinline bool hand_over_on_return(struct nsgx_crew *crew, struct nsgx_thread *thread)
{
	u64 back_by = READ_ONCE(crew->back_by);

	if (!back_by)
		return false;
	while (READ_ONCE(crew->back_by) == back_by && nsgx_before(rdtsc(), back_by) &&
	       !nsgx_before(rdtsc(), READ_ONCE(crew->calm_at)))
		cpu_relax();
	return atomic_read(&crew->polling) && try_hand_over(crew, thread);
}

/* Has a resident carry out an ENTER, and returns whether one did. Interrupts must be off. */
bool nsgx_hand_over(struct nsgx_crew *crew, struct nsgx_thread *thread)
{
	return (atomic_read(&crew->polling) && try_hand_over(crew, thread)) ||
	       hand_over_on_return(crew, thread);
}

/* Has the residents leave the monitor for a moment. Returns whether there were any. */
bool nsgx_recall_residents(struct nsgx_crew *crew)
{
	struct resident *resident;

	if (!atomic_read(&crew->polling))
		return false;
	guard(rcu)();
	list_for_each_entry_rcu(resident, &crew->residents, link) {
		WRITE_ONCE(resident->mailbox.recalled, 1);
		atomic_long_sub(RECALL_COST * nsgx_times.round_trip, &resident->credit);
	}
	return true;
}
