// SPDX-License-Identifier: GPL-2.0
/*
 * /proc/driver/nsgx-cgroups: a line for each group to read, and limits to write.
 */
#include <linux/cgroup.h>
#include <linux/ctype.h>
#include <linux/proc_fs.h>
#include <linux/seq_file.h>

#include "binding.h"

#define NAME	"driver/nsgx-cgroups"

static void show_group(struct seq_file *file, struct nsgx_group *group, char *path)
{
	unsigned long limit = READ_ONCE(group->limit);

	/* A removed one still counts in those above it. */
	if (nsgx_group_is_removed(group) ||
	    cgroup_path_ns(group->cgroup, path, PATH_MAX, current->nsproxy->cgroup_ns) < 0)
		return;
	if (limit == NSGX_NO_LIMIT)
		seq_puts(file, "max");
	else
		seq_printf(file, "%llu", PFN_PHYS(limit));
	seq_printf(file, " %d %llu %llu", group->reserved, PFN_PHYS(READ_ONCE(group->used)),
		   PFN_PHYS(READ_ONCE(group->pinned)));
	for (int event = 0; event < NSGX_EVENTS; event++)
		seq_printf(file, " %ld", max(group->totals[event], 0L));
	seq_printf(file, " %s\n", path);
}

static int show(struct seq_file *file, void *unused)
{
	char *path __free(kfree) = kmalloc(PATH_MAX, GFP_KERNEL);
	struct nsgx_group *group;

	if (!path)
		return -ENOMEM;
	nsgx_count_bindings();
	guard(mutex)(&nsgx_groups_lock);
	nsgx_groups_sweep(false);
	list_for_each_entry(group, &nsgx_groups, link)
		memset(group->totals, 0, sizeof(group->totals));
	list_for_each_entry(group, &nsgx_groups, link) {
		for (int event = 0; event < NSGX_EVENTS; event++) {
			group->totals[event] += nsgx_group_events(group, event);
			if (group->parent)
				group->parent->totals[event] += group->totals[event];
		}
	}
	seq_puts(file, "limit reserved used pinned enclaves calls aexs evictions reloads quotes cgroup\n");
	list_for_each_entry_reverse(group, &nsgx_groups, link)
		show_group(file, group, path);
	return 0;
}

/* Every container has this file, and its root would pass the check of the mode. */
static int limits_open(struct inode *inode, struct file *file)
{
	return capable(CAP_SYS_ADMIN) ? single_open(file, show, NULL) : -EPERM;
}

static int parse_limit(const char *text, unsigned long *pages)
{
	char *end;

	if (!strcmp(text, "max")) {
		*pages = NSGX_NO_LIMIT;
		return 0;
	}
	/* With less than this, an enclave might never have all that one instruction needs. */
	*pages = max_t(u64, PFN_DOWN(memparse(text, &end)), NSGX_WORKING_SET);
	return isdigit(*text) && !*end ? 0 : -EINVAL;
}

static int set_limit(const char *path, unsigned long pages, bool reserved)
{
	struct cgroup *cgroup = cgroup_get_from_path(path);
	struct nsgx_group *group;
	int err;

	if (IS_ERR(cgroup))
		return PTR_ERR(cgroup);
	group = nsgx_group_get(cgroup);
	cgroup_put(cgroup);
	if (!group)
		return -ENOMEM;
	nsgx_group_limit(group, pages, reserved);
	err = nsgx_shrink_to_limit(group);
	nsgx_group_put(group);
	return err;
}

/* "limit SIZE|max CGROUP", or "reserve SIZE CGROUP" */
static ssize_t limits_write(struct file *file, const char __user *user, size_t size, loff_t *offset)
{
	char *text __free(kfree) = NULL;
	char *path, *verb, *limit;
	unsigned long pages;
	bool reserved;

	if (size > PATH_MAX)
		return -EINVAL;
	text = memdup_user_nul(user, size);
	if (IS_ERR(text))
		return PTR_ERR(text);
	if (size && text[size - 1] == '\n')
		text[size - 1] = '\0';
	path = text;
	verb = strsep(&path, " ");
	limit = strsep(&path, " ");
	reserved = !strcmp(verb, "reserve");
	if (!path || *path != '/' || parse_limit(limit, &pages) ||
	    (reserved ? pages == NSGX_NO_LIMIT : strcmp(verb, "limit")))
		return -EINVAL;
	return set_limit(path, pages, reserved) ?: size;
}

static const struct proc_ops operations = {
	.proc_open = limits_open,
	.proc_read = seq_read,
	.proc_lseek = seq_lseek,
	.proc_write = limits_write,
	.proc_release = single_release,
};

int __init nsgx_limits_init(void)
{
	nsgx_groups_init();
	return proc_create(NAME, 0600, NULL, &operations) ? 0 : -ENOMEM;
}

void nsgx_limits_exit(void)
{
	remove_proc_entry(NAME, NULL);
	guard(mutex)(&nsgx_groups_lock);
	nsgx_groups_sweep(true);
}
