// SPDX-License-Identifier: GPL-2.0
/*
 * A space is an enclave as one process sees it. The monitor keeps a shadow page
 * table for each, which this file flushes when Linux flushes its own TLB.
 *
 * A door leads from a TCS's address in a process to its space, without
 * mmap_lock. It is made at the first entry and goes when the TCS is unmapped.
 * A space lives while it has a door or a thread.
 */
#include <linux/random.h>

#include "binding.h"

DEFINE_HASHTABLE(nsgx_doors, NSGX_DOOR_BITS);
static DEFINE_SPINLOCK(doors_lock);
static atomic64_t last_id;

/* The spaces of one process share a notifier, as registering one locks every VMA. */
struct process {
	struct mmu_notifier notifier;
	/* Changed under doors_lock, and read under RCU. */
	struct list_head spaces;
};

static struct process *process_of(struct mmu_notifier *notifier)
{
	return container_of(notifier, struct process, notifier);
}

static void flush(struct nsgx_space *space, unsigned long start, unsigned long end)
{
	if (!atomic_read(&space->inside)) {
		scoped_guard(raw_spinlock_irqsave, &space->lock) {
			space->start = space->end ? min(space->start, start) : start;
			WRITE_ONCE(space->end, max(space->end, end));
			space->generation++;
		}
		/* A thread that is entering sees the range, or is seen: see nsgx_run_thread(). */
		smp_mb();
		if (!atomic_read(&space->inside))
			return;
	}
	WARN_ON_ONCE(nsgx_call(NSGX_FLUSH, space->id, start, end));
	nsgx_count(flushes, 1);
}

static void invalidate(struct mmu_notifier *notifier, struct mm_struct *mm,
		       unsigned long start, unsigned long end)
{
	struct nsgx_space *space;

	start &= PAGE_MASK;
	end = PAGE_ALIGN(min(end, TASK_SIZE_MAX));
	if (start >= end)
		return;

	/* A space that is too new to be seen here sees the page table as it is now. */
	smp_mb();
	guard(rcu)();
	list_for_each_entry_rcu(space, &process_of(notifier)->spaces, sibling) {
		flush(space, start, end);
		nsgx_crew_calm(space->crew);
	}
}

static struct mmu_notifier *alloc_process(struct mm_struct *mm)
{
	struct process *process = kzalloc(sizeof(*process), GFP_KERNEL_ACCOUNT);

	if (!process)
		return ERR_PTR(-ENOMEM);
	INIT_LIST_HEAD(&process->spaces);
	return &process->notifier;
}

static void free_process(struct mmu_notifier *notifier)
{
	kfree(process_of(notifier));
}

static const struct mmu_notifier_ops notifier_ops = {
	.arch_invalidate_secondary_tlbs = invalidate,
	.alloc_notifier = alloc_process,
	.free_notifier = free_process,
};

/* The monitor outlives the module, so the ids start at random. */
static u64 new_id(void)
{
	atomic64_cmpxchg(&last_id, 0, get_random_u64() >> 1);
	return atomic64_inc_return(&last_id);
}

/* With mmap_lock held for writing, which keeps a second one from being made. */
static struct nsgx_space *find_or_make_space(struct nsgx_encl *encl)
{
	struct mmu_notifier *notifier;
	struct nsgx_space *space;

	spin_lock(&doors_lock);
	list_for_each_entry(space, &encl->spaces, link) {
		if (space->notifier->mm == current->mm && refcount_inc_not_zero(&space->ref)) {
			spin_unlock(&doors_lock);
			return space;
		}
	}
	spin_unlock(&doors_lock);

	space = kzalloc(sizeof(*space), GFP_KERNEL_ACCOUNT);
	if (!space)
		return ERR_PTR(-ENOMEM);
	refcount_set(&space->ref, 1);
	raw_spin_lock_init(&space->lock);
	INIT_LIST_HEAD(&space->doors);
	space->encl = encl;
	space->id = new_id();
	space->crew = nsgx_crew_get_locked();
	notifier = IS_ERR(space->crew) ? ERR_CAST(space->crew) :
					 mmu_notifier_get_locked(&notifier_ops, current->mm);
	if (IS_ERR(notifier)) {
		if (!IS_ERR(space->crew))
			mmu_notifier_put(&space->crew->notifier);
		kfree(space);
		return ERR_CAST(notifier);
	}
	space->notifier = notifier;
	kref_get(&encl->ref);

	spin_lock(&doors_lock);
	list_add(&space->link, &encl->spaces);
	list_add_rcu(&space->sibling, &process_of(notifier)->spaces);
	spin_unlock(&doors_lock);
	return space;
}

void nsgx_space_put(struct nsgx_space *space)
{
	struct nsgx_encl *encl = space->encl;

	if (!refcount_dec_and_test(&space->ref))
		return;
	if (atomic_read_acquire(&space->inside))
		nsgx_unbind_space(space);
	spin_lock(&doors_lock);
	list_del(&space->link);
	list_del_rcu(&space->sibling);
	spin_unlock(&doors_lock);
	mmu_notifier_put(space->notifier);
	mmu_notifier_put(&space->crew->notifier);
	kfree_rcu(space, rcu);
	nsgx_encl_put(encl);
}

static struct nsgx_space *make_door(unsigned long tcs)
{
	struct nsgx_encl *encl = nsgx_vma_encl(vma_lookup(current->mm, tcs));
	struct nsgx_door *door __free(kfree) = NULL;
	struct nsgx_space *space;

	if (!encl || !test_bit(NSGX_CREATED, &encl->flags))
		return NULL;
	door = kmalloc(sizeof(*door), GFP_KERNEL_ACCOUNT);
	if (!door)
		return ERR_PTR(-ENOMEM);
	/* So that EENTER finds the TCS, and says that the enclave is not initialized. */
	scoped_guard(mutex, &encl->lock)
		nsgx_encl_submit(encl);
	space = find_or_make_space(encl);
	if (IS_ERR(space) || !nsgx_page_at(encl, tcs))
		return space;

	*door = (struct nsgx_door){ .mm = current->mm, .tcs = tcs, .space = space };
	refcount_inc(&space->ref);
	spin_lock(&doors_lock);
	list_add(&door->link, &space->doors);
	hash_add_rcu(nsgx_doors, &door->hash, nsgx_door_key(tcs));
	spin_unlock(&doors_lock);
	door = NULL;
	return space;
}

/* The space of the enclave that is mapped at @tcs, NULL if none is, or an error. */
struct nsgx_space *nsgx_space_get(unsigned long tcs)
{
	struct nsgx_space *space;

	if (mmap_write_lock_killable(current->mm))
		return ERR_PTR(-EINTR);
	scoped_guard(rcu)
		space = nsgx_through_door(tcs);
	space = space ?: make_door(tcs);
	mmap_write_unlock(current->mm);
	return space;
}

void nsgx_space_unmapped(struct nsgx_encl *encl, struct vm_area_struct *vma)
{
	struct nsgx_space *space;
	struct nsgx_door *door, *next;
	LIST_HEAD(gone);

	spin_lock(&doors_lock);
	list_for_each_entry(space, &encl->spaces, link) {
		if (space->notifier->mm != vma->vm_mm)
			continue;
		list_for_each_entry_safe(door, next, &space->doors, link) {
			if (door->tcs >= vma->vm_start && door->tcs < vma->vm_end) {
				hash_del_rcu(&door->hash);
				list_move(&door->link, &gone);
			}
		}
	}
	spin_unlock(&doors_lock);

	list_for_each_entry_safe(door, next, &gone, link) {
		nsgx_space_put(door->space);
		kfree_rcu(door, rcu);
	}
}

/* Has the entry drop the stale range. */
void nsgx_space_ask_for_flush(struct nsgx_space *space, struct nsgx_thread *thread)
{
	raw_spin_lock(&space->lock);
	thread->generation = space->generation;
	thread->flush_start = space->start;
	thread->flush_end = space->end;
	raw_spin_unlock(&space->lock);
}

void nsgx_space_flushed(struct nsgx_space *space, u64 generation)
{
	raw_spin_lock(&space->lock);
	if (space->generation == generation)
		WRITE_ONCE(space->end, 0);
	raw_spin_unlock(&space->lock);
}
