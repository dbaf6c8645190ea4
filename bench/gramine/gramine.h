#ifndef GRAMINE_H
#define GRAMINE_H

#include <err.h>
#include <sys/types.h>

#include "meter.h"

#define CHECK(condition) ((condition) ? (void)0 : errx(1, "failed: %s", #condition))

extern bool quick;
/* The path of gramine-sgx. */
extern char *gramine_sgx;

/* Starts a program with these as its stdin and stdout. */
pid_t spawn(char *const arguments[], int input, int output);
/* Waits until it has succeeded, and no enclave is left. */
void finish(pid_t process);
/* Runs a shell's command, and returns whether that succeeded. */
bool shell(const char *command, ...) __attribute__((format(printf, 1, 2)));

/* A side is "native", or a mode of the residents. */
void bench_redis(const char *side);
/* An enclave is named SIZE-LOADING. */
void bench_start(const char *enclave);

#endif
