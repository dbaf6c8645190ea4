// SPDX-License-Identifier: GPL-2.0
/*
 * Mappings of an enclave. Every PTE points at the enclave's dummy page: the
 * monitor takes only the rights from it.
 */
#include <linux/personality.h>

#include "driver.h"

/* A fault costs a round trip to the monitor, so it maps the neighbours too. */
#define FAULT_AROUND	(256 * PAGE_SIZE)

static bool allows(const struct nsgx_page *page, unsigned long vm_flags)
{
	return !(vm_flags & VM_ACCESS_FLAGS & ~page->max_prot);
}

static int may_map(struct nsgx_encl *encl, unsigned long start, unsigned long end,
		   unsigned long vm_flags)
{
	struct nsgx_page *page;
	unsigned long index;

	if (test_bit(NSGX_INITIALIZED, &encl->flags) &&
	    !(nsgx_in_elrange(encl, start) && nsgx_in_elrange(encl, end - 1)))
		return -EACCES;
	if (current->personality & READ_IMPLIES_EXEC)
		return -EACCES;

	guard(mutex)(&encl->lock);
	xa_for_each_range(&encl->pages, index, page, PFN_DOWN(start), PFN_DOWN(end - 1)) {
		if (!allows(page, vm_flags))
			return -EACCES;
		cond_resched();
	}
	return 0;
}

/* Loads the page at @addr, or with @augment adds one if there is none. */
static struct nsgx_page *get_resident(struct vm_area_struct *vma, unsigned long addr, bool augment)
{
	struct nsgx_encl *encl = vma->vm_private_data;
	struct nsgx_page *page;
	int err;

	do {
		page = nsgx_page_at(encl, addr);
		if (page)
			err = allows(page, vma->vm_flags) ? nsgx_page_load(page) : -EFAULT;
		else
			err = augment ? nsgx_encl_augment(encl, addr & PAGE_MASK) : -EFAULT;
	} while (nsgx_retry(encl, &err, !page));
	if (err)
		return ERR_PTR(err);
	page = nsgx_page_at(encl, addr);
	/* It would have been added now. */
	if (augment)
		page->ahead = false;
	return page;
}

/* Sees to it that the EPC has a page for @addr, and tells since when it has. */
int nsgx_vma_supply(struct vm_area_struct *vma, unsigned long addr, u64 *since)
{
	struct nsgx_encl *encl = vma->vm_private_data;
	struct nsgx_page *page;

	guard(mutex)(&encl->lock);
	page = get_resident(vma, addr, true);
	if (IS_ERR(page))
		return PTR_ERR(page);
	*since = page->since;
	return 0;
}

/* Gives each page of the range a PTE. */
static vm_fault_t map_range(struct vm_area_struct *vma, unsigned long start, unsigned long end)
{
	struct nsgx_encl *encl = vma->vm_private_data;
	unsigned long pfn = page_to_pfn(encl->dummy);
	struct nsgx_page *page;
	unsigned long index;

	xa_for_each_range(&encl->pages, index, page, PFN_DOWN(start), PFN_DOWN(end - 1)) {
		if (allows(page, vma->vm_flags) &&
		    vmf_insert_pfn(vma, page->addr, pfn) != VM_FAULT_NOPAGE)
			return VM_FAULT_SIGBUS;
	}
	return VM_FAULT_NOPAGE;
}

/* After a fault at the page @addr by a thread that was inside. */
void nsgx_vma_grow_ahead(struct vm_area_struct *vma, unsigned long addr)
{
	struct nsgx_encl *encl = vma->vm_private_data;

	guard(mutex)(&encl->lock);
	if (nsgx_encl_grow_ahead(encl, vma, addr))
		map_range(vma, encl->growth.start, encl->growth.end);
}

static vm_fault_t vma_fault(struct vm_fault *vmf)
{
	struct vm_area_struct *vma = vmf->vma;
	struct nsgx_encl *encl = vma->vm_private_data;
	unsigned long start = ALIGN_DOWN(vmf->address, FAULT_AROUND);
	unsigned long end = min(start + FAULT_AROUND, vma->vm_end);
	struct nsgx_page *page;

	guard(mutex)(&encl->lock);
	page = nsgx_page_at(encl, vmf->address);
	/* A new page's neighbours are mapped already, or are yet to come. */
	if (page) {
		start = max(start, vma->vm_start);
	} else {
		start = vmf->address;
		end = start + PAGE_SIZE;
	}

	page = get_resident(vma, vmf->address, true);
	/* Even for a task that is being killed: a system call would retry its copy for ever. */
	return IS_ERR(page) ? VM_FAULT_SIGBUS : map_range(vma, start, end);
}

static int vma_mprotect(struct vm_area_struct *vma, unsigned long start, unsigned long end,
			unsigned long vm_flags)
{
	return may_map(vma->vm_private_data, start, end, vm_flags);
}

static void vma_close(struct vm_area_struct *vma)
{
	nsgx_space_unmapped(vma->vm_private_data, vma);
}

/* Reads the words that hold the bytes, and for a write changes them and writes them back. */
static int debug_access(const struct nsgx_page *page, unsigned int offset, u8 *buf,
			unsigned int len, bool write)
{
	struct nsgx_batch *batch = nsgx_batch_get();
	unsigned int first = ALIGN_DOWN(offset, sizeof(u64)), i;
	bool ok;

	for (i = first; i < offset + len; i += sizeof(u64))
		nsgx_batch_add(batch, NSGX_LEAF_EDBGRD, page->epc)->address = i;
	ok = nsgx_batch_run(batch, 0) == batch->count;

	for (i = 0; ok && i < len; i++) {
		unsigned int at = offset - first + i;
		struct nsgx_op *op = &batch->ops[at / sizeof(u64)];
		u8 *byte = (u8 *)&op->value + at % sizeof(u64);

		if (write) {
			*byte = buf[i];
			op->leaf = NSGX_LEAF_EDBGWR;
		} else {
			buf[i] = *byte;
		}
	}
	if (ok && write)
		ok = nsgx_batch_run(batch, 0) == batch->count;
	nsgx_batch_put(batch);
	return ok ? 0 : -EIO;
}

/* ptrace and /proc/PID/mem. */
static int vma_access(struct vm_area_struct *vma, unsigned long addr, void *buf, int len, int write)
{
	struct nsgx_encl *encl = vma->vm_private_data;
	int done = 0;

	guard(mutex)(&encl->lock);
	if (!(encl->attributes & SGX_ATTR_DEBUG))
		return -EFAULT;
	while (done < len) {
		unsigned int offset = offset_in_page(addr + done);
		unsigned int part = min_t(unsigned int, len - done, PAGE_SIZE - offset);
		struct nsgx_page *page = get_resident(vma, addr + done, false);
		int err;

		if (IS_ERR(page))
			return PTR_ERR(page);
		err = nsgx_encl_submit(encl) ?: debug_access(page, offset, buf + done, part, write);
		if (err)
			return err;
		done += part;
	}
	return done;
}

static const struct vm_operations_struct vm_ops = {
	.fault = vma_fault,
	.mprotect = vma_mprotect,
	.close = vma_close,
	.access = vma_access,
};

/* The enclave that @vma maps, if it maps one. */
struct nsgx_encl *nsgx_vma_encl(const struct vm_area_struct *vma)
{
	return vma && vma->vm_ops == &vm_ops ? vma->vm_private_data : NULL;
}

int nsgx_encl_mmap(struct file *file, struct vm_area_struct *vma)
{
	struct nsgx_encl *encl = file->private_data;
	int err = may_map(encl, vma->vm_start, vma->vm_end, vma->vm_flags);

	if (err)
		return err;
	vma->vm_ops = &vm_ops;
	vma->vm_private_data = encl;
	vm_flags_set(vma, VM_PFNMAP | VM_IO | VM_DONTEXPAND | VM_DONTDUMP);
	return 0;
}
