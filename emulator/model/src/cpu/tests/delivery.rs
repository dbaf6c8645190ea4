use nsgx_abi::vector;

use super::*;
use crate::cpu::event::{Escalation, Event};
use crate::cpu::linear::Unwritable;
use crate::cpu::state::{RFLAGS_IF, RFLAGS_TF};
use crate::cpu::vc::{Handler, Undeliverable};

const GDT: u64 = 0x400;
const TSS: u64 = 0x500;
/// An interrupt gate to the code at 0x1234_5678, whose segment is the GDT's second.
const GATE: u64 = 0x1234_8e00_0008_5678;
const FLAGS: u64 = RFLAGS_IF | RFLAGS_TF | 2;

/// The page at [`DATA`] has the IDT, the GDT, the TSS and the stacks.
fn guest_with(gate: u64) -> Guest {
    let mut guest = Guest::new();
    guest.ram.put(FRAME + 29 * 16, [gate, 0xffff_8000].as_bytes());
    guest.ram.put(FRAME + GDT, [0, 0x00af_9b00_0000_ffff_u64, 0x00cf_9300_0000_ffff].as_bytes());
    guest.ram.put(FRAME + TSS + 4, (DATA + 0x800).as_bytes());
    guest.ram.put(FRAME + TSS + 0x2c, (DATA + 0xa00).as_bytes());
    let table = |offset, limit| Segment { base: DATA + offset, ..Segment::new(0, 0, limit) };
    let state = &mut guest.state;
    (state.idtr, state.gdtr, state.tr) = (table(0, 30 * 16 - 1), table(GDT, 23), table(TSS, 103));
    (state.rip, state.rsp, state.rflags, state.ss.selector) = (0x777, DATA + 0xf08, FLAGS, 0x2b);
    guest
}

fn deliver(guest: &mut Guest) -> Result<(), Undeliverable> {
    Handler::find(&guest.state, &guest.ram)?.enter(&mut guest.state, &guest.ram, 0x72)
}

#[test]
fn a_vc_from_ring_3_goes_to_the_stack_in_the_tss() {
    let mut guest = guest_with(GATE);
    assert!(Handler::find(&guest.state, &guest.ram).unwrap().needs_tss());
    deliver(&mut guest).unwrap();
    let Vmsa { rip, rsp, rflags, cpl, cs, ss, .. } = guest.state;
    assert_eq!((rip, rsp, rflags, cpl), (0xffff_8000_1234_5678, DATA + 0x7d0, 2, 0));
    assert_eq!((cs, ss), (Segment::new(8, 0xa9b, u32::MAX), Segment::default()));
    let frame: [u64; 6] = guest.ram.get(FRAME + 0x7d0);
    assert_eq!(frame, [0x72, 0x777, 0x33, FLAGS, DATA + 0xf08, 0x2b]);
}

#[test]
fn ring_0_keeps_its_stack_aligned_unless_the_gate_names_one_and_a_trap_gate_keeps_if() {
    for (gate, rsp, rflags) in
        [(GATE, 0xed0, 2), (GATE | 2 << 32, 0x9d0, 2), (GATE | 1 << 40, 0xed0, RFLAGS_IF | 2)]
    {
        let mut guest = guest_with(gate);
        guest.state.cpl = 0;
        deliver(&mut guest).unwrap();
        assert_eq!((guest.state.rsp, guest.state.rflags), (DATA + rsp, rflags));
    }
}

#[test]
fn protected_mode_has_short_gates_and_frames() {
    let mut guest = guest_with(0);
    guest.ram.put(FRAME + 29 * 8, GATE.as_bytes());
    let state = &mut guest.state;
    (state.cr0, state.efer, state.cpl, state.rsp) = (CR0_PE, 0, 0, FRAME + 0xf04);
    (state.idtr.base, state.gdtr.base) = (FRAME, FRAME + GDT);
    deliver(&mut guest).unwrap();
    assert_eq!((guest.state.rip, guest.state.rsp), (0x1234_5678, FRAME + 0xef4));
    assert_eq!(guest.ram.get::<[u32; 4]>(FRAME + 0xef4), [0x72, 0x777, 0x33, FLAGS as u32]);
}

#[test]
fn a_vc_that_a_processor_could_not_deliver_changes_no_register() {
    type Change = fn(&mut Vmsa);
    let cases: [(u64, Change, Undeliverable); 8] = [
        (GATE, |state| state.cr0 = 0, Undeliverable::RealMode),
        (GATE & !(1 << 47), |_| (), Undeliverable::Gate),
        (GATE, |state| state.idtr.limit -= 1, Undeliverable::Gate),
        (GATE, |state| state.idtr.base += PAGE - 29 * 16 - 8, Undeliverable::Gate),
        (GATE + (8 << 16), |_| (), Undeliverable::Selector),
        (GATE, |state| state.gdtr.limit = 14, Undeliverable::Selector),
        (GATE, |state| state.tr.limit = 10, Undeliverable::Tss),
        (
            GATE,
            |state| (state.cpl, state.rsp) = (0, DATA + 16),
            Undeliverable::Stack(Unwritable::NotMapped),
        ),
    ];
    for (gate, change, why) in cases {
        let mut guest = guest_with(gate);
        guest.ram.put(FRAME + PAGE - 8, GATE.as_bytes());
        change(&mut guest.state);
        let before = guest.state;
        assert_eq!(deliver(&mut guest), Err(why));
        assert!(guest.state.as_bytes() == before.as_bytes());
    }
}

#[test]
fn an_exception_has_the_format_of_eventinj() {
    assert_eq!(Event::exception(vector::PF, Some(6)).bits(), 0x6_8000_0b0e);
    assert_eq!(Event::exception(vector::UD, None).bits(), 0x8000_0306);
    assert_eq!(Event::NMI.bits(), 0x8000_0202);
}

#[test]
fn only_an_exception_or_nmi_that_was_cut_short_is_sent_again() {
    for event in [Event::NMI, Event::exception(vector::PF, Some(6))] {
        assert_eq!(event.repeated(), event);
    }
    for event in
        [Event::interrupt(0x30), Event::interrupt(vector::PF), Event::exception(0x80, None)]
    {
        assert_eq!(event.repeated(), Event::NONE);
    }
}

#[test]
fn a_gp_during_delivery_escalates_as_on_a_processor() {
    let after = |vector| Event::exception(vector, None).meets_general_protection();
    let doubled = (0..32).filter(|&vector| after(vector) == Escalation::DoubleFault);
    assert_eq!(doubled.collect::<Vec<_>>(), [0, 10, 11, 12, 13, 14]);
    assert_eq!([vector::DF, vector::UD].map(after), [Escalation::Shutdown, Escalation::Benign]);
    assert_eq!(Event::NONE.meets_general_protection(), Escalation::FirstFault);
}
