/*
 * What residents cost where they can't help: when no vCPU is idle, when calls are rare, and when
 * the host makes the vCPUs take turns.
 */
#include "micro.h"

#define BUSY_CALLS SIZED(4000, 100)
#define RARE_CALLS SIZED(100, 40)
#define TIMED_ROUNDS SIZED(16, 1)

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

static double time_calls(struct enclave *enclave, bool is_patched, const char *mode)
{
	double start;

	write_text("/sys/module/nsgx/parameters/residents", mode);
	start = now();
	for (long i = 0; i < BUSY_CALLS; i++) {
		if (is_patched)
			EQUAL(enter_patched(tcs_of(enclave, 0), LEAF_EENTER, NULL).function, LEAF_EEXIT);
		else
			call(enclave, 0);
	}
	return now() - start;
}

/* By the clock. The modes alternate, so that a change in the host's load falls on both. */
static void measure_elapsed(const char *host)
{
	struct enclave *enclave = load_routine(only_exit, (struct options){});

	for (int is_patched = 0; is_patched < 2; is_patched++) {
		const char *way = is_patched ? "patched" : "trap";
		long handed_over = counter("handed_over");
		double off = 0, automatic = 0;

		for (int round = 0; round < TIMED_ROUNDS; round++) {
			off += time_calls(enclave, is_patched, "off");
			automatic += time_calls(enclave, is_patched, "auto");
		}
		report_number(automatic / off, "elapsed.%s.%s.ratio", host, way);
		report_number((double)(counter("handed_over") - handed_over) / TIMED_ROUNDS / BUSY_CALLS,
			      "elapsed.%s.%s.handed_over", host, way);
	}
	unload(enclave);
}

void bench_elapsed_single(void)
{
	measure_elapsed("single");
}

void bench_elapsed_parallel(void)
{
	measure_elapsed("parallel");
}
