/*
 * The cost of each leaf. An ENCLS leaf's includes the ioctl or fault that issues it. evict.c has
 * the paging leaves, and calls.c has EENTER with EEXIT, and ERESUME with an AEX.
 */
#include <cpuid.h>

#include "micro.h"

#define ROUNDS SIZED(64, 2)
#define CHUNKS (PAGE / 256)

#define EACH_PAGE(page, start) for (char *page = (start); page < (start) + ROUNDS * PAGE; page += PAGE)

/*
 * ECREATE, EPA and EINIT, singly. An enclave's first page brings a version array; its second, none.
 * One of Linux's ticks costs as much as the first two, so the least of each counts.
 */
static void control_leaves(void)
{
	struct reading ecreate = DEAREST, einit = DEAREST, first = DEAREST, second = DEAREST;

	meter_read_at_rest();
	for (int i = 0; i < SIZED(8, 3); i++) {
		/* Its size is measured, so each has a signature of its own. */
		struct enclave *empty = open_enclave((struct options){ .size = MIB << i });
		struct enclave *other = open_enclave((struct options){});
		struct sgx_enclave_create params = { (u64)&other->secs };

		REQUIRE(!create(empty));
		sign(empty);
		keep_least(&einit, COST(REQUIRE(!initialize(empty))));
		keep_least(&ecreate, COST(REQUIRE(!ioctl(other->fd, SGX_IOC_ENCLAVE_CREATE, &params))));
		keep_least(&first, COST(add_unhashed(other, 0, routines, PAGE, SECINFO_DATA, false)));
		keep_least(&second, COST(add_unhashed(other, PAGE, routines, PAGE, SECINFO_DATA, false)));
		unload(empty);
		unload(other);
	}
	report_cost(ecreate, 1, "leaf.ecreate");
	report_cost(beyond(first, second), 1, "leaf.epa");
	report_cost(einit, 1, "leaf.einit");
}

/* EADD, EEXTEND and EREMOVE, in batches. */
static void page_leaves(void)
{
	const size_t pages = SIZED(BATCH, 8);
	char *source = map_pages(pages, MAP_PRIVATE | MAP_POPULATE);
	struct reading adding[2], removing = { 0 };

	for (int measured = 0; measured < 2; measured++) {
		struct enclave *enclave = open_enclave((struct options){ .heap_pages = pages });
		long added = counter("pages_added");

		REQUIRE(!create(enclave));
		adding[measured] = COST(add_unhashed(enclave, 0, source, pages * PAGE, SECINFO_DATA, measured));
		REQUIRE(quick || counter("pages_added") - added == BATCH);
		meter_add(&removing, COST(unload(enclave)));
	}
	report_cost(adding[false], pages, "leaf.eadd");
	report_cost(beyond(adding[true], adding[false]), pages * CHUNKS, "leaf.eextend");
	report_cost(removing, 2 * pages, "leaf.eremove");
	REQUIRE(!munmap(source, pages * PAGE));
}

/* One word at a time. A write reads the word first. */
static void debug_leaves(struct enclave *enclave)
{
	int memory = open("/proc/self/mem", O_RDWR);
	u64 word = 7;

	REQUIRE(memory >= 0);
	report_cost(COST_AT_REST(for (int i = 0; i < ROUNDS; i++)
					 EQUAL(pwrite(memory, &word, 8, (off_t)enclave->scratch), 8)),
		    ROUNDS, "leaf.edbgrd_edbgwr");
	word = 0;
	report_cost(COST(for (int i = 0; i < ROUNDS; i++)
				 EQUAL(pread(memory, &word, 8, (off_t)enclave->scratch), 8)),
		    ROUNDS, "leaf.edbgrd");
	EQUAL(word, 7);
	close(memory);
}

static struct reading call_cost(struct enclave *enclave, struct request request, u64 result)
{
	return COST(EQUAL(call_on(enclave, 0, &request), result));
}

/*
 * What a call that runs the leaf costs beyond one that doesn't: the least of each, as a time slice
 * that ends would cost more than most leaves. RCX moves on by `step`.
 */
static void enclu(const char *name, struct enclave *enclave, struct request request, size_t step,
		  u64 result)
{
	struct reading with = DEAREST, without = DEAREST;

	for (int i = 0; i < ROUNDS; i++, request.c += step) {
		if (request.a == LEAF_EDECCSSA)
			EQUAL(TRY(enclave, 0, OP_TRAP, TRAP_UD2).exception_vector, VECTOR_UD);
		/* No two requests are the same: this is the target's XFRM, or the start of KEYID. */
		if (request.a == LEAF_EREPORT || request.a == LEAF_EGETKEY)
			CALL(enclave, OP_WRITE, request.b + 40, i);
		keep_least(&with, call_cost(enclave, request, result));
		keep_least(&without, call_cost(enclave, REQUEST(OP_INCREMENT, 0), 1));
	}
	report_cost(beyond(with, without), 1, "leaf.%s", name);
}

static void key_leaves(struct enclave *enclave)
{
	char *request = enclave->scratch + 512, *output = enclave->scratch + 1024;
	const u64 report_key = 3, signers_seal_key = 2 << 16 | 4;

	enclu("ereport", enclave, REQUEST(OP_ENCLU, LEAF_EREPORT, request, request, output), 0, LEAF_EREPORT);
	/* REPORT.MRENCLAVE */
	EQUAL(memcmp(&(u64){ CALL(enclave, OP_READ, output + 64) }, enclave->sigstruct.mrenclave, 8), 0);
	CALL(enclave, OP_WRITE, request, report_key);
	enclu("egetkey_report", enclave, REQUEST(OP_ENCLU, LEAF_EGETKEY, request, output), 0, 0);
	CALL(enclave, OP_WRITE, request, signers_seal_key);
	enclu("egetkey", enclave, REQUEST(OP_ENCLU, LEAF_EGETKEY, request, output), 0, 0);
}

/* SGX2's leaves, a page at a time. EAUG is by a read from outside. */
static void dynamic_leaves(struct enclave *enclave)
{
	char *secinfo = enclave->scratch, *area = enclave->spare, *copies = area + ROUNDS * PAGE;

	report_cost(COST_AT_REST(EACH_PAGE(page, area) EQUAL(*(volatile u64 *)page, -1)), ROUNDS,
		    "leaf.eaug");
	EACH_PAGE(page, copies)
		EQUAL(*(volatile u64 *)page, -1);

	CALL(enclave, OP_WRITE, secinfo, SECINFO_DATA | SECINFO_PENDING);
	enclu("eaccept", enclave, REQUEST(OP_ENCLU, LEAF_EACCEPT, secinfo, area), PAGE, 0);
	CALL(enclave, OP_WRITE, secinfo, SECINFO_DATA);
	enclu("eacceptcopy", enclave, REQUEST(OP_ENCLU, LEAF_EACCEPTCOPY, secinfo, copies, area), PAGE, 0);

	report_cost(COST_AT_REST(EACH_PAGE(page, area) restrict_to_reading(enclave, page, 1)), ROUNDS,
		    "leaf.emodpr_etrack");
	accept_pages(enclave, area, ROUNDS, SECINFO_REG | SECINFO_R | SECINFO_PR);
	enclu("emodpe", enclave, REQUEST(OP_ENCLU, LEAF_EMODPE, secinfo, area), PAGE, LEAF_EMODPE);
	CALL(enclave, OP_FILL, area, ROUNDS, 1);

	report_cost(COST_AT_REST(EACH_PAGE(page, area) retype(enclave, page, 1, SECINFO_TRIM)), ROUNDS,
		    "leaf.emodt_etrack");
	accept_pages(enclave, area, ROUNDS, SECINFO_TRIM | SECINFO_MODIFIED);
}

void bench_leaves(void)
{
	struct enclave *enclave;
	unsigned int eax, ebx, ecx, edx;

	/* The monitor sees the same, and some targets depend on it. */
	__cpuid_count(7, 0, eax, ebx, ecx, edx);
	report_number(!!(ebx & bit_SHA), "leaf.has_sha_ni");
	control_leaves();
	page_leaves();
	enclave = load((struct options){ .size = MIB, .attributes = ATTRIBUTE_DEBUG });
	CALL(enclave, OP_WRITE, enclave->scratch, 0);
	debug_leaves(enclave);
	key_leaves(enclave);
	dynamic_leaves(enclave);
	enclu("edeccssa", enclave, REQUEST(OP_ENCLU, LEAF_EDECCSSA), 0, LEAF_EDECCSSA);
	unload(enclave);
}
