// SPDX-License-Identifier: GPL-2.0
/*
 * Evicts pages to shmem, oldest first, and loads them again.
 *
 * PTEs stay as they are. They never named the EPC page, and the monitor answers
 * an access to an evicted one with an EPCM fault: see nsgx_epcm_fault().
 */
#include <linux/pagemap.h>
#include <linux/sched/mm.h>
#include <linux/sched/signal.h>
#include <linux/shmem_fs.h>
#include <linux/swap.h>

#include "driver.h"

/* An EBLOCK and an EWB for each victim, and an ETRACK for each owner, fill a batch. */
#define MAX_OWNERS	32
#define MAX_VICTIMS	((NSGX_MAX_OPS - MAX_OWNERS) / 2)
#define MIN_VICTIMS	16
#define READ_AHEAD	16
/* Enclaves stop growing when Linux has less than this part of its memory left. */
#define RESERVE_PART	16

/* A page on its way to or from its backing. */
struct transfer {
	struct nsgx_page *page;
	struct page *contents;
	struct sgx_pcmd *pcmd;
};

/* The groups that have resident pages. A page joins or leaves only with its enclave's lock. */
static LIST_HEAD(holders);
static u32 turn;
static DEFINE_SPINLOCK(ages_lock);

/* Lets one task at a time make room, and protects the pages and enclaves that it has chosen. */
static DEFINE_MUTEX(room_lock);
static struct transfer victims[MAX_VICTIMS];
static struct nsgx_encl *owners[MAX_OWNERS];
static unsigned int nr_owners;

void nsgx_page_arrived(struct nsgx_page *page)
{
	struct nsgx_group *group = page->encl->group;

	page->since = page->encl->clock + 1;
	WRITE_ONCE(page->encl->clock, page->since);

	spin_lock(&ages_lock);
	page->turn = turn++;
	list_add_tail(&page->age, &group->ages);
	if (!group->nr_ages++)
		list_add(&group->holder, &holders);
	spin_unlock(&ages_lock);
}

void nsgx_page_forget(struct nsgx_page *page)
{
	struct nsgx_group *group = page->encl->group;

	spin_lock(&ages_lock);
	if (!list_empty(&page->age) && !--group->nr_ages)
		list_del(&group->holder);
	list_del_init(&page->age);
	spin_unlock(&ages_lock);
}

static struct page *get_backing(const struct nsgx_page *page)
{
	struct address_space *mapping = page->encl->backing->f_mapping;
	gfp_t gfp = mapping_gfp_mask(mapping) | __GFP_RETRY_MAYFAIL | __GFP_NOWARN;

	return shmem_read_mapping_page_gfp(mapping, page->slot, gfp);
}

/* Neighbouring slots go together, as a truncation is dear. */
static void drop_backing(const struct transfer *loads, unsigned int count)
{
	unsigned int first = 0;

	for (unsigned int i = 0; i < count; i++) {
		const struct nsgx_page *page = loads[i].page;

		if (i + 1 < count && loads[i + 1].page->slot == page->slot + 1)
			continue;
		shmem_truncate_range(file_inode(page->encl->backing),
				     PFN_PHYS(loads[first].page->slot), PFN_PHYS(page->slot + 1) - 1);
		first = i + 1;
	}
}

static void queue_transfer(struct nsgx_batch *batch, u32 leaf, const struct transfer *transfer)
{
	struct nsgx_page *page = transfer->page;
	struct nsgx_op *op = nsgx_batch_add(batch, leaf, page->epc);

	op->secs = page->encl->secs;
	op->address = page->addr;
	op->data = page_to_phys(transfer->contents);
	op->metadata = __pa(transfer->pcmd);
	op->va_page = xa_to_value(xa_load(&page->encl->arrays, page->slot / NSGX_VA_SLOTS));
	op->va_slot = page->slot % NSGX_VA_SLOTS;
}

static unsigned int victims_wanted(const struct nsgx_group *full)
{
	unsigned long size = full ? READ_ONCE(full->limit) : NSGX_NO_LIMIT;

	return clamp_t(u32, min_t(u64, size, nsgx_info.max_pages) / 16, MIN_VICTIMS, MAX_VICTIMS);
}

static struct nsgx_group *older(struct nsgx_group *group, struct nsgx_group *other)
{
	u32 age = turn - list_first_entry(&group->ages, struct nsgx_page, age)->turn;

	return other && turn - list_first_entry(&other->ages, struct nsgx_page, age)->turn > age ?
	       other : group;
}

/*
 * The group with the oldest page, within @full if that is not NULL. Reservations
 * are spared, as long as the rest keep enough to run.
 */
static struct nsgx_group *choose_group(const struct nsgx_group *full)
{
	struct nsgx_group *group, *any = NULL, *unreserved = NULL;
	unsigned long pages = 0;

	list_for_each_entry(group, &holders, holder) {
		if (full && !nsgx_group_is_within(group, full))
			continue;
		any = older(group, any);
		if (!nsgx_group_is_reserved(group)) {
			unreserved = older(group, unreserved);
			pages += group->nr_ages;
		}
	}
	return pages > NSGX_WORKING_SET ? unreserved : any;
}

static bool is_owner(const struct nsgx_encl *encl)
{
	for (unsigned int i = nr_owners; i--;) {
		if (owners[i] == encl)
			return true;
	}
	return false;
}

/*
 * Takes references to the enclaves of a group's oldest pages, up to one that is
 * being freed. Returns how many pages should go.
 */
static unsigned int choose_owners(const struct nsgx_group *full)
{
	struct nsgx_group *group;
	struct nsgx_page *page;
	unsigned int count = 0;

	nr_owners = 0;
	spin_lock(&ages_lock);
	group = choose_group(full);
	if (!group)
		goto out;
	list_for_each_entry(page, &group->ages, age) {
		if (!is_owner(page->encl)) {
			if (nr_owners == MAX_OWNERS || !kref_get_unless_zero(&page->encl->ref))
				break;
			owners[nr_owners++] = page->encl;
		}
		/* Not the youngest half of a group that is squeezed: a thread may need them next. */
		if (++count >= min_t(u64, victims_wanted(full), group->nr_ages / 2))
			break;
	}
out:
	spin_unlock(&ages_lock);
	return count;
}

/* Fills victims[] with the group's oldest pages, as far as their enclaves are the locked ones. */
static unsigned int choose_victims(unsigned int wanted)
{
	unsigned int count = 0;
	struct nsgx_page *page;

	spin_lock(&ages_lock);
	list_for_each_entry(page, &owners[0]->group->ages, age) {
		if (count == wanted || !is_owner(page->encl))
			break;
		victims[count++].page = page;
	}
	spin_unlock(&ages_lock);
	return count;
}

static bool allocate_backing(struct transfer *victim)
{
	/* kmalloc() aligns a power of two to its size, as EWB wants. */
	victim->pcmd = kmalloc(sizeof(*victim->pcmd), NSGX_GFP);
	if (!victim->pcmd)
		return false;
	victim->contents = get_backing(victim->page);
	if (IS_ERR(victim->contents)) {
		kfree(victim->pcmd);
		return false;
	}
	return true;
}

/*
 * The enclave's cgroup pays. If that is full, whoever wants the room does: a
 * full cgroup must not be able to keep the EPC to itself.
 */
static bool prepare_victim(struct transfer *victim)
{
	struct mem_cgroup *before = set_active_memcg(victim->page->encl->memcg);
	bool ready = allocate_backing(victim);

	set_active_memcg(before);
	return ready || allocate_backing(victim);
}

/* Returns how many of the first @count victims are now evicted. */
static unsigned int write_back(unsigned int count)
{
	struct nsgx_batch *batch = nsgx_batch_get();
	unsigned int i, done;

	for (i = 0; i < count; i++)
		nsgx_batch_add(batch, NSGX_LEAF_EBLOCK, victims[i].page->epc);
	for (i = 0; i < nr_owners; i++)
		nsgx_batch_add(batch, NSGX_LEAF_ETRACK, 0)->secs = owners[i]->secs;
	for (i = 0; i < count; i++)
		queue_transfer(batch, NSGX_LEAF_EWB, &victims[i]);
	done = nsgx_batch_run(batch, 0);
	WARN_ONCE(done < batch->count, "nsgx: leaf %#x failed in an eviction: %#x\n",
		  batch->ops[done].leaf, batch->ops[done].status);
	nsgx_batch_put(batch);
	return done > count + nr_owners ? done - count - nr_owners : 0;
}

static int evict_from_owners(unsigned int wanted)
{
	unsigned int chosen = choose_victims(wanted), count = 0, done, i;

	if (!chosen)
		return 0;
	while (count < chosen && prepare_victim(&victims[count]))
		count++;
	if (!count)
		return -ENOMEM;

	done = write_back(count);
	for (i = 0; i < count; i++) {
		struct transfer *victim = &victims[i];

		/* Even one that failed: it must not be the oldest for ever. */
		nsgx_page_forget(victim->page);
		if (i < done) {
			victim->page->pcmd = victim->pcmd;
			nsgx_give_epc(victim->page->encl, victim->page->epc, false);
			set_page_dirty_lock(victim->contents);
		} else {
			kfree(victim->pcmd);
		}
		put_page(victim->contents);
	}
	nsgx_count(pages_evicted, done);
	nsgx_group_count(owners[0]->group, NSGX_EVICTIONS, done);
	return done ? 0 : -ENOMEM;
}

/* For a group that is at its limit, or with NULL for a full EPC. */
static int evict(const struct nsgx_group *full)
{
	unsigned int wanted = choose_owners(full), i;
	int err;

	if (!wanted) {
		if (!full && nsgx_all_pinned())
			return -ENOMEM;
		/* The other pages are being freed, loaded or given back. */
		schedule_timeout_killable(1);
		return 0;
	}
	for (i = 0; i < nr_owners; i++) {
		mutex_lock_nest_lock(&owners[i]->lock, &room_lock);
		nsgx_encl_submit(owners[i]);
		nsgx_encl_settle(owners[i]);
	}
	err = evict_from_owners(wanted);
	for (i = 0; i < nr_owners; i++)
		mutex_unlock(&owners[i]->lock);
	for (i = 0; i < nr_owners; i++)
		nsgx_encl_put(owners[i]);
	return err;
}

/*
 * The OOM killer can't see whose pages are lent or evicted, and would kill
 * others for them. So an enclave fails before Linux runs out.
 */
bool nsgx_memory_is_short(long swap)
{
	return si_mem_available() + swap < totalram_pages() / RESERVE_PART;
}

static struct nsgx_group *first_full(struct nsgx_group *group)
{
	nsgx_for_group_and_above(each, group) {
		if (nsgx_group_room(each) <= 0)
			return each;
	}
	return NULL;
}

static int make_room(struct nsgx_group *group, bool growing)
{
	struct nsgx_group *full;
	int err = 0;

	if (fatal_signal_pending(current) || mutex_lock_killable(&room_lock))
		return -EINTR;
	full = first_full(group);
	if (full || !nsgx_epc_available()) {
		/* An evicted page can be swapped, and a lent one can't. */
		if (growing && nsgx_memory_is_short(get_nr_swap_pages()))
			err = -ENOMEM;
		else if (full || nsgx_memory_is_short(0) || !nsgx_epc_grow())
			err = evict(full);
	}
	mutex_unlock(&room_lock);
	return err;
}

int nsgx_shrink_to_limit(struct nsgx_group *group)
{
	int err = 0;

	while (!err && nsgx_group_room(group) < 0) {
		if (fatal_signal_pending(current) || mutex_lock_killable(&room_lock))
			return -EINTR;
		err = nsgx_memory_is_short(get_nr_swap_pages()) ? -ENOMEM : evict(group);
		mutex_unlock(&room_lock);
	}
	return err;
}

/**
 * nsgx_retry() - make room in the EPC if a step failed for want of it
 * @encl:	the enclave, whose lock is held and is dropped meanwhile
 * @err:	the step's result; replaced if no room can be made
 * @growing:	the step adds a page, and does not just load one
 *
 * Return: whether to take the step again.
 */
bool nsgx_retry(struct nsgx_encl *encl, int *err, bool growing)
{
	if (*err != -EAGAIN)
		return false;
	mutex_unlock(&encl->lock);
	*err = make_room(encl->group, growing);
	mutex_lock(&encl->lock);
	return !*err;
}

static int prepare_load(struct transfer *load, struct nsgx_page *page)
{
	int err = nsgx_take_epc(page->encl, &page->epc, false);

	if (err)
		return err;
	*load = (struct transfer){ page, get_backing(page), page->pcmd };
	if (IS_ERR(load->contents))
		nsgx_give_epc(page->encl, page->epc, false);
	return PTR_ERR_OR_ZERO(load->contents);
}

/*
 * The two pages before this one came lately, in order and soon after each other,
 * so the enclave is likely to go on. Its other threads may have loaded some since.
 */
static bool is_sequential(const struct nsgx_page *page)
{
	struct nsgx_page *last = nsgx_page_at(page->encl, page->addr - PAGE_SIZE);
	struct nsgx_page *before = nsgx_page_at(page->encl, page->addr - 2 * PAGE_SIZE);

	return last && before && !last->pcmd && !before->pcmd &&
	       last->since - before->since <= 4 * READ_AHEAD &&
	       page->encl->clock - last->since <= 16 * READ_AHEAD;
}

/* Makes the page resident, with its enclave's lock. */
int nsgx_page_load(struct nsgx_page *page)
{
	struct transfer loads[READ_AHEAD];
	unsigned int count, wanted, done, i;
	struct nsgx_batch *batch;
	int err;

	if (!page->pcmd)
		return 0;
	err = prepare_load(&loads[0], page);
	if (err)
		return err;
	wanted = is_sequential(page) ? READ_AHEAD : 1;
	for (count = 1; count < wanted; count++) {
		struct nsgx_page *next = nsgx_page_at(page->encl, page->addr + count * PAGE_SIZE);

		if (!next || !next->pcmd || prepare_load(&loads[count], next))
			break;
	}

	batch = nsgx_batch_get();
	for (i = 0; i < count; i++)
		queue_transfer(batch, NSGX_LEAF_ELDU, &loads[i]);
	done = nsgx_batch_run(batch, 0);
	if (!done)
		pr_warn_ratelimited("the monitor refused an evicted page: %#x\n",
				    batch->ops[0].status);
	nsgx_batch_put(batch);

	for (i = 0; i < count; i++) {
		page = loads[i].page;
		put_page(loads[i].contents);
		if (i >= done) {
			nsgx_give_epc(page->encl, page->epc, false);
			continue;
		}
		kfree(page->pcmd);
		page->pcmd = NULL;
		nsgx_page_arrived(page);
	}
	drop_backing(loads, done);
	nsgx_count(pages_reloaded, done);
	nsgx_group_count(page->encl->group, NSGX_RELOADS, done);
	return done ? 0 : -EFAULT;
}
