/* SPDX-License-Identifier: GPL-2.0 WITH Linux-syscall-note */
/*
 * What nsgx.ko offers beyond Linux's own SGX interface: /dev/nsgx.
 */
#ifndef _UAPI_NSGX_H
#define _UAPI_NSGX_H

#include <linux/ioctl.h>
#include <linux/types.h>

#define NSGX_REPORT_SIZE	432
#define NSGX_EVIDENCE_SIZE	1818
#define NSGX_CERTIFICATES_SIZE	6374

/**
 * struct nsgx_quote - the argument of NSGX_IOC_QUOTE
 * @report:	in: an SGX REPORT aimed at the monitor's quoting identity
 * @evidence:	out: the signed evidence, without certificates
 * @reserved:	must be zero
 *
 * The ioctl fails with EBADMSG if the monitor refuses the report: it is forged,
 * from another boot, or aimed at another enclave.
 */
struct nsgx_quote {
	__u8 report[NSGX_REPORT_SIZE];
	__u8 evidence[NSGX_EVIDENCE_SIZE];
	__u8 reserved[6];
};

/**
 * struct nsgx_receipt - the argument of NSGX_IOC_QUOTE_WITH_RECEIPT
 * @quote:		as for NSGX_IOC_QUOTE, but the evidence announces the certificates
 * @nonce:		in: the enclave's
 * @target:		in: the TARGETINFO of the enclave that is to check @report
 * @report:		out: a REPORT of the quoting identity, whose data is the SHA-256
 *			of the nonce, the evidence and the certificates, and then zeros
 * @certificates_size:	in: how many bytes of @certificates will follow the evidence
 * @certificates:	in: the host's table
 *
 * The ioctl also fails with EBADMSG if @target is the quoting identity.
 */
struct nsgx_receipt {
	struct nsgx_quote quote;
	__u8 nonce[16];
	__u8 target[512];
	__u8 report[NSGX_REPORT_SIZE];
	__u16 certificates_size;
	__u8 certificates[NSGX_CERTIFICATES_SIZE];
};

/**
 * struct nsgx_enter - the argument of NSGX_IOC_ENTER
 * @rax:	EENTER or ERESUME
 * @rcx:	the AEP
 * @rdx:	passed to the enclave
 * @rsi:	passed to the enclave
 * @rdi:	passed to the enclave
 * @r11:	passed to the enclave
 * @rip:	the address of three bytes that stand for the ENCLU
 * @fixup:	where exceptions go instead of becoming signals, or zero
 *
 * The ioctl enters an enclave without the cost of a trap. The thread goes on as
 * if it had run an ENCLU at @rip, with the registers that a system call takes
 * set from here and the others as they are: RBX is the TCS. So it comes back
 * where EEXIT says, by convention at @rip + 3, or at the AEP, or at @rip if the
 * instruction has to run again. The code at the last two should repeat the
 * ioctl with the registers that it finds.
 *
 * An exception other than #DB and #BP goes to @fixup as it would to the vDSO's
 * handler: the vector is in RDI, the error code in RSI and the address in RDX.
 *
 * The system call itself returns only if it fails, with EFAULT or EINVAL.
 */
struct nsgx_enter {
	__u64 rax;
	__u64 rcx;
	__u64 rdx;
	__u64 rsi;
	__u64 rdi;
	__u64 r11;
	__u64 rip;
	__u64 fixup;
};

#define NSGX_DESK_EMPTY		0
#define NSGX_DESK_POSTED	1
#define NSGX_DESK_DONE		3

/**
 * struct nsgx_desk - where one thread posts its EENTERs, with no trap or system call
 * @registers:	in: those at the ENCLU, in the order of GPRSGX, then RFLAGS and the address
 *		past the ENCLU. Out: those after the exit
 * @bases:	unused
 * @exit:	out: zero after EEXIT
 * @opaque:	the driver's
 * @state:	the thread makes it POSTED once @registers are there, and EMPTY when it has the
 *		answer, which DONE announces
 * @tcs:	the driver sets this while a resident serves posts for that TCS
 * @patience:	how many TSC cycles the thread should wait for an answer
 *
 * It starts a page of private anonymous memory, which a child must find zeroed
 * (MADV_WIPEONFORK), and which must be unmapped before it has another use.
 */
struct nsgx_desk {
	__u64 registers[18];
	__u64 bases[2];
	__u32 exit;
	__u32 opaque[23];
	__u64 state;
	__u64 tcs;
	__u64 patience;
};

/**
 * struct nsgx_enter_at_desk - the argument of NSGX_IOC_ENTER_AT_DESK
 * @enter:	as for NSGX_IOC_ENTER, which this does
 * @desk:	the thread's struct nsgx_desk, or zero. The driver may bind it afterwards
 * @start:	the start of the code that checks the desk's @tcs, posts, and takes the answer
 * @end:	its end
 *
 * Before a signal, a stop or an invalid opcode takes effect in that code, the
 * driver takes the desk back and waits for the thread to leave the enclave. If
 * it had entered, it then goes on as after @enter, with all registers set.
 * Otherwise it goes on at @end with none changed, and should use the ioctl.
 * So the code leaves all but a prompt EEXIT to the driver, by UD2.
 */
struct nsgx_enter_at_desk {
	struct nsgx_enter enter;
	__u64 desk;
	__u64 start;
	__u64 end;
};

/* Upstream's SGX ioctls count up from 0 under the same letter. */
#define NSGX_IOC_MAGIC	0xA4

/* 0xC8D0A480 */
#define NSGX_IOC_QUOTE	_IOWR(NSGX_IOC_MAGIC, 0x80, struct nsgx_quote)
/* 0x4040A481 */
#define NSGX_IOC_ENTER	_IOW(NSGX_IOC_MAGIC, 0x81, struct nsgx_enter)
/* 0x4058A482 */
#define NSGX_IOC_ENTER_AT_DESK	_IOW(NSGX_IOC_MAGIC, 0x82, struct nsgx_enter_at_desk)
/* 0xE578A483 */
#define NSGX_IOC_QUOTE_WITH_RECEIPT	_IOWR(NSGX_IOC_MAGIC, 0x83, struct nsgx_receipt)
/*
 * 0xA484. The argument is a descriptor: a connected Unix socket. From then on this file's
 * quotes count for the cgroup of its peer, and not for the caller's. It works once for each file.
 */
#define NSGX_IOC_COUNT_FOR	_IO(NSGX_IOC_MAGIC, 0x84)

#endif /* _UAPI_NSGX_H */
