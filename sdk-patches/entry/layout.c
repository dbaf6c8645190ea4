/* Holds entry.h to the headers whose numbers it repeats. */
#include <asm/sgx.h>
#include <fcntl.h>
#include <stddef.h>

#include "entry.h"
#include "uapi/nsgx.h"

#define AT(type, field, offset) _Static_assert(offsetof(struct type, field) == offset, #field)
AT(sgx_enclave_run, tcs, RUN_TCS);
AT(sgx_enclave_run, function, RUN_FUNCTION);
AT(sgx_enclave_run, exception_vector, RUN_VECTOR);
AT(sgx_enclave_run, exception_error_code, RUN_ERROR_CODE);
AT(sgx_enclave_run, exception_addr, RUN_ADDRESS);
AT(sgx_enclave_run, user_handler, RUN_HANDLER);
AT(sgx_enclave_run, reserved, RUN_RESERVED);
AT(nsgx_enter_at_desk, enter.rax, ENTER_RAX);
AT(nsgx_enter_at_desk, enter.rcx, ENTER_RCX);
AT(nsgx_enter_at_desk, enter.rdx, ENTER_RDX);
AT(nsgx_enter_at_desk, enter.rsi, ENTER_RSI);
AT(nsgx_enter_at_desk, enter.rdi, ENTER_RDI);
AT(nsgx_enter_at_desk, enter.r11, ENTER_R11);
AT(nsgx_enter_at_desk, enter.rip, ENTER_RIP);
AT(nsgx_enter_at_desk, enter.fixup, ENTER_FIXUP);
AT(nsgx_enter_at_desk, desk, ENTER_DESK);
AT(nsgx_enter_at_desk, start, ENTER_START);
AT(nsgx_enter_at_desk, end, ENTER_END);
AT(nsgx_desk, exit, DESK_EXIT);
AT(nsgx_desk, state, DESK_STATE);
AT(nsgx_desk, tcs, DESK_TCS);
AT(nsgx_desk, patience, DESK_PATIENCE);
_Static_assert(NSGX_DESK_EMPTY == STATE_EMPTY, "STATE_EMPTY");
_Static_assert(NSGX_DESK_POSTED == STATE_POSTED, "STATE_POSTED");
_Static_assert(NSGX_DESK_DONE == STATE_DONE, "STATE_DONE");
_Static_assert(sizeof(struct sgx_enclave_run) == RUN_SIZE, "RUN_SIZE");
_Static_assert(sizeof(struct nsgx_enter_at_desk) == ENTER_SIZE, "ENTER_SIZE");
_Static_assert(NSGX_IOC_ENTER_AT_DESK == ENTER_REQUEST, "ENTER_REQUEST");
_Static_assert((O_RDWR | O_CLOEXEC) == DEVICE_FLAGS, "DEVICE_FLAGS");
