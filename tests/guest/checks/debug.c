/* Debuggers reach debug enclaves, and no others. */
#include <sys/ptrace.h>
#include <sys/user.h>

#include "check.h"

static int own_memory(void)
{
	return open("/proc/self/mem", O_RDWR);
}

CHECK(debug, proc_mem_reads_and_writes_a_debug_enclave)
{
	struct enclave *enclave = load((struct options){ .attributes = ATTRIBUTE_DEBUG, .heap_pages = 3 });
	static char inside[3 * PAGE], outside[3 * PAGE];
	const char text[] = "across a page, and not aligned";
	size_t at = PAGE - 11;
	int fd = own_memory();

	CALL(enclave, OP_FILL, enclave->heap, 3, 1);
	CALL(enclave, OP_COPY, inside, enclave->heap, sizeof(inside));
	EQUAL(pread(fd, outside, sizeof(outside) - 5, (off_t)enclave->heap + 3), sizeof(outside) - 5);
	EQUAL(memcmp(outside, inside + 3, sizeof(outside) - 5), 0);

	EQUAL(pwrite(fd, text, sizeof(text), (off_t)enclave->heap + at), sizeof(text));
	memcpy(inside + at, text, sizeof(text));
	CALL(enclave, OP_COPY, outside, enclave->heap, sizeof(outside));
	EQUAL(memcmp(outside, inside, sizeof(outside)), 0);
}

/* A stopped child that will make this request with a bare ENCLU. */
static pid_t traced(struct enclave *enclave, struct request request)
{
	pid_t child = fork();
	int status;

	if (!child) {
		REQUIRE(!ptrace(PTRACE_TRACEME, 0, NULL, NULL));
		raise(SIGSTOP);
		enter_directly(&request, LEAF_EENTER, tcs_of(enclave, 0));
		_exit(request.result);
	}
	REQUIRE(waitpid(child, &status, 0) == child && WIFSTOPPED(status));
	return child;
}

/* Returns RIP after the next SIGTRAP. */
static const char *run_to_trap(pid_t child, int how)
{
	struct user_regs_struct registers;
	int status;

	REQUIRE(!ptrace(how, child, NULL, NULL));
	REQUIRE(waitpid(child, &status, 0) == child && WIFSTOPPED(status));
	EQUAL(WSTOPSIG(status), SIGTRAP);
	REQUIRE(!ptrace(PTRACE_GETREGS, child, NULL, &registers));
	return (char *)registers.rip;
}

static void step_to_enclu(pid_t child)
{
	while (run_to_trap(child, PTRACE_SINGLESTEP) != direct_enclu)
		;
}

static void exits_with(pid_t child, int status)
{
	REQUIRE(!ptrace(PTRACE_CONT, child, NULL, NULL));
	EQUAL(reap(child), status);
}

CHECK(debug, production_enclave_refuses_reads_writes_and_steps)
{
	struct enclave *enclave = load((struct options){});
	pid_t child = traced(enclave, REQUEST(OP_INCREMENT, 6));
	u64 word = 1;

	REFUSED(pread(own_memory(), &word, 8, (off_t)enclave->scratch), EIO);
	REFUSED(pwrite(own_memory(), &word, 8, (off_t)enclave->scratch), EIO);
	REFUSED(ptrace(PTRACE_PEEKDATA, child, enclave->scratch, NULL), EIO);
	REFUSED(ptrace(PTRACE_POKEDATA, child, tcs_of(enclave, 0) + TCS_FLAGS, DBGOPTIN), EIO);
	/* The whole enclave is one step. */
	step_to_enclu(child);
	EQUAL(run_to_trap(child, PTRACE_SINGLESTEP), direct_enclu + 3);
	exits_with(child, 7);
}

CHECK(debug, enclave_that_opts_in_is_single_stepped)
{
	struct enclave *enclave = load((struct options){ .attributes = ATTRIBUTE_DEBUG });
	pid_t child = traced(enclave, REQUEST(OP_INCREMENT, 6));
	char *tcs = tcs_of(enclave, 0);
	long steps = 0, last = -1;

	REQUIRE(!ptrace(PTRACE_POKEDATA, child, tcs + TCS_FLAGS, DBGOPTIN));
	step_to_enclu(child);
	while (run_to_trap(child, PTRACE_SINGLESTEP) == direct_enclu) {
		long rip = ptrace(PTRACE_PEEKDATA, child, &first_ssa_tail(tcs)->rip, NULL);

		COMPARE(rip, !=, last);
		REQUIRE((u64)rip - (u64)enclave->base < DATA_OFFSET);
		last = rip;
		steps++;
	}
	COMPARE(steps, >, 20);
	exits_with(child, 7);
}

/* gdb stops here to learn where the enclave is. */
static __attribute__((noipa)) void enclave_ready(char *base, u64 *tcs, struct ssa_tail *ssa)
{
	(void)base, (void)tcs, (void)ssa;
}

int debuggee(void)
{
	struct enclave *enclave = load((struct options){ .attributes = ATTRIBUTE_DEBUG });
	struct request request = REQUEST(OP_DEBUGGEE, 14);
	char *tcs = tcs_of(enclave, 0);

	enclave_ready(enclave->base, (u64 *)tcs, first_ssa_tail(tcs));
	enter_directly(&request, LEAF_EENTER, tcs);
	printf("the enclave returned %lu\n", request.result);
	return 0;
}

CHECK(debug, gdb_stops_at_a_breakpoint_and_reads_a_variable)
{
	static char output[8192];
	FILE *gdb;

	REQUIRE(gdb = popen("gdb -q -nx -batch -x enclave.gdb ./checks 2>&1 </dev/null", "r"));
	REQUIRE(fread(output, 1, sizeof(output) - 1, gdb));
	if (pclose(gdb) || !strstr(output, "stop_here in section .text") ||
	    !strstr(output, "watched is 42") || !strstr(output, "the enclave returned 43"))
		fail(__FILE__, __LINE__, "gdb said:\n%s", output);
}
