// SPDX-License-Identifier: GPL-2.0
/*
 * The ioctls that build an enclave. Their checks, the order of those and the
 * errno values are those of Linux's own driver.
 */
#include <linux/file.h>
#include <linux/module.h>
#include <linux/sched/signal.h>
#include <linux/uaccess.h>

#include "driver.h"

#define VENDOR_INTEL	0x8086

/* The device does nothing: to have opened it is the proof that is asked for. */
const struct file_operations nsgx_provision_fops = {
	.owner = THIS_MODULE,
};

static bool is_under_construction(const struct nsgx_encl *encl)
{
	return test_bit(NSGX_CREATED, &encl->flags) && !test_bit(NSGX_INITIALIZED, &encl->flags);
}

bool nsgx_range_valid(const struct nsgx_encl *encl, u64 offset, u64 length)
{
	return PAGE_ALIGNED(offset | length) && length &&
	       offset < encl->size && length <= encl->size - offset;
}

/* Returns a new page that starts with @size bytes from user space. */
static struct page *page_from_user(u64 src, size_t size)
{
	struct page *page = alloc_page(NSGX_GFP);

	if (!page)
		return ERR_PTR(-ENOMEM);
	if (copy_from_user(page_address(page), u64_to_user_ptr(src), size)) {
		put_page(page);
		return ERR_PTR(-EFAULT);
	}
	return page;
}

static long ioctl_create(struct nsgx_encl *encl, void __user *arg)
{
	struct sgx_enclave_create params;
	const struct sgx_secs *secs;
	struct page *page;
	int err;

	if (test_bit(NSGX_CREATED, &encl->flags))
		return -EINVAL;
	if (copy_from_user(&params, arg, sizeof(params)))
		return -EFAULT;
	page = page_from_user(params.src, PAGE_SIZE);
	if (IS_ERR(page))
		return PTR_ERR(page);
	secs = page_address(page);
	err = is_power_of_2(secs->size) ? nsgx_encl_create(encl, secs) : -EINVAL;
	put_page(page);
	return err;
}

static bool secinfo_valid(const struct sgx_secinfo *secinfo)
{
	u64 rights = secinfo->flags & SGX_SECINFO_PERMISSION_MASK;

	if (memchr_inv(secinfo->reserved, 0, sizeof(secinfo->reserved)))
		return false;
	if (secinfo->flags == SGX_SECINFO_TCS)
		return true;
	return secinfo->flags == (SGX_SECINFO_REG | rights) &&
	       (rights & (SGX_SECINFO_R | SGX_SECINFO_W)) != SGX_SECINFO_W;
}

/* Code from a noexec mount must not become executable by way of an enclave. */
static int check_source(unsigned long src)
{
	struct vm_area_struct *vma;
	int err = 0;

	mmap_read_lock(current->mm);
	vma = vma_lookup(current->mm, src);
	if (vma && !(vma->vm_flags & VM_MAYEXEC))
		err = -EACCES;
	else if (!vma || vma->vm_flags & (VM_IO | VM_PFNMAP))
		err = -EFAULT;
	mmap_read_unlock(current->mm);
	return err;
}

/* Returns a page that will keep what @src has now. Heaps and stacks are zeros, and need no copy. */
static struct page *snapshot(unsigned long src)
{
	struct page *page, *copy = ZERO_PAGE(0);

	if (get_user_pages_fast(src, 1, 0, &page) != 1)
		return ERR_PTR(-EFAULT);
	if (page == copy || !memchr_inv(page_address(page), 0, PAGE_SIZE)) {
		get_page(copy);
	} else {
		copy = alloc_page(NSGX_GFP);
		if (copy)
			copy_page(page_address(copy), page_address(page));
	}
	put_page(page);
	return copy ?: ERR_PTR(-ENOMEM);
}

static int add_page(struct nsgx_encl *encl, unsigned long addr, u64 src, u64 flags, bool measure)
{
	struct page *source;
	int err;

	if (nsgx_page_at(encl, addr))
		return -EBUSY;
	err = check_source(src);
	if (err)
		return err;
	source = snapshot(src);
	if (IS_ERR(source))
		return PTR_ERR(source);
	err = nsgx_encl_add(encl, addr, source, flags, measure);
	put_page(source);
	return err;
}

static long ioctl_add_pages(struct nsgx_encl *encl, void __user *arg)
{
	struct sgx_enclave_add_pages params;
	struct sgx_secinfo secinfo;
	int err = 0;

	if (!is_under_construction(encl))
		return -EINVAL;
	if (copy_from_user(&params, arg, sizeof(params)))
		return -EFAULT;
	if (!PAGE_ALIGNED(params.src) || !nsgx_range_valid(encl, params.offset, params.length))
		return -EINVAL;
	if (copy_from_user(&secinfo, u64_to_user_ptr(params.secinfo), sizeof(secinfo)))
		return -EFAULT;
	if (!secinfo_valid(&secinfo))
		return -EINVAL;

	for (params.count = 0; params.count < params.length; params.count += PAGE_SIZE) {
		if (signal_pending(current)) {
			err = params.count ? 0 : -ERESTARTSYS;
			break;
		}
		err = add_page(encl, encl->base + params.offset + params.count,
			       params.src + params.count, secinfo.flags,
			       params.flags & SGX_PAGE_MEASURE);
		if (err)
			break;
		cond_resched();
	}
	return copy_to_user(arg, &params, sizeof(params)) ? -EFAULT : err;
}

static int initialize(struct nsgx_encl *encl, const struct sgx_sigstruct *sigstruct)
{
	struct nsgx_op op = {
		.leaf = NSGX_LEAF_EINIT, .secs = encl->secs, .data = __pa(sigstruct),
	};
	const struct sgx_sigstruct_body *body = &sigstruct->body;
	u32 status;

	if (sigstruct->header.vendor && sigstruct->header.vendor != VENDOR_INTEL)
		return -EINVAL;
	if (encl->attributes & ~encl->allowed)
		return -EACCES;
	/* The signer insists on something that this machine lacks. */
	if (body->attributes & body->attributes_mask & ~nsgx_info.attributes ||
	    body->miscselect & body->misc_mask & ~nsgx_info.miscselect ||
	    body->xfrm & body->xfrm_mask & ~nsgx_info.xfrm)
		return -EINVAL;

	guard(mutex)(&encl->lock);
	if (nsgx_encl_submit(encl))
		return -EIO;
	status = nsgx_encls(&op);
	if (status) {
		pr_debug("EINIT returned %#x\n", status);
		return status & NSGX_FAULT ? -EIO : -EPERM;
	}
	set_bit(NSGX_INITIALIZED, &encl->flags);
	return 0;
}

static long ioctl_init(struct nsgx_encl *encl, void __user *arg)
{
	struct sgx_enclave_init params;
	struct page *page;
	int err;

	if (!is_under_construction(encl))
		return -EINVAL;
	if (copy_from_user(&params, arg, sizeof(params)))
		return -EFAULT;
	page = page_from_user(params.sigstruct, sizeof(struct sgx_sigstruct));
	if (IS_ERR(page))
		return PTR_ERR(page);
	err = initialize(encl, page_address(page));
	put_page(page);
	return err;
}

static long ioctl_provision(struct nsgx_encl *encl, void __user *arg)
{
	struct sgx_enclave_provision params;
	struct file *file;
	bool genuine;

	if (copy_from_user(&params, arg, sizeof(params)))
		return -EFAULT;
	file = fget(params.fd);
	if (!file)
		return -EINVAL;
	genuine = file->f_op == &nsgx_provision_fops;
	fput(file);
	if (!genuine)
		return -EINVAL;
	encl->allowed |= SGX_ATTR_PROVISIONKEY;
	return 0;
}

static long dispatch(struct nsgx_encl *encl, unsigned int cmd, void __user *arg)
{
	switch (cmd) {
	case SGX_IOC_ENCLAVE_CREATE:
		return ioctl_create(encl, arg);
	case SGX_IOC_ENCLAVE_ADD_PAGES:
		return ioctl_add_pages(encl, arg);
	case SGX_IOC_ENCLAVE_INIT:
		return ioctl_init(encl, arg);
	case SGX_IOC_ENCLAVE_PROVISION:
		return ioctl_provision(encl, arg);
	case SGX_IOC_ENCLAVE_RESTRICT_PERMISSIONS:
		return nsgx_ioctl_restrict(encl, arg);
	case SGX_IOC_ENCLAVE_MODIFY_TYPES:
		return nsgx_ioctl_retype(encl, arg);
	case SGX_IOC_ENCLAVE_REMOVE_PAGES:
		return nsgx_ioctl_remove(encl, arg);
	default:
		return -ENOIOCTLCMD;
	}
}

long nsgx_encl_ioctl(struct file *file, unsigned int cmd, unsigned long arg)
{
	struct nsgx_encl *encl = file->private_data;
	long result;

	if (test_and_set_bit_lock(NSGX_IN_IOCTL, &encl->flags))
		return -EBUSY;
	result = dispatch(encl, cmd, (void __user *)arg);
	clear_bit_unlock(NSGX_IN_IOCTL, &encl->flags);
	return result;
}
