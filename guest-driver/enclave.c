// SPDX-License-Identifier: GPL-2.0
/*
 * An enclave's life, and that of its pages.
 */
#include <linux/file.h>
#include <linux/memcontrol.h>
#include <linux/shmem_fs.h>

#include "driver.h"

/* An EADD that waits for its batch. */
struct staged {
	struct list_head link;
	struct nsgx_page *page;
	struct page *source;
	u64 flags;
	bool measure;
};

struct nsgx_encl *nsgx_encl_new(void)
{
	struct nsgx_encl *encl = kzalloc(sizeof(*encl), GFP_KERNEL_ACCOUNT);

	if (!encl)
		return NULL;
	encl->dummy = alloc_page(GFP_KERNEL_ACCOUNT);
	if (!encl->dummy) {
		kfree(encl);
		return NULL;
	}
	memset(page_address(encl->dummy), 0xff, PAGE_SIZE);
	kref_init(&encl->ref);
	mutex_init(&encl->lock);
	xa_init_flags(&encl->pages, XA_FLAGS_ACCOUNT);
	xa_init(&encl->arrays);
	ida_init(&encl->slots);
	INIT_LIST_HEAD(&encl->spaces);
	INIT_LIST_HEAD(&encl->staged);
	return encl;
}

int nsgx_encl_create(struct nsgx_encl *encl, const struct sgx_secs *secs)
{
	struct nsgx_op op = { .leaf = NSGX_LEAF_ECREATE, .data = __pa(secs) };
	struct file *backing;
	int err;

	backing = shmem_file_setup("nsgx backing", PFN_PHYS(INT_MAX), NSGX_NORESERVE);
	if (IS_ERR(backing))
		return PTR_ERR(backing);

	err = nsgx_charge_begin(encl);
	if (err) {
		fput(backing);
		return err;
	}

	guard(mutex)(&encl->lock);
	do {
		err = nsgx_take_epc(encl, &op.page, true);
	} while (nsgx_retry(encl, &err, true));
	if (!err && nsgx_encls(&op)) {
		nsgx_give_epc(encl, op.page, true);
		err = -EIO;
	}
	if (err) {
		nsgx_charge_end(encl);
		fput(backing);
		return err;
	}

	encl->secs = op.page;
	encl->backing = backing;
	encl->memcg = get_mem_cgroup_from_mm(current->mm);
	encl->base = secs->base;
	encl->size = secs->size;
	encl->attributes = secs->attributes;
	encl->allowed = SGX_ATTR_UNPRIV_MASK;
	set_bit(NSGX_CREATED, &encl->flags);
	nsgx_count(enclaves, 1);
	nsgx_group_count(encl->group, NSGX_ENCLAVES, 1);
	return 0;
}

/* Each page has its version slot from the start, so that an eviction needs no EPC. */
static int provide_array(struct nsgx_encl *encl, unsigned long index)
{
	struct nsgx_op op = { .leaf = NSGX_LEAF_EPA };
	int err;

	if (xa_load(&encl->arrays, index))
		return 0;
	err = xa_reserve(&encl->arrays, index, NSGX_GFP) ?: nsgx_take_epc(encl, &op.page, true);
	if (err)
		return err;
	if (nsgx_encls(&op)) {
		nsgx_give_epc(encl, op.page, true);
		return -EIO;
	}
	xa_store(&encl->arrays, index, xa_mk_value(op.page), GFP_KERNEL);
	return 0;
}

/* Sets aside all that a new page needs. -EBUSY if the address has a page. */
struct nsgx_page *nsgx_page_new(struct nsgx_encl *encl, unsigned long addr, u64 flags)
{
	struct nsgx_page *page = kzalloc(sizeof(*page), NSGX_GFP);
	int slot, err;

	if (!page)
		return ERR_PTR(-ENOMEM);
	INIT_LIST_HEAD(&page->age);
	page->encl = encl;
	page->addr = addr;
	page->type = (flags & SGX_SECINFO_PAGE_TYPE_MASK) >> 8;
	if (flags & SGX_SECINFO_R || page->type == SGX_PAGE_TYPE_TCS)
		page->max_prot |= VM_READ;
	if (flags & SGX_SECINFO_W || page->type == SGX_PAGE_TYPE_TCS)
		page->max_prot |= VM_WRITE;
	if (flags & SGX_SECINFO_X)
		page->max_prot |= VM_EXEC;

	err = xa_insert(&encl->pages, PFN_DOWN(addr), page, NSGX_GFP);
	if (err)
		goto free;
	slot = ida_alloc(&encl->slots, NSGX_GFP);
	if (slot < 0) {
		err = -ENOMEM;
		goto erase;
	}
	page->slot = slot;
	err = provide_array(encl, slot / NSGX_VA_SLOTS) ?: nsgx_take_epc(encl, &page->epc, false);
	if (!err)
		return page;

	ida_free(&encl->slots, slot);
erase:
	xa_erase(&encl->pages, PFN_DOWN(addr));
free:
	kfree(page);
	return ERR_PTR(err);
}

/* For a resident page that is invalid in the EPCM. */
void nsgx_page_delete(struct nsgx_page *page)
{
	nsgx_page_forget(page);
	nsgx_give_epc(page->encl, page->epc, false);
	ida_free(&page->encl->slots, page->slot);
	xa_erase(&page->encl->pages, PFN_DOWN(page->addr));
	kfree(page);
}

/* Empties the queue, of which the monitor has taken the first @done. */
static void unstage(struct nsgx_encl *encl, unsigned int done)
{
	struct staged *staged, *next;

	list_for_each_entry_safe(staged, next, &encl->staged, link) {
		if (done) {
			done--;
			nsgx_count(pages_measured, (long)staged->measure);
		} else {
			nsgx_page_delete(staged->page);
		}
		put_page(staged->source);
		kfree(staged);
	}
	INIT_LIST_HEAD(&encl->staged);
	encl->nr_staged = 0;
}

/*
 * Sends the staged EADDs. The pages that the monitor does not take are deleted.
 * @last_may_fail: the last one's ioctl is still running, and will report it.
 */
static int submit(struct nsgx_encl *encl, bool last_may_fail)
{
	unsigned int done, count = encl->nr_staged;
	struct nsgx_batch *batch;
	struct staged *staged;

	if (!count)
		return 0;
	batch = nsgx_batch_get();
	list_for_each_entry(staged, &encl->staged, link) {
		struct nsgx_op *op = nsgx_batch_add(batch, NSGX_LEAF_EADD, staged->page->epc);

		op->secs = encl->secs;
		op->address = staged->page->addr;
		op->flags = staged->flags;
		op->data = page_to_phys(staged->source);
		op->measure = staged->measure ? U16_MAX : 0;
	}
	done = nsgx_batch_run(batch, 0);
	nsgx_batch_put(batch);

	unstage(encl, done);
	nsgx_count(pages_added, done);
	if (done + last_may_fail < count)
		set_bit(NSGX_BROKEN, &encl->flags);
	return done < count ? -EIO : 0;
}

/* Call this, with the lock, before anything else that names the enclave's pages. */
int nsgx_encl_submit(struct nsgx_encl *encl)
{
	submit(encl, false);
	return test_bit(NSGX_BROKEN, &encl->flags) ? -EIO : 0;
}

/*
 * Queues an EADD of @source. The ioctl has made every check that EADD makes of
 * a regular page, so that can wait; a TCS's contents may be refused, so it can't.
 */
int nsgx_encl_add(struct nsgx_encl *encl, unsigned long addr, struct page *source,
		  u64 flags, bool measure)
{
	struct staged *staged __free(kfree) = kmalloc(sizeof(*staged), NSGX_GFP);
	struct nsgx_page *page;
	int err;

	if (!staged)
		return -ENOMEM;

	guard(mutex)(&encl->lock);
	if (test_bit(NSGX_BROKEN, &encl->flags))
		return -EIO;
	do {
		page = nsgx_page_new(encl, addr, flags);
		err = PTR_ERR_OR_ZERO(page);
	} while (nsgx_retry(encl, &err, true));
	if (err)
		return err;

	get_page(source);
	*staged = (struct staged){
		.page = page, .source = source, .flags = flags, .measure = measure,
	};
	list_add_tail(&no_free_ptr(staged)->link, &encl->staged);
	nsgx_page_arrived(page);
	if (++encl->nr_staged == NSGX_MAX_OPS || page->type == SGX_PAGE_TYPE_TCS)
		return submit(encl, true);
	return 0;
}

/* Runs and empties a batch of EREMOVEs, in which op->value says that the page is pinned. */
static void run_removals(struct nsgx_encl *encl, struct nsgx_batch *batch)
{
	unsigned int i = 0;

	while (i < batch->count) {
		unsigned int done = nsgx_batch_run(batch, i);

		for (; i < done; i++)
			nsgx_give_epc(encl, batch->ops[i].page, batch->ops[i].value);
		WARN_ONCE(i < batch->count, "nsgx: EREMOVE failed, and its page is lost: %#x\n",
			  batch->ops[i].status);
		i++;
	}
	batch->count = 0;
}

static void queue_removal(struct nsgx_encl *encl, struct nsgx_batch *batch, u32 epc, bool pinned)
{
	if (batch->count == NSGX_MAX_OPS)
		run_removals(encl, batch);
	nsgx_batch_add(batch, NSGX_LEAF_EREMOVE, epc)->value = pinned;
}

static void remove_all(struct nsgx_encl *encl)
{
	struct nsgx_batch *batch = nsgx_batch_get();
	struct nsgx_page *page;
	unsigned long index;
	void *array;

	xa_for_each(&encl->pages, index, page) {
		nsgx_page_forget(page);
		if (!page->pcmd)
			queue_removal(encl, batch, page->epc, false);
		kfree(page->pcmd);
		kfree(page);
		cond_resched();
	}
	xa_for_each(&encl->arrays, index, array)
		queue_removal(encl, batch, xa_to_value(array), true);
	queue_removal(encl, batch, encl->secs, true);
	run_removals(encl, batch);
	nsgx_batch_put(batch);
}

/* No thread is inside: each holds a space, and each space a reference. */
static void release(struct kref *ref)
{
	struct nsgx_encl *encl = container_of(ref, struct nsgx_encl, ref);

	if (test_bit(NSGX_CREATED, &encl->flags)) {
		unstage(encl, 0);
		remove_all(encl);
		fput(encl->backing);
		mem_cgroup_put(encl->memcg);
		nsgx_group_count(encl->group, NSGX_ENCLAVES, -1);
		nsgx_charge_end(encl);
		nsgx_count(enclaves, -1);
	}
	xa_destroy(&encl->pages);
	xa_destroy(&encl->arrays);
	ida_destroy(&encl->slots);
	__free_page(encl->dummy);
	kfree(encl);
}

void nsgx_encl_put(struct nsgx_encl *encl)
{
	kref_put(&encl->ref, release);
}
