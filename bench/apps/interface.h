/* What the harness and the image agree on. */
#ifndef INTERFACE_H
#define INTERFACE_H

#define PAGE 4096

/* An enclave's thread: a TCS, two SSA frames, the page that GS names, a guard page, the stack. */
#define THREAD_LOCALS (3 * PAGE)
#define THREAD_STACK (5 * PAGE)
#define THREAD_BYTES (64 * PAGE)

#ifndef __ASSEMBLER__
#include <stddef.h>
#include <stdint.h>

typedef uint64_t u64;

/* The image starts with these offsets. Its code ends, and its variables start, at `data`. */
struct image_header {
	uint32_t enclave_entry, native_entry, data, end;
};

/* Each is a function ecall_NAME, which says what its arguments are. */
#define ECALLS(X)                                                                           \
	X(start) X(increment) X(flip) X(ocalls) X(syscalls) X(switchless_worker)            \
	X(switchless_ocalls) X(numeric_sort) X(string_sort) X(bitfield) X(assignment)       \
	X(cipher) X(huffman) X(float_emulation) X(fourier) X(neural_net) X(lu) X(allocate)  \
	X(read) X(write) X(copy) X(sequential) X(random) X(keep) X(find_max) X(make_tables) \
	X(join) X(ycsb_load) X(ycsb_run) X(sha256) X(aes_gcm) X(configure_server) X(serve)  \
	X(configure_client) X(connect) X(get) X(disconnect) X(seal) X(unseal) X(attest)

#define ECALL_NUMBER(name) ECALL_##name,
enum ecall { ECALLS(ECALL_NUMBER) ECALL_COUNT };

enum ocall {
	OCALL_NONE, OCALL_ABORT, OCALL_INCREMENT, OCALL_FLIP, OCALL_SLEEP, OCALL_WAKE, OCALL_GETPPID,
	OCALL_READ, OCALL_WRITE, OCALL_STAT, OCALL_FSTAT, OCALL_OPEN, OCALL_CLOSE, OCALL_ACCEPT,
};

enum syscall { SYSCALL_NULL, SYSCALL_READ, SYSCALL_WRITE, SYSCALL_STAT, SYSCALL_FSTAT, SYSCALL_OPEN };

/* How a buffer crosses the enclave's edge, as in an EDL file. Natively it is never copied. */
enum copy {
	IN_PLACE = 0,
	COPY_IN = 1,
	COPY_OUT = 2,
	COPY_BOTH = COPY_IN | COPY_OUT,
	/* Out, but only as many bytes as the result says. */
	COPY_RESULT = 4,
};

struct call {
	uint32_t function, copy;
	u64 a, b;
	void *buffer;
	size_t size;
};

/* Application memory through which one thread of an enclave is called and calls out. */
struct channel {
	struct call ecall, ocall;
	u64 result;
	char bytes[32 << 10];
};

#define CPUID_LEAVES 8

/* The buffer of the first call. */
struct start {
	char *heap, *end;
	/* Natively, what an OCALL calls. */
	u64 (*outside)(const struct call *call);
	uint32_t cpuid[CPUID_LEAVES][4];
};

/* The work of the calls that carry a buffer: enough to show that both of its ends crossed. */
static inline u64 flip(const struct call *call)
{
	unsigned char *first = call->buffer, *last = first + call->size - 1;
	u64 seen = call->copy & COPY_IN ? *first + *last : 0;

	*first = *last = call->a;
	return seen;
}

/* Makes a call that flips the two ends of its buffer to `a`, and tells whether it did. */
static inline int check_flip(struct call *call, u64 (*make)(const struct call *))
{
	unsigned char *first = call->buffer, *last = first + call->size - 1, mark = call->a;

	*first = *last = mark ^ 1;
	return make(call) == (call->copy & COPY_IN ? 2u * (mark ^ 1) : 0) &&
	       (!(call->copy & COPY_OUT) || (*first == mark && *last == mark));
}
#endif

#endif
