/* Each check runs in a process of its own, and must leave the EPC empty. */
#ifndef CHECK_H
#define CHECK_H

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "loader.h"

#define MIB (1UL << 20)
#define COUNT(array) (sizeof(array) / sizeof(*(array)))

#define VECTOR_DE 0
#define VECTOR_DB 1
#define VECTOR_BP 3
#define VECTOR_UD 6
#define VECTOR_GP 13
#define VECTOR_PF 14

struct check {
	const char *name;
	void (*run)(void);
};

#define CHECK(group, name)                                                            \
	static void name(void);                                                       \
	static const struct check check_##name                                        \
		__attribute__((used, section("checks"), aligned(16), no_reorder)) = { \
			#group "::" #name, name                                       \
		};                                                                    \
	static void name(void)

/* Where fail() writes: stderr, since a benchmark's stdout is its results. */
extern int failures_fd;
_Noreturn void fail(const char *file, int line, const char *format, ...)
	__attribute__((format(printf, 3, 4)));

#define REQUIRE(condition) \
	((condition) ? (void)0 : fail(__FILE__, __LINE__, "%s (errno: %m)", #condition))

#define COMPARE(left, op, right)                                                              \
	do {                                                                                  \
		long l_ = (long)(left), r_ = (long)(right);                                   \
		if (!(l_ op r_))                                                              \
			fail(__FILE__, __LINE__, "%s is %ld (%#lx), wanted %s %ld (%#lx)", #left, \
			     l_, l_, #op, r_, r_);                                            \
	} while (0)

#define EQUAL(left, right) COMPARE(left, ==, right)

/* A call that must return -1, or MAP_FAILED, with this errno. */
#define REFUSED(call, error) refused(__FILE__, __LINE__, #call, (long)(call), error)
void refused(const char *file, int line, const char *call, long result, int error);

/* Waits, for at most 20 seconds. */
#define AWAIT(condition)                                           \
	for (double end_ = now() + 20; !(condition); usleep(2000)) \
		if (now() > end_)                                  \
		fail(__FILE__, __LINE__, "never true: %s", #condition)

/* A request that must end in this exception. */
#define FAULTS(run, vector, code, address)                    \
	do {                                                  \
		struct sgx_enclave_run run_ = (run);          \
		COMPARE(run_.function, !=, LEAF_EEXIT);       \
		EQUAL(run_.exception_vector, vector);         \
		EQUAL(run_.exception_error_code, code);       \
		EQUAL(run_.exception_addr, address);          \
	} while (0)

double clock_seconds(clockid_t clock);
double now(void);
void read_text(const char *path, char *text, size_t size);
void write_text(const char *path, const char *text);
/* A file of /sys/kernel/nsgx. */
long counter(const char *name);
/* A line of /proc/meminfo, in bytes. */
long meminfo(const char *name);
/* Whether the kernel's log has this text. */
bool logged(const char *text);
/* Anonymous memory that is readable and writable. */
void *map_pages(size_t count, int flags);
/* Moves this process into the cgroup /run/groups/NAME, which it makes if need be. */
void join_group(const char *name);
/* Binds the calling thread. */
void keep_to_cpu(int cpu);
/* Waits for the child, and returns its exit status, or minus its signal. */
int reap(pid_t child);
/* Runs a shell command, which must succeed. */
void shell(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Prints a figure beside the check's result. */
void note(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* The key that all of our enclaves share. */
void signer_seal_key(struct enclave *enclave, uint8_t key[16]);
/* A number from the environment, or this one. */
long setting(const char *name, long usual);
/* A random number under the bound, from a generator of this thread's own. */
u64 below(u64 bound);
void seed_thread(u64 seed);
/* The process that gdb debugs. */
int debuggee(void);

#endif
