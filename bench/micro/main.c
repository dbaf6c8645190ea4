/*
 * micro GROUP...             benchmarks the driver and the monitor; runs.toml has each group's VM
 * micro --quick [GROUP...]   runs those groups, or all that are meant for this VM's number of
 *                            vCPUs, with tiny counts; give it --epc 2M
 */
#include <err.h>

#include "micro.h"

static void bench_spare_services(void)
{
	meter_spare = true;
	bench_exceptions();
	bench_threads();
	meter_spare = false;
}

static const struct check groups[] = {
	{ "meter", bench_meter },
	{ "fast_call", bench_fast_call },
	{ "calls", bench_calls },
	{ "touch", bench_touch },
	{ "load", bench_load },
	{ "load_lent", bench_load_lent },
	{ "create", bench_create },
	{ "leaves", bench_leaves },
	{ "edmm", bench_edmm },
	{ "evict", bench_evict },
	{ "evict_parallel", bench_evict_parallel },
	{ "demand", bench_demand },
	{ "scale", bench_scale },
	{ "many", bench_many },
	{ "wake", bench_wake },
	{ "quotes", bench_quotes },
	{ "exceptions", bench_exceptions },
	{ "threads", bench_threads },
}, groups_for_two[] = {
	{ "shared_meter", bench_shared_meter },
	{ "spare", bench_spare },
	{ "idle", bench_idle },
	{ "busy", bench_busy },
	{ "elapsed_single", bench_elapsed_single },
	{ "elapsed_parallel", bench_elapsed_parallel },
	{ "munmap", bench_munmap },
	{ "neighbour", bench_neighbour },
	{ "spare_services", bench_spare_services },
};

bool quick;

static uint64_t less(uint64_t whole, uint64_t part)
{
	return whole > part ? whole - part : 0;
}

struct reading beyond(struct reading whole, struct reading part)
{
	return (struct reading){
		.round_trips = less(whole.round_trips, part.round_trips),
		.other_exits = less(whole.other_exits, part.other_exits),
		.hand_overs = less(whole.hand_overs, part.hand_overs),
		.instructions = less(whole.instructions, part.instructions),
		.vmpl0_instructions = less(whole.vmpl0_instructions, part.vmpl0_instructions),
		.cycles = less(whole.cycles, part.cycles),
	};
}

void keep_least(struct reading *least, struct reading cost)
{
	if (cost.instructions < least->instructions || cost.cycles < least->cycles)
		*least = cost;
}

void free_of_cpu(void)
{
	cpu_set_t all;

	memset(&all, 0xff, sizeof(all));
	REQUIRE(!sched_setaffinity(0, sizeof(all), &all));
}

static bool has_two_cpus(void)
{
	return sysconf(_SC_NPROCESSORS_ONLN) == 2;
}

static const struct check *find_group(const char *name)
{
	for (size_t i = 0; i < COUNT(groups); i++)
		if (!strcmp(name, groups[i].name))
			return &groups[i];
	for (size_t i = 0; i < COUNT(groups_for_two); i++) {
		if (strcmp(name, groups_for_two[i].name))
			continue;
		if (!has_two_cpus())
			errx(2, "the group '%s' needs --cpus 2", name);
		return &groups_for_two[i];
	}
	errx(2, "there is no group '%s'; runs.toml has them all", name);
}

int main(int count, char **arguments)
{
	int named = 0;

	for (int i = 1; i < count; i++) {
		if (!strcmp(arguments[i], "--quick"))
			quick = true;
		else
			named += !!find_group(arguments[i]);
	}
	if (!named && !quick)
		errx(2, "usage: micro [--quick] GROUP...");
	loader_init();
	for (int i = 1; i < count; i++)
		if (strcmp(arguments[i], "--quick"))
			find_group(arguments[i])->run();
	for (size_t i = 0; !named && !has_two_cpus() && i < COUNT(groups); i++)
		groups[i].run();
	for (size_t i = 0; !named && has_two_cpus() && i < COUNT(groups_for_two); i++)
		groups_for_two[i].run();
	return 0;
}
