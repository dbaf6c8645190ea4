// SPDX-License-Identifier: GPL-2.0
/*
 * Gives an enclave its EPC pages, within its cgroup's limits and its maker's share.
 *
 * SECS pages and version arrays are never evicted. Those that no reservation covers
 * come from what is not reserved, of which nobody may take all.
 */
#include <linux/cgroup.h>
#include <linux/cred.h>
#include <linux/hashtable.h>
#include <linux/user_namespace.h>

#include "driver.h"

/* However much is reserved, the rest may pin this part of the EPC. */
#define UNRESERVED_PART	16
/* A cgroup has several users if it can change its own. It may hold this many for each that is left. */
#define CGROUP_SHARE	3

/* A user; or a cgroup, for root and under a reservation, since containers share their users. */
struct nsgx_maker {
	struct hlist_node hash;
	u64 name;
	unsigned int enclaves;
	unsigned long pinned;
};

static DEFINE_SPINLOCK(makers_lock);
static DEFINE_HASHTABLE(makers, 6);
static unsigned long nr_pinned;

/* All the users of a namespace count as the one who made it. */
static u64 maker_name(struct nsgx_group *group)
{
	kuid_t user = current_uid();

	for (struct user_namespace *ns = current_user_ns(); ns->parent; ns = ns->parent)
		user = ns->owner;
	if (uid_eq(user, GLOBAL_ROOT_UID) || nsgx_group_is_reserved(group))
		return cgroup_id(group->cgroup) << 1 | 1;
	return (u64)__kuid_val(user) << 1;
}

/* Has the current task's cgroup and user pay for the enclave's pages. */
int nsgx_charge_begin(struct nsgx_encl *encl)
{
	struct nsgx_maker *spare __free(kfree) = kzalloc(sizeof(*spare), GFP_KERNEL_ACCOUNT);
	struct nsgx_maker *maker;

	encl->group = spare ? nsgx_group_of(current) : NULL;
	if (!encl->group)
		return -ENOMEM;
	spare->name = maker_name(encl->group);

	spin_lock(&makers_lock);
	hash_for_each_possible(makers, maker, hash, spare->name) {
		if (maker->name == spare->name)
			break;
	}
	if (!maker) {
		maker = no_free_ptr(spare);
		hash_add(makers, &maker->hash, maker->name);
	}
	maker->enclaves++;
	spin_unlock(&makers_lock);
	encl->maker = maker;
	return 0;
}

void nsgx_charge_end(struct nsgx_encl *encl)
{
	nsgx_group_put(encl->group);
	spin_lock(&makers_lock);
	if (!--encl->maker->enclaves) {
		hash_del(&encl->maker->hash);
		kfree(encl->maker);
	}
	spin_unlock(&makers_lock);
}

static bool may_pin(struct nsgx_encl *encl)
{
	long all = nsgx_info.max_pages - min_t(unsigned long, NSGX_WORKING_SET, nsgx_info.max_pages / 2);
	unsigned long covered;
	long reserved, left;

	if (nr_pinned >= all)
		return false;
	if (nsgx_group_covers_pin(encl->group))
		return true;
	reserved = nsgx_reserved_pages(&covered);
	left = max(all - reserved, all / UNRESERVED_PART) - (nr_pinned - covered);
	return left > 0 && encl->maker->pinned < left && encl->group->own_pinned < CGROUP_SHARE * left;
}

static bool add_pinned(struct nsgx_encl *encl, long pages)
{
	bool allowed;

	spin_lock(&makers_lock);
	allowed = pages < 0 || may_pin(encl);
	if (allowed) {
		encl->maker->pinned += pages;
		encl->group->own_pinned += pages;
		WRITE_ONCE(nr_pinned, nr_pinned + pages);
	}
	spin_unlock(&makers_lock);
	return allowed;
}

/* -EAGAIN if room must be made first. A page that is @pinned will never be evicted. */
int nsgx_take_epc(struct nsgx_encl *encl, u32 *epc, bool pinned)
{
	int err;

	if (pinned && !add_pinned(encl, 1))
		return -ENOMEM;
	err = nsgx_group_charge(encl->group, pinned);
	if (!err) {
		err = nsgx_epc_alloc(epc);
		if (err)
			nsgx_group_uncharge(encl->group, pinned);
	}
	if (err && pinned)
		add_pinned(encl, -1);
	return err;
}

/* The page must be invalid in the EPCM. */
void nsgx_give_epc(struct nsgx_encl *encl, u32 epc, bool pinned)
{
	nsgx_epc_free(epc);
	nsgx_group_uncharge(encl->group, pinned);
	if (pinned)
		add_pinned(encl, -1);
}

bool nsgx_all_pinned(void)
{
	return READ_ONCE(nr_pinned) >= nsgx_epc_size();
}
