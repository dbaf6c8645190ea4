use nsgx_abi::snp::vmsa::EFER_SVME;
use nsgx_abi::snp::{MSR_SEV_STATUS, ghcb};

use super::*;
use crate::counters::Counter;
use crate::cpu::msr::{self, Outcome};
use crate::cpu::state::State;
use crate::cpu::vmrun::{self, Refusal};
use crate::cpu::{control, tlb};
use crate::cpuid;
use crate::host::Quirks;

const REFUSED: Result<(), Fault> = Err(Fault::GeneralProtection);

#[test]
fn long_mode_needs_pae_and_is_entered_and_left_by_paging() {
    let state = &mut Vmsa::after_reset(1, features::SNP);
    control::write_efer(state, EFER_LME | EFER_LMA).unwrap();
    assert_eq!(state.efer, EFER_LME | EFER_SVME);
    assert_eq!(control::write_cr0(state, CR0_PG | CR0_PE), REFUSED);
    control::write_cr4(state, CR4_PAE).unwrap();
    control::write_cr0(state, CR0_PG | CR0_PE).unwrap();
    assert!(state.is_long_mode() && state.has_c_bit() && !state.is_64_bit());
    assert_eq!([control::write_cr4(state, 0), control::write_efer(state, 0)], [REFUSED; 2]);
    control::write_cr0(state, CR0_PE).unwrap();
    assert!(!state.is_long_mode() && !state.has_c_bit());
    assert_eq!(control::write_cr0(&mut Guest::new().state, CR0_PE), REFUSED, "from 64-bit code");
}

#[test]
fn reserved_and_contradictory_control_bits_are_refused() {
    let state = &mut Vmsa::after_reset(1, features::SNP);
    for value in [1 << 32, CR0_PG, 1 << 29] {
        assert_eq!(control::write_cr0(state, value), REFUSED);
    }
    // LA57 and PCIDE.
    assert_eq!([12, 17].map(|bit| control::write_cr4(state, 1 << bit)), [REFUSED; 2]);
    assert_eq!(control::write_efer(state, 2), REFUSED);
    assert_eq!([15, 16].map(control::task_priority), [Ok(0xf0), Err(Fault::GeneralProtection)]);
}

#[test]
fn a_result_sets_the_flags_and_only_pvalidate_sets_the_carry() {
    let mut state = Vmsa { rflags: 0x8d7, rax: u64::MAX, ..Guest::new().state };
    state.set_result(1, None);
    assert_eq!((state.rax, state.rflags), (1, 3));
    state.set_result(0, Some(false));
    assert_eq!(state.rflags, 0x46);
    state.set_result(6, Some(true));
    assert_eq!(state.rflags, 7);
}

#[test]
fn the_processor_keeps_its_own_msrs_and_leaves_the_rest_to_the_host() {
    let (mut page, mut ghcb_msr) = (cpuid::page(1), 0);
    let mut write = |page: &_, msr: u32, value: u64| {
        let (rcx, rdx) = (msr.into(), value >> 32);
        let state = &mut Vmsa { rcx, rdx, rax: value | !0 << 32, ..Guest::new().state };
        msr::write(state, &mut ghcb_msr, page)
    };
    assert_eq!(write(&page, ghcb::MSR, 5 << 32 | 6), Ok(Outcome::Done));
    assert_eq!(write(&page, MSR_SEV_STATUS, 7), Err(Fault::GeneralProtection));
    assert_eq!(write(&page, 0x1b, 0), Ok(Outcome::Intercepted));
    assert_eq!(write(&page, 0x49, 1), Ok(Outcome::Counted(Counter::Ibpb)));
    assert_eq!(write(&page, 0x49, 2), Err(Fault::GeneralProtection));
    cpuid::hide(&mut page, 0x8000_0008, 32 + cpuid::IBPB.ilog2());
    assert_eq!(write(&page, 0x49, 1), Ok(Outcome::Intercepted));

    let read = |msr: u32, quirks| {
        let state = &mut Vmsa { rcx: msr.into(), ..Guest::new().state };
        (msr::read(state, ghcb_msr, quirks) == Outcome::Done).then_some([state.rdx, state.rax])
    };
    assert_eq!(read(ghcb::MSR, Quirks::NONE), Some([5, 6]));
    assert_eq!(read(MSR_SEV_STATUS, Quirks::NONE), Some([0, 7]));
    assert_eq!(read(MSR_SEV_STATUS, Quirks::REFLECT_VC), Some([0, 0x17]));
    assert_eq!(read(0x10, Quirks::NONE), None);
}

#[test]
fn vmrun_wants_the_vmsa_that_the_host_was_told_of() {
    let good = Vmsa::after_reset(1, features::SNP);
    let check = |state: Vmsa| vmrun::check(&state, 1, state.sev_features);
    assert_eq!(check(Vmsa { xcr0: 0x207, sev_features: 0x29, ..good }), Ok(()));
    assert_eq!(check(Vmsa { efer: 0, ..good }), Err(Refusal::Disabled));
    assert_eq!(check(Vmsa { vmpl: 0, ..good }), Err(Refusal::Vmpl(0)));
    assert_eq!(vmrun::check(&good, 1, 9), Err(Refusal::OtherFeatures { found: 1, told: 9 }));
    for sev_features in [0, 8, 5] {
        assert_eq!(
            check(Vmsa { sev_features, ..good }),
            Err(Refusal::UnknownFeatures(sev_features))
        );
    }
    for xcr0 in [0, 2, 5, 0xe7] {
        assert_eq!(check(Vmsa { xcr0, ..good }), Err(Refusal::Xcr0(xcr0)));
    }
}

#[test]
fn only_an_invlpgb_of_everything_and_two_tlbsyncs_pay_for_a_lost_right() {
    let is_paid = |rax, syncs, quirks| {
        let mut debt = tlb::Debt::default();
        debt.incur(FRAME);
        debt.invlpgb(rax, quirks).unwrap();
        (0..syncs).for_each(|index| assert_eq!(debt.tlbsync(), index == 0));
        debt.stale().is_none()
    };
    assert_eq!([0, 1, 2].map(|syncs| is_paid(0xc, syncs, Quirks::NONE)), [false, false, true]);
    assert_eq!([0, 1].map(|syncs| is_paid(0xc, syncs, Quirks::ONE_TLBSYNC)), [false, true]);
    // One address, one PCID, and no global pages.
    assert_eq!([DATA | 0xd, 0xe, 0x4].map(|rax| is_paid(rax, 2, Quirks::NONE)), [false; 3]);
    assert_eq!(tlb::Debt::default().invlpgb(0x4c, Quirks::NONE), REFUSED);
}

#[test]
fn a_flush_that_began_before_a_right_was_lost_does_not_pay_for_it() {
    let mut debt = tlb::Debt::default();
    debt.invlpgb(0xc, Quirks::NONE).unwrap();
    debt.incur(FRAME);
    assert_eq!(([debt.tlbsync(), debt.tlbsync()], debt.stale()), ([false; 2], Some(FRAME)));
}
