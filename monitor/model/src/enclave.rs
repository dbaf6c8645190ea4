//! A small enclave in an application of its own, built and entered through the monitor's calls.

use std::ops::Range;

use nsgx_abi::address::{EpcPage, Gpa, Gva};
use nsgx_abi::call::{self, Exit, Op, Registers, Thread, leaf};
use nsgx_abi::paging::{PRESENT, USER, WRITABLE};
use nsgx_abi::sgx::secinfo::{PT_REG, PT_TCS, R, W, X};
use nsgx_abi::sgx::{Attributes, Secs, SigStruct, Tcs, attribute, enclu, tcs_flag};
use nsgx_abi::snp::C_BIT;
use nsgx_abi::{PAGE, PAGE_SIZE};
use sha2::{Digest, Sha256};
use zerocopy::{FromZeros, IntoBytes};

use crate::signer::SIGNERS;
use crate::{FREE, Step, Vcpu};

/// Its pages are code that starts with ENCLU, a TCS, two SSA frames and [`DATA`].
pub const ELRANGE: Range<u64> = 0x20_0000..0x20_0000 + 8 * PAGE;
pub const DATA: u64 = ELRANGE.start + 4 * PAGE;
/// The first address past it that the application can map.
pub const OUTSIDE: u64 = ELRANGE.end;
const TCS: u64 = ELRANGE.start + PAGE;

#[derive(Clone, Copy)]
pub struct Enclave {
    pub secs: EpcPage,
    /// The application's page table, from its root down.
    tables: [Gpa; 4],
}

impl Enclave {
    /// The pages of guest memory and of the EPC that each takes.
    pub const PAGES: u32 = 6;
    /// Where its code has the bytes that it was built with.
    pub const CODE: u64 = ELRANGE.start + 16;
    /// Where GPRSGX of its first frame has EXITINFO, and the bit for AEX-Notify.
    pub const EXIT_INFO: u64 = ELRANGE.start + 3 * PAGE - 24;
    pub const NOTIFY: u64 = Self::EXIT_INFO + 7;

    /// The `index`th of a machine. It may use AEX-Notify.
    pub fn build(vcpu: &Vcpu, index: u32, code: &[u8]) -> Self {
        let first = index * Self::PAGES;
        let page = |number: u32| vcpu.validate(Gpa(FREE.0 + u64::from(first + number) * PAGE));
        let (enclave, data) =
            (Self { secs: EpcPage(first), tables: [0, 1, 2, 3].map(page) }, page(4));
        for (level, entry) in [0, 0, 1].into_iter().enumerate() {
            let below = enclave.tables[level + 1].0 | PRESENT | USER | WRITABLE | C_BIT;
            vcpu.put(Gpa(enclave.tables[level].0 + 8 * entry), &below);
        }
        let run = |op: Op, contents: &[u8]| {
            vcpu.put(data, &[0_u8; PAGE_SIZE]);
            vcpu.put(data, contents);
            assert_eq!(vcpu.encls(Op { secs: enclave.secs, data, ..op }).status, 0, "{op:x?}");
        };

        let attributes = Attributes { flags: attribute::MODE64BIT | attribute::AEXNOTIFY, xfrm: 3 };
        let size = ELRANGE.end - ELRANGE.start;
        let secs =
            Secs { size, base: ELRANGE.start, ssa_frame_size: 1, attributes, ..Secs::new_zeroed() };
        run(Op { leaf: leaf::ECREATE, page: enclave.secs, ..Op::default() }, secs.as_bytes());
        let mut hash = Sha256::new();
        hash.update([b"ECREATE\0", 1_u32.as_bytes(), size.as_bytes(), &[0; 44]].concat());

        let tcs = Tcs { ossa: 2 * PAGE, nssa: 2, flags: tcs_flag::AEXNOTIFY, ..Tcs::default() };
        let code = [&enclu::OPCODE[..], &[0; 13], code].concat();
        let blank = (PT_REG | R | W, &[][..]);
        let pages = [(PT_REG | R | X, &code[..]), (PT_TCS, tcs.as_bytes()), blank, blank, blank];
        for (number, (flags, contents)) in (0..).zip(pages) {
            let (offset, page) = (u64::from(number) * PAGE, EpcPage(first + 1 + number));
            let address = Gva(ELRANGE.start + offset);
            run(Op { leaf: leaf::EADD, page, address, flags, ..Op::default() }, contents);
            hash.update([b"EADD\0\0\0\0", offset.as_bytes(), flags.as_bytes(), &[0; 40]].concat());
            enclave.map(vcpu, address.0, data);
        }
        let sig = SigStruct {
            header: SigStruct::HEADER,
            header2: SigStruct::HEADER2,
            exponent: 3,
            enclave_hash: hash.finalize().into(),
            ..SigStruct::new_zeroed()
        };
        run(Op { leaf: leaf::EINIT, ..Op::default() }, SIGNERS[0].sign(sig).as_bytes());
        enclave
    }

    /// Changes the application's page table, and tells the monitor nothing.
    pub fn map(&self, vcpu: &Vcpu, address: u64, frame: Gpa) {
        let entry = Gpa(self.tables[3].0 + (address - ELRANGE.start) / PAGE * 8);
        vcpu.put(entry, &(frame.0 | PRESENT | USER | WRITABLE | C_BIT));
    }

    /// FLUSH, for all of its address space.
    pub fn flush(&self, vcpu: &Vcpu) {
        assert_eq!(vcpu.call(call::PROTOCOL, call::FLUSH, [self.tables[0].0, 0, u64::MAX]).0, 0);
    }

    /// The argument for EENTER or ERESUME.
    pub fn thread(&self, leaf: u32) -> Thread {
        Thread {
            registers: Registers { rax: leaf.into(), rbx: TCS, ..Registers::default() },
            page_table: self.tables[0],
            space: self.tables[0].0,
            secs: self.secs,
            ..Thread::default()
        }
    }

    /// EENTER or ERESUME, after which the thread takes these steps.
    pub fn enter(&self, vcpu: &Vcpu, leaf: u32, steps: &[Step]) -> Exit {
        self.enter_with(vcpu, leaf, steps, |_| ())
    }

    pub fn enter_with(
        &self,
        vcpu: &Vcpu,
        leaf: u32,
        steps: &[Step],
        change: impl FnOnce(&mut Thread),
    ) -> Exit {
        let mut thread = self.thread(leaf);
        change(&mut thread);
        vcpu.cpu.steps.replace(steps.iter().copied().collect());
        vcpu.put(vcpu.scratch, &thread);
        assert_eq!(vcpu.call(call::PROTOCOL, call::ENTER, [vcpu.scratch.0, 0, 0]).0, 0);
        vcpu.get::<Thread>(vcpu.scratch).unwrap().exit
    }

    /// Runs a thread, and after an AEX lets it leave, so that the TCS is free again.
    pub fn run(&self, vcpu: &Vcpu, steps: &[Step]) -> Exit {
        let exit = self.enter(vcpu, enclu::EENTER, steps);
        if [call::exit::INTERRUPT, call::exit::EXCEPTION].contains(&exit.reason) {
            self.enter(vcpu, enclu::ERESUME, &[]);
        }
        exit
    }
}
