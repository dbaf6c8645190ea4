/* libnsgx_entry.so's calls with no system call. They need two CPUs, and residents=always. */
#include <sys/time.h>
#include <ucontext.h>

#include "check.h"

static struct enclave *enclave;

static struct sgx_enclave_run post(int thread, struct request *request)
{
	return enter_patched(tcs_of(enclave, thread), LEAF_EENTER, request);
}

static void tally(int thread, u64 *count, long calls)
{
	for (long i = 0; i < calls; i++) {
		struct request request = REQUEST(OP_TALLY, count, i);

		EQUAL(post(thread, &request).function, LEAF_EEXIT);
		EQUAL(request.result, i + 1);
	}
}

/* Ends with calls that leave the desk bound, unless the resident's slice ends just then. */
static void warm_up(int thread)
{
	u64 count = 0;

	tally(thread, &count, 20);
}

CHECK(posts, most_calls_take_no_system_call_and_all_are_counted)
{
	long posts = counter("posted_entries"), ioctls = counter("ioctl_entries");
	long eexits = counter("eexits");
	u64 count = 0;

	enclave = load((struct options){});
	tally(0, &count, 3000);
	EQUAL(counter("eexits") - eexits, 3000);
	posts = counter("posted_entries") - posts;
	ioctls = counter("ioctl_entries") - ioctls;
	note("%ld posts, %ld ioctls", posts, ioctls);
	EQUAL(count, 3000);
	COMPARE(posts, >, 1500);
	COMPARE(ioctls, <, 1500);
}

#define TRIES 20

/* Each try has a TCS of its own, since an exception leaves it in use. Most tries are posts. */
CHECK(posts, exceptions_are_reported_and_missing_pages_supplied)
{
	u64 *pages = map_pages(64 * TRIES, MAP_PRIVATE);

	enclave = load((struct options){ .threads = 2 * TRIES });
	for (int t = 0; t < TRIES; t++) {
		u64 *word = pages + 64 * t * PAGE / sizeof(*word);

		warm_up(t);
		EQUAL(post(t, &REQUEST(OP_WRITE, word, 7)).function, LEAF_EEXIT);
		EQUAL(*word, 7);
		warm_up(t);
		FAULTS(post(t, &REQUEST(OP_TRAP, TRAP_DIVIDE)), VECTOR_DE, 0, 0);
		warm_up(TRIES + t);
		FAULTS(post(TRIES + t, &REQUEST(OP_READ, PAGE)), VECTOR_PF, 4, PAGE);
	}
}

static volatile long signals;
static int memory;

static void step_over(int signal)
{
	off_t at = (off_t)&first_ssa_tail(tcs_of(enclave, 0))->rip;
	u64 rip;

	EQUAL(pread(memory, &rip, sizeof(rip), at), sizeof(rip));
	EQUAL(pwrite(memory, &(u64){ rip + 1 }, sizeof(rip), at), sizeof(rip));
	signals += signal == SIGTRAP;
}

CHECK(posts, a_breakpoint_is_one_signal)
{
	enclave = load((struct options){ .attributes = ATTRIBUTE_DEBUG });
	signal(SIGTRAP, step_over);
	memory = open("/proc/self/mem", O_RDWR);
	EQUAL(pwrite(memory, &(u64){ DBGOPTIN }, 8, (off_t)tcs_of(enclave, 0) + TCS_FLAGS), 8);
	for (int try = 1; try <= TRIES; try++) {
		warm_up(0);
		EQUAL(post(0, &REQUEST(OP_TRAP, TRAP_INT3)).function, LEAF_EEXIT);
		EQUAL(signals, try);
	}
}

CHECK(posts, a_page_that_is_unmapped_between_them_is_gone)
{
	enclave = load((struct options){ .threads = TRIES });
	for (int t = 0; t < TRIES; t++) {
		u64 *page = map_pages(1, MAP_PRIVATE);

		tally(t, page, 20);
		REQUIRE(!munmap(page, PAGE));
		FAULTS(post(t, &REQUEST(OP_READ, page)), VECTOR_PF, 4, page);
	}
}

static struct request counting;
static volatile u64 rounds;

static void find_it_outside(int signal, siginfo_t *info, void *context)
{
	const greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
	u64 before = rounds;

	(void)signal, (void)info;
	if (before) {
		EQUAL(registers[REG_RAX], LEAF_ERESUME);
		EQUAL(registers[REG_RCX], registers[REG_RIP]);
		usleep(2000);
		EQUAL(rounds, before);
		signals++;
	}
	counting.a = 1;
}

/* The enclave may be writing under the stack pointer, where the handler's frame goes. */
CHECK(posts, a_handler_runs_only_when_its_thread_has_left)
{
	struct sigaction action = { .sa_sigaction = find_it_outside, .sa_flags = SA_SIGINFO };

	enclave = load((struct options){});
	REQUIRE(!sigaction(SIGALRM, &action, NULL));
	for (int try = 0; signals < 50; try++) {
		COMPARE(try, <, 2000);
		warm_up(0);
		rounds = 0;
		counting = REQUEST(OP_COUNT, 0, &rounds);
		ualarm(100 + below(2000), 0);
		EQUAL(post(0, &counting).function, LEAF_EEXIT);
	}
}

static u64 handlers_count;

static void call_too(int signal)
{
	tally(1, &handlers_count, 3);
	signals += signal == SIGALRM;
}

CHECK(posts, each_runs_once_though_handlers_use_the_same_desk)
{
	struct itimerval often = { { 0, 9000 }, { 0, 9000 } };
	u64 count = 0, calls = 0;

	enclave = load((struct options){ .threads = 2 });
	warm_up(0);
	signal(SIGALRM, call_too);
	REQUIRE(!setitimer(ITIMER_REAL, &often, NULL));
	for (; signals < 200; calls += 10)
		tally(0, &count, 10);
	signal(SIGALRM, SIG_IGN);
	EQUAL(count, calls);
	EQUAL(handlers_count, 3 * signals);
}

static void *call_and_end(void *count)
{
	tally(0, count, 40);
	return NULL;
}

static long mapped_pages(void)
{
	char text[128];

	read_text("/proc/self/statm", text, sizeof(text));
	return atol(text);
}

CHECK(posts, a_threads_desk_ends_with_it)
{
	long posts = counter("posted_entries"), pages = 0;
	u64 count = 0;

	enclave = load((struct options){});
	for (int i = 0; i < TRIES; i++) {
		pthread_t thread;

		REQUIRE(!pthread_create(&thread, NULL, call_and_end, &count) && !pthread_join(thread, NULL));
		pages = pages ?: mapped_pages();
	}
	EQUAL(count, 40 * TRIES);
	COMPARE(counter("posted_entries"), >, posts);
	EQUAL(mapped_pages(), pages);
}
