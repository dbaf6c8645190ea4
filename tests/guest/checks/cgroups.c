/* The EPC's limits and shares. These need a small EPC that can't grow. */
#include <sched.h>

#include "check.h"

#define GROUPS "/proc/driver/nsgx-cgroups"
#define NOBODY 65534

struct group {
	char limit[24];
	long reserved, used, pinned, enclaves, calls, aexs, evictions, reloads, quotes;
};

/* Sizes come back in pages. A cgroup that is not listed has an empty limit. */
static struct group group(const char *name)
{
	FILE *file = fopen(GROUPS, "r");
	char line[512], path[256];
	struct group g;

	REQUIRE(file && fgets(line, sizeof(line), file));
	while (fscanf(file, "%23s %ld %ld %ld %ld %ld %ld %ld %ld %ld %255[^\n]", g.limit, &g.reserved,
		      &g.used, &g.pinned, &g.enclaves, &g.calls, &g.aexs, &g.evictions, &g.reloads,
		      &g.quotes, path) == 11) {
		if (strcmp(path + 1, name))
			continue;
		g.used /= PAGE;
		g.pinned /= PAGE;
		fclose(file);
		return g;
	}
	fclose(file);
	return (struct group){};
}

static struct enclave *filled(size_t pages)
{
	struct enclave *enclave = load((struct options){ .heap_pages = pages });

	CALL(enclave, OP_FILL, enclave->heap, pages, 7);
	return enclave;
}

static void is_whole(struct enclave *enclave)
{
	EQUAL(CALL(enclave, OP_VERIFY, enclave->heap, enclave->options.heap_pages, 7), 0);
}

CHECK(cgroups, one_over_its_limit_pages_against_itself)
{
	struct enclave *neighbour, *hog;

	join_group("neighbour");
	neighbour = filled(400);
	join_group("a hog");
	write_text(GROUPS, "limit 1M /a hog\n");
	hog = filled(2000);
	is_whole(hog);
	is_whole(neighbour);
	COMPARE(group("a hog").used, <=, 256);
	COMPARE(group("a hog").used, >, 200);
	COMPARE(group("a hog").evictions, >, 3000);
	COMPARE(group("a hog").reloads, >, 3000);
	EQUAL(group("neighbour").evictions, 0);
	EQUAL(group("").used, counter("epc_used_pages"));
}

CHECK(cgroups, a_limit_binds_all_below_it_and_a_lower_one_takes_effect_at_once)
{
	struct enclave *first, *second;

	join_group("pod");
	join_group("pod/first");
	first = filled(300);
	write_text(GROUPS, "limit 800K /pod");
	COMPARE(group("pod/first").used, <=, 200);
	join_group("pod/second");
	second = filled(300);
	is_whole(first);
	is_whole(second);
	COMPARE(group("pod").used, <=, 200);
	EQUAL(group("pod").used, group("pod/first").used + group("pod/second").used);
	EQUAL(group("pod").enclaves, 2);

	write_text(GROUPS, "limit max /pod");
	is_whole(first);
	is_whole(second);
	COMPARE(group("pod").used, >, 600);
}

CHECK(cgroups, a_reservation_keeps_its_pages_and_the_rest_still_run)
{
	long pages = counter("epc_max_pages");
	struct enclave *reserved;

	join_group("reserved");
	write_text(GROUPS, "reserve 4M /reserved");
	reserved = filled(pages / 2);
	join_group("unlimited");
	is_whole(filled(2 * pages));
	is_whole(reserved);
	EQUAL(group("reserved").evictions, 0);

	join_group("reserved");
	is_whole(filled(pages));
	COMPARE(group("unlimited").used, <, 100);
	join_group("unlimited");
	is_whole(filled(200));
	write_text(GROUPS, "limit max /reserved");
}

/* Makes enclaves of no pages until that is refused, and returns how many. */
static long pin_all(void)
{
	struct enclave *model = open_enclave((struct options){});
	struct sgx_enclave_create params = { (u64)&model->secs };
	long count = 0;

	while (!ioctl(open("/dev/sgx_enclave", O_RDWR), SGX_IOC_ENCLAVE_CREATE, &params))
		count++;
	EQUAL(errno, ENOMEM);
	return count;
}

CHECK(cgroups, control_pages_may_pass_a_limit_and_leave_room_to_run)
{
	struct enclave *enclave;

	join_group("small");
	write_text(GROUPS, "reserve 1 /small");
	EQUAL(atol(group("small").limit), 64 * PAGE);
	enclave = filled(100);
	COMPARE(pin_all(), >, 300);
	is_whole(enclave);
	COMPARE(group("small").used, <=, group("small").pinned + 32);
	write_text(GROUPS, "limit max /small");
}

CHECK(cgroups, a_container_that_changes_its_user_pins_neither_all_nor_what_is_reserved)
{
	long unreserved = counter("epc_max_pages") - 64 - 3 * MIB / PAGE, pinned = 0;
	struct enclave *paid;

	join_group("paid");
	write_text(GROUPS, "reserve 3M /paid");
	paid = filled(700);
	join_group("greedy");
	for (int user = 1; user <= 12; user++) {
		REQUIRE(!setresuid(user, user, 0));
		pinned += pin_all();
		REQUIRE(!seteuid(0));
	}
	REQUIRE(!setuid(0));
	EQUAL(pinned + pin_all(), unreserved * 3 / 4);
	join_group("third");
	is_whole(filled(300));
	join_group("paid");
	is_whole(paid);
	is_whole(filled(10));
	EQUAL(group("paid").evictions, 0);
	write_text(GROUPS, "limit max /paid");
}

CHECK(cgroups, nobody_pins_the_whole_epc)
{
	long half = (counter("epc_max_pages") - 64) / 2;

	join_group("user");
	REQUIRE(!setresuid(NOBODY, NOBODY, 0));
	EQUAL(pin_all(), half);
	REQUIRE(!seteuid(0));
	join_group("the same user");
	EQUAL(pin_all(), 0);

	REQUIRE(!setuid(0));
	is_whole(filled(half));
	COMPARE(pin_all(), >, half / 2 - 4);
	join_group("another container");
	is_whole(filled(half));
}

CHECK(cgroups, a_user_namespace_gives_no_second_share)
{
	REQUIRE(!setuid(NOBODY));
	COMPARE(pin_all(), >, 0);
	REQUIRE(!unshare(CLONE_NEWUSER));
	EQUAL(pin_all(), 0);
}

CHECK(cgroups, calls_exits_and_quotes_count_for_the_enclaves_cgroup_and_outlive_it)
{
	int (*get_target)(void *) = library_function("libsgx_dcap_ql.so.1", "sgx_qe_get_target_info");
	int (*get_quote)(void *, uint32_t, void *) = library_function("libsgx_dcap_ql.so.1", "sgx_qe_get_quote");
	static char target[512], report[432], quote[8192];
	struct enclave *enclave;
	struct group counted;

	join_group("counted");
	join_group("counted/child");
	enclave = load((struct options){});
	for (int i = 0; i < 100; i++)
		CALL(enclave, OP_INCREMENT, i);
	EQUAL(group("counted/child").calls, 100);
	TRY(enclave, 0, OP_READ, 0);
	COMPARE(group("counted/child").aexs, >=, 1);
	unload(enclave);

	enclave = load((struct options){});
	EQUAL(get_target(target), 0);
	CALL(enclave, OP_COPY, enclave->scratch, target, sizeof(target));
	CALL(enclave, OP_ENCLU, LEAF_EREPORT, enclave->scratch, enclave->scratch, enclave->scratch + 512);
	CALL(enclave, OP_COPY, report, enclave->scratch + 512, sizeof(report));
	EQUAL(get_quote(report, sizeof(quote), quote), 0);
	EQUAL(group("counted/child").quotes, 1);
	unload(enclave);
	AWAIT(!group("counted").enclaves);

	counted = group("counted");
	join_group("counted");
	REQUIRE(!rmdir("/run/groups/counted/child"));
	AWAIT(!*group("counted/child").limit);
	EQUAL(group("counted").calls, counted.calls);
	EQUAL(group("counted").quotes, 1);
	EQUAL(group("counted").used, 0);
}

CHECK(cgroups, only_an_administrator_gives_limits_and_only_good_ones)
{
	const char *bad[] = { "", "limit", "limit 1M", "limit 1M x", "limit -1 /", "limit 1X /",
			      "reserve max /", "cap 1M /", "limit  /" };
	int fd = open(GROUPS, O_WRONLY);

	for (size_t i = 0; i < COUNT(bad); i++)
		REFUSED(write(fd, bad[i], strlen(bad[i])), EINVAL);
	REFUSED(write(fd, "limit 1M /absent", 16), ENOENT);
	/* Still root by its number, as in a container. */
	REQUIRE(!unshare(CLONE_NEWUSER));
	REFUSED(open(GROUPS, O_RDONLY), EPERM);
}
