use super::*;
use crate::cpu::decode::{
    self, ControlWrite, INVLPGB, Missing, Operand, PVALIDATE, RMPADJUST, TLBSYNC, VMGEXIT, VMMCALL,
};

fn invalid_opcode(guest: &mut Guest, bytes: &[u8]) -> Result<Missing, Fault> {
    let code = guest.code(bytes);
    decode::invalid_opcode(&guest.state, &code)
}

fn control_write(guest: &mut Guest, bytes: &[u8]) -> Result<Option<ControlWrite>, Fault> {
    let code = guest.code(bytes);
    decode::control_write(&guest.state, &code)
}

#[test]
fn snps_instructions_need_ring_0_and_pvalidate_needs_vmpl0() {
    for (bytes, instruction) in [
        (&PVALIDATE[..], Missing::Pvalidate),
        (&RMPADJUST, Missing::Rmpadjust),
        (&INVLPGB, Missing::Invlpgb),
        (&TLBSYNC, Missing::Tlbsync),
    ] {
        let mut guest = Guest::new();
        for (vmpl, cpl) in [(0, 0), (0, 3), (1, 0), (1, 3)] {
            (guest.state.vmpl, guest.state.cpl) = (vmpl, cpl);
            let allowed = cpl == 0 && (vmpl == 0 || instruction != Missing::Pvalidate);
            let wanted = if allowed { Ok(instruction) } else { Err(Fault::GeneralProtection) };
            assert_eq!(invalid_opcode(&mut guest, bytes), wanted);
        }
    }
}

#[test]
fn any_other_invalid_opcode_stays_one_even_before_a_missing_page() {
    let mut guest = Guest::new();
    // UD2, ENCLU, PUSH ES, XSAVES, and XSAVEC's opcode with a register.
    for bytes in
        [&[0x0f, 0x0b][..], &[0x0f, 0x01, 0xd7], &[0x06], &[0x0f, 0xc7, 0x28], &[0x0f, 0xc7, 0xe0]]
    {
        assert_eq!(invalid_opcode(&mut guest, bytes), Err(Fault::InvalidOpcode), "{bytes:x?}");
    }
    guest.state.cpl = 0;
    assert_eq!(invalid_opcode(&mut guest, &[0x0f, 0xc7, 0x20]), Err(Fault::InvalidOpcode));
    guest.state.cs.attributes = 0xc9b;
    assert_eq!(invalid_opcode(&mut guest, &RMPADJUST), Err(Fault::InvalidOpcode));
}

#[test]
fn an_instruction_that_is_cut_short_is_a_page_fault_and_no_other_instruction() {
    type Decoder = fn(&Vmsa, &Code) -> Result<(), Fault>;
    let missing: Decoder = |state, code| decode::invalid_opcode(state, code).map(drop);
    let cases: [(u8, &[u8], Decoder); 8] = [
        (0, &PVALIDATE, missing),
        (0, &RMPADJUST, missing),
        (0, &INVLPGB, missing),
        (0, &TLBSYNC, missing),
        (3, &[0x48, 0x0f, 0xc7, 0xa4, 0x24, 1, 2, 3, 4], missing),
        (3, &[0x48, 0x0f, 0xae, 0x2d, 1, 2, 3, 4], |s, code| decode::xrstor(s, code).map(drop)),
        (3, &VMGEXIT, |_, code| decode::is_vmgexit(code).map(drop)),
        (0, &[0x44, 0x0f, 0x22, 0xc3], |state, code| decode::control_write(state, code).map(drop)),
    ];
    let mut guest = Guest::new();
    for (cpl, bytes, decode) in cases {
        (guest.state.vmpl, guest.state.cpl) = (0, cpl);
        let fault = page_fault(DATA + PAGE, if cpl == 3 { 0x14 } else { 0x10 });
        for length in 0..=bytes.len() {
            let code = guest.code(&bytes[..length]);
            let wanted = if length == bytes.len() { Ok(()) } else { fault };
            assert_eq!(decode(&guest.state, &code), wanted, "{length} bytes of {bytes:x?}");
        }
    }
}

#[test]
fn vmgexit_is_vmmcall_with_either_rep_prefix() {
    let mut guest = Guest::new();
    let forms = [&VMGEXIT[..], &[0xf2, 0x0f, 0x01, 0xd9], &VMMCALL];
    assert_eq!(
        forms.map(|bytes| decode::is_vmgexit(&guest.code(bytes))),
        [true, true, false].map(Ok)
    );
}

#[test]
fn each_form_of_operand_has_its_address_and_length() {
    let mut guest = Guest::new();
    let state = &mut guest.state;
    (state.rax, state.rcx, state.rsp, state.rbp) = (0x1000, 0x20, 0x7000, 0x9000);
    (state.r12, state.r13) = (0x3_0000, 0x40_0000);
    for (operand, bytes, address) in [
        ("[rax]", &[0x0f, 0xc7, 0x20][..], 0x1000),
        ("[rbp - 64]", &[0x48, 0x0f, 0xc7, 0x65, 0xc0], 0x8fc0),
        ("[rsp + 0x100]", &[0x0f, 0xc7, 0xa4, 0x24, 0, 1, 0, 0], 0x7100),
        ("[rax + 8 * rcx]", &[0x0f, 0xc7, 0x24, 0xc8], 0x1100),
        ("[r13 + 2 * r12]", &[0x43, 0x0f, 0xc7, 0x64, 0x65, 0], 0x46_0000),
        ("[4 * rcx + 0x40]", &[0x0f, 0xc7, 0x24, 0x8d, 0x40, 0, 0, 0], 0xc0),
        ("[rip - 0x100]", &[0x41, 0x0f, 0xc7, 0x25, 0, 0xff, 0xff, 0xff], DATA + PAGE - 0x100),
    ] {
        let wanted = Missing::Xsavec(Operand { address, length: bytes.len() });
        assert_eq!(invalid_opcode(&mut guest, bytes), Ok(wanted), "{operand}");
    }
}

#[test]
fn a_mov_names_its_control_register_and_its_source() {
    let mut guest = Guest::new();
    (guest.state.rbx, guest.state.r15) = (1 << 32 | 3, 15);
    let write = |register, value, length| Ok(Some(ControlWrite { register, value, length }));
    assert_eq!(control_write(&mut guest, &[0x0f, 0x22, 0xe3]), write(4, 1 << 32 | 3, 3));
    assert_eq!(control_write(&mut guest, &[0x45, 0x0f, 0x22, 0xc7]), write(8, 15, 4));
    assert_eq!(control_write(&mut guest, &[0x0f, 0x06]), Ok(None), "CLTS");
    guest.state.cs.attributes = 0xc9b;
    assert_eq!(control_write(&mut guest, &[0x66, 0x0f, 0x22, 0xc3]), write(0, 3, 4));
    assert_eq!(control_write(&mut guest, &[0xf0, 0x0f, 0x22, 0xc3]), write(8, 3, 4));
}
