// SPDX-License-Identifier: GPL-2.0
/*
 * Has the monitor sign a report, and counts that for the cgroup that asked.
 */
#include <linux/file.h>
#include <linux/uaccess.h>
#include <net/sock.h>

#include "driver.h"
#include "uapi/nsgx.h"

static void count(struct file *file)
{
	/* Pairs with the cmpxchg() below. */
	struct nsgx_group *chosen = smp_load_acquire(&file->private_data);
	struct nsgx_group *group = chosen ?: nsgx_group_of(current);

	if (group)
		nsgx_group_count(group, NSGX_QUOTES, 1);
	if (group != chosen)
		nsgx_group_put(group);
}

/* @size is that of a struct nsgx_receipt, or of only its first member. */
long nsgx_ioctl_quote(struct file *file, void __user *user, size_t size)
{
	struct nsgx_receipt *receipt __free(kfree) = NULL;
	struct nsgx_quote *quote;
	u32 result;

	receipt = kzalloc(sizeof(*receipt), GFP_KERNEL);
	if (!receipt)
		return -ENOMEM;
	if (copy_from_user(receipt, user, size))
		return -EFAULT;
	quote = &receipt->quote;
	if (memchr_inv(quote->reserved, 0, sizeof(quote->reserved)) ||
	    receipt->certificates_size > NSGX_CERTIFICATES_SIZE)
		return -EINVAL;

	result = nsgx_call(NSGX_QUOTE, __pa(quote->report), __pa(quote->evidence),
			   size == sizeof(*receipt) ? __pa(receipt->nonce) : 0);
	if (result)
		return result == SVSM_INVALID_PARAMETER ? -EBADMSG : -EIO;
	count(file);
	return copy_to_user(user, receipt, size) ? -EFAULT : 0;
}

/* By a socket and not a pid, so that nobody is counted who has not asked. */
long nsgx_ioctl_count_for(struct file *file, int fd)
{
	struct task_struct *client;
	struct nsgx_group *group;
	struct socket *socket;
	int err;

	socket = sockfd_lookup(fd, &err);
	if (!socket)
		return err;
	spin_lock(&socket->sk->sk_peer_lock);
	client = get_pid_task(socket->sk->sk_peer_pid, PIDTYPE_TGID);
	spin_unlock(&socket->sk->sk_peer_lock);
	sockfd_put(socket);
	if (!client)
		return -ESRCH;
	group = nsgx_group_of(client);
	put_task_struct(client);
	if (!group)
		return -ENOMEM;
	if (!cmpxchg(&file->private_data, NULL, group))
		return 0;
	nsgx_group_put(group);
	return -EBUSY;
}
