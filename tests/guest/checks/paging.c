/* More than fits: these need a small EPC that can't grow. */
#include "check.h"

CHECK(paging, two_threads_fill_and_check_four_times_the_epc)
{
	long half = 2 * counter("epc_max_pages");
	long evicted = counter("pages_evicted"), reloaded = counter("pages_reloaded");
	struct enclave *enclave = load((struct options){ .threads = 2, .heap_pages = 2 * half });
	struct job jobs[2];

	for (int t = 0; t < 2; t++)
		start(&jobs[t], enclave, t, REQUEST(OP_FILL, enclave->heap + t * half * PAGE, half, 7));
	for (int t = 0; t < 2; t++)
		finish(&jobs[t]);
	/* Each checks what the other wrote. */
	for (int t = 0; t < 2; t++)
		start(&jobs[t], enclave, t, REQUEST(OP_VERIFY, enclave->heap + !t * half * PAGE, half, 7));
	for (int t = 0; t < 2; t++)
		EQUAL(finish(&jobs[t]), 0);
	EQUAL(CALL(enclave, OP_VERIFY, enclave->heap, 1, 8), PAGE / 8);
	COMPARE(counter("pages_evicted") - evicted, >=, 3 * half);
	COMPARE(counter("pages_reloaded") - reloaded, >=, 3 * half);
}

CHECK(paging, eviction_is_batched)
{
	long calls = counter("monitor_calls"), evicted = counter("pages_evicted");

	load((struct options){ .heap_pages = counter("epc_max_pages") + 2048 });
	evicted = counter("pages_evicted") - evicted;
	calls = counter("monitor_calls") - calls;
	note("%ld monitor calls, of every kind, to load with %ld evictions", calls, evicted);
	COMPARE(evicted, >=, 2048);
	COMPARE(calls * 10, <=, evicted);
}

CHECK(paging, one_eviction_takes_pages_of_many_enclaves)
{
	long calls, evicted = counter("pages_evicted");
	struct enclave *big = open_enclave((struct options){ .heap_pages = counter("epc_max_pages") / 2 });

	REQUIRE(!create(big));
	/* Nine pages each, so a call for each enclave would be too many. */
	while (counter("pages_evicted") == evicted)
		load((struct options){});
	calls = counter("monitor_calls");
	evicted = counter("pages_evicted");
	REQUIRE(!add_all(big));
	COMPARE((counter("monitor_calls") - calls) * 15, <=, counter("pages_evicted") - evicted);
}

CHECK(paging, hundred_enclaves_live_at_once)
{
	size_t pages = counter("epc_max_pages") / 100;
	long evicted = counter("pages_evicted");
	struct enclave *enclaves[100];

	for (size_t i = 0; i < COUNT(enclaves); i++) {
		enclaves[i] = load((struct options){ .heap_pages = pages });
		CALL(enclaves[i], OP_FILL, enclaves[i]->heap, pages, i);
	}
	EQUAL(counter("enclaves"), 100);
	for (size_t i = 0; i < COUNT(enclaves); i++)
		EQUAL(CALL(enclaves[i], OP_VERIFY, enclaves[i]->heap, pages, i), 0);
	COMPARE(counter("pages_evicted"), >, evicted);
}

CHECK(paging, thousand_cycles_return_every_page)
{
	long slab = 0;

	for (int i = 0; i < 1000; i++) {
		struct enclave *enclave = load((struct options){});

		EQUAL(CALL(enclave, OP_READ, enclave->scratch), 0);
		CALL(enclave, OP_WRITE, enclave->scratch, 1);
		unload(enclave);
		if (i == 100)
			slab = meminfo("SUnreclaim");
	}
	EQUAL(counter("epc_used_pages"), 0);
	EQUAL(counter("epc_valid_pages"), 0);
	/* Some is freed only after an RCU grace period. */
	AWAIT(meminfo("SUnreclaim") - slab < (long)MIB / 2);
}

CHECK(paging, sigkill_during_paging_frees_everything)
{
	long pages = counter("epc_max_pages") * 5 / 4, reloaded = counter("pages_reloaded");
	long shmem = meminfo("Shmem");
	pid_t child = fork();

	if (!child) {
		struct enclave *enclave = load((struct options){ .heap_pages = pages });

		for (;;)
			CALL(enclave, OP_FILL, enclave->heap, pages, 1);
	}
	while (counter("pages_reloaded") < reloaded + 300)
		usleep(20000);
	REQUIRE(!kill(child, SIGKILL));
	EQUAL(reap(child), -SIGKILL);
	AWAIT(meminfo("Shmem") < shmem + (long)MIB / 2);
}

CHECK(paging, sigkill_ends_a_system_call_that_needs_room)
{
	long evicted = counter("pages_evicted");
	pid_t child = fork();
	int status;

	if (!child) {
		const size_t length = 256 * MIB;
		struct enclave *enclave = load((struct options){ .size = 2 * length });
		int fd = memfd_create("hole", 0);

		/* Linux faults on each page of the buffer, and looks for no signal in between. */
		REQUIRE(!ftruncate(fd, length));
		EQUAL(read(fd, enclave->spare, length), length);
		_exit(0);
	}
	AWAIT(counter("pages_evicted") > evicted);
	REQUIRE(!kill(child, SIGKILL));
	AWAIT(waitpid(child, &status, WNOHANG) == child);
	REQUIRE(WIFSIGNALED(status));
	EQUAL(WTERMSIG(status), SIGKILL);
}

CHECK(paging, processes_that_grow_and_page_at_once_keep_their_data)
{
	long pages = counter("epc_max_pages") / 2, evicted = counter("pages_evicted");
	pid_t children[4];

	for (size_t i = 0; i < COUNT(children); i++) {
		if ((children[i] = fork()))
			continue;
		struct enclave *enclave = load((struct options){ .size = 1024 * MIB });

		EQUAL(CALL(enclave, OP_ACCEPT, enclave->spare, pages, SECINFO_DATA | SECINFO_PENDING), 0);
		CALL(enclave, OP_FILL, enclave->spare, pages, i);
		EQUAL(CALL(enclave, OP_VERIFY, enclave->spare, pages, i), 0);
		_exit(0);
	}
	for (size_t i = 0; i < COUNT(children); i++)
		EQUAL(reap(children[i]), 0);
	COMPARE(counter("pages_evicted"), >, evicted);
}

CHECK(paging, evicted_pages_are_charged_to_their_enclaves_cgroup)
{
	long pages = counter("epc_max_pages") * 3 / 4;
	char text[4096];

	join_group("owner");
	load((struct options){ .heap_pages = pages });
	join_group("evictor");
	load((struct options){ .heap_pages = pages });
	read_text("/run/groups/evictor/memory.stat", text, sizeof(text));
	REQUIRE(strstr(text, "\nshmem 0\n"));
	read_text("/run/groups/owner/memory.stat", text, sizeof(text));
	REQUIRE(strstr(text, "\nshmem ") && !strstr(text, "\nshmem 0\n"));
}

/* Has Linux write the pages that this process's enclaves have had evicted to its swap device. */
static void swap_out_evicted_pages(void)
{
	int reclaim = open("/run/groups/swapped/memory.reclaim", O_WRONLY);

	/* The write fails when there was less to reclaim. */
	AWAIT(write(reclaim, "64M", 3) < 0 && meminfo("SwapCached") == 0 &&
	      meminfo("SwapTotal") - meminfo("SwapFree") >= (long)MIB);
}

CHECK(paging, evicted_page_may_be_swapped_and_is_sigbus_if_changed)
{
	const size_t swap_size = 8 * MIB;
	long pages = counter("epc_max_pages") + 2 * MIB / PAGE;
	struct enclave *enclave;
	char *swap;
	pid_t child;

	shell("insmod modules/loop.ko && head -c %zu /dev/zero >/run/swap && "
	      "losetup /dev/loop0 /run/swap && mkswap -q /dev/loop0 && swapon /dev/loop0", swap_size);
	swap = mmap(NULL, swap_size, PROT_READ | PROT_WRITE, MAP_SHARED, open("/run/swap", O_RDWR), 0);
	REQUIRE(swap != MAP_FAILED);

	/* In a group of its own and locked, so that nothing but evicted pages is swapped. */
	if (!(child = fork())) {
		join_group("swapped");
		REQUIRE(!mlockall(MCL_CURRENT | MCL_FUTURE | MCL_ONFAULT));
		enclave = load((struct options){ .heap_pages = pages });
		CALL(enclave, OP_FILL, enclave->heap, pages, 1);
		swap_out_evicted_pages();
		EQUAL(CALL(enclave, OP_VERIFY, enclave->heap, pages, 1), 0);

		swap_out_evicted_pages();
		for (size_t at = PAGE; at < swap_size; at += PAGE)
			swap[at + 100] ^= 1;
		enter_directly(&REQUEST(OP_VERIFY, enclave->heap, pages, 1), LEAF_EENTER,
			       tcs_of(enclave, 0));
		_exit(0);
	}
	EQUAL(reap(child), -SIGBUS);
	REQUIRE(logged("the monitor refused an evicted page"));
	shell("swapoff /dev/loop0 && losetup -d /dev/loop0 && rm /run/swap");
}
