#include "meter.h"

#include <dirent.h>
#include <err.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <x86intrin.h>

#include "emulator.h"

/* See monitor/kernel/src/host/apic.rs. */
#define SLICE_NANOSECONDS 4e6

/* Linux's MAKE_THREAD_CPUCLOCK, since a resident is no pthread. */
#define CLOCK_OF_THREAD(id) ((clockid_t)(~(unsigned)(id) << 3 | 6))

bool meter_spare;

enum kind { UNKNOWN, INSTRUCTIONS, EXITS, CYCLES };

static enum kind kind(void)
{
	static const char *const names[] = { "", "instructions", "exits", "cycles" };
	static enum kind known;

	if (!known) {
		const char *name = getenv("NSGX_METER") ?: "";

		for (enum kind each = INSTRUCTIONS; each <= CYCLES; each++)
			if (!strcmp(name, names[each]))
				known = each;
		if (!known)
			errx(2, "NSGX_METER is '%s', not instructions, exits or cycles", name);
	}
	return known;
}

static uint64_t driver_counter(const char *path)
{
	FILE *file = fopen(path, "re");
	unsigned long calls = 0;

	if (!file || fscanf(file, "%lu", &calls) != 1)
		err(2, "cannot read the driver's counters");
	fclose(file);
	return calls;
}

static uint64_t monitor_calls(void)
{
	return driver_counter("/sys/kernel/nsgx/monitor_calls");
}

static bool has_several_cpus(void)
{
	static long cpus;

	if (!cpus)
		cpus = sysconf(_SC_NPROCESSORS_ONLN);
	return cpus > 1;
}

double meter_nanoseconds(clockid_t clock)
{
	struct timespec time = { 0 };

	clock_gettime(clock, &time);
	return time.tv_sec * 1e9 + time.tv_nsec;
}

/* The sum lags by up to a tick for each thread that is running, unless that one's clock is read. */
double meter_process_nanoseconds(void)
{
	DIR *threads = opendir("/proc/self/task");

	if (!threads)
		err(2, "cannot list this process's threads");
	// cppcheck-suppress readdirCalled ; no other thread has this stream
	for (struct dirent *thread; (thread = readdir(threads));)
		meter_nanoseconds(CLOCK_OF_THREAD(atoi(thread->d_name)));
	closedir(threads);
	return meter_nanoseconds(CLOCK_PROCESS_CPUTIME_ID);
}

/* What takes system calls to read, and so is read outside the span that the rest covers. */
static void ask_linux(struct reading *now)
{
	if (kind() == CYCLES)
		now->round_trips = monitor_calls();
	if (has_several_cpus())
		now->hand_overs = driver_counter("/sys/kernel/nsgx/handed_over");
	if (meter_spare) {
		now->cpu_nanoseconds = meter_process_nanoseconds();
		now->nanoseconds = meter_nanoseconds(CLOCK_MONOTONIC);
	}
}

static uint64_t cycles(void)
{
	_mm_lfence();
	return __rdtsc();
}

static inline void ask_emulator(struct reading *now, uint64_t call)
{
	struct answer answer = call_emulator(call, 0);

	now->round_trips = answer.rax;
	now->other_exits = answer.rcx;
	now->instructions = answer.rdx;
	now->vmpl0_instructions = answer.rsi;
}

static inline void ask_machine(struct reading *now)
{
	if (kind() == CYCLES)
		now->cycles = cycles();
	else
		ask_emulator(now, METER_READ);
}

struct reading meter_read_own(void)
{
	struct reading now = { 0 };

	if (kind() != CYCLES)
		ask_emulator(&now, METER_OWN);
	return now;
}

struct reading meter_read(void)
{
	struct reading now = { 0 };

	ask_linux(&now);
	ask_machine(&now);
	return now;
}

/* It does not sleep: an idle guest's clock follows a busy host's, and two ticks can become one. */
struct reading meter_read_at_rest(void)
{
	double end = meter_nanoseconds(CLOCK_MONOTONIC) + 2.5 * SLICE_NANOSECONDS;

	while (meter_nanoseconds(CLOCK_MONOTONIC) < end)
		sched_yield();
	return meter_read();
}

struct reading meter_less(struct reading now, struct reading start)
{
	return (struct reading){
		now.round_trips - start.round_trips,
		now.other_exits - start.other_exits,
		now.hand_overs - start.hand_overs,
		now.instructions - start.instructions,
		now.vmpl0_instructions - start.vmpl0_instructions,
		now.cycles - start.cycles,
		now.nanoseconds - start.nanoseconds,
		now.cpu_nanoseconds - start.cpu_nanoseconds,
	};
}

struct reading meter_since(struct reading start)
{
	struct reading now = { 0 };

	ask_machine(&now);
	ask_linux(&now);
	return meter_less(now, start);
}

void meter_add(struct reading *sum, struct reading part)
{
	sum->round_trips += part.round_trips;
	sum->other_exits += part.other_exits;
	sum->hand_overs += part.hand_overs;
	sum->instructions += part.instructions;
	sum->vmpl0_instructions += part.vmpl0_instructions;
	sum->cycles += part.cycles;
	sum->nanoseconds += part.nanoseconds;
	sum->cpu_nanoseconds += part.cpu_nanoseconds;
}

static uint64_t total_of(const char *name)
{
	struct emulator_counter counter;

	for (uint64_t index = 0; (counter = emulator_counter(index)).name[0]; index++)
		if (!strcmp(counter.name, name))
			return counter.total;
	errx(2, "the emulator has no counter %s", name);
}

static struct watched {
	uint64_t exceptions, cr3_writes;
} watched_before;

static struct watched watched(void)
{
	return (struct watched){ total_of("watched.exceptions") + total_of("vc"),
				 total_of("watched.cr3_writes") };
}

void meter_watch(void)
{
	if (kind() != INSTRUCTIONS)
		return;
	watched_before = watched();
	call_emulator(METER_WATCH, true);
}

void report_watched(double operations, const char *name)
{
	struct watched now;

	if (kind() != INSTRUCTIONS)
		return;
	call_emulator(METER_WATCH, false);
	now = watched();
	report_number((now.exceptions - watched_before.exceptions) / operations, "%s.exceptions", name);
	report_number((now.cr3_writes - watched_before.cr3_writes) / operations, "%s.cr3_writes", name);
}

void report_cost(struct reading cost, double operations, const char *name, ...)
{
	char whole[128];
	va_list arguments;

	va_start(arguments, name);
	vsnprintf(whole, sizeof(whole), name, arguments);
	va_end(arguments);
	report_number(cost.round_trips / operations, "%s.round_trips", whole);
	if (has_several_cpus())
		report_number(cost.hand_overs / operations, "%s.hand_overs", whole);
	if (cost.nanoseconds)
		report_number((double)cost.cpu_nanoseconds / cost.nanoseconds, "%s.busy_cpus", whole);
	if (kind() == CYCLES)
		report_number(cost.cycles / operations, "%s.cycles", whole);
	else
		report_number(cost.other_exits / operations, "%s.other_exits", whole);
	if (kind() == INSTRUCTIONS) {
		report_number(cost.instructions / operations, "%s.instructions", whole);
		report_number(cost.vmpl0_instructions / operations, "%s.vmpl0_instructions", whole);
	}
}

/* Stdout is buffered until the program ends, so that no I/O runs beside a later measurement. */
__attribute__((constructor)) static void buffer_output(void)
{
	static char buffer[1 << 20];

	setvbuf(stdout, buffer, _IOFBF, sizeof(buffer));
}

void report_number(double number, const char *name, ...)
{
	va_list arguments;

	if (meter_spare)
		fputs("spare.", stdout);
	va_start(arguments, name);
	vprintf(name, arguments);
	va_end(arguments);
	printf(" %.9g\n", number);
}
