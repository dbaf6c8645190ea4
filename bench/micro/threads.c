/* Making a thread that calls an enclave once, and joining it. */
#include "micro.h"

#define THREADS SIZED(64, 2)
/* That of Intel's SDK by default. */
#define LARGE_STACK (256 << 10)
/* A TCS that is made later has a number this far from the last, which leaves room for its stack. */
#define STRIDE 32

static void *do_nothing(void *argument)
{
	return argument;
}

static void run_native_thread(void)
{
	pthread_t id;

	EQUAL(pthread_create(&id, NULL, do_nothing, NULL), 0);
	EQUAL(pthread_join(id, NULL), 0);
}

static void run_thread(struct enclave *enclave, int thread)
{
	struct job job;

	start(&job, enclave, thread, REQUEST(OP_INCREMENT, thread));
	EQUAL(finish(&job), thread + 1);
}

/* As an SDK does with SGX2: the enclave accepts the pages and fills in the TCS, and then its new type. */
static void add_thread(struct enclave *enclave, int thread, size_t size)
{
	struct tcs tcs = make_tcs(enclave, thread);
	char *place = tcs_of(enclave, thread);

	grow(enclave, place, size / PAGE);
	CALL(enclave, OP_COPY, place, &tcs, offsetof(struct tcs, reserved));
	retype(enclave, place, 1, SECINFO_TCS);
	accept_pages(enclave, place, 1, SECINFO_TCS | SECINFO_MODIFIED);
}

static void measure_static(void)
{
	struct enclave *enclave = load((struct options){ .threads = 1 + THREADS });

	run_thread(enclave, 0);
	report_cost(COST_AT_REST(for (int i = 1; i <= THREADS; i++) run_thread(enclave, i)), THREADS,
		    "thread.static_first");
	report_cost(COST_AT_REST(for (int i = 1; i <= THREADS; i++) run_thread(enclave, i)), THREADS,
		    "thread.static");
	unload(enclave);
}

static void measure_dynamic(const char *name, size_t size)
{
	struct enclave *enclave = load((struct options){ .size = 64 * MIB });

	run_thread(enclave, 0);
	report_cost(COST_AT_REST(for (int i = STRIDE; i <= THREADS * STRIDE; i += STRIDE) {
			    add_thread(enclave, i, size);
			    run_thread(enclave, i);
		    }),
		    THREADS, "thread.%s", name);
	unload(enclave);
}

void bench_threads(void)
{
	/* The C library keeps the first one's stack for the next. */
	run_native_thread();
	report_cost(COST_AT_REST(for (int i = 0; i < THREADS; i++) run_native_thread()), THREADS,
		    "thread.native");
	measure_static();
	measure_dynamic("edmm_small", THREAD_SIZE);
	measure_dynamic("edmm_large", THREAD_SIZE + LARGE_STACK);
}
