/* SPDX-License-Identifier: GPL-2.0 */
/*
 * What the entry path needs of space.c.
 */
#ifndef NSGX_SPACE_H
#define NSGX_SPACE_H

#include <linux/hashtable.h>
#include <linux/mmu_notifier.h>

#include "crew.h"

#define NSGX_DOOR_BITS	10

/**
 * struct nsgx_space - an enclave in one address space
 * @notifier:	tells of TLB flushes; its mm is the address space
 * @crew:	a reference to that of the address space
 * @lengthy_until: until then, threads are expected to stay inside: see pace.c
 * @ref:	held by each door and each thread
 * @encl:	the enclave
 * @id:		its name for the monitor
 * @link:	its place in the enclave's list, under space.c's doors_lock
 * @sibling:	its place in the process's list, under the same
 * @doors:	its doors, under the same
 * @rcu:	for freeing
 * @inside:	the threads that are in the monitor, and its bindings
 * @lock:	protects the fields below
 * @generation:	raised when the stale range changes
 * @start:	the start of the stale range, which the next entry drops
 * @end:	its end, or zero if it is empty
 */
struct nsgx_space {
	struct mmu_notifier *notifier;
	struct nsgx_crew *crew;
	u64 lengthy_until;
	refcount_t ref;
	struct nsgx_encl *encl;
	u64 id;
	struct list_head link;
	struct list_head sibling;
	struct list_head doors;
	struct rcu_head rcu;
	atomic_t inside;
	raw_spinlock_t lock;
	u64 generation;
	unsigned long start;
	unsigned long end;
};

struct nsgx_door {
	struct hlist_node hash;
	struct mm_struct *mm;
	unsigned long tcs;
	struct nsgx_space *space;
	struct list_head link;
	struct rcu_head rcu;
};

extern DECLARE_HASHTABLE(nsgx_doors, NSGX_DOOR_BITS);

static inline unsigned long nsgx_door_key(unsigned long tcs)
{
	return (unsigned long)current->mm ^ tcs;
}

/* A reference to the space, if @tcs has a door. Call it under RCU or with interrupts off. */
static __always_inline struct nsgx_space *nsgx_through_door(unsigned long tcs)
{
	struct nsgx_door *door;

	hash_for_each_possible_rcu(nsgx_doors, door, hash, nsgx_door_key(tcs), irqs_disabled()) {
		if (door->mm == current->mm && door->tcs == tcs &&
		    refcount_inc_not_zero(&door->space->ref))
			return door->space;
	}
	return NULL;
}

struct nsgx_space *nsgx_space_get(unsigned long tcs);
void nsgx_space_put(struct nsgx_space *space);
void nsgx_space_ask_for_flush(struct nsgx_space *space, struct nsgx_thread *thread);
void nsgx_space_flushed(struct nsgx_space *space, u64 generation);

/* Never sleeps. Returns whether it dropped the reference. */
static __always_inline bool nsgx_space_put_unless_last(struct nsgx_space *space)
{
	int count = refcount_read(&space->ref);

	/* The usual case of refcount_dec_not_one(), without the call. */
	if (likely(count > 1 && atomic_try_cmpxchg_release(&space->ref.refs, &count, count - 1)))
		return true;
	return refcount_dec_not_one(&space->ref);
}

#endif /* NSGX_SPACE_H */
