// SPDX-License-Identifier: GPL-2.0
/*
 * A CPU takes no interrupt while it is in the monitor. Nobody minds that for a short
 * call, but a thread that stays would make timers and TLB flushes wait for the end
 * of its slice. So in an enclave whose calls are lengthy, a slice ends at the CPU's
 * next timer, and a thread is called out before a flush.
 */
#include <asm/tsc.h>

#include "pace.h"

/* A resident then saves 6% of the time or more, on an EPYC 7543. */
#define GAP_MICROSECONDS	100

struct nsgx_times nsgx_times __ro_after_init;
DEFINE_PER_CPU(struct nsgx_pace, nsgx_paces);

void __init nsgx_pace_init(void)
{
	u64 least = U64_MAX, millisecond = tsc_khz ?: 2000000;

	for (int i = 0; i < 4; i++) {
		u64 start = rdtsc_ordered();

		/* It names no enclave, so the monitor has nothing to do. */
		if (nsgx_call(NSGX_INTERRUPT, U64_MAX, 0, 0) != SVSM_INVALID_PARAMETER) {
			/* Data may be sealed to its image. With no times, no call is frequent or lengthy. */
			pr_info("this monitor is too old for residents\n");
			return;
		}
		least = min(least, rdtsc_ordered() - start);
	}
	nsgx_times = (struct nsgx_times){
		.round_trip = least,
		.gap = max(4 * least, millisecond * GAP_MICROSECONDS / 1000),
		.memory = 100 * millisecond,
		.longest = 1000 * millisecond,
	};
	nsgx_times.lengthy = 2 * nsgx_times.gap;
}

static enum hrtimer_restart never(struct hrtimer *timer)
{
	return HRTIMER_NORESTART;
}

/* On the CPU itself. */
void nsgx_pace_online(void)
{
	hrtimer_setup(this_cpu_ptr(&nsgx_paces.timer), never, CLOCK_MONOTONIC, HRTIMER_MODE_ABS);
}

static ktime_t next_timer(void)
{
	return READ_ONCE(this_cpu_ptr(&nsgx_paces.timer)->base->cpu_base->expires_next);
}

/* The slice that ends at this CPU's next timer, but leaves time to get something done. */
u64 nsgx_slice_to_timer(void)
{
	ktime_t deadline = next_timer();
	s64 least = 2 * nsgx_times.round_trip * NSEC_PER_SEC / nsgx_times.longest;

	this_cpu_write(nsgx_paces.deadline, deadline);
	/* Timers then run from the tick, and nobody keeps the deadline. */
	if (hrtimer_resolution > 1)
		return 0;
	return max3(ktime_sub(deadline, ktime_get()), least, 1);
}

/* Before an entry to a lengthy enclave. */
void nsgx_stay(struct nsgx_thread *thread)
{
	struct nsgx_pace *pace = this_cpu_ptr(&nsgx_paces);

	if (pace->deadline != next_timer())
		thread->slice = nsgx_slice_to_timer();
	WRITE_ONCE(pace->secs, thread->secs);
	/* Pairs with the load in nsgx_interrupt_stayers(). */
	smp_store_release(&pace->stayer, current->mm);
}

/* Returns how long a call of the burst took, if they were frequent, or else zero. */
u64 nsgx_end_burst(u64 now)
{
	struct nsgx_pace *pace = this_cpu_ptr(&nsgx_paces);
	bool frequent = now - pace->since < NSGX_BURST * nsgx_times.gap;
	u64 usual = pace->inside / NSGX_BURST;

	pace->calls = 0;
	pace->inside = 0;
	pace->since = now;
	return frequent ? usual : 0;
}

/* Returns whether a thread of @mm was in a lengthy enclave. */
bool nsgx_interrupt_stayers(struct mm_struct *mm)
{
	u64 last = U64_MAX;
	int cpu;

	for_each_cpu(cpu, mm_cpumask(mm)) {
		struct nsgx_pace *pace = per_cpu_ptr(&nsgx_paces, cpu);

		/* Pairs with the store in nsgx_stay(). */
		if (smp_load_acquire(&pace->stayer) != mm || READ_ONCE(pace->secs) == last)
			continue;
		last = READ_ONCE(pace->secs);
		nsgx_call(NSGX_INTERRUPT, last, 0, 0);
		nsgx_count(call_outs, 1);
	}
	return last != U64_MAX;
}
