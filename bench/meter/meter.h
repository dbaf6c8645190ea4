/*
 * What a benchmark in the guest measures with. Each result is a line "NAME NUMBER" on stdout.
 *
 * NSGX_METER says what there is to read: "instructions" or "exits", as the emulator's switch
 * `meter` has it, or "cycles" on hardware.
 */
#ifndef METER_H
#define METER_H

#include <stdbool.h>
#include <stdint.h>
#include <time.h>

/* A vCPU is idle. Names then start with "spare.", and CPU time is read too. */
extern bool meter_spare;

/* Totals over the whole VM. What can't be read is zero. */
struct reading {
	uint64_t round_trips, other_exits, hand_overs;
	/* Those of both VMPLs, and those of VMPL0 alone: the monitor's and the enclaves'. */
	uint64_t instructions, vmpl0_instructions;
	uint64_t cycles;
	/* By the guest's clock: the time that has passed, and what this process's threads have used. */
	uint64_t nanoseconds, cpu_nanoseconds;
};

struct reading meter_read(void);
/*
 * The same, once the monitor's timer has stopped. That ticks up to twice after the last enclave has
 * left, and each tick is a round trip and some exits that are no cost of what comes next.
 */
struct reading meter_read_at_rest(void);
/* The counts of the caller's vCPU alone, which are zero on hardware. */
struct reading meter_read_own(void);
/* What has happened since `start`. */
struct reading meter_since(struct reading start);
struct reading meter_less(struct reading now, struct reading start);
void meter_add(struct reading *sum, struct reading part);

double meter_nanoseconds(clockid_t clock);
/* The CPU time of all threads, up to this moment. */
double meter_process_nanoseconds(void);

/*
 * Counts exceptions and writes to CR3 until report_watched() prints them, if the meter can. That
 * slows the guest, so nothing else is to be measured meanwhile.
 */
void meter_watch(void);
void report_watched(double operations, const char *name);

/* Prints NAME.round_trips and each other figure that was read, divided by `operations`. */
void report_cost(struct reading cost, double operations, const char *name, ...)
	__attribute__((format(printf, 3, 4)));
void report_number(double number, const char *name, ...) __attribute__((format(printf, 2, 3)));

#endif
