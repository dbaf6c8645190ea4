/* One ECALL for each operation, on inputs of growing size. */
#include <openssl/sha.h>

#include "harness.h"

#define LARGEST (16 * MIB)
/* Enough for a steady mean. Small native calls need many more, and are cheap. */
#define MOST_ECALLS 500
#define CHECKED_SIZE 4099

static const u64 key[2] = { 0x0123456789abcdef, 0xfedcba9876543210 };

static const struct sweep {
	const char *name;
	enum ecall function;
	enum copy copy;
	bool resident;
	/* How much input to measure at each size. */
	u64 bytes;
} sweeps[] = {
	{ "max_copied", ECALL_find_max, COPY_IN, false, 16 * MIB },
	{ "max_resident", ECALL_find_max, IN_PLACE, true, 16 * MIB },
	{ "max_in_place", ECALL_find_max, IN_PLACE, false, 16 * MIB },
	{ "sha256", ECALL_sha256, IN_PLACE, false, 1 * MIB },
	{ "aes_gcm", ECALL_aes_gcm, IN_PLACE, false, 2 * MIB },
};

/* The two sides run the same code, so only another implementation can show that it is right. */
static void check_against_openssl(struct instance *instance, unsigned char *input)
{
	unsigned char sealed[CHECKED_SIZE], nonce[12] = { 0 };
	EVP_CIPHER_CTX *context = EVP_CIPHER_CTX_new();
	u64 digest[4] = { 0 }, tag[2] = { 0 };
	int size;

	REQUIRE(SHA256(input, CHECKED_SIZE, (unsigned char *)digest));
	EQUAL(ECALL(instance, ECALL_sha256, .buffer = input, .size = CHECKED_SIZE), digest[0]);
	REQUIRE(EVP_EncryptInit(context, EVP_aes_128_gcm(), (const unsigned char *)key, nonce));
	REQUIRE(EVP_EncryptUpdate(context, sealed, &size, input, CHECKED_SIZE));
	REQUIRE(EVP_EncryptFinal(context, sealed + size, &size));
	REQUIRE(EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_GCM_GET_TAG, sizeof(tag), tag));
	EQUAL(ECALL(instance, ECALL_aes_gcm, IN_PLACE, key[0], key[1], input, CHECKED_SIZE), tag[0]);
	REQUIRE(!memcmp(input, sealed, CHECKED_SIZE));
	EVP_CIPHER_CTX_free(context);
}

static u64 measure_size(struct instance *instance, const struct sweep *sweep, void *input, size_t size)
{
	struct call call = { sweep->function, sweep->copy, key[0], key[1], input, size };
	u64 count = scaled(sweep->bytes / (size + 64) + 1), answer = 0;
	struct reading before;

	if (instance->enclave && count > scaled(MOST_ECALLS))
		count = scaled(MOST_ECALLS);
	/* Every second encryption restores the input. */
	if (sweep->function == ECALL_aes_gcm)
		count += count % 2;
	before = meter_read_at_rest();
	for (u64 i = 0; i < count; i++)
		answer = ecall_on(instance, 0, &call);
	report_cost(meter_since(before), count, "sweep.%s.%zu.%s", sweep->name, size,
		    side_names[instance->enclave ? ENCLAVE : NATIVE]);
	return answer;
}

void bench_sweeps(void)
{
	size_t largest = scaled(LARGEST / PAGE) * PAGE;
	uint32_t *input = map_pages(largest / PAGE, MAP_PRIVATE), most = 0;
	struct instance *pair[SIDES];
	void *resident[SIDES];

	for (size_t i = 0; i < largest / 4; i++)
		input[i] = i * 0x9e3779b9;
	EACH_SIDE(side) {
		pair[side] = open_instance(side, 2 * largest);
		check_against_openssl(pair[side], (unsigned char *)input);
	}
	for (size_t i = 0; i < largest / 4; i++)
		most = input[i] > most ? input[i] : most;
	/* This also touches every page that the sweeps will. */
	EACH_SIDE(side) {
		resident[side] = (void *)ECALL(pair[side], ECALL_allocate, .a = largest);
		ECALL(pair[side], ECALL_keep, COPY_BOTH, (u64)resident[side], 0, input, largest);
		EQUAL(ECALL(pair[side], ECALL_find_max, .buffer = resident[side], .size = largest), most);
	}
	for (const struct sweep *sweep = sweeps; sweep < sweeps + COUNT(sweeps); sweep++)
		for (size_t size = 16; size <= largest; size *= 4) {
			u64 answers[SIDES];

			EACH_SIDE(side)
				answers[side] = measure_size(pair[side], sweep,
							     sweep->resident ? resident[side] : input, size);
			same_answers(answers, named("sweep.%s.%zu", sweep->name, size));
		}
	EACH_SIDE(side)
		close_instance(pair[side]);
	REQUIRE(!munmap(input, largest));
}
