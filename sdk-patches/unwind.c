/*
 * Rust's library refers to libgcc's unwinder, which many images lack. A panic can't pass through a C
 * function and so ends the process in any case. With these it does so at once, and has no backtrace.
 */
#include <stdlib.h>

#define END_OF_STACK 5

int _Unwind_Backtrace(void)
{
	return END_OF_STACK;
}

int _Unwind_RaiseException(void)
{
	abort();
}

#define NEVER_REACHED(name) int _Unwind_##name(void) __attribute__((alias("_Unwind_RaiseException")))
NEVER_REACHED(DeleteException);
NEVER_REACHED(GetDataRelBase);
NEVER_REACHED(GetIP);
NEVER_REACHED(GetIPInfo);
NEVER_REACHED(GetLanguageSpecificData);
NEVER_REACHED(GetRegionStart);
NEVER_REACHED(GetTextRelBase);
NEVER_REACHED(Resume);
NEVER_REACHED(SetGR);
NEVER_REACHED(SetIP);
