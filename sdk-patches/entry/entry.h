/* The fast entry, and the numbers that enter.S needs of others' headers. layout.c checks those. */
#ifndef ENTRY_H
#define ENTRY_H

/* struct sgx_enclave_run */
#define RUN_TCS 0
#define RUN_FUNCTION 8
#define RUN_VECTOR 12
#define RUN_ERROR_CODE 14
#define RUN_ADDRESS 16
#define RUN_HANDLER 24
#define RUN_RESERVED 40
#define RUN_SIZE 256

/* struct nsgx_enter_at_desk */
#define ENTER_RAX 0
#define ENTER_RCX 8
#define ENTER_RDX 16
#define ENTER_RSI 24
#define ENTER_RDI 32
#define ENTER_R11 40
#define ENTER_RIP 48
#define ENTER_FIXUP 56
#define ENTER_DESK 64
#define ENTER_START 72
#define ENTER_END 80
#define ENTER_SIZE 88

/* struct nsgx_desk */
#define DESK_EXIT 160
#define DESK_STATE 256
#define DESK_TCS 264
#define DESK_PATIENCE 272
#define STATE_EMPTY 0
#define STATE_POSTED 1
#define STATE_DONE 3

/* desk.c's struct caller */
#define CALLER_DESK 0
#define CALLER_CALLS 8
/* A thread gets its desk at this call. */
#define CALLS_FOR_A_DESK 16

#define ENTER_REQUEST 0x4058A482
#define DEVICE "/dev/nsgx"
/* O_RDWR | O_CLOEXEC */
#define DEVICE_FLAGS 02000002

#ifndef __ASSEMBLER__
#include <stdbool.h>

/* A vdso_sgx_enter_enclave_t. It may be called only if the next returns true. */
__attribute__((visibility("hidden"))) void nsgx_enter_enclave(void);
bool nsgx_has_fast_entry(void);
void nsgx_make_desk(void);
#endif

#endif
