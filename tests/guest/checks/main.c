/*
 * checks PREFIX...   runs the checks whose names start so, and prints "ok NAME" or "FAILED NAME"
 * checks --hold      leaves a process behind that has an enclave of 2 MiB, by its mapping alone
 * checks --page MIB  fills and checks an enclave of that size for ever
 * checks --debuggee  is what enclave.gdb runs
 *
 * With BESIDE_OTHERS=1, a check need not leave the EPC empty.
 */
#include <libgen.h>

#include "check.h"

#define TIMEOUT_SECONDS 300

extern const struct check __start_checks[], __stop_checks[];

static void nothing_is_left(void)
{
	char tainted[32];
	const long oops = 1 << 7, warning = 1 << 9;

	AWAIT(counter("enclaves") == 0);
	EQUAL(counter("epc_used_pages"), 0);
	EQUAL(counter("epc_valid_pages"), 0);
	read_text("/proc/sys/kernel/tainted", tainted, sizeof(tainted));
	EQUAL(atol(tainted) & (oops | warning), 0);
}

static bool passes(void (*run)(void))
{
	pid_t child = fork();
	int status;

	REQUIRE(child >= 0);
	if (!child) {
		setpgid(0, 0);
		alarm(TIMEOUT_SECONDS);
		run();
		_exit(0);
	}
	status = reap(child);
	if (status < 0)
		note("died of %s", strsignal(-status));
	if (status)
		kill(-child, SIGKILL);
	return !status;
}

static int hold(void)
{
	struct enclave *enclave = load((struct options){ .heap_pages = 2 * MIB / PAGE });

	CALL(enclave, OP_FILL, enclave->heap, 2 * MIB / PAGE, 1);
	REQUIRE(!close(enclave->fd) && !close(nsgx_device));
	REQUIRE(!daemon(true, false));
	return pause();
}

static int page(size_t pages)
{
	struct enclave *enclave = load((struct options){ .heap_pages = pages });

	for (u64 round = 1;; round++) {
		CALL(enclave, OP_FILL, enclave->heap, pages, round);
		EQUAL(CALL(enclave, OP_VERIFY, enclave->heap, pages, round), 0);
	}
}

int main(int count, char **arguments)
{
	bool all_passed = true;

	setvbuf(stdout, NULL, _IOLBF, 0);
	failures_fd = STDOUT_FILENO;
	/* What the checks load and run lies beside this program. */
	REQUIRE(!chdir(dirname(realpath("/proc/self/exe", NULL))));
	loader_init();
	if (count == 2 && !strcmp(arguments[1], "--debuggee"))
		return debuggee();
	if (count == 2 && !strcmp(arguments[1], "--hold"))
		return hold();
	if (count == 3 && !strcmp(arguments[1], "--page"))
		return page(atol(arguments[2]) * MIB / PAGE);

	for (int i = 1; i < count; i++) {
		bool found = false;

		for (const struct check *check = __start_checks; check != __stop_checks; check++) {
			double start = now();
			bool passed;

			if (strncmp(check->name, arguments[i], strlen(arguments[i])))
				continue;
			passed = passes(check->run) && (setting("BESIDE_OTHERS", 0) || passes(nothing_is_left));
			printf("%s %s (%.1f s)\n", passed ? "ok" : "FAILED", check->name, now() - start);
			all_passed &= passed;
			found = true;
		}
		if (!found)
			fail(__FILE__, __LINE__, "no check's name starts with %s", arguments[i]);
	}
	return !all_passed;
}
