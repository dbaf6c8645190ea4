use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use nsgx_abi::snp::ghcb::page_state::{LARGE, PRIVATE, SHARED};
use nsgx_abi::snp::ghcb::{Doorbell, Ghcb, ap, exit};
use zerocopy::{FromZeros, transmute};

use super::operands::{self, ApCreation, FixedFeatures, PageStateChange, PortIo};
use super::page::{Failure, RAX, RBX, RDX, Request, Scratch, Words};
use super::{doorbell, msr};
use crate::apic::{Apic, SOFTWARE_ENABLE, register};

const GPA: u64 = 0x7000;

struct Page(RefCell<[u64; 512]>);

impl Words for Page {
    fn get(&self, offset: u64) -> u64 {
        self.0.borrow()[offset as usize / 8]
    }

    fn set(&self, offset: u64, value: u64) {
        self.0.borrow_mut()[offset as usize / 8] = value;
    }
}

/// RAX, the exit code, both operands and the scratch address are valid.
fn ghcb() -> Ghcb {
    Ghcb {
        exit_code: exit::CPUID,
        rax: 5,
        rbx: 6,
        valid: [1 << 63, 0xf << 50],
        ..Ghcb::new_zeroed()
    }
}

fn request(ghcb: Ghcb) -> Request<Page> {
    Request::new(GPA, Page(RefCell::new(transmute!(ghcb))))
}

#[test]
fn a_request_needs_its_usage_and_each_field_marked_valid() {
    assert_eq!(request(ghcb()).exit_code(), Ok(exit::CPUID));
    assert_eq!(
        [RAX, RBX].map(|field| request(ghcb()).get(field)),
        [Ok(5), Err(Failure::MissingInput)]
    );
    assert_eq!(request(Ghcb { usage: 1, ..ghcb() }).exit_code(), Err(Failure::Usage));
    for bit in 50..53 {
        let valid = [0, 0xf << 50 ^ 1 << bit];
        assert_eq!(request(Ghcb { valid, ..ghcb() }).exit_code(), Err(Failure::MissingInput));
    }
}

#[test]
fn an_answer_marks_only_what_it_returns() {
    for (answer, info) in [
        (Ok(9), (0, 9)),
        (Err(Failure::GeneralProtection), (1, 0x8000_0b0d)),
        (Err(Failure::Input), (2, 5)),
    ] {
        let mut request = request(ghcb());
        request.set(RDX, 3);
        request.answer(answer);
        let back: Ghcb = transmute!(*request.page().0.borrow());
        assert_eq!((back.exit_info_1, back.exit_info_2), info);
        assert_eq!((back.rdx, back.valid), (3, [0, 1 << 34 | 3 << 51]));
    }
}

#[test]
fn scratch_data_stays_in_the_buffer_or_in_one_other_page() {
    let at = |scratch, size| request(Ghcb { scratch, ..ghcb() }).scratch(size);
    assert_eq!(at(GPA + 0x800, 0x7f0), Ok(Scratch::Buffer(0x800)));
    assert_eq!(at(0x9ff8, 8), Ok(Scratch::Elsewhere(0x9ff8)));
    for (gpa, size) in [(GPA + 0x7ff, 1), (GPA + 0x800, 0x7f1), (0x9ff8, 9), (0x9008, u64::MAX)] {
        assert_eq!(at(gpa, size), Err(Failure::Scratch));
    }
}

#[test]
fn the_msr_protocol_takes_each_field_from_its_bits() {
    use msr::Request::*;
    let shared = PageStateChange::Convert { gpa: GPA, large: false, shared: true };
    for (value, request) in [
        (GPA, Page(GPA)),
        (0x1_0000_0016, RunVmpl(1)),
        (0x8000_001f_4000_0004, Cpuid { leaf: 0x8000_001f, register: 1 }),
        (GPA | 0x12, Register(GPA)),
        (SHARED | GPA | 0x14, PageState(Some(shared))),
        (SHARED | LARGE | 0x14, PageState(None)),
        (0x9_5100, Terminate { set: 5, code: 9 }),
        (0x17, Unknown),
    ] {
        assert_eq!(msr::Request::decode(value), request);
    }
    assert_eq!(msr::response(GPA | 0x16, msr::FAILED), 0x1_0000_0017);
    assert_eq!(msr::SEV_INFO, 0x0002_0001_3300_0001);
}

#[test]
fn a_page_state_list_stops_at_its_first_bad_entry_and_shows_its_progress() {
    let run = |header: u64, third| {
        let list = Page(RefCell::new([0; _]));
        let words = [header, PRIVATE | GPA, SHARED | LARGE | 0x20_0000, third];
        list.0.borrow_mut()[..4].copy_from_slice(&words);
        let mut changes = 0;
        let result = operands::change_page_states(
            &list,
            |size| size <= 32,
            |_| {
                changes += 1;
                true
            },
        );
        (result, changes, [0, 8, 16].map(|offset| list.get(offset) & 0xfff))
    };
    assert_eq!(run(2 << 16, 3 << 52), (0, 3, [3, 1, 512]));
    assert_eq!(run(2 << 16 | 1, SHARED), (0, 2, [3, 0, 512]));
    for bad in [0, 5 << 52, SHARED | 1 << 57, SHARED | LARGE | GPA] {
        assert_eq!(run(2 << 16, bad), (1 << 32 | 2, 2, [2, 1, 512]));
    }
    assert_eq!(run(3 << 16, SHARED), (1 << 32 | 1, 0, [0; 3]));
}

#[test]
fn io_and_mmio_have_the_sizes_of_one_access() {
    let io = PortIo::decode(0x3f8 << 16 | 0x25).unwrap();
    assert_eq!(io, PortIo { port: 0x3f8, size: 2, is_input: true, is_string: true });
    assert_eq!(io.mask(), 0xffff);
    assert_eq!([0, 0x30].map(PortIo::decode), [Err(Failure::Input); 2]);
    assert_eq!(operands::mmio_size(0xffc, 4), Ok(4));
    for size in [0, 3, 8, u64::MAX] {
        assert_eq!(operands::mmio_size(0xffc, size), Err(Failure::Input));
    }
}

#[test]
fn only_vmpl0_creates_a_vmpl0_vmsa_and_never_its_own() {
    let create = |id: u64, vmpl: u64, gpa, caller| {
        ApCreation::decode([id << 32 | vmpl << 16 | ap::CREATE, gpa], caller, 2).is_ok()
    };
    assert!(create(1, 0, GPA, (0, 0)) && create(0, 1, GPA, (0, 0)) && create(1, 1, GPA, (0, 1)));
    assert!(!create(0, 0, GPA, (0, 0)) && !create(1, 0, GPA, (0, 1)));
    assert!(
        !create(2, 1, GPA, (0, 0)) && !create(0x101, 1, GPA, (0, 0)) && !create(1, 4, GPA, (0, 0))
    );
    assert!(!create(1, 1, GPA + 8, (0, 0)) && !create(1, 1, 0x20_0000, (0, 0)));
    let destroy = ApCreation { id: 0, vmpl: 1, vmsa: None, waits_for_init: false };
    assert_eq!(ApCreation::decode([1 << 16 | ap::DESTROY, 0], (0, 0), 1), Ok(destroy));
}

#[test]
fn a_vmpls_first_vmsa_fixes_its_features() {
    let mut fixed = FixedFeatures::new(9);
    let tries = [(0, 1), (0, 9), (1, 1), (1, 0x21), (1, 1)];
    let admitted = tries.map(|(vmpl, features)| fixed.admit(vmpl, features).is_ok());
    assert_eq!(admitted, [false, true, true, false, true]);
}

#[test]
fn the_doorbell_holds_one_vector_and_signals_once_until_it_is_cleared() {
    let (pending, apic) = (AtomicU64::new(0), &mut Apic::new(0));
    apic.write(register::SPURIOUS, SOFTWARE_ENABLE.into(), 0).unwrap();
    assert!(!doorbell::ring(&pending, apic, None, 0));
    apic.request(0x30, false);
    assert!(doorbell::ring(&pending, apic, Some(0x30), 0));
    apic.request(0x40, false);
    apic.nmi = true;
    assert!(!doorbell::ring(&pending, apic, Some(0x40), 0));
    assert_eq!((pending.swap(0, SeqCst), apic.deliverable()), (0x8130, Some(0x40)));
    assert!(doorbell::ring(&pending, apic, None, Doorbell::MACHINE_CHECK));
    assert_eq!(pending.load(SeqCst), 0x8200);
}
