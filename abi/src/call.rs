//! The monitor's own SVSM protocol, through which the driver reaches SGX.
//!
//! A call follows the SVSM convention: RAX holds [`PROTOCOL`] in its upper half and the call in
//! its lower half, and comes back as an SVSM result code. Arguments are in RCX, RDX and R8.
//! Buffers are contiguous in guest-physical memory, private to the guest, and 8-byte aligned.
//! Reserved fields must be zero.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::address::{EpcPage, Gpa, Gva};

/// The protocol's number: "NSGX".
pub const PROTOCOL: u32 = 0x4e53_4758;
/// The protocol's version, as SVSM_CORE_QUERY_PROTOCOL reports it.
pub const VERSION: u32 = 1;

/// Writes an [`Info`] at RCX.
pub const INFO: u32 = 0;
/// Carries out the RDX [`Op`]s at RCX in order, writing each back. It stops after
/// [`MAX_OPS`], and at the first whose status is not zero. RCX returns how many succeeded.
pub const ENCLS: u32 = 1;
/// Carries out EENTER or ERESUME for the [`Thread`] at RCX, and runs it until it leaves.
pub const ENTER: u32 = 2;
/// Drops the translations of `RDX..R8` for the [`Thread::space`] in RCX. When it returns, no CPU
/// uses them. Threads that are inside stay inside.
pub const FLUSH: u32 = 3;
/// Checks that the SGX REPORT at RCX is aimed at the quoting identity, and writes
/// [`crate::evidence::Evidence`] for it at RDX. A bad MAC is SVSM_ERR_INVALID_PARAMETER. Unless
/// R8 is zero, it also fills in the [`crate::evidence::Receipt`] there.
pub const QUOTE: u32 = 4;
/// Stays in the monitor, and carries out an [`ENTER`] for each thread that another CPU posts in the
/// [`Mailbox`] at RCX, which is aligned to 512 bytes. It returns when the [`Terms`] say so, and at
/// the end of a time slice. RCX is then 1 if it ran out of patience, or else 0.
pub const RESIDE: u32 = 5;
/// Asks the threads of the enclave whose SECS is page RCX for an AEX, without waiting for them.
pub const INTERRUPT: u32 = 6;

/// The most operations that one [`ENCLS`] call carries out.
pub const MAX_OPS: u64 = 512;

/// What the monitor offers.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Info {
    /// Where the boot pool is. Page `n` of it is `n` pages further on.
    pub epc_base: Gpa,
    /// Pages in the boot pool.
    pub boot_pages: u32,
    /// Pages in the boot pool, plus slots for [`leaf::LEND`].
    pub max_pages: u32,
    /// The ATTRIBUTES bits that ECREATE accepts.
    pub attributes: u64,
    /// The XFRM bits that ECREATE accepts.
    pub xfrm: u64,
    /// The MISCSELECT bits that ECREATE accepts.
    pub miscselect: u32,
    /// Pages that the EPCM shows as valid.
    pub valid_pages: u32,
    /// Page faults in enclaves since boot, those that only filled a shadow page table included.
    pub shadow_faults: u64,
    /// Slots that have a page behind them, perhaps one that an earlier kernel lent.
    pub lent_pages: u64,
    pub reserved: [u64; 9],
}
assert_layout!(Info, 128);

/// The values of [`Op::leaf`], and the fields that each reads. Intel's leaves keep Intel's numbers.
pub mod leaf {
    /// `page`; `data`: the SECS.
    pub const ECREATE: u32 = 0x00;
    /// `page`, `secs`, `address`, `flags`; `data`: the contents. Then does an EEXTEND for each bit
    /// of `measure`, lowest first.
    pub const EADD: u32 = 0x01;
    /// `secs`; `data`: the SIGSTRUCT. Any signer may launch, as under Linux: there is no token.
    pub const EINIT: u32 = 0x02;
    /// `page`.
    pub const EREMOVE: u32 = 0x03;
    /// `page`; `address`: the offset in it. Returns `value`.
    pub const EDBGRD: u32 = 0x04;
    /// `page`; `address`: the offset in it; `value`.
    pub const EDBGWR: u32 = 0x05;
    /// `page`, `secs`; `address`: the offset in the page.
    pub const EEXTEND: u32 = 0x06;
    /// As [`ELDU`].
    pub const ELDB: u32 = 0x07;
    /// `page`, `secs`, `address`, `va_page`, `va_slot`; `data`: the contents; `metadata`: the PCMD.
    /// For a SECS or a version array, `secs` and `address` are zero.
    pub const ELDU: u32 = 0x08;
    /// `page`.
    pub const EBLOCK: u32 = 0x09;
    /// `page`.
    pub const EPA: u32 = 0x0a;
    /// `page`, `va_page`, `va_slot`. Writes the contents at `data` and the PCMD at `metadata`, and
    /// returns `address`.
    pub const EWB: u32 = 0x0b;
    /// `secs`. Also interrupts the enclave's threads, without waiting for them to leave.
    pub const ETRACK: u32 = 0x0c;
    /// `page`, `secs`, `address`.
    pub const EAUG: u32 = 0x0d;
    /// `page`, `flags`.
    pub const EMODPR: u32 = 0x0e;
    /// `page`, `flags`.
    pub const EMODT: u32 = 0x0f;
    /// Turns the guest's page `data` into the EPC page `page`, an empty slot past the boot pool.
    pub const LEND: u32 = 0x100;
    /// Gives the lent and unused `page` back to the guest, zeroed. Returns its address in `data`.
    pub const RECLAIM: u32 = 0x101;
    /// Removes `page` if its enclave has no use of it: it is PENDING, or trimmed. Threads may be
    /// inside. `value` returns whether it did. A MODIFIED page is SGX_PAGE_NOT_MODIFIABLE.
    pub const DISCARD: u32 = 0x102;
}

/// In [`Op::status`]: the leaf faulted, and the low bits are the vector. A guest address that the
/// monitor may not use is a page fault.
pub const FAULT: u32 = 0x4000_0000;

/// One privileged leaf, with its operands flattened. Fields that it does not read are ignored.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Op {
    /// One of [`leaf`].
    pub leaf: u32,
    /// Out: zero, an SGX error code, or [`FAULT`] with a vector.
    pub status: u32,
    pub page: EpcPage,
    pub secs: EpcPage,
    pub address: Gva,
    /// SECINFO.FLAGS.
    pub flags: u64,
    /// Page-aligned.
    pub data: Gpa,
    /// 128-byte aligned.
    pub metadata: Gpa,
    pub va_page: EpcPage,
    /// 0 to 511.
    pub va_slot: u16,
    /// One bit for each 256 bytes of the page.
    pub measure: u16,
    pub value: u64,
}
assert_layout!(Op, 64);

/// A thread's integer state. Up to `rip` the order is that of GPRSGX.
#[repr(C)]
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
pub struct Registers {
    pub rax: u64,
    pub rcx: u64,
    pub rdx: u64,
    pub rbx: u64,
    pub rsp: u64,
    pub rbp: u64,
    pub rsi: u64,
    pub rdi: u64,
    pub r8: u64,
    pub r9: u64,
    pub r10: u64,
    pub r11: u64,
    pub r12: u64,
    pub r13: u64,
    pub r14: u64,
    pub r15: u64,
    pub rflags: u64,
    pub rip: u64,
    pub fs_base: u64,
    pub gs_base: u64,
}
assert_layout!(Registers, 160);

/// In [`Thread::flags`]: the application's page table has five levels.
pub const FIVE_LEVELS: u32 = 1;

/// The argument of [`ENTER`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Thread {
    /// In: the state at the ENCLU, with `rip` just past it. Out: the state after EEXIT, the
    /// synthetic state of an AEX, or no change if the leaf faulted.
    pub registers: Registers,
    /// Out: why the thread is back.
    pub exit: Exit,
    /// The root of the application's user-mode page table.
    pub page_table: Gpa,
    /// Names this pair of enclave and address space. The driver never uses a value for two pairs.
    pub space: u64,
    /// When this is higher than at any earlier entry to `space`, the monitor first drops the
    /// translations of `flush_start..flush_end`. That saves a [`FLUSH`] when no thread is inside.
    pub generation: u64,
    pub flush_start: Gva,
    pub flush_end: Gva,
    /// The enclave that the TCS in RBX belongs to.
    pub secs: EpcPage,
    pub flags: u32,
    /// Unless this is zero, the time slice ends in as many nanoseconds, within the monitor's limits.
    /// That costs an exit to the host, and holds for later entries too.
    pub slice: u64,
    pub reserved: [u64; 2],
}
assert_layout!(Thread, 256, exit @ 160, page_table @ 184);

/// The argument of [`RESIDE`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Mailbox {
    pub thread: Thread,
    /// One of [`mail`]. The monitor claims a thread, and the guest withdraws one, by an atomic
    /// change from [`mail::POSTED`], so only one of them gets it.
    pub state: u64,
    /// The call ends when this is not zero.
    pub recalled: u64,
    pub terms: Terms,
    /// The monitor adds one for each thread from a desk that leaves by EEXIT.
    pub answered: u64,
}
assert_layout!(Mailbox, 312);

/// What else ends a [`RESIDE`]. It is read once.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Terms {
    /// The call ends when the word here has a bit of `mask`.
    pub watch: Gpa,
    pub mask: u64,
    /// How many times in a row the mailbox may be found empty.
    pub patience: u64,
    /// As [`Thread::slice`].
    pub slice: u64,
}

/// The values of [`Mailbox::state`]. The monitor takes any other for the first.
pub mod mail {
    pub const EMPTY: u64 = 0;
    /// The thread is ready to be run.
    pub const POSTED: u64 = 1;
    /// It is running. If the call fails, the state stays so.
    pub const CLAIMED: u64 = 2;
    /// It has left, and has its results.
    pub const DONE: u64 = 3;
    /// Added to the address of a desk: a second mailbox, aligned alike, that a program may write.
    /// Only the registers and the state are read there, and the results go there. The first
    /// mailbox gives the rest of each thread, and is [`CLAIMED`] while one runs. So the guest
    /// takes a desk back, and with it any post, by an atomic change from this.
    pub const BOUND: u64 = 4;
}

/// The values of [`Exit::reason`].
pub mod exit {
    /// The enclave ran EEXIT.
    pub const EEXIT: u32 = 0;
    /// An AEX, because the time slice ended, or ETRACK or [`super::INTERRUPT`] asked for one.
    pub const INTERRUPT: u32 = 1;
    /// An AEX, because of an exception in the enclave.
    pub const EXCEPTION: u32 = 2;
    /// EENTER or ERESUME itself faulted.
    pub const FAULT: u32 = 3;
}

/// How an [`ENTER`] ended.
#[repr(C)]
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
pub struct Exit {
    /// One of [`exit`].
    pub reason: u32,
    /// The exception, for [`exit::EXCEPTION`] and [`exit::FAULT`].
    pub vector: u32,
    /// Its error code. In a page fault, bit 15 (SGX) says that the application's page table
    /// allowed the access and the monitor refused it; otherwise it is an ordinary fault for Linux.
    pub error_code: u64,
    /// The address of a page fault; after an AEX, that of its page.
    pub address: Gva,
}
assert_layout!(Exit, 24);
