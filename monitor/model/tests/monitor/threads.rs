//! Invariants 3, 4 and 7: what a thread reaches, and how it leaves.

use nsgx_abi::address::{EpcPage, Gpa, Gva};
use nsgx_abi::call;
use nsgx_abi::call::exit::{EEXIT, EXCEPTION, INTERRUPT};
use nsgx_abi::sgx::enclu::{EENTER, ERESUME};
use nsgx_abi::{PAGE, vector};
use nsgx_monitor_model::Step::{Raise, Read, Signal, Tick, Write};
use nsgx_monitor_model::{DATA, Enclave, Machine, OUTSIDE, Vcpu};

use crate::SPARE;

/// An enclave whose application has [`SPARE`] at [`OUTSIDE`], and which has read it.
fn shadowed(vcpu: &Vcpu) -> Enclave {
    let enclave = Enclave::build(vcpu, 0, &[]);
    vcpu.put(vcpu.validate(SPARE), &5_u8);
    enclave.map(vcpu, OUTSIDE, SPARE);
    assert_eq!(enclave.run(vcpu, &[Write(DATA, 9), Read(DATA), Read(OUTSIDE)]).reason, EEXIT);
    assert_eq!(vcpu.cpu.seen.take(), [9, 5]);
    enclave
}

#[test]
fn a_mapped_page_is_withdrawn_when_it_changes_hands() {
    let changes: [fn(&Vcpu) -> u32; 3] = [
        |vcpu| vcpu.lend(0, SPARE),
        |vcpu| vcpu.pvalidate(SPARE, 0),
        |vcpu| vcpu.create_vcpu(SPARE, |_| ()),
    ];
    for change in changes {
        let [vcpu, ..] = Machine::launch();
        let enclave = shadowed(&vcpu);
        assert_eq!(change(&vcpu), 0);
        let exit = enclave.run(&vcpu, &[Read(OUTSIDE)]);
        assert_eq!((exit.reason, exit.address), (EXCEPTION, Gva(OUTSIDE)));
    }
}

#[test]
fn a_forged_page_table_opens_neither_the_epc_nor_a_vmsa() {
    let [vcpu, other, _] = Machine::launch();
    let (enclave, own) = (Enclave::build(&vcpu, 0, &[]), vcpu.cpu.own);
    for page in [own.boot_epc.start, own.boot_vmsa, other.vmsa, SPARE] {
        enclave.map(&vcpu, OUTSIDE, page);
        assert_eq!(enclave.run(&vcpu, &[Read(OUTSIDE)]).reason, EXCEPTION, "{page:x?}");
    }
}

#[test]
fn a_translation_lasts_until_a_flush_or_a_newer_generation() {
    let [vcpu, ..] = Machine::launch();
    let (enclave, other) = (shadowed(&vcpu), vcpu.validate(Gpa(SPARE.0 + PAGE)));
    let read = |generation| {
        enclave.enter_with(&vcpu, EENTER, &[Read(OUTSIDE)], |thread| {
            (thread.generation, thread.flush_end) = (generation, Gva(OUTSIDE + PAGE));
        });
        vcpu.cpu.seen.take()
    };
    enclave.map(&vcpu, OUTSIDE, other);
    assert_eq!((read(0), read(1)), (vec![5], vec![0]));
    enclave.map(&vcpu, OUTSIDE, SPARE);
    assert_eq!(read(1), [0]);
    enclave.flush(&vcpu);
    assert_eq!(read(1), [5]);
}

#[test]
fn a_shadow_that_is_taken_over_keeps_nothing_of_its_last_owner() {
    let [vcpu, ..] = Machine::launch();
    let enclaves = [0, 1].map(|index| Enclave::build(&vcpu, index, &[]));
    for (enclave, byte) in enclaves.iter().zip(1..) {
        enclave.run(&vcpu, &[Write(DATA, byte)]);
    }
    // More address spaces than the model has shadows.
    for space in 0..21 {
        let owner = usize::from(space % 3 == 0);
        enclaves[owner].enter_with(&vcpu, EENTER, &[Read(DATA)], |thread| thread.space = space);
        assert_eq!(vcpu.cpu.seen.take(), [[1, 2][owner]]);
    }
}

#[test]
fn a_signal_is_an_aex_only_for_a_thread_that_wants_notice() {
    let [vcpu, ..] = Machine::launch();
    let enclave = Enclave::build(&vcpu, 0, &[]);
    assert_eq!(enclave.run(&vcpu, &[Signal, Signal]).reason, EEXIT);
    assert_eq!(enclave.run(&vcpu, &[Tick]).reason, INTERRUPT);
    assert_eq!(enclave.run(&vcpu, &[Write(Enclave::NOTIFY, 1), Read(DATA)]).reason, EEXIT);
    assert_eq!(enclave.enter(&vcpu, EENTER, &[Signal]).reason, INTERRUPT);
}

#[test]
fn the_host_cannot_choose_where_an_enclave_takes_an_invalid_opcode() {
    const CPUID: u64 = 0x72;
    const PUSHF: u64 = 0x70;
    let [vcpu, ..] = Machine::launch();
    let enclave = Enclave::build(&vcpu, 0, &[0x0f, 0xa2, 0x9c, 0x0f, 0x31]);
    let intercept = |exit_code, offset| {
        let exit =
            enclave.enter(&vcpu, EENTER, &[Raise(vector::VC, exit_code, Enclave::CODE + offset)]);
        enclave.enter(&vcpu, ERESUME, &[Read(Enclave::EXIT_INFO), Read(Enclave::EXIT_INFO + 3)]);
        (exit.reason, vcpu.cpu.seen.take())
    };
    let (trusted, silent) = ((EXCEPTION, vec![vector::UD, 0x80]), (INTERRUPT, vec![0, 0]));
    assert_eq!(intercept(CPUID, 0), trusted);
    assert_eq!(intercept(0x6e, 3), trusted);
    for (exit_code, offset) in [(CPUID, 3), (PUSHF, 2), (0x6e, 0), (0x7b, 2), (0x1234, 0)] {
        assert_eq!(intercept(exit_code, offset), silent, "{exit_code:#x} at {offset}");
    }
}

#[test]
fn a_fault_on_a_protection_key_is_the_enclaves() {
    let [vcpu, ..] = Machine::launch();
    let exit = shadowed(&vcpu).run(&vcpu, &[Raise(vector::PF, 0x25, Enclave::CODE)]);
    // Bit 15 tells the driver that no mapping would help.
    assert_eq!(
        (exit.reason, exit.vector, exit.error_code >> 15),
        (EXCEPTION, vector::PF.into(), 1)
    );
}

#[test]
fn an_enclave_that_ends_leaves_its_shadows_to_the_next() {
    let [vcpu, ..] = Machine::launch();
    let [kept, ended] = [0, 1].map(|index| Enclave::build(&vcpu, index, &[]));
    let faults = |enclave: &Enclave, space| {
        let count = || {
            vcpu.call(call::PROTOCOL, call::INFO, [vcpu.scratch.0, 0, 0]);
            vcpu.get::<call::Info>(vcpu.scratch).unwrap().shadow_faults
        };
        let before = count();
        enclave.enter_with(&vcpu, EENTER, &[Read(DATA)], |it| it.space = space);
        count() - before
    };
    assert_eq!([1, 1].map(|space| faults(&kept, space)), [1, 0]);
    assert_eq!((2..9).map(|space| faults(&ended, space)).sum::<u64>(), 7);
    for page in (0..Enclave::PAGES).rev().map(|index| EpcPage(ended.secs.0 + index)) {
        let op = call::Op { leaf: call::leaf::EREMOVE, page, ..Default::default() };
        assert_eq!(vcpu.encls(op).status, 0);
    }
    assert_eq!((9..16).map(|space| faults(&kept, space)).sum::<u64>(), 7);
    assert_eq!(faults(&kept, 1), 0);
}
