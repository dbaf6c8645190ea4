/* SGX2, where Linux's selftests leave off. */
#include "check.h"

#define NEW_PAGE (SECINFO_DATA | SECINFO_PENDING)
#define PAGE_NOT_MODIFIABLE 20

static int trim(struct enclave *enclave, char *start, size_t pages,
		struct sgx_enclave_modify_types *params)
{
	*params = (struct sgx_enclave_modify_types){
		start - enclave->base, pages * PAGE, SECINFO_TRIM >> 8, 0, 0,
	};
	return ioctl(enclave->fd, SGX_IOC_ENCLAVE_MODIFY_TYPES, params);
}

CHECK(dynamic, trimmed_pages_are_freed_and_come_back_zeroed)
{
	struct enclave *enclave = load((struct options){ .size = 2 * MIB });
	char *area = enclave->spare;
	struct sgx_enclave_remove_pages removal = { area - enclave->base, 200 * PAGE, 0 };
	struct sgx_enclave_modify_types params;
	long used = counter("epc_valid_pages");

	EQUAL(CALL(enclave, OP_ACCEPT, area, 200, NEW_PAGE), 0);
	CALL(enclave, OP_FILL, area, 200, 1);
	REQUIRE(!trim(enclave, area, 200, &params));
	EQUAL(counter("epc_valid_pages"), used + 200);

	/* Removal stops at the first page that the enclave has not given up. */
	EQUAL(CALL(enclave, OP_ACCEPT, area, 150, SECINFO_TRIM | SECINFO_MODIFIED), 0);
	REFUSED(ioctl(enclave->fd, SGX_IOC_ENCLAVE_REMOVE_PAGES, &removal), EPERM);
	EQUAL(removal.count, 150 * PAGE);
	EQUAL(counter("epc_valid_pages"), used + 50);

	EQUAL(CALL(enclave, OP_ACCEPT, area, 1, NEW_PAGE), 0);
	EQUAL(CALL(enclave, OP_READ, area), 0);
}

CHECK(dynamic, ioctl_reports_the_leafs_error_and_its_progress)
{
	struct enclave *enclave = load((struct options){ .heap_pages = 2, .size = MIB });
	struct sgx_enclave_modify_types params;

	/* A read from outside adds a page too, and it stays pending. */
	EQUAL(*(volatile u64 *)enclave->spare, -1);
	REFUSED(trim(enclave, enclave->heap, 3, &params), EFAULT);
	EQUAL(params.result, PAGE_NOT_MODIFIABLE);
	EQUAL(params.count, 2 * PAGE);
	EQUAL(CALL(enclave, OP_ACCEPT, enclave->heap, 2, SECINFO_TRIM | SECINFO_MODIFIED), 0);

	REFUSED(trim(enclave, enclave->spare + PAGE, 1, &params), EFAULT);
	EQUAL(params.result, 0);
	REFUSED(trim(enclave, enclave->heap, 1, &params), EINVAL);
	REFUSED(trim(enclave, enclave->base + enclave->size, 1, &params), EINVAL);
}

/* Accepts pages one by one, up or down, and returns how many faults that took. */
static long faults_to_grow(struct enclave *enclave, char *first, long step, long pages)
{
	long before = counter("aex_page_fault");

	for (long i = 0; i < pages; i++)
		EQUAL(CALL(enclave, OP_ACCEPT, first + i * step, 1, NEW_PAGE), 0);
	return counter("aex_page_fault") - before;
}

CHECK(dynamic, only_growth_in_order_is_ahead_of_its_faults)
{
	struct enclave *enclave = load((struct options){ .size = 8 * MIB });
	struct sgx_enclave_modify_types params;
	char *area = enclave->spare;
	struct sgx_enclave_remove_pages removal = { area - enclave->base, 200 * PAGE, 0 };
	long used = counter("epc_valid_pages");

	for (int i = 0; i < 10; i++)
		faults_to_grow(enclave, area + (1000 + 10 * i) * PAGE, PAGE, 7);
	EQUAL(counter("epc_valid_pages"), used + 70);

	COMPARE(faults_to_grow(enclave, area + 500 * PAGE, -PAGE, 100), <, 20);
	COMPARE(faults_to_grow(enclave, area, PAGE, 200), <, 20);
	COMPARE(counter("epc_valid_pages"), <=, used + 370 + 64);

	/* Removed pages keep their PTEs, so their faults come another way. */
	REQUIRE(!trim(enclave, area, 200, &params));
	EQUAL(CALL(enclave, OP_ACCEPT, area, 200, SECINFO_TRIM | SECINFO_MODIFIED), 0);
	REQUIRE(!ioctl(enclave->fd, SGX_IOC_ENCLAVE_REMOVE_PAGES, &removal));
	EQUAL(counter("epc_valid_pages"), used + 170);
	COMPARE(faults_to_grow(enclave, area, PAGE, 200), <, 20);
}

CHECK(dynamic, pages_that_are_added_ahead_behave_as_absent_ones)
{
	struct enclave *enclave = load((struct options){ .size = MIB });
	char *next = enclave->spare + 10 * PAGE;
	struct sgx_enclave_remove_pages removal = { next - enclave->base, PAGE, 0 };
	struct sgx_enclave_modify_types params;
	long used = counter("epc_valid_pages");

	faults_to_grow(enclave, enclave->spare, PAGE, 10);
	COMPARE(counter("epc_valid_pages"), >, used + 13);
	/* A touch would have added this one, so it stays. */
	FAULTS(TRY(enclave, 0, OP_WRITE, next + PAGE, 1), VECTOR_PF, 0x8007, next + PAGE);
	REQUIRE(!mprotect(next + 2 * PAGE, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC));

	REFUSED(ioctl(enclave->fd, SGX_IOC_ENCLAVE_REMOVE_PAGES, &removal), EFAULT);
	EQUAL(counter("epc_valid_pages"), used + 11);
	REFUSED(trim(enclave, next - PAGE, 2, &params), EFAULT);
	EQUAL(params.count, PAGE);
	EQUAL(params.result, 0);
	REFUSED(trim(enclave, next + PAGE, 1, &params), EFAULT);
	EQUAL(params.result, PAGE_NOT_MODIFIABLE);

	EQUAL(CALL(enclave, OP_ACCEPT, next, 3, NEW_PAGE), 0);
	EQUAL(CALL(enclave, OP_READ, next), 0);
}

CHECK(dynamic, growth_ahead_stays_in_the_mapping)
{
	struct enclave *enclave = load((struct options){ .size = MIB });
	char *guard = enclave->spare + 12 * PAGE;
	long used = counter("epc_valid_pages");

	REQUIRE(!mprotect(guard, PAGE, PROT_NONE));
	faults_to_grow(enclave, enclave->spare, PAGE, 10);
	EQUAL(counter("epc_valid_pages"), used + 12);
	FAULTS(TRY(enclave, 0, OP_READ, guard), VECTOR_PF, 4, guard);
}

CHECK(dynamic, an_enclave_grows_in_order_past_the_size_of_the_epc)
{
	const long pages = 1500;
	struct enclave *enclave = load((struct options){ .size = 8 * MIB });

	for (char *at = enclave->spare; at < enclave->spare + pages * PAGE; at += 100 * PAGE) {
		EQUAL(CALL(enclave, OP_ACCEPT, at, 100, NEW_PAGE), 0);
		CALL(enclave, OP_FILL, at, 100, 1);
	}
	EQUAL(CALL(enclave, OP_VERIFY, enclave->spare, pages, 1), 0);
}

CHECK(dynamic, eacceptcopy_loads_code)
{
	struct enclave *enclave = load((struct options){ .heap_pages = 1, .size = MIB });
	/* mov $0x2a, %eax; ret */
	const u64 code = 0xc30000002ab8;

	CALL(enclave, OP_WRITE, enclave->heap, code);
	CALL(enclave, OP_WRITE, enclave->scratch, SECINFO_CODE);
	EQUAL(CALL(enclave, OP_ENCLU, LEAF_EACCEPTCOPY, enclave->scratch, enclave->spare, enclave->heap), 0);
	REQUIRE(!mprotect(enclave->spare, PAGE, PROT_READ | PROT_EXEC));
	EQUAL(CALL(enclave, OP_CALL, enclave->spare), 0x2a);
}

CHECK(dynamic, restriction_can_be_accepted_while_another_thread_runs)
{
	struct enclave *enclave = load((struct options){ .threads = 2, .heap_pages = 50 });
	struct job job;

	start(&job, enclave, 1, REQUEST(OP_SPIN, 0));
	AWAIT(job.request.result);
	for (char *page = enclave->heap; page < enclave->spare; page += PAGE) {
		struct sgx_enclave_restrict_permissions params = {
			page - enclave->base, PAGE, SECINFO_R, 0, 0,
		};

		CALL(enclave, OP_WRITE, page, 1);
		REQUIRE(!ioctl(enclave->fd, SGX_IOC_ENCLAVE_RESTRICT_PERMISSIONS, &params));
		EQUAL(CALL(enclave, OP_ACCEPT, page, 1, SECINFO_REG | SECINFO_R | SECINFO_PR), 0);
	}
	FAULTS(TRY(enclave, 0, OP_WRITE, enclave->heap, 2), VECTOR_PF, 0x8007, enclave->heap);
	job.request.a = 1;
	finish(&job);
}

CHECK(dynamic, range_of_64_gib_costs_only_its_pages)
{
	const size_t size = 64UL << 30;
	long before = meminfo("MemAvailable");
	struct enclave *enclave = load((struct options){ .size = size });

	for (size_t at = size / 16 - PAGE; at < size; at += size / 16) {
		EQUAL(CALL(enclave, OP_ACCEPT, enclave->base + at, 1, NEW_PAGE), 0);
		CALL(enclave, OP_WRITE, enclave->base + at, at);
	}
	for (size_t at = size / 16 - PAGE; at < size; at += size / 16)
		EQUAL(CALL(enclave, OP_READ, enclave->base + at), at);
	COMPARE(counter("epc_used_pages"), <, 32);
	/* One bit for each page of the range would be 2 MiB. */
	COMPARE(before - meminfo("MemAvailable"), <, 2 * MIB);
}
