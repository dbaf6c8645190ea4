// SPDX-License-Identifier: GPL-2.0
/*
 * Linux's SGX interface over the nsgx monitor: the module and its devices.
 */
#include <linux/miscdevice.h>
#include <linux/mman.h>
#include <linux/mmu_notifier.h>
#include <linux/module.h>
#include <linux/sched/mm.h>

#include "crew.h"
#include "uapi/nsgx.h"

static int encl_open(struct inode *inode, struct file *file)
{
	file->private_data = nsgx_encl_new();
	return file->private_data ? 0 : -ENOMEM;
}

static int encl_release(struct inode *inode, struct file *file)
{
	nsgx_encl_put(file->private_data);
	return 0;
}

static unsigned long encl_place(struct file *file, unsigned long addr, unsigned long len,
				unsigned long pgoff, unsigned long flags)
{
	/* An enclave's pages can't be copied on write. */
	if ((flags & MAP_TYPE) == MAP_PRIVATE)
		return -EINVAL;
	return mm_get_unmapped_area(file, addr, len, pgoff, flags);
}

static const struct file_operations encl_fops = {
	.owner = THIS_MODULE,
	.open = encl_open,
	.release = encl_release,
	.unlocked_ioctl = nsgx_encl_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
	.mmap = nsgx_encl_mmap,
	.get_unmapped_area = encl_place,
};

/* The file's private data is the group that its quotes count for, if one was chosen. */
static int own_open(struct inode *inode, struct file *file)
{
	file->private_data = NULL;
	return 0;
}

static int own_release(struct inode *inode, struct file *file)
{
	if (file->private_data)
		nsgx_group_put(file->private_data);
	return 0;
}

static long own_ioctl(struct file *file, unsigned int cmd, unsigned long arg)
{
	switch (cmd) {
	case NSGX_IOC_ENTER:
		return nsgx_ioctl_enter((void __user *)arg);
	case NSGX_IOC_ENTER_AT_DESK:
		return nsgx_ioctl_enter_at_desk((void __user *)arg);
	case NSGX_IOC_QUOTE:
	case NSGX_IOC_QUOTE_WITH_RECEIPT:
		return nsgx_ioctl_quote(file, (void __user *)arg, _IOC_SIZE(cmd));
	case NSGX_IOC_COUNT_FOR:
		return nsgx_ioctl_count_for(file, arg);
	default:
		return -ENOIOCTLCMD;
	}
}

static const struct file_operations own_fops = {
	.owner = THIS_MODULE,
	.open = own_open,
	.release = own_release,
	.unlocked_ioctl = own_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
};

static struct miscdevice devices[] = {
	{ .minor = MISC_DYNAMIC_MINOR, .name = "nsgx", .fops = &own_fops, .mode = 0666 },
	{ .minor = MISC_DYNAMIC_MINOR, .name = "sgx_provision", .fops = &nsgx_provision_fops },
	{ .minor = MISC_DYNAMIC_MINOR, .name = "sgx_enclave", .fops = &encl_fops },
};

static void deregister_devices(size_t count)
{
	while (count--)
		misc_deregister(&devices[count]);
}

static int __init register_devices(void)
{
	for (size_t i = 0; i < ARRAY_SIZE(devices); i++) {
		int err = misc_register(&devices[i]);

		if (err) {
			pr_err("not loading: can't create /dev/%s: error %d\n", devices[i].name, err);
			deregister_devices(i);
			return err;
		}
	}
	return 0;
}

static int __init nsgx_init(void)
{
	int err = nsgx_call_init();

	if (err)
		return err;
	nsgx_grow_init();
	err = nsgx_epc_init();
	if (err)
		goto call;
	err = nsgx_kexec_init();
	if (err)
		goto epc;
	err = nsgx_stats_init();
	if (err)
		goto kexec;
	err = nsgx_limits_init();
	if (err)
		goto stats;
	err = nsgx_residents_init();
	if (err)
		goto limits;
	err = nsgx_enclu_init();
	if (err)
		goto residents;
	err = register_devices();
	if (err)
		goto enclu;
	pr_info("EPC of %u KiB, which may grow to %u KiB\n",
		nsgx_info.boot_pages * 4, nsgx_info.max_pages * 4);
	return 0;

enclu:
	nsgx_enclu_exit();
residents:
	nsgx_residents_exit();
limits:
	nsgx_limits_exit();
stats:
	nsgx_stats_exit();
kexec:
	nsgx_kexec_exit();
epc:
	nsgx_epc_exit();
call:
	nsgx_call_exit();
	return err;
}

static void __exit nsgx_exit(void)
{
	deregister_devices(ARRAY_SIZE(devices));
	nsgx_enclu_exit();
	nsgx_desks_exit();
	nsgx_residents_exit();
	mmu_notifier_synchronize();
	nsgx_limits_exit();
	nsgx_stats_exit();
	nsgx_kexec_exit();
	nsgx_epc_exit();
	nsgx_call_exit();
}

module_init(nsgx_init);
module_exit(nsgx_exit);
MODULE_DESCRIPTION("Intel SGX enclaves in an AMD SEV-SNP guest");
MODULE_LICENSE("GPL");
