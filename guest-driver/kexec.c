// SPDX-License-Identifier: GPL-2.0
/*
 * The monitor outlives a kernel. The next one takes lent pages for free RAM,
 * and kexec may copy it into them, so they go back before a restart. A crash
 * leaves no time for that, so the driver also empties the EPC when it loads.
 */
#include <linux/nmi.h>
#include <linux/reboot.h>
#include <linux/stop_machine.h>

#include "driver.h"

struct leftovers {
	struct nsgx_info info;
	struct nsgx_batch *batch;
};

/* Runs @leaf on the pages from @page on, until it has met @wanted that are no empty slot. */
static void sweep(struct nsgx_batch *batch, u32 leaf, u32 page, u64 wanted)
{
	while (wanted && page < nsgx_info.max_pages) {
		batch->count = 0;
		while (batch->count < min_t(u64, wanted, NSGX_MAX_OPS) && page < nsgx_info.max_pages)
			nsgx_batch_add(batch, leaf, page++);
		/* Each step ends at a failure, which the next passes over. */
		for (unsigned int i = 0; i < batch->count; i++)
			i = nsgx_batch_step(batch, i);
		for (unsigned int i = 0; i < batch->count; i++)
			wanted -= batch->ops[i].status != (NSGX_FAULT | X86_TRAP_PF);
		touch_nmi_watchdog();
	}
}

/* The machine is stopped, so no thread is in an enclave. */
static int remove_all(void *data)
{
	struct leftovers *left = data;
	u64 lent = left->info.lent_pages;

	/* A SECS goes only after its pages. */
	for (int pass = 0; pass < 2 && left->info.valid_pages; pass++)
		sweep(left->batch, NSGX_LEAF_EREMOVE, 0, nsgx_info.boot_pages + lent);
	sweep(left->batch, NSGX_LEAF_RECLAIM, nsgx_info.boot_pages, lent);
	return 0;
}

/* Ends every enclave, and has every lent page given back. Nothing else may use the EPC. */
static int empty_epc(struct leftovers *left)
{
	struct nsgx_info now;
	int err;

	stop_machine(remove_all, left, NULL);
	err = nsgx_read_info(&now);
	if (!err && (now.valid_pages || now.lent_pages))
		err = -EBUSY;
	if (err)
		pr_err("can't empty the EPC: error %d\n", err);
	else
		pr_info("emptied the EPC: %u pages were in use and %llu lent\n",
			left->info.valid_pages, left->info.lent_pages);
	return err;
}

/* Processes still run. One that needs the EPC from now on faults, or sleeps. */
static int before_restart(struct notifier_block *block, unsigned long action, void *command)
{
	struct leftovers left;

	if (action != SYS_RESTART)
		return NOTIFY_DONE;
	/* First, or else the task that restarts could sleep in the shrinker. */
	nsgx_epc_stop();
	left.batch = nsgx_batch_get_last();
	if (!nsgx_read_info(&left.info) && left.info.lent_pages)
		empty_epc(&left);
	return NOTIFY_OK;
}

static struct notifier_block restart_notifier = { .notifier_call = before_restart };

int __init nsgx_kexec_init(void)
{
	struct leftovers left = { .info = nsgx_info };
	int err = 0;

	if (left.info.valid_pages || left.info.lent_pages) {
		left.batch = nsgx_batch_get();
		err = empty_epc(&left);
		nsgx_batch_put(left.batch);
	}
	return err ?: register_reboot_notifier(&restart_notifier);
}

void nsgx_kexec_exit(void)
{
	unregister_reboot_notifier(&restart_notifier);
}
