/* apps [--quick] [--spare] [GROUP]...: runs these groups of benchmarks, or all. See meter.h for the output. */
#include "harness.h"

static const struct {
	const char *name;
	void (*run)(void);
} groups[] = {
	{ "calls", bench_calls }, { "syscalls", bench_syscalls }, { "compute", bench_compute },
	{ "memory", bench_memory }, { "first_touch", bench_first_touch }, { "hashjoin", bench_hashjoin },
	{ "sqlite", bench_sqlite }, { "tls", bench_tls }, { "http", bench_http },
	{ "sweeps", bench_sweeps }, { "sealing", bench_sealing }, { "attestation", bench_attestation },
	{ "switchless", bench_switchless },
};

static bool quick;

u64 scaled(u64 count)
{
	return quick ? count / 256 + 1 : count;
}

static void run_group(const char *name)
{
	for (size_t i = 0; i < COUNT(groups); i++)
		if (!strcmp(name, groups[i].name)) {
			groups[i].run();
			return;
		}
	fprintf(stderr, "usage: apps [--quick] [--spare] [GROUP]...\nThere is no group '%s'. There are:", name);
	for (size_t i = 0; i < COUNT(groups); i++)
		fprintf(stderr, " %s", groups[i].name);
	fprintf(stderr, "\n");
	exit(2);
}

int main(int count, char **arguments)
{
	int first = 1;

	first += quick = first < count && !strcmp(arguments[first], "--quick");
	first += meter_spare = first < count && !strcmp(arguments[first], "--spare");
	loader_init();
	for (int i = first; i < count; i++)
		run_group(arguments[i]);
	for (size_t i = 0; count == first && i < COUNT(groups); i++)
		groups[i].run();
	return 0;
}
