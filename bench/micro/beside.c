/* What Linux waits for beside a thread that stays in an enclave, and beside one that does not. */
#include "micro.h"

#define WAKES SIZED(200, 20)
/* Well under a slice. Each is longer than the last, so that they keep no step with the ticks. */
#define PERIOD(i) (700000 + 1009 * (i))
#define UNMAPS SIZED(200, 5)

static const char *const sides[] = { "native", "enclave" };

static void *spin_outside(void *argument)
{
	volatile struct request *request = argument;

	while (request->b) {
		u64 left = request->a;

		__asm__ volatile("1: dec %0; jnz 1b" : "+r"(left));
		request->result++;
		_mm_pause();
	}
	return NULL;
}

static void spin_for(double nanoseconds)
{
	for (double end = meter_nanoseconds(CLOCK_MONOTONIC) + nanoseconds;
	     meter_nanoseconds(CLOCK_MONOTONIC) < end;)
		;
}

/* Starts a thread that runs `spin` or its like on this CPU, and lets it use up a slice or two. */
static void start_spinning(struct job *job, bool inside, int cpu, u64 turns)
{
	struct request request = { .a = turns, .b = true };

	keep_to_cpu(cpu);
	if (inside) {
		start(job, load_routine(spin, (struct options){}), 0, request);
	} else {
		*job = (struct job){ .request = request };
		EQUAL(pthread_create(&job->id, NULL, spin_outside, &job->request), 0);
	}
	keep_to_cpu(0);
	spin_for(2e7);
	AWAIT(((volatile struct request *)&job->request)->result);
}

static void stop_spinning(struct job *job)
{
	((volatile struct request *)&job->request)->b = false;
	finish(job);
	if (job->enclave)
		unload(job->enclave);
	free_of_cpu();
}

static void set_policy(int policy)
{
	REQUIRE(!sched_setscheduler(0, policy, &(struct sched_param){ sched_get_priority_min(policy) }));
}

/* Returns how late a timer is on average, by the guest's clock. */
static double measure_wakes(bool inside)
{
	double sum = 0, worst = 0;
	long overruns = 0;
	struct job job;

	start_spinning(&job, inside, 0, 10000);
	set_policy(SCHED_FIFO);
	for (int i = 0; i < WAKES; i++) {
		long due = meter_nanoseconds(CLOCK_MONOTONIC) + PERIOD(i);
		struct timespec time = { due / 1000000000, due % 1000000000 };
		double late;

		EQUAL(clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, NULL), 0);
		late = meter_nanoseconds(CLOCK_MONOTONIC) - due;
		sum += late;
		worst = late > worst ? late : worst;
		overruns += late > PERIOD(i);
	}
	set_policy(SCHED_OTHER);
	stop_spinning(&job);
	report_number(sum / WAKES, "wake.%s.nanoseconds", sides[inside]);
	report_number(worst, "wake.%s.worst_nanoseconds", sides[inside]);
	report_number(overruns, "wake.%s.overruns", sides[inside]);
	return sum / WAKES;
}

void bench_wake(void)
{
	double native = measure_wakes(false);

	report_number(measure_wakes(true) / native, "wake.ratio");
}

/* The other thread gives way at each turn of its loop, so the meter all but leaves it out. */
static void measure_unmaps(bool inside)
{
	struct reading cost = { 0 };
	long call_outs;
	struct job job;

	start_spinning(&job, inside, 1, 1);
	call_outs = counter("call_outs");
	for (int i = 0; i < UNMAPS; i++) {
		char *page = map_pages(1, MAP_PRIVATE | MAP_POPULATE);

		/* The other thread is back at its work by then. */
		spin_for(PERIOD(i) / 2);
		meter_add(&cost, COST(REQUIRE(!munmap(page, PAGE))));
	}
	call_outs = counter("call_outs") - call_outs;
	stop_spinning(&job);
	report_cost(cost, UNMAPS, "munmap.%s", sides[inside]);
	report_number((double)call_outs / UNMAPS, "munmap.%s.call_outs", sides[inside]);
}

void bench_munmap(void)
{
	measure_unmaps(false);
	measure_unmaps(true);
}
