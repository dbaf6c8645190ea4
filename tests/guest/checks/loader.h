/*
 * Builds, signs and calls enclaves, for the checks and the benchmarks. A step that must work ends
 * the process if it doesn't.
 */
#ifndef LOADER_H
#define LOADER_H

#include <asm/sgx.h>
#include <openssl/evp.h>
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>

#include "enclave/enclave.h"

#define ATTRIBUTE_DEBUG (1 << 1)
#define ATTRIBUTE_MODE64 (1 << 2)
#define ATTRIBUTE_PROVISION (1 << 4)
#define ATTRIBUTE_KSS (1 << 7)
#define ATTRIBUTE_AEX_NOTIFY (1 << 10)

#define SECINFO_R 1
#define SECINFO_W 2
#define SECINFO_X 4
#define SECINFO_PENDING 8
#define SECINFO_MODIFIED 16
#define SECINFO_PR 32
#define SECINFO_TCS 0x100
#define SECINFO_REG 0x200
#define SECINFO_TRIM 0x400
#define SECINFO_CODE (SECINFO_REG | SECINFO_R | SECINFO_X)
#define SECINFO_DATA (SECINFO_REG | SECINFO_R | SECINFO_W)

struct secs {
	u64 size, base;
	uint32_t ssa_frame_size, miscselect;
	uint8_t reserved[24];
	u64 attributes, xfrm;
	uint8_t reserved2[128], config_id[64];
	uint16_t product, svn, config_svn;
	uint8_t reserved3[3834];
};

struct sigstruct {
	uint8_t header[16];
	uint32_t vendor, date;
	uint8_t header2[16], reserved[88], modulus[384];
	uint32_t exponent;
	uint8_t signature[384];
	uint32_t miscselect, misc_mask;
	uint8_t reserved2[4], family[16];
	u64 attributes, xfrm, attribute_mask, xfrm_mask;
	uint8_t mrenclave[32], reserved3[16], extended_product[16];
	uint16_t product, svn;
	uint8_t reserved4[12], q1[384], q2[384];
};

struct tcs {
	_Alignas(PAGE) u64 state;
	u64 flags, ssa;
	uint32_t current_frame, frames;
	u64 entry, aep, fs, gs;
	uint32_t fs_limit, gs_limit;
	uint8_t reserved[4024];
};

#define TCS_FLAGS offsetof(struct tcs, flags)
#define DBGOPTIN 1

/* Pages that are added alike. Without a source they are zeros. */
struct part {
	size_t offset, length;
	u64 flags;
	const void *source;
	bool measured;
};

/* An enclave is its parts, then its threads, then its heap. Unused parts have no length. */
struct image {
	/* The first is the code, at offset 0. */
	struct part parts[3];
	size_t entry, threads_offset, thread_size;
	/* A thread starts with its TCS and its SSA frames. These offsets count from the TCS. */
	struct part thread_parts[2];
	uint32_t ssa_frames;
	/* Where GS points. Zero is the enclave's base. */
	size_t thread_locals;
};

/* Zero is a good value for each. */
struct options {
	/* Another than the test enclave. It is copied. */
	const struct image *image;
	int threads;
	size_t heap_pages;
	/* ELRANGE. What lies past the heap is mapped too, and gets its pages by EAUG. */
	size_t size;
	u64 attributes;
	uint16_t config_svn;
	/* Where to put it, in the place of whatever is there. */
	char *base;
};

struct enclave {
	int fd;
	struct options options;
	struct image image;
	char *base, *scratch, *heap, *spare;
	size_t size;
	struct secs secs;
	struct sigstruct sigstruct;
	EVP_MD_CTX *hash;
};

/* A request that runs on a thread of its own. */
struct job {
	struct enclave *enclave;
	int thread;
	struct request request;
	pthread_t id;
};

/* The flat file that embedded.S holds. */
extern const char enclave_image[];

void loader_init(void);

/* All the steps below. */
struct enclave *load(struct options options);
void unload(struct enclave *enclave);

/* Those that return int return the ioctl's result. */
struct enclave *open_enclave(struct options options);
int create(struct enclave *enclave);
int add_pages(struct enclave *enclave, size_t offset, const void *source, size_t length, u64 flags,
	      bool measure);
int add_all(struct enclave *enclave);
void sign(struct enclave *enclave);
int initialize(struct enclave *enclave);
void map_enclave(struct enclave *enclave);

/* The two halves of add_pages(), for benchmarks that must not count the hashing. */
void add_unhashed(struct enclave *enclave, size_t offset, const void *source, size_t length,
		  u64 flags, bool measure);
void hash_pages(struct enclave *enclave, size_t offset, const void *source, size_t length, u64 flags,
		bool measure);
struct tcs make_tcs(const struct enclave *enclave, int thread);

char *tcs_of(const struct enclave *enclave, int thread);
/* Calls a function that keeps the vDSO's contract, with `argument` for the enclave's RDI. */
int enter_vdso(void *argument, int leaf, struct sgx_enclave_run *run, void *function);
/* Through the vDSO. An ERESUME must come from the function that made the EENTER. */
struct sgx_enclave_run enter_tcs(void *tcs, int leaf, struct request *request);
/* A function of a library that is found by its bare name, as any program would find it. */
void *library_function(const char *library, const char *name);
/* The same as enter_tcs(), through libnsgx_entry.so. */
struct sgx_enclave_run enter_patched(void *tcs, int leaf, struct request *request);
/* Carries out a request, which must end with EEXIT, and returns its result. */
u64 call_on(struct enclave *enclave, int thread, struct request *request);

#define REQUEST(op, ...) REQUEST_(op, __VA_ARGS__, 0, 0, 0, 0)
#define REQUEST_(op, a, b, c, d, ...) \
	((struct request){ op, (u64)(a), (u64)(b), (u64)(c), (u64)(d), 0 })
#define CALL(enclave, ...) call_on(enclave, 0, &REQUEST(__VA_ARGS__))
#define TRY(enclave, thread, ...) \
	enter_tcs(tcs_of(enclave, thread), LEAF_EENTER, &REQUEST(__VA_ARGS__))

void start(struct job *job, struct enclave *enclave, int thread, struct request request);
u64 finish(struct job *job);

/* With a bare ENCLU, which is at direct_enclu and is its own AEP. */
void enter_directly(struct request *request, int leaf, void *tcs);
extern const char direct_enclu[];

struct exception {
	u64 leaf, vector, error_code, address;
};

/* With NSGX_IOC_ENTER on nsgx_device, as if from an ENCLU at ioctl_enclu. See enter.S. */
int enter_by_ioctl(struct request *request, int leaf, void *tcs, struct exception *exception);
extern const char ioctl_enclu[];
extern int nsgx_device;

#endif
