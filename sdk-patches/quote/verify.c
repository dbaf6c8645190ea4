/*
 * libsgx_dcap_quoteverify.so.1: Intel's calls for verifying a quote. Evidence is checked against
 * the configured policy. Anything else goes to Intel's library, if that policy allows it.
 */
#include <stdio.h>
#include <time.h>

#include "verify.h"

/* sgx_ql_qv_result_t */
#define RESULT_OK 0
#define RESULT_OUT_OF_DATE 0xa002
#define RESULT_UNSPECIFIED 0xa006

/* sgx_ql_qv_supplemental_t, version 3.3 */
#define SUPPLEMENT_MAJOR 3
#define SUPPLEMENT_VERSION (3 << 16 | SUPPLEMENT_MAJOR)
#define SUPPLEMENT_SIZE 536

#define FMSPC_SIZE 6

/* tee_supp_data_descriptor_t */
struct supplement {
	uint16_t major_version;
	uint32_t size;
	uint8_t *data;
};

/* An empty sgx_ql_qve_collateral_t: evidence carries its own certificates. */
static _Alignas(8) uint8_t no_collateral[120];

static ql_error explain(nsgx_status status, const char *what)
{
	if (status != NSGX_OK)
		fprintf(stderr, "nsgx: the %s is not trusted: %s\n", what, nsgx_error());

	switch (status) {
	case NSGX_OK:
		return QL_SUCCESS;
	case NSGX_REFUSED:
		return QL_QEIDENTITY_MISMATCH;
	case NSGX_UNREADABLE:
		return QL_QUOTE_FORMAT_UNSUPPORTED;
	case NSGX_UNAVAILABLE:
		return QL_UNABLE_TO_GET_COLLATERAL;
	case NSGX_BAD_POLICY:
		return QL_CONFIG_INVALID;
	default:
		return QL_UNEXPECTED;
	}
}

/* It comes before Intel's library, so that no report or token is signed for a refused quote. */
static ql_error admit_intel(const uint8_t *quote, uint32_t size)
{
	nsgx_verifier *verifier = configured_verifier();
	nsgx_status status;

	if (!verifier)
		return QL_CONFIG_INVALID;
	status = nsgx_dcap_admit_intel(verifier, quote, size);
	nsgx_verifier_free(verifier);
	return explain(status, "quote");
}

/* Every call that says whether to trust a quote reaches Intel's library through this. */
#define ASK_INTEL_TO_VERIFY(name, quote, size, ...) \
	(admit_intel(quote, size) ?: ASK_INTEL(name, quote, size, __VA_ARGS__))

/* A refusal is an error too, for callers that look at only one of the two, or accept OUT_OF_DATE. */
static ql_error verify_evidence(const uint8_t *quote, uint32_t size, time_t date, uint32_t *expired,
				uint32_t *result, const void *qve_report, struct supplement supplement)
{
	nsgx_verifier *verifier;
	nsgx_status status;
	ql_error error;

	if (!expired || !result || date <= 0 || !supplement.data != !supplement.size ||
	    (supplement.data && supplement.size < sizeof(uint32_t)))
		return QL_INVALID_PARAMETER;
	if (supplement.major_version && supplement.major_version != SUPPLEMENT_MAJOR)
		return QL_SUPPLEMENTAL_DATA_VERSION_NOT_SUPPORTED;
	/* Only Intel's verification enclave could vouch for the result. */
	if (qve_report)
		return QL_UNSUPPORTED_MODE;
	verifier = configured_verifier();
	if (!verifier)
		return QL_CONFIG_INVALID;
	status = nsgx_set_time(verifier, date) ?: nsgx_verify_monitor(verifier, quote, size, NULL);
	nsgx_verifier_free(verifier);

	error = explain(status, "evidence");
	if ((status != NSGX_OK && status != NSGX_REFUSED) ||
	    !nsgx_dcap_describe(supplement.data, supplement.size))
		return error ?: QL_UNEXPECTED;
	*expired = 0;
	*result = error ? RESULT_OUT_OF_DATE : RESULT_OK;
	return error ? QL_TCB_OUT_OF_DATE : QL_SUCCESS;
}

static void assume_failure(uint32_t *expired, uint32_t *result)
{
	if (expired)
		*expired = 1;
	if (result)
		*result = RESULT_UNSPECIFIED;
}

EXPORT ql_error sgx_qv_verify_quote(const uint8_t *quote, uint32_t size, const void *collateral,
				    time_t date, uint32_t *expired, uint32_t *result,
				    void *qve_report, uint32_t supplement_size, uint8_t *supplement)
{
	assume_failure(expired, result);
	if (!quote)
		return QL_INVALID_PARAMETER;
	if (nsgx_is_evidence(quote, size))
		return verify_evidence(quote, size, date, expired, result, qve_report,
				       (struct supplement){ 0, supplement_size, supplement });
	return ASK_INTEL_TO_VERIFY(sgx_qv_verify_quote, quote, size, collateral, date, expired, result,
				   qve_report, supplement_size, supplement);
}

EXPORT ql_error tee_verify_quote(const uint8_t *quote, uint32_t size, const uint8_t *collateral,
				 time_t date, uint32_t *expired, uint32_t *result, void *qve_report,
				 struct supplement *supplement)
{
	assume_failure(expired, result);
	if (!quote)
		return QL_INVALID_PARAMETER;
	if (nsgx_is_evidence(quote, size))
		return verify_evidence(quote, size, date, expired, result, qve_report,
				       supplement ? *supplement : (struct supplement){ 0 });
	return ASK_INTEL_TO_VERIFY(tee_verify_quote, quote, size, collateral, date, expired, result,
				   qve_report, supplement);
}

EXPORT ql_error tdx_qv_verify_quote(const uint8_t *quote, uint32_t size, const void *collateral,
				    time_t date, uint32_t *expired, uint32_t *result,
				    void *qve_report, uint32_t supplement_size, uint8_t *supplement)
{
	assume_failure(expired, result);
	if (!quote)
		return QL_INVALID_PARAMETER;
	if (nsgx_is_evidence(quote, size))
		return QL_QUOTE_FORMAT_UNSUPPORTED;
	return ASK_INTEL_TO_VERIFY(tdx_qv_verify_quote, quote, size, collateral, date, expired, result,
				   qve_report, supplement_size, supplement);
}

EXPORT ql_error tee_verify_quote_qvt(const uint8_t *quote, uint32_t size, const void *collateral,
				     void *qve_report, const uint8_t *user_data, uint32_t *token_size,
				     uint8_t **token)
{
	if (!quote)
		return QL_INVALID_PARAMETER;
	/* Only Intel's library makes its tokens. */
	if (nsgx_is_evidence(quote, size))
		return QL_UNSUPPORTED_MODE;
	return ASK_INTEL_TO_VERIFY(tee_verify_quote_qvt, quote, size, collateral, qve_report, user_data,
				   token_size, token);
}

EXPORT ql_error tee_get_fmspc_from_quote(const uint8_t *quote, uint32_t size, uint8_t *fmspc,
					 uint32_t fmspc_size)
{
	if (!quote || !fmspc || fmspc_size < FMSPC_SIZE)
		return QL_INVALID_PARAMETER;
	if (!nsgx_is_evidence(quote, size))
		return ASK_INTEL(tee_get_fmspc_from_quote, quote, size, fmspc, fmspc_size);
	return nsgx_dcap_fmspc(quote, size, fmspc) == NSGX_OK ? QL_SUCCESS : QL_QUOTE_FORMAT_UNSUPPORTED;
}

/* The buffer may be for either kind of quote, and only Intel's library insists on a size. */
EXPORT ql_error sgx_qv_get_quote_supplemental_data_size(uint32_t *size)
{
	if (!size)
		return QL_INVALID_PARAMETER;
	if (INTEL(sgx_qv_get_quote_supplemental_data_size))
		return INTEL(sgx_qv_get_quote_supplemental_data_size)(size);
	*size = SUPPLEMENT_SIZE;
	return QL_SUCCESS;
}

EXPORT ql_error tee_get_supplemental_data_version_and_size(const uint8_t *quote, uint32_t size,
							   uint32_t *version, uint32_t *data_size)
{
	if (!quote || (!version && !data_size))
		return QL_INVALID_PARAMETER;
	if (!nsgx_is_evidence(quote, size))
		return ASK_INTEL(tee_get_supplemental_data_version_and_size, quote, size, version,
				 data_size);
	if (version)
		*version = SUPPLEMENT_VERSION;
	if (data_size)
		*data_size = SUPPLEMENT_SIZE;
	return QL_SUCCESS;
}

EXPORT ql_error tee_qv_get_collateral(const uint8_t *quote, uint32_t size, uint8_t **collateral,
				      uint32_t *collateral_size)
{
	if (!quote || !collateral || !collateral_size)
		return QL_INVALID_PARAMETER;
	if (!nsgx_is_evidence(quote, size))
		return ASK_INTEL(tee_qv_get_collateral, quote, size, collateral, collateral_size);
	*collateral = no_collateral;
	*collateral_size = sizeof(no_collateral);
	return QL_SUCCESS;
}

EXPORT ql_error tee_qv_free_collateral(uint8_t *collateral)
{
	if (!collateral)
		return QL_INVALID_PARAMETER;
	return collateral == no_collateral ? QL_SUCCESS : ASK_INTEL(tee_qv_free_collateral, collateral);
}
