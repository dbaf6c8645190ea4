// SPDX-License-Identifier: GPL-2.0
/*
 * EAUG, for a page that was touched and for those that are likely to be next.
 *
 * A page that is added ahead stays PENDING until the enclave accepts it, so the
 * enclave gets from it what it would get after a fault. The ioctls could tell
 * the two apart, so they first take back each such page that is still unused.
 */
#include "driver.h"

/* After this many pages in order, as many again are added ahead, up to MAX_AHEAD. */
#define MIN_RUN		8
#define MAX_AHEAD	64U

/* A monitor from before that leaf may have to boot again, for data that is sealed to its image. */
bool nsgx_has_discard __ro_after_init;

void __init nsgx_grow_init(void)
{
	struct nsgx_op probe = { .leaf = NSGX_LEAF_DISCARD, .page = U32_MAX };

	/* An unknown leaf is a #GP. */
	nsgx_has_discard = nsgx_encls(&probe) == (NSGX_FAULT | X86_TRAP_PF);
}

static void note_added(struct nsgx_growth *growth, unsigned long addr)
{
	long step = addr - growth->last;

	if (abs(step) != PAGE_SIZE)
		growth->run = 1;
	else
		growth->run = step == growth->step ? min(growth->run + 1, MAX_AHEAD) : 2;
	growth->last = addr;
	growth->step = step;
}

/* The enclave chooses the page's rights later, so a mapping may have any. */
static struct nsgx_page *prepare(struct nsgx_encl *encl, unsigned long addr)
{
	if (!test_bit(NSGX_INITIALIZED, &encl->flags) || !nsgx_in_elrange(encl, addr))
		return ERR_PTR(-EFAULT);
	return nsgx_page_new(encl, addr, SGX_SECINFO_REG | SGX_SECINFO_PERMISSION_MASK);
}

/* Adds prepared pages. Those that the monitor does not take are deleted. */
static int augment(struct nsgx_encl *encl, struct nsgx_page **pages, unsigned int count)
{
	struct nsgx_batch *batch = nsgx_batch_get();
	unsigned int i, done;

	for (i = 0; i < count; i++) {
		struct nsgx_op *op = nsgx_batch_add(batch, NSGX_LEAF_EAUG, pages[i]->epc);

		op->secs = encl->secs;
		op->address = pages[i]->addr;
	}
	done = nsgx_batch_run(batch, 0);
	nsgx_batch_put(batch);

	for (i = 0; i < done; i++) {
		nsgx_page_arrived(pages[i]);
		note_added(&encl->growth, pages[i]->addr);
	}
	for (; i < count; i++)
		nsgx_page_delete(pages[i]);
	nsgx_count(pages_augmented, done);
	return done < count ? -EIO : 0;
}

/* Adds the page at @addr, with the lock. */
int nsgx_encl_augment(struct nsgx_encl *encl, unsigned long addr)
{
	struct nsgx_page *page = prepare(encl, addr);

	return IS_ERR(page) ? PTR_ERR(page) : augment(encl, &page, 1);
}

/* With the lock: removes the pages that were added ahead in vain. The others become ordinary. */
void nsgx_encl_settle(struct nsgx_encl *encl)
{
	struct nsgx_growth *growth = &encl->growth;
	struct nsgx_batch *batch;
	struct nsgx_page *page;
	unsigned long index;
	unsigned int done;

	if (!growth->end)
		return;
	batch = nsgx_batch_get();
	xa_for_each_range(&encl->pages, index, page, PFN_DOWN(growth->start),
			  PFN_DOWN(growth->end - 1)) {
		if (page->ahead)
			nsgx_batch_add(batch, NSGX_LEAF_DISCARD, page->epc)->address = page->addr;
		page->ahead = false;
	}
	done = nsgx_batch_run(batch, 0);
	for (unsigned int i = 0; i < done; i++) {
		if (batch->ops[i].value)
			nsgx_page_delete(nsgx_page_at(encl, batch->ops[i].address));
	}
	nsgx_batch_put(batch);
	growth->end = 0;
}

/**
 * nsgx_encl_grow_ahead() - add the pages beyond one that a thread has faulted on
 * @encl:	the enclave, whose lock is held
 * @vma:	its mapping, which they stay in
 * @addr:	that page
 *
 * This takes only EPC pages that are free, so it never lends or evicts.
 *
 * Return: whether the range in @encl->growth is new.
 */
bool nsgx_encl_grow_ahead(struct nsgx_encl *encl, const struct vm_area_struct *vma,
			  unsigned long addr)
{
	struct nsgx_growth *growth = &encl->growth;
	struct nsgx_page *pages[MAX_AHEAD];
	unsigned int count;

	if (addr != growth->last || growth->run < MIN_RUN || !nsgx_has_discard)
		return false;
	nsgx_encl_settle(encl);
	for (count = 0; count < growth->run; count++) {
		addr += growth->step;
		if (addr < vma->vm_start || addr >= vma->vm_end)
			break;
		pages[count] = prepare(encl, addr);
		if (IS_ERR(pages[count]))
			break;
		pages[count]->ahead = true;
	}
	if (!count)
		return false;
	growth->start = min(pages[0]->addr, pages[count - 1]->addr);
	growth->end = growth->start + count * PAGE_SIZE;
	augment(encl, pages, count);
	return true;
}
