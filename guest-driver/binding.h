/* SPDX-License-Identifier: GPL-2.0 */
/*
 * What binding.c offers.
 */
#ifndef NSGX_BINDING_H
#define NSGX_BINDING_H

#include "space.h"
#include "uapi/nsgx.h"

/**
 * struct nsgx_binding - a desk, and what it is bound to, under binding.c's lock
 * @desk:	its pinned page, which the program can change at any time
 * @resident:	the resident whose mailbox it has, or NULL
 * @space:	where its threads run; the space's end waits for the binding's
 * @counted:	how much of the mailbox's answered is in the counters
 * @link:	its place among all that are bound
 */
struct nsgx_binding {
	struct nsgx_desk *desk;
	struct resident *resident;
	struct nsgx_space *space;
	u64 counted;
	struct list_head link;
};

void nsgx_bind(struct nsgx_binding *binding, struct nsgx_space *space, unsigned long tcs);
void nsgx_binding_was_slow(struct nsgx_binding *binding);
void nsgx_unbind(const struct nsgx_binding *binding);
void nsgx_unbind_space(const struct nsgx_space *space);
void nsgx_count_bindings(void);

#endif /* NSGX_BINDING_H */
