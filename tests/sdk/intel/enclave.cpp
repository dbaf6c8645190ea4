// The features of Intel's SDK that its samples leave out.
#include <errno.h>
#include <nsgx_verify.h>
#include <pthread.h>
#include <sgx_mm.h>
#include <sgx_tcrypto.h>
#include <sgx_tprotected_fs.h>
#include <sgx_trts.h>
#include <sgx_trts_exception.h>
#include <stdlib.h>
#include <string.h>

#include <stdexcept>
#include <vector>

#include "features_t.h"

#define REQUIRE(condition) \
	if (!(condition))  \
	return __LINE__

extern "C" uint64_t ippcpGetEnabledCpuFeatures(void);

static const size_t PAGE = 4096;
static volatile int vector_seen;
static volatile uint64_t address_seen;

// Each faulting instruction here is two bytes long.
static int skip_instruction(sgx_exception_info_t *info)
{
	vector_seen = info->exception_vector;
	info->cpu_context.rip += 2;
	return EXCEPTION_CONTINUE_EXECUTION;
}

static int exception_handlers()
{
	void *handler = sgx_register_exception_handler(1, skip_instruction);

	__asm__ volatile("ud2");
	REQUIRE(vector_seen == SGX_EXCEPTION_VECTOR_UD);
	__asm__ volatile("xor %%ecx, %%ecx; div %%ecx" : : : "rax", "rcx", "rdx");
	REQUIRE(vector_seen == SGX_EXCEPTION_VECTOR_DE);
	__asm__ volatile("cpuid" : : : "rax", "rbx", "rcx", "rdx");
	REQUIRE(vector_seen == SGX_EXCEPTION_VECTOR_UD);
	REQUIRE(sgx_unregister_exception_handler(handler));
	return 0;
}

static int cpp_exceptions()
{
	try {
		(void)std::vector<int>(2).at(2);
	} catch (const std::out_of_range &) {
		return 0;
	}
	return __LINE__;
}

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int total;

static void *add(void *)
{
	for (int i = 0; i < 1000; i++) {
		pthread_mutex_lock(&lock);
		total++;
		pthread_mutex_unlock(&lock);
	}
	return nullptr;
}

// There are more of them than TCSs that were loaded, so EDMM makes the rest.
static int threads()
{
	pthread_t ids[3];

	pthread_mutex_lock(&lock);
	for (pthread_t &id : ids)
		REQUIRE(!pthread_create(&id, nullptr, add, nullptr));
	pthread_mutex_unlock(&lock);
	for (pthread_t id : ids)
		REQUIRE(!pthread_join(id, nullptr));
	REQUIRE(total == 3000);
	return 0;
}

static int make_writable(sgx_exception_info_t *info)
{
	address_seen = info->exinfo.faulting_address;
	if (sgx_mm_modify_permissions((void *)(address_seen & -PAGE), PAGE, SGX_EMA_PROT_READ_WRITE))
		return EXCEPTION_CONTINUE_SEARCH;
	return EXCEPTION_CONTINUE_EXECUTION;
}

static int edmm()
{
	const size_t beyond_the_loaded_heap = 2 << 20;
	void *heap = malloc(beyond_the_loaded_heap), *area, *handler;

	REQUIRE(heap && sgx_is_within_enclave(heap, beyond_the_loaded_heap));
	memset_s(heap, beyond_the_loaded_heap, 1, beyond_the_loaded_heap);
	free(heap);

	REQUIRE(!sgx_mm_alloc(nullptr, 4 * PAGE, SGX_EMA_COMMIT_ON_DEMAND, nullptr, nullptr, &area));
	volatile char *bytes = (char *)area;
	for (size_t page = 0; page < 4; page++)
		bytes[page * PAGE] = 7;
	REQUIRE(!sgx_mm_modify_permissions(area, PAGE, SGX_EMA_PROT_READ));
	handler = sgx_register_exception_handler(1, make_writable);
	bytes[5] = 9;
	REQUIRE(address_seen == (uint64_t)area + 5 && bytes[0] == 7 && bytes[5] == 9);
	REQUIRE(sgx_unregister_exception_handler(handler));
	REQUIRE(!sgx_mm_dealloc(area, 4 * PAGE));
	return 0;
}

static int protected_files()
{
	const char text[] = "only the enclave reads this";
	char back[sizeof(text)];
	SGX_FILE *file = sgx_fopen_auto_key("protected.bin", "w");

	REQUIRE(file && sgx_fwrite(text, sizeof(text), 1, file) == 1 && !sgx_fclose(file));
	file = sgx_fopen_auto_key("protected.bin", "r");
	REQUIRE(file && sgx_fread(back, sizeof(back), 1, file) == 1 && !sgx_fclose(file));
	REQUIRE(!strcmp(back, text));
	return 0;
}

// The library has chosen AES-NI and PCLMULQDQ, and gets test case 2 of the GCM specification right.
static int aes_ni()
{
	const uint64_t AES_AND_CLMUL = 0x400 | 0x800;
	const uint8_t key[16] = {}, zeros[16] = {};
	uint8_t output[16], tag[16];

	REQUIRE((ippcpGetEnabledCpuFeatures() & AES_AND_CLMUL) == AES_AND_CLMUL);
	REQUIRE(!sgx_rijndael128GCM_encrypt(&key, zeros, 16, output, zeros, 12, nullptr, 0, &tag));
	REQUIRE(!memcmp(output, "\x03\x88\xda\xce", 4) && !memcmp(tag, "\xab\x6e\x47\xd4", 4));
	return 0;
}

// A file of tests/fixtures, as part of the measured code.
#define EMBED(name, file)                                                                       \
	asm(".pushsection .rodata; " #name ": .incbin \"" file "\"; " #name "_end: .popsection"); \
	extern "C" const char name[], name##_end[]
#define EMBEDDED(name) name, name##_end - name
EMBED(evidence, "0.1.0/evidence.bin");
EMBED(root, "state/trust-root.pem");
EMBED(policy, "0.1.0/policy.toml");

static int verifier()
{
	const char date[] = "not-before = 2028-01-01\n";
	std::vector<char> dated(date, date + strlen(date));
	nsgx_verifier *verifier = nsgx_verifier_new();
	nsgx_enclave enclave;

	dated.insert(dated.end(), policy, policy_end);
	REQUIRE(!nsgx_add_trust_root(verifier, EMBEDDED(root)));
	REQUIRE(!nsgx_set_policy(verifier, dated.data(), dated.size()));
	REQUIRE(!nsgx_verify(verifier, EMBEDDED(evidence), nullptr, 0, &enclave));
	REQUIRE(enclave.report_data[63] == 0x5e);
	REQUIRE(nsgx_verify(verifier, EMBEDDED(evidence), "x", 1, nullptr) == NSGX_REFUSED);
	REQUIRE(strstr(nsgx_error(), "report-data: found 5e5e"));
	nsgx_verifier_free(verifier);
	return 0;
}

// sgx-gdb stops here and changes the argument.
extern "C" __attribute__((noinline)) int debugged(int answer)
{
	return answer == 42 ? 0 : __LINE__;
}

int run_check(const char *name)
{
	const struct {
		const char *name;
		int (*run)();
	} checks[] = {
		{ "exception_handlers", exception_handlers },
		{ "cpp_exceptions", cpp_exceptions },
		{ "threads", threads },
		{ "edmm", edmm },
		{ "protected_files", protected_files },
		{ "verifier", verifier },
		{ "aes_ni", aes_ni },
		{ "debugger", [] { return debugged(41); } },
	};

	for (const auto &check : checks)
		if (!strcmp(name, check.name))
			return check.run();
	return __LINE__;
}
