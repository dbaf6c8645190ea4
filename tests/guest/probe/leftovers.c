// SPDX-License-Identifier: GPL-2.0
/*
 * Plays a kernel that crashed: leaves enclaves in the EPC, and pages lent. Load
 * it while the driver is not loaded. When it is removed it writes to those
 * pages, which stops the VM unless they are back.
 */
#include <linux/module.h>

#include "svsm.h"

#define LENT_PAGES	4

DEFINE_PER_CPU(struct nsgx_caller, nsgx_callers);
DEFINE_PER_CPU(struct nsgx_counters, nsgx_counters);

/* The lent pages, after one for arguments and one for contents. */
static char (*pages)[PAGE_SIZE];

static u32 call(u32 number)
{
	u64 area, rcx = __pa(pages[0]);

	guard(irqsave)();
	if (rdmsrq_safe(MSR_SVSM_CAA, &area))
		return -1;
	this_cpu_write(nsgx_callers.area, __va(area));
	return nsgx_svsm_call(NSGX_FUNCTION(number), &rcx, 1, 0);
}

static int __init leave(u32 boot, u32 max)
{
	const u64 base = SZ_1M, data = __pa(pages[1]), flags = SGX_SECINFO_REG | SGX_SECINFO_R;
	/* Slots with gaps between them, and each SECS before its page. */
	const struct nsgx_op ops[] = {
		{ .leaf = NSGX_LEAF_LEND, .page = boot + 1, .data = __pa(pages[2]) },
		{ .leaf = NSGX_LEAF_LEND, .page = boot + 5, .data = __pa(pages[3]) },
		{ .leaf = NSGX_LEAF_LEND, .page = boot + 6, .data = __pa(pages[4]) },
		{ .leaf = NSGX_LEAF_LEND, .page = max - 1, .data = __pa(pages[5]) },
		{ .leaf = NSGX_LEAF_ECREATE, .page = 0, .data = data },
		{ .leaf = NSGX_LEAF_ECREATE, .page = boot + 1, .data = data },
		{ .leaf = NSGX_LEAF_EADD, .page = boot + 5, .secs = 0,
		  .address = base, .flags = flags, .data = data },
		{ .leaf = NSGX_LEAF_EADD, .page = max - 1, .secs = boot + 1,
		  .address = base, .flags = flags, .data = data },
		{ .leaf = NSGX_LEAF_EPA, .page = 1 },
	};
	struct sgx_secs *secs = (void *)pages[1];
	struct nsgx_op *op = (void *)pages[0];

	secs->base = base;
	secs->size = base;
	secs->ssa_frame_size = 1;
	secs->attributes = SGX_ATTR_MODE64BIT;
	secs->xfrm = 3;
	for (size_t i = 0; i < ARRAY_SIZE(ops); i++) {
		*op = ops[i];
		if (call(NSGX_ENCLS) || op->status)
			return -EIO;
	}
	return 0;
}

static int __init leftovers_init(void)
{
	struct nsgx_info *info;

	pages = alloc_pages_exact((2 + LENT_PAGES) * PAGE_SIZE, GFP_KERNEL | __GFP_ZERO);
	if (!pages)
		return -ENOMEM;
	info = (void *)pages[0];
	return call(NSGX_INFO) ? -EIO : leave(info->boot_pages, info->max_pages);
}

static void __exit leftovers_exit(void)
{
	memzero_explicit(pages[2], LENT_PAGES * PAGE_SIZE);
	free_pages_exact(pages, (2 + LENT_PAGES) * PAGE_SIZE);
}

module_init(leftovers_init);
module_exit(leftovers_exit);
MODULE_DESCRIPTION("Leaves the EPC in use, for nsgx's tests");
MODULE_LICENSE("GPL");
