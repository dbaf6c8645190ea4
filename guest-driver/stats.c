// SPDX-License-Identifier: GPL-2.0
/*
 * /sys/kernel/nsgx: one number a file.
 */
#include <linux/kobject.h>
#include <linux/sysfs.h>

#include "binding.h"

DEFINE_PER_CPU(struct nsgx_counters, nsgx_counters);

static struct kobject *directory;

struct number {
	struct kobj_attribute attribute;
	size_t offset;
	size_t size;
};

static ssize_t show_counter(struct kobject *kobj, struct kobj_attribute *attribute, char *buf)
{
	const struct number *number = container_of(attribute, struct number, attribute);
	long sum = 0;
	int cpu;

	nsgx_count_bindings();
	for_each_possible_cpu(cpu)
		sum += READ_ONCE(*(long *)((u8 *)per_cpu_ptr(&nsgx_counters, cpu) + number->offset));
	/* A sum taken while pages change hands may fall short. */
	return sysfs_emit(buf, "%ld\n", max(sum, 0L));
}

static ssize_t show_info(struct kobject *kobj, struct kobj_attribute *attribute, char *buf)
{
	const struct number *number = container_of(attribute, struct number, attribute);
	struct nsgx_info info;
	int err = nsgx_read_info(&info);
	u64 value = 0;

	if (err)
		return err;
	memcpy(&value, (u8 *)&info + number->offset, number->size);
	return sysfs_emit(buf, "%llu\n", value);
}

#define NUMBER(name, show, type, field) \
	{ __ATTR(name, 0444, show, NULL), offsetof(type, field), sizeof_field(type, field) }
#define COUNTER(name) NUMBER(name, show_counter, struct nsgx_counters, name)
#define INFO(name, field) NUMBER(name, show_info, struct nsgx_info, field)

static const struct number numbers[] = {
	COUNTER(enclaves),
	COUNTER(epc_used_pages),
	COUNTER(epc_lent_pages),
	COUNTER(epc_guard_pages),
	COUNTER(pages_added),
	COUNTER(pages_measured),
	COUNTER(pages_augmented),
	COUNTER(pages_evicted),
	COUNTER(pages_reloaded),
	COUNTER(pages_lent),
	COUNTER(pages_returned),
	COUNTER(entries),
	COUNTER(ioctl_entries),
	COUNTER(posted_entries),
	COUNTER(vdso_entries),
	COUNTER(entry_faults),
	COUNTER(eexits),
	COUNTER(aex_interrupt),
	COUNTER(aex_page_fault),
	COUNTER(aex_exception),
	COUNTER(flushes),
	COUNTER(call_outs),
	COUNTER(monitor_calls),
	COUNTER(entries_without_spare),
	COUNTER(summonses),
	COUNTER(resident_calls),
	COUNTER(handed_over),
	COUNTER(withdrawn),
	INFO(epc_boot_pages, boot_pages),
	INFO(epc_max_pages, max_pages),
	INFO(epc_valid_pages, valid_pages),
	INFO(shadow_faults, shadow_faults),
};

int __init nsgx_stats_init(void)
{
	directory = kobject_create_and_add("nsgx", kernel_kobj);
	if (!directory)
		return -ENOMEM;
	for (size_t i = 0; i < ARRAY_SIZE(numbers); i++) {
		int err = sysfs_create_file(directory, &numbers[i].attribute.attr);

		if (err) {
			kobject_put(directory);
			return err;
		}
	}
	return 0;
}

void nsgx_stats_exit(void)
{
	kobject_put(directory);
}
