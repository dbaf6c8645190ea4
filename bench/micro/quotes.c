/* A quote by each route, from asking for the target to holding the evidence. EREPORT's call is included. */
#include <arpa/inet.h>
#include <dlfcn.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include "micro.h"
#include "quote/aesm.h"
#include "uapi/nsgx.h"

#define QUOTES SIZED(16, 1)
#define TARGET_SIZE 512
#define REPORT_SIZE 432
/* Evidence has the report's body after its header. */
#define HEADER_SIZE 48
#define BODY_SIZE 384

/* docs/running.md has the protocol. */
#define SERVICE_PORT 7439
enum operation { GET_TARGET_INFO = 1, GET_EVIDENCE };

static struct enclave *enclave;
static uint8_t target[TARGET_SIZE], report[REPORT_SIZE], evidence[8192];

static ql_error (*get_target_info)(void *target), (*get_quote_size)(uint32_t *size);
static ql_error (*get_quote)(const void *report, uint32_t size, uint8_t *quote);
static int kept_connection;

/* Each has other data. */
static void make_report(void)
{
	static u64 serial;
	struct request request = { .a = (u64)target, .b = (u64)report, .c = ++serial };

	call_on(enclave, 0, &request);
}

static void by_ioctl(void)
{
	struct nsgx_quote quote = {};

	strncpy((char *)target, "nsgx monitor quoting identity v1", sizeof(target));
	make_report();
	memcpy(quote.report, report, sizeof(report));
	REQUIRE(!ioctl(nsgx_device, NSGX_IOC_QUOTE, &quote));
	memcpy(evidence, quote.evidence, sizeof(quote.evidence));
}

static void by_library(void)
{
	uint32_t size;

	EQUAL(get_target_info(target), QL_SUCCESS);
	make_report();
	EQUAL(get_quote_size(&size), QL_SUCCESS);
	COMPARE(size, <=, sizeof(evidence));
	EQUAL(get_quote(report, size, evidence), QL_SUCCESS);
}

static void ask_aesm(enum aesm_call call, const struct field fields[2], void *result, size_t room)
{
	struct aesm_reply reply;

	EQUAL(aesm_call(call, fields, 2, &reply), QL_SUCCESS);
	COMPARE(reply.result.value, <=, room);
	memcpy(result, reply.result.bytes, reply.result.value);
}

/* Gramine's two requests, each on a new connection. */
static void by_aesm(void)
{
	const struct field want_key[] = { { 3, NULL, 1 }, { 4, NULL, 32 } };
	const struct field want_quote[] = { { 1, report, sizeof(report) }, { 4, NULL, sizeof(evidence) } };

	ask_aesm(AESM_INIT_QUOTE_EX, want_key, target, sizeof(target));
	make_report();
	ask_aesm(AESM_GET_QUOTE_EX, want_quote, evidence, sizeof(evidence));
}

static int connect_to_service(void)
{
	struct sockaddr_in address = {
		.sin_family = AF_INET, .sin_port = htons(SERVICE_PORT), .sin_addr = { htonl(INADDR_LOOPBACK) },
	};
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	REQUIRE(!connect(fd, (struct sockaddr *)&address, sizeof(address)));
	return fd;
}

static void ask_service(int fd, enum operation operation, size_t size, void *result, size_t room)
{
	struct {
		uint16_t version, code;
		uint32_t size;
	} header = { 1, operation, size };

	EQUAL(writev(fd, (struct iovec[]){ { &header, sizeof(header) }, { report, size } }, 2),
	      sizeof(header) + size);
	EQUAL(recv(fd, &header, sizeof(header), MSG_WAITALL), sizeof(header));
	EQUAL(header.code, 0);
	COMPARE(header.size, <=, room);
	EQUAL(recv(fd, result, header.size, MSG_WAITALL), header.size);
}

static void quote_on(int fd)
{
	ask_service(fd, GET_TARGET_INFO, 0, target, sizeof(target));
	make_report();
	ask_service(fd, GET_EVIDENCE, sizeof(report), evidence, sizeof(evidence));
}

static void by_service(void)
{
	int fd = connect_to_service();

	quote_on(fd);
	close(fd);
}

static void by_kept_connection(void)
{
	quote_on(kept_connection);
}

static struct reading quote_cost(void (*route)(void))
{
	struct reading cost;

	memset(target, 0, sizeof(target));
	cost = COST_AT_REST(route());
	EQUAL(memcmp(evidence + HEADER_SIZE, report, BODY_SIZE), 0);
	return cost;
}

static void measure_route(const char *name, void (*route)(void))
{
	struct reading sum = { 0 };

	route();
	for (int i = 0; i < QUOTES; i++)
		meter_add(&sum, quote_cost(route));
	report_cost(sum, QUOTES, "quote.%s", name);
}

static void *open_library(void)
{
	void *library = dlopen("libsgx_dcap_ql.so.1", RTLD_NOW);

	REQUIRE(library);
	REQUIRE(get_target_info = dlsym(library, "sgx_qe_get_target_info"));
	REQUIRE(get_quote_size = dlsym(library, "sgx_qe_get_quote_size"));
	REQUIRE(get_quote = dlsym(library, "sgx_qe_get_quote"));
	return library;
}

void bench_quotes(void)
{
	void *library = open_library();

	enclave = load_routine(copy_report, (struct options){});
	measure_route("ioctl", by_ioctl);
	/* If it is the VM's first, the service asks the host for its certificates. */
	report_cost(quote_cost(by_aesm), 1, "quote.first");
	measure_route("dcap_ql", by_library);
	measure_route("aesm", by_aesm);
	measure_route("service", by_service);
	kept_connection = connect_to_service();
	measure_route("service_kept", by_kept_connection);
	close(kept_connection);
	unload(enclave);
	dlclose(library);
}
