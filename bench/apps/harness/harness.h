#ifndef HARNESS_H
#define HARNESS_H

#include "check.h"
#include "interface.h"
#include "meter.h"

#define THREADS 2

enum side { NATIVE, ENCLAVE, SIDES };
#define EACH_SIDE(side) for (enum side side = NATIVE; side < SIDES; side++)
extern const char *const side_names[SIDES];

/* The image, loaded as an enclave or as plain memory. */
struct instance {
	char *base;
	size_t size;
	struct enclave *enclave;
	u64 (*native_entry)(const struct call *call);
	struct thread {
		struct sgx_enclave_run run;
		struct channel channel;
	} threads[THREADS];
};

struct instance *open_instance(enum side side, size_t heap_size);
void close_instance(struct instance *instance);

u64 ecall_on(struct instance *instance, int thread, const struct call *call);
#define ECALL(instance, ...) ecall_on(instance, 0, &(struct call){ .function = __VA_ARGS__ })
u64 serve_ocall(const struct call *call);

/* An ECALL that runs on a thread of its own, and on the enclave's second TCS. */
struct background {
	struct instance *instance;
	struct call call;
	u64 result;
	pthread_t id;
};

void start_ecall(struct background *job, struct instance *instance, struct call call);
u64 finish_ecall(struct background *job);

/* A count, or a tiny one under --quick. */
u64 scaled(u64 count);
/* Measures one ECALL, and reports its cost per operation as NAME.SIDE. Returns its answer. */
u64 measure(struct instance *instance, struct call call, double operations, const char *name);
/* Measures the call on both sides, after a run with `a` = 1. The answers must be the same. */
void compare(struct instance *const pair[SIDES], struct call call, const char *name);
void same_answers(const u64 answers[SIDES], const char *name);
/* The text lasts until the next call. */
const char *named(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* The application's side of the switchless worker's sleep. */
void sleep_worker(void);
void wake_worker(void);

void bench_calls(void), bench_syscalls(void), bench_switchless(void), bench_compute(void);
void bench_memory(void), bench_first_touch(void), bench_hashjoin(void), bench_sqlite(void);
void bench_tls(void), bench_http(void), bench_sweeps(void), bench_sealing(void);
void bench_attestation(void);

#endif
