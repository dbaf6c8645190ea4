// SPDX-License-Identifier: GPL-2.0
/*
 * Finding the monitor, and calls to it, singly and in batches.
 */
#include <linux/cc_platform.h>
#include <linux/cpuhotplug.h>
#include <linux/delay.h>

#include "pace.h"
#include "svsm.h"

#define SVSM_QUERY_PROTOCOL	6

/* An ETRACK finds the one before it unfinished. <asm/sgx.h> lacks this code. */
#define SGX_PREV_TRK_INCMPL	17

#define MAX_BATCHES		16

struct nsgx_info nsgx_info __ro_after_init;

DEFINE_PER_CPU(struct nsgx_caller, nsgx_callers);

static int hotplug_state;
static struct nsgx_batch batches[MAX_BATCHES];
static unsigned int nr_batches;
static bool batches_closed;

static u32 svsm_call(u64 function, u64 *rcx, u64 rdx, u64 r8)
{
	guard(irqsave)();
	return nsgx_svsm_call(function, rcx, rdx, r8);
}

/* Returns an SVSM result code. */
u32 nsgx_call(u32 call, u64 rcx, u64 rdx, u64 r8)
{
	return svsm_call(NSGX_FUNCTION(call), &rcx, rdx, r8);
}

int nsgx_read_info(struct nsgx_info *info)
{
	struct nsgx_info *buffer __free(kfree) = kzalloc(sizeof(*buffer), GFP_KERNEL);

	if (!buffer)
		return -ENOMEM;
	if (nsgx_call(NSGX_INFO, __pa(buffer), 0, 0))
		return -EIO;
	*info = *buffer;
	return 0;
}

struct nsgx_batch *nsgx_batch_get(void)
{
	struct nsgx_batch *batch = &batches[raw_smp_processor_id() % nr_batches];

	mutex_lock(&batch->lock);
	if (unlikely(READ_ONCE(batches_closed))) {
		mutex_unlock(&batch->lock);
		for (;;)
			schedule_timeout_idle(MAX_SCHEDULE_TIMEOUT);
	}
	batch->count = 0;
	return batch;
}

/* Returns the last batch that anyone gets: who asks later sleeps until the kernel ends. */
struct nsgx_batch *nsgx_batch_get_last(void)
{
	WRITE_ONCE(batches_closed, true);
	for (unsigned int i = 0; i < nr_batches; i++) {
		mutex_lock(&batches[i].lock);
		mutex_unlock(&batches[i].lock);
	}
	return &batches[0];
}

void nsgx_batch_put(struct nsgx_batch *batch)
{
	mutex_unlock(&batch->lock);
}

/* The caller sees to it that there are at most NSGX_MAX_OPS. */
struct nsgx_op *nsgx_batch_add(struct nsgx_batch *batch, u32 leaf, u32 page)
{
	struct nsgx_op *op = &batch->ops[batch->count++];

	*op = (struct nsgx_op){ .leaf = leaf, .page = page };
	return op;
}

static bool waits_for_threads(const struct nsgx_op *op)
{
	return (op->leaf == NSGX_LEAF_EWB && op->status == SGX_NOT_TRACKED) ||
	       (op->leaf == NSGX_LEAF_ETRACK && op->status == SGX_PREV_TRK_INCMPL);
}

/*
 * One call for the operations from index @from on. Returns the index of the
 * first that it has not done, whose status says whether it failed.
 */
unsigned int nsgx_batch_step(struct nsgx_batch *batch, unsigned int from)
{
	u64 rcx = __pa(&batch->ops[from]);
	u32 result = svsm_call(NSGX_FUNCTION(NSGX_ENCLS), &rcx, batch->count - from, 0);

	if (WARN_ONCE(result, "nsgx: the monitor refused a batch: %#x\n", result)) {
		batch->ops[from].status = NSGX_FAULT | X86_TRAP_GP;
		return from;
	}
	return from + rcx;
}

/*
 * Carries out the operations from index @from on, waiting where one needs the
 * threads that an ETRACK interrupted to leave. Returns the index of the first
 * that failed, or the batch's count.
 */
unsigned int nsgx_batch_run(struct nsgx_batch *batch, unsigned int from)
{
	while (from < batch->count) {
		struct nsgx_op *op;

		from = nsgx_batch_step(batch, from);
		if (from == batch->count)
			break;
		op = &batch->ops[from];
		if (waits_for_threads(op)) {
			op->status = 0;
			usleep_range(20, 100);
		} else if (op->status) {
			break;
		}
	}
	cond_resched();
	return from;
}

/* Carries out one operation and returns its status. */
u32 nsgx_encls(const struct nsgx_op *op)
{
	struct nsgx_batch *batch = nsgx_batch_get();
	u32 status;

	*nsgx_batch_add(batch, op->leaf, op->page) = *op;
	nsgx_batch_run(batch, 0);
	status = batch->ops[0].status;
	nsgx_batch_put(batch);
	return status;
}

static int caller_online(unsigned int cpu)
{
	struct nsgx_caller *caller = per_cpu_ptr(&nsgx_callers, cpu);
	u64 gpa;

	/* Linux's #VC handler answers for this MSR. */
	if (rdmsrq_safe(MSR_SVSM_CAA, &gpa) || !gpa)
		return -ENODEV;
	caller->area = __va(gpa);
	caller->thread_gpa = slow_virt_to_phys(&caller->thread);
	nsgx_pace_online();
	return 0;
}

static int decline(const char *reason)
{
	pr_err("not loading: %s; boot the VM from an nsgx image\n", reason);
	return -ENODEV;
}

static int __init find_monitor(void)
{
	u64 query = (u64)NSGX_PROTOCOL << 32 | NSGX_VERSION;
	int err;

	if (svsm_call(SVSM_QUERY_PROTOCOL, &query, 0, 0) || !query)
		return decline("this VM's SVSM is not the nsgx monitor, or offers no enclaves");
	nsgx_pace_init();
	err = nsgx_read_info(&nsgx_info);
	return err == -EIO ? decline("the monitor does not describe its EPC") : err;
}

int __init nsgx_call_init(void)
{
	unsigned int wanted = min_t(unsigned int, num_possible_cpus(), MAX_BATCHES);
	int err;

	if (!cc_platform_has(CC_ATTR_GUEST_SEV_SNP))
		return decline("this is not an SEV-SNP guest");
	if (!snp_vmpl)
		return decline("Linux runs at VMPL0, with no monitor");

	hotplug_state = cpuhp_setup_state(CPUHP_AP_ONLINE_DYN, "nsgx:online", caller_online, NULL);
	if (hotplug_state < 0)
		return decline("Linux does not tell where its SVSM calling area is");

	err = find_monitor();
	while (!err && nr_batches < wanted) {
		struct nsgx_batch *batch = &batches[nr_batches++];

		mutex_init(&batch->lock);
		batch->ops = kcalloc(NSGX_MAX_OPS, sizeof(*batch->ops), GFP_KERNEL);
		if (!batch->ops)
			err = -ENOMEM;
	}
	if (err)
		nsgx_call_exit();
	return err;
}

void nsgx_call_exit(void)
{
	while (nr_batches)
		kfree(batches[--nr_batches].ops);
	cpuhp_remove_state_nocalls(hotplug_state);
}
