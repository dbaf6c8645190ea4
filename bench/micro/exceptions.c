/*
 * An exception that the enclave handles itself: the AEX, the way to the application, the call of
 * the enclave's handler and ERESUME. Natively a signal handler steps over the same instruction.
 */
#include <ucontext.h>

#include "micro.h"

#define EXCEPTIONS SIZED(2000, 10)
/* Of both instructions that fault. */
#define LENGTH 2

static void *tcs;
static volatile long handled;

static void step_over(int signal, siginfo_t *info, void *context)
{
	(void)signal, (void)info;
	((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP] += LENGTH;
	handled++;
}

static void call_handler(int signal, siginfo_t *info, void *context)
{
	(void)signal, (void)info, (void)context;
	enter_directly(NULL, LEAF_EENTER, tcs);
	handled++;
}

static void on_faults(void (*handler)(int, siginfo_t *, void *))
{
	struct sigaction action = { .sa_sigaction = handler, .sa_flags = SA_SIGINFO };

	REQUIRE(!sigaction(SIGILL, &action, NULL) && !sigaction(SIGSEGV, &action, NULL));
}

/* Each of these makes `a` faults: by reading at `b`, or without one by UD2. */
static void natively(struct request *request)
{
	on_faults(step_over);
	for (u64 i = 0; i < request->a; i++)
		if (request->b)
			__asm__ volatile("mov (%%rsi), %%eax" : : "S"(request->b) : "rax");
		else
			__asm__ volatile("ud2");
}

static void by_trap(struct request *request)
{
	on_faults(call_handler);
	enter_directly(request, LEAF_EENTER, tcs);
}

static void by_vdso(struct request *request)
{
	for (int leaf = LEAF_EENTER; enter_tcs(tcs, leaf, request).function != LEAF_EEXIT; handled++) {
		EQUAL(enter_tcs(tcs, LEAF_EENTER, NULL).function, LEAF_EEXIT);
		leaf = LEAF_ERESUME;
	}
}

static void by_ioctl(struct request *request)
{
	struct exception exception;

	for (int leaf = LEAF_EENTER; enter_by_ioctl(request, leaf, tcs, &exception) == 1; handled++) {
		EQUAL(enter_by_ioctl(NULL, LEAF_EENTER, tcs, &exception), 0);
		leaf = LEAF_ERESUME;
	}
}

static void measure_way(const char *name, void (*way)(struct request *), void *forbidden)
{
	for (int reads = 0; reads < 2; reads++) {
		struct request request = { .a = 1, .b = reads ? (u64)forbidden : 0 };

		way(&request);
		request.a = EXCEPTIONS;
		handled = 0;
		report_cost(COST_AT_REST(way(&request)), EXCEPTIONS, "exception.%s.%s",
			    reads ? "page_fault" : "invalid_opcode", name);
		EQUAL(handled, EXCEPTIONS);
	}
	on_faults(NULL);
}

void bench_exceptions(void)
{
	struct image image = routine_image(fault_and_handle);
	void *forbidden = map_pages(1, MAP_PRIVATE);
	struct enclave *enclave;

	REQUIRE(!mprotect(forbidden, PAGE, PROT_NONE));
	image.ssa_frames = 2;
	image.thread_parts[0].length = 2 * PAGE;
	enclave = load((struct options){ .image = &image });
	tcs = tcs_of(enclave, 0);
	measure_way("native", natively, forbidden);
	measure_way("trap", by_trap, forbidden);
	measure_way("vdso", by_vdso, forbidden);
	measure_way("fast", by_ioctl, forbidden);
	unload(enclave);
	REQUIRE(!munmap(forbidden, PAGE));
}
