/*
 * Redis under redis-benchmark, on the loopback. The server has two vCPUs, one of them spare. The
 * client has the third, and what that one counts is left out, as if it were another machine.
 */
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "gramine.h"

#define CLIENT_CPU 2
#define CLIENTS 50
#define REQUESTS (quick ? 200 : 10000)
/* After a server's start, the driver may keep residents away for 100 ms. This takes longer. */
#define WARM_UP (quick ? CLIENTS : 2000)
#define OPTIONS "--bind", "127.0.0.1", "--save", ""

static void keep_to_cpus(int first, int last)
{
	cpu_set_t cpus;

	CPU_ZERO(&cpus);
	for (int cpu = first; cpu <= last; cpu++)
		CPU_SET(cpu, &cpus);
	CHECK(!sched_setaffinity(0, sizeof(cpus), &cpus));
}

static pid_t start_server(char *const arguments[])
{
	int null = open("/dev/null", O_RDWR | O_CLOEXEC);
	pid_t server;

	CHECK(null >= 0);
	keep_to_cpus(0, CLIENT_CPU - 1);
	server = spawn(arguments, null, null);
	keep_to_cpus(CLIENT_CPU, CLIENT_CPU);
	close(null);
	while (!shell("redis-cli ping 2>&1 | grep -qx PONG")) {
		CHECK(!waitpid(server, NULL, WNOHANG));
		sleep(1);
	}
	return server;
}

static void ask(const char *command, int requests)
{
	CHECK(shell("redis-benchmark -q -t %s -c %d -n %d >/dev/null", command, CLIENTS, requests));
}

/* The CPU time of the server's main thread, which makes the calls. */
static double callers_nanoseconds(pid_t server)
{
	char path[64];
	double spent;
	FILE *file;

	sprintf(path, "/proc/%d/schedstat", server);
	CHECK((file = fopen(path, "re")) && fscanf(file, "%lf", &spent) == 1);
	fclose(file);
	return spent;
}

static void measure(pid_t server, const char *command, const char *side)
{
	struct reading start, client, cost;
	double calling, cpu_time;
	clockid_t clock;

	CHECK(!clock_getcpuclockid(server, &clock));
	CHECK(shell("redis-cli config resetstat >/dev/null"));

	start = meter_read_at_rest();
	client = meter_read_own();
	calling = -callers_nanoseconds(server);
	cpu_time = -meter_nanoseconds(clock);
	ask(command, REQUESTS);
	cpu_time += meter_nanoseconds(clock);
	calling += callers_nanoseconds(server);
	client = meter_less(meter_read_own(), client);
	cost = meter_since(start);

	CHECK(shell("redis-cli info commandstats | grep -q '^cmdstat_%s:calls=%d,.*failed_calls=0'",
		    command, REQUESTS));
	report_cost(cost, REQUESTS, "gramine.with_client.%s.%s", command, side);
	cost = meter_less(cost, client);
	/* The cost leaves out the time that the server waits for the client, so this must too. */
	cost.nanoseconds = calling;
	cost.cpu_nanoseconds = cpu_time;
	report_cost(cost, REQUESTS, "gramine.redis.%s.%s", command, side);
}

void bench_redis(const char *side)
{
	char *native[] = { "redis-server", OPTIONS, NULL };
	char *inside[] = { gramine_sgx, "redis-256m-edmm", OPTIONS, NULL };
	bool is_native = !strcmp(side, "native");
	pid_t server;

	CHECK(is_native || shell("echo %s >/sys/module/nsgx/parameters/residents", side));
	server = start_server(is_native ? native : inside);
	ask("set", WARM_UP);
	measure(server, "set", side);
	measure(server, "get", side);
	CHECK(shell("redis-cli shutdown"));
	finish(server);
}
