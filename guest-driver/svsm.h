/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The switch to VMPL0. Linux exports neither its SVSM call nor its GHCB, so this
 * makes its own, by the GHCB's MSR protocol. It is inline for the entry path.
 */
#ifndef NSGX_SVSM_H
#define NSGX_SVSM_H

#include <asm/msr.h>
#include <asm/sev.h>

#include "driver.h"

#define SVSM_INCOMPLETE		0x80000000
#define SVSM_BUSY		0x80000007

#define NSGX_FUNCTION(call)	((u64)NSGX_PROTOCOL << 32 | (call))

/* What the driver makes of an entry that the monitor refuses. */
#define NSGX_REFUSED_ENTRY \
	((struct nsgx_exit){ .reason = NSGX_EXIT_FAULT, .vector = X86_TRAP_GP })

/* One CPU's. Interrupts must be off while it is used. */
struct nsgx_caller {
	/* The argument for NSGX_ENTER, aligned to its size so that it lies in one page. */
	struct nsgx_thread thread __aligned(sizeof(struct nsgx_thread));
	u64 thread_gpa;
	struct svsm_ca *area;
};

DECLARE_PER_CPU(struct nsgx_caller, nsgx_callers);

/* Returns an SVSM result code. Interrupts must be off. */
static __always_inline u32 nsgx_svsm_call(u64 function, u64 *rcx, u64 rdx, u64 r8_in)
{
	struct svsm_ca *area = raw_cpu_read(nsgx_callers.area);
	u64 rax, out;
	bool pending;

	/*
	 * Only call_pending says whether the monitor ran: the host may come back
	 * without a switch, and an NMI may overwrite the request or the reply.
	 * The MSR is not restored, as Linux writes it before each use.
	 */
	do {
		u64 d = rdx;

		rax = function;
		out = *rcx;
		native_wrmsrq(MSR_AMD64_SEV_ES_GHCB, GHCB_MSR_VMPL_REQ_LEVEL(0));
		asm volatile("mov %[r8], %%r8\n\t"
			     "movb $1, %[pending]\n\t"
			     "rep; vmmcall"
			     : "+a" (rax), "+c" (out), "+d" (d), [pending] "+m" (area->call_pending)
			     : [r8] "re" (r8_in)
			     : "r8", "r9", "memory");
		pending = xchg(&area->call_pending, 0);
	} while (unlikely(pending || (u32)rax == SVSM_INCOMPLETE || (u32)rax == SVSM_BUSY));
	nsgx_count(monitor_calls, 1);

	*rcx = out;
	return rax;
}

#endif /* NSGX_SVSM_H */
