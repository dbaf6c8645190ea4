#ifndef IO_H
#define IO_H

#include <err.h>

#define MUST(condition) ((condition) ? (void)0 : err(1, "%s:%d: %s", __FILE__, __LINE__, #condition))

/* plain.c: does for the plain VM what nsgx's own init does. */
void set_up_plain_vm(void);
/* counters.c: prints a line "NAME NUMBER" for each of the emulator's counters. */
void print_counters(void);

#endif
