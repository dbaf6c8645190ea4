/* Finds Intel's library of the same name, and passes on the calls that are only Intel's. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "verify.h"

#define NAME "libsgx_dcap_quoteverify.so.1"

static void *intel;

/* A copy of this library would pass every call on to itself. */
static void try_path(const char *path)
{
	if (intel)
		return;
	intel = dlopen(path, RTLD_NOW | RTLD_LOCAL);
	if (intel && dlsym(intel, "nsgx_verify")) {
		dlclose(intel);
		intel = NULL;
	}
}

static void find_intel(void)
{
	const char *given = secure_getenv("NSGX_INTEL_QUOTEVERIFY");

	if (given && *given) {
		try_path(given);
		return;
	}
	try_path("/usr/lib/x86_64-linux-gnu/" NAME);
	try_path("/usr/lib64/" NAME);
}

void *intel_function(const char *name)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, find_intel);
	return intel ? dlsym(intel, name) : NULL;
}

ql_error intel_is_missing(const char *name)
{
	fprintf(stderr, "nsgx: this call of %s needs Intel's " NAME "; install it, or give its path "
		"in NSGX_INTEL_QUOTEVERIFY\n", name);
	return QL_PLATFORM_LIB_UNAVAILABLE;
}

/* Every argument is an integer or a pointer, and so travels as one word. */
#define WORDS_1(type) type a
#define WORDS_2(type) WORDS_1(type), type b
#define WORDS_3(type) WORDS_2(type), type c
#define WORDS_4(type) WORDS_3(type), type d
#define WORDS_6(type) WORDS_4(type), type e, type f
#define WORDS_7(type) WORDS_6(type), type g
#define WORDS_8(type) WORDS_7(type), type h
#define WORDS_9(type) WORDS_8(type), type i

#define PASS_ON(name, words) \
	EXPORT ql_error name(words(uintptr_t)) { return ASK_INTEL(name, words()); }

/* A setting has no effect on evidence, so it succeeds where there is nobody to tell. */
#define SETTING(name, words) \
	EXPORT ql_error name(words(uintptr_t)) { return INTEL(name) ? INTEL(name)(words()) : QL_SUCCESS; }

SETTING(sgx_qv_set_enclave_load_policy, WORDS_1)
SETTING(sgx_qae_set_enclave_load_policy, WORDS_1)
SETTING(sgx_qv_set_path, WORDS_2)

PASS_ON(sgx_qv_get_qve_identity, WORDS_6)
PASS_ON(sgx_qv_free_qve_identity, WORDS_3)
PASS_ON(tdx_qv_get_quote_supplemental_data_size, WORDS_1)
PASS_ON(tee_free_verify_quote_qvt, WORDS_2)
PASS_ON(tee_appraise_verification_token, WORDS_7)
PASS_ON(tee_free_appraisal_token, WORDS_1)
PASS_ON(tee_authenticate_appraisal_result, WORDS_3)
PASS_ON(tee_authenticate_appraisal_result_ex, WORDS_8)
PASS_ON(tee_authenticate_policy_owner, WORDS_9)
