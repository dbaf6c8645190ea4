//! From the traps of AMD's CPU to the exceptions of Intel's.

use crate::model::*;

/// Runs `code`, which ends at the end of [`DATA`] plus `overhang`, and takes the trap `vector`.
/// Returns the instruction's length if the thread goes on.
fn run(code: &[u8], overhang: usize, vector: u8) -> Result<u64, Exit> {
    let enclave = Enclave::launch();
    let (first, second) = code.split_at(code.len() - overhang);
    let rip = HEAP - first.len() as u64;
    enclave.poke(rip, first);
    enclave.poke(HEAP, second);
    let mut cpu = enclave.enter();
    cpu.load(enclu::EREPORT, [DATA; 3]);
    cpu.registers.rip = rip;
    cpu.raise(vector, 0, 0).map(|()| cpu.registers.rip - rip)
}

fn invalid_opcode(code: &str) -> Result<u64, Exit> {
    run(&hex::decode(code).unwrap(), 0, 6)
}

rules! { invalid_opcode;
    enclu_is_carried_out: Ok(3), "0f01d7";
    enclu_ignores_segment_address_size_and_rex_prefixes: Ok(6), "6467480f01d7";
    enclu_may_have_fifteen_bytes: Ok(15), "2e2e2e2e2e2e2e2e2e2e2e2e0f01d7";
    enclu_refuses_lock: Err(AEX_UD), "f00f01d7";
    enclu_refuses_operand_size_prefix: Err(AEX_UD), "660f01d7";
    enclu_refuses_rep: Err(AEX_UD), "f30f01d7";
    encls_stays_an_invalid_opcode: Err(AEX_UD), "0f01cf";
    syscall_stays_an_invalid_opcode: Err(AEX_UD), "0f05";
    ud2_stays_an_invalid_opcode: Err(AEX_UD), "0f0b";
}

#[test]
fn enclu_may_cross_a_page_boundary() {
    assert_eq!([1, 2].map(|overhang| run(&enclu::OPCODE, overhang, 6)), [Ok(3); 2]);
}

#[test]
fn inside_an_enclave_eenter_eresume_and_unknown_leaves_fault() {
    for leaf in [enclu::EENTER, enclu::ERESUME, 8, 10, u32::MAX] {
        assert_eq!(Enclave::launch().enter().enclu(leaf, [TCS_2, AEP, 0]), Err(AEX_GP));
    }
}

fn protection_fault(code: &str) -> Result<u64, Exit> {
    run(&hex::decode(code).unwrap(), 0, 13)
}

rules! { protection_fault;
    in_is_illegal: Err(AEX_UD), "e460";
    out_is_illegal: Err(AEX_UD), "66ef";
    ins_is_illegal: Err(AEX_UD), "f36c";
    outs_is_illegal: Err(AEX_UD), "6f";
    int_n_is_illegal: Err(AEX_UD), "cd80";
    iret_is_illegal: Err(AEX_UD), "48cf";
    far_call_is_illegal: Err(AEX_UD), "ff18";
    far_jump_is_illegal: Err(AEX_UD), "ff28";
    far_return_is_illegal: Err(AEX_UD), "cb";
    mov_to_a_segment_register_is_illegal: Err(AEX_UD), "8ed8";
    pop_fs_is_illegal: Err(AEX_UD), "0fa1";
    lgs_is_illegal: Err(AEX_UD), "0fb500";
    sgdt_is_illegal: Err(AEX_UD), "0f0100";
    sidt_is_illegal: Err(AEX_UD), "0f0108";
    sldt_is_illegal: Err(AEX_UD), "0f00c0";
    str_is_illegal: Err(AEX_UD), "0f00c8";
    smsw_is_illegal: Err(AEX_UD), "0f01e0";
    rdpmc_is_illegal: Err(AEX_UD), "0f33";
    sysenter_is_illegal: Err(AEX_UD), "0f34";
    hlt_stays_a_protection_fault: Err(AEX_GP), "f4";
    wrmsr_stays_a_protection_fault: Err(AEX_GP), "0f30";
    lgdt_stays_a_protection_fault: Err(AEX_GP), "0f0110";
    xsetbv_stays_a_protection_fault: Err(AEX_GP), "0f01d1";
    a_wild_near_call_stays_a_protection_fault: Err(AEX_GP), "ffd0";
}

/// A #VC with this exit code.
fn intercept(exit_code: u64) -> Result<(), Exit> {
    Enclave::launch().enter().raise(nsgx_abi::vector::VC, exit_code, OUTSIDE + 8)
}

rules! { intercept;
    intercepted_alignment_check_is_that_exception: Err(exception(17)), 0x51;
    a_page_that_became_mmio_is_an_interrupt: Err(INTERRUPTED), 0x400;
    a_page_that_is_not_validated_is_a_page_fault: Err(refused(READ, OUTSIDE)), 0x404;
}

/// A #VC with this exit code, at this instruction.
fn intercept_of((exit_code, code): (u64, &str)) -> Result<(), Exit> {
    let enclave = Enclave::launch();
    enclave.poke(DATA, &hex::decode(code).unwrap()[..]);
    let mut cpu = enclave.enter();
    cpu.registers.rip = DATA;
    cpu.raise(nsgx_abi::vector::VC, exit_code, 0)
}

const INTERRUPTED: Exit = Exit { reason: exit::INTERRUPT, vector: 0, ..AEX_UD };

rules! { intercept_of;
    intercepted_cpuid_is_illegal: Err(AEX_UD), (0x72, "0fa2");
    intercepted_vmmcall_is_illegal: Err(AEX_UD), (0x81, "0f01d9");
    intercepted_port_input_is_illegal: Err(AEX_UD), (0x7b, "66ed");
    an_intercept_of_a_legal_instruction_is_an_interrupt: Err(INTERRUPTED), (0x70, "9c");
    an_intercept_that_names_another_instruction_is_an_interrupt: Err(INTERRUPTED), (0x72, "0f31");
    a_jump_is_not_port_input: Err(INTERRUPTED), (0x7b, "ebfe");
}

#[test]
fn an_enclu_that_ends_the_lower_half_is_not_resumed_beyond_it() {
    let (base, last) = (NON_CANONICAL - SIZE, NON_CANONICAL - PAGE);
    let mut enclave = Enclave::create(&World::new(), Plan::new(|plan| plan.secs.base = base));
    let mut code = [0; PAGE_SIZE];
    code[PAGE_SIZE - 3..].copy_from_slice(&enclu::OPCODE);
    enclave.add(last, PT_REG | RWX, &code, 0);
    enclave.add(base, PT_TCS, &Tcs { ossa: PAGE, nssa: 1, ..Tcs::default() }, 0);
    enclave.add(base + PAGE, PT_REG | R | W, &(), 0);
    enclave.init();
    let mut cpu = enclave.enter_at(base);
    cpu.load(enclu::EREPORT, [last; 3]);
    cpu.registers.rip = NON_CANONICAL - 3;
    assert_eq!(cpu.raise(6, 0, 0), Err(AEX_GP));
}
