/* The test enclave. It does whatever it is asked, and keeps no secret. */
#include "enclave.h"

void run_registers(struct registers *registers);
u64 run_leaf(struct registers *registers);
void serve(struct request *request, void *tcs, char *outside_stack);

volatile u64 watched;
static volatile u64 notifications;
static void *notify_jump[5];

static u64 enclu(u64 leaf, u64 rbx, u64 rcx, u64 rdx)
{
	__asm__ volatile("enclu" : "+a"(leaf) : "b"(rbx), "c"(rcx), "d"(rdx) : "memory", "cc");
	return leaf;
}

static u64 accept(u64 address, u64 pages, u64 flags)
{
	_Alignas(64) u64 secinfo[8] = { flags };
	u64 error = 0;

	for (; pages && !error; pages--, address += PAGE)
		error = enclu(LEAF_EACCEPT, (u64)secinfo, address, 0);
	return error;
}

static void trap(enum trap which)
{
	u64 rax = 0;

	switch (which) {
	case TRAP_UD2:
		__asm__ volatile("ud2");
		break;
	case TRAP_DIVIDE:
		__asm__ volatile("div %0" : "+a"(rax) : : "rdx");
		break;
	case TRAP_READ_CR0:
		__asm__ volatile("mov %%cr0, %0" : "=a"(rax));
		break;
	case TRAP_CPUID:
		__asm__ volatile("cpuid" : "+a"(rax) : : "rbx", "rcx", "rdx");
		break;
	case TRAP_SYSCALL:
		__asm__ volatile("syscall" : "+a"(rax) : : "rcx", "r11");
		break;
	case TRAP_INT80:
		__asm__ volatile("int $0x80" : "+a"(rax));
		break;
	case TRAP_INT3:
		__asm__ volatile("int3");
		break;
	}
}

/* Not inlined: GCC expects a longjmp only out of a call. */
static __attribute__((noipa)) void spin_until_notified(void *tcs)
{
	((volatile struct ssa_tail *)first_ssa_tail(tcs))->aex_notify = 1;
	for (;;)
		;
}

static __attribute__((noipa)) u64 await_notifications(void *tcs, u64 count)
{
	notifications = 0;
	__builtin_setjmp(notify_jump);
	if (notifications < count)
		spin_until_notified(tcs);
	return notifications;
}

/* Drops the interrupted state instead of restoring it: that was only a spin. */
static __attribute__((noinline)) void notified(void *tcs)
{
	first_ssa_tail(tcs)->aex_notify = 0;
	notifications++;
	enclu(LEAF_EDECCSSA, 0, 0, 0);
	__builtin_longjmp(notify_jump, 1);
}

static __attribute__((noinline)) void stop_here(void)
{
	__asm__ volatile("nop" : : : "memory");
}

void serve(struct request *request, void *tcs, char *outside_stack)
{
	/* An AEX clears RDI, so this is an ERESUME that AEX-Notify turned into an entry. */
	if (!request) {
		notified(tcs);
		return;
	}

	u64 a = request->a, b = request->b, c = request->c, result = 0;
	volatile u64 *words = (u64 *)a;

	switch (request->op) {
	case OP_INCREMENT:
		result = a + 1;
		break;
	case OP_READ:
		result = *words;
		break;
	case OP_WRITE:
		*words = b;
		break;
	case OP_COPY:
		while (c--)
			((volatile char *)a)[c] = ((char *)b)[c];
		break;
	case OP_FILL:
		for (u64 *word = (u64 *)a; word < (u64 *)(a + b * PAGE); word++)
			*word = pattern(word, c);
		break;
	case OP_VERIFY:
		for (u64 *word = (u64 *)a; word < (u64 *)(a + b * PAGE); word++)
			result += *word != pattern(word, c);
		break;
	case OP_SPIN:
		while (!request->a)
			request->result = ++result;
		break;
	case OP_PAUSE:
		while (!request->a)
			__asm__ volatile("pause");
		break;
	case OP_WATCH:
		while (!request->a)
			request->result = result = *(volatile u64 *)b;
		break;
	case OP_COUNT:
		for (; !request->a; result++)
			++*(volatile u64 *)b;
		break;
	case OP_TALLY:
		__atomic_add_fetch((u64 *)a, 1, __ATOMIC_RELAXED);
		result = b + 1;
		break;
	case OP_REGISTERS:
		run_registers((struct registers *)a);
		break;
	case OP_PUSH:
		result = (u64)(outside_stack - a);
		*(volatile u64 *)result = b;
		break;
	case OP_ENCLU:
		result = enclu(a, b, c, request->d);
		break;
	case OP_LEAF:
		result = run_leaf((struct registers *)a);
		break;
	case OP_ACCEPT:
		result = accept(a, b, c);
		break;
	case OP_CALL:
		result = ((u64 (*)(void))a)();
		break;
	case OP_TRAP:
		trap(a);
		break;
	case OP_NOTIFY:
		result = await_notifications(tcs, a);
		break;
	case OP_DEBUGGEE:
		watched = 3 * a;
		stop_here();
		result = watched;
		break;
	}
	request->result = result;
}
