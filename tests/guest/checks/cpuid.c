/* What Gramine wants of CPUID. It asks from outside the enclave, and checks the answers inside. */
#include <cpuid.h>

#include "check.h"

struct leaf {
	unsigned int eax, ebx, ecx, edx;
};

static struct leaf ask(unsigned int leaf, unsigned int subleaf)
{
	struct leaf answer;

	__cpuid_count(leaf, subleaf, answer.eax, answer.ebx, answer.ecx, answer.edx);
	return answer;
}

/* Gramine turns these on if their feature bits are set, and exits at any other size or offset. */
CHECK(cpuid, each_vector_feature_shown_has_intels_xsave_layout)
{
	const bool avx = ask(1, 0).ecx & bit_AVX, avx_512 = ask(7, 0).ebx & bit_AVX512F;
	const struct {
		bool shown;
		unsigned int component, size, offset;
	} intels[] = {
		{ avx, 2, 256, 576 },
		{ avx_512, 5, 64, 1088 },
		{ avx_512, 6, 512, 1152 },
		{ avx_512, 7, 1024, 1664 },
	};

	REQUIRE(avx);
	for (size_t i = 0; i < COUNT(intels); i++) {
		if (!intels[i].shown)
			continue;
		EQUAL(ask(0xd, intels[i].component).eax, intels[i].size);
		EQUAL(ask(0xd, intels[i].component).ebx, intels[i].offset);
	}
}

/* Without an invariant TSC and its frequency, Gramine leaves the enclave to read the clock. */
CHECK(cpuid, the_tsc_frequency_is_the_one_that_linux_uses)
{
	const struct leaf hypervisor = ask(0x40000000, 0);
	char text[4096], *line;
	double megahertz;

	REQUIRE(ask(0x80000007, 0).edx & 1 << 8);
	EQUAL(memcmp(&hypervisor.ebx, "KVMK", 4), 0);
	COMPARE(hypervisor.eax, >=, 0x40000010);
	read_text("/proc/cpuinfo", text, sizeof(text));
	REQUIRE(line = strstr(text, "cpu MHz"));
	EQUAL(sscanf(line, "cpu MHz : %lf", &megahertz), 1);
	COMPARE(labs(ask(0x40000010, 0).eax - (long)(megahertz * 1000)), <, 100);
}

/* Not in the group, since it needs a processor that has AVX-512. */
CHECK(avx_512, is_hidden_but_stays_on_offer_to_enclaves)
{
	EQUAL(ask(0xd, 5).ebx, 0x340);
	EQUAL(ask(7, 0).ebx & bit_AVX512F, 0);
	EQUAL(ask(0x12, 1).ecx & 0xe0, 0xe0);
}
