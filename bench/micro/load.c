/*
 * Creating and destroying an enclave of three pages and a measured array. The hash and the
 * signature are made beforehand, as a signing tool's are, and EINIT holds the monitor to them.
 */
#include "micro.h"

/* One range for all, so that a smaller enclave's hash is the start of a larger one's. */
#define ELRANGE (256 * MIB)
#define ARRAY_OFFSET (THREADS_OFFSET + THREAD_SIZE)

static struct tcs tcs;
/* Each MiB of the array is a copy of this. Every word is one. */
static _Alignas(PAGE) u64 contents[MIB / 8];

/* Takes the pages through one half of add_pages(): the ioctl, or the hashing. */
static void three_pages(struct enclave *enclave, typeof(hash_pages) *half)
{
	half(enclave, 0, routines, PAGE, SECINFO_CODE, true);
	half(enclave, THREADS_OFFSET, &tcs, PAGE, SECINFO_TCS, true);
	half(enclave, THREADS_OFFSET + PAGE, contents, PAGE, SECINFO_DATA, true);
}

static struct enclave *open_reader(void)
{
	struct image image = routine_image(read_pages);

	return open_enclave((struct options){ .image = &image, .size = ELRANGE });
}

/* Hashing is slow on an emulated CPU, so this goes on from the last enclave if it can. */
static void sign_for(struct enclave *enclave, size_t array_size)
{
	static struct enclave *model;
	static size_t hashed;

	if (!model || hashed > array_size) {
		for (size_t i = 0; i < COUNT(contents); i++)
			contents[i] = 1;
		model = open_reader();
		tcs = make_tcs(model, 0);
		REQUIRE(!create(model) && !close(model->fd));
		three_pages(model, hash_pages);
		hashed = 0;
	}
	for (; hashed < array_size; hashed += PAGE)
		hash_pages(model, ARRAY_OFFSET + hashed, contents, PAGE, SECINFO_DATA, true);
	REQUIRE(EVP_MD_CTX_copy(enclave->hash, model->hash));
	sign(enclave);
}

static void build(struct enclave *enclave, size_t array_size, size_t step)
{
	REQUIRE(!ioctl(enclave->fd, SGX_IOC_ENCLAVE_CREATE,
		       &(struct sgx_enclave_create){ (u64)&enclave->secs }));
	three_pages(enclave, add_unhashed);
	for (size_t at = 0; at < array_size; at += step)
		add_unhashed(enclave, ARRAY_OFFSET + at, (char *)contents + at % MIB, step,
			     SECINFO_DATA, true);
	REQUIRE(!initialize(enclave));
	map_enclave(enclave);
}

struct life {
	struct reading create, destroy;
};

/* Each ioctl adds `step` bytes. */
static struct life live(size_t mib, size_t step)
{
	struct enclave *enclave = open_reader();
	char *last_page = enclave->base + (mib ? ARRAY_OFFSET + mib * MIB - PAGE : THREADS_OFFSET + PAGE);
	struct life life;

	sign_for(enclave, mib * MIB);
	life.create = COST_AT_REST(build(enclave, mib * MIB, step));
	/* Past the state that an AEX saves. */
	EQUAL(call_on(enclave, 0, &WALK(last_page + 3 * PAGE / 4, 1)), 1);
	life.destroy = COST_AT_REST(unload(enclave));
	EQUAL(counter("epc_valid_pages"), 0);
	return life;
}

static void load_by_pages(const char *name)
{
	size_t mib = SIZED(64, 1);
	struct reading cost = live(mib, PAGE).create;

	report_cost(cost, PAGES(mib), "%s.page", name);
	report_number((double)cost.round_trips / mib, "%s.round_trips_per_mib", name);
}

void bench_load(void)
{
	load_by_pages("load");
}

/* For a VM whose boot pool is small, so that Linux lends the pages. */
void bench_load_lent(void)
{
	AWAIT(counter("epc_lent_pages") == 0);
	load_by_pages("load.lent");
}

void bench_create(void)
{
	static const size_t sizes[] = { 0, 1, 10, 20, 40, 80, 160 };

	live(0, MIB);
	for (size_t i = 0; i < SIZED(COUNT(sizes), 2); i++) {
		struct life life = live(sizes[i], MIB);

		report_cost(life.create, 1, "create.%zu", sizes[i]);
		report_cost(life.destroy, 1, "destroy.%zu", sizes[i]);
	}
}
