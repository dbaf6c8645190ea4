//! EDBGRD and EDBGWR, and breakpoints and single steps.

use crate::model::*;

const BREAKPOINT: u64 = CODE + 3;

fn debuggable() -> Enclave {
    Enclave::launch_with(|plan| {
        plan.set(attribute::DEBUG);
        plan.code.push(0xcc);
    })
}

/// The checks that both leaves make.
macro_rules! shared_rules {
    ($leaf:expr) => {
        fn check(change: impl FnOnce(&Enclave, &mut Op)) -> u32 {
            let enclave = debuggable();
            let mut op = Op { value: 1, ..enclave.op($leaf, HEAP + 8, 0) };
            change(&enclave, &mut op);
            let status = enclave.world.attempt(op);
            assert!(status == OK || enclave.world.encls(op).value == 1, "a refusal gave a value");
            status
        }

        rules! { check;
            takes_a_regular_page: OK, |_, _| ();
            takes_the_flags_of_a_tcs: OK, |it, op| op.page = it.page(TCS);
            ignores_rights: OK, |it, op| op.page = it.page(NO_RIGHTS);
            ignores_blocking: OK, |it, op| op.page = it.page(BLOCKED_PAGE);
            refuses_unaligned_offset: GP, |_, op| op.address = Gva(4);
            refuses_offset_past_the_page: GP, |_, op| op.address = Gva(PAGE);
            refuses_page_outside_the_epc: PF, |_, op| op.page = NOT_EPC;
            refuses_unbacked_page: PF, |_, op| op.page = UNBACKED;
            refuses_invalid_page: PF, |it, _| it.must(leaf::EREMOVE, HEAP, 0);
            refuses_a_secs: PF, |it, op| op.page = it.secs;
            refuses_trimmed_page: PF, |it, op| op.page = it.page(TRIMMED_PAGE);
            refuses_pending_page: error::PAGE_NOT_DEBUGGABLE, |it, op| op.page = it.page(PENDING_PAGE);
            refuses_modified_page: error::PAGE_NOT_DEBUGGABLE, |it, _| it.must(leaf::EMODT, HEAP, PT_TCS);
            refuses_reserved_part_of_a_tcs: GP, |it, op| (op.page, op.address) = (it.page(TCS), Gva(72));
            refuses_page_of_production_enclave: GP, |it, op| op.page = it.neighbour().page(HEAP);
            refuses_tcs_of_production_enclave: GP, |it, op| op.page = it.neighbour().page(TCS);
        }
    };
}

mod edbgrd {
    use super::*;
    shared_rules!(leaf::EDBGRD);

    rules! { check;
        takes_the_last_field_of_a_tcs: OK, |it, op| (op.page, op.address) = (it.page(TCS), Gva(64));
    }

    #[test]
    fn shows_only_whether_a_version_slot_is_in_use() {
        let mut enclave = Enclave::launch();
        let Op { va_page: page, va_slot, .. } = enclave.evict(HEAP);
        let read = |slot: u16| {
            let address = Gva(u64::from(slot) * 8);
            enclave
                .world
                .must(Op { leaf: leaf::EDBGRD, page, address, value: 1, ..Op::default() })
                .value
        };
        assert_eq!([read(va_slot), read(va_slot + 1)], [u64::MAX, 0]);
    }
}

mod edbgwr {
    use super::*;
    shared_rules!(leaf::EDBGWR);

    rules! { check;
        refuses_a_version_array: PF, |it, op| op.page = it.world.version_array();
        refuses_the_state_of_a_tcs: GP, |it, op| (op.page, op.address) = (it.page(TCS), Gva(0));
        refuses_the_ossa_of_a_tcs: GP, |it, op| (op.page, op.address) = (it.page(TCS), Gva(16));
    }
}

#[test]
fn debugger_and_enclave_see_each_others_writes() {
    let enclave = debuggable();
    let mut cpu = enclave.enter();
    enclave.world.must(Op { value: 0x1122, ..enclave.op(leaf::EDBGWR, HEAP + 4088, 0) });
    assert_eq!(cpu.read(HEAP + 4088), Ok(0x1122u64));
    cpu.write(HEAP + 16, &0x3344u64).unwrap();
    assert_eq!(enclave.world.must(enclave.op(leaf::EDBGRD, HEAP + 16, 0)).value, 0x3344);
}

/// A thread of an application that is being stepped.
fn stepped(enclave: &Enclave, leaf: u32) -> Cpu {
    let mut cpu = enclave.cpu();
    cpu.registers.rflags |= flag::TF;
    cpu.load(leaf, [TCS, AEP, 0]);
    cpu.enter().unwrap();
    cpu
}

/// The monitor's gate for INT3 has DPL 0, so the CPU raises a #GP that names it.
fn int3(mut cpu: Cpu) -> Result<(), Exit> {
    cpu.registers.rip = BREAKPOINT;
    cpu.raise(13, 3 * 8 + 2, 0)
}

#[test]
fn int3_after_opt_in_is_a_breakpoint_fault() {
    let enclave = debuggable();
    enclave.opt_in();
    assert_eq!(int3(enclave.enter()), Err(exception(3)));
    let GprSgx { rip, exit_info, .. } = enclave.peek(GPRSGX);
    assert_eq!((rip, exit_info), (BREAKPOINT, 0x8000_0603));
}

#[test]
fn int3_after_opt_out_is_an_invalid_opcode() {
    assert_eq!(int3(debuggable().enter()), Err(AEX_UD));
}

#[test]
fn opting_in_takes_effect_at_the_next_entry() {
    let enclave = debuggable();
    let cpu = enclave.enter();
    enclave.opt_in();
    assert_eq!(int3(cpu), Err(AEX_UD));
}

#[test]
fn opt_out_entry_hides_tf_and_both_exits_restore_it() {
    for leave in [Cpu::eexit, Cpu::interrupt] {
        let mut cpu = stepped(&debuggable(), enclu::EENTER);
        assert_eq!(cpu.registers.rflags & flag::TF, 0);
        leave(&mut cpu);
        assert_eq!(cpu.registers.rflags & flag::TF, flag::TF);
    }
}

#[test]
fn opt_in_entry_single_steps_and_saves_no_tf() {
    let enclave = debuggable();
    enclave.opt_in();
    enclave.enter().interrupt();
    // The #DB itself, and the #VC of a host that intercepts it.
    for (vector, error_code) in [(nsgx_abi::vector::DB, 0), (nsgx_abi::vector::VC, 0x41)] {
        let mut cpu = stepped(&enclave, enclu::ERESUME);
        assert_eq!(cpu.registers.rflags & flag::TF, flag::TF);
        assert_eq!(cpu.raise(vector, error_code, 0), Err(exception(1)));
        assert_eq!(cpu.registers.rflags & flag::TF, flag::TF);
        assert_eq!(enclave.peek::<GprSgx>(GPRSGX).rflags & flag::TF, 0);
    }
}

#[test]
fn a_single_step_over_eenter_ends_before_the_first_instruction() {
    let enclave = debuggable();
    enclave.opt_in();
    let mut cpu = enclave.cpu();
    cpu.registers.rflags |= flag::TF;
    cpu.load(enclu::EENTER, [TCS, AEP, 0]);
    assert_eq!(cpu.enter(), Err(exception(1)));
    let GprSgx { rip, exit_info, .. } = enclave.peek(GPRSGX);
    assert_eq!((rip, exit_info, cpu.registers.rip), (ENTRY, 0x8000_0301, AEP));
}

#[test]
fn a_single_step_ends_after_an_enclu() {
    let enclave = debuggable();
    enclave.opt_in();
    enclave.enter().interrupt();
    let mut cpu = stepped(&enclave, enclu::ERESUME);
    assert_eq!(cpu.enclu(enclu::EREPORT, [DATA; 3]), Err(exception(1)));
    assert_eq!(enclave.peek::<GprSgx>(GPRSGX).rip, CODE + 3);
}

#[test]
fn tf_that_an_opt_out_enclave_sets_is_dropped() {
    let mut cpu = Enclave::launch().enter();
    cpu.registers.rflags |= flag::TF;
    assert_eq!(cpu.raise(1, 0, 0), Ok(()));
    assert_eq!(cpu.registers.rflags & flag::TF, 0);
    cpu.registers.rflags |= flag::TF;
    cpu.eexit();
    assert_eq!(cpu.registers.rflags & flag::TF, 0);
}

#[test]
fn int1_after_opt_out_is_an_invalid_opcode() {
    assert_eq!(Enclave::launch().enter().raise(1, 0, 0), Err(AEX_UD));
}
