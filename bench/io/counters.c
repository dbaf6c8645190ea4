#include <stdint.h>
#include <stdio.h>

#include "io.h"

/* The emulator's call: see emulator/model/src/host.rs. */
#define METER_COUNTER 0x4e534d01

void print_counters(void)
{
	for (uint64_t index = 0;; index++) {
		uint64_t value, name[3];

		__asm__ volatile("vmmcall"
				 : "=a"(value), "=c"(name[0]), "=d"(name[1]), "=S"(name[2])
				 : "a"((uint64_t)METER_COUNTER), "c"(index));
		if (!name[0])
			return;
		printf("%.24s %lu\n", (char *)name, value);
	}
}
