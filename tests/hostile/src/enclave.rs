//! Small enclaves, each with an application's page table of its own.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::SeqCst;

use nsgx_abi::address::{EpcPage, Gpa, Gva};
use nsgx_abi::call::{self, Op, Registers, Thread, exit, leaf};
use nsgx_abi::paging::{ADDRESS, PRESENT, USER, WRITABLE};
use nsgx_abi::sgx::secinfo::{PT_REG, PT_TCS, R, W, X};
use nsgx_abi::sgx::{Attributes, Secs, SigStruct, Tcs, attribute, enclu};
use nsgx_abi::snp::C_BIT;
use nsgx_abi::{PAGE, PAGE_SIZE};
use sha2::{Digest, Sha256};
use zerocopy::{FromZeros, IntoBytes};

use crate::machine::{read, write};
use crate::monitor::{self, encls, page};

/// Every enclave's ELRANGE starts here, with two TCSs, their SSAs, code and data.
pub const BASE: u64 = 0x4000_0000_0000;
pub const SSA: u64 = BASE + 2 * PAGE;
pub const CODE: u64 = BASE + 4 * PAGE;
pub const DATA: u64 = BASE + 5 * PAGE;
const PAGES: u32 = 6;
/// Where scenarios map the application's pages.
pub const OUTSIDE: u64 = 0x1000_0000_0000;

pub const OPEN: u64 = PRESENT | WRITABLE | USER | C_BIT;

/// What precedes a SHA-256 hash in PKCS #1 v1.5.
const DIGEST_INFO: [u8; 20] =
    [0, 0x30, 0x31, 0x30, 0x0d, 6, 9, 0x60, 0x86, 0x48, 1, 0x65, 3, 4, 2, 1, 5, 0, 4, 0x20];

static NEXT_EPC_PAGE: AtomicU32 = AtomicU32::new(0);

pub fn epc_pages(count: u32) -> EpcPage {
    EpcPage(NEXT_EPC_PAGE.fetch_add(count, SeqCst))
}

pub struct Enclave {
    pub secs: EpcPage,
    pub root: u64,
}

impl Enclave {
    /// A production enclave with AVX, which runs `code` and then EEXIT.
    pub fn new(code: &[u8]) -> Self {
        Self::with_xfrm(code, 7)
    }

    pub fn with_xfrm(code: &[u8], xfrm: u64) -> Self {
        let enclave = Self::uninitialised(xfrm);
        let (secs, source) = (enclave.secs, page());
        let mut hash = Sha256::new();
        let mut measure = |tag: &[u8; 8], fields: [u64; 2]| {
            hash.update(tag);
            hash.update([fields[0], fields[1], 0, 0, 0, 0, 0].as_bytes());
        };
        measure(b"ECREATE\0", [1 | (8 * PAGE) << 32, 0]);
        for offset in (0..PAGES).map(|index| u64::from(index) * PAGE) {
            let mut contents = [0; PAGE_SIZE];
            let flags = match BASE + offset {
                ..SSA => {
                    let (ossa, oentry) = (offset + SSA - BASE, CODE - BASE);
                    let tcs = Tcs {
                        ossa,
                        oentry,
                        nssa: 1,
                        fs_limit: !0,
                        gs_limit: !0,
                        ..Tcs::new_zeroed()
                    };
                    tcs.write_to_prefix(&mut contents).expect("a TCS fits");
                    PT_TCS
                }
                CODE => {
                    let leave = code!("xor ebx, ebx", "mov eax, 4", "enclu");
                    contents[..code.len()].copy_from_slice(code);
                    contents[code.len()..][..leave.len()].copy_from_slice(leave);
                    PT_REG | R | X
                }
                _ => PT_REG | R | W,
            };
            write(source, contents);
            let op = Op { flags, data: Gpa(source), ..enclave.op(leaf::EADD, BASE + offset) };
            assert_eq!(encls(op).status, 0);
            measure(b"EADD\0\0\0\0", [offset, flags]);
            enclave.map(BASE + offset, source | OPEN);
        }
        write(source, sign(hash.finalize().into()));
        assert_eq!(
            encls(Op { leaf: leaf::EINIT, secs, data: Gpa(source), ..Op::default() }).status,
            0
        );
        enclave
    }

    /// After ECREATE.
    pub fn uninitialised(xfrm: u64) -> Self {
        let (secs, root) = (epc_pages(1 + PAGES), page());
        let attributes = Attributes { flags: attribute::MODE64BIT, xfrm };
        write(
            root,
            Secs {
                size: 8 * PAGE,
                base: BASE,
                ssa_frame_size: 1,
                attributes,
                ..Secs::new_zeroed()
            },
        );
        assert_eq!(monitor::on_page(leaf::ECREATE, secs, root), 0);
        write(root, [0_u8; PAGE_SIZE]);
        Self { secs, root }
    }

    /// A leaf on the page at this address.
    pub fn op(&self, leaf: u32, address: u64) -> Op {
        let page = EpcPage(self.secs.0 + 1 + ((address - BASE) / PAGE) as u32);
        Op { leaf, page, secs: self.secs, address: Gva(address), ..Op::default() }
    }

    /// Where the entry for `address` is, in the table of `level`. The last level is 0.
    pub fn slot(&self, address: u64, level: u32) -> u64 {
        let index = |level: u32| (address >> (12 + 9 * level) & 511) * 8;
        (level..3).rev().fold(self.root + index(3), |slot, level| {
            if read::<u64>(slot) == 0 {
                write(slot, page() | OPEN);
            }
            (read::<u64>(slot) & ADDRESS) + index(level)
        })
    }

    pub fn map(&self, address: u64, entry: u64) {
        write(self.slot(address, 0), entry);
    }

    /// An EENTER by one of the two TCSs, with RDI and RSI. Its stack is the end of the data page.
    pub fn thread(&self, tcs: u64, rdi: u64, rsi: u64) -> Thread {
        let (rax, rbx) = (enclu::EENTER.into(), BASE + tcs * PAGE);
        Thread {
            registers: Registers {
                rax,
                rbx,
                rdi,
                rsi,
                rsp: DATA + PAGE,
                rflags: 0x202,
                ..Registers::default()
            },
            page_table: Gpa(self.root),
            space: self.root,
            secs: self.secs,
            ..Thread::default()
        }
    }

    pub fn call(&self, rdi: u64, rsi: u64) -> Thread {
        run(self.thread(0, rdi, rsi))
    }
}

/// One ENTER call.
pub fn enter(thread: Thread) -> Thread {
    write(monitor::buffer(), thread);
    assert_eq!(monitor::sgx(call::ENTER, [monitor::buffer(), 0, 0]), 0);
    read(monitor::buffer())
}

/// Enters, and resumes after each interrupt.
pub fn run(mut thread: Thread) -> Thread {
    loop {
        thread = enter(thread);
        if thread.exit.reason != exit::INTERRUPT {
            return thread;
        }
    }
}

/// Signs with no arithmetic: 2^1024 is the signature of anything under the modulus 2^3072 minus it.
fn sign(enclave_hash: [u8; 32]) -> SigStruct {
    let mut sig = SigStruct {
        header: SigStruct::HEADER,
        header2: SigStruct::HEADER2,
        exponent: SigStruct::EXPONENT,
        enclave_hash,
        ..SigStruct::new_zeroed()
    };
    (sig.signature[128], sig.q2[0]) = (1, 1);
    let mut padded = [0xff; 384];
    padded[..2].copy_from_slice(&[0, 1]);
    padded[332..352].copy_from_slice(&DIGEST_INFO);
    // An odd number is negated by inverting all its bits but the lowest.
    loop {
        sig.sw_defined += 1;
        let parts = SigStruct::SIGNED.into_iter().map(|part| &sig.as_bytes()[part]);
        padded[352..].copy_from_slice(&parts.fold(Sha256::new(), Sha256::chain_update).finalize());
        if padded[383] & 1 != 0 {
            sig.modulus = core::array::from_fn(|index| !padded[383 - index] | u8::from(index == 0));
            return sig;
        }
    }
}
