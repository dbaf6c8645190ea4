#include <dlfcn.h>
#include <openssl/core_names.h>
#include <openssl/pem.h>
#include <sys/param.h>

#include "check.h"

#define EXINFO 1
#define TCS_AEX_NOTIFY 2
/* x87, SSE and AVX. */
#define XFRM 7
#define ZEROS_SIZE (256 * PAGE)

_Static_assert(sizeof(struct secs) == PAGE && sizeof(struct sigstruct) == 1808, "Intel's sizes");
_Static_assert(sizeof(struct tcs) == PAGE, "Intel's size");

extern const char signer_pem[];

static const struct image test_enclave = {
	.parts = {
		{ 0, DATA_OFFSET, SECINFO_CODE, enclave_image, true },
		{ DATA_OFFSET, PAGE, SECINFO_DATA, enclave_image + DATA_OFFSET, true },
		{ SCRATCH_OFFSET, PAGE, SECINFO_DATA, NULL, false },
	},
	.threads_offset = THREADS_OFFSET, .thread_size = THREAD_SIZE, .ssa_frames = SSA_FRAMES,
	.thread_parts = { { PAGE, THREAD_SIZE - PAGE, SECINFO_DATA, NULL, false } },
};

int nsgx_device;
static EVP_PKEY *signer;
static void *vdso_entry;
static char *zeros;

void loader_init(void)
{
	REQUIRE(signer = PEM_read_bio_PrivateKey(BIO_new_mem_buf(signer_pem, -1), NULL, NULL, NULL));
	REQUIRE(vdso_entry = dlsym(dlopen("linux-vdso.so.1", RTLD_NOW | RTLD_NOLOAD),
				   "__vdso_sgx_enter_enclave"));
	REQUIRE((nsgx_device = open("/dev/nsgx", O_RDWR | O_CLOEXEC)) >= 0);
	zeros = map_pages(ZEROS_SIZE / PAGE, MAP_PRIVATE);
}

static char *reserve_aligned(size_t size)
{
	// cppcheck-suppress invalidFunctionArg ; an anonymous mapping has no file
	char *area = mmap(NULL, 2 * size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	size_t skip = -(u64)area % size;
	char *start = (char *)((u64)area + skip);

	REQUIRE(area != MAP_FAILED);
	munmap(area, skip);
	munmap(start + size, size - skip);
	return start;
}

static size_t thread_offset(const struct enclave *enclave, int thread)
{
	return enclave->image.threads_offset + thread * enclave->image.thread_size;
}

struct enclave *open_enclave(struct options options)
{
	struct enclave *enclave = calloc(1, sizeof(*enclave));
	size_t heap, end;

	options.threads = options.threads ?: 1;
	enclave->image = *(options.image ?: &test_enclave);
	heap = thread_offset(enclave, options.threads);
	end = heap + options.heap_pages * PAGE;
	for (enclave->size = options.size ?: PAGE; enclave->size < end;)
		enclave->size *= 2;

	enclave->options = options;
	enclave->base = options.base ?: reserve_aligned(enclave->size);
	enclave->scratch = enclave->base + SCRATCH_OFFSET;
	enclave->heap = enclave->base + heap;
	enclave->spare = enclave->base + end;
	enclave->secs = (struct secs){
		.size = enclave->size, .base = (u64)enclave->base, .ssa_frame_size = 1,
		.miscselect = EXINFO, .attributes = ATTRIBUTE_MODE64 | options.attributes,
		.xfrm = XFRM, .config_svn = options.config_svn,
	};
	enclave->hash = EVP_MD_CTX_new();
	REQUIRE(EVP_DigestInit(enclave->hash, EVP_sha256()));
	enclave->fd = open("/dev/sgx_enclave", O_RDWR);
	REQUIRE(enclave->fd >= 0);
	return enclave;
}

static void measure_step(struct enclave *enclave, const char *leaf, u64 first, u64 second)
{
	u64 block[8] = { 0, first, second };

	memcpy(block, leaf, strlen(leaf));
	EVP_DigestUpdate(enclave->hash, block, sizeof(block));
}

int create(struct enclave *enclave)
{
	struct sgx_enclave_create params = { (u64)&enclave->secs };

	if (ioctl(enclave->fd, SGX_IOC_ENCLAVE_CREATE, &params))
		return -1;
	/* A 4-byte SSAFRAMESIZE, then the 8-byte size. */
	measure_step(enclave, "ECREATE", 1 | enclave->size << 32, enclave->size >> 32);
	return 0;
}

static int add_by_ioctl(struct enclave *enclave, size_t offset, const void *source, size_t length,
			u64 flags, bool measure)
{
	u64 secinfo[8] = { flags };

	for (size_t done = 0; done < length;) {
		struct sgx_enclave_add_pages params = {
			(u64)source + done, offset + done, length - done, (u64)secinfo,
			measure ? SGX_PAGE_MEASURE : 0, 0,
		};

		if (ioctl(enclave->fd, SGX_IOC_ENCLAVE_ADD_PAGES, &params))
			return -1;
		done += params.count;
	}
	return 0;
}

void add_unhashed(struct enclave *enclave, size_t offset, const void *source, size_t length,
		  u64 flags, bool measure)
{
	REQUIRE(!add_by_ioctl(enclave, offset, source, length, flags, measure));
}

void hash_pages(struct enclave *enclave, size_t offset, const void *source, size_t length, u64 flags,
		bool measure)
{
	for (size_t page = 0; page < length; page += PAGE) {
		measure_step(enclave, "EADD", offset + page, flags);
		for (size_t at = page; measure && at < page + PAGE; at += 256) {
			measure_step(enclave, "EEXTEND", offset + at, 0);
			EVP_DigestUpdate(enclave->hash, (const char *)source + at, 256);
		}
	}
}

int add_pages(struct enclave *enclave, size_t offset, const void *source, size_t length, u64 flags,
	      bool measure)
{
	if (add_by_ioctl(enclave, offset, source, length, flags, measure))
		return -1;
	hash_pages(enclave, offset, source, length, flags, measure);
	return 0;
}

/* The part's offset counts from `origin`. */
static int add_part(struct enclave *enclave, size_t origin, struct part part)
{
	size_t step = part.source ? part.length : ZEROS_SIZE;

	for (size_t at = 0; at < part.length; at += step)
		if (add_pages(enclave, origin + part.offset + at, part.source ?: zeros,
			      MIN(step, part.length - at), part.flags, part.measured))
			return -1;
	return 0;
}

struct tcs make_tcs(const struct enclave *enclave, int thread)
{
	const struct image *image = &enclave->image;
	size_t offset = thread_offset(enclave, thread);

	return (struct tcs){
		.flags = enclave->options.attributes & ATTRIBUTE_AEX_NOTIFY ? TCS_AEX_NOTIFY : 0,
		.ssa = offset + PAGE, .frames = image->ssa_frames, .entry = image->entry,
		.gs = image->thread_locals ? offset + image->thread_locals : 0,
		.fs_limit = 0xfff, .gs_limit = 0xfff,
	};
}

static int add_thread(struct enclave *enclave, int thread)
{
	size_t offset = thread_offset(enclave, thread);
	struct tcs tcs = make_tcs(enclave, thread);

	if (add_pages(enclave, offset, &tcs, PAGE, SECINFO_TCS, true))
		return -1;
	for (size_t i = 0; i < COUNT(enclave->image.thread_parts); i++)
		if (add_part(enclave, offset, enclave->image.thread_parts[i]))
			return -1;
	return 0;
}

int add_all(struct enclave *enclave)
{
	struct part heap = { .length = enclave->spare - enclave->heap, .flags = SECINFO_DATA };

	for (size_t i = 0; i < COUNT(enclave->image.parts); i++)
		if (add_part(enclave, 0, enclave->image.parts[i]))
			return -1;
	for (int thread = 0; thread < enclave->options.threads; thread++)
		if (add_thread(enclave, thread))
			return -1;
	return add_part(enclave, enclave->heap - enclave->base, heap);
}

/* Intel's manual, "Enclave Signature Structure": Q1 and Q2 are the quotients of s^2 and s^3. */
static void add_signature(struct sigstruct *sigstruct)
{
	BIGNUM *n = NULL, *s = BN_new(), *product = BN_new(), *q = BN_new(), *rest = BN_new();
	EVP_MD_CTX *context = EVP_MD_CTX_new();
	BN_CTX *scratch = BN_CTX_new();
	unsigned char signature[384];
	size_t size = sizeof(signature);

	REQUIRE(EVP_DigestSignInit(context, NULL, EVP_sha256(), NULL, signer));
	EVP_DigestSignUpdate(context, sigstruct, 128);
	EVP_DigestSignUpdate(context, &sigstruct->miscselect, 128);
	REQUIRE(EVP_DigestSignFinal(context, signature, &size));
	REQUIRE(EVP_PKEY_get_bn_param(signer, OSSL_PKEY_PARAM_RSA_N, &n));
	BN_bin2bn(signature, size, s);
	BN_bn2lebinpad(n, sigstruct->modulus, size);
	BN_bn2lebinpad(s, sigstruct->signature, size);
	BN_sqr(product, s, scratch);
	BN_div(q, rest, product, n, scratch);
	BN_bn2lebinpad(q, sigstruct->q1, size);
	BN_mul(product, rest, s, scratch);
	BN_div(q, rest, product, n, scratch);
	BN_bn2lebinpad(q, sigstruct->q2, size);

	BN_free(n), BN_free(s), BN_free(product), BN_free(q), BN_free(rest);
	BN_CTX_free(scratch);
	EVP_MD_CTX_free(context);
}

void sign(struct enclave *enclave)
{
	/* Signing is slow on an emulated CPU, and most enclaves are like the last. */
	static __thread struct sigstruct last;
	struct sigstruct *sigstruct = &enclave->sigstruct;

	*sigstruct = (struct sigstruct){
		.header = { 6, [4] = 0xe1, [10] = 1 },
		.header2 = { 1, 1, [4] = 0x60, [8] = 0x60, [12] = 1 },
		.exponent = 3, .miscselect = EXINFO, .misc_mask = -1, .svn = 2,
		.attributes = enclave->secs.attributes, .attribute_mask = -1,
		.xfrm = XFRM, .xfrm_mask = -1,
	};
	REQUIRE(EVP_DigestFinal(enclave->hash, sigstruct->mrenclave, NULL));
	if (memcmp(&last.miscselect, &sigstruct->miscselect, 128)) {
		add_signature(sigstruct);
		last = *sigstruct;
	}
	*sigstruct = last;
}

int initialize(struct enclave *enclave)
{
	struct sgx_enclave_init params = { (u64)&enclave->sigstruct };

	return ioctl(enclave->fd, SGX_IOC_ENCLAVE_INIT, &params);
}

void map_enclave(struct enclave *enclave)
{
	size_t code_size = enclave->image.parts[0].length;
	char *data = enclave->base + code_size;

	EQUAL(mmap(enclave->base, code_size, PROT_READ | PROT_EXEC, MAP_SHARED | MAP_FIXED,
		   enclave->fd, 0), enclave->base);
	EQUAL(mmap(data, enclave->size - code_size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
		   enclave->fd, 0), data);
}

struct enclave *load(struct options options)
{
	struct enclave *enclave = open_enclave(options);

	REQUIRE(!create(enclave));
	REQUIRE(!add_all(enclave));
	sign(enclave);
	REQUIRE(!initialize(enclave));
	map_enclave(enclave);
	return enclave;
}

void unload(struct enclave *enclave)
{
	REQUIRE(!munmap(enclave->base, enclave->size));
	REQUIRE(!close(enclave->fd));
	EVP_MD_CTX_free(enclave->hash);
	free(enclave);
}

char *tcs_of(const struct enclave *enclave, int thread)
{
	return enclave->base + thread_offset(enclave, thread);
}

struct sgx_enclave_run enter_tcs(void *tcs, int leaf, struct request *request)
{
	struct sgx_enclave_run run = { .tcs = (u64)tcs };

	EQUAL(enter_vdso(request, leaf, &run, vdso_entry), 0);
	return run;
}

void *library_function(const char *library, const char *name)
{
	void *handle = dlopen(library, RTLD_NOW), *function;

	if (!handle)
		fail(__FILE__, __LINE__, "%s", dlerror());
	REQUIRE(function = dlsym(handle, name));
	// cppcheck-suppress resourceLeak ; the function needs its library
	return function;
}

struct sgx_enclave_run enter_patched(void *tcs, int leaf, struct request *request)
{
	static void *entry;
	struct sgx_enclave_run run = { .tcs = (u64)tcs };

	entry = entry ?: library_function("libnsgx_entry.so", "__vdso_sgx_enter_enclave");
	EQUAL(enter_vdso(request, leaf, &run, entry), 0);
	return run;
}

u64 call_on(struct enclave *enclave, int thread, struct request *request)
{
	struct sgx_enclave_run run = enter_tcs(tcs_of(enclave, thread), LEAF_EENTER, request);

	if (run.function != LEAF_EEXIT)
		fail(__FILE__, __LINE__,
		     "request %lu: leaf %u got vector %u, code %#x, address %#llx; the base is %p",
		     request->op, run.function, run.exception_vector, run.exception_error_code,
		     run.exception_addr, enclave->base);
	return request->result;
}

static void *run_job(void *argument)
{
	struct job *job = argument;

	call_on(job->enclave, job->thread, &job->request);
	return NULL;
}

void start(struct job *job, struct enclave *enclave, int thread, struct request request)
{
	*job = (struct job){ .enclave = enclave, .thread = thread, .request = request };
	EQUAL(pthread_create(&job->id, NULL, run_job, job), 0);
}

u64 finish(struct job *job)
{
	EQUAL(pthread_join(job->id, NULL), 0);
	return job->request.result;
}
