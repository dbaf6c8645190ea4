/* The numbers of Intel's DCAP interface that our drop-in libraries use. */
#ifndef DCAP_H
#define DCAP_H

#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

/* quote3_error_t */
typedef enum {
	QL_SUCCESS = 0,
	QL_UNEXPECTED = 0xe001,
	QL_INVALID_PARAMETER = 0xe002,
	QL_UNSUPPORTED_LOADING_POLICY = 0xe00c,
	QL_PLATFORM_LIB_UNAVAILABLE = 0xe00e,
	QL_INVALID_REPORT = 0xe015,
	QL_NO_QUOTE_COLLATERAL_DATA = 0xe01b,
	QL_QUOTE_FORMAT_UNSUPPORTED = 0xe01d,
	QL_QEIDENTITY_MISMATCH = 0xe026,
	QL_TCB_OUT_OF_DATE = 0xe027,
	QL_UNABLE_TO_GET_COLLATERAL = 0xe034,
	QL_UNSUPPORTED_MODE = 0xe03e,
	QL_NO_DEVICE = 0xe03f,
	QL_SERVICE_UNAVAILABLE = 0xe040,
	QL_SUPPLEMENTAL_DATA_VERSION_NOT_SUPPORTED = 0xe064,
	QL_CONFIG_INVALID = 0xe067,
} ql_error;

#endif
