/*
 * For NSGX_SECONDS, enclaves are created, grown, paged, asked for keys and killed, all at once, while
 * Linux is short of memory. Another is called without pause. It needs a small EPC that may grow.
 */
#include <stdatomic.h>

#include "check.h"

#define OUTSIDE_PAGES 64
/* The first roles, which never leave a CPU idle. */
#define BUSY_ROLES 3

/* Shared by all processes. */
static struct {
	atomic_long lives, kills, squeezes, swaps;
	atomic_bool stop;
	_Alignas(u64) uint8_t key[16];
} *shared;

static void in_halves(struct enclave *enclave, enum op op, long half, u64 seed)
{
	struct job jobs[2];

	/* Each thread checks what the other wrote. */
	for (int t = 0; t < 2; t++)
		start(&jobs[t], enclave, t ^ (op == OP_VERIFY),
		      REQUEST(op, enclave->heap + t * half * PAGE, half, seed));
	for (int t = 0; t < 2; t++)
		EQUAL(finish(&jobs[t]), 0);
}

static void live_once(void)
{
	long half = 1 + below(counter("epc_max_pages") / 3), grown = 1 + below(64);
	struct enclave *enclave = load((struct options){ .threads = 2, .heap_pages = 2 * half, .size = 64 * MIB });
	char *outside = map_pages(OUTSIDE_PAGES, MAP_PRIVATE);
	u64 seed = below(-1);
	uint8_t key[16];

	CALL(enclave, OP_FILL, outside, OUTSIDE_PAGES, seed);
	in_halves(enclave, OP_FILL, half, seed);
	EQUAL(CALL(enclave, OP_ACCEPT, enclave->spare, grown, SECINFO_DATA | SECINFO_PENDING), 0);
	EQUAL(CALL(enclave, OP_READ, enclave->spare + below(grown * PAGE / 8) * 8), 0);
	CALL(enclave, OP_FILL, enclave->spare, grown, seed);
	REQUIRE(!madvise(outside, OUTSIDE_PAGES * PAGE, MADV_PAGEOUT));
	shared->swaps += meminfo("SwapFree") < meminfo("SwapTotal");
	signer_seal_key(enclave, key);
	EQUAL(memcmp(key, shared->key, sizeof(key)), 0);
	in_halves(enclave, OP_VERIFY, half, seed);
	EQUAL(CALL(enclave, OP_VERIFY, enclave->spare, grown, seed), 0);
	EQUAL(CALL(enclave, OP_VERIFY, outside, OUTSIDE_PAGES, seed), 0);
	munmap(outside, OUTSIDE_PAGES * PAGE);
	unload(enclave);
	shared->lives++;
}

static void be_killed_once(void)
{
	u64 seed = below(-1);
	pid_t child = fork();

	REQUIRE(child >= 0);
	if (!child) {
		seed_thread(seed);
		for (;;)
			live_once();
	}
	usleep(below(2000000));
	REQUIRE(!kill(child, SIGKILL));
	EQUAL(reap(child), -SIGKILL);
	shared->kills++;
}

static void chatter_once(void)
{
	struct enclave *enclave = load((struct options){});
	u64 *count = map_pages(1, MAP_PRIVATE), calls = 0;

	for (double end = now() + 2; now() < end; calls++) {
		struct request request = REQUEST(OP_TALLY, count, calls);

		if (calls / 100 % 2)
			call_on(enclave, 0, &request);
		else
			EQUAL(enter_patched(tcs_of(enclave, 0), LEAF_EENTER, &request).function, LEAF_EEXIT);
		EQUAL(request.result, calls + 1);
		if (!below(500))
			REQUIRE(!madvise(count, PAGE, MADV_PAGEOUT));
	}
	EQUAL(*count, calls);
	munmap(count, PAGE);
	unload(enclave);
}

/* Takes memory until Linux swaps and has none to lend, and checks it before giving it back. */
static void squeeze_once(void)
{
	const size_t chunk = 2 * MIB / PAGE;
	u64 *chunks[1024];
	size_t count = 0;

	while (count < COUNT(chunks) && meminfo("MemAvailable") > (long)(4 * MIB) &&
	       meminfo("SwapFree") > meminfo("SwapTotal") * 3 / 4) {
		chunks[count] = map_pages(chunk, MAP_PRIVATE);
		for (size_t at = 0; at < chunk * PAGE / 8; at += PAGE / 8)
			chunks[count][at] = pattern(chunks[count] + at, 1);
		count++;
	}
	shared->squeezes += meminfo("MemAvailable") < meminfo("MemTotal") / 16;
	sleep(2);
	while (count--) {
		for (size_t at = 0; at < chunk * PAGE / 8; at += PAGE / 8)
			EQUAL(chunks[count][at], pattern(chunks[count] + at, 1));
		munmap(chunks[count], chunk * PAGE);
	}
	sleep(3);
}

static void signal_the_busy(const pid_t *groups, int signal)
{
	for (int i = 0; i < BUSY_ROLES; i++)
		REQUIRE(!kill(-groups[i], signal));
}

CHECK(soak, no_result_is_wrong_and_no_page_is_lost)
{
	void (*const roles[])(void) = { live_once, live_once, be_killed_once, chatter_once, squeeze_once };
	long seconds = setting("NSGX_SECONDS", 15);
	struct enclave *first = load((struct options){});
	long evicted = counter("pages_evicted"), reloaded = counter("pages_reloaded");
	long lent = counter("pages_lent"), handed_over = counter("handed_over");
	long posted = counter("posted_entries");
	pid_t groups[COUNT(roles)];
	int status;

	alarm(seconds + 300);
	shell("insmod modules/brd.ko rd_nr=1 rd_size=65536 && mkswap -q /dev/ram0 && "
	      "dd if=/dev/zero of=/dev/ram0 bs=1M seek=1 count=63 oflag=direct status=none && swapon /dev/ram0");
	shared = map_pages(1, MAP_SHARED);
	signer_seal_key(first, shared->key);
	unload(first);
	/* A long run is many checks in one boot. */
	shell("key=%lx; [ -e /run/soak-key ] || echo $key >/run/soak-key; [ $(cat /run/soak-key) = $key ]",
	      *(u64 *)shared->key);
	for (size_t i = 0; i < COUNT(roles); i++) {
		groups[i] = fork();
		setpgid(groups[i], 0);
		if (groups[i])
			continue;
		seed_thread(setting("NSGX_SEED", 1) * COUNT(roles) + i);
		do
			roles[i]();
		while (!shared->stop);
		_exit(0);
	}
	for (double end = now() + seconds; now() < end; sleep(4)) {
		EQUAL(waitpid(-1, &status, WNOHANG), 0);
		/* So that a resident has an idle CPU now and then. */
		signal_the_busy(groups, SIGSTOP);
		sleep(1);
		signal_the_busy(groups, SIGCONT);
	}
	shared->stop = true;
	for (size_t i = 0; i < COUNT(roles); i++) {
		REQUIRE(wait(&status) > 0);
		EQUAL(status, 0);
	}
	shell("swapoff /dev/ram0 && rmmod brd");
	AWAIT(counter("epc_lent_pages") == 0);
	EQUAL(counter("pages_returned"), counter("pages_lent"));
	note("%ld enclaves lived to their end, %ld were killed, and memory ran out %ld times",
	     (long)shared->lives, (long)shared->kills, (long)shared->squeezes);
	evicted = counter("pages_evicted") - evicted;
	reloaded = counter("pages_reloaded") - reloaded;
	lent = counter("pages_lent") - lent;
	note("%ld pages were evicted, %ld reloaded and %ld lent", evicted, reloaded, lent);
	note("residents took %ld calls, %ld of them from desks", counter("handed_over") - handed_over,
	     counter("posted_entries") - posted);
	REQUIRE(reloaded && lent && shared->squeezes && shared->swaps);
}
