/* Entering, leaving, being interrupted and being killed. */
#include <setjmp.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <ucontext.h>

#include "check.h"

#define EXIT_INFO_VALID (1U << 31)

CHECK(threads, enclave_keeps_state_on_both_ways_in)
{
	struct enclave *enclave = load((struct options){});
	struct request read = REQUEST(OP_READ, enclave->scratch);

	CALL(enclave, OP_WRITE, enclave->scratch, 0x1234);
	enter_directly(&read, LEAF_EENTER, tcs_of(enclave, 0));
	EQUAL(read.result, 0x1234);
}

CHECK(threads, a_call_is_one_monitor_call)
{
	struct enclave *enclave = load((struct options){});
	long calls, interrupts;

	/* Or a resident would take them. */
	keep_to_cpu(0);
	CALL(enclave, OP_INCREMENT, 0);
	calls = counter("monitor_calls");
	interrupts = counter("aex_interrupt");
	for (int i = 0; i < 1000; i++)
		EQUAL(CALL(enclave, OP_INCREMENT, i), i + 1);
	EQUAL(counter("monitor_calls") - calls, 1000 + counter("aex_interrupt") - interrupts);
}

CHECK(threads, registers_survive_thousands_of_aexs)
{
	struct enclave *enclaves[] = {
		load((struct options){ .threads = 2 }), load((struct options){ .threads = 2 }),
	};
	long interrupts = counter("aex_interrupt");
	const size_t words = offsetof(struct registers, rounds) / sizeof(u64);
	struct registers before[4], after[4];
	struct job jobs[4];

	for (int t = 0; t < 4; t++) {
		/* Each thread has its own rounding mode. */
		before[t] = (struct registers){ .mxcsr = 0x1f80 | t << 13 };
		for (size_t i = 0; i < words; i++)
			((u64 *)&before[t])[i] = pattern((u64 *)&before[t] + i, t);
		after[t] = before[t];
		start(&jobs[t], enclaves[t / 2], t % 2, REQUEST(OP_REGISTERS, &after[t]));
	}
	while (counter("aex_interrupt") < interrupts + 2000)
		usleep(200000);
	for (int t = 0; t < 4; t++) {
		u64 *first = (u64 *)&before[t], *last = (u64 *)&after[t];

		after[t].stop = 1;
		finish(&jobs[t]);
		COMPARE(after[t].rounds, >, 1000);
		EQUAL(after[t].mxcsr, before[t].mxcsr);
		for (size_t i = 0; i < words; i++)
			EQUAL(last[i], first[i] + after[t].rounds);
	}
}

/* A process with a thread that never leaves its enclave for each CPU. */
static pid_t spinner(void)
{
	int cpus = sysconf(_SC_NPROCESSORS_ONLN);
	struct job *jobs = map_pages(1, MAP_SHARED);
	pid_t child = fork();

	if (!child) {
		struct enclave *enclave = load((struct options){ .threads = cpus, .heap_pages = 100 });

		signal(SIGINT, SIG_DFL);
		for (int t = 0; t < cpus; t++)
			start(&jobs[t], enclave, t, REQUEST(OP_SPIN, 0));
		finish(&jobs[0]);
		_exit(1);
	}
	for (int t = 0; t < cpus; t++)
		AWAIT(jobs[t].request.result);
	return child;
}

CHECK(threads, spinning_enclave_stalls_nothing_and_dies_of_sigint)
{
	const char *timeout = "/sys/module/rcupdate/parameters/rcu_cpu_stall_timeout";
	pid_t child;

	/* The shortest that Linux allows. */
	write_text(timeout, "3");
	child = spinner();
	for (double end = now() + 4; now() < end;)
		shell("sleep 0.5");
	REQUIRE(!kill(child, SIGINT));
	EQUAL(reap(child), -SIGINT);
	write_text(timeout, "21");
	REQUIRE(!logged("detected stall") && !logged("soft lockup"));
}

CHECK(threads, time_in_an_enclave_is_user_time)
{
	struct enclave *enclave = load((struct options){});
	long interrupts = counter("aex_interrupt");
	struct rusage before, after;
	struct timeval user, system;
	struct job job;

	REQUIRE(!getrusage(RUSAGE_SELF, &before));
	start(&job, enclave, 0, REQUEST(OP_SPIN, 0));
	while (counter("aex_interrupt") < interrupts + 200)
		usleep(200000);
	job.request.a = 1;
	finish(&job);
	REQUIRE(!getrusage(RUSAGE_SELF, &after));
	timersub(&after.ru_utime, &before.ru_utime, &user);
	timersub(&after.ru_stime, &before.ru_stime, &system);
	COMPARE(user.tv_sec * 1000000 + user.tv_usec, >, system.tv_sec * 1000000 + system.tv_usec);
}

CHECK(threads, a_thread_that_stays_is_called_out_for_a_tlb_flush)
{
	struct enclave *enclave = load((struct options){});
	long call_outs = counter("call_outs");
	struct job job;

	keep_to_cpu(1);
	start(&job, enclave, 0, REQUEST(OP_SPIN, 0));
	keep_to_cpu(0);
	AWAIT(!munmap(map_pages(1, MAP_PRIVATE | MAP_POPULATE), PAGE) &&
	      counter("call_outs") > call_outs + 10);
	job.request.a = 1;
	finish(&job);
}

CHECK(threads, sigkill_frees_all_epc)
{
	pid_t child = spinner();

	COMPARE(counter("epc_valid_pages"), >, 100);
	REQUIRE(!kill(child, SIGKILL));
	EQUAL(reap(child), -SIGKILL);
	AWAIT(counter("epc_used_pages") == 0);
	EQUAL(counter("epc_valid_pages"), 0);
}

CHECK(threads, outside_reads_give_0xff_and_writes_reach_nothing)
{
	struct enclave *enclave = load((struct options){}), *other = load((struct options){});

	REQUIRE(!setuid(65534));
	CALL(enclave, OP_WRITE, enclave->scratch, 0x5ec7e7);
	for (char *at = enclave->base; at < enclave->spare; at += 8)
		EQUAL(*(volatile u64 *)at, -1);
	*(volatile u64 *)enclave->scratch = 0;
	EQUAL(CALL(enclave, OP_READ, enclave->scratch), 0x5ec7e7);
	EQUAL(*(volatile u64 *)other->scratch, -1);
}

CHECK(threads, exceptions_reach_the_vdso_and_the_ssa)
{
	static const struct {
		enum trap trap;
		int vector;
	} cases[] = {
		{ TRAP_UD2, VECTOR_UD },   { TRAP_DIVIDE, VECTOR_DE },	{ TRAP_READ_CR0, VECTOR_GP },
		{ TRAP_CPUID, VECTOR_UD }, { TRAP_SYSCALL, VECTOR_UD }, { TRAP_INT80, VECTOR_UD },
		{ TRAP_INT3, VECTOR_UD },
	};
	struct enclave *enclave = load((struct options){ .threads = COUNT(cases) });

	for (size_t t = 0; t < COUNT(cases); t++) {
		struct ssa_tail tail;

		FAULTS(TRY(enclave, t, OP_TRAP, cases[t].trap), cases[t].vector, 0, 0);
		call_on(enclave, t, &REQUEST(OP_COPY, &tail, first_ssa_tail(tcs_of(enclave, t)), sizeof(tail)));
		EQUAL(tail.exit_info, EXIT_INFO_VALID | 3 << 8 | cases[t].vector);
		COMPARE(tail.rip - (u64)enclave->base, <, DATA_OFFSET);
	}
}

CHECK(threads, only_the_enclave_learns_a_faults_whole_address)
{
	struct enclave *enclave = load((struct options){});
	struct ssa_tail tail;

	FAULTS(TRY(enclave, 0, OP_WRITE, PAGE + 0x128, 1), VECTOR_PF, 6, PAGE);
	CALL(enclave, OP_COPY, &tail, first_ssa_tail(tcs_of(enclave, 0)), sizeof(tail));
	EQUAL(tail.fault_address, PAGE + 0x128);
	EQUAL(tail.error_code, 6);
	/* That was the last free frame. */
	FAULTS(TRY(enclave, 0, OP_TRAP, TRAP_UD2), VECTOR_UD, 0, 0);
	FAULTS(TRY(enclave, 0, OP_INCREMENT, 0), VECTOR_GP, 0, 0);
}

CHECK(threads, enclave_runs_no_outside_code_and_reads_no_kernel)
{
	struct enclave *enclave = load((struct options){ .threads = 3 });
	const u64 kernel = 0xffffffff81000000;

	FAULTS(TRY(enclave, 0, OP_CALL, now), VECTOR_GP, 0, 0);
	FAULTS(TRY(enclave, 1, OP_READ, kernel), VECTOR_PF, 5, kernel);
	FAULTS(TRY(enclave, 2, OP_READ, tcs_of(enclave, 2)), VECTOR_PF, 0x8005, tcs_of(enclave, 2));
}

static sigjmp_buf escape;
static siginfo_t caught;
static mcontext_t context;

static void catch(int signal, siginfo_t *info, void *user)
{
	caught = *info;
	context = ((ucontext_t *)user)->uc_mcontext;
	siglongjmp(escape, signal);
}

static int signal_from(void *tcs, int leaf, struct request request)
{
	struct sigaction action = { .sa_sigaction = catch, .sa_flags = SA_SIGINFO };

	sigaction(SIGSEGV, &action, NULL);
	sigaction(SIGBUS, &action, NULL);
	sigaction(SIGILL, &action, NULL);
	sigaction(SIGFPE, &action, NULL);
	if (!sigsetjmp(escape, 1)) {
		enter_directly(&request, leaf, tcs);
		return 0;
	}
	EQUAL(context.gregs[REG_RIP], direct_enclu);
	return caught.si_signo;
}

CHECK(threads, exceptions_become_signals_at_the_aep)
{
	struct enclave *enclave = load((struct options){ .threads = 6 });
	char *empty = mmap(NULL, PAGE, PROT_READ, MAP_SHARED, memfd_create("empty", 0), 0);

	EQUAL(signal_from(tcs_of(enclave, 0), LEAF_EENTER, REQUEST(OP_TRAP, TRAP_UD2)), SIGILL);
	EQUAL(context.gregs[REG_RAX], LEAF_ERESUME);
	EQUAL(context.gregs[REG_RBX], tcs_of(enclave, 0));
	EQUAL(context.gregs[REG_RDI] | context.gregs[REG_RSI] | context.gregs[REG_R8], 0);

	EQUAL(signal_from(tcs_of(enclave, 1), LEAF_EENTER, REQUEST(OP_TRAP, TRAP_DIVIDE)), SIGFPE);
	EQUAL(caught.si_code, FPE_INTDIV);

	EQUAL(signal_from(tcs_of(enclave, 2), LEAF_EENTER, REQUEST(OP_READ, PAGE + 8)), SIGSEGV);
	EQUAL(caught.si_code, SEGV_MAPERR);
	EQUAL(caught.si_addr, PAGE);
	EQUAL(context.gregs[REG_TRAPNO], VECTOR_PF);
	EQUAL(context.gregs[REG_CR2], PAGE);

	EQUAL(signal_from(tcs_of(enclave, 3), LEAF_EENTER, REQUEST(OP_WRITE, enclave->base, 0)), SIGSEGV);
	EQUAL(caught.si_code, SEGV_ACCERR);
	EQUAL(context.gregs[REG_ERR], 7);

	EQUAL(signal_from(tcs_of(enclave, 4), LEAF_EENTER, REQUEST(OP_READ, empty)), SIGBUS);
	EQUAL(caught.si_addr, empty);

	EQUAL(signal_from(tcs_of(enclave, 5), LEAF_EREPORT, REQUEST(OP_INCREMENT, 0)), SIGSEGV);
	EQUAL(context.gregs[REG_TRAPNO], VECTOR_GP);
}

CHECK(threads, blocked_or_ignored_fault_kills)
{
	struct enclave *enclave = load((struct options){ .threads = 2 });

	for (int t = 0; t < 2; t++) {
		pid_t child = fork();
		sigset_t all;

		if (!child) {
			sigfillset(&all);
			if (t)
				sigprocmask(SIG_BLOCK, &all, NULL);
			else
				signal(SIGSEGV, SIG_IGN);
			enter_directly(&REQUEST(OP_READ, 0), LEAF_EENTER, tcs_of(enclave, t));
			_exit(0);
		}
		EQUAL(reap(child), -SIGSEGV);
	}
}

CHECK(threads, other_invalid_opcodes_are_still_sigill)
{
	pid_t child = fork();

	if (!child)
		__asm__ volatile("encls");
	EQUAL(reap(child), -SIGILL);
}

CHECK(threads, aex_notify_tells_of_each_interrupt)
{
	struct enclave *enclave = load((struct options){ .attributes = ATTRIBUTE_AEX_NOTIFY });
	long interrupts = counter("aex_interrupt");

	EQUAL(CALL(enclave, OP_NOTIFY, 20), 20);
	COMPARE(counter("aex_interrupt") - interrupts, >=, 20);
	/* Both frames are free again. */
	FAULTS(TRY(enclave, 0, OP_TRAP, TRAP_UD2), VECTOR_UD, 0, 0);
	EQUAL(CALL(enclave, OP_INCREMENT, 1), 2);
}
