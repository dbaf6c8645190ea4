/*
 * An unprivileged program that misuses its desk reaches only what is its own. These need two CPUs,
 * and residents=always.
 */
#include <setjmp.h>
#include <sys/personality.h>
#include <time.h>

#include "check.h"
#include "uapi/nsgx.h"

#define THREADS 40
#define TRIES 5

enum { RAX, RCX, RDX, RBX, RSP, RDI = 7, RFLAGS = 16, RIP };
enum { UNANSWERED = -1, LEFT, INTERRUPTED, EXCEPTION, REFUSED_ENTRY };

void enter_at_desk(struct nsgx_enter_at_desk *params, void *tcs);
void give_up(void);

static volatile struct nsgx_desk *desk;
static struct enclave *enclave;
/* A post that has had an AEX is never resumed, so the next takes another thread. */
static int thread;
/* The code that is said to wait at the desk. */
static u64 code_start, code_end;

static void begin(void)
{
	REQUIRE(!setuid(65534));
	enclave = load((struct options){ .threads = THREADS });
	desk = map_pages(1, MAP_PRIVATE);
}

static char *tcs(void)
{
	COMPARE(thread, <, THREADS);
	return tcs_of(enclave, thread);
}

static void offer(const volatile void *address)
{
	struct request request = REQUEST(OP_INCREMENT, 41);
	struct nsgx_enter_at_desk params = {
		.enter = { .rax = LEAF_EENTER, .rcx = (u64)direct_enclu, .rdi = (u64)&request,
			   .rip = (u64)direct_enclu },
		.desk = (u64)address, .start = code_start, .end = code_end,
	};

	enter_at_desk(&params, tcs());
	EQUAL(request.result, 42);
}

static void bind_desk(void)
{
	AWAIT((offer(desk), offer(desk), desk->tcs == (u64)tcs()));
}

static void post(void *where, struct request *request)
{
	desk->registers[RAX] = LEAF_EENTER;
	desk->registers[RBX] = (u64)where;
	desk->registers[RDI] = (u64)request;
	desk->registers[RCX] = desk->registers[RIP] = (u64)direct_enclu;
	desk->exit = UNANSWERED;
	desk->state = NSGX_DESK_POSTED;
}

/* Waits for the answer, or for the binding's end, at which the driver may clear the state. */
static int answer(void)
{
	while (desk->state == NSGX_DESK_POSTED && desk->tcs)
		__builtin_ia32_pause();
	return desk->exit;
}

/* Returns once a posted thread has written to the word. */
static void post_until(struct request *request, volatile u64 *word)
{
	for (*word = 0; !*word;) {
		bind_desk();
		post(tcs(), request);
		while (!*word && desk->state == NSGX_DESK_POSTED && desk->tcs)
			__builtin_ia32_pause();
		thread += *word || desk->exit == INTERRUPTED || desk->exit == EXCEPTION;
	}
}

static struct request endless;
static volatile u64 *rounds;

static void post_endless(void)
{
	endless = REQUEST(OP_COUNT, 0, rounds);
	post_until(&endless, rounds);
}

static void is_still(void)
{
	u64 before = *rounds;

	/* Not by sleeping, which would have the desk put away. */
	for (double end = now() + 0.02; now() < end;)
		__builtin_ia32_pause();
	EQUAL(*rounds, before);
}

CHECK(desks, one_names_no_other_enclave_or_address_space)
{
	struct enclave *other;
	u64 count = 0;
	int how, tries = 0;

	begin();
	other = load((struct options){});
	CALL(other, OP_INCREMENT, 0);
	do {
		bind_desk();
		post(tcs_of(other, 0), &REQUEST(OP_TALLY, &count));
	} while ((how = answer()) == UNANSWERED);
	EQUAL(how, REFUSED_ENTRY);
	EQUAL(count, 0);

	/* This is where the driver's own mailbox has the page table and the enclave. */
	do {
		thread += how == INTERRUPTED || how == EXCEPTION;
		bind_desk();
		memset((void *)desk->opaque, 0xff, sizeof(desk->opaque));
		count = 0;
		post(tcs(), &REQUEST(OP_TALLY, &count));
		COMPARE(++tries, <, 1000);
	} while ((how = answer()) != LEFT);
	EQUAL(count, 1);
}

CHECK(desks, only_the_programs_own_anonymous_page_is_bound)
{
	volatile struct nsgx_desk *shared = map_pages(1, MAP_SHARED), *readable = map_pages(1, MAP_PRIVATE);

	begin();
	REQUIRE(!mprotect((void *)readable, PAGE, PROT_READ));
	for (int i = 0; i < 100; i++) {
		offer(shared);
		offer(readable);
		offer((char *)desk + 8);
		offer(enclave->scratch);
		offer((void *)0xffff888000000000);
	}
	EQUAL(shared->patience | readable->patience | desk->patience, 0);
	bind_desk();
}

/* The memory is shared, so that this can watch the page under another address. */
CHECK(desks, a_running_thread_loses_a_page_that_is_unmapped)
{
	begin();
	for (int try = 0; try < TRIES; try++) {
		u64 *page = map_pages(1, MAP_SHARED), *alias = mremap(page, 0, PAGE, MREMAP_MAYMOVE);

		REQUIRE(alias != MAP_FAILED);
		*alias = 0;
		rounds = page;
		post_endless();
		REQUIRE(!munmap(page, PAGE));
		rounds = alias;
		is_still();
	}
}

/* Each first touch has the monitor set bits in an entry, and the tables' pages are reused at once. */
CHECK(desks, a_page_table_that_is_freed_is_never_written)
{
	const size_t size = 2 * MIB, words = 64 * PAGE / sizeof(u64);
	char *const alone = (char *)(1UL << 44);

	begin();
	for (int try = 0; try < TRIES; try++) {
		static struct request fill;
		u64 *fresh;

		REQUIRE(mremap(map_pages(size / PAGE, MAP_SHARED | MAP_POPULATE), size, size,
			       MREMAP_MAYMOVE | MREMAP_FIXED, alone) == alone);
		fill = REQUEST(OP_FILL, alone, size / PAGE, 1);
		post_until(&fill, (u64 *)alone);
		REQUIRE(!munmap(alone, size));
		fresh = map_pages(words * sizeof(u64) / PAGE, MAP_PRIVATE);
		/* Present, writable and the user's, but neither accessed nor dirty. */
		for (size_t i = 0; i < words; i++)
			fresh[i] = 7;
		usleep(20000);
		REQUIRE(*fresh == 7 && !memcmp(fresh, fresh + 1, (words - 1) * sizeof(u64)));
	}
}

CHECK(desks, a_binding_ends_before_its_enclave)
{
	u64 count = 0;

	begin();
	rounds = map_pages(1, MAP_PRIVATE);
	for (int try = 0; try < TRIES; try++, thread = 0) {
		char *base = enclave->base;

		/* The mapping is then all that keeps it, and its end runs no task work first. */
		REQUIRE(!close(enclave->fd));
		post_endless();
		REQUIRE(!munmap(base, enclave->size));
		EQUAL(desk->tcs, 0);
		EQUAL(counter("epc_valid_pages"), 0);

		enclave = load((struct options){ .threads = THREADS, .base = base });
		post(tcs(), &REQUEST(OP_TALLY, &count));
		for (int i = 0; i < 100; i++)
			CALL(enclave, OP_INCREMENT, i);
		EQUAL(count, 0);
	}
}

CHECK(desks, ones_page_gets_no_other_use_while_a_thread_runs)
{
	begin();
	rounds = map_pages(1, MAP_PRIVATE);
	for (int try = 0; try < TRIES; try++) {
		const size_t size = 16 * PAGE;
		char *fresh;

		post_endless();
		REQUIRE(!munmap((void *)desk, PAGE));
		fresh = memset(map_pages(size / PAGE, MAP_PRIVATE), 0x5a, size);
		endless.a = 1;
		usleep(20000);
		REQUIRE(*fresh == 0x5a && !memcmp(fresh, fresh + 1, size - 1));
		desk = map_pages(1, MAP_PRIVATE);
	}
}

CHECK(desks, a_child_can_not_post_at_its_parents)
{
	u64 *count = map_pages(1, MAP_SHARED);
	volatile u64 *has_posted = count + 1;
	static struct request request;
	pid_t child;

	begin();
	request = REQUEST(OP_TALLY, count);
	bind_desk();
	if (!(child = fork())) {
		for (int i = 0; i < 100; i++, usleep(1000))
			post(tcs(), &request);
		*has_posted = 1;
		_exit(0);
	}
	while (!*has_posted)
		bind_desk();
	EQUAL(reap(child), 0);
	EQUAL(*count, 0);
}

/* The new program could be set-user-ID. Without randomisation, its loader is in this range. */
CHECK(desks, one_does_not_steer_the_program_after_an_exec)
{
	const u64 start = 0x7ffff7f00000, end = 0x7ffff8000000;

	begin();
	for (int try = 0; try < TRIES; try++) {
		pid_t child = fork();

		if (!child) {
			REQUIRE(personality(ADDR_NO_RANDOMIZE) >= 0);
			if ((u64)execl - start >= end - start)
				code_start = start, code_end = end;
			/* With no resident to wait for, the exec need not sleep. */
			bind_desk();
			execl("/bin/sh", "sh", "-c", "exit 7", NULL);
		}
		EQUAL(reap(child), 7);
	}
}

static double residents_seconds(void)
{
	return clock_seconds(CLOCK_PROCESS_CPUTIME_ID) - clock_seconds(CLOCK_THREAD_CPUTIME_ID);
}

CHECK(desks, a_thread_that_nobody_waits_for_is_charged_and_ends_with_its_slice)
{
	double charged, ran = 0;

	begin();
	rounds = map_pages(1, MAP_PRIVATE);
	charged = -residents_seconds();
	for (int try = 0; try < TRIES; try++) {
		double since;

		post_endless();
		since = now();
		for (u64 seen = 0; desk->tcs; __builtin_ia32_pause()) {
			if (*rounds != seen) {
				seen = *rounds;
				ran += now() - since;
				since = now();
			}
		}
		is_still();
	}
	usleep(20000);
	charged += residents_seconds();
	COMPARE(charged * 1e6, >, ran * 1e6 / 2);
}

static sigjmp_buf back;

static void jump_back(int signal)
{
	siglongjmp(back, signal ?: 1);
}

static void land(void)
{
	jump_back(0);
}

CHECK(desks, an_answer_that_is_made_up_gives_at_most_a_signal)
{
	static const int signals[] = { SIGILL, SIGTRAP, SIGBUS, SIGFPE, SIGSEGV };
	static _Alignas(16) char stack[16 * PAGE];
	static volatile int kinds, i;

	begin();
	for (size_t s = 0; s < COUNT(signals); s++)
		signal(signals[s], jump_back);
	code_start = (u64)give_up;
	code_end = code_start + 2;
	seed_thread(1);
	for (i = 0; i < 300; i++) {
		const u64 addresses[] = { (u64)enclave->scratch, (u64)stack, 0xffff888000000000, below(-1) };
		int signal = sigsetjmp(back, 1);
		u64 flags = __builtin_ia32_readeflags_u64();

		/* IF, and IOPL. */
		EQUAL(flags & 0x3200, 0x200);
		if (signal) {
			kinds |= 1 << signal;
			continue;
		}
		bind_desk();
		desk->registers[RSP] = (u64)stack + sizeof(stack) - 8;
		desk->registers[RFLAGS] = 0x3000;
		desk->registers[RIP] = below(8) ? (u64)land : addresses[2 + below(2)];
		desk->exit = below(2) ? EXCEPTION : 4 + below(1000);
		desk->opaque[0] = below(2) ? VECTOR_PF : below(below(8) ? 32 : -1U);
		desk->opaque[1] = below(1 << 16);
		memcpy((void *)&desk->opaque[3], &addresses[below(4)], sizeof(u64));
		desk->state = NSGX_DESK_DONE;
		give_up();
	}
	COMPARE(__builtin_popcount(kinds), >=, 4);
}
