// SPDX-License-Identifier: GPL-2.0
/*
 * The EPC's page numbers: the boot pool, then slots that Linux's pages fill on
 * demand and leave when they are idle or Linux wants them.
 */
#include <linux/bitmap.h>
#include <linux/shrinker.h>
#include <linux/workqueue.h>

#include "driver.h"

#define IDLE_DELAY	(HZ / 2)
#define SURPLUS_DELAY	(HZ / 50)
/* The EPC grows by this part of itself, and keeps as much free while it is busy. */
#define STEP_PART	16
#define MIN_STEP	64

/*
 * In page_private(). Linux's load_unaligned_zeropad() may read a few bytes into
 * the next page, and a read of EPC stops the VM. So the page before a lent one
 * is always ours too: lent itself, or kept as a guard.
 */
#define PAGE_LENT	BIT(0)
#define PAGE_GUARDS	BIT(1)

static DEFINE_SPINLOCK(pool_lock);
/* EPC pages that nothing uses. None is below first_free. */
static unsigned long *free_map;
static unsigned int first_free;
/* Slots with no page behind them. */
static unsigned long *empty_map;
/* The page behind each slot. */
static struct page **frames;
static unsigned int nr_free, nr_free_lent, nr_lent;
/* Free pages that the monitor is handing back at this moment. */
static unsigned int nr_returning;
/* A page was allocated since the idle work last ran. */
static bool busy;

/* Held while pages go back to Linux. Taken before a batch. */
static DEFINE_MUTEX(return_lock);
static struct shrinker *shrinker;
static void return_idle(struct work_struct *work);
static DECLARE_DELAYED_WORK(idle_work, return_idle);
static void return_surplus(struct work_struct *work);
static DECLARE_DELAYED_WORK(surplus_work, return_surplus);

static bool is_slot(u32 epc)
{
	return epc >= nsgx_info.boot_pages;
}

static struct page **frame_of(u32 epc)
{
	return &frames[epc - nsgx_info.boot_pages];
}

static unsigned int step(void)
{
	return clamp_t(u32, nsgx_epc_size() / STEP_PART, MIN_STEP, NSGX_MAX_OPS);
}

static void mark_free(u32 epc)
{
	__set_bit(epc, free_map);
	first_free = min(first_free, epc);
	nr_free++;
	if (is_slot(epc) && !nr_free_lent++)
		schedule_delayed_work(&idle_work, IDLE_DELAY);
}

static void mark_taken(u32 epc)
{
	__clear_bit(epc, free_map);
	nr_free--;
	nr_free_lent -= is_slot(epc);
}

/* Takes the lowest free page, so that the boot pool fills first. */
int nsgx_epc_alloc(u32 *epc)
{
	spin_lock(&pool_lock);
	if (!nr_free) {
		spin_unlock(&pool_lock);
		return -EAGAIN;
	}
	first_free = find_next_bit(free_map, nsgx_info.max_pages, first_free);
	*epc = first_free;
	mark_taken(*epc);
	busy = true;
	spin_unlock(&pool_lock);
	nsgx_count(epc_used_pages, 1);
	return 0;
}

/* The page must be invalid in the EPCM. */
void nsgx_epc_free(u32 epc)
{
	spin_lock(&pool_lock);
	mark_free(epc);
	if (nr_free_lent > 2 * step() && !delayed_work_pending(&surplus_work))
		schedule_delayed_work(&surplus_work, SURPLUS_DELAY);
	spin_unlock(&pool_lock);
	nsgx_count(epc_used_pages, -1);
}

bool nsgx_epc_available(void)
{
	return READ_ONCE(nr_free);
}

unsigned int nsgx_epc_size(void)
{
	return nsgx_info.boot_pages + READ_ONCE(nr_lent);
}

/* Pages that only guard are no EPC, but Linux has lost them too. */
static void set_roles(struct page *page, unsigned long roles)
{
	nsgx_count(epc_guard_pages, (roles == PAGE_GUARDS) - (page_private(page) == PAGE_GUARDS));
	set_page_private(page, roles);
}

static void drop_role(struct page *page, unsigned long role)
{
	set_roles(page, page_private(page) & ~role);
	if (!page_private(page)) {
		__ClearPageOffline(page);
		__free_page(page);
	}
}

/* The monitor does not have the slot's page: it is Linux's again, unless it guards the next. */
static void vacate(u32 epc)
{
	struct page *page = *frame_of(epc);

	drop_role(page - 1, PAGE_GUARDS);
	drop_role(page, PAGE_LENT);
	__set_bit(epc, empty_map);
}

/* Lists about @wanted pages, in runs as long as Linux has. The first of each is its guard. */
static void alloc_runs(struct list_head *pages, unsigned int wanted)
{
	unsigned int order = ilog2(wanted), count = 0;

	while (order && count < wanted) {
		gfp_t effort = order > 1 || count ? __GFP_NORETRY : __GFP_RETRY_MAYFAIL;
		struct page *run = NULL;

		if (count + (1U << order) <= wanted)
			run = alloc_pages(GFP_KERNEL | __GFP_NOWARN | effort, order);
		if (!run) {
			order--;
			continue;
		}
		split_page(run, order);
		/* /proc/kcore and crash dumps leave offline pages out. */
		page_offline_begin();
		for (unsigned int i = 0; i < 1U << order; i++, count++) {
			__SetPageOffline(run + i);
			set_page_private(run + i, i ? PAGE_LENT : 0);
			list_add_tail(&run[i].lru, pages);
		}
		page_offline_end();
	}
}

/* Gives each page that is to be lent a slot, and frees those that get none and guard nothing. */
static void queue_lending(struct nsgx_batch *batch, struct list_head *pages)
{
	struct page *page, *next;
	u32 epc = 0;

	spin_lock(&pool_lock);
	/* Backwards, so that a page knows whether it guards the next. */
	list_for_each_entry_safe_reverse(page, next, pages, lru) {
		list_del(&page->lru);
		epc = find_next_bit(empty_map, nsgx_info.max_pages, epc);
		if (!(page_private(page) & PAGE_LENT) || epc == nsgx_info.max_pages) {
			drop_role(page, PAGE_LENT);
			continue;
		}
		__clear_bit(epc, empty_map);
		*frame_of(epc) = page;
		set_roles(page - 1, page_private(page - 1) | PAGE_GUARDS);
		nsgx_batch_add(batch, NSGX_LEAF_LEND, epc)->data = page_to_phys(page);
	}
	spin_unlock(&pool_lock);
}

/* Lends the monitor a step more, if the limit and Linux allow it. */
bool nsgx_epc_grow(void)
{
	struct nsgx_batch *batch;
	unsigned int i, done;
	LIST_HEAD(pages);

	if (nsgx_epc_size() == nsgx_info.max_pages)
		return false;
	/* Rounded, as a shorter run is not worth its guard. */
	alloc_runs(&pages, round_down(step(), 16));
	batch = nsgx_batch_get();
	queue_lending(batch, &pages);
	done = nsgx_batch_run(batch, 0);
	if (done < batch->count)
		pr_warn_ratelimited("the monitor refused a lent page: %#x\n",
				    batch->ops[done].status);

	spin_lock(&pool_lock);
	for (i = 0; i < batch->count; i++) {
		if (i < done)
			mark_free(batch->ops[i].page);
		else
			vacate(batch->ops[i].page);
	}
	nr_lent += done;
	spin_unlock(&pool_lock);
	nsgx_batch_put(batch);

	nsgx_count(pages_lent, done);
	nsgx_count(epc_lent_pages, done);
	return done;
}

/* Takes back at most @wanted free pages, highest first. Returns how many. */
static unsigned int take_back(unsigned long wanted)
{
	u32 epc = nsgx_info.max_pages;
	struct nsgx_batch *batch;
	unsigned int i, done;

	guard(mutex)(&return_lock);
	batch = nsgx_batch_get();
	spin_lock(&pool_lock);
	while (nr_free_lent && batch->count < min_t(unsigned long, wanted, NSGX_MAX_OPS)) {
		epc = find_last_bit(free_map, epc);
		mark_taken(epc);
		nsgx_batch_add(batch, NSGX_LEAF_RECLAIM, epc);
	}
	nr_returning += batch->count;
	spin_unlock(&pool_lock);

	done = nsgx_batch_run(batch, 0);
	WARN_ONCE(done < batch->count, "nsgx: RECLAIM failed: %#x\n", batch->ops[done].status);

	spin_lock(&pool_lock);
	for (i = 0; i < batch->count; i++) {
		if (i < done)
			vacate(batch->ops[i].page);
		else
			mark_free(batch->ops[i].page);
	}
	nr_lent -= done;
	nsgx_count(pages_returned, done);
	nsgx_count(epc_lent_pages, -(long)done);
	nr_returning -= batch->count;
	spin_unlock(&pool_lock);
	nsgx_batch_put(batch);
	return done;
}

static void take_back_all_but(unsigned int keep)
{
	unsigned int idle;

	do {
		idle = READ_ONCE(nr_free_lent);
	} while (idle > keep && take_back(idle - keep));
}

/* Soon after enclaves have shrunk, but not at once: the next one may be on its way. */
static void return_surplus(struct work_struct *work)
{
	unsigned int keep;

	do {
		keep = step();
		take_back_all_but(keep);
	} while (step() < keep);
}

static void return_idle(struct work_struct *work)
{
	bool was_busy;

	spin_lock(&pool_lock);
	was_busy = busy;
	busy = false;
	spin_unlock(&pool_lock);
	take_back_all_but(was_busy ? step() : 0);
	if (READ_ONCE(nr_free_lent))
		schedule_delayed_work(&idle_work, IDLE_DELAY);
}

/* Pages on their way back count, so that a scan waits for them. */
static unsigned long shrinker_count(struct shrinker *s, struct shrink_control *control)
{
	unsigned int count;

	spin_lock(&pool_lock);
	count = nr_free_lent + nr_returning;
	spin_unlock(&pool_lock);
	return count;
}

static unsigned long shrinker_scan(struct shrinker *s, struct shrink_control *control)
{
	/* A monitor call is dear, so fill its list however little Linux asks for. */
	control->nr_scanned = take_back(NSGX_MAX_OPS);
	return control->nr_scanned ?: SHRINK_STOP;
}

static void free_tables(void)
{
	kvfree(free_map);
	kvfree(empty_map);
	kvfree(frames);
}

int __init nsgx_epc_init(void)
{
	unsigned int boot = nsgx_info.boot_pages, max = nsgx_info.max_pages;

	free_map = kvcalloc(BITS_TO_LONGS(max), sizeof(long), GFP_KERNEL);
	empty_map = kvcalloc(BITS_TO_LONGS(max), sizeof(long), GFP_KERNEL);
	frames = kvcalloc(max - boot, sizeof(*frames), GFP_KERNEL);
	shrinker = shrinker_alloc(0, "nsgx-epc");
	if (!free_map || !empty_map || !frames || !shrinker) {
		shrinker_free(shrinker);
		free_tables();
		return -ENOMEM;
	}
	bitmap_set(free_map, 0, boot);
	bitmap_set(empty_map, boot, max - boot);
	nr_free = boot;

	shrinker->count_objects = shrinker_count;
	shrinker->scan_objects = shrinker_scan;
	/* Linux asks for half of the count, and for nothing if that is less than a batch. */
	shrinker->batch = 1;
	/* The pages hold nothing, so they should go before any cache does. */
	shrinker->seeks = 0;
	shrinker_register(shrinker);
	return 0;
}

/* From now on, pages don't go back to Linux by themselves. */
void nsgx_epc_stop(void)
{
	shrinker_free(xchg(&shrinker, NULL));
	disable_delayed_work_sync(&idle_work);
	disable_delayed_work_sync(&surplus_work);
}

void nsgx_epc_exit(void)
{
	nsgx_epc_stop();
	take_back_all_but(0);
	free_tables();
}
