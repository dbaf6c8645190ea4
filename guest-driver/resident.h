/* SPDX-License-Identifier: GPL-2.0 */
/*
 * What resident.c, handover.c and binding.c share.
 */
#ifndef NSGX_RESIDENT_H
#define NSGX_RESIDENT_H

#include <linux/cred.h>
#include <linux/workqueue.h>

#include "crew.h"

/* In round trips: the loss that ends a new stay, the most that can be saved up, and a recall. */
#define FIRST_CREDIT	16
#define MOST_CREDIT	64
#define RECALL_COST	3

/**
 * struct resident - one thread, and its mailbox
 * @mailbox:	aligned as the monitor wants
 * @taken:	bit 0 is held by the caller that is using the mailbox, or by a binding
 * @binding:	that binding, under binding.c's lock
 * @cpu:	where it is in the monitor, or -1
 * @cgroups:	its cgroups when it went in; only compared
 * @usual:	what a call took the caller who summoned it
 * @credit:	the time that it has saved, less what it has cost
 * @served:	its calls in this stay
 * @wanted:	it has been summoned, and its stay has not ended
 * @retired:	it has left the crew, and is about to end
 * @crew:	a reference
 * @link:	its place there
 * @process:	its thread group; only compared
 * @uid:	its real user, who may send it signals
 * @policy:	that of the caller who made it; SCHED_RESET_ON_FORK may have given it another
 * @nice:	likewise
 * @task:	its thread, once that has run
 * @worker:	the same, for Linux's functions
 * @wait:	for a summons
 * @burial:	frees it, which its own thread can't
 * @rcu:	for freeing
 */
struct resident {
	struct nsgx_mailbox mailbox __aligned(512);
	unsigned long taken ____cacheline_aligned;
	struct nsgx_binding *binding;
	int cpu;
	const void *cgroups;
	u64 usual;
	atomic_long_t credit;
	unsigned long served;
	bool wanted;
	bool retired;
	struct nsgx_crew *crew;
	struct list_head link;
	const struct signal_struct *process;
	kuid_t uid;
	unsigned int policy;
	int nice;
	struct task_struct *task;
	struct vhost_task *worker;
	wait_queue_head_t wait;
	struct work_struct burial;
	struct rcu_head rcu;
};

static inline bool is_forced(void)
{
	return READ_ONCE(nsgx_residents) == NSGX_ALWAYS;
}

static inline const void *cgroups_of(struct task_struct *task)
{
	return rcu_access_pointer(task->cgroups);
}

/* The C library's setuid() does not reach a resident, so one that has the old user is left to end. */
static inline bool is_the_callers(const struct resident *resident)
{
	return resident->process == current->signal && uid_eq(resident->uid, current_uid());
}

/* handover.c */
struct resident *nsgx_take_resident(struct nsgx_crew *crew);

/* binding.c */
void nsgx_try_unbind(struct resident *resident);
void nsgx_end_binding(struct resident *resident);

#endif /* NSGX_RESIDENT_H */
