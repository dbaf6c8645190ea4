/* Empty calls, one after another, with the caller on one CPU and a worker on another. */
#include "switchless.h"

#include <sched.h>
#include <semaphore.h>

#include "harness.h"

#define CALLS 1000000
/* On a busy host, two vCPUs that spin for each other may take turns on one core. */
#define MOST_SECONDS 15

static struct slot slot;
static sem_t bell;

void sleep_worker(void)
{
	slot.asleep = true;
	while (sem_wait(&bell))
		REQUIRE(errno == EINTR);
}

void wake_worker(void)
{
	if (atomic_exchange(&slot.asleep, false))
		REQUIRE(!sem_post(&bell));
}

static void stop(int signal)
{
	(void)signal;
	slot.stop = true;
}

/* This and `ocalls` return how many calls they made. */
static u64 ecalls(struct instance *instance, u64 count)
{
	u64 i;

	for (i = 0; i < count && !slot.stop; i++) {
		struct call call = { ECALL_increment, .a = i };
		u64 result;

		if (!try_switchless(&slot, &call, &result)) {
			wake_worker();
			result = ecall_on(instance, 0, &call);
		}
		EQUAL(result, i + 1);
	}
	return i;
}

static void *work_inside(void *instance)
{
	return (void *)ecall_on(instance, 1, &(struct call){ ECALL_switchless_worker, .buffer = &slot });
}

static u64 ocalls(struct instance *instance, u64 count)
{
	return ECALL(instance, ECALL_switchless_ocalls, .a = count, .buffer = &slot);
}

static void *work_outside(void *unused)
{
	(void)unused;
	return (void *)work(&slot, serve_ocall, sleep_worker);
}

/* The worker's start is measured too. */
static void measure_calls(struct instance *instance, u64 (*calls)(struct instance *, u64),
			  void *(*worker)(void *), const char *name)
{
	u64 count = scaled(CALLS);
	struct reading before;
	pthread_t thread;
	void *served;

	memset(&slot, 0, sizeof(slot));
	REQUIRE(!sem_init(&bell, 0, 0));
	/* The worker inherits it. */
	keep_to_cpu(1);
	before = meter_read_at_rest();
	EQUAL(pthread_create(&thread, NULL, worker, instance), 0);
	keep_to_cpu(0);
	alarm(MOST_SECONDS);
	REQUIRE(count = calls(instance, count));
	report_cost(meter_since(before), count, "%s", name);
	alarm(0);
	slot.stop = true;
	REQUIRE(!sem_post(&bell));
	EQUAL(pthread_join(thread, &served), 0);
	report_number(count, "%s.calls", name);
	report_number(1 - (double)(u64)served / count, "%s.fallbacks", name);
}

void bench_switchless(void)
{
	struct instance *instance = open_instance(ENCLAVE, 0);
	cpu_set_t usual;

	REQUIRE(!sched_getaffinity(0, sizeof(usual), &usual));
	if (CPU_COUNT(&usual) < 2)
		fail(__FILE__, __LINE__, "switchless calls need a second CPU: run with --cpus 2");
	signal(SIGALRM, stop);
	measure_calls(instance, ecalls, work_inside, "call.switchless");
	measure_calls(instance, ocalls, work_outside, "ocall.switchless");
	REQUIRE(!sched_setaffinity(0, sizeof(usual), &usual));
	close_instance(instance);
}
