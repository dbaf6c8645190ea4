/*
 * libdcap_quoteprov.so: Open Enclave and EGo ask for no quote until they have loaded a library of
 * this name. Evidence carries its own certificates, so collateral is wanted only for Intel's quotes.
 * That comes from Intel's provider, if it is installed.
 */
#include <dlfcn.h>
#include <stddef.h>

#include "dcap.h"

#define INTELS "libdcap_quoteprov.so.1"

/* Calls Intel's function of the same name, or else gives `otherwise`. */
#define PASS_ON(otherwise, function, ...) ({ \
	void *library = dlopen(INTELS, RTLD_LAZY | RTLD_LOCAL); \
	__typeof__(function) *intels = library ? dlsym(library, #function) : NULL; \
	intels && intels != function ? intels(__VA_ARGS__) : (otherwise); \
})

EXPORT ql_error sgx_ql_get_quote_verification_collateral(const uint8_t *fmspc, uint16_t size,
							 const char *authority, void **collateral)
{
	return PASS_ON(QL_NO_QUOTE_COLLATERAL_DATA, sgx_ql_get_quote_verification_collateral, fmspc, size,
		       authority, collateral);
}

EXPORT ql_error sgx_ql_get_quote_verification_collateral_with_params(const uint8_t *fmspc,
	uint16_t size, const char *authority, const void *parameters, uint16_t parameters_size,
	void **collateral)
{
	return PASS_ON(QL_NO_QUOTE_COLLATERAL_DATA, sgx_ql_get_quote_verification_collateral_with_params,
		       fmspc, size, authority, parameters, parameters_size, collateral);
}

EXPORT ql_error sgx_ql_free_quote_verification_collateral(void *collateral)
{
	return PASS_ON(QL_SUCCESS, sgx_ql_free_quote_verification_collateral, collateral);
}

EXPORT ql_error sgx_ql_set_logging_callback(void (*logger)(int, const char *), int level)
{
	return PASS_ON(QL_SUCCESS, sgx_ql_set_logging_callback, logger, level);
}
