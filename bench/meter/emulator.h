/* The emulator's calls: see emulator/model/src/host.rs. */
#ifndef EMULATOR_H
#define EMULATOR_H

#include <stdint.h>

#define METER_READ 0x4e534d00
#define METER_COUNTER 0x4e534d01
#define METER_WATCH 0x4e534d02
#define METER_OWN 0x4e534d03

struct answer {
	uint64_t rax, rcx, rdx, rsi;
};

static inline struct answer call_emulator(uint64_t call, uint64_t argument)
{
	struct answer answer;

	__asm__ volatile("vmmcall"
			 : "=a"(answer.rax), "=c"(answer.rcx), "=d"(answer.rdx), "=S"(answer.rsi)
			 : "a"(call), "c"(argument)
			 : "memory");
	return answer;
}

struct emulator_counter {
	uint64_t total;
	/* Empty past the last. */
	union {
		uint64_t words[4];
		char name[32];
	};
};

static inline struct emulator_counter emulator_counter(uint64_t index)
{
	struct answer answer = call_emulator(METER_COUNTER, index);

	return (struct emulator_counter){ answer.rax, { { answer.rcx, answer.rdx, answer.rsi } } };
}

#endif
