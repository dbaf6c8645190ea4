/* What the parts of libsgx_dcap_quoteverify.so.1 share. */
#ifndef VERIFY_H
#define VERIFY_H

#include <nsgx_verify.h>

#include "dcap.h"

/* A verifier with the configured policy and certificates, or NULL after saying why not. */
nsgx_verifier *configured_verifier(void);

/*
 * These three are in libnsgx_verify, for this library alone.
 *
 * Whether this thread's last evidence was trusted, or failed only advisories. If so, this fills
 * Intel's supplemental data, unless that is NULL.
 */
bool nsgx_dcap_describe(uint8_t *supplement, size_t size);
/* Whether the policy allows what a quote from an Intel machine claims. It checks no signature. */
nsgx_status nsgx_dcap_admit_intel(const nsgx_verifier *verifier, const void *quote, size_t size);
nsgx_status nsgx_dcap_fmspc(const void *evidence, size_t size, uint8_t fmspc[6]);

/* A function of Intel's library, or NULL if it is not installed or lacks it. */
void *intel_function(const char *name);
/* Says that Intel's library is needed for this call. */
ql_error intel_is_missing(const char *name);

/* Intel's function of the same name and type as ours. */
#define INTEL(name) ((__typeof__(&name))intel_function(#name))
/* Calls it, or fails. */
#define ASK_INTEL(name, ...) (INTEL(name) ? INTEL(name)(__VA_ARGS__) : intel_is_missing(#name))

#endif
