/* The start of a program, up to its main(), and its fork(), up to the child's first output. */
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "gramine.h"

struct costs {
	struct reading start, fork;
};

static void await(int output, char wanted)
{
	char byte;

	CHECK(read(output, &byte, 1) == 1 && byte == wanted);
}

static struct costs run_forker(char *const arguments[])
{
	int input[2], output[2];
	struct reading before;
	struct costs costs;
	pid_t forker;

	CHECK(!pipe2(input, O_CLOEXEC) && !pipe2(output, O_CLOEXEC));
	before = meter_read_at_rest();
	forker = spawn(arguments, input[0], output[1]);
	close(input[0]);
	close(output[1]);
	await(output[0], 's');
	costs.start = meter_since(before);

	before = meter_read_at_rest();
	CHECK(write(input[1], "", 1) == 1);
	await(output[0], 'f');
	costs.fork = meter_since(before);

	finish(forker);
	close(input[1]);
	close(output[0]);
	return costs;
}

static void report(struct costs costs, const char *enclave, const char *side)
{
	report_cost(costs.start, 1, "gramine.start.%s.%s", enclave, side);
	report_cost(costs.fork, 1, "gramine.fork.%s.%s", enclave, side);
}

void bench_start(const char *enclave)
{
	static bool files_are_cached;
	char name[64], *native[] = { "./forker", NULL }, *inside[] = { gramine_sgx, name, NULL };

	snprintf(name, sizeof(name), "forker-%s", enclave);
	if (!files_are_cached && !quick) {
		run_forker(inside);
		run_forker(native);
		files_are_cached = true;
	}
	report(run_forker(native), enclave, "native");
	report(run_forker(inside), enclave, "enclave");
}
