/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The monitor's ENTER call. It is inline, since each function costs a call of an
 * enclave a dozen instructions.
 */
#ifndef NSGX_THREAD_H
#define NSGX_THREAD_H

#include <asm/enclu.h>
#include <asm/processor-flags.h>

#include "space.h"
#include "svsm.h"

/* The flags that user code can change. */
#define USER_FLAGS	(X86_EFLAGS_CF | X86_EFLAGS_PF | X86_EFLAGS_AF | X86_EFLAGS_ZF | \
			 X86_EFLAGS_SF | X86_EFLAGS_TF | X86_EFLAGS_DF | X86_EFLAGS_OF | \
			 X86_EFLAGS_NT | X86_EFLAGS_RF | X86_EFLAGS_AC | X86_EFLAGS_ID)

static __always_inline void load_registers(struct nsgx_registers *to, const struct pt_regs *regs)
{
	/* FS and GS stay in this VMPL's VMSA. Their fields stay zero, as every exit restores them. */
	to->rax = regs->ax;
	to->rcx = regs->cx;
	to->rdx = regs->dx;
	to->rbx = regs->bx;
	to->rsp = regs->sp;
	to->rbp = regs->bp;
	to->rsi = regs->si;
	to->rdi = regs->di;
	to->r8 = regs->r8;
	to->r9 = regs->r9;
	to->r10 = regs->r10;
	to->r11 = regs->r11;
	to->r12 = regs->r12;
	to->r13 = regs->r13;
	to->r14 = regs->r14;
	to->r15 = regs->r15;
	to->rflags = regs->flags & ~X86_EFLAGS_RF;
	to->rip = regs->ip + NSGX_ENCLU_SIZE;
}

static __always_inline void store_registers(struct pt_regs *regs, const struct nsgx_registers *from)
{
	regs->ax = from->rax;
	regs->cx = from->rcx;
	regs->dx = from->rdx;
	regs->bx = from->rbx;
	regs->sp = from->rsp;
	regs->bp = from->rbp;
	regs->si = from->rsi;
	regs->di = from->rdi;
	regs->r8 = from->r8;
	regs->r9 = from->r9;
	regs->r10 = from->r10;
	regs->r11 = from->r11;
	regs->r12 = from->r12;
	regs->r13 = from->r13;
	regs->r14 = from->r14;
	regs->r15 = from->r15;
	regs->flags = (regs->flags & ~USER_FLAGS) | (from->rflags & USER_FLAGS);
	regs->ip = from->rip;
}

static __always_inline void nsgx_count_exit(const struct nsgx_exit *exit)
{
	if (exit->reason == NSGX_EXIT_FAULT) {
		nsgx_count(entry_faults, 1);
		return;
	}
	nsgx_count(entries, 1);
	if (exit->reason == NSGX_EXIT_EEXIT)
		nsgx_count(eexits, 1);
	else if (exit->reason == NSGX_EXIT_INTERRUPT)
		nsgx_count(aex_interrupt, 1);
	else if (exit->vector == X86_TRAP_PF)
		nsgx_count(aex_page_fault, 1);
	else
		nsgx_count(aex_exception, 1);
}

static __always_inline void nsgx_count_group_exit(struct nsgx_space *space,
						  const struct nsgx_exit *exit)
{
	if (likely(exit->reason == NSGX_EXIT_EEXIT))
		nsgx_group_count(space->encl->group, NSGX_CALLS, 1);
	else if (exit->reason != NSGX_EXIT_FAULT)
		nsgx_group_count(space->encl->group, NSGX_AEXS, 1);
}

static __always_inline u64 user_page_table(void)
{
	pgd_t *pgd = current->mm->pgd;

#ifdef CONFIG_MITIGATION_PAGE_TABLE_ISOLATION
	if (cpu_feature_enabled(X86_FEATURE_PTI))
		pgd = kernel_to_user_pgdp(pgd);
#endif
	return __pa(pgd);
}

/* Says where a thread of the current process is to run. It counts in the space's inside from now. */
static __always_inline void nsgx_come_inside(struct nsgx_space *space, struct nsgx_thread *thread)
{
	thread->page_table = user_page_table();
	thread->flags = pgtable_l5_enabled() ? NSGX_FIVE_LEVELS : 0;
	thread->secs = space->encl->secs;
	thread->space = space->id;
	thread->generation = 0;
	thread->slice = 0;

	atomic_inc(&space->inside);
	/* Pairs with the barrier in space.c's flush(). */
	smp_mb__after_atomic();
	if (unlikely(READ_ONCE(space->end)))
		nsgx_space_ask_for_flush(space, thread);
}

static __always_inline void expect_stayers(struct nsgx_space *space)
{
	WRITE_ONCE(space->lengthy_until, rdtsc() + nsgx_times.memory);
}

/* Runs the thread on this CPU. Returns what nsgx_summon() takes, if it is time for that, or zero. */
static __always_inline u64 run_here(struct nsgx_space *space, struct nsgx_caller *caller,
				    u64 start, bool lengthy)
{
	struct nsgx_pace *pace = this_cpu_ptr(&nsgx_paces);
	struct nsgx_thread *thread = &caller->thread;
	bool resumes = (u32)thread->registers.rax == ERESUME;
	u64 gpa = caller->thread_gpa, end, usual;
	u32 result;

	if (unlikely(lengthy))
		nsgx_stay(thread);
	result = nsgx_svsm_call(NSGX_FUNCTION(NSGX_ENTER), &gpa, 0, 0);
	end = rdtsc();
	if (unlikely(lengthy))
		WRITE_ONCE(pace->stayer, NULL);
	if (unlikely(result)) {
		pr_warn_ratelimited("the monitor refused an entry: %#x\n", result);
		thread->exit = NSGX_REFUSED_ENTRY;
	}
	if (unlikely(thread->exit.reason == NSGX_EXIT_INTERRUPT))
		pace->deadline = 0;
	/* Timers may keep its slices short. */
	if (unlikely(end - start > nsgx_times.lengthy ||
		     (resumes && lengthy && thread->exit.reason == NSGX_EXIT_INTERRUPT)))
		expect_stayers(space);

	pace->inside += end - start;
	if (unlikely(++pace->calls == NSGX_BURST))
		usual = nsgx_end_burst(end);
	else
		usual = unlikely(READ_ONCE(nsgx_residents) == NSGX_ALWAYS) ? end - start : 0;
	return usual && nsgx_may_summon(space->crew, end) ? usual : 0;
}

/*
 * Carries out the EENTER or ERESUME at @regs, and runs the thread until it
 * leaves. Interrupts must be off, and stay off while the result is used.
 * If a resident is wanted, @summons gets what nsgx_summon() takes.
 */
static __always_inline const struct nsgx_exit *nsgx_run_thread(struct nsgx_space *space,
							       struct pt_regs *regs, u64 *summons)
{
	struct nsgx_caller *caller = this_cpu_ptr(&nsgx_callers);
	struct nsgx_thread *thread = &caller->thread;
	struct nsgx_exit *exit = &thread->exit;
	u64 start = rdtsc();
	bool lengthy = nsgx_before(start, READ_ONCE(space->lengthy_until));

	load_registers(&thread->registers, regs);
	nsgx_come_inside(space, thread);
	/* A thread that stays is best on its caller's CPU, which would only spin. */
	if (!nsgx_has_resident(space->crew) || (lengthy && (u32)regs->ax == ERESUME) ||
	    !nsgx_hand_over(space->crew, thread))
		*summons = run_here(space, caller, start, lengthy);
	else if (unlikely(exit->reason == NSGX_EXIT_INTERRUPT) && rdtsc() - start > nsgx_times.lengthy)
		expect_stayers(space);
	atomic_dec(&space->inside);

	/* An entry that faulted may not have got as far as the flush. */
	if (unlikely(exit->reason == NSGX_EXIT_FAULT))
		return exit;
	store_registers(regs, &thread->registers);
	if (unlikely(thread->generation))
		nsgx_space_flushed(space, thread->generation);
	return exit;
}

#endif /* NSGX_THREAD_H */
