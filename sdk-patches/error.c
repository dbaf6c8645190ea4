/* nsgx_error for the verifier in an enclave, where Rust has no variables of a thread's own. */
#include <nsgx_verify.h>

static __thread char error[512];

void nsgx_keep_error(const char *text, size_t size)
{
	if (size >= sizeof(error))
		size = sizeof(error) - 1;
	__builtin_memcpy(error, text, size);
	error[size] = '\0';
}

const char *nsgx_error(void)
{
	return error;
}
