/* What residents cost where they can't help: when no vCPU is idle, and when calls are rare. */
#include "micro.h"

#define BUSY_CALLS SIZED(4000, 100)
#define RARE_CALLS SIZED(100, 40)

struct rival {
	struct enclave *enclave;
	volatile bool has_begun, must_end;
	volatile long calls;
	pthread_t id;
};

static void call(struct enclave *enclave, int thread)
{
	enter_directly(NULL, LEAF_EENTER, tcs_of(enclave, thread));
}

/* Without an enclave it only spins, which the meter all but leaves out. */
static void *keep_busy(void *argument)
{
	struct rival *rival = argument;

	keep_to_cpu(1);
	free_of_cpu();
	for (rival->has_begun = true; !rival->must_end; _mm_pause()) {
		if (rival->enclave) {
			call(rival->enclave, 1);
			rival->calls++;
		}
	}
	return NULL;
}

static void measure_busy(const char *name, bool rival_calls, const char *mode)
{
	struct enclave *enclave = load_routine(only_exit, (struct options){ .threads = 2 });
	struct rival rival = { .enclave = rival_calls ? enclave : NULL };
	struct reading cost;
	long before;

	write_text("/sys/module/nsgx/parameters/residents", mode);
	call(enclave, 0);
	call(enclave, 1);
	keep_to_cpu(0);
	EQUAL(pthread_create(&rival.id, NULL, keep_busy, &rival), 0);
	while (!rival.has_begun)
		sched_yield();
	free_of_cpu();
	before = rival.calls;
	cost = COST(for (long i = 0; i < BUSY_CALLS; i++) call(enclave, 0));
	report_cost(cost, BUSY_CALLS + rival.calls - before, "busy.%s.%s", name, mode);
	rival.must_end = true;
	EQUAL(pthread_join(rival.id, NULL), 0);
	unload(enclave);
}

/* The mode that is left is the default. */
void bench_busy(void)
{
	for (int rival_calls = 0; rival_calls < 2; rival_calls++) {
		const char *name = rival_calls ? "beside_calls" : "beside_spinning";

		measure_busy(name, rival_calls, "off");
		measure_busy(name, rival_calls, "auto");
	}
}

void bench_idle(void)
{
	struct enclave *enclave = load_routine(only_exit, (struct options){});
	long summonses;
	double others, elapsed;

	/* A burst of the benchmark before this one may be half counted. */
	usleep(100000);
	summonses = counter("summonses");
	elapsed = -now();
	others = meter_nanoseconds(CLOCK_THREAD_CPUTIME_ID) - meter_process_nanoseconds();
	for (int i = 0; i < RARE_CALLS; i++) {
		call(enclave, 0);
		usleep(10000);
	}
	others -= meter_nanoseconds(CLOCK_THREAD_CPUTIME_ID) - meter_process_nanoseconds();
	elapsed += now();
	report_number(others > 0 ? others / 1e9 / elapsed : 0, "idle.resident_share");
	report_number(counter("summonses") - summonses, "idle.summonses");
	unload(enclave);
}
