/* Work whose cost is known, which shows whether the meter is right. */
#include "micro.h"

#define TURNS 1000

/* A loop of two instructions. A tick that falls into it only adds, so the least of a few counts. */
static __attribute__((noinline)) struct reading loop(struct enclave *enclave, u64 turns)
{
	struct reading least = DEAREST;

	for (int try = 0; try < 5; try++) {
		struct request request = { .a = turns };
		struct reading cost;
		u64 left = turns;

		if (enclave)
			cost = COST(call_on(enclave, 0, &request));
		else
			cost = COST(__asm__ volatile("1: dec %0; jnz 1b" : "+r"(left)));
		keep_least(&least, cost);
	}
	return least;
}

void bench_meter(void)
{
	struct enclave *enclave = load_routine(count_down, (struct options){});

	report_cost(beyond(loop(NULL, 1 + TURNS), loop(NULL, 1)), TURNS, "meter.outside");
	report_cost(beyond(loop(enclave, 1 + TURNS), loop(enclave, 1)), TURNS, "meter.inside");
	report_cost(loop(enclave, 1), 1, "meter.call");
	unload(enclave);
}

/* Many turns of the emulator's baton. */
#define SHARED_TURNS 200000

static volatile bool has_begun, must_end;

/* It sleeps, spins with PAUSE and spins without, so it wants the baton in each way that there is. */
static void *disturb(void *unused)
{
	keep_to_cpu(1);
	for (has_begun = true; !must_end;) {
		u64 left = 20000;

		nanosleep(&(struct timespec){ .tv_nsec = 10000 }, NULL);
		for (int i = 0; i < 3; i++)
			_mm_pause();
		__asm__ volatile("1: dec %0; jnz 1b" : "+r"(left));
	}
	return unused;
}

/* The other vCPU's work varies, but none of it is VMPL0's. */
static u64 least_inside(struct enclave *enclave, u64 turns)
{
	u64 least = UINT64_MAX;

	for (int try = 0; try < 10; try++) {
		struct request request = { .a = turns };
		u64 cost = COST(call_on(enclave, 0, &request)).vmpl0_instructions;

		least = cost < least ? cost : least;
	}
	return least;
}

/* The loops again, on two vCPUs: beside an idle one, and beside one with work. */
void bench_shared_meter(void)
{
	struct enclave *enclave = load_routine(count_down, (struct options){});
	pthread_t other;
	u64 more;

	keep_to_cpu(0);
	report_cost(beyond(loop(NULL, 1 + SHARED_TURNS), loop(NULL, 1)), SHARED_TURNS, "meter.shared.outside");
	EQUAL(pthread_create(&other, NULL, disturb, NULL), 0);
	AWAIT(has_begun);
	more = least_inside(enclave, 1 + SHARED_TURNS);
	more -= least_inside(enclave, 1);
	report_number((double)more / SHARED_TURNS, "meter.shared.inside.vmpl0_instructions");
	must_end = true;
	EQUAL(pthread_join(other, NULL), 0);
	free_of_cpu();
	unload(enclave);
}
