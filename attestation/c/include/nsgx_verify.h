/*
 * Verifies nsgx evidence from C. Link with -lnsgx_verify.
 *
 * Set a verifier up on one thread; after that, any number of threads may verify with it at once.
 * Files are passed as their contents, which are copied. Nothing here uses the network.
 *
 * In an enclave of Intel's SDK, link with -lnsgx_tverify instead. That has no clock, and its policy
 * needs not-before. It lacks nsgx_add_certificate_folder and nsgx_verdict, and the text of nsgx_error
 * has at most 511 bytes and lasts at most until the ECALL ends.
 */
#ifndef NSGX_VERIFY_H
#define NSGX_VERIFY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Only NSGX_OK means trusted. Later versions may add failures. */
typedef enum {
	NSGX_OK = 0,
	NSGX_REFUSED = 1,	/* a check failed, or the platform is known to be broken */
	NSGX_UNREADABLE = 2,	/* a file or an argument is malformed */
	NSGX_UNAVAILABLE = 3,	/* a certificate or a revocation list is missing */
	NSGX_BAD_POLICY = 4,	/* the policy is missing or malformed, or proves nothing */
} nsgx_status;

typedef struct nsgx_verifier nsgx_verifier;

/* What trusted evidence says of its enclave. */
typedef struct {
	uint8_t mrenclave[32], mrsigner[32], report_data[64];
	uint64_t attributes, xfrm;
	uint16_t isv_prod_id, isv_svn;
	uint32_t miscselect;
} nsgx_enclave;

/* It trusts AMD's roots, and has no policy yet. Never NULL. */
nsgx_verifier *nsgx_verifier_new(void);
void nsgx_verifier_free(nsgx_verifier *verifier);

/* The policy in TOML, as for `nsgx verify --policy`. After a failure the verifier has none. */
nsgx_status nsgx_set_policy(nsgx_verifier *verifier, const void *file, size_t size);
/* As --certs, --crl, --trust-root and --advisories. A trust root replaces AMD's. */
nsgx_status nsgx_add_certificates(nsgx_verifier *verifier, const void *file, size_t size);
nsgx_status nsgx_add_crl(nsgx_verifier *verifier, const void *file, size_t size);
nsgx_status nsgx_add_trust_root(nsgx_verifier *verifier, const void *file, size_t size);
nsgx_status nsgx_add_advisories(nsgx_verifier *verifier, const void *file, size_t size);
/* As --certs with a folder. */
nsgx_status nsgx_add_certificate_folder(nsgx_verifier *verifier, const char *path);
/*
 * As --at: judges certificates at this many seconds after 1970, and not by the clock. If the policy's
 * not-before is later, that holds.
 */
nsgx_status nsgx_set_time(nsgx_verifier *verifier, int64_t seconds);

/*
 * Does what `nsgx verify` does. The report data, of at most 64 bytes, replaces the policy's unless
 * it is NULL. `enclave` may be NULL; it is filled only if the result is NSGX_OK.
 */
nsgx_status nsgx_verify(const nsgx_verifier *verifier, const void *evidence, size_t size,
			const void *report_data, size_t report_data_size, nsgx_enclave *enclave);

/*
 * The same for raw evidence and a policy that need not name an enclave or report data. All that it
 * does state must hold. As with Intel's verifier, THE CALLER MUST THEN CHECK the enclave's identity
 * and report data: anybody's enclave passes.
 */
nsgx_status nsgx_verify_monitor(const nsgx_verifier *verifier, const void *evidence, size_t size,
				nsgx_enclave *enclave);

/* Does what `nsgx verify-snp` does, for a bare report. The report data is as for nsgx_verify. */
nsgx_status nsgx_verify_snp(const nsgx_verifier *verifier, const void *report, size_t size,
			    const void *report_data, size_t report_data_size);

/* Whether a quote claims to be nsgx evidence and not Intel's. This verifies nothing. */
bool nsgx_is_evidence(const void *quote, size_t size);

/* Why this thread's last call failed. The text lasts until its next failure. */
const char *nsgx_error(void);

/*
 * This thread's last verdict, as `nsgx verify --json` prints it: the claims, each check, the date of
 * the advisories and those that were waived. It is "" before the first, and lasts until the next.
 */
const char *nsgx_verdict(void);

#ifdef __cplusplus
}
#endif

#endif
