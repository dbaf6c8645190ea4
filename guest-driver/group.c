// SPDX-License-Identifier: GPL-2.0
/*
 * Charges EPC pages to cgroups. Linux's misc controller has a closed list of
 * resources, so the driver keeps its own tree beside the unified hierarchy.
 */
#include <linux/cgroup.h>
#include <linux/hashtable.h>

#include "driver.h"

LIST_HEAD(nsgx_groups);
DEFINE_MUTEX(nsgx_groups_lock);
static DEFINE_HASHTABLE(by_cgroup, 8);
/* Linux tells no module that a cgroup has gone. So we look, whenever the count has doubled. */
static unsigned int nr_groups, next_sweep;

static DEFINE_SPINLOCK(charge_lock);
static LIST_HEAD(reservations);

long nsgx_group_events(const struct nsgx_group *group, enum nsgx_event event)
{
	long sum = 0;
	int cpu;

	for_each_possible_cpu(cpu)
		sum += READ_ONCE(per_cpu_ptr(group->events, cpu)[event]);
	return sum;
}

bool nsgx_group_is_removed(const struct nsgx_group *group)
{
	return !(READ_ONCE(group->cgroup->self.flags) & CSS_ONLINE);
}

void nsgx_group_put(struct nsgx_group *group)
{
	/* Pairs with the read in nsgx_groups_sweep(). */
	atomic_dec_return_release(&group->users);
}

/* With the lock: frees the unused groups of removed cgroups, or @all that are unused. */
void nsgx_groups_sweep(bool all)
{
	struct nsgx_group *group, *next;

	list_for_each_entry_safe(group, next, &nsgx_groups, link) {
		if (atomic_read_acquire(&group->users) || !(all || nsgx_group_is_removed(group)))
			continue;
		for (int event = 0; event < NSGX_EVENTS; event++)
			nsgx_group_count(group->parent, event, nsgx_group_events(group, event));
		nsgx_group_put(group->parent);
		nsgx_group_limit(group, NSGX_NO_LIMIT, false);
		list_del(&group->link);
		hash_del(&group->hash);
		cgroup_put(group->cgroup);
		free_percpu(group->events);
		kfree(group);
		nr_groups--;
	}
	next_sweep = 2 * nr_groups;
}

static void insert(struct nsgx_group *group, struct cgroup *cgroup, struct nsgx_group *parent)
{
	group->cgroup = cgroup;
	group->parent = parent;
	group->limit = NSGX_NO_LIMIT;
	INIT_LIST_HEAD(&group->reservation);
	INIT_LIST_HEAD(&group->ages);
	list_add(&group->link, &nsgx_groups);
	hash_add(by_cgroup, &group->hash, (unsigned long)cgroup);
	nr_groups++;
}

static struct nsgx_group *find_or_add(struct cgroup *cgroup, struct nsgx_group *parent)
{
	struct nsgx_group *group;

	hash_for_each_possible(by_cgroup, group, hash, (unsigned long)cgroup) {
		if (group->cgroup == cgroup)
			return group;
	}
	group = kzalloc(sizeof(*group), GFP_KERNEL);
	if (!group)
		return NULL;
	group->events = __alloc_percpu(sizeof(long) * NSGX_EVENTS, sizeof(long));
	if (!group->events) {
		kfree(group);
		return NULL;
	}
	cgroup_get(cgroup);
	atomic_inc(&parent->users);
	insert(group, cgroup, parent);
	return group;
}

/* The root is always there, so that the whole system has its numbers from the start. */
void __init nsgx_groups_init(void)
{
	static DEFINE_PER_CPU(long [NSGX_EVENTS], events);
	static struct nsgx_group root = { .users = ATOMIC_INIT(1) };

	root.events = events;
	insert(&root, &cgrp_dfl_root.cgrp, NULL);
}

/* A reference, or NULL for want of memory. */
struct nsgx_group *nsgx_group_get(struct cgroup *cgroup)
{
	struct nsgx_group *group = NULL;

	guard(mutex)(&nsgx_groups_lock);
	if (nr_groups > next_sweep)
		nsgx_groups_sweep(false);
	for (int level = 0; level <= cgroup->level; level++) {
		group = find_or_add(cgroup_ancestor(cgroup, level), group);
		if (!group)
			return NULL;
	}
	atomic_inc(&group->users);
	return group;
}

struct nsgx_group *nsgx_group_of(struct task_struct *task)
{
	struct nsgx_group *group;
	struct cgroup *cgroup;

	rcu_read_lock();
	cgroup = task_dfl_cgroup(task);
	/* Only a task that has exited can be in one that is gone. The root never is. */
	while (!cgroup_tryget(cgroup))
		cgroup = cgroup_parent(cgroup);
	rcu_read_unlock();
	group = nsgx_group_get(cgroup);
	cgroup_put(cgroup);
	return group;
}

bool nsgx_group_is_within(struct nsgx_group *group, const struct nsgx_group *top)
{
	return cgroup_is_descendant(group->cgroup, top->cgroup);
}

bool nsgx_group_is_reserved(struct nsgx_group *group)
{
	nsgx_for_group_and_above(each, group) {
		if (READ_ONCE(each->reserved))
			return true;
	}
	return false;
}

static unsigned long working_set(unsigned long limit)
{
	return min(NSGX_WORKING_SET, limit / 2);
}

void nsgx_group_limit(struct nsgx_group *group, unsigned long pages, bool reserved)
{
	spin_lock(&charge_lock);
	WRITE_ONCE(group->limit, pages);
	WRITE_ONCE(group->reserved, reserved);
	list_del_init(&group->reservation);
	if (reserved)
		list_add(&group->reservation, &reservations);
	spin_unlock(&charge_lock);
}

/* Whether the outermost reservation around it has room for one more pinned page. */
bool nsgx_group_covers_pin(struct nsgx_group *group)
{
	bool covers = false;

	nsgx_for_group_and_above(each, group) {
		unsigned long limit = READ_ONCE(each->limit);

		if (READ_ONCE(each->reserved))
			covers = READ_ONCE(each->pinned) + working_set(limit) < limit;
	}
	return covers;
}

/* The sum of the outermost reservations. @pinned gets how much of that is pinned. */
unsigned long nsgx_reserved_pages(unsigned long *pinned)
{
	struct nsgx_group *group;
	unsigned long sum = 0;

	*pinned = 0;
	spin_lock(&charge_lock);
	list_for_each_entry(group, &reservations, reservation) {
		if (nsgx_group_is_reserved(group->parent) || nsgx_group_is_removed(group))
			continue;
		sum += min_t(unsigned long, group->limit, nsgx_info.max_pages);
		*pinned += min(group->limit, group->pinned);
	}
	spin_unlock(&charge_lock);
	return sum;
}

/*
 * How many more pages it may have, or minus how many too many it has. However
 * many are pinned, it is left enough to run.
 */
long nsgx_group_room(const struct nsgx_group *group)
{
	unsigned long limit = min_t(unsigned long, READ_ONCE(group->limit), LONG_MAX);

	return max(limit, READ_ONCE(group->pinned) + working_set(limit)) - READ_ONCE(group->used);
}

static void add(struct nsgx_group *group, long pages, bool pinned)
{
	nsgx_for_group_and_above(each, group) {
		WRITE_ONCE(each->used, each->used + pages);
		if (pinned)
			WRITE_ONCE(each->pinned, each->pinned + pages);
	}
}

/* -EAGAIN if a page must be evicted first. */
int nsgx_group_charge(struct nsgx_group *group, bool pinned)
{
	int err = 0;

	spin_lock(&charge_lock);
	nsgx_for_group_and_above(each, group) {
		if (nsgx_group_room(each) <= 0)
			err = -EAGAIN;
	}
	if (!err)
		add(group, 1, pinned);
	spin_unlock(&charge_lock);
	return err;
}

void nsgx_group_uncharge(struct nsgx_group *group, bool pinned)
{
	spin_lock(&charge_lock);
	add(group, -1, pinned);
	spin_unlock(&charge_lock);
}
