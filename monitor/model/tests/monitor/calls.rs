//! The launch, the calling convention and the PSP.

use nsgx_abi::PAGE;
use nsgx_abi::address::Gpa;
use nsgx_abi::call;
use nsgx_abi::launch::{BASE, MemoryRange, Sizes};
use nsgx_abi::sgx::{KeyRequest, enclu, key_name};
use nsgx_abi::snp::cpuid::CpuidPage;
use nsgx_abi::snp::secrets::SecretsPage;
use nsgx_abi::snp::svsm::{self, PageList, entry, result};
use nsgx_abi::snp::vmsa::EFER_SVME;
use nsgx_core::launch::{MemoryMap, Parameters, cpuid};
use nsgx_monitor_model::{DATA, Enclave, Machine, Spoil, Step};
use nsgx_snp_model::rmp::Access;
use zerocopy::{FromZeros, IntoBytes};

use crate::SPARE;

#[test]
fn the_guests_pages_show_sgx_and_lack_vmpck0() {
    let [vcpu, ..] = Machine::launch();
    let secrets: SecretsPage = vcpu.get(Machine::SECRETS).unwrap();
    assert_eq!((secrets.vmpck[0], secrets.svsm_base), ([0; 32], BASE));
    assert_ne!(secrets.vmpck[1], [0; 32]);
    let page: CpuidPage = vcpu.get(Machine::CPUID).unwrap();
    assert_eq!((cpuid::leaf(&page, 7).ebx & 4, cpuid::leaf(&page, 0x12).eax & 3), (4, 3));
}

#[test]
fn a_feature_that_the_host_hides_is_named() {
    for (leaf, bit, name) in
        [(7, 32 + 20, "SMAP"), (7, 64 + 2, "UMIP"), (0x8000_0008, 32 + 12, "IBPB")]
    {
        let mut page = nsgx_snp_model::cpuid::page(1);
        assert_eq!(cpuid::missing(&page), None);
        nsgx_snp_model::cpuid::hide(&mut page, leaf, bit);
        assert_eq!(cpuid::missing(&page), Some(name));
    }
}

#[test]
fn a_memory_map_never_makes_the_monitor_guest_memory() {
    let end = |pages| {
        let mut map = MemoryMap::new_zeroed();
        map[0] = MemoryRange { pages, ..map[0] };
        Parameters::check(1, Sizes::new(1, 0, 1, 1), &map).map(|found| found.memory_end)
    };
    assert_eq!([BASE / PAGE, BASE / PAGE + 1, u64::MAX].map(end), [Some(Gpa(BASE)), None, None]);
}

#[test]
fn an_entry_with_no_call_changes_nothing() {
    let [vcpu, ..] = Machine::launch();
    vcpu.state(|vmsa| (vmsa.rax, vmsa.rcx) = (svsm::QUERY_PROTOCOL.into(), 1));
    for (pending, exit_code) in [(0_u8, 0x403), (1, 0x60)] {
        vcpu.put(vcpu.calling_area, &pending);
        vcpu.state(|vmsa| vmsa.guest_exit_code = exit_code);
        vcpu.enter_monitor();
        assert_eq!(vcpu.state(|vmsa| (vmsa.rcx, vmsa.efer)), (1, EFER_SVME));
        assert_eq!(vcpu.get(vcpu.calling_area), Some(pending));
    }
}

#[test]
fn a_call_is_pending_only_if_it_still_is_once_the_vcpu_cannot_run() {
    let [vcpu, ..] = Machine::launch();
    vcpu.state(|vmsa| {
        (vmsa.rax, vmsa.rcx, vmsa.guest_exit_code) = (svsm::QUERY_PROTOCOL.into(), 1, 0x403)
    });
    vcpu.put(vcpu.calling_area, &1_u8);
    // After the monitor's first access the host runs the guest, which withdraws its call.
    let area = vcpu.calling_area;
    vcpu.cpu.ambush.replace(Some((
        1,
        Box::new(move |world| world.for_guest(area, Access::Write).unwrap()[0] = 0),
    )));
    vcpu.enter_monitor();
    assert_eq!(vcpu.state(|vmsa| vmsa.rcx), 1);
}

#[test]
fn a_page_list_says_how_far_it_got_and_ends_with_its_page() {
    let [vcpu, ..] = Machine::launch();
    let entries =
        [SPARE.0, SPARE.0 + PAGE, BASE, SPARE.0 + 2 * PAGE].map(|page| page | entry::VALIDATE);
    vcpu.put(vcpu.scratch, &PageList { count: 4, next: 0, reserved: 0 });
    vcpu.put(Gpa(vcpu.scratch.0 + 8), &entries);
    assert_eq!(vcpu.core(svsm::PVALIDATE, [vcpu.scratch.0, 0, 0]), result::INVALID_ADDRESS);
    assert_eq!(vcpu.get::<PageList>(vcpu.scratch).unwrap().next, 2);
    vcpu.put(vcpu.scratch, &PageList { count: 512, next: 0, reserved: 0 });
    assert_eq!(vcpu.core(svsm::PVALIDATE, [vcpu.scratch.0, 0, 0]), result::INVALID_PARAMETER);
}

#[test]
fn each_protocol_answers_a_query_and_no_other_does() {
    let [vcpu, ..] = Machine::launch();
    let query =
        |protocol: u32| vcpu.call(0, svsm::QUERY_PROTOCOL, [u64::from(protocol) << 32 | 1, 0, 0]).1;
    assert_eq!([0, call::PROTOCOL, 1].map(query), [1 << 32 | 1, 1 << 32 | 1, 0]);
    assert_eq!(vcpu.call(1, 0, [0; 3]).0, result::UNSUPPORTED_PROTOCOL);
    assert_eq!(vcpu.core(99, [0; 3]), result::UNSUPPORTED_CALL);
}

#[test]
fn after_a_spoiled_message_the_psp_is_not_asked_again() {
    for spoil in [None, Some(Spoil::Replay), Some(Spoil::Corrupt)] {
        let [vcpu, ..] = Machine::launch();
        let enclave = Enclave::build(&vcpu, 0, &[]);
        let request = KeyRequest { key_name: key_name::SEAL, ..KeyRequest::new_zeroed() };
        let key = DATA + 1024;
        let mut steps: Vec<_> = (DATA..)
            .zip(&request.as_bytes()[..2])
            .map(|(at, &byte)| Step::Write(at, byte))
            .collect();
        steps.push(Step::Leaf(enclu::EGETKEY, DATA, key));
        steps.extend((key..key + 16).map(Step::Read));
        vcpu.cpu.world().spoil = spoil;
        for _ in 0..2 {
            assert_eq!(enclave.run(&vcpu, &steps).reason, call::exit::EEXIT);
            assert_eq!(vcpu.cpu.seen.take() == [0; 16], spoil.is_some(), "{spoil:?}");
        }
        // The report, and one key: a good one is cached.
        assert_eq!(vcpu.cpu.world().sequences, [1, 3]);
    }
}
