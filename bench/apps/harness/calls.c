/* The cost of one ECALL, OCALL or system call. */
#include "harness.h"

/* A native call is so short that it takes many more to span as many of Linux's ticks. */
static const u64 call_counts[SIDES] = { 400000, 3000 }, syscall_counts[SIDES] = { 20000, 2000 };
static const char *const copies[] = { "empty", "2k.in", "2k.out", "2k.both" };

static struct instance *callee;

static u64 make_ecall(const struct call *call)
{
	return ecall_on(callee, 0, call);
}

/* These two return how many calls were answered rightly. */
static u64 ecalls(enum copy copy, u64 count)
{
	char bytes[2048] = { 0 };
	u64 right = 0;

	for (u64 i = 0; i < count; i++)
		if (copy)
			right += check_flip(&(struct call){ ECALL_flip, copy, i, 0, bytes, sizeof(bytes) }, make_ecall);
		else
			right += ECALL(callee, ECALL_increment, .a = i) == i + 1;
	return right;
}

static u64 ocalls(enum copy copy, u64 count)
{
	return ECALL(callee, ECALL_ocalls, .a = count, .b = copy);
}

static void measure_calls(enum side side, u64 (*calls)(enum copy, u64), const char *name)
{
	u64 count = scaled(call_counts[side]);

	for (enum copy copy = IN_PLACE; copy <= COPY_BOTH; copy++) {
		struct reading before;

		EQUAL(calls(copy, 2), 2);
		before = meter_read_at_rest();
		EQUAL(calls(copy, count), count);
		report_cost(meter_since(before), count, "%s.%s%s", name, copies[copy],
			    side == NATIVE ? ".native" : "");
	}
}

void bench_calls(void)
{
	EACH_SIDE(side) {
		callee = open_instance(side, 0);
		measure_calls(side, ecalls, "ecall");
		measure_calls(side, ocalls, "ocall");
		close_instance(callee);
	}
}

void bench_syscalls(void)
{
	static const char *const names[] = { "null", "read", "write", "stat", "fstat", "open_close" };

	EACH_SIDE(side) {
		struct instance *instance = open_instance(side, 0);
		/* Each figure includes a resident's summons. */
		u64 count = scaled(meter_spare && side == ENCLAVE ? 10000 : syscall_counts[side]);

		for (enum syscall which = SYSCALL_NULL; which <= SYSCALL_OPEN; which++) {
			struct call call = { ECALL_syscalls, .a = count, .b = which };

			EQUAL(ECALL(instance, ECALL_syscalls, .a = 1, .b = which), 0);
			EQUAL(measure(instance, call, count, named("syscall.%s", names[which])), 0);
		}
		close_instance(instance);
	}
}
