/* SGX2's flows for each page of a range, the enclave's EACCEPT included. */
#include "micro.h"

/* TCS.NSSA must be more than CSSA. */
static void prepare_tcs(struct enclave *enclave, char *page)
{
	CALL(enclave, OP_WRITE, page + 24, 1UL << 32);
}

/* Growing by a page that has no neighbour, less the call that asks for it. */
static struct reading grow_apart(struct enclave *enclave, char *area)
{
	struct reading with = DEAREST, without = DEAREST;

	for (int i = 0; i < SIZED(64, 2); i++) {
		keep_least(&with, COST(grow(enclave, area + 2 * i * PAGE, 1)));
		keep_least(&without, COST(grow(enclave, area, 0)));
	}
	return beyond(with, without);
}

void bench_edmm(void)
{
	const size_t pages = SIZED(PAGES(4), 8);
	struct enclave *enclave = load((struct options){ .size = 16 * MIB });
	char *area = enclave->spare, *threads = area + pages * PAGE;
	long used;

	report_cost(COST(grow(enclave, area, pages)), pages, "edmm.grow");
	CALL(enclave, OP_FILL, area, pages, 1);
	report_cost(grow_apart(enclave, enclave->base + enclave->size / 4 * 3), 1, "edmm.grow_apart");

	report_cost(COST(restrict_to_reading(enclave, area, pages);
			 accept_pages(enclave, area, pages, SECINFO_REG | SECINFO_R | SECINFO_PR)),
		    pages, "edmm.restrict");
	EQUAL(CALL(enclave, OP_VERIFY, area, pages, 1), 0);

	grow(enclave, threads, pages);
	for (size_t page = 0; page < pages; page++)
		prepare_tcs(enclave, threads + page * PAGE);
	report_cost(COST(retype(enclave, threads, pages, SECINFO_TCS);
			 accept_pages(enclave, threads, pages, SECINFO_TCS | SECINFO_MODIFIED)),
		    pages, "edmm.retype");

	used = counter("epc_valid_pages");
	report_cost(COST(trim(enclave, area, pages)), pages, "edmm.trim");
	EQUAL(used - counter("epc_valid_pages"), pages);
	unload(enclave);
}
