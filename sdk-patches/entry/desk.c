/* Each thread that calls often gets a desk, where enter.S posts its calls for a resident. */
#include <errno.h>
#include <pthread.h>
#include <stddef.h>
#include <sys/mman.h>

#include "entry.h"
#include "uapi/nsgx.h"

struct caller {
	struct nsgx_desk *desk;
	unsigned long calls;
};

_Static_assert(offsetof(struct caller, desk) == CALLER_DESK, "CALLER_DESK");
_Static_assert(offsetof(struct caller, calls) == CALLER_CALLS, "CALLER_CALLS");

__thread struct caller nsgx_caller __attribute__((tls_model("initial-exec")));
static pthread_key_t key;
static bool has_key;

/* The driver may still hold the page, so it must go back to Linux and not to another use. */
static void unmap_desk(void *desk)
{
	nsgx_caller.desk = NULL;
	munmap(desk, sizeof(struct nsgx_desk));
}

static __attribute__((constructor)) void create_key(void)
{
	has_key = !pthread_key_create(&key, unmap_desk);
}

/* Threads may outlive a library that this is part of. */
static __attribute__((destructor)) void delete_key(void)
{
	if (__atomic_exchange_n(&has_key, false, __ATOMIC_RELAXED))
		pthread_key_delete(key);
}

/* A thread that gets none goes on by ioctl. */
void nsgx_make_desk(void)
{
	int saved_errno = errno;
	struct nsgx_desk *desk;

	// cppcheck-suppress invalidFunctionArg ; an anonymous mapping has no file
	desk = mmap(NULL, sizeof(*desk), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (desk != MAP_FAILED) {
		if (has_key && !madvise(desk, sizeof(*desk), MADV_WIPEONFORK) &&
		    !pthread_setspecific(key, desk))
			nsgx_caller.desk = desk;
		else
			munmap(desk, sizeof(*desk));
	}
	errno = saved_errno;
}
