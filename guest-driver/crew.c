// SPDX-License-Identifier: GPL-2.0
/*
 * Linux's TLB flush waits for each CPU of the address space to take an interrupt. So
 * those that are in the monitor are called out first, and stay out until it is done.
 * This only saves time: space.c sees to the monitor's translations.
 */
#include "crew.h"

static struct nsgx_crew *crew_of(struct mmu_notifier *notifier)
{
	return container_of(notifier, struct nsgx_crew, notifier);
}

static int before_flush(struct mmu_notifier *notifier, const struct mmu_notifier_range *range)
{
	struct nsgx_crew *crew = crew_of(notifier);
	bool recalled;

	/* First, since they may be out before the call that asks them to has returned. */
	WRITE_ONCE(crew->calm_at, rdtsc() + nsgx_times.lengthy);
	recalled = nsgx_recall_residents(crew);
	if (!nsgx_interrupt_stayers(range->mm) && !recalled)
		nsgx_crew_calm(crew);
	return 0;
}

/* Interrupts must be on. The flush may turn out not to be needed, so the wait is bounded. */
void nsgx_crew_await_calm(struct nsgx_crew *crew)
{
	u64 now = rdtsc(), end = now + nsgx_times.lengthy;

	for (; nsgx_before(now, READ_ONCE(crew->calm_at)) && nsgx_before(now, end); now = rdtsc())
		cpu_relax();
}

static struct mmu_notifier *alloc_crew(struct mm_struct *mm)
{
	struct nsgx_crew *crew = kzalloc(sizeof(*crew), GFP_KERNEL_ACCOUNT);

	if (!crew)
		return ERR_PTR(-ENOMEM);
	mutex_init(&crew->lock);
	INIT_LIST_HEAD(&crew->residents);
	return &crew->notifier;
}

static void free_crew(struct mmu_notifier *notifier)
{
	kfree(crew_of(notifier));
}

/* Linux allows no notifier both this callback and space.c's. */
static const struct mmu_notifier_ops notifier_ops = {
	.invalidate_range_start = before_flush,
	.alloc_notifier = alloc_crew,
	.free_notifier = free_crew,
};

/* The current process's, with mmap_lock held for writing. mmu_notifier_put() drops it. */
struct nsgx_crew *nsgx_crew_get_locked(void)
{
	struct mmu_notifier *notifier = mmu_notifier_get_locked(&notifier_ops, current->mm);

	return IS_ERR(notifier) ? ERR_CAST(notifier) : crew_of(notifier);
}
