/*
 * A relying party in C that prints one fact to a line, for quotes that the tests make up.
 *
 *   relying-party sgx|tee|tdx|token|fmspc QUOTE TIME   one of Intel's calls, with the drop-in library
 *   relying-party snp REPORT TIME POLICY FOLDER        nsgx_verify_snp, and its verdict
 *
 * With INTEL it is instead a stand-in for Intel's library, which finds every quote genuine.
 */
#include <nsgx_verify.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* sgx_ql_qv_supplemental_t, laid out by the compiler. */
struct supplement {
	uint32_t version;
	time_t earliest_issue, latest_issue, earliest_expiration, tcb_date;
	uint32_t pck_crl_num, root_ca_crl_num, tcb_eval_ref_num;
	uint8_t root_key_id[48], ppid[16], cpusvn[16];
	uint16_t pce_svn, pce_id;
	uint32_t tee_type;
	uint8_t sgx_type, instance_id[16];
	int dynamic_platform, cached_keys, smt_enabled;
	char sa_list[320];
	time_t qe_dates[4];
	uint32_t qe_eval_ref_num, qe_status;
};

struct descriptor {
	uint16_t major_version;
	uint32_t size;
	struct supplement *data;
};

#define VERIFY(name, ...) \
	int name(const void *quote, uint32_t size, const void *collateral, time_t date, \
		 uint32_t *expired, uint32_t *result, void *qve_report, __VA_ARGS__)

#ifdef INTEL
#define GENUINE { puts("Intel was asked"); *expired = 0; *result = 0; return 0; }
#else
#define GENUINE ;
#endif

VERIFY(sgx_qv_verify_quote, uint32_t room, struct supplement *supplement) GENUINE
VERIFY(tdx_qv_verify_quote, uint32_t room, struct supplement *supplement) GENUINE
VERIFY(tee_verify_quote, struct descriptor *descriptor) GENUINE
int tee_verify_quote_qvt(const void *quote, uint32_t size, const void *collateral, void *qve_report,
			 const void *user_data, uint32_t *token_size, uint8_t **token);
int tee_get_fmspc_from_quote(const void *quote, uint32_t size, uint8_t *fmspc, uint32_t room);

#ifdef INTEL
int tee_verify_quote_qvt(const void *quote, uint32_t size, const void *collateral, void *qve_report,
			 const void *user_data, uint32_t *token_size, uint8_t **token)
{
	puts("Intel was asked");
	return 0;
}
#else
#include "file.h"

static void print_hex(const char *name, const uint8_t *bytes, size_t size)
{
	printf("%s ", name);
	for (size_t i = 0; i < size; i++)
		printf("%02x", bytes[i]);
	puts("");
}

static void print_supplement(const struct supplement *s)
{
	printf("dates %ld %ld %ld\ntcb_date %ld\n", s->earliest_issue, s->latest_issue,
	       s->earliest_expiration, s->tcb_date);
	printf("qe_expiration %ld\nsa_list [%s]\n", s->qe_dates[2], s->sa_list);
	printf("smt %d dynamic %d cached %d\n", s->smt_enabled, s->dynamic_platform, s->cached_keys);
	print_hex("root", s->root_key_id, sizeof(s->root_key_id));
	print_hex("ppid", s->ppid, sizeof(s->ppid));
	print_hex("cpusvn", s->cpusvn, sizeof(s->cpusvn));
}

static int verify_snp(const struct file *report, time_t date, char **arguments)
{
	nsgx_verifier *verifier = nsgx_verifier_new();
	static struct file policy;
	nsgx_status status;

	load(&policy, arguments[0]);
	status = nsgx_set_policy(verifier, policy.data, policy.size) ?:
		 nsgx_set_time(verifier, date) ?:
		 nsgx_add_certificate_folder(verifier, arguments[1]) ?:
		 nsgx_verify_snp(verifier, report->data, report->size, NULL, 0);
	puts(nsgx_verdict());
	nsgx_verifier_free(verifier);
	return status;
}

int main(int count, char **arguments)
{
	static struct supplement supplement;
	struct descriptor descriptor = { 0, sizeof(supplement), &supplement };
	uint32_t expired = 7, result = 7, size;
	static struct file quote;
	const char *call = arguments[1];
	uint8_t fmspc[6] = { 0 }, *token;
	time_t date = atol(arguments[3]);
	int error;

	load(&quote, arguments[2]);
	if (!strcmp(call, "snp"))
		return verify_snp(&quote, date, arguments + 4);
	if (!strcmp(call, "fmspc")) {
		error = tee_get_fmspc_from_quote(quote.data, quote.size, fmspc, sizeof(fmspc));
		print_hex("fmspc", fmspc, sizeof(fmspc));
	} else if (!strcmp(call, "token")) {
		error = tee_verify_quote_qvt(quote.data, quote.size, NULL, NULL, NULL, &size, &token);
	} else if (!strcmp(call, "tee")) {
		error = tee_verify_quote(quote.data, quote.size, NULL, date, &expired, &result, NULL,
					 &descriptor);
	} else {
		error = (strcmp(call, "tdx") ? sgx_qv_verify_quote : tdx_qv_verify_quote)(
			quote.data, quote.size, NULL, date, &expired, &result, NULL, sizeof(supplement),
			&supplement);
	}
	printf("error %x\nresult %x expired %u\n", error, result, expired);
	if (supplement.version)
		print_supplement(&supplement);
	return 0;
}
#endif
