/* Paging. These need a small EPC that can't grow. */
#include "micro.h"

#define MAX_THREADS 8
#define SMALL_PAGES 8

struct effort {
	struct reading cost;
	long evicted;
};

/* Loads unmeasured pages for half of the EPC. Other threads' entries are not counted. */
static struct effort load_half(void)
{
	static char *source;
	const size_t size = counter("epc_max_pages") / 2 * PAGE;
	struct enclave *enclave = open_enclave((struct options){ .heap_pages = size / PAGE });
	long evicted, entries = 0;
	struct reading cost;

	source = source ?: map_pages(size / PAGE, MAP_PRIVATE | MAP_POPULATE);
	REQUIRE(!create(enclave));
	evicted = counter("pages_evicted");
	cost = COST_AT_REST(entries = counter("entries");
			    add_unhashed(enclave, 0, source, size, SECINFO_DATA, false);
			    entries = counter("entries") - entries);
	evicted = counter("pages_evicted") - evicted;
	unload(enclave);
	return (struct effort){ beyond(cost, (struct reading){ .round_trips = entries }), evicted };
}

static struct effort load_with_room(void)
{
	struct effort effort;

	load_half();
	effort = load_half();
	EQUAL(effort.evicted, 0);
	return effort;
}

/* What the same load costs more now that the EPC is full, for each page that it writes out. */
static double write_out(const char *name, struct effort with_room)
{
	struct effort full = load_half();
	struct reading cost = beyond(full.cost, with_room.cost);

	COMPARE(full.evicted, >, counter("epc_max_pages") / 4);
	report_cost(cost, full.evicted, "%s", name);
	return (double)cost.round_trips / full.evicted;
}

static double evict_from_one(struct effort with_room)
{
	const size_t pages = counter("epc_max_pages") - 16;
	struct enclave *enclave = load_routine(bump_pages, (struct options){ .heap_pages = pages });
	struct request walk = WALK(enclave->heap, pages);
	struct reading loading;
	double round_trips;
	long reloaded;

	EQUAL(call_on(enclave, 0, &walk), 0);
	round_trips = write_out("leaf.eblock_etrack_ewb", with_room);

	reloaded = counter("pages_reloaded");
	loading = COST(EQUAL(call_on(enclave, 0, &walk), pages));
	report_cost(loading, counter("pages_reloaded") - reloaded, "leaf.eldu");
	unload(enclave);
	return round_trips;
}

static double evict_from_many(struct effort with_room)
{
	/* Each has a SECS, a version array, code, a TCS and an SSA too. */
	const size_t count = counter("epc_max_pages") / (SMALL_PAGES + 5);
	struct enclave **enclaves = calloc(count, sizeof(*enclaves));
	double round_trips;

	REQUIRE(enclaves);
	for (size_t i = 0; i < count; i++) {
		enclaves[i] = load_routine(bump_pages, (struct options){ .heap_pages = SMALL_PAGES });
		EQUAL(call_on(enclaves[i], 0, &WALK(enclaves[i]->heap, SMALL_PAGES)), 0);
	}
	round_trips = write_out("evict.small_enclaves", with_room);
	for (size_t i = 0; i < count; i++) {
		EQUAL(call_on(enclaves[i], 0, &WALK(enclaves[i]->heap, SMALL_PAGES)), SMALL_PAGES);
		unload(enclaves[i]);
	}
	free(enclaves);
	return round_trips;
}

/* All that it costs, for each page evicted, when threads share a walk through four times the EPC. */
static void walk_with_threads(const char *name)
{
	const size_t pages = SIZED(4 * counter("epc_max_pages"), counter("epc_max_pages") + 64);
	struct options options = { .threads = MAX_THREADS, .heap_pages = pages };
	struct enclave *enclave = load_routine(bump_pages, options);
	struct job jobs[MAX_THREADS];

	for (int threads = 1, pass = 0; threads <= SIZED(MAX_THREADS, 2); threads *= 2, pass++) {
		size_t share = pages / threads;
		long evicted = counter("pages_evicted");
		struct reading start_of_pass = meter_read(), cost;

		for (int t = 0; t < threads; t++)
			start(&jobs[t], enclave, t, WALK(enclave->heap + t * share * PAGE, share));
		for (int t = 0; t < threads; t++)
			EQUAL(finish(&jobs[t]), pass * share);
		cost = meter_since(start_of_pass);
		evicted = counter("pages_evicted") - evicted;
		COMPARE(evicted, >, 0);
		report_cost(cost, evicted, "%s.%d", name, threads);
	}
	unload(enclave);
}

void bench_evict(void)
{
	struct effort with_room = load_with_room();
	double one = evict_from_one(with_room), many = evict_from_many(with_room);

	report_number(one > many ? one : many, "evict.round_trips_per_page");
	walk_with_threads("evict.threads");
}

/* For two vCPUs, where an eviction has to wait for threads to leave. */
void bench_evict_parallel(void)
{
	struct effort with_room = load_with_room();
	struct enclave *enclave = load((struct options){ .heap_pages = counter("epc_max_pages") - 16 });
	struct job job;

	start(&job, enclave, 0, REQUEST(OP_SPIN, 0));
	AWAIT(job.request.result);
	write_out("evict.running", with_room);
	job.request.a = 1;
	finish(&job);
	unload(enclave);
	walk_with_threads("evict.parallel");
}
