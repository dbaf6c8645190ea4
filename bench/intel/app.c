/*
 * An empty ECALL and OCALL through Intel's SDK. KIND names the build, and ENCLAVE its enclave.
 *
 * usage: PROGRAM [ecall|ocall] [switchless] [--spare] [--quick]
 */
#include <err.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#include <sgx_urts.h>
#include <sgx_uswitchless.h>

#include "calls_u.h"
#include "meter.h"

#define CHECK(condition) ((condition) ? (void)0 : errx(1, "failed: %s", #condition))

/* Enough to fault in every page that a call uses, and to wake a worker. */
#define WARM_UP 100

static long calls = 10000, ocalls;
static bool switchless;
/* The calls that a switchless worker has served, as of its exit. */
static uint64_t served;

void ocall_empty(void)
{
	ocalls++;
}

void ocall_by_worker(void)
{
	ocalls++;
}

static void must(sgx_status_t status)
{
	if (status != SGX_SUCCESS)
		errx(1, "the SDK returned %#x", status);
}

static long counter(const char *path)
{
	FILE *file = fopen(path, "re");
	long value = 0;

	if (!file || fscanf(file, "%ld", &value) != 1)
		err(1, "cannot read %s", path);
	fclose(file);
	return value;
}

static long fast_entries(void)
{
	return counter("/sys/kernel/nsgx/ioctl_entries") + counter("/sys/kernel/nsgx/posted_entries");
}

static void worker_exits(sgx_uswitchless_worker_type_t type, sgx_uswitchless_worker_event_t event,
			 const sgx_uswitchless_worker_stats_t *stats)
{
	(void)type, (void)event;
	served = stats->processed;
}

/* It has one worker at most, so that the caller and the worker each have a vCPU. */
static sgx_enclave_id_t load(bool for_ecalls)
{
	sgx_uswitchless_config_t config = {
		.num_tworkers = for_ecalls,
		.num_uworkers = !for_ecalls,
		.callback_func[SGX_USWITCHLESS_WORKER_EVENT_EXIT] = worker_exits,
	};
	const void *features[32] = {
		[SGX_CREATE_ENCLAVE_EX_SWITCHLESS_BIT_IDX] = switchless ? &config : NULL,
	};
	sgx_enclave_id_t enclave;

	must(sgx_create_enclave_ex(ENCLAVE, 1, NULL, NULL, &enclave, NULL,
				   switchless ? SGX_CREATE_ENCLAVE_EX_SWITCHLESS : 0, features));
	return enclave;
}

static struct reading run_ecalls(sgx_enclave_id_t enclave, long count)
{
	sgx_status_t (*ecall)(sgx_enclave_id_t) = switchless ? ecall_by_worker : ecall_empty;
	struct reading start, cost;
	long before, after;

	must(ecalls_counted(enclave, &before));
	start = meter_read();
	for (long i = 0; i < count; i++)
		must(ecall(enclave));
	cost = meter_since(start);
	must(ecalls_counted(enclave, &after));
	CHECK(after - before == count);
	return cost;
}

/* The cost includes the one ECALL around them all. */
static struct reading run_ocalls(sgx_enclave_id_t enclave, long count)
{
	long before = ocalls, done = 0;
	struct reading cost, start = meter_read();

	must((switchless ? make_switchless_ocalls : make_ocalls)(enclave, &done, count));
	cost = meter_since(start);
	CHECK(done == count && ocalls - before == count);
	return cost;
}

static void measure(const char *name, struct reading (*run)(sgx_enclave_id_t, long))
{
	const char *kind = switchless ? "switchless" : KIND;
	sgx_enclave_id_t enclave = load(run == run_ecalls);
	long exits, fast;

	run(enclave, WARM_UP);
	exits = -counter("/sys/kernel/nsgx/eexits");
	fast = -fast_entries();
	report_cost(run(enclave, calls), calls, "sdk.%s.%s", kind, name);
	exits += counter("/sys/kernel/nsgx/eexits");
	fast += fast_entries();
	served = 0;
	must(sgx_destroy_enclave(enclave));

	/* The calls went the way that their name says. */
	if (switchless) {
		/* The SDK makes an ordinary call when the worker is slow to answer. */
		CHECK(served > 0);
		report_number(1 - (double)served / (WARM_UP + calls), "sdk.%s.%s.fallbacks", kind,
			      name);
	} else {
		CHECK(strcmp(KIND, "simulation") ? exits >= calls : exits == 0);
		CHECK(strcmp(KIND, "patched") ? fast == 0 : fast >= calls);
	}
}

int main(int argc, char **argv)
{
	const char *only = NULL;

	for (int i = 1; i < argc; i++) {
		if (!strcmp(argv[i], "ecall") || !strcmp(argv[i], "ocall"))
			only = argv[i];
		else if (!strcmp(argv[i], "switchless"))
			switchless = true;
		else if (!strcmp(argv[i], "--spare"))
			meter_spare = true;
		else if (!strcmp(argv[i], "--quick"))
			calls = 100;
		else
			errx(2, "usage: %s [ecall|ocall] [switchless] [--spare] [--quick]", argv[0]);
	}
	if (!only || !strcmp(only, "ecall"))
		measure("ecall", run_ecalls);
	if (!only || !strcmp(only, "ocall"))
		measure("ocall", run_ocalls);
	return 0;
}
