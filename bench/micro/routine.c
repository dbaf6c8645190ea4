/* An enclave around one routine. Its threads and its heap lie where the test enclave's do. */
#include "micro.h"

struct image routine_image(const char *routine)
{
	return (struct image){
		.parts = { { 0, PAGE, SECINFO_CODE, routines, true } },
		.entry = routine - routines, .threads_offset = THREADS_OFFSET, .thread_size = THREAD_SIZE,
		.thread_parts = { { PAGE, PAGE, SECINFO_DATA, NULL, false } }, .ssa_frames = 1,
	};
}

struct enclave *load_routine(const char *routine, struct options options)
{
	struct image image = routine_image(routine);

	options.image = &image;
	return load(options);
}
