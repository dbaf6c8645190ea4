/* SPDX-License-Identifier: GPL-2.0 */
/*
 * How often calls come and how long they last, which decides how they are made.
 * Times are in TSC cycles. They only steer: no wrong one can do harm.
 */
#ifndef NSGX_PACE_H
#define NSGX_PACE_H

#include <linux/hrtimer.h>
#include <asm/msr.h>

#include "driver.h"

/* So many calls in a row make a burst. */
#define NSGX_BURST	16

/**
 * struct nsgx_times - what this machine's round trip makes of the rules
 * @round_trip:	to the monitor and back
 * @gap:	calls that are on average closer together than this are frequent
 * @lengthy:	a call that lasts longer than this is lengthy
 * @memory:	how long an enclave counts as lengthy after a thread has stayed in it
 * @longest:	no deadline is further off
 */
struct nsgx_times {
	u64 round_trip;
	u64 gap;
	u64 lengthy;
	u64 memory;
	u64 longest;
};

extern struct nsgx_times nsgx_times;

/**
 * struct nsgx_pace - one CPU's ordinary entries. Interrupts must be off while it is used.
 * @calls:	how many the burst has had
 * @since:	when it began
 * @inside:	how long they took in all
 * @stayer:	the address space whose lengthy enclave is running here, or NULL
 * @secs:	that enclave
 * @deadline:	the timer of Linux's at which the monitor was last told to end its slice
 * @timer:	never started; it leads to the CPU's timers
 */
struct nsgx_pace {
	unsigned int calls;
	u64 since;
	u64 inside;
	struct mm_struct *stayer;
	u32 secs;
	ktime_t deadline;
	struct hrtimer timer;
};

DECLARE_PER_CPU(struct nsgx_pace, nsgx_paces);

/* A CPU whose TSC is behind that of the one that set the deadline finds it passed. */
static __always_inline bool nsgx_before(u64 now, u64 deadline)
{
	return deadline - now < nsgx_times.longest;
}

void nsgx_pace_init(void);
void nsgx_pace_online(void);
u64 nsgx_slice_to_timer(void);
void nsgx_stay(struct nsgx_thread *thread);
u64 nsgx_end_burst(u64 now);
bool nsgx_interrupt_stayers(struct mm_struct *mm);

#endif /* NSGX_PACE_H */
