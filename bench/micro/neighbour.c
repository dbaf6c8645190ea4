/* What a cgroup that pages against its limit costs the calls of another. */
#include "micro.h"

#define CALLS SIZED(20000, 50)
#define WALKED_PAGES 16

static void wait_for(volatile long *rounds, long count)
{
	while (*rounds < count)
		usleep(10000);
}

/* Only this vCPU is counted. It has the same rival each time, which pages if it is limited. */
static void measure(struct enclave *enclave, const char *limit, const char *name)
{
	volatile long *rounds = map_pages(1, MAP_SHARED);
	struct request walk = WALK(enclave->heap, WALKED_PAGES);
	struct reading start, end;
	long evicted;
	pid_t rival = fork();

	if (!rival) {
		keep_to_cpu(1);
		join_group("rival");
		write_text("/proc/driver/nsgx-cgroups", limit);
		enclave = load_routine(bump_pages, (struct options){ .heap_pages = 256 });
		for (walk = WALK(enclave->heap, 256);; ++*rounds)
			enter_directly(&walk, LEAF_EENTER, tcs_of(enclave, 0));
	}
	wait_for(rounds, 2);
	enter_directly(&walk, LEAF_EENTER, tcs_of(enclave, 0));
	evicted = counter("pages_evicted");
	start = meter_read_own();
	start.cycles = meter_read().cycles;
	for (long i = 0; i < CALLS; i++)
		enter_directly(&walk, LEAF_EENTER, tcs_of(enclave, 0));
	end = meter_read_own();
	end.cycles = meter_read().cycles;
	report_cost(meter_less(end, start), CALLS, "neighbour.%s", name);
	evicted = counter("pages_evicted") - evicted;
	REQUIRE(quick || !evicted == !strcmp(name, "calm"));
	report_number(evicted, "neighbour.%s.evictions", name);
	REQUIRE(!kill(rival, SIGKILL));
	EQUAL(reap(rival), -SIGKILL);
}

void bench_neighbour(void)
{
	struct enclave *enclave = load_routine(bump_pages, (struct options){ .heap_pages = WALKED_PAGES });

	keep_to_cpu(0);
	measure(enclave, "limit max /rival", "calm");
	measure(enclave, "limit 512K /rival", "paging");
	free_of_cpu();
	unload(enclave);
}
