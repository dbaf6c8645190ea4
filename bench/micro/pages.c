/* Changing an enclave's pages. Each step must work in full. */
#include "micro.h"

void accept_pages(struct enclave *enclave, char *start, size_t pages, u64 flags)
{
	EQUAL(CALL(enclave, OP_ACCEPT, start, pages, flags), 0);
}

void grow(struct enclave *enclave, char *start, size_t pages)
{
	accept_pages(enclave, start, pages, SECINFO_DATA | SECINFO_PENDING);
}

void restrict_to_reading(struct enclave *enclave, char *start, size_t pages)
{
	struct sgx_enclave_restrict_permissions params = {
		start - enclave->base, pages * PAGE, SECINFO_R, 0, 0,
	};

	REQUIRE(!ioctl(enclave->fd, SGX_IOC_ENCLAVE_RESTRICT_PERMISSIONS, &params));
	EQUAL(params.count, pages * PAGE);
}

void retype(struct enclave *enclave, char *start, size_t pages, u64 type)
{
	struct sgx_enclave_modify_types params = { start - enclave->base, pages * PAGE, type >> 8, 0, 0 };

	REQUIRE(!ioctl(enclave->fd, SGX_IOC_ENCLAVE_MODIFY_TYPES, &params));
	EQUAL(params.count, pages * PAGE);
}

void remove_pages(struct enclave *enclave, char *start, size_t pages)
{
	struct sgx_enclave_remove_pages params = { start - enclave->base, pages * PAGE, 0 };

	REQUIRE(!ioctl(enclave->fd, SGX_IOC_ENCLAVE_REMOVE_PAGES, &params));
	EQUAL(params.count, pages * PAGE);
}

void trim(struct enclave *enclave, char *start, size_t pages)
{
	retype(enclave, start, pages, SECINFO_TRIM);
	accept_pages(enclave, start, pages, SECINFO_TRIM | SECINFO_MODIFIED);
	remove_pages(enclave, start, pages);
}
