// SPDX-License-Identifier: GPL-2.0
/*
 * Calls with no VMPL switch. A resident is a thread of the calling process that stays in
 * the monitor on an idle CPU, and runs enclave threads for callers on other CPUs. Being
 * the process's own, it has its cgroup and affinity, and is stopped and killed with it.
 * This file is its life. Calls reach it through handover.c and desk.c.
 */
#include <linux/module.h>
#include <linux/sched/rt.h>
#include <linux/sched/signal.h>
#include <linux/sched/stat.h>
#include <linux/sched/vhost_task.h>
#include <linux/workqueue.h>
#include <uapi/linux/sched/types.h>

#include "resident.h"
#include "svsm.h"

/* How many times a resident finds the mailbox empty before it leaves: about two gaps. */
#define PATIENCE	2048
/* How long its thread waits for another summons. */
#define LINGER		(HZ / 50)
/* The longest slice that the scheduler allows. A task that wakes with a shorter one preempts. */
#define MEEK_SLICE	(100 * NSEC_PER_MSEC)
/* A stay with fewer calls has not paid for its summons. */
#define WORTHWHILE	64
/* After a loss, residents stay away so many times as long. */
#define LOSS_FACTOR	16

#define LINUX_WANTS_THE_CPU \
	(_TIF_NEED_RESCHED | _TIF_NEED_RESCHED_LAZY | _TIF_SIGPENDING | _TIF_NOTIFY_SIGNAL)

enum nsgx_residents nsgx_residents __read_mostly = NSGX_AUTO;
static const char * const modes[] = { "off", "auto", "always" };
static struct workqueue_struct *burials;

static int set_mode(const char *text, const struct kernel_param *param)
{
	int mode = sysfs_match_string(modes, text);

	if (mode < 0)
		return mode;
	WRITE_ONCE(nsgx_residents, mode);
	return 0;
}

static int get_mode(char *text, const struct kernel_param *param)
{
	return sysfs_emit(text, "%s\n", modes[READ_ONCE(nsgx_residents)]);
}

module_param_call(residents, set_mode, get_mode, NULL, 0644);
MODULE_PARM_DESC(residents, "Whether idle CPUs run enclaves for callers: off, auto or always");

/* One call of the monitor. Returns whether it ended with calls still expected. */
static bool stay_once(struct resident *resident)
{
	u64 rcx = __pa(&resident->mailbox);
	u32 result;

	guard(irq)();
	resident->mailbox.terms = (struct nsgx_terms){
		.watch = __pa(&current_thread_info()->flags),
		.mask = LINUX_WANTS_THE_CPU,
		.patience = PATIENCE,
		.slice = nsgx_slice_to_timer(),
	};
	WRITE_ONCE(resident->mailbox.recalled, 0);
	WRITE_ONCE(resident->cgroups, cgroups_of(current));
	/* Pairs with the load in nsgx_hand_over(). */
	smp_store_release(&resident->cpu, smp_processor_id());
	atomic_inc(&resident->crew->polling);
	WRITE_ONCE(resident->crew->back_by, 0);
	result = nsgx_svsm_call(NSGX_FUNCTION(NSGX_RESIDE), &rcx, 0, 0);
	WRITE_ONCE(resident->crew->back_by, rdtsc() + nsgx_times.gap);
	atomic_dec(&resident->crew->polling);
	nsgx_count(resident_calls, 1);
	/* Pairs with the load in await_answer(). */
	smp_store_release(&resident->cpu, -1);
	nsgx_end_binding(resident);
	/* The slice is over, or may be. */
	this_cpu_write(nsgx_paces.deadline, 0);
	if (WARN_ONCE(result, "nsgx: the monitor refused a resident: %#x\n", result))
		return false;
	return !rcx || is_forced();
}

static bool may_stay(struct resident *resident)
{
	return single_task_running() && !signal_pending(current) &&
	       READ_ONCE(nsgx_residents) != NSGX_OFF &&
	       (atomic_long_read(&resident->credit) >= 0 || is_forced());
}

/* A resident spins, so it is never real-time. */
static unsigned int fair_policy(struct task_struct *task)
{
	return rt_or_dl_task_policy(task) ? SCHED_NORMAL : task->policy;
}

/* Zero is the scheduler's own. */
static void set_slice(u64 nanoseconds)
{
	struct sched_attr attr = {
		.sched_policy = fair_policy(current),
		.sched_nice = task_nice(current),
		.sched_runtime = nanoseconds,
	};

	sched_setattr_nocheck(current, &attr);
}

/* Stays while calls come, the CPU has no other work, and it pays. */
static void stay(struct resident *resident)
{
	u64 last_call = rdtsc();
	unsigned long served = 0;

	/*
	 * SCHED_IDLE would draw other cgroups' tasks to this CPU, and they would not preempt. The
	 * thread must not be left waiting with this slice, or its process would be slow to end.
	 */
	set_slice(MEEK_SLICE);
	preempt_disable();
	while (may_stay(resident) && stay_once(resident)) {
		u64 now = rdtsc();

		if (served != READ_ONCE(resident->served))
			last_call = now;
		else if (now - last_call > (is_forced() ? nsgx_times.memory : nsgx_times.lengthy))
			break;
		served = READ_ONCE(resident->served);
		nsgx_crew_await_calm(resident->crew);
		if (!single_task_running())
			break;

		/* With the CPU to itself, it waits here only if its cgroup has used up its quota. */
		now = rdtsc();
		preempt_enable();
		cond_resched();
		preempt_disable();
		atomic_long_sub(rdtsc() - now, &resident->credit);
	}
	WRITE_ONCE(resident->crew->back_by, 0);
	set_slice(0);
	preempt_enable();
}

/* Puts off the next summons by what this one was worth. */
static void judge(struct nsgx_crew *crew, unsigned long served, long credit)
{
	u64 loss = credit < 0 && !is_forced() ? -credit : 0;
	/* Where the host has one core for both vCPUs, none is served and a summons takes milliseconds. */
	u64 most = served ? nsgx_times.memory : 4 * nsgx_times.memory;

	lockdep_assert_held(&crew->lock);
	if (served >= WORTHWHILE)
		crew->penalty = 0;
	else
		crew->penalty = min(max(2 * crew->penalty, NSGX_BURST * nsgx_times.gap), most);
	WRITE_ONCE(crew->not_before,
		   rdtsc() + min(max(crew->penalty, LOSS_FACTOR * loss), nsgx_times.longest));
}

static void bury(struct work_struct *work)
{
	struct resident *resident = container_of(work, struct resident, burial);

	vhost_task_stop(resident->worker);
	mmu_notifier_put(&resident->crew->notifier);
	kfree_rcu(resident, rcu);
	module_put(THIS_MODULE);
}

static void leave_crew(struct resident *resident)
{
	lockdep_assert_held(&resident->crew->lock);
	if (!resident->retired)
		list_del_rcu(&resident->link);
	resident->retired = true;
}

/*
 * A SIGKILL that is only the thread's own ends it alone. vhost_task_stop() could too, but would wait
 * for as long as the process is stopped.
 */
static void retire(struct resident *resident)
{
	struct sighand_struct *sighand = unrcu_pointer(current->sighand);

	leave_crew(resident);
	spin_lock_irq(&sighand->siglock);
	sigaddset(&current->pending.signal, SIGKILL);
	set_thread_flag(TIF_SIGPENDING);
	spin_unlock_irq(&sighand->siglock);
}

/* Where no thread calls exit_group(), the last one's status is the process's. It must not be ours. */
static void keep_exit_status(void)
{
	struct sighand_struct *sighand = unrcu_pointer(current->sighand);
	struct task_struct *thread;
	bool others = false;

	spin_lock_irq(&sighand->siglock);
	rcu_read_lock();
	for_each_thread(current, thread)
		others |= !(thread->flags & PF_USER_WORKER) && !READ_ONCE(thread->exit_state);
	rcu_read_unlock();
	if (!others && !(current->signal->flags & SIGNAL_GROUP_EXIT)) {
		current->signal->group_exit_code = current->group_leader->exit_code;
		current->signal->flags = SIGNAL_GROUP_EXIT;
	}
	spin_unlock_irq(&sighand->siglock);
}

/* The last that the thread runs of the driver. */
static void killed(void *data)
{
	struct resident *resident = data;

	scoped_guard(mutex, &resident->crew->lock)
		leave_crew(resident);
	queue_work(burials, &resident->burial);
	keep_exit_status();
}

/* The thread calls this again and again, and takes its signals in between. */
static bool work(void *data)
{
	struct resident *resident = data;
	long left;

	__set_current_state(TASK_RUNNING);
	left = wait_event_interruptible_timeout(resident->wait, READ_ONCE(resident->wanted), LINGER);
	if (left > 0 && single_task_running())
		stay(resident);

	guard(mutex)(&resident->crew->lock);
	resident->task = current;
	if (left > 0) {
		unsigned long served = READ_ONCE(resident->served);

		WRITE_ONCE(resident->wanted, false);
		WRITE_ONCE(resident->crew->no_spare, served < WORTHWHILE && !single_task_running());
		judge(resident->crew, served, atomic_long_read(&resident->credit));
	} else if (!left && !resident->wanted) {
		retire(resident);
	}
	return true;
}

static void ask(struct resident *resident, u64 usual)
{
	WRITE_ONCE(resident->usual, usual);
	WRITE_ONCE(resident->served, 0);
	atomic_long_set(&resident->credit, FIRST_CREDIT * nsgx_times.round_trip);
	WRITE_ONCE(resident->wanted, true);
	wake_up(&resident->wait);
	nsgx_count(summonses, 1);
}

/* A new resident for the current process, not yet started. */
static struct resident *recruit(void)
{
	struct resident *resident = kzalloc(sizeof(*resident), GFP_KERNEL_ACCOUNT);

	if (!resident || mmap_write_lock_killable(current->mm))
		goto free;
	resident->crew = nsgx_crew_get_locked();
	mmap_write_unlock(current->mm);
	if (IS_ERR(resident->crew))
		goto free;
	resident->worker = vhost_task_create(work, killed, resident, "nsgx-resident");
	if (IS_ERR_OR_NULL(resident->worker))
		goto put;
	resident->cpu = -1;
	resident->process = current->signal;
	resident->uid = current_uid();
	resident->policy = fair_policy(current);
	resident->nice = task_nice(current);
	init_waitqueue_head(&resident->wait);
	INIT_WORK(&resident->burial, bury);
	__module_get(THIS_MODULE);
	return resident;
put:
	mmu_notifier_put(&resident->crew->notifier);
free:
	kfree(resident);
	return NULL;
}

static bool suits_the_caller(const struct resident *resident)
{
	return is_the_callers(resident) && cgroups_of(resident->task) == cgroups_of(current) &&
	       cpumask_equal(resident->task->cpus_ptr, current->cpus_ptr) &&
	       resident->policy == fair_policy(current) && resident->nice == task_nice(current);
}

/* After a burst: whether the caller could use one more resident. Interrupts must be off. */
bool nsgx_may_summon(struct nsgx_crew *crew, u64 now)
{
	int wanted = 0, cpus = min_t(int, current->nr_cpus_allowed, num_online_cpus());
	struct resident *resident;

	if (READ_ONCE(nsgx_residents) == NSGX_OFF || !nsgx_times.gap)
		return false;
	if (!is_forced() && (num_online_cpus() < 2 || READ_ONCE(crew->no_spare)))
		nsgx_count(entries_without_spare, NSGX_BURST);
	/* A debugger would not expect the thread. */
	if (cpus < 2 || current->ptrace)
		return false;
	if (nsgx_before(now, READ_ONCE(crew->not_before)) && (!is_forced() || READ_ONCE(crew->no_spare)))
		return false;
	list_for_each_entry_rcu(resident, &crew->residents, link, irqs_disabled())
		wanted += READ_ONCE(resident->wanted);
	return !wanted || (READ_ONCE(crew->crowded) && wanted < cpus / 2);
}

/* Wakes a resident or makes one, for calls that now take @usual. It leaves if no CPU is idle. */
static void summon(struct nsgx_crew *crew, u64 usual)
{
	struct resident *resident;

	WRITE_ONCE(crew->crowded, false);
	scoped_guard(mutex, &crew->lock) {
		list_for_each_entry(resident, &crew->residents, link) {
			if (!resident->wanted && suits_the_caller(resident)) {
				ask(resident, usual);
				return;
			}
		}
	}
	resident = recruit();

	guard(mutex)(&crew->lock);
	if (!resident) {
		judge(crew, 0, 0);
		return;
	}
	ask(resident, usual);
	list_add_tail_rcu(&resident->link, &crew->residents);
	vhost_task_start(resident->worker);
}

void nsgx_summon(struct nsgx_crew *crew, u64 usual)
{
	summon(crew, usual);
	/* So that even a program's second call is handed over. */
	for (u64 end = rdtsc() + 16 * nsgx_times.gap; is_forced() && nsgx_before(rdtsc(), end);) {
		if (atomic_read(&crew->polling))
			break;
		cpu_relax();
	}
}

int __init nsgx_residents_init(void)
{
	burials = alloc_workqueue("nsgx-burials", WQ_UNBOUND, 0);
	return burials ? 0 : -ENOMEM;
}

void nsgx_residents_exit(void)
{
	destroy_workqueue(burials);
}
