/* The cost of a call and of a page, at some number of pages, enclaves or threads and at ten times it. */
#include <sys/resource.h>

#include "micro.h"

#define CALLS SIZED(3000, 20)
/* Each call writes to this many of its enclave's pages. */
#define CALL_PAGES 4
#define THREAD_CALLS SIZED(200, 2)
#define THREAD_PAGES SIZED(256, CALL_PAGES)

enum figure { CALL_COST, ADD_COST, TOUCH_COST, DESTROY_COST, FIGURES };

struct trial {
	size_t size;
	struct {
		struct reading cost;
		double operations;
	} of[FIGURES];
};

static void record(struct trial *trial, enum figure figure, double operations, struct reading cost)
{
	meter_add(&trial->of[figure].cost, cost);
	trial->of[figure].operations += operations;
}

static double work(const struct trial *trial, enum figure figure)
{
	struct reading cost = trial->of[figure].cost;

	return (cost.instructions ?: cost.cycles ?: cost.round_trips) / trial->of[figure].operations;
}

static void compare(const char *what, void (*run)(struct trial *trial), size_t size)
{
	static const char *const names[] = { "call", "add", "touch", "destroy" };
	struct trial trials[] = { { .size = size }, { .size = 10 * size } };

	run(&trials[0]);
	run(&trials[1]);
	for (enum figure figure = 0; figure < FIGURES; figure++) {
		if (!trials[0].of[figure].operations)
			continue;
		for (int i = 0; i < 2; i++)
			report_cost(trials[i].of[figure].cost, trials[i].of[figure].operations,
				    "scale.%s.%s.%zu", what, names[figure], trials[i].size);
		report_number(work(&trials[1], figure) / work(&trials[0], figure), "scale.%s.%s.growth",
			      what, names[figure]);
	}
}

/* Each page must have been written to `before` times. */
static void bump(struct enclave *enclave, int thread, char *start, size_t pages, long before)
{
	struct request request = WALK(start, pages);

	EQUAL(enter_by_ioctl(&request, LEAF_EENTER, tcs_of(enclave, thread), NULL), 0);
	EQUAL(request.result, before * pages);
}

/* To one more enclave, which is never signed: hashing and EINIT would dilute any growth. */
static void add_beside(struct trial *trial, size_t pages)
{
	struct enclave *enclave = open_enclave((struct options){ .heap_pages = pages });

	REQUIRE(!create(enclave));
	record(trial, ADD_COST, pages,
	       COST_AT_REST(for (size_t at = 0; at < pages * PAGE; at += PAGE)
				    add_unhashed(enclave, at, routines, PAGE, SECINFO_DATA, false)));
	unload(enclave);
}

static void with_enclaves_of(struct trial *trial, size_t count, size_t pages)
{
	struct enclave **enclaves = calloc(count, sizeof(*enclaves));
	struct options options = { .heap_pages = pages };
	long rounds = CALLS / count;

	REQUIRE(enclaves);
	for (size_t i = 0; i < count; i++) {
		enclaves[i] = load_routine(bump_pages, options);
		/* As on a machine in use, others come and go in between. */
		while (below(2)) {
			struct enclave *brief = open_enclave((struct options){});

			REQUIRE(!create(brief));
			unload(brief);
		}
	}
	add_beside(trial, pages > BATCH ? pages : SIZED(BATCH, 4));
	for (size_t i = 0; i < count; i++)
		record(trial, TOUCH_COST, pages, COST(bump(enclaves[i], 0, enclaves[i]->heap, pages, 0)));
	record(trial, CALL_COST, rounds * count,
	       COST(for (long round = 1; round <= rounds; round++)
			    for (size_t i = 0; i < count; i++)
				    bump(enclaves[i], 0, enclaves[i]->heap, CALL_PAGES, round)));
	meter_read_at_rest();
	for (size_t i = 0; i < count; i++)
		record(trial, DESTROY_COST, pages, COST(unload(enclaves[i])));
	free(enclaves);
}

static void with_pages(struct trial *trial)
{
	with_enclaves_of(trial, 1, trial->size);
}

static void with_enclaves(struct trial *trial)
{
	with_enclaves_of(trial, trial->size, SIZED(32, CALL_PAGES));
}

struct caller {
	struct enclave *enclave;
	int thread;
	pthread_barrier_t *barrier;
	pthread_t id;
};

static void *call_from_thread(void *argument)
{
	struct caller *caller = argument;
	char *own = caller->enclave->heap + caller->thread * THREAD_PAGES * PAGE;

	pthread_barrier_wait(caller->barrier);
	pthread_barrier_wait(caller->barrier);
	bump(caller->enclave, caller->thread, own, THREAD_PAGES, 0);
	pthread_barrier_wait(caller->barrier);
	pthread_barrier_wait(caller->barrier);
	for (long round = 1; round <= THREAD_CALLS; round++)
		bump(caller->enclave, caller->thread, own, CALL_PAGES, round);
	pthread_barrier_wait(caller->barrier);
	pthread_barrier_wait(caller->barrier);
	return NULL;
}

/* The threads wait at the barrier both before and after a phase, so they run only within it. */
static struct reading phase(pthread_barrier_t *barrier)
{
	return COST(pthread_barrier_wait(barrier); pthread_barrier_wait(barrier));
}

static void with_threads(struct trial *trial)
{
	const int count = trial->size;
	struct options options = { .threads = count, .heap_pages = count * THREAD_PAGES };
	struct enclave *enclave = load_routine(bump_pages, options);
	struct caller callers[count];
	pthread_barrier_t barrier;

	EQUAL(pthread_barrier_init(&barrier, NULL, count + 1), 0);
	for (int t = 0; t < count; t++) {
		callers[t] = (struct caller){ .enclave = enclave, .thread = t, .barrier = &barrier };
		EQUAL(pthread_create(&callers[t].id, NULL, call_from_thread, &callers[t]), 0);
	}
	pthread_barrier_wait(&barrier);
	record(trial, TOUCH_COST, count * THREAD_PAGES, phase(&barrier));
	record(trial, CALL_COST, count * THREAD_CALLS, phase(&barrier));
	pthread_barrier_wait(&barrier);
	for (int t = 0; t < count; t++)
		EQUAL(pthread_join(callers[t].id, NULL), 0);
	pthread_barrier_destroy(&barrier);
	unload(enclave);
}

static void call_in_turn(const char *name, size_t count)
{
	struct trial trial = { 0 };

	with_enclaves_of(&trial, count, CALL_PAGES);
	report_cost(trial.of[CALL_COST].cost, trial.of[CALL_COST].operations, "call.many.%s", name);
}

void bench_many(void)
{
	/* Each enclave is an open file. */
	REQUIRE(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 4096, 4096 }));
	call_in_turn("alone", 1);
	call_in_turn("in_turn", SIZED(1000, 5));
}

void bench_scale(void)
{
	compare("pages", with_pages, SIZED(PAGES(8), CALL_PAGES));
	compare("enclaves", with_enclaves, SIZED(10, 1));
	if (!quick)
		compare("many_enclaves", with_enclaves, 30);
	compare("threads", with_threads, SIZED(4, 1));
}
