// SPDX-License-Identifier: GPL-2.0
/*
 * Brings in pages before an enclave touches them. Each of its faults costs a
 * round trip, which is dearer than a few pages that are never used.
 */
#include <linux/userfaultfd_k.h>

#include "driver.h"

/* A fault just past this many present pages brings in the next FAULT_AHEAD too. */
#define FAULT_RUN	8
#define FAULT_AHEAD	16

/* A fault amid this many used pages of an aligned block brings in the rest of it. */
#define BLOCK_USED	16
#define BLOCK_BYTES	(BITS_PER_LONG * PAGE_SIZE)

/* Each has a bit for each page of a block. */
struct census {
	unsigned long absent;
	unsigned long zero;
	unsigned long written;
};

/* Faults in the pages from @start on that have a bit in @pages. */
static void bring_in(struct vm_area_struct *vma, unsigned long start, unsigned long pages,
		     bool write)
{
	unsigned int i;

	if (!(vma->vm_flags & (write ? VM_WRITE : VM_ACCESS_FLAGS)))
		return;
	for_each_set_bit(i, &pages, BITS_PER_LONG) {
		unsigned long addr = start + i * PAGE_SIZE;

		/* With these flags the lock is never dropped. */
		if (addr >= vma->vm_end ||
		    handle_mm_fault(vma, addr, write ? FAULT_FLAG_WRITE : 0, NULL) & VM_FAULT_ERROR)
			break;
	}
}

static bool follows_a_run(unsigned long addr, bool write)
{
	struct page *run[FAULT_RUN];
	int found = get_user_pages_fast_only(addr - FAULT_RUN * PAGE_SIZE, FAULT_RUN,
					     write ? FOLL_WRITE : 0, run);

	for (int i = 0; i < found; i++)
		put_page(run[i]);
	return found == FAULT_RUN;
}

/* The PTEs from @addr on, if there are any. They last while interrupts are off, as for fast GUP. */
static pte_t *find_ptes(struct mm_struct *mm, unsigned long addr)
{
	pgd_t *pgd = pgd_offset(mm, addr);
	p4d_t *p4d = pgd_present(*pgd) ? p4d_offset(pgd, addr) : NULL;
	pud_t *pud = p4d && p4d_present(*p4d) ? pud_offset(p4d, addr) : NULL;
	pmd_t pmd;

	if (!pud || !pud_present(*pud) || pud_leaf(*pud))
		return NULL;
	pmd = pmdp_get_lockless(pmd_offset(pud, addr));
	return pmd_present(pmd) && !pmd_leaf(pmd) ? pte_offset_kernel(&pmd, addr) : NULL;
}

/* Of the block's pages in @vma. A page that is swapped out or shared is of none of the kinds. */
static struct census take_census(struct vm_area_struct *vma, unsigned long block)
{
	unsigned int first = PFN_DOWN(max(block, vma->vm_start) - block);
	unsigned int end = PFN_DOWN(min(block + BLOCK_BYTES, vma->vm_end) - block);
	struct census census = {};
	pte_t *ptes;

	guard(irqsave)();
	ptes = find_ptes(vma->vm_mm, block);
	for (unsigned int i = first; ptes && i < end; i++) {
		pte_t pte = ptep_get(&ptes[i]);

		if (pte_none(pte))
			census.absent |= BIT(i);
		else if (pte_present(pte) && pte_special(pte))
			census.zero |= BIT(i);
		else if (pte_present(pte) && pte_write(pte))
			census.written |= BIT(i);
	}
	return census;
}

/* A sweep with gaps has used pages on one side only, and will not come back for the gaps. */
static bool is_amid(unsigned long used, unsigned int index)
{
	return hweight_long(used) >= BLOCK_USED && __ffs(used) < index && index < __fls(used);
}

static void prefault_anonymous(struct vm_area_struct *vma, unsigned long addr, bool write)
{
	unsigned long block = ALIGN_DOWN(addr, BLOCK_BYTES);
	struct census census = take_census(vma, block);
	unsigned int index = PFN_DOWN(addr - block);

	if (is_amid(census.written, index) && !nsgx_memory_is_short(0))
		bring_in(vma, block, census.absent | census.zero, true);
	else if (is_amid(census.zero, index))
		bring_in(vma, block, census.absent, false);
	else if (follows_a_run(addr, write))
		bring_in(vma, addr, GENMASK(FAULT_AHEAD, 1), write);
}

/* After a fault at the page @addr that Linux has resolved. */
void nsgx_prefault(unsigned long addr, bool write)
{
	struct vm_area_struct *vma;

	if (!mmap_read_trylock(current->mm))
		return;
	vma = vma_lookup(current->mm, addr);
	/* Of the application's memory, only the plain anonymous kind can come early unseen. */
	if (nsgx_vma_encl(vma))
		nsgx_vma_grow_ahead(vma, addr);
	else if (vma && vma_is_anonymous(vma) && !userfaultfd_armed(vma))
		prefault_anonymous(vma, addr, write);
	mmap_read_unlock(current->mm);
}
