/* What a process may do to its memory, with an enclave in it. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <ucontext.h>

#include "check.h"

#define HUGE_PAGE (2 * MIB)
#define COLLAPSE 25
#define PAGEMAP_SWAPPED (1UL << 62)
#define PAGEMAP_FRAME ((1UL << 55) - 1)

CHECK(process, fork_shares_the_enclave_and_copies_the_rest)
{
	struct enclave *enclave = load((struct options){});
	u64 *outside = map_pages(1, MAP_PRIVATE);
	int go[2];
	pid_t child;

	CALL(enclave, OP_WRITE, outside, 1);
	REQUIRE(!pipe(go));
	if (!(child = fork())) {
		EQUAL(read(go[0], go, 1), 1);
		EQUAL(CALL(enclave, OP_READ, outside), 1);
		CALL(enclave, OP_WRITE, outside, 3);
		CALL(enclave, OP_WRITE, enclave->scratch, 4);
		_exit(0);
	}
	CALL(enclave, OP_WRITE, outside, 2);
	EQUAL(write(go[1], "", 1), 1);
	EQUAL(reap(child), 0);
	EQUAL(*outside, 2);
	EQUAL(CALL(enclave, OP_READ, enclave->scratch), 4);
}

CHECK(process, fork_under_a_running_thread_copies_on_write)
{
	volatile u64 *count = map_pages(1, MAP_PRIVATE);
	struct job job;

	start(&job, load((struct options){}), 0, REQUEST(OP_COUNT, 0, count));
	AWAIT(*count);
	for (int i = 0; i < 10; i++) {
		pid_t child = fork();

		if (!child) {
			u64 seen = *count;

			usleep(20000);
			EQUAL(*count, seen);
			_exit(0);
		}
		EQUAL(reap(child), 0);
	}
	job.request.a = 1;
	EQUAL(finish(&job), *count);
}

CHECK(process, exec_frees_the_enclave)
{
	struct enclave *enclave = load((struct options){});

	CALL(enclave, OP_INCREMENT, 0);
	close(enclave->fd);
	EQUAL(CALL(enclave, OP_INCREMENT, 1), 2);
	execlp("grep", "grep", "-qx", "0", "/sys/kernel/nsgx/epc_valid_pages", NULL);
	REQUIRE(false);
}

CHECK(process, passed_descriptor_outlives_its_maker)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
	struct enclave enclave;
	struct iovec data = { &enclave, sizeof(enclave) };
	struct msghdr message = { NULL, 0, &data, 1, control, sizeof(control), 0 };
	struct cmsghdr *header = CMSG_FIRSTHDR(&message);
	char *base = aligned_alloc(MIB, MIB);
	int sockets[2];
	pid_t child;

	REQUIRE(!socketpair(AF_UNIX, SOCK_DGRAM, 0, sockets));
	if (!(child = fork())) {
		enclave = *load((struct options){ .base = base });
		CALL(&enclave, OP_WRITE, enclave.scratch, 77);
		*header = (struct cmsghdr){ CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS };
		memcpy(CMSG_DATA(header), &enclave.fd, sizeof(int));
		EQUAL(sendmsg(sockets[1], &message, 0), sizeof(enclave));
		_exit(0);
	}
	EQUAL(reap(child), 0);
	EQUAL(recvmsg(sockets[0], &message, 0), sizeof(enclave));
	memcpy(&enclave.fd, CMSG_DATA(header), sizeof(int));
	map_enclave(&enclave);
	EQUAL(CALL(&enclave, OP_READ, enclave.scratch), 77);
}

CHECK(process, mprotect_takes_effect_inside_and_outside)
{
	struct enclave *enclave = load((struct options){});
	char *pages[] = { enclave->scratch, map_pages(1, MAP_PRIVATE) };

	for (size_t i = 0; i < COUNT(pages); i++) {
		struct request write = REQUEST(OP_WRITE, pages[i], 2);

		CALL(enclave, OP_WRITE, pages[i], 1);
		REQUIRE(!mprotect(pages[i], PAGE, PROT_READ));
		FAULTS(enter_tcs(tcs_of(enclave, 0), LEAF_EENTER, &write), VECTOR_PF, 7, pages[i]);
		EQUAL(CALL(enclave, OP_READ, pages[i]), 1);
		REQUIRE(!mprotect(pages[i], PAGE, PROT_READ | PROT_WRITE));
		EQUAL(enter_tcs(tcs_of(enclave, 0), LEAF_ERESUME, NULL).function, LEAF_EEXIT);
		EQUAL(CALL(enclave, OP_READ, pages[i]), 2);
	}
}

CHECK(process, partial_munmap_hides_pages_and_keeps_them)
{
	struct enclave *enclave = load((struct options){ .threads = 2, .heap_pages = 3 });
	char *middle = enclave->heap + PAGE, *tcs = tcs_of(enclave, 1);

	CALL(enclave, OP_FILL, enclave->heap, 3, 5);
	REQUIRE(!munmap(middle, PAGE));
	FAULTS(TRY(enclave, 1, OP_READ, middle), VECTOR_PF, 4, middle);
	EQUAL(CALL(enclave, OP_VERIFY, middle + PAGE, 1, 5), 0);
	REQUIRE(!munmap(tcs, PAGE));
	FAULTS(TRY(enclave, 1, OP_INCREMENT, 0), VECTOR_PF, 6, tcs);
	map_enclave(enclave);
	EQUAL(call_on(enclave, 1, &REQUEST(OP_VERIFY, enclave->heap, 3, 5)), 0);
}

CHECK(process, two_enclaves_take_turns_at_one_address)
{
	struct enclave *first = load((struct options){}), *second;

	CALL(first, OP_WRITE, first->scratch, 1);
	second = load((struct options){ .base = first->base });
	EQUAL(CALL(second, OP_READ, second->scratch), 0);
	map_enclave(first);
	EQUAL(CALL(first, OP_READ, first->scratch), 1);
}

static size_t resident_pages(void *start, size_t count)
{
	unsigned char states[count];
	size_t resident = 0;

	REQUIRE(!mincore(start, count * PAGE, states));
	while (count--)
		resident += states[count] & 1;
	return resident;
}

CHECK(process, only_a_run_of_fresh_pages_is_faulted_in_ahead)
{
	enum { PAGES = 256 };
	struct enclave *enclave = load((struct options){});
	char *sparse = map_pages(PAGES + 1, MAP_PRIVATE), *dense = map_pages(PAGES + 1, MAP_PRIVATE);
	long before;

	REQUIRE(!madvise(sparse, PAGES * PAGE, MADV_NOHUGEPAGE));
	REQUIRE(!madvise(dense, PAGES * PAGE, MADV_NOHUGEPAGE));
	for (int page = 0; page < PAGES; page += 8)
		CALL(enclave, OP_FILL, sparse + page * PAGE, 4, 1);
	EQUAL(resident_pages(sparse, PAGES + 1), PAGES / 2);

	before = counter("aex_page_fault");
	CALL(enclave, OP_FILL, dense, PAGES, 1);
	COMPARE(counter("aex_page_fault") - before, <, PAGES / 8);
	EQUAL(CALL(enclave, OP_VERIFY, dense, PAGES, 1), 0);
	/* The last page is another mapping's. */
	EQUAL(resident_pages(dense, PAGES + 1), PAGES);
	unload(enclave);
}

/* Has the enclave touch every `stride`th page in a scattered order. Returns its faults. */
static long scatter(struct enclave *enclave, enum op op, char *start, size_t pages, size_t stride)
{
	long before = counter("aex_page_fault");

	for (size_t i = 0; i < pages; i++) {
		size_t page = i * 157 % pages;

		if (page % stride == 0)
			CALL(enclave, op, start + page * PAGE, page);
	}
	return counter("aex_page_fault") - before;
}

/* Those that are memory of this process's own, as the page of zeros is not. */
static size_t exclusive_pages(void *start, size_t count)
{
	int fd = open("/proc/self/pagemap", O_RDONLY);
	size_t found = 0;
	u64 entries[count];

	EQUAL(pread(fd, entries, sizeof(entries), (u64)start / PAGE * 8), sizeof(entries));
	while (count--)
		found += entries[count] >> 56 & 1;
	close(fd);
	return found;
}

CHECK(process, only_dense_scattered_use_has_its_gaps_filled)
{
	enum { PAGES = 512 };
	struct enclave *enclave = load((struct options){});
	char *sparse = map_pages(3 * PAGES, MAP_PRIVATE);
	char *dense = sparse + PAGES * PAGE, *read = dense + PAGES * PAGE;

	REQUIRE(!madvise(sparse, 3 * PAGES * PAGE, MADV_NOHUGEPAGE));
	/* Pages that are never touched keep the three out of each other's blocks. */
	scatter(enclave, OP_WRITE, sparse, PAGES - 64, 5);
	EQUAL(resident_pages(sparse, PAGES), (PAGES - 64 + 4) / 5);

	COMPARE(scatter(enclave, OP_WRITE, dense, PAGES - 64, 1), <, PAGES / 2);
	for (size_t page = 0; page < PAGES - 64; page++)
		EQUAL(*(u64 *)(dense + page * PAGE), page);

	COMPARE(scatter(enclave, OP_READ, read, PAGES - 64, 1), <, PAGES / 2);
	EQUAL(exclusive_pages(read, PAGES), 0);
	COMPARE(exclusive_pages(dense, PAGES), >=, PAGES - 64);
	unload(enclave);
}

CHECK(process, enclave_grows_the_applications_stack)
{
	struct enclave *enclave = load((struct options){});

	EQUAL(*(u64 *)CALL(enclave, OP_PUSH, 2 * MIB, 0xabc), 0xabc);
}

CHECK(process, enclave_writes_reach_a_mapped_file)
{
	struct enclave *enclave = load((struct options){});
	int fd = memfd_create("file", 0);
	char *mapped;
	u64 word;

	REQUIRE(!ftruncate(fd, 64 * PAGE));
	mapped = mmap(NULL, 64 * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	CALL(enclave, OP_FILL, mapped, 64, 9);
	EQUAL(pread(fd, &word, 8, 63 * PAGE), 8);
	EQUAL(word, pattern(mapped + 63 * PAGE, 9));
}

CHECK(process, running_thread_sees_a_replaced_page)
{
	u64 *page = map_pages(1, MAP_PRIVATE);
	struct job job;

	start(&job, load((struct options){}), 0, REQUEST(OP_WATCH, 0, page));
	for (u64 value = 1; value <= 30; value++) {
		u64 *next = map_pages(1, MAP_PRIVATE);

		*next = value;
		EQUAL(mremap(next, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, page), page);
		AWAIT(job.request.result == value);
	}
	job.request.a = 1;
	finish(&job);
}

static u64 pagemap(const volatile void *page)
{
	int fd = open("/proc/self/pagemap", O_RDONLY);
	u64 entry;

	EQUAL(pread(fd, &entry, 8, (u64)page / PAGE * 8), 8);
	close(fd);
	return entry;
}

/* MADV_PAGEOUT passes over a page that another CPU has just faulted in. Moving no pages drains those. */
static int page_out(volatile void *start, size_t pages)
{
	return syscall(SYS_move_pages, 0, 0, NULL, &(int){ 0 }, NULL, 0) ?:
	       madvise((void *)start, pages * PAGE, MADV_PAGEOUT);
}

CHECK(process, no_write_is_lost_when_its_page_is_swapped)
{
	volatile u64 *count = map_pages(1, MAP_PRIVATE);
	struct enclave *enclave = load((struct options){});
	char *idle = map_pages(16, MAP_PRIVATE);
	int moves = 0;
	struct job job;

	shell("insmod modules/brd.ko rd_nr=1 rd_size=8192 && "
	      "mkswap -q /dev/ram0 && swapon /dev/ram0");
	CALL(enclave, OP_FILL, idle, 16, 3);
	AWAIT(!page_out(idle, 16) && pagemap(idle) & PAGEMAP_SWAPPED);
	EQUAL(CALL(enclave, OP_VERIFY, idle, 16, 3), 0);

	start(&job, enclave, 0, REQUEST(OP_COUNT, 0, count));
	while (moves < 20) {
		u64 seen = *count, before;

		AWAIT(*count != seen);
		before = pagemap(count);
		REQUIRE(!page_out(count, 1));
		moves += pagemap(count) != before;
	}
	job.request.a = 1;
	EQUAL(finish(&job), *count);
	shell("swapoff /dev/ram0 && rmmod brd");
}

CHECK(process, no_write_is_lost_when_its_page_migrates)
{
	struct enclave *enclave = load((struct options){});

	for (int round = 0; round < 5; round++) {
		char *area = map_pages(2 * HUGE_PAGE / PAGE, MAP_PRIVATE);
		volatile u64 *count = (u64 *)(area + -(u64)area % HUGE_PAGE);
		struct job job;
		u64 frame, seen;

		/* A small page at first, which Linux then copies into a huge one. */
		REQUIRE(!madvise(area, 2 * HUGE_PAGE, MADV_NOHUGEPAGE));
		start(&job, enclave, 0, REQUEST(OP_COUNT, 0, count));
		AWAIT(*count);
		frame = pagemap(count) & PAGEMAP_FRAME;
		REQUIRE(!madvise(area, 2 * HUGE_PAGE, MADV_HUGEPAGE));
		AWAIT(!madvise((void *)count, HUGE_PAGE, COLLAPSE));
		seen = *count;
		AWAIT(*count != seen);
		COMPARE(pagemap(count) & PAGEMAP_FRAME, !=, frame);
		job.request.a = 1;
		EQUAL(finish(&job), *count);
	}
}

CHECK(process, entering_needs_no_system_call)
{
	struct sock_filter only_exit[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
	};
	struct sock_fprog program = { COUNT(only_exit), only_exit };
	struct enclave *enclave = load((struct options){});

	REQUIRE(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program));
	EQUAL(CALL(enclave, OP_INCREMENT, 1), 2);
}

static char alternate[1 << 16];
static struct request spin;

static void tick(int signal, siginfo_t *info, void *user)
{
	const greg_t *registers = ((ucontext_t *)user)->uc_mcontext.gregs;
	static int after_aex;

	EQUAL(info->si_signo, signal);
	COMPARE((u64)&registers - (u64)alternate, <, sizeof(alternate));
	if (registers[REG_RIP] == (greg_t)direct_enclu && registers[REG_RAX] == LEAF_ERESUME)
		spin.a = ++after_aex >= 10;
}

CHECK(process, signals_run_on_the_alternate_stack_and_resume)
{
	struct sigaction action = { .sa_sigaction = tick, .sa_flags = SA_SIGINFO | SA_ONSTACK };
	struct itimerval timer = { { 0, 5000 }, { 0, 5000 } };
	struct enclave *enclave = load((struct options){});

	REQUIRE(!sigaltstack(&(stack_t){ alternate, 0, sizeof(alternate) }, NULL));
	REQUIRE(!sigaction(SIGPROF, &action, NULL) && !setitimer(ITIMER_PROF, &timer, NULL));
	spin.op = OP_SPIN;
	enter_directly(&spin, LEAF_EENTER, tcs_of(enclave, 0));
	COMPARE(spin.result, >, 0);
}
