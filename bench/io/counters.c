#include <stdio.h>

#include "../meter/emulator.h"
#include "io.h"

void print_counters(void)
{
	struct emulator_counter counter;

	for (uint64_t index = 0; (counter = emulator_counter(index)).name[0]; index++)
		printf("%s %lu\n", counter.name, counter.total);
}
