/* Calls that an idle CPU runs. They need two CPUs, and residents=always unless they set it. */
#include <glob.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>

#include "check.h"

static void set_residents(const char *mode)
{
	write_text("/sys/module/nsgx/parameters/residents", mode);
}

/* The thread id of one of a process's residents, or zero. */
static pid_t resident_of(pid_t process)
{
	char names[64], name[32];
	pid_t found = 0;
	glob_t tasks;

	sprintf(names, "/proc/%d/task/*/comm", process);
	REQUIRE(!glob(names, 0, NULL, &tasks));
	for (size_t i = 0; i < tasks.gl_pathc; i++) {
		FILE *file = fopen(tasks.gl_pathv[i], "re");

		if (!file)
			continue;
		if (fgets(name, sizeof(name), file) && !strcmp(name, "nsgx-resident\n"))
			EQUAL(sscanf(tasks.gl_pathv[i], "/proc/%*d/task/%d", &found), 1);
		fclose(file);
	}
	globfree(&tasks);
	return found;
}

/* Calls by each way in, in turn: twice, since an ioctl binds the desk for a post. */
static void tally(struct enclave *enclave, int thread, u64 *count, long calls)
{
	for (long i = 0; i < calls; i++) {
		struct request request = REQUEST(OP_TALLY, count, i);
		char *tcs = tcs_of(enclave, thread);
		int way = i / 2 % 4;

		if (way == 0)
			call_on(enclave, thread, &request);
		else if (way == 1)
			enter_directly(&request, LEAF_EENTER, tcs);
		else if (way == 2)
			EQUAL(enter_by_ioctl(&request, LEAF_EENTER, tcs, NULL), 0);
		else
			EQUAL(enter_patched(tcs, LEAF_EENTER, &request).function, LEAF_EEXIT);
		EQUAL(request.result, i + 1);
	}
}

/* Calls until residents have taken so many. */
static void hand_over(struct enclave *enclave, long calls)
{
	long wanted = counter("handed_over") + calls;
	u64 count = 0;

	AWAIT((tally(enclave, 0, &count, 300), counter("handed_over") >= wanted));
}

CHECK(residents, most_calls_take_no_switch)
{
	struct enclave *enclave = load((struct options){});
	long handed_over = counter("handed_over"), switches = counter("monitor_calls");
	u64 count = 0;

	tally(enclave, 0, &count, 3000);
	handed_over = counter("handed_over") - handed_over;
	switches = counter("monitor_calls") - switches;
	note("%ld handed over, %ld round trips", handed_over, switches);
	EQUAL(count, 3000);
	COMPARE(handed_over, >, 1500);
	COMPARE(switches, <, 1500);
}

CHECK(residents, frequent_calls_summon_one_by_default_and_it_goes_when_they_stop)
{
	struct enclave *enclave = load((struct options){});
	long summonses = counter("summonses");

	set_residents("auto");
	for (int i = 0; i < 50; i++) {
		EQUAL(CALL(enclave, OP_INCREMENT, i), i + 1);
		usleep(30000);
	}
	EQUAL(counter("summonses"), summonses);
	hand_over(enclave, 100);
	AWAIT(!resident_of(getpid()));
	/* Only a process with one thread may. */
	AWAIT(!unshare(CLONE_THREAD));
	set_residents("always");
}

CHECK(residents, none_serves_when_off_or_outside_the_callers_affinity)
{
	struct enclave *enclave = load((struct options){});
	long handed_over;
	u64 count = 0;

	hand_over(enclave, 100);
	set_residents("off");
	AWAIT(!resident_of(getpid()));
	handed_over = counter("handed_over");
	tally(enclave, 0, &count, 300);
	set_residents("always");
	EQUAL(counter("handed_over"), handed_over);

	hand_over(enclave, 100);
	keep_to_cpu(sched_getcpu());
	handed_over = counter("handed_over");
	tally(enclave, 0, &count, 300);
	EQUAL(counter("handed_over"), handed_over);
}

/* As `chrt --all-tasks` gives it. The end of a stay is where the resident sets its slice. */
CHECK(residents, one_keeps_a_scheduling_policy_that_it_is_given)
{
	struct enclave *enclave = load((struct options){});
	pid_t resident;
	int policy;

	AWAIT((hand_over(enclave, 100), resident = resident_of(getpid()),
	       resident && !sched_setscheduler(resident, SCHED_BATCH, &(struct sched_param){})));
	set_residents("off");
	AWAIT((policy = sched_getscheduler(resident)) != SCHED_BATCH);
	set_residents("always");
	/* It has ended. */
	EQUAL(policy, -1);
}

/* The last one may still be waiting for a summons, with the old value. */
CHECK(residents, a_summons_gets_one_with_the_callers_nice_value)
{
	struct enclave *enclave = load((struct options){});
	pid_t resident;

	hand_over(enclave, 100);
	set_residents("off");
	usleep(1000);
	REQUIRE(!setpriority(PRIO_PROCESS, 0, 5));
	set_residents("always");
	AWAIT((hand_over(enclave, 100), resident = resident_of(getpid()),
	       resident && getpriority(PRIO_PROCESS, resident) == 5));
}

static struct enclave *shared;
static u64 shared_count;
static volatile long signals;

static void count_signal(int signal)
{
	signals += signal == SIGALRM;
}

static void *tally_and_nap(void *thread)
{
	for (int round = 0; round < 20; round++) {
		tally(shared, (long)thread, &shared_count, 100);
		usleep(below(60000));
	}
	return NULL;
}

/* The threads take the resident's CPU away again and again, so posts are withdrawn too. */
CHECK(residents, each_call_runs_once_among_threads_and_signals)
{
	struct itimerval often = { { 0, 7000 }, { 0, 7000 } };
	long handed_over = counter("handed_over"), withdrawn = counter("withdrawn");
	pthread_t threads[3];

	shared = load((struct options){ .threads = COUNT(threads) });
	signal(SIGALRM, count_signal);
	REQUIRE(!setitimer(ITIMER_REAL, &often, NULL));
	for (long t = 0; t < (long)COUNT(threads); t++)
		REQUIRE(!pthread_create(&threads[t], NULL, tally_and_nap, (void *)t));
	for (size_t t = 0; t < COUNT(threads); t++)
		REQUIRE(!pthread_join(threads[t], NULL));
	note("%ld handed over, %ld withdrawn", counter("handed_over") - handed_over,
	     counter("withdrawn") - withdrawn);
	EQUAL(shared_count, COUNT(threads) * 20 * 100);
	COMPARE(counter("handed_over"), >, handed_over);
	COMPARE(signals, >, 0);
}

CHECK(residents, a_child_and_its_parent_each_reach_only_their_own_memory)
{
	struct enclave *enclave = load((struct options){ .threads = 2 });
	u64 *count = map_pages(1, MAP_PRIVATE);
	pid_t child;

	hand_over(enclave, 100);
	tally(enclave, 0, count, 100);
	if (!(child = fork())) {
		EQUAL(resident_of(getpid()), 0);
		tally(enclave, 1, count, 1000);
		EQUAL(*count, 1100);
		_exit(0);
	}
	tally(enclave, 0, count, 300);
	EQUAL(reap(child), 0);
	EQUAL(*count, 400);
}

CHECK(residents, a_page_that_is_unmapped_between_calls_is_gone)
{
	struct enclave *enclave = load((struct options){ .threads = 21 });

	for (int t = 1; t <= 20; t++) {
		u64 *page = map_pages(1, MAP_PRIVATE);

		hand_over(enclave, 1);
		tally(enclave, t, page, 10);
		REQUIRE(!munmap(page, PAGE));
		FAULTS(TRY(enclave, t, OP_READ, page), VECTOR_PF, 4, page);
	}
}

/* A process that calls for ever, once a resident has served it. */
static pid_t caller(volatile u64 *count, const char *cgroup)
{
	pid_t child = fork();

	if (!child) {
		struct enclave *enclave = load((struct options){});

		if (cgroup)
			write_text(cgroup, "0");
		hand_over(enclave, 100);
		tally(enclave, 0, (u64 *)count, 1L << 40);
	}
	AWAIT(*count && resident_of(child));
	return child;
}

static void is_still(const volatile u64 *count)
{
	long handed_over = counter("handed_over"), resident_calls = counter("resident_calls");
	u64 before = *count;

	usleep(100000);
	EQUAL(*count, before);
	EQUAL(counter("handed_over"), handed_over);
	EQUAL(counter("resident_calls"), resident_calls);
}

static void goes_on(const volatile u64 *count)
{
	long handed_over = counter("handed_over");
	u64 before = *count;

	AWAIT(*count > before && counter("handed_over") > handed_over);
}

CHECK(residents, one_stops_and_dies_with_its_process)
{
	volatile u64 *count = map_pages(1, MAP_SHARED);
	pid_t child = caller(count, NULL);
	int status;

	REQUIRE(!kill(child, SIGSTOP) && waitpid(child, &status, WUNTRACED) == child);
	is_still(count);
	REQUIRE(!kill(child, SIGCONT));
	goes_on(count);
	REQUIRE(!kill(child, SIGKILL));
	EQUAL(reap(child), -SIGKILL);
	is_still(count);
}

static bool says(const char *path, const char *wanted)
{
	char text[1024];

	read_text(path, text, sizeof(text));
	return strstr(text, wanted);
}

/* Makes a cgroup, and its folder the current one. */
static void make_group(const char *name)
{
	if (!mkdir("/run/groups", 0700))
		REQUIRE(!mount("none", "/run/groups", "cgroup2", 0, NULL));
	write_text("/run/groups/cgroup.subtree_control", "+cpu");
	REQUIRE(!chdir("/run/groups") && !mkdir(name, 0700) && !chdir(name));
}

CHECK(residents, one_is_in_its_callers_cgroup_and_freezes_with_it)
{
	volatile u64 *count = map_pages(1, MAP_SHARED);
	char line[32];
	pid_t child;

	make_group("caller");
	child = caller(count, "cgroup.procs");
	AWAIT(sprintf(line, "\n%d\n", resident_of(child)) && says("cgroup.threads", line));

	write_text("cgroup.freeze", "1");
	AWAIT(says("cgroup.events", "frozen 1"));
	is_still(count);
	write_text("cgroup.freeze", "0");
	goes_on(count);
	write_text("cgroup.kill", "1");
	EQUAL(reap(child), -SIGKILL);
	AWAIT(!rmdir("/run/groups/caller"));
}

static long number_in(const char *path, const char *name)
{
	char text[1024];
	const char *line;

	read_text(path, text, sizeof(text));
	REQUIRE(line = strstr(text, name));
	return atol(line + strlen(name));
}

CHECK(residents, ones_time_counts_against_its_callers_quota)
{
	volatile u64 *count = map_pages(1, MAP_SHARED);
	long usage, own, periods;
	char schedstat[64];
	pid_t child;

	make_group("limited");
	child = caller(count, "cgroup.procs");
	sprintf(schedstat, "/proc/%d/task/%d/schedstat", child, child);
	write_text("cpu.max", "30000 100000");
	periods = -number_in("cpu.stat", "nr_periods");
	usage = -number_in("cpu.stat", "usage_usec");
	own = -number_in(schedstat, "") / 1000;
	AWAIT((usleep(100000), number_in("cpu.stat", "nr_throttled") >= 10));
	own += number_in(schedstat, "") / 1000;
	usage += number_in("cpu.stat", "usage_usec");
	periods += number_in("cpu.stat", "nr_periods");
	note("%ld us in each period, of 30000; %ld of them the caller's", usage / periods, own / periods);
	COMPARE(usage - own, >, own / 10);
	goes_on(count);
	REQUIRE(!kill(child, SIGKILL));
	EQUAL(reap(child), -SIGKILL);
	AWAIT(!rmdir("/run/groups/limited"));
}

CHECK(residents, exec_ends_one)
{
	pid_t child = fork();

	if (!child) {
		hand_over(load((struct options){}), 100);
		AWAIT(resident_of(getpid()) || (hand_over(load((struct options){}), 1), false));
		execl("/bin/sh", "sh", "-c", "set /proc/$$/task/*; exit $#", NULL);
	}
	EQUAL(reap(child), 1);
}

CHECK(residents, a_process_whose_thread_ends_alone_keeps_its_status)
{
	pid_t child = fork();

	if (!child) {
		hand_over(load((struct options){}), 100);
		syscall(SYS_exit, 42);
	}
	EQUAL(reap(child), 42);
}

CHECK(residents, one_that_has_the_old_user_ends)
{
	struct enclave *enclave = load((struct options){});
	u64 count = 0;
	pid_t old;

	AWAIT((hand_over(enclave, 1), old = resident_of(getpid())));
	REQUIRE(!setuid(65534));
	AWAIT((tally(enclave, 0, &count, 30), resident_of(getpid()) != old));
	hand_over(enclave, 100);
}

static volatile u64 *until;

static void end_the_spin(int signal)
{
	*until = signal;
}

CHECK(residents, a_lengthy_call_comes_back_to_its_caller)
{
	struct enclave *enclave = load((struct options){});
	long call_outs = 0;

	signal(SIGALRM, end_the_spin);
	for (int tries = 0; !tries || counter("call_outs") == call_outs; tries++) {
		struct request spin = REQUEST(OP_PAUSE, 0);

		COMPARE(tries, <, 100);
		until = &spin.a;
		hand_over(enclave, 1);
		call_outs = counter("call_outs");
		ualarm(200000, 0);
		call_on(enclave, 0, &spin);
	}
}

/* Not in the group above, since Linux 6.12 survives only one of these. */
CHECK(hotplug, a_cpu_goes_and_comes_back_under_a_resident)
{
	const char *online = "/sys/devices/system/cpu/cpu1/online";
	volatile u64 *count = map_pages(1, MAP_SHARED);
	pid_t child = caller(count, NULL);
	u64 before;

	write_text(online, "0");
	before = *count;
	AWAIT(*count > before + 100);
	write_text(online, "1");
	goes_on(count);
	REQUIRE(!kill(child, SIGKILL));
	EQUAL(reap(child), -SIGKILL);
}
