/* `elastic` needs a boot pool of 16 MiB that may grow to 512 MiB; `limit`, any that may grow. */
#include <cpuid.h>
#include <elf.h>

#include "check.h"

#define BIG (256 * MIB)

/* Linux leaves the pages in its per-CPU lists out of /proc/meminfo. */
static long free_memory(void)
{
	FILE *zones = fopen("/proc/zoneinfo", "r");
	long total = meminfo("MemFree"), pages;
	char line[256];

	while (fgets(line, sizeof(line), zones))
		if (sscanf(line, " count: %ld", &pages) == 1)
			total += pages * PAGE;
	fclose(zones);
	return total;
}

CHECK(elastic, cpuid_reports_the_limit)
{
	unsigned int a, b, c, d;

	EQUAL(counter("epc_boot_pages") * PAGE, 16 * MIB);
	EQUAL(counter("epc_max_pages") * PAGE, 512 * MIB);
	__cpuid_count(0x12, 2, a, b, c, d);
	EQUAL((u64)d << 32 | (c & -PAGE), 512 * MIB);
}

CHECK(elastic, big_enclave_is_not_paged_and_its_memory_comes_back)
{
	long before = free_memory(), evicted = counter("pages_evicted"), taken;
	struct enclave *enclave = load((struct options){ .heap_pages = BIG / PAGE });

	CALL(enclave, OP_FILL, enclave->heap, BIG / PAGE, 1);
	EQUAL(CALL(enclave, OP_VERIFY, enclave->heap, BIG / PAGE, 1), 0);
	EQUAL(counter("pages_evicted"), evicted);
	COMPARE(counter("epc_guard_pages"), >=, counter("epc_lent_pages") / 511);
	taken = before - free_memory();
	COMPARE(taken, >=, BIG - 20 * MIB);
	unload(enclave);
	AWAIT(counter("epc_lent_pages") == 0);
	EQUAL(counter("epc_guard_pages"), 0);
	note("Linux lent %ld KiB and is still %ld KiB short", taken >> 10, (before - free_memory()) >> 10);
	COMPARE(before - free_memory(), <=, taken / 20);

	/* Linux can use those pages, or the VM would stop. */
	memset(map_pages(BIG / PAGE, MAP_PRIVATE), 1, BIG);
}

CHECK(elastic, kcore_can_be_read_while_pages_are_lent)
{
	struct enclave *enclave = load((struct options){ .heap_pages = 24 * MIB / PAGE });
	int kcore = open("/proc/kcore", O_RDONLY);
	Elf64_Phdr segment, image = {};
	Elf64_Ehdr header;
	long pages = 0;
	char byte;

	COMPARE(counter("epc_lent_pages"), >, 0);
	EQUAL(read(kcore, &header, sizeof(header)), sizeof(header));
	for (int i = 0; i < header.e_phnum; i++) {
		REQUIRE(pread(kcore, &segment, sizeof(segment), header.e_phoff + i * sizeof(segment)) > 0);
		if (segment.p_type != PT_LOAD || segment.p_paddr == ~0UL)
			continue;
		/* The kernel comes first. Linux itself dies on the direct map of its .bss..decrypted. */
		if (!image.p_filesz) {
			image = segment;
			continue;
		}
		/* Pages are lent in long runs, and one read of any would stop the VM. */
		for (u64 at = 0; at < segment.p_filesz; at += 16 * PAGE, pages += 16)
			if (segment.p_paddr + at - image.p_paddr >= image.p_filesz)
				EQUAL(pread(kcore, &byte, 1, segment.p_offset + at), 1);
	}
	COMPARE(pages * PAGE, >=, meminfo("MemTotal"));
	unload(enclave);
}

CHECK(elastic, loading_a_page_at_a_time_is_batched)
{
	struct enclave *enclave = open_enclave((struct options){ .size = 64 * MIB });
	char *page = map_pages(1, MAP_PRIVATE);
	long calls;

	AWAIT(counter("epc_lent_pages") == 0);
	calls = counter("monitor_calls");
	REQUIRE(!create(enclave));
	for (size_t at = 0; at < enclave->size; at += PAGE)
		REQUIRE(!add_pages(enclave, at, page, PAGE, SECINFO_DATA, false));
	sign(enclave);
	REQUIRE(!initialize(enclave));
	calls = counter("monitor_calls") - calls;
	note("%ld monitor calls for 64 MiB", calls);
	COMPARE(calls, <=, 2 * 64);
}

CHECK(elastic, shrinker_takes_free_pages_back_at_once)
{
	int fd = open("/proc/sys/vm/drop_caches", O_WRONLY);

	/* Linux asks for half of what there is, which may not fill one list of the monitor's. */
	for (long mib = 8; mib; mib /= 2) {
		struct options options = { .heap_pages = (16 + mib) * MIB / PAGE };
		struct enclave *enclave = load(options);

		COMPARE(counter("epc_lent_pages"), >=, mib * MIB / PAGE);
		unload(enclave);
		/* Idle pages go too, but the last few hundred only after a second. */
		EQUAL(write(fd, "2", 1), 1);
		COMPARE(counter("epc_lent_pages"), <, 16);
	}
}

CHECK(elastic, surplus_starts_back_before_the_epc_is_idle)
{
	struct enclave *enclave = load((struct options){ .heap_pages = 24 * MIB / PAGE });
	double soonest = 1;

	/* Idle pages wait half a second. The best of three, in case the host stalls the VM. */
	for (int i = 0; i < 3; i++) {
		struct enclave *other = load((struct options){ .heap_pages = 8 * MIB / PAGE });
		long returned = counter("pages_returned");
		double start;

		unload(other);
		start = now();
		AWAIT(counter("pages_returned") > returned);
		soonest = now() - start < soonest ? now() - start : soonest;
		AWAIT(counter("epc_lent_pages") + counter("epc_boot_pages") == counter("epc_used_pages"));
	}
	COMPARE(soonest * 1000, <, 250);
	unload(enclave);
}

/* Takes all but about this much of Linux's memory. */
static void leave_available(long bytes)
{
	AWAIT(counter("epc_lent_pages") == 0);
	while (meminfo("MemAvailable") > bytes)
		map_pages(8 * MIB / PAGE, MAP_PRIVATE | MAP_POPULATE);
}

CHECK(elastic, running_out_of_memory_is_enomem_or_sigbus)
{
	struct enclave *small = load((struct options){ .size = 1024 * MIB });
	struct enclave *greedy = open_enclave((struct options){ .heap_pages = 1024 * MIB / PAGE });
	pid_t child;

	CALL(small, OP_WRITE, small->scratch, 5);
	leave_available(meminfo("MemTotal") / 16 + 16 * MIB);
	REQUIRE(!create(greedy));
	REFUSED(add_all(greedy), ENOMEM);
	if (!(child = fork())) {
		enter_directly(&REQUEST(OP_ACCEPT, small->spare, 1000 * MIB / PAGE,
					SECINFO_DATA | SECINFO_PENDING), LEAF_EENTER, tcs_of(small, 0));
		_exit(0);
	}
	EQUAL(reap(child), -SIGBUS);
	EQUAL(CALL(small, OP_READ, small->scratch), 5);
	REQUIRE(!logged("Out of memory"));

	unload(greedy);
	EQUAL(CALL(load((struct options){}), OP_INCREMENT, 1), 2);
}

CHECK(elastic, free_swap_is_no_memory_to_lend)
{
	long evicted = counter("pages_evicted");

	shell("insmod modules/brd.ko rd_nr=1 rd_size=65536 && mkswap -q /dev/ram0 && swapon /dev/ram0");
	leave_available(meminfo("MemTotal") / 16 + 2 * MIB);
	unload(load((struct options){ .heap_pages = (16 + 20) * MIB / PAGE }));
	shell("swapoff /dev/ram0 && rmmod brd");
	COMPARE(counter("pages_evicted"), >, evicted);
}

CHECK(limit, paging_starts_only_at_the_limit)
{
	long most = counter("epc_max_pages"), evicted = counter("pages_evicted");
	struct enclave *enclave = load((struct options){ .size = 1024 * MIB });
	/* A version array for each 512 pages needs room too. */
	long pages = most - counter("epc_used_pages") - most / 512;

	EQUAL(CALL(enclave, OP_ACCEPT, enclave->spare, pages, SECINFO_DATA | SECINFO_PENDING), 0);
	CALL(enclave, OP_FILL, enclave->spare, pages, 1);
	EQUAL(counter("pages_evicted"), evicted);
	EQUAL(counter("epc_boot_pages") + counter("epc_lent_pages"), most);

	EQUAL(CALL(enclave, OP_ACCEPT, enclave->spare + pages * PAGE, 64, SECINFO_DATA | SECINFO_PENDING), 0);
	COMPARE(counter("pages_evicted"), >, evicted);
	EQUAL(CALL(enclave, OP_VERIFY, enclave->spare, pages, 1), 0);
}
