/*
 * A relying party in C. It prints what the libraries return.
 *
 *   verify sgx|tee|qve QUOTE [TIME]            Intel's calls, with the drop-in library
 *   verify nsgx QUOTE POLICY ROOT REPORT_DATA  those of nsgx_verify.h
 *
 * With INTEL it is instead a stand-in for Intel's library.
 */
#include <nsgx_verify.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

struct supplement {
	uint16_t major_version;
	uint32_t size;
	uint8_t *data;
};

int sgx_qv_set_enclave_load_policy(int policy);
int sgx_qv_get_quote_supplemental_data_size(uint32_t *size);
int sgx_qv_verify_quote(const void *quote, uint32_t size, const void *collateral, time_t date,
			uint32_t *expired, uint32_t *result, void *qve_report,
			uint32_t supplement_size, uint8_t *supplement);
int tee_get_supplemental_data_version_and_size(const void *quote, uint32_t size, uint32_t *version,
					       uint32_t *data_size);
int tee_qv_get_collateral(const void *quote, uint32_t size, uint8_t **collateral, uint32_t *length);
int tee_qv_free_collateral(uint8_t *collateral);
int tee_verify_quote(const void *quote, uint32_t size, const uint8_t *collateral, time_t date,
		     uint32_t *expired, uint32_t *result, void *qve_report,
		     struct supplement *supplement);

#ifdef INTEL
int sgx_qv_get_quote_supplemental_data_size(uint32_t *size)
{
	*size = 600;
	return 0;
}

int sgx_qv_verify_quote(const void *quote, uint32_t size, const void *collateral, time_t date,
			uint32_t *expired, uint32_t *result, void *qve_report,
			uint32_t supplement_size, uint8_t *supplement)
{
	printf("Intel got %u bytes of type %d at %ld\n", size, ((uint8_t *)quote)[2], date);
	*expired = 0;
	*result = 0xa007;
	*supplement = 9;
	return collateral || qve_report || supplement_size != 600;
}
#else
#include "file.h"

static int use_nsgx(const struct file *quote, char **arguments)
{
	nsgx_verifier *verifier = nsgx_verifier_new();
	static struct file policy, root;
	nsgx_enclave enclave = { 0 };
	nsgx_status status;

	load(&policy, arguments[0]);
	load(&root, arguments[1]);
	if (nsgx_verify(verifier, quote->data, quote->size, NULL, 0, NULL) != NSGX_BAD_POLICY ||
	    nsgx_verify(NULL, quote->data, quote->size, NULL, 0, NULL) != NSGX_UNREADABLE ||
	    nsgx_add_certificates(verifier, NULL, 1) != NSGX_UNREADABLE ||
	    nsgx_add_crl(verifier, root.data, root.size) != NSGX_UNREADABLE ||
	    nsgx_set_time(verifier, INT64_MAX) != NSGX_UNREADABLE)
		return 1;
	status = nsgx_set_policy(verifier, policy.data, policy.size) ?:
		 nsgx_add_trust_root(verifier, root.data, root.size) ?:
		 nsgx_verify(verifier, quote->data, quote->size, arguments[2], strlen(arguments[2]), &enclave);
	printf("status %d svn %d xfrm %d data '%.64s' ", status, enclave.isv_svn, (int)enclave.xfrm,
	       enclave.report_data);
	for (size_t i = 0; i < sizeof(enclave.mrenclave); i++)
		printf("%02x", enclave.mrenclave[i]);
	printf(" %s\n", status ? nsgx_error() : "");
	if (!status && nsgx_verify(verifier, quote->data, quote->size, NULL, 32, NULL) != NSGX_UNREADABLE)
		return 1;
	nsgx_verifier_free(verifier);
	return 0;
}

int main(int count, char **arguments)
{
	static uint8_t data[1024], qve_report[1024];
	struct supplement supplement = { 0, 0, data };
	uint32_t expired = 7, result = 7, version, size;
	static struct file quote;
	uint8_t *collateral;
	time_t date;
	int error;

	load(&quote, arguments[2]);
	if (!strcmp(arguments[1], "nsgx"))
		return use_nsgx(&quote, arguments + 3);
	date = count > 3 ? atol(arguments[3]) : time(NULL);
	if (!strcmp(arguments[1], "tee"))
		error = tee_get_supplemental_data_version_and_size(quote.data, quote.size, &version,
								   &supplement.size) ?:
			tee_qv_get_collateral(quote.data, quote.size, &collateral, &size) ?:
			tee_verify_quote(quote.data, quote.size, collateral, date, &expired, &result, NULL,
					 &supplement) ?:
			tee_qv_free_collateral(collateral);
	else
		error = sgx_qv_set_enclave_load_policy(0) ?:
			sgx_qv_get_quote_supplemental_data_size(&size) ?:
			sgx_qv_verify_quote(quote.data, quote.size, NULL, date, &expired, &result,
					    strcmp(arguments[1], "qve") ? NULL : qve_report, size, data);
	printf("error %x result %x expired %u supplement %u\n", error, result, expired, data[0]);
	return 0;
}
#endif
