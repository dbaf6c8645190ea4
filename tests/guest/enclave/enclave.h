/* The test enclave's layout, and the requests that it serves. */
#ifndef ENCLAVE_H
#define ENCLAVE_H

#define PAGE 4096

/* Code, a page of variables, a page of scratch space, the threads, then the heap. */
#define DATA_OFFSET (2 * PAGE)
#define SCRATCH_OFFSET (3 * PAGE)
#define THREADS_OFFSET (4 * PAGE)

/* A thread is a TCS, its SSA frames, and a page of stack for each frame. */
#define SSA_FRAMES 2
#define THREAD_SIZE ((1 + 2 * SSA_FRAMES) * PAGE)

#define LEAF_EREPORT 0
#define LEAF_EGETKEY 1
#define LEAF_EENTER 2
#define LEAF_ERESUME 3
#define LEAF_EEXIT 4
#define LEAF_EACCEPT 5
#define LEAF_EMODPE 6
#define LEAF_EACCEPTCOPY 7
#define LEAF_EDECCSSA 9

/* struct registers */
#define REGISTERS_GENERAL 512
#define REGISTERS_ROUNDS 616
#define REGISTERS_MXCSR 624
#define REGISTERS_STOP 632

#ifndef __ASSEMBLER__
#include <stdint.h>

typedef uint64_t u64;

enum op {
	OP_INCREMENT,	/* returns a + 1 */
	OP_READ,	/* returns the word at a */
	OP_WRITE,	/* stores b at a */
	OP_COPY,	/* copies c bytes from b to a */
	OP_FILL,	/* fills b pages at a with the pattern for seed c */
	OP_VERIFY,	/* returns how many words there differ from that pattern */
	OP_SPIN,	/* counts in result until a is not zero */
	OP_PAUSE,	/* waits until a is not zero, with PAUSE, at which emulated CPUs take turns */
	OP_WATCH,	/* copies the word at b to result until a is not zero */
	OP_COUNT,	/* increments the word at b until a is not zero; returns how often */
	OP_REGISTERS,	/* runs the struct registers at a */
	OP_PUSH,	/* writes b at a bytes below the application's stack; returns where */
	OP_ENCLU,	/* runs leaf a with RBX = b, RCX = c and RDX = d; returns RAX */
	OP_ACCEPT,	/* accepts b pages at a as SECINFO.FLAGS c; returns the first error */
	OP_CALL,	/* calls the function at a */
	OP_TRAP,	/* runs the enum trap a */
	OP_NOTIFY,	/* spins until AEX-Notify has told of a AEXs; returns how many */
	OP_TALLY,	/* atomically increments the word at a; returns b + 1 */
	OP_DEBUGGEE,	/* stores 3 * a in `watched`, calls `stop_here`, returns `watched` */
	OP_LEAF,	/* runs ENCLU on the vectors, RAX, RBX, RCX and RDX of the struct registers at a */
};

enum trap { TRAP_UD2, TRAP_DIVIDE, TRAP_READ_CR0, TRAP_CPUID, TRAP_SYSCALL, TRAP_INT80, TRAP_INT3 };

struct request {
	u64 op;
	volatile u64 a;
	u64 b, c, d;
	volatile u64 result;
};

/* Loaded into the CPU; each register is then incremented once a round until `stop`, and stored. */
struct registers {
	u64 vector[16][4];
	u64 general[13];
	u64 rounds;
	u64 mxcsr;
	volatile u64 stop;
};

/* The end of an SSA frame. */
struct ssa_tail {
	u64 fault_address;
	uint32_t error_code, reserved;
	u64 general[16], rflags, rip, ursp, urbp;
	uint32_t exit_info;
	uint8_t reserved2[3], aex_notify;
	u64 fs_base, gs_base;
};

static inline struct ssa_tail *first_ssa_tail(void *tcs)
{
	return (struct ssa_tail *)((char *)tcs + 2 * PAGE) - 1;
}

/* Odd and so never zero; it differs for each word of an enclave. */
static inline u64 pattern(const void *word, u64 seed)
{
	return ((u64)word ^ seed) * 0x9e3779b97f4a7c15 | 1;
}
#endif

#endif
