/* Loads the image. Both sides have one layout: the image, the enclave's threads, then the heap. */
#include <cpuid.h>

#include "harness.h"

static const struct image_header *const header = (const void *)enclave_image;

static size_t heap_offset(void)
{
	return header->end + THREADS * THREAD_BYTES;
}

static void load_enclave(struct instance *instance)
{
	/* No EEXTEND: hashing is slow on the emulator, and no figure of this suite includes loading. */
	const struct image image = {
		.parts = {
			{ 0, header->data, SECINFO_CODE, enclave_image, false },
			{ header->data, header->end - header->data, SECINFO_DATA,
			  enclave_image + header->data, false },
		},
		.entry = header->enclave_entry, .threads_offset = header->end, .thread_size = THREAD_BYTES,
		.thread_parts = {
			{ PAGE, THREAD_LOCALS, SECINFO_DATA, NULL, false },
			{ THREAD_STACK, THREAD_BYTES - THREAD_STACK, SECINFO_DATA, NULL, false },
		},
		.ssa_frames = 2, .thread_locals = THREAD_LOCALS,
	};

	instance->enclave = load((struct options){
		.image = &image, .threads = THREADS, .heap_pages = (instance->size - heap_offset()) / PAGE,
	});
	instance->base = instance->enclave->base;
	for (int i = 0; i < THREADS; i++)
		instance->threads[i].run.tcs = (u64)tcs_of(instance->enclave, i);
}

static void load_natively(struct instance *instance)
{
	instance->base = map_pages(instance->size / PAGE, MAP_PRIVATE);
	memcpy(instance->base, enclave_image, header->end);
	REQUIRE(!mprotect(instance->base, header->data, PROT_READ | PROT_EXEC));
	instance->native_entry = (void *)(instance->base + header->native_entry);
}

struct instance *open_instance(enum side side, size_t heap_size)
{
	struct instance *instance = calloc(1, sizeof(*instance));
	struct start given = { .outside = side == NATIVE ? serve_ocall : NULL };

	REQUIRE(instance);
	/* A mebibyte more, for what is small. */
	instance->size = heap_offset() + (heap_size / PAGE * PAGE) + MIB;
	(side == NATIVE ? load_natively : load_enclave)(instance);
	given.heap = instance->base + heap_offset();
	given.end = instance->base + instance->size;
	for (int leaf = 0; leaf < CPUID_LEAVES; leaf++) {
		uint32_t *words = given.cpuid[leaf];

		__cpuid_count(leaf, 0, words[0], words[1], words[2], words[3]);
	}
	ECALL(instance, ECALL_start, .buffer = &given);
	return instance;
}

void close_instance(struct instance *instance)
{
	if (instance->enclave)
		unload(instance->enclave);
	else
		REQUIRE(!munmap(instance->base, instance->size));
	free(instance);
}
