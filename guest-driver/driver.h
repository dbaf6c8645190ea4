/* SPDX-License-Identifier: GPL-2.0 */
/*
 * What the driver's files share.
 *
 * Locks are taken in this order: mmap_lock, paging.c's room_lock, an
 * enclave's lock, epc.c's return_lock, a batch, spinlocks. So nothing touches
 * user memory or makes room under an enclave's lock: a function that finds no
 * free EPC page returns -EAGAIN, and nsgx_retry() makes room with the lock
 * dropped. Only room_lock's holder takes the locks of several enclaves.
 */
#ifndef NSGX_DRIVER_H
#define NSGX_DRIVER_H

#undef pr_fmt
#define pr_fmt(fmt) "nsgx: " fmt

#include <linux/fs.h>
#include <linux/idr.h>
#include <linux/io.h>
#include <linux/kref.h>
#include <linux/mm.h>
#include <linux/mutex.h>
#include <linux/percpu.h>
#include <linux/slab.h>
#include <linux/xarray.h>
#include <asm/sgx.h>
#include <asm/trapnr.h>
#include <uapi/asm/sgx.h>

#include "compat.h"
#include "group.h"
#include "monitor.h"

#define NSGX_VA_SLOTS	512
#define NSGX_ENCLU_SIZE	3

/* An allocation whose size user space decides: charged to it, and it may fail. */
#define NSGX_GFP	(GFP_KERNEL_ACCOUNT | __GFP_RETRY_MAYFAIL | __GFP_NOWARN)

/**
 * struct nsgx_page - a page of ELRANGE
 * @age:	its place among the resident pages of its group
 * @encl:	its enclave
 * @addr:	its linear address
 * @since:	the enclave's clock when it last became resident
 * @pcmd:	its PCMD while it is evicted, else NULL
 * @turn:	how many pages of all enclaves had become resident by then
 * @epc:	its EPC page while it is resident
 * @slot:	its index in the version arrays and in the backing file
 * @type:	an enum sgx_page_type
 * @max_prot:	the VM_ACCESS_FLAGS that a mapping of it may have
 * @ahead:	it was added before anyone asked, and may yet be taken back
 */
struct nsgx_page {
	struct list_head age;
	struct nsgx_encl *encl;
	unsigned long addr;
	u64 since;
	struct sgx_pcmd *pcmd;
	u32 turn;
	u32 epc;
	u32 slot;
	u8 type;
	u8 max_prot;
	bool ahead;
};

/**
 * struct nsgx_growth - how an enclave has been growing
 * @last:	the page that EAUG added last
 * @step:	how far that is from the one before
 * @run:	how many have come in order, up to a limit
 * @start:	the start of the range that has all pages which are ahead
 * @end:	its end, or zero if there are none
 */
struct nsgx_growth {
	unsigned long last;
	long step;
	unsigned int run;
	unsigned long start;
	unsigned long end;
};

enum nsgx_encl_flag {
	NSGX_IN_IOCTL,
	NSGX_CREATED,
	NSGX_INITIALIZED,
	/* The monitor refused a page whose ioctl had already succeeded. */
	NSGX_BROKEN,
};

/**
 * struct nsgx_encl - one open /dev/sgx_enclave
 * @ref:	held by the file, by each space, and during an eviction
 * @flags:	bits of enum nsgx_encl_flag
 * @base:	the start of ELRANGE
 * @size:	the size of ELRANGE
 * @attributes:	SECS.ATTRIBUTES
 * @allowed:	the attributes with which it may be initialized
 * @secs:	the EPC page of the SECS, which is never evicted
 * @dummy:	the page that all its PTEs point at
 * @backing:	the shmem file for evicted pages
 * @memcg:	the memory cgroup that pays for that file
 * @group:	the cgroup that pays for its EPC pages
 * @maker:	whose share its pinned pages are of
 * @spaces:	its address spaces, under space.c's lock
 * @lock:	protects the fields below, and the pages
 * @clock:	counts the times that a page became resident
 * @pages:	struct nsgx_page by linear page number
 * @growth:	its last EAUGs
 * @slots:	the slots in use
 * @arrays:	the EPC pages of its version arrays, as values
 * @staged:	pages whose EADD has yet to be sent
 * @nr_staged:	how many those are
 */
struct nsgx_encl {
	struct kref ref;
	unsigned long flags;
	unsigned long base;
	unsigned long size;
	u64 attributes;
	u64 allowed;
	u32 secs;
	struct page *dummy;
	struct file *backing;
	struct mem_cgroup *memcg;
	struct nsgx_group *group;
	struct nsgx_maker *maker;
	struct list_head spaces;
	struct mutex lock;	/* see above */
	u64 clock;
	struct xarray pages;
	struct nsgx_growth growth;
	struct ida slots;
	struct xarray arrays;
	struct list_head staged;
	unsigned int nr_staged;
};

static inline bool nsgx_in_elrange(const struct nsgx_encl *encl, unsigned long addr)
{
	return addr - encl->base < encl->size;
}

static inline struct nsgx_page *nsgx_page_at(struct nsgx_encl *encl, unsigned long addr)
{
	return xa_load(&encl->pages, PFN_DOWN(addr));
}

/* call.c */

#define SVSM_INVALID_PARAMETER	0x80000005

/*
 * A buffer of operations. The shrinker needs one, so whoever holds one must not
 * allocate memory.
 */
struct nsgx_batch {
	struct mutex lock;	/* held from nsgx_batch_get() to nsgx_batch_put() */
	struct nsgx_op *ops;
	unsigned int count;
};

extern struct nsgx_info nsgx_info;

int nsgx_call_init(void);
void nsgx_call_exit(void);
u32 nsgx_call(u32 call, u64 rcx, u64 rdx, u64 r8);
int nsgx_read_info(struct nsgx_info *info);
struct nsgx_batch *nsgx_batch_get(void);
struct nsgx_batch *nsgx_batch_get_last(void);
void nsgx_batch_put(struct nsgx_batch *batch);
struct nsgx_op *nsgx_batch_add(struct nsgx_batch *batch, u32 leaf, u32 page);
unsigned int nsgx_batch_step(struct nsgx_batch *batch, unsigned int from);
unsigned int nsgx_batch_run(struct nsgx_batch *batch, unsigned int from);
u32 nsgx_encls(const struct nsgx_op *op);

/* epc.c */
int nsgx_epc_init(void);
void nsgx_epc_stop(void);
void nsgx_epc_exit(void);
int nsgx_epc_alloc(u32 *epc);
void nsgx_epc_free(u32 epc);
bool nsgx_epc_available(void);
unsigned int nsgx_epc_size(void);
bool nsgx_epc_grow(void);

/* charge.c */
int nsgx_charge_begin(struct nsgx_encl *encl);
void nsgx_charge_end(struct nsgx_encl *encl);
int nsgx_take_epc(struct nsgx_encl *encl, u32 *epc, bool pinned);
void nsgx_give_epc(struct nsgx_encl *encl, u32 epc, bool pinned);
bool nsgx_all_pinned(void);

/* quote.c */
long nsgx_ioctl_quote(struct file *file, void __user *arg, size_t size);
long nsgx_ioctl_count_for(struct file *file, int fd);

/* kexec.c */
int nsgx_kexec_init(void);
void nsgx_kexec_exit(void);

/* enclave.c */
struct nsgx_encl *nsgx_encl_new(void);
void nsgx_encl_put(struct nsgx_encl *encl);
int nsgx_encl_create(struct nsgx_encl *encl, const struct sgx_secs *secs);
int nsgx_encl_add(struct nsgx_encl *encl, unsigned long addr, struct page *source,
		  u64 flags, bool measure);
int nsgx_encl_submit(struct nsgx_encl *encl);
struct nsgx_page *nsgx_page_new(struct nsgx_encl *encl, unsigned long addr, u64 flags);
void nsgx_page_delete(struct nsgx_page *page);

/* grow.c */
extern bool nsgx_has_discard;

void nsgx_grow_init(void);
int nsgx_encl_augment(struct nsgx_encl *encl, unsigned long addr);
bool nsgx_encl_grow_ahead(struct nsgx_encl *encl, const struct vm_area_struct *vma,
			  unsigned long addr);
void nsgx_encl_settle(struct nsgx_encl *encl);

/* paging.c */
void nsgx_page_arrived(struct nsgx_page *page);
void nsgx_page_forget(struct nsgx_page *page);
int nsgx_page_load(struct nsgx_page *page);
bool nsgx_memory_is_short(long swap);
bool nsgx_retry(struct nsgx_encl *encl, int *err, bool growing);
int nsgx_shrink_to_limit(struct nsgx_group *group);

/* ioctl.c */
extern const struct file_operations nsgx_provision_fops;
long nsgx_encl_ioctl(struct file *file, unsigned int cmd, unsigned long arg);
bool nsgx_range_valid(const struct nsgx_encl *encl, u64 offset, u64 length);

/* edmm.c */
long nsgx_ioctl_restrict(struct nsgx_encl *encl, void __user *arg);
long nsgx_ioctl_retype(struct nsgx_encl *encl, void __user *arg);
long nsgx_ioctl_remove(struct nsgx_encl *encl, void __user *arg);

/* vma.c */
int nsgx_encl_mmap(struct file *file, struct vm_area_struct *vma);
struct nsgx_encl *nsgx_vma_encl(const struct vm_area_struct *vma);
int nsgx_vma_supply(struct vm_area_struct *vma, unsigned long addr, u64 *since);
void nsgx_vma_grow_ahead(struct vm_area_struct *vma, unsigned long addr);

/* prefault.c */
void nsgx_prefault(unsigned long addr, bool write);

/* space.c */
void nsgx_space_unmapped(struct nsgx_encl *encl, struct vm_area_struct *vma);

/* enclu.c */
int nsgx_enclu_init(void);
void nsgx_enclu_exit(void);
long nsgx_ioctl_enter(void __user *arg);

/* desk.c */
long nsgx_ioctl_enter_at_desk(void __user *arg);
bool nsgx_desk_trap(struct pt_regs *regs);
void nsgx_desks_exit(void);

/* fault.c */

/**
 * struct nsgx_user - the current thread, at an ENCLU or just out of an enclave
 * @regs:	its user-mode registers
 * @fixup:	where it wants its exceptions, or zero
 */
struct nsgx_user {
	struct pt_regs *regs;
	unsigned long fixup;
};

void nsgx_raise(struct nsgx_user *user, unsigned int vector, unsigned long error_code);
bool nsgx_page_fault(struct nsgx_user *user, unsigned long addr, unsigned long error_code);
bool nsgx_epcm_fault(struct nsgx_user *user, unsigned long addr, unsigned long error_code,
		     struct nsgx_encl *encl, u64 clock);
bool nsgx_handle_exit(struct nsgx_user *user, const struct nsgx_exit *exit,
		      struct nsgx_encl *encl, u64 clock);

/* stats.c: each is a file in /sys/kernel/nsgx. */
struct nsgx_counters {
	long enclaves;
	long epc_used_pages;
	long epc_lent_pages;
	long epc_guard_pages;
	long pages_added;
	long pages_measured;
	long pages_augmented;
	long pages_evicted;
	long pages_reloaded;
	long pages_lent;
	long pages_returned;
	long entries;
	long ioctl_entries;
	long posted_entries;
	long vdso_entries;
	long entry_faults;
	long eexits;
	long aex_interrupt;
	long aex_page_fault;
	long aex_exception;
	long flushes;
	long call_outs;
	long monitor_calls;
	long entries_without_spare;
	long summonses;
	long resident_calls;
	long handed_over;
	long withdrawn;
};

DECLARE_PER_CPU(struct nsgx_counters, nsgx_counters);
#define nsgx_count(name, n) this_cpu_add(nsgx_counters.name, n)

int nsgx_stats_init(void);
void nsgx_stats_exit(void);

#endif /* NSGX_DRIVER_H */
