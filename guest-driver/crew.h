/* SPDX-License-Identifier: GPL-2.0 */
/*
 * What crew.c, resident.c and handover.c offer.
 */
#ifndef NSGX_CREW_H
#define NSGX_CREW_H

#include <linux/mmu_notifier.h>

#include "pace.h"

/**
 * struct nsgx_crew - those who are in the monitor for one address space
 * @notifier:	tells of TLB flushes before they are made; it counts the references
 * @calm_at:	until then, those who have left for a flush stay out
 * @polling:	how many residents are in the monitor
 * @back_by:	if not zero, one has left for its CPU's interrupts, and should be back by then
 * @crowded:	a caller has found none of them that it could use
 * @no_spare:	the last resident found no idle CPU
 * @not_before:	no resident is summoned until then
 * @penalty:	how long the last summons that did not pay put off the next
 * @lock:	protects changes to the list, and to its members' wanted
 * @residents:	read under RCU
 */
struct nsgx_crew {
	struct mmu_notifier notifier;
	u64 calm_at;
	atomic_t polling;
	u64 back_by;
	bool crowded;
	bool no_spare;
	u64 not_before;
	u64 penalty;
	struct mutex lock;	/* see above */
	struct list_head residents;
};

/* crew.c */
struct nsgx_crew *nsgx_crew_get_locked(void);
void nsgx_crew_await_calm(struct nsgx_crew *crew);

/* The flush has been made. */
static inline void nsgx_crew_calm(struct nsgx_crew *crew)
{
	if (READ_ONCE(crew->calm_at))
		WRITE_ONCE(crew->calm_at, 0);
}

/* resident.c */
enum nsgx_residents { NSGX_OFF, NSGX_AUTO, NSGX_ALWAYS };

extern enum nsgx_residents nsgx_residents;

int nsgx_residents_init(void);
void nsgx_residents_exit(void);
bool nsgx_may_summon(struct nsgx_crew *crew, u64 now);
void nsgx_summon(struct nsgx_crew *crew, u64 usual);

/* handover.c */
bool nsgx_hand_over(struct nsgx_crew *crew, struct nsgx_thread *thread);
bool nsgx_recall_residents(struct nsgx_crew *crew);

/* Whether one is in the monitor, or soon will be. */
static __always_inline bool nsgx_has_resident(struct nsgx_crew *crew)
{
	return atomic_read(&crew->polling) || READ_ONCE(crew->back_by);
}

#endif /* NSGX_CREW_H */
