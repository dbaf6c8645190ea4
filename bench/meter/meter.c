#include "meter.h"

#include <err.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <x86intrin.h>

/* The emulator's call: see emulator/model/src/host.rs. */
#define METER_READ 0x4e534d00
/* See monitor/kernel/src/host/apic.rs. */
#define SLICE_SECONDS 0.004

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

static uint64_t monitor_calls(void)
{
	FILE *file = fopen("/sys/kernel/nsgx/monitor_calls", "re");
	unsigned long calls = 0;

	if (!file || fscanf(file, "%lu", &calls) != 1)
		err(2, "cannot read the driver's counters");
	fclose(file);
	return calls;
}

static uint64_t cycles(void)
{
	_mm_lfence();
	return __rdtsc();
}

static struct reading ask_emulator(void)
{
	struct reading now = { 0 };

	__asm__ volatile("vmmcall"
			 : "=a"(now.round_trips), "=c"(now.other_exits), "=d"(now.instructions),
			   "=S"(now.vmpl0_instructions)
			 : "a"((uint64_t)METER_READ)
			 : "memory");
	return now;
}

/* On hardware, the slow counter is read outside the span that the cycles cover. */
struct reading meter_read(void)
{
	struct reading now = { 0 };

	if (kind() != CYCLES)
		return ask_emulator();
	now.round_trips = monitor_calls();
	now.cycles = cycles();
	return now;
}

static double seconds(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

/* It does not sleep: an idle guest's clock follows a busy host's, and two ticks can become one. */
struct reading meter_read_at_rest(void)
{
	for (double end = seconds() + 2.5 * SLICE_SECONDS; seconds() < end;)
		sched_yield();
	return meter_read();
}

struct reading meter_since(struct reading start)
{
	struct reading now = { 0 };

	if (kind() == CYCLES) {
		now.cycles = cycles();
		now.round_trips = monitor_calls();
	} else {
		now = ask_emulator();
	}
	return (struct reading){
		now.round_trips - start.round_trips,
		now.other_exits - start.other_exits,
		now.instructions - start.instructions,
		now.vmpl0_instructions - start.vmpl0_instructions,
		now.cycles - start.cycles,
	};
}

void meter_add(struct reading *sum, struct reading part)
{
	sum->round_trips += part.round_trips;
	sum->other_exits += part.other_exits;
	sum->instructions += part.instructions;
	sum->vmpl0_instructions += part.vmpl0_instructions;
	sum->cycles += part.cycles;
}

void report_cost(struct reading cost, double operations, const char *name, ...)
{
	char whole[128];
	va_list arguments;

	va_start(arguments, name);
	vsnprintf(whole, sizeof(whole), name, arguments);
	va_end(arguments);
	report_number(cost.round_trips / operations, "%s.round_trips", whole);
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

	va_start(arguments, name);
	vprintf(name, arguments);
	va_end(arguments);
	printf(" %.9g\n", number);
}
