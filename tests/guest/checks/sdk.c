/* What SDKs use: the fast entry, the quote library, and the CPU's crypto instructions. */
#include <dlfcn.h>
#include <cpuid.h>
#include <elf.h>
#include <sys/auxv.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>
#include <time.h>

#include "check.h"

extern const char crypto_start[], crypto_aes[], crypto_avx2[], crypto_sha[];
extern const char crypto_reset[], crypto_save[], crypto_bases[], crypto_end[];

/* A function of the vDSO that a program with libnsgx_entry.so finds. */
static void *patched_vdso(const char *name)
{
	char *(*get)(unsigned long) = library_function("libnsgx_entry.so", "getauxval");
	char *image = get(AT_SYSINFO_EHDR);
	const Elf64_Ehdr *header = (Elf64_Ehdr *)image;
	const Elf64_Shdr *sections = (Elf64_Shdr *)(image + header->e_shoff), *table = sections;

	EQUAL(get(AT_PAGESZ), PAGE);
	while (table->sh_type != SHT_DYNSYM)
		table++;
	for (const Elf64_Sym *symbol = (Elf64_Sym *)(image + table->sh_offset);; symbol++)
		if (!strcmp(image + sections[table->sh_link].sh_offset + symbol->st_name, name))
			return image + symbol->st_value;
}

static int enter_fast(struct request *request, int leaf, struct sgx_enclave_run *run)
{
	return enter_vdso(request, leaf, run, patched_vdso("__vdso_sgx_enter_enclave"));
}

/* Whether a call went by ioctl. It must work either way. */
static bool calls_by_ioctl(struct enclave *enclave)
{
	struct sgx_enclave_run run = { .tcs = (u64)tcs_of(enclave, 0) };
	struct request request = REQUEST(OP_INCREMENT, 41);
	long before = counter("ioctl_entries");

	EQUAL(enter_fast(&request, LEAF_EENTER, &run), 0);
	EQUAL(run.function, LEAF_EEXIT);
	EQUAL(request.result, 42);
	return counter("ioctl_entries") > before;
}

CHECK(sdk, fast_entry_goes_by_ioctl_and_leaves_the_clock_working)
{
	time_t (*vdso_time)(time_t *) = patched_vdso("__vdso_time");

	REQUIRE(calls_by_ioctl(load((struct options){})));
	COMPARE(labs(vdso_time(NULL) - time(NULL)), <, 60);
}

CHECK(sdk, fast_entry_has_the_vdsos_name_for_the_loader)
{
	struct enclave *enclave = load((struct options){});
	long before = counter("ioctl_entries");

	for (u64 i = 0; i < 2; i++) {
		struct request request = REQUEST(OP_INCREMENT, i);

		enter_patched(tcs_of(enclave, 0), LEAF_EENTER, &request);
		EQUAL(request.result, i + 1);
	}
	COMPARE(counter("ioctl_entries"), >=, before + 2);
}

CHECK(sdk, fast_entry_can_be_turned_off)
{
	setenv("NSGX_ENTRY", "enclu", 1);
	REQUIRE(!calls_by_ioctl(load((struct options){})));
}

CHECK(sdk, fast_entry_outlives_its_descriptor)
{
	struct enclave *enclave = load((struct options){});
	int next = dup(0);

	close(next);
	REQUIRE(calls_by_ioctl(enclave));
	/* That has opened the device under this number. */
	// cppcheck-suppress doubleFree
	REQUIRE(!close(next));
	REQUIRE(calls_by_ioctl(enclave));
	EQUAL(dup2(enclave->fd, next), next);
	REQUIRE(calls_by_ioctl(enclave));
}

CHECK(sdk, fast_entry_refuses_what_the_vdso_refuses)
{
	struct sgx_enclave_run run = {};

	EQUAL(enter_fast(NULL, LEAF_EEXIT, &run), -EINVAL);
	EQUAL(enter_fast(NULL, LEAF_EGETKEY, &run), -EINVAL);
	run.reserved[sizeof(run.reserved) - 1] = 1;
	EQUAL(enter_fast(NULL, LEAF_EENTER, &run), -EINVAL);
}

/* Mends a page fault and resumes, as a runtime does. After EEXIT it ends the call with an error. */
static int mend(long rdi, long rsi, long rdx, long rsp, long r8, long r9, struct sgx_enclave_run *run)
{
	(void)rdi, (void)rsi, (void)rdx, (void)r8, (void)r9;
	EQUAL((u64)__builtin_frame_address(0) % 16, 0);
	COMPARE(rsp, >, __builtin_frame_address(0));
	run->user_data++;
	if (run->function == LEAF_EEXIT)
		return -EDOM;
	EQUAL(run->function, LEAF_ERESUME);
	EQUAL(run->exception_vector, VECTOR_PF);
	EQUAL(run->exception_error_code, 7);
	REQUIRE(!mprotect((void *)run->exception_addr, PAGE, PROT_READ | PROT_WRITE));
	return LEAF_ERESUME;
}

CHECK(sdk, fast_entry_calls_the_exit_handler)
{
	struct enclave *enclave = load((struct options){});
	struct sgx_enclave_run run = { .tcs = (u64)tcs_of(enclave, 0), .user_handler = (u64)mend };
	char *page = map_pages(1, MAP_PRIVATE | MAP_POPULATE);

	REQUIRE(!mprotect(page, PAGE, PROT_READ));
	EQUAL(enter_fast(&REQUEST(OP_WRITE, page, 9), LEAF_EENTER, &run), -EDOM);
	EQUAL(run.user_data, 2);
	EQUAL(*page, 9);
}

static struct request spin = { .op = OP_SPIN };

static void tick(int signal)
{
	static int ticks;

	spin.a = signal && ++ticks >= 10;
}

CHECK(sdk, fast_entry_resumes_after_signals_and_aex_notify)
{
	struct enclave *enclave = load((struct options){ .attributes = ATTRIBUTE_AEX_NOTIFY });
	struct sgx_enclave_run run = { .tcs = (u64)tcs_of(enclave, 0) };
	struct request notify = REQUEST(OP_NOTIFY, 3);

	signal(SIGPROF, tick);
	REQUIRE(!setitimer(ITIMER_PROF, &(struct itimerval){ { 0, 20000 }, { 0, 20000 } }, NULL));
	EQUAL(enter_fast(&spin, LEAF_EENTER, &run), 0);
	EQUAL(run.function, LEAF_EEXIT);
	COMPARE(spin.result, >, 0);

	run = (struct sgx_enclave_run){ .tcs = run.tcs };
	EQUAL(enter_fast(&notify, LEAF_EENTER, &run), 0);
	EQUAL(run.function, LEAF_EEXIT);
	EQUAL(notify.result, 3);
}

#define QL(name) ((int (*)())library_function("libsgx_dcap_ql.so.1", "sgx_qe_" #name))
#define QL_INVALID_PARAMETER 0xe002
#define QL_INVALID_REPORT 0xe015

/* As Open Enclave's host library loads it, before it asks for a quote. */
CHECK(sdk, open_enclave_finds_a_quote_provider)
{
	void *provider = dlopen("libdcap_quoteprov.so", RTLD_LAZY | RTLD_LOCAL), *collateral = NULL;
	int (*get)(const void *fmspc, uint16_t size, const char *authority, void **collateral);
	int (*set_logger)(void *logger, int level);

	REQUIRE(provider);
	REQUIRE(set_logger = dlsym(provider, "sgx_ql_set_logging_callback"));
	EQUAL(set_logger(abort, 1), 0);
	REQUIRE(dlsym(provider, "sgx_ql_free_quote_verification_collateral"));
	REQUIRE(get = dlsym(provider, "sgx_ql_get_quote_verification_collateral"));
	REQUIRE(get("fmspc", 6, "processor", &collateral) && !collateral);
}

/* Leaves /tmp/quote.bin, for the host to verify. */
CHECK(sdk, anyone_gets_a_quote_from_the_dcap_library)
{
	struct enclave *enclave = load((struct options){});
	char *data = enclave->scratch + 512, *output = enclave->scratch + 1024;
	int file = open("/tmp/quote.bin", O_WRONLY | O_CREAT | O_TRUNC, 0644);
	uint8_t target[512], report[432], quote[8192];
	uint32_t size;

	REQUIRE(file >= 0);
	REQUIRE(!seteuid(65534));
	EQUAL(QL(set_enclave_load_policy)(0), 0);
	EQUAL(QL(get_target_info)(target), 0);
	CALL(enclave, OP_COPY, enclave->scratch, target, sizeof(target));
	CALL(enclave, OP_COPY, data, "a nonce", 7);
	CALL(enclave, OP_ENCLU, LEAF_EREPORT, enclave->scratch, data, output);
	CALL(enclave, OP_COPY, report, output, sizeof(report));

	EQUAL(QL(get_quote_size)(&size), 0);
	EQUAL(QL(get_quote)(report, size - 1, quote), QL_INVALID_PARAMETER);
	EQUAL(QL(get_quote)(NULL, size, quote), QL_INVALID_PARAMETER);
	EQUAL(QL(get_quote)(report, size, quote), 0);
	EQUAL(memcmp(quote + 48, report, 384), 0);
	REQUIRE(write(file, quote, size) == size);

	report[320] ^= 1;
	EQUAL(QL(get_quote)(report, size, quote), QL_INVALID_REPORT);
	EQUAL(QL(cleanup_by_policy)(), 0);
}

CHECK(sdk, vendor_library_changes_only_the_name)
{
	void (*ocall)(int *, int, int) = library_function("libnsgx_vendor.so", "sgx_oc_cpuidex");
	int told[4], real[4];

	ocall(told, 0, 0);
	EQUAL(told[0], __get_cpuid_max(0, NULL));
	EQUAL(memcmp(told + 1, "GenuntelineI", 12), 0);
	ocall(told, 7, 0);
	__cpuid_count(7, 0, real[0], real[1], real[2], real[3]);
	EQUAL(memcmp(told, real, sizeof(real)), 0);
}

static int connect_to_aesm(const char *bytes, size_t size)
{
	struct sockaddr_un address = { AF_UNIX, "/var/run/aesmd/aesm.socket" };
	int fd = socket(AF_UNIX, SOCK_STREAM, 0);

	REQUIRE(!connect(fd, (struct sockaddr *)&address, sizeof(address)));
	EQUAL(write(fd, bytes, size), size);
	return fd;
}

CHECK(sdk, aesm_serves_others_beside_a_slow_or_broken_client)
{
	const char count_keys[] = "\3\0\0\0\xaa\1\0", one_key[] = "\7\0\0\0\xaa\1\4\x08\0\x10\1";
	int slow = connect_to_aesm(count_keys, 5);
	char answer[sizeof(one_key) - 1];

	EQUAL(read(connect_to_aesm("\xff\xff\xff\xff", 4), answer, 1), 0);
	EQUAL(read(connect_to_aesm("\1\0\0\0\xff", 5), answer, 1), 0);
	EQUAL(write(slow, count_keys + 5, 2), 2);
	EQUAL(write(slow, count_keys, 7), 7);
	for (int i = 0; i < 2; i++) {
		EQUAL(recv(slow, answer, sizeof(answer), MSG_WAITALL), sizeof(answer));
		EQUAL(memcmp(answer, one_key, sizeof(answer)), 0);
	}
}

static void map_part(const struct enclave *enclave, char *start, size_t size, int right)
{
	EQUAL(mmap(start, size, PROT_READ | right, MAP_SHARED | MAP_FIXED, enclave->fd, 0), start);
}

/* Runs a function of sdk_crypto.S in an enclave. */
static u64 run_inside(const char *function)
{
	struct enclave *enclave = open_enclave((struct options){ .size = 32 * PAGE });
	char *code = map_pages(1, MAP_PRIVATE);

	memcpy(code, crypto_start, (u64)crypto_end - (u64)crypto_start);
	REQUIRE(!create(enclave) && !add_all(enclave));
	REQUIRE(!add_pages(enclave, enclave->spare - enclave->base, code, PAGE, SECINFO_CODE, true));
	sign(enclave);
	REQUIRE(!initialize(enclave));
	map_part(enclave, enclave->base, DATA_OFFSET, PROT_EXEC);
	map_part(enclave, enclave->base + DATA_OFFSET, enclave->spare - enclave->base - DATA_OFFSET,
		 PROT_WRITE);
	map_part(enclave, enclave->spare, PAGE, PROT_EXEC);
	return CALL(enclave, OP_CALL, enclave->spare + (function - crypto_start));
}

static void same_inside(const char *function)
{
	EQUAL(run_inside(function), ((u64 (*)(void))function)());
}

CHECK(sdk, a_compacted_image_clears_an_enclaves_registers)
{
	EQUAL(run_inside(crypto_reset), 0x1f80);
}

/* Without the feature Intel's runtime turns AVX off, and with it AEX-Notify. */
CHECK(sdk, programs_and_enclaves_have_xsavec)
{
	/* The image lies on two pages that are not there yet. */
	char *pages = map_pages(2, MAP_PRIVATE), *image = pages + PAGE - 192;
	unsigned int eax, ebx, ecx, edx;
	pid_t child;

	__cpuid_count(0xd, 1, eax, ebx, ecx, edx);
	REQUIRE(eax & bit_XSAVEC);
	EQUAL(run_inside(crypto_save), 0x0123456789abcdef);
	same_inside(crypto_save);
	__asm__ volatile("xsavec64 (%0)" : : "r"(image), "a"(7), "d"(0) : "memory");
	EQUAL(((u64 *)image)[65], 1UL << 63 | 7);

	REQUIRE(!mprotect(pages + PAGE, PAGE, PROT_READ));
	child = fork();
	if (!child) {
		__asm__ volatile("xsavec64 (%0)" : : "r"(image), "a"(7), "d"(0) : "memory");
		_exit(0);
	}
	EQUAL(reap(child), -SIGSEGV);
}

static void *drop_pages(void *pages)
{
	for (int round = 0; round < 3000; round++)
		madvise(pages, 2 * PAGE, MADV_DONTNEED);
	return NULL;
}

/* As Gramine's at each OCALL, while another thread has Linux take its code and its image away. */
CHECK(sdk, a_compacted_xrstor_outlives_the_loss_of_its_pages)
{
	/* mov $7, %eax; xor %edx, %edx; xrstor64 (%rdi); ret */
	static const char code[] = "\xb8\x07\0\0\0\x31\xd2\x48\x0f\xae\x2f\xc3";
	const u64 format = 1UL << 63 | 7;
	int file = memfd_create("xrstor", 0);
	pthread_t dropper;
	char *pages;

	REQUIRE(!ftruncate(file, 2 * PAGE) && pwrite(file, code, sizeof(code), 0) > 0);
	REQUIRE(pwrite(file, &format, sizeof(format), PAGE + 520) > 0);
	pages = mmap(NULL, 2 * PAGE, PROT_READ | PROT_EXEC, MAP_SHARED, file, 0);
	REQUIRE(pages != MAP_FAILED && !pthread_create(&dropper, NULL, drop_pages, pages));
	do
		((void (*)(char *))pages)(pages + PAGE);
	while (pthread_tryjoin_np(dropper, NULL));
}

/* The displacement is on the next page, which the processor has to fetch first. */
CHECK(sdk, an_xsavec_may_end_on_a_page_that_is_not_there_yet)
{
	/* mov $7, %eax; xor %edx, %edx; xsavec64 0x40(%rdi); ret */
	static const char code[] = "\xb8\x07\0\0\0\x31\xd2\x48\x0f\xc7\x67\x40\xc3";
	const int start = PAGE - 11;
	u64 *image = map_pages(1, MAP_PRIVATE);
	int file = memfd_create("xsavec", 0);
	char *pages;

	REQUIRE(pwrite(file, code, sizeof(code), start) > 0);
	pages = mmap(NULL, 2 * PAGE, PROT_READ | PROT_EXEC, MAP_SHARED, file, 0);
	/* Two areas, or Linux would map the second page along with the first. */
	REQUIRE(pages != MAP_FAILED && !madvise(pages, PAGE, MADV_RANDOM));
	((void (*)(u64 *))(pages + start))(image);
	EQUAL(image[8 + 65], 1UL << 63 | 7);
}

/* Occlum gives each of its processes thread-local storage in this way. */
CHECK(sdk, an_enclave_keeps_the_segment_bases_that_it_sets)
{
	long interrupts = counter("aex_interrupt");
	pthread_t self = pthread_self();
	u64 base;

	EQUAL(run_inside(crypto_bases), 0x1234);
	__asm__ volatile("rdfsbase %0" : "=r"(base));
	EQUAL(base, self);
	COMPARE(counter("aex_interrupt"), >, interrupts);
}

CHECK(sdk, enclaves_have_aes_ni_and_avx2)
{
	REQUIRE(__builtin_cpu_supports("aes") && __builtin_cpu_supports("avx2"));
	same_inside(crypto_aes);
	same_inside(crypto_avx2);
}

/* Not in the group, since QEMU 7.2 lacks the instructions. */
CHECK(sha_ni, enclaves_have_it)
{
	same_inside(crypto_sha);
}
