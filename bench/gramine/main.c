/*
 * Programs in the stock Gramine whose prefix is $GRAMINE, beside the same ones native.
 *
 * usage: gramine [--quick] {redis=SIDE | SIZE-LOADING}...
 */
#include <libgen.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "gramine.h"

bool quick;
char *gramine_sgx;

pid_t spawn(char *const arguments[], int input, int output)
{
	posix_spawn_file_actions_t actions;
	pid_t process;

	CHECK(!posix_spawn_file_actions_init(&actions));
	CHECK(!posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO));
	CHECK(!posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO));
	CHECK(!posix_spawnp(&process, arguments[0], &actions, NULL, arguments, environ));
	posix_spawn_file_actions_destroy(&actions);
	return process;
}

void finish(pid_t process)
{
	int status;

	CHECK(waitpid(process, &status, 0) == process && !status);
	CHECK(shell("until grep -qx 0 /sys/kernel/nsgx/enclaves; do sleep 0.1; done"));
}

bool shell(const char *command, ...)
{
	va_list arguments;
	char whole[256];

	va_start(arguments, command);
	vsnprintf(whole, sizeof(whole), command, arguments);
	va_end(arguments);
	return !system(whole);
}

int main(int argc, char **argv)
{
	const char *prefix = getenv("GRAMINE");

	if (!prefix)
		errx(2, "GRAMINE should name Gramine's prefix");
	CHECK(asprintf(&gramine_sgx, "%s/bin/gramine-sgx", prefix) > 0);
	CHECK(!chdir(dirname(argv[0])));
	for (int i = 1; i < argc; i++) {
		if (!strcmp(argv[i], "--quick"))
			quick = true;
		else if (!strncmp(argv[i], "redis=", 6))
			bench_redis(argv[i] + 6);
		else
			bench_start(argv[i]);
	}
	return 0;
}
