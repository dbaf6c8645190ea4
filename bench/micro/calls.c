/* One enter and exit of an enclave that does nothing else, by each way in; and one AEX. */
#include "micro.h"

#define CALLS SIZED(50000, 10)
/* They include the calls that it takes to summon a resident, and its making. */
#define SPARE_CALLS SIZED(20000, 1000)
#define WATCHED_CALLS SIZED(2000, 10)

static void call_fast(void *tcs)
{
	EQUAL(enter_by_ioctl(NULL, LEAF_EENTER, tcs, NULL), 0);
}

static void call_trap(void *tcs)
{
	enter_directly(NULL, LEAF_EENTER, tcs);
}

static void call_vdso(void *tcs)
{
	EQUAL(enter_tcs(tcs, LEAF_EENTER, NULL).function, LEAF_EEXIT);
}

static void call_patched(void *tcs)
{
	EQUAL(enter_patched(tcs, LEAF_EENTER, NULL).function, LEAF_EEXIT);
}

static void measure_calls(const char *name, void (*call)(void *tcs), void *tcs)
{
	long calls = meter_spare ? SPARE_CALLS : CALLS, eexits;
	struct reading cost;

	call(tcs);
	eexits = counter("eexits");
	cost = COST(for (long i = 0; i < calls; i++) call(tcs));
	EQUAL(counter("eexits") - eexits, calls);
	report_cost(cost, calls, "%s", name);

	meter_watch();
	for (long i = 0; i < WATCHED_CALLS; i++)
		call(tcs);
	report_watched(WATCHED_CALLS, name);
}

struct stay {
	struct reading cost;
	long aexs;
};

/* A call that counts down, less one that leaves at once. */
static struct stay stay_inside(struct enclave *enclave, u64 rounds)
{
	struct request brief = { .a = 1 }, lengthy = { .a = rounds, .result = 1 };
	struct reading call = DEAREST, whole;
	long before;

	/* The first of these starts the timer anew, so its first tick is most of a slice away. */
	meter_read_at_rest();
	for (int try = 0; try < 3; try++)
		keep_least(&call, COST(call_on(enclave, 0, &brief)));
	before = counter("aex_interrupt");
	whole = COST(call_on(enclave, 0, &lengthy));
	EQUAL(lengthy.result, 0);
	return (struct stay){ beyond(whole, call), counter("aex_interrupt") - before };
}

/* Those of ticks that came while Linux had the CPU, as when it runs another task. */
static long stray_round_trips(struct stay stay)
{
	return (long)stay.cost.round_trips - stay.aexs;
}

/*
 * What a long loop costs more inside than outside, for each time slice that ends. Linux's own ticks
 * cancel out to within one, so the loop lasts many slices.
 */
static void measure_aex(void)
{
	struct enclave *enclave = load_routine(count_down, (struct options){});
	u64 rounds = SIZED(250000000, 25000000);
	struct reading outside = DEAREST;
	struct stay inside;

	while ((inside = stay_inside(enclave, rounds)).aexs < SIZED(100, 10)) {
		rounds *= 2;
		COMPARE(rounds, <, 1L << 34);
	}
	for (int try = 0; try < 2; try++) {
		struct stay again = stay_inside(enclave, rounds);
		u64 left = rounds;

		if (stray_round_trips(again) < stray_round_trips(inside))
			inside = again;
		keep_least(&outside, COST_AT_REST(__asm__ volatile("1: dec %0; jnz 1b" : "+r"(left))));
	}
	/* Inside, the loop's own two instructions count as VMPL0's. */
	outside.vmpl0_instructions = 2 * rounds;
	report_cost(beyond(inside.cost, outside), inside.aexs, "aex");
	unload(enclave);
}

/* A group of its own, so that it can be profiled alone. */
void bench_fast_call(void)
{
	struct enclave *enclave = load_routine(only_exit, (struct options){});

	measure_calls("call.fast", call_fast, tcs_of(enclave, 0));
	unload(enclave);
}

void bench_calls(void)
{
	struct enclave *enclave = load_routine(only_exit, (struct options){});
	long by_vdso = counter("vdso_entries");

	measure_calls("call.trap", call_trap, tcs_of(enclave, 0));
	EQUAL(counter("vdso_entries"), by_vdso);
	measure_calls("call.vdso", call_vdso, tcs_of(enclave, 0));
	COMPARE(counter("vdso_entries") - by_vdso, >=, CALLS);
	measure_calls("call.patched", call_patched, tcs_of(enclave, 0));
	unload(enclave);
	measure_aex();
}

void bench_spare(void)
{
	struct enclave *enclave = load_routine(only_exit, (struct options){});

	meter_spare = true;
	measure_calls("call", call_trap, tcs_of(enclave, 0));
	measure_calls("call.fast", call_fast, tcs_of(enclave, 0));
	measure_calls("call.vdso", call_vdso, tcs_of(enclave, 0));
	measure_calls("call.patched", call_patched, tcs_of(enclave, 0));
	meter_spare = false;
	unload(enclave);
}
