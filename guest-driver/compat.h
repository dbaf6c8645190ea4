/* SPDX-License-Identifier: GPL-2.0 */
/*
 * What Linux has changed since 6.12, under its newer names. Each is found by
 * what the headers offer, as distributions backport such changes.
 */
#ifndef NSGX_COMPAT_H
#define NSGX_COMPAT_H

#include <linux/mm.h>
#include <linux/sched/mm.h>
#include <asm/msr.h>

#ifndef native_wrmsrq
#define native_wrmsrq	native_wrmsrl
#define rdmsrq_safe	rdmsrl_safe
#endif

#ifdef mk_vma_flags
#define NSGX_NORESERVE	mk_vma_flags(VMA_NORESERVE_BIT)
#else
#define NSGX_NORESERVE	VM_NORESERVE
#endif

#ifndef _TIF_NEED_RESCHED_LAZY
#define _TIF_NEED_RESCHED_LAZY	0
#endif

/* Kbuild looks for these. */
#ifdef NSGX_HAS_HRTIMER_BASES
#include <linux/hrtimer_bases.h>
#endif
#ifdef NSGX_HAS_NO_HRTIMER_SETUP
#define hrtimer_setup(timer, function, clock, mode)	((void)(function), hrtimer_init(timer, clock, mode))
#endif

/* Debian exports this, and Linux itself does not. Without it no desk is bound. */
#ifdef NSGX_HAS_NO_TASK_WORK
#include <linux/task_work.h>
#define NSGX_HAS_DESKS	false
#define task_work_add(...)	(-ESRCH)
#else
#define NSGX_HAS_DESKS	true
#endif

#ifdef NSGX_UNMAPPED_AREA_TAKES_MM
#define mm_get_unmapped_area(...)	mm_get_unmapped_area(current->mm, __VA_ARGS__)
#endif

#endif
