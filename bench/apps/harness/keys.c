/* Sealing, and attestation between two enclaves. Each step is an ECALL that copies its buffer. */
#include "keys.h"

#include "harness.h"

#define LARGEST MIB
#define ATTESTATIONS 500

static bool attest(struct instance *instance, enum attest_step steps, struct report *report)
{
	return ECALL(instance, ECALL_attest, COPY_BOTH, steps, 0, report, sizeof(*report));
}

static struct report report_of(struct instance *instance)
{
	struct report report = { 0 };

	REQUIRE(attest(instance, ANSWER_REPORT, &report));
	return report;
}

static bool convert(struct instance *instance, enum ecall function, struct blob *blob, size_t size)
{
	return ECALL(instance, function, COPY_BOTH, !instance->enclave, 0, blob, sizeof(*blob) + size);
}

/* Each blob has a key of its own. */
static void measure_blobs(struct instance *instance, const struct blob *model, size_t size)
{
	const char *side = side_names[instance->enclave ? ENCLAVE : NATIVE];
	size_t stride = sizeof(*model) + size, count = scaled(size < LARGEST ? 500 : 4);
	char *blobs = malloc(count * stride);

	REQUIRE(blobs);
	for (size_t i = 0; i < count; i++)
		memcpy(((struct blob *)memcpy(blobs + i * stride, model, stride))->key_id, &i, sizeof(i));
	/* The first turn touches all the pages. */
	for (int turn = 0; turn < 2; turn++)
		for (int opens = 0; opens < 2; opens++) {
			struct reading before = meter_read_at_rest();

			for (char *blob = blobs; blob < blobs + count * stride; blob += stride)
				REQUIRE(convert(instance, opens ? ECALL_unseal : ECALL_seal, (void *)blob, size));
			if (turn)
				report_cost(meter_since(before), count, "%s.%zu.%s", opens ? "unseal" : "seal",
					    size, side);
			EQUAL(!memcmp(((struct blob *)blobs)->bytes, model->bytes, size), opens);
		}
	REQUIRE(!convert(instance, ECALL_unseal, (void *)blobs, size));
	free(blobs);
}

/* A VM's first key for a CPUSVN needs a root from the PSP. The blob before it has CPUSVN zero. */
static void measure_first_key(struct instance *instance, struct blob *blob)
{
	struct report report = report_of(instance);
	struct reading before;

	REQUIRE(convert(instance, ECALL_seal, blob, 32));
	REQUIRE(memcmp(blob->cpu_svn, report.cpu_svn, sizeof(blob->cpu_svn)));
	memcpy(blob->cpu_svn, report.cpu_svn, sizeof(blob->cpu_svn));
	before = meter_read();
	REQUIRE(convert(instance, ECALL_seal, blob, 32));
	report_cost(meter_since(before), 1, "seal.first");
}

void bench_sealing(void)
{
	static const size_t sizes[] = { 32, 4096, LARGEST };
	struct blob *model = calloc(1, sizeof(*model) + LARGEST);

	REQUIRE(model);
	for (int side = ENCLAVE; side >= NATIVE; side--) {
		struct instance *instance = open_instance(side, 2 * LARGEST);

		if (side == ENCLAVE)
			measure_first_key(instance, model);
		for (size_t i = 0; i < COUNT(sizes); i++)
			measure_blobs(instance, model, sizes[i]);
		close_instance(instance);
	}
	free(model);
}

/* `report` is any of the second enclave's, which is how the first knows whom to address. */
static void attest_pair(struct instance *const pair[2], struct report report, bool is_mutual)
{
	REQUIRE(attest(pair[0], ANSWER_REPORT, &report));
	REQUIRE(attest(pair[1], CHECK_REPORT | (is_mutual ? ANSWER_REPORT : 0), &report));
	REQUIRE(!is_mutual || attest(pair[0], CHECK_REPORT, &report));
}

void bench_attestation(void)
{
	/* Their sizes differ, and so do their measurements. */
	struct instance *pair[] = { open_instance(ENCLAVE, 0), open_instance(ENCLAVE, PAGE) };
	struct report report = report_of(pair[1]);
	u64 count = scaled(ATTESTATIONS);

	attest_pair(pair, report, true);
	for (int is_mutual = 0; is_mutual < 2; is_mutual++) {
		struct reading before = meter_read_at_rest();

		for (u64 i = 0; i < count; i++) {
			memcpy(report.data, &i, sizeof(i));
			attest_pair(pair, report, is_mutual);
		}
		report_cost(meter_since(before), count, "attest.%s", is_mutual ? "mutual" : "one_way");
	}
	REQUIRE(attest(pair[0], ANSWER_REPORT, &report));
	REQUIRE(!attest(pair[0], CHECK_REPORT, &report));
	close_instance(pair[0]);
	close_instance(pair[1]);
}
