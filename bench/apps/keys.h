/* The buffers of the calls that seal and attest. */
#ifndef KEYS_H
#define KEYS_H

#include <stdint.h>

struct blob {
	uint8_t cpu_svn[16], key_id[32], tag[16], bytes[];
};

/* REPORT in Intel's manual. */
struct report {
	uint8_t cpu_svn[16];
	uint32_t miscselect;
	uint8_t reserved[28], attributes[16], mrenclave[32], rest[224], data[64], key_id[32], mac[16];
};

/* An answer replaces the report with one for its author, over the same data. */
enum attest_step { CHECK_REPORT = 1, ANSWER_REPORT = 2 };

#endif
