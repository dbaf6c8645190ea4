/* libnsgx_entry.so's calls with no system call. They need two CPUs, and residents=always. */
#include <sys/ptrace.h>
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

CHECK(posts, a_null_tcs_is_a_page_fault)
{
	for (int i = 0; i < 40; i++)
		FAULTS(enter_patched(NULL, LEAF_EENTER, NULL), VECTOR_PF, 6, 0);
}

#define TRIES 20

/* Each try has a TCS of its own, since an exception leaves it in use. Most tries are posts. */
CHECK(posts, exceptions_are_reported_and_missing_pages_supplied)
{
	u64 *pages = map_pages(64 * TRIES, MAP_PRIVATE);
	long posts = counter("posted_entries");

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
	COMPARE(counter("posted_entries"), >, posts);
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

/* The unmapping ends the binding, so the next one must have the monitor drop the page. */
CHECK(posts, a_page_that_is_unmapped_between_them_is_gone)
{
	enclave = load((struct options){ .threads = TRIES });
	for (int t = 0; t < TRIES; t++) {
		u64 *page = map_pages(1, MAP_PRIVATE);

		tally(t, page, 20);
		REQUIRE(!munmap(page, PAGE));
		warm_up(t);
		FAULTS(post(t, &REQUEST(OP_READ, page)), VECTOR_PF, 4, page);
	}
}

static struct request counting;
static volatile u64 rounds, strays;

static void find_it_outside(int signal, siginfo_t *info, void *context)
{
	const greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
	u64 before = rounds;

	(void)signal, (void)info;
	usleep(2000);
	EQUAL(rounds, before);
	/* It is elsewhere only on its way in, or back in after an earlier AEX. */
	if (before && registers[REG_RIP] == registers[REG_RCX]) {
		EQUAL(registers[REG_RAX], LEAF_ERESUME);
		signals++;
	} else if (before) {
		strays++;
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
	note("%lu signals found it elsewhere than at the AEP", strays);
	COMPARE(strays, <, 10);
}

CHECK(posts, a_debugger_that_attaches_finds_the_thread_outside_and_loses_no_call)
{
	volatile u64 *count = map_pages(1, MAP_SHARED), *stop = count + 1;
	pid_t child = fork();

	if (!child) {
		u64 calls = 0;

		enclave = load((struct options){});
		for (; !*stop; calls += 100)
			tally(0, (u64 *)count, 100);
		EQUAL(*count, calls);
		_exit(0);
	}
	for (int try = 0; try < TRIES; try++) {
		long posts = counter("posted_entries");
		u64 before;

		AWAIT(counter("posted_entries") > posts);
		REQUIRE(!ptrace(PTRACE_SEIZE, child, NULL, NULL) && !ptrace(PTRACE_INTERRUPT, child, NULL, NULL));
		EQUAL(waitpid(child, NULL, 0), child);
		before = *count;
		usleep(5000);
		EQUAL(*count, before);
		for (int step = 0; step < 10; step++)
			REQUIRE(!ptrace(PTRACE_SINGLESTEP, child, NULL, NULL) && waitpid(child, NULL, 0) == child);
		REQUIRE(!ptrace(PTRACE_DETACH, child, NULL, NULL));
	}
	*stop = 1;
	EQUAL(reap(child), 0);
}

static u64 handlers_count;

static void call_too(int signal)
{
	tally(1, &handlers_count, 3);
	signals += signal == SIGALRM;
}

CHECK(posts, each_runs_once_though_handlers_use_the_same_desk)
{
	u64 count = 0, calls = 0;

	enclave = load((struct options){ .threads = 2 });
	warm_up(0);
	signal(SIGALRM, call_too);
	for (long sent = 1; sent <= 200; sent++) {
		ualarm(500 + below(4000), 0);
		for (; signals < sent; calls += 10)
			tally(0, &count, 10);
	}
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

static u64 shared_count;
static volatile bool is_over;
static volatile long calls_made[2];

static void *call_until_over(void *thread)
{
	for (; !is_over; calls_made[(long)thread] += 50)
		tally((long)thread, &shared_count, 50);
	return NULL;
}

static int residents(void)
{
	char text[4096];

	read_text("/proc/self/status", text, sizeof(text));
	return atoi(strstr(text, "Threads:") + strlen("Threads:")) - 3;
}

/* This group needs four CPUs. */
CHECK(crews, two_callers_get_a_resident_each)
{
	long posts = counter("posted_entries");
	pthread_t threads[2];

	enclave = load((struct options){ .threads = 2 });
	for (long t = 0; t < 2; t++)
		REQUIRE(!pthread_create(&threads[t], NULL, call_until_over, (void *)t));
	AWAIT((usleep(50000), residents() >= 2 && calls_made[0] > 500 && calls_made[1] > 500));
	is_over = true;
	for (long t = 0; t < 2; t++)
		REQUIRE(!pthread_join(threads[t], NULL));
	posts = counter("posted_entries") - posts;
	note("%ld of %lu calls were posts", posts, shared_count);
	EQUAL(shared_count, calls_made[0] + calls_made[1]);
	COMPARE(posts, >, shared_count / 4);
}

/* The desk is at one resident when the other enclave's call goes to another. */
CHECK(crews, a_thread_that_calls_two_enclaves_gets_its_evicted_pages)
{
	long pages = 2 * counter("epc_max_pages");
	struct enclave *other = load((struct options){});

	enclave = load((struct options){ .heap_pages = pages });
	for (long i = 0; i < 100; i++) {
		EQUAL(post(0, &REQUEST(OP_INCREMENT, 1)).function, LEAF_EEXIT);
		EQUAL(enter_patched(tcs_of(other, 0), LEAF_EENTER, &REQUEST(OP_INCREMENT, 1)).function,
		      LEAF_EEXIT);
		EQUAL(post(0, &REQUEST(OP_READ, enclave->heap + i * 37 % pages * PAGE)).function, LEAF_EEXIT);
	}
}
