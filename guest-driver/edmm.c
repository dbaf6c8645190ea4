// SPDX-License-Identifier: GPL-2.0
/*
 * SGX2's ioctls, which change the pages of a running enclave.
 */
#include <linux/uaccess.h>

#include "driver.h"

#define RUN_PAGES	128

/**
 * struct change - one leaf, for a range of pages
 * @leaf:	EMODPR, EMODT, DISCARD or EREMOVE
 * @flags:	its SECINFO.FLAGS
 * @check:	returns the errno for a resident page that it must not be given
 * @count:	out: how many bytes were changed
 * @result:	out: the SGX error code that stopped it, if one did
 */
struct change {
	u32 leaf;
	u64 flags;
	int (*check)(const struct change *change, const struct nsgx_page *page);
	u64 count;
	u64 result;
};

static bool removes(const struct change *change)
{
	return change->leaf == NSGX_LEAF_DISCARD || change->leaf == NSGX_LEAF_EREMOVE;
}

static void record(const struct change *change, struct nsgx_page *page)
{
	if (removes(change)) {
		nsgx_page_delete(page);
	} else if (change->leaf == NSGX_LEAF_EMODT) {
		page->type = change->flags >> 8;
		if (page->type == SGX_PAGE_TYPE_TCS)
			page->max_prot = VM_READ | VM_WRITE;
	}
}

static int apply(struct nsgx_encl *encl, struct change *change, struct nsgx_page **pages,
		 unsigned int count)
{
	struct nsgx_batch *batch = nsgx_batch_get();
	unsigned int i, done;
	int err = 0;

	for (i = 0; i < count; i++)
		nsgx_batch_add(batch, change->leaf, pages[i]->epc)->flags = change->flags;
	/* The second ETRACK succeeds when the first is complete, as EACCEPT needs. */
	for (i = 0; i < 2 && !removes(change); i++)
		nsgx_batch_add(batch, NSGX_LEAF_ETRACK, 0)->secs = encl->secs;

	done = nsgx_batch_run(batch, 0);
	if (done < batch->count)
		err = -EFAULT;
	if (done < count) {
		/* Linux's errno for a trimmed page that the enclave has not accepted. */
		if (change->leaf == NSGX_LEAF_DISCARD)
			err = -EPERM;
		else if (!(batch->ops[done].status & NSGX_FAULT))
			change->result = batch->ops[done].status;
		nsgx_batch_run(batch, count);
	}
	nsgx_batch_put(batch);

	for (i = 0; i < min(done, count); i++) {
		record(change, pages[i]);
		change->count += PAGE_SIZE;
	}
	return err;
}

/* Changes the pages from @addr on that can be had at once, stopping before @end. */
static int change_run(struct nsgx_encl *encl, struct change *change, unsigned long addr,
		      unsigned long end)
{
	struct nsgx_page *pages[RUN_PAGES];
	unsigned int count = 0;
	int err = 0;

	for (; addr < end && count < RUN_PAGES; addr += PAGE_SIZE) {
		struct nsgx_page *page = nsgx_page_at(encl, addr);

		err = page ? nsgx_page_load(page) ?: change->check(change, page) : -EFAULT;
		if (err)
			break;
		pages[count++] = page;
	}
	return count ? apply(encl, change, pages, count) ?: err : err;
}

static int change_range(struct nsgx_encl *encl, struct change *change, u64 offset, u64 length)
{
	unsigned long start = encl->base + offset;
	int err = 0;

	while (!err && change->count < length) {
		guard(mutex)(&encl->lock);

		nsgx_encl_settle(encl);
		err = change_run(encl, change, start + change->count, start + length);
		nsgx_retry(encl, &err, false);
	}
	return err;
}

static int read_params(struct nsgx_encl *encl, void *params, void __user *arg, size_t size)
{
	if (!test_bit(NSGX_INITIALIZED, &encl->flags))
		return -EINVAL;
	return copy_from_user(params, arg, size) ? -EFAULT : 0;
}

static int check_restrict(const struct change *change, const struct nsgx_page *page)
{
	return page->type == SGX_PAGE_TYPE_REG ? 0 : -EINVAL;
}

long nsgx_ioctl_restrict(struct nsgx_encl *encl, void __user *arg)
{
	struct change change = { .leaf = NSGX_LEAF_EMODPR, .check = check_restrict };
	struct sgx_enclave_restrict_permissions params;
	int err = read_params(encl, &params, arg, sizeof(params));

	if (err)
		return err;
	if (!nsgx_range_valid(encl, params.offset, params.length) ||
	    params.permissions & ~SGX_SECINFO_PERMISSION_MASK ||
	    (params.permissions & (SGX_SECINFO_R | SGX_SECINFO_W)) == SGX_SECINFO_W ||
	    params.result || params.count)
		return -EINVAL;

	change.flags = params.permissions;
	err = change_range(encl, &change, params.offset, params.length);
	params.count = change.count;
	params.result = change.result;
	return copy_to_user(arg, &params, sizeof(params)) ? -EFAULT : err;
}

static int check_retype(const struct change *change, const struct nsgx_page *page)
{
	bool trim = change->flags == SGX_SECINFO_TRIM;

	if (page->type != SGX_PAGE_TYPE_REG)
		return trim && page->type == SGX_PAGE_TYPE_TCS ? 0 : -EINVAL;
	/* A TCS is mapped for reading and writing, which must be no new right. */
	return trim || !(~page->max_prot & (VM_READ | VM_WRITE)) ? 0 : -EPERM;
}

long nsgx_ioctl_retype(struct nsgx_encl *encl, void __user *arg)
{
	struct change change = { .leaf = NSGX_LEAF_EMODT, .check = check_retype };
	struct sgx_enclave_modify_types params;
	int err = read_params(encl, &params, arg, sizeof(params));

	if (err)
		return err;
	if (!nsgx_range_valid(encl, params.offset, params.length) ||
	    (params.page_type != SGX_PAGE_TYPE_TCS && params.page_type != SGX_PAGE_TYPE_TRIM) ||
	    params.result || params.count)
		return -EINVAL;

	change.flags = params.page_type << 8;
	err = change_range(encl, &change, params.offset, params.length);
	params.count = change.count;
	params.result = change.result;
	return copy_to_user(arg, &params, sizeof(params)) ? -EFAULT : err;
}

/*
 * Only a trimmed page that the enclave has accepted may go. DISCARD sees to that.
 * Without it, EMODPR tells which those are and changes nothing: it faults on
 * them, and returns an error code for one that is still MODIFIED.
 */
static int check_remove(const struct change *change, const struct nsgx_page *page)
{
	struct nsgx_op probe = { .leaf = NSGX_LEAF_EMODPR, .page = page->epc };

	if (page->type != SGX_PAGE_TYPE_TRIM)
		return -EPERM;
	return nsgx_has_discard || nsgx_encls(&probe) == (NSGX_FAULT | X86_TRAP_PF) ? 0 : -EPERM;
}

long nsgx_ioctl_remove(struct nsgx_encl *encl, void __user *arg)
{
	struct change change = {
		.leaf = nsgx_has_discard ? NSGX_LEAF_DISCARD : NSGX_LEAF_EREMOVE,
		.check = check_remove,
	};
	struct sgx_enclave_remove_pages params;
	int err = read_params(encl, &params, arg, sizeof(params));

	if (err)
		return err;
	if (!nsgx_range_valid(encl, params.offset, params.length) || params.count)
		return -EINVAL;

	err = change_range(encl, &change, params.offset, params.length);
	params.count = change.count;
	return copy_to_user(arg, &params, sizeof(params)) ? -EFAULT : err;
}
