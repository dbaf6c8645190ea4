/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The monitor's SVSM protocol. abi/src/call.rs defines and explains it;
 * tests/tests/driver_abi.rs holds this file to it.
 */
#ifndef NSGX_MONITOR_H
#define NSGX_MONITOR_H

#include <linux/types.h>

#define NSGX_PROTOCOL		0x4e534758
#define NSGX_VERSION		1

#define NSGX_INFO		0
#define NSGX_ENCLS		1
#define NSGX_ENTER		2
#define NSGX_FLUSH		3
#define NSGX_QUOTE		4
#define NSGX_RESIDE		5
#define NSGX_INTERRUPT		6

#define NSGX_MAX_OPS		512

struct nsgx_info {
	__u64 epc_base;
	__u32 boot_pages;
	__u32 max_pages;
	__u64 attributes;
	__u64 xfrm;
	__u32 miscselect;
	__u32 valid_pages;
	__u64 shadow_faults;
	__u64 lent_pages;
	__u64 reserved[9];
};

#define NSGX_LEAF_ECREATE	0x00
#define NSGX_LEAF_EADD		0x01
#define NSGX_LEAF_EINIT		0x02
#define NSGX_LEAF_EREMOVE	0x03
#define NSGX_LEAF_EDBGRD	0x04
#define NSGX_LEAF_EDBGWR	0x05
#define NSGX_LEAF_EEXTEND	0x06
#define NSGX_LEAF_ELDB		0x07
#define NSGX_LEAF_ELDU		0x08
#define NSGX_LEAF_EBLOCK	0x09
#define NSGX_LEAF_EPA		0x0a
#define NSGX_LEAF_EWB		0x0b
#define NSGX_LEAF_ETRACK	0x0c
#define NSGX_LEAF_EAUG		0x0d
#define NSGX_LEAF_EMODPR	0x0e
#define NSGX_LEAF_EMODT		0x0f
#define NSGX_LEAF_LEND		0x100
#define NSGX_LEAF_RECLAIM	0x101
#define NSGX_LEAF_DISCARD	0x102

#define NSGX_FAULT		0x40000000

struct nsgx_op {
	__u32 leaf;
	__u32 status;
	__u32 page;
	__u32 secs;
	__u64 address;
	__u64 flags;
	__u64 data;
	__u64 metadata;
	__u32 va_page;
	__u16 va_slot;
	__u16 measure;
	__u64 value;
};

struct nsgx_registers {
	__u64 rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi;
	__u64 r8, r9, r10, r11, r12, r13, r14, r15;
	__u64 rflags, rip, fs_base, gs_base;
};

#define NSGX_EXIT_EEXIT		0
#define NSGX_EXIT_INTERRUPT	1
#define NSGX_EXIT_EXCEPTION	2
#define NSGX_EXIT_FAULT		3

struct nsgx_exit {
	__u32 reason;
	__u32 vector;
	__u64 error_code;
	__u64 address;
};

#define NSGX_FIVE_LEVELS	1

struct nsgx_thread {
	struct nsgx_registers registers;
	struct nsgx_exit exit;
	__u64 page_table;
	__u64 space;
	__u64 generation;
	__u64 flush_start;
	__u64 flush_end;
	__u32 secs;
	__u32 flags;
	__u64 slice;
	__u64 reserved[2];
};

#define NSGX_MAIL_EMPTY		0
#define NSGX_MAIL_POSTED	1
#define NSGX_MAIL_CLAIMED	2
#define NSGX_MAIL_DONE		3
#define NSGX_MAIL_BOUND		4

struct nsgx_terms {
	__u64 watch;
	__u64 mask;
	__u64 patience;
	__u64 slice;
};

struct nsgx_mailbox {
	struct nsgx_thread thread;
	__u64 state;
	__u64 recalled;
	struct nsgx_terms terms;
	__u64 answered;
};

#endif /* NSGX_MONITOR_H */
