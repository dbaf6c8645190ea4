/* What the groups of benchmarks share. */
#ifndef MICRO_H
#define MICRO_H

#include <sched.h>
#include <x86intrin.h>

#include "checks/check.h"
#include "meter.h"

#define PAGES(mib) ((mib) * MIB / PAGE)
/* The driver sends this many new pages at once, so a multiple leaves none waiting. */
#define BATCH 512

/* Counts are tiny, and figures mean nothing. */
extern bool quick;
#define SIZED(usual, tiny) (quick ? (tiny) : (usual))

#define COST_SINCE(reading_, ...)                 \
	({                                        \
		struct reading start_ = reading_; \
		__VA_ARGS__;                      \
		meter_since(start_);              \
	})
/* What the statements cost. */
#define COST(...) COST_SINCE(meter_read(), __VA_ARGS__)
/* For statements that enter no enclave, if one may have run just before. */
#define COST_AT_REST(...) COST_SINCE(meter_read_at_rest(), __VA_ARGS__)

/* What `whole` cost beyond `part`. A figure that noise would make negative is zero. */
struct reading beyond(struct reading whole, struct reading part);
/* Keeps the cheapest of several costs, starting from DEAREST. */
void keep_least(struct reading *least, struct reading cost);
#define DEAREST ((struct reading){ .instructions = UINT64_MAX, .cycles = UINT64_MAX })

/* Undoes keep_to_cpu(). */
void free_of_cpu(void);

/* The programs of routines.S. Each is the whole code of an enclave. */
extern const char only_exit[], count_down[], spin[], read_pages[], bump_pages[];
extern const char fault_and_handle[], copy_report[];
/* As load(), but every thread starts at the routine. */
struct enclave *load_routine(const char *routine, struct options options);
/* For read_pages and bump_pages. */
#define WALK(start, pages) ((struct request){ .a = (u64)(start), .b = (pages) })
/* The page of code that has them all, and the image that starts at one. */
extern const char routines[];
struct image routine_image(const char *routine);

/* pages.c */
void grow(struct enclave *enclave, char *start, size_t pages);
void restrict_to_reading(struct enclave *enclave, char *start, size_t pages);
void retype(struct enclave *enclave, char *start, size_t pages, u64 type);
void accept_pages(struct enclave *enclave, char *start, size_t pages, u64 flags);
void remove_pages(struct enclave *enclave, char *start, size_t pages);
void trim(struct enclave *enclave, char *start, size_t pages);

/* cache.c: an ordinary process that wants more memory than there is. */
void cache_start(size_t pages);
/* It runs beside the caller until cache_wait(). */
void cache_look_up(long lookups);
struct cache_result {
	long misses, resident_pages;
} cache_wait(void);
void cache_stop(void);

void bench_meter(void);
void bench_fast_call(void);
void bench_calls(void);
void bench_touch(void);
void bench_load(void);
void bench_load_lent(void);
void bench_create(void);
void bench_leaves(void);
void bench_edmm(void);
void bench_evict(void);
void bench_evict_parallel(void);
void bench_demand(void);
void bench_scale(void);
void bench_many(void);
void bench_wake(void);
void bench_quotes(void);
void bench_exceptions(void);
void bench_threads(void);
void bench_shared_meter(void);
void bench_spare(void);
void bench_busy(void);
void bench_idle(void);
void bench_elapsed_single(void);
void bench_elapsed_parallel(void);
void bench_munmap(void);
void bench_neighbour(void);

#endif
