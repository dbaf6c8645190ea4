//! Invariants 1 and 2: how pages change hands.

use nsgx_abi::address::{EpcPage, Gpa};
use nsgx_abi::call::{Op, leaf};
use nsgx_abi::snp::rmp::{ALL, FAIL_SIZEMISMATCH, READ};
use nsgx_abi::snp::svsm::{self, entry, result};
use nsgx_abi::snp::vmsa::{Vmsa, features};
use nsgx_abi::{LARGE_PAGE, PAGE, PAGE_SIZE};
use nsgx_monitor_model::{BOOT_PAGES, Machine, RAM, Vcpu, World};
use nsgx_snp_model::rmp::Access;

use crate::SPARE;

const ZEROS: Option<[u8; PAGE_SIZE]> = Some([0; _]);

fn rights(vcpu: &Vcpu, page: Gpa) -> [u8; 3] {
    [1, 2, 3].map(|vmpl| vcpu.cpu.world().rights(page, vmpl))
}

#[test]
fn a_page_is_validated_once_and_comes_zeroed() {
    let [vcpu, ..] = Machine::launch();
    assert_eq!(vcpu.pvalidate(SPARE, entry::VALIDATE | entry::LARGE), 0);
    let last = Gpa(SPARE.0 + LARGE_PAGE - PAGE);
    assert_eq!((vcpu.get(SPARE), vcpu.get(last), rights(&vcpu, last)), (ZEROS, ZEROS, [ALL, 0, 0]));
    assert_eq!(vcpu.pvalidate(last, entry::VALIDATE), result::UNCHANGED);
    assert_eq!(vcpu.pvalidate(last, entry::VALIDATE | entry::IGNORE_UNCHANGED), 0);
    assert_eq!(vcpu.pvalidate(last, 0), 0);
    assert_eq!(vcpu.pvalidate(last, 0), result::UNCHANGED);
    let mixed = result::INSTRUCTION_FAILED | FAIL_SIZEMISMATCH;
    assert_eq!(vcpu.pvalidate(SPARE, entry::LARGE), mixed);
}

#[test]
fn a_page_that_the_host_has_hidden_is_never_validated_beside_it() {
    let [vcpu, ..] = Machine::launch();
    vcpu.validate(SPARE);
    vcpu.cpu.world().swap(SPARE);
    assert_eq!(vcpu.pvalidate(SPARE, entry::VALIDATE), result::UNCHANGED);
    assert_eq!(vcpu.pvalidate(SPARE, 0), result::INVALID_ADDRESS);
    assert_eq!(vcpu.pvalidate(SPARE, entry::VALIDATE), result::UNCHANGED);
}

/// Repeats a call on a new page for each of its accesses, with `deed` done just before that one.
fn before_each_access(deed: fn(&mut World, Gpa), call: impl Fn(&Vcpu, Gpa)) {
    let [vcpu, ..] = Machine::launch();
    for delay in 0.. {
        let page = vcpu.validate(Gpa(SPARE.0 + u64::from(delay) * PAGE));
        vcpu.cpu.ambush.replace(Some((delay, Box::new(move |world| deed(world, page)))));
        call(&vcpu, page);
        if vcpu.cpu.ambush.take().is_some() {
            return assert!(delay > 10);
        }
    }
}

#[test]
fn a_page_swapped_while_it_is_invalidated_is_never_valid_twice() {
    before_each_access(World::swap, |vcpu, page| {
        vcpu.pvalidate(page, 0);
        let ambush = vcpu.cpu.ambush.take();
        vcpu.pvalidate(page, entry::VALIDATE);
        vcpu.cpu.ambush.replace(ambush);
    });
}

#[test]
fn a_vmsa_changed_during_its_check_is_still_vmpl1() {
    let promote = |world: &mut World, page| {
        if let Some(bytes) = world.for_guest(page, Access::Write) {
            bytes[std::mem::offset_of!(Vmsa, vmpl)] = 0;
        }
    };
    before_each_access(promote, |vcpu, page| _ = vcpu.create_vcpu(page, |_| ()));
}

#[test]
fn only_a_plain_vmpl1_vmsa_is_taken_and_it_gets_no_tlb_of_anothers() {
    let [vcpu, ..] = Machine::launch();
    vcpu.validate(SPARE);
    let changes: [fn(&mut Vmsa); 3] = [
        |vmsa| vmsa.vmpl = 0,
        |vmsa| vmsa.efer = 0,
        |vmsa| vmsa.sev_features |= features::RESTRICTED_INJECTION,
    ];
    for change in changes {
        assert_eq!(vcpu.create_vcpu(SPARE, change), result::INVALID_PARAMETER);
        assert_eq!(rights(&vcpu, SPARE), [ALL, 0, 0]);
    }
    assert_eq!(
        vcpu.create_vcpu(SPARE, |vmsa| (vmsa.tlb_id, vmsa.pcpu_id, vmsa.rip) = (5, 6, 7)),
        0
    );
    let vmsa: Vmsa = vcpu.get(SPARE).unwrap();
    assert_eq!(
        (vmsa.tlb_id, vmsa.pcpu_id, vmsa.rip, rights(&vcpu, SPARE)),
        (0, 0, 7, [READ, 0, 0])
    );
    assert_eq!(vcpu.core(svsm::DELETE_VCPU, [SPARE.0, 0, 0]), 0);
    assert_eq!(rights(&vcpu, SPARE), [ALL, 0, 0]);
}

#[test]
fn a_lent_page_is_closed_and_zeroed_both_ways() {
    let [vcpu, ..] = Machine::launch();
    vcpu.put(vcpu.validate(SPARE), &[7_u8; PAGE_SIZE]);
    assert_eq!(vcpu.lend(0, SPARE), 0);
    assert_eq!(rights(&vcpu, SPARE), [0; 3]);
    assert_eq!(vcpu.cpu.world().peek(SPARE), [0; PAGE_SIZE]);
    assert_ne!(vcpu.lend(1, SPARE), 0);
    assert_eq!(vcpu.pvalidate(SPARE, 0), result::INVALID_ADDRESS);

    let (page, data) = (EpcPage(BOOT_PAGES), Gpa(SPARE.0 + PAGE));
    let secs = [2 * PAGE, 0, 1, 0, 0, 0, nsgx_abi::sgx::attribute::MODE64BIT, 3];
    vcpu.put(vcpu.validate(data), &secs);
    for leaf in [leaf::ECREATE, leaf::EREMOVE] {
        assert_eq!(vcpu.encls(Op { leaf, page, data, ..Op::default() }).status, 0);
    }
    assert_eq!(vcpu.reclaim(0), 0);
    assert_eq!(vcpu.get(SPARE), ZEROS);
}

#[test]
fn no_address_reaches_what_is_not_the_guests() {
    let [vcpu, other, _] = Machine::launch();
    assert_eq!(vcpu.lend(0, vcpu.validate(SPARE)), 0);
    let own = vcpu.cpu.own;
    for page in [SPARE, other.vmsa, own.boot_vmsa, own.boot_epc.start, Gpa(RAM), Gpa(!0).page()] {
        for number in [svsm::REMAP_CALLING_AREA, svsm::PVALIDATE, svsm::WITHDRAW_MEMORY] {
            assert_eq!(vcpu.core(number, [page.0, 0, 0]), result::INVALID_ADDRESS, "{page:x?}");
        }
        assert_eq!(vcpu.pvalidate(page, 0), result::INVALID_ADDRESS);
        assert_eq!(vcpu.pvalidate(page, entry::VALIDATE), result::INVALID_ADDRESS);
        assert_eq!(vcpu.create_vcpu(page, |_| ()), result::INVALID_ADDRESS);
        assert_ne!(vcpu.lend(1, page), 0);
    }
}
