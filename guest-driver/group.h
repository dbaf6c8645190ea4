/* SPDX-License-Identifier: GPL-2.0 */
/*
 * What each cgroup has of the EPC, and may have.
 */
#ifndef NSGX_GROUP_H
#define NSGX_GROUP_H

#include <linux/atomic.h>
#include <linux/list.h>
#include <linux/mutex.h>
#include <linux/percpu.h>

#define NSGX_NO_LIMIT	ULONG_MAX
/* SECS and version arrays leave this many pages, so that enclaves can still run. */
#define NSGX_WORKING_SET	64UL

struct cgroup;
struct task_struct;

enum nsgx_event {
	NSGX_ENCLAVES,
	NSGX_CALLS,
	NSGX_AEXS,
	NSGX_EVICTIONS,
	NSGX_RELOADS,
	NSGX_QUOTES,
	NSGX_EVENTS
};

/**
 * struct nsgx_group - a cgroup that has had an enclave, a quote or a limit, or is above one
 * @events:	its own, and those of its children that are gone
 * @cgroup:	a reference
 * @parent:	a reference, or NULL
 * @users:	its references. With none, it stays until its cgroup is removed
 * @link:	its place in nsgx_groups
 * @hash:	for finding it by @cgroup
 * @totals:	scratch for whoever holds nsgx_groups_lock
 * @limit:	in pages
 * @reserved:	the pages under @limit are the last to be evicted for others
 * @reservation: its place among those that are reserved, under group.c's charge_lock
 * @used:	its EPC pages and its children's, under the same
 * @pinned:	the SECS pages and version arrays among them, under the same
 * @own_pinned:	those of them that are not its children's, under charge.c's lock
 * @ages:	its own pages that can be evicted, oldest first, under paging.c's lock
 * @nr_ages:	how many those are
 * @holder:	its place among the groups that have any
 */
struct nsgx_group {
	long __percpu *events;
	struct cgroup *cgroup;
	struct nsgx_group *parent;
	atomic_t users;
	struct list_head link;
	struct hlist_node hash;
	long totals[NSGX_EVENTS];
	unsigned long limit;
	bool reserved;
	struct list_head reservation;
	unsigned long used;
	unsigned long pinned;
	unsigned long own_pinned;
	struct list_head ages;
	unsigned long nr_ages;
	struct list_head holder;
};

/* Children come before their parents. */
extern struct list_head nsgx_groups;
extern struct mutex nsgx_groups_lock;

#define nsgx_for_group_and_above(each, group) \
	for (struct nsgx_group *each = (group); each; each = each->parent)

static __always_inline void nsgx_group_count(struct nsgx_group *group, enum nsgx_event event, long n)
{
	this_cpu_add(group->events[event], n);
}

/* group.c */
void nsgx_groups_init(void);
struct nsgx_group *nsgx_group_get(struct cgroup *cgroup);
struct nsgx_group *nsgx_group_of(struct task_struct *task);
void nsgx_group_put(struct nsgx_group *group);
long nsgx_group_events(const struct nsgx_group *group, enum nsgx_event event);
bool nsgx_group_is_removed(const struct nsgx_group *group);
bool nsgx_group_is_within(struct nsgx_group *group, const struct nsgx_group *top);
bool nsgx_group_is_reserved(struct nsgx_group *group);
void nsgx_groups_sweep(bool all);
int nsgx_group_charge(struct nsgx_group *group, bool pinned);
void nsgx_group_uncharge(struct nsgx_group *group, bool pinned);
void nsgx_group_limit(struct nsgx_group *group, unsigned long pages, bool reserved);
bool nsgx_group_covers_pin(struct nsgx_group *group);
unsigned long nsgx_reserved_pages(unsigned long *pinned);
long nsgx_group_room(const struct nsgx_group *group);

/* limits.c */
int nsgx_limits_init(void);
void nsgx_limits_exit(void);

#endif /* NSGX_GROUP_H */
