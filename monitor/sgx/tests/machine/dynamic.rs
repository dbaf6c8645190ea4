//! SGX2: EAUG, EMODPR, EMODT, EACCEPT, EACCEPTCOPY and EMODPE, with DISCARD. `operands.rs` has the
//! checks of their memory operands.

use crate::model::error::*;
use crate::model::*;

const ADDED: u64 = PT_REG | R | W | PENDING;
const MISMATCH: Result<u64, Exit> = Ok(PAGE_ATTRIBUTES_MISMATCH as u64);

fn check(op: impl FnOnce(&Enclave) -> Op, change: impl FnOnce(&Enclave, &mut Op)) -> u32 {
    let enclave = Enclave::launch();
    let mut op = op(&enclave);
    change(&enclave, &mut op);
    enclave.world.attempt(op)
}

fn uninitialized(enclave: &Enclave) -> Enclave {
    Enclave::build_in(&enclave.world, |_| ())
}

fn eaug(change: impl FnOnce(&Enclave, &mut Op)) -> u32 {
    check(|enclave| enclave.eaug(HOLE), change)
}

rules! { eaug;
    eaug_takes_a_free_page: OK, |_, _| ();
    eaug_refuses_page_outside_the_epc: PF, |_, op| op.page = NOT_EPC;
    eaug_refuses_unbacked_page: PF, |_, op| op.page = UNBACKED;
    eaug_refuses_unaligned_address: GP, |_, op| op.address.0 += 8;
    eaug_refuses_secs_outside_the_epc: PF, |_, op| op.secs = NOT_EPC;
    eaug_refuses_valid_page: PF, |it, op| op.page = it.page(HEAP);
    eaug_refuses_invalid_secs: PF, |it, op| op.secs = it.world.free_page();
    eaug_refuses_secs_of_another_type: PF, |it, op| op.secs = it.page(HEAP);
    eaug_refuses_uninitialized_enclave: GP, |it, op| op.secs = uninitialized(it).secs;
    eaug_refuses_page_below_elrange: GP, |_, op| op.address = Gva(BASE - PAGE);
    eaug_refuses_page_above_elrange: GP, |_, op| op.address = Gva(BASE + SIZE);
    eaug_refuses_address_that_has_a_page: GP, |_, op| op.address = Gva(HEAP);
}

#[test]
fn eaug_zeroes_a_page_that_another_enclave_used() {
    let enclave = Enclave::launch();
    let other = enclave.neighbour();
    other.must(leaf::EREMOVE, HEAP, 0);
    enclave.world.must(Op { page: other.page(HEAP), ..enclave.eaug(HOLE) });
    let mut cpu = enclave.enter();
    assert_eq!(cpu.eaccept(HOLE, ADDED), Ok(0));
    assert_eq!(cpu.read(HOLE), Ok([0u8; PAGE_SIZE]));
}

fn emodpr(change: impl FnOnce(&Enclave, &mut Op)) -> u32 {
    check(|enclave| enclave.op(leaf::EMODPR, HEAP, R), change)
}

rules! { emodpr;
    emodpr_takes_a_regular_page: OK, |_, _| ();
    emodpr_takes_a_blocked_page: OK, |it, op| op.page = it.page(BLOCKED_PAGE);
    emodpr_refuses_page_outside_the_epc: PF, |_, op| op.page = NOT_EPC;
    emodpr_refuses_reserved_secinfo_bit: GP, |_, op| op.flags |= 1 << 7;
    emodpr_refuses_write_without_read: GP, |_, op| op.flags = W;
    emodpr_refuses_invalid_page: PF, |it, op| op.page = it.world.free_page();
    emodpr_refuses_pending_page: PAGE_NOT_MODIFIABLE, |it, op| op.page = it.page(PENDING_PAGE);
    emodpr_refuses_modified_page: PAGE_NOT_MODIFIABLE, |it, op| op.page = it.page(TRIMMED_PAGE);
    emodpr_refuses_a_tcs: PF, |it, op| op.page = it.page(TCS);
    emodpr_refuses_a_secs: PF, |it, op| op.page = it.secs;
    emodpr_refuses_uninitialized_enclave: GP, |it, op| op.page = uninitialized(it).page(HEAP);
}

#[test]
fn emodpr_only_takes_rights_away() {
    let mut enclave = Enclave::launch();
    enclave.must(leaf::EMODPR, HEAP, PT_TCS | R | X | PENDING);
    assert_eq!(enclave.flags(HEAP), PT_REG | R | PR);
}

#[test]
fn emodpr_and_emodt_leave_a_page_blocked() {
    let enclave = Enclave::launch();
    for (leaf, flags) in [(leaf::EMODPR, R), (leaf::EMODT, PT_TRIM)] {
        enclave.must(leaf, BLOCKED_PAGE, flags);
        assert_eq!(enclave.world.run(enclave.op(leaf::EBLOCK, BLOCKED_PAGE, 0)), BLKSTATE);
    }
}

fn emodt(change: impl FnOnce(&Enclave, &mut Op)) -> u32 {
    check(|enclave| enclave.op(leaf::EMODT, HEAP, PT_TRIM), change)
}

rules! { emodt;
    emodt_trims_a_regular_page: OK, |_, _| ();
    emodt_trims_a_tcs: OK, |it, op| op.page = it.page(TCS);
    emodt_makes_a_tcs_of_a_regular_page: OK, |_, op| op.flags = PT_TCS;
    emodt_refuses_page_outside_the_epc: PF, |_, op| op.page = NOT_EPC;
    emodt_refuses_reserved_secinfo_bit: GP, |_, op| op.flags |= 1 << 63;
    emodt_refuses_type_regular: GP, |_, op| op.flags = PT_REG;
    emodt_refuses_type_secs: GP, |_, op| op.flags = PT_SECS;
    emodt_refuses_type_va: GP, |_, op| op.flags = PT_VA;
    emodt_refuses_invalid_page: PF, |it, op| op.page = it.world.free_page();
    emodt_refuses_tcs_to_tcs: PF, |it, op| *op = it.op(leaf::EMODT, TCS, PT_TCS);
    emodt_refuses_trimmed_page: PF, |it, op| op.page = it.page(TRIMMED_PAGE);
    emodt_refuses_a_secs: PF, |it, op| op.page = it.secs;
    emodt_refuses_pending_page: PAGE_NOT_MODIFIABLE, |it, op| op.page = it.page(PENDING_PAGE);
    emodt_refuses_modified_page: PAGE_NOT_MODIFIABLE, |it, _| it.must(leaf::EMODT, HEAP, PT_TCS);
    emodt_refuses_uninitialized_enclave: GP, |it, op| op.page = uninitialized(it).page(HEAP);
}

#[test]
fn emodt_clears_rights_and_pr() {
    let mut enclave = Enclave::launch();
    enclave.must(leaf::EMODPR, HEAP, R);
    enclave.must(leaf::EMODT, HEAP, PT_TCS | RWX);
    assert_eq!(enclave.flags(HEAP), PT_TCS | MODIFIED);
}

fn eaccept((address, flags): (u64, u64)) -> Result<u64, Exit> {
    Enclave::launch().enter().eaccept(address, flags)
}

rules! { eaccept;
    eaccept_takes_an_added_page: Ok(0), (PENDING_PAGE, ADDED);
    eaccept_takes_a_trimmed_page: Ok(0), (TRIMMED_PAGE, PT_TRIM | MODIFIED);
    eaccept_does_not_compare_pr: Ok(0), (HEAP, PT_REG | R | W | PR);
    eaccept_refuses_regular_page_with_no_change: Err(AEX_GP), (HEAP, PT_REG | R | W);
    eaccept_refuses_regular_page_as_modified: Err(AEX_GP), (PENDING_PAGE, ADDED | MODIFIED);
    eaccept_refuses_trim_that_is_not_modified: Err(AEX_GP), (TRIMMED_PAGE, PT_TRIM);
    eaccept_refuses_trim_with_pr: Err(AEX_GP), (TRIMMED_PAGE, PT_TRIM | MODIFIED | PR);
    eaccept_refuses_tcs_with_pending: Err(AEX_GP), (TCS_2, PT_TCS | MODIFIED | PENDING);
    eaccept_refuses_other_types: Err(AEX_GP), (PENDING_PAGE, PT_VA | MODIFIED);
    eaccept_refuses_blocked_page: Err(refused(READ, BLOCKED_PAGE)), (BLOCKED_PAGE, ADDED);
    eaccept_compares_pending: MISMATCH, (HEAP, ADDED);
    eaccept_compares_modified: MISMATCH, (TCS_2, PT_TCS | MODIFIED);
    eaccept_compares_r: MISMATCH, (PENDING_PAGE, ADDED & !R);
    eaccept_compares_w: MISMATCH, (PENDING_PAGE, ADDED & !W);
    eaccept_compares_x: MISMATCH, (PENDING_PAGE, ADDED | X);
    eaccept_compares_the_type: MISMATCH, (TRIMMED_PAGE, PT_TCS | MODIFIED);
}

#[test]
fn eaccept_refuses_a_change_that_no_etrack_followed() {
    let enclave = Enclave::launch();
    enclave.must(leaf::EMODPR, HEAP, R);
    assert_eq!(enclave.enter().eaccept(HEAP, PT_REG | R | PR), Ok(NOT_TRACKED.into()));
}

#[test]
fn eaccept_clears_pending_modified_and_pr() {
    let mut enclave = Enclave::launch();
    enclave.must(leaf::EMODPR, HEAP, R);
    enclave.track();
    for (address, flags, state) in [
        (PENDING_PAGE, PT_REG | R | W, PENDING),
        (TRIMMED_PAGE, PT_TRIM, MODIFIED),
        (HEAP, PT_REG | R, PR),
    ] {
        let mut cpu = enclave.enter();
        assert_eq!(cpu.eaccept(address, flags | state), Ok(0));
        cpu.eexit();
        assert_eq!(enclave.flags(address), flags);
    }
}

#[test]
fn eaccept_reports_in_zf_and_clears_the_other_status_flags() {
    let mut cpu = Enclave::launch().enter();
    for zf in [0, flag::ZF] {
        cpu.registers.rflags |= flag::STATUS | flag::DF;
        cpu.eaccept(PENDING_PAGE, ADDED).unwrap();
        assert_eq!(cpu.registers.rflags, 0x202 | flag::DF | zf);
    }
}

/// Accepts a new TCS, and enters through it.
fn new_tcs(change: impl FnOnce(&mut Tcs, &mut u8)) -> Result<(), Exit> {
    let enclave = Enclave::launch();
    let (mut tcs, mut last_byte) = (tcs_with_frames_at(SSA_2), 0);
    change(&mut tcs, &mut last_byte);
    enclave.poke(READ_ONLY, &tcs);
    enclave.poke(READ_ONLY + PAGE - 1, &last_byte);
    enclave.must(leaf::EMODT, READ_ONLY, PT_TCS);
    enclave.track();
    assert_eq!(enclave.enter().eaccept(READ_ONLY, PT_TCS | MODIFIED)?, 0);
    enclave.cpu().eenter(READ_ONLY)
}

rules! { new_tcs;
    eaccept_takes_a_fresh_tcs: Ok(()), |_, _| ();
    eaccept_refuses_tcs_with_reserved_bytes: Err(AEX_GP), |_, last_byte| *last_byte = 1;
    eaccept_refuses_tcs_with_dbgoptin: Err(AEX_GP), |tcs, _| tcs.flags = tcs_flag::DBGOPTIN;
    eaccept_refuses_tcs_with_no_free_frame: Err(AEX_GP), |tcs, _| tcs.cssa = tcs.nssa;
    eaccept_refuses_tcs_with_an_aep: Err(AEX_GP), |tcs, _| tcs.aep = 1;
    eaccept_refuses_tcs_with_a_state: Err(AEX_GP), |tcs, _| tcs.state = 1;
}

fn eacceptcopy((address, flags): (u64, u64)) -> Result<u64, Exit> {
    Enclave::launch().enter().with_secinfo(enclu::EACCEPTCOPY, flags, address, HEAP)
}

rules! { eacceptcopy;
    eacceptcopy_takes_an_added_page: Ok(0), (PENDING_PAGE, PT_REG | R);
    eacceptcopy_refuses_write_without_read: Err(AEX_GP), (PENDING_PAGE, PT_REG | W);
    eacceptcopy_refuses_other_types: Err(AEX_GP), (PENDING_PAGE, PT_TCS);
    eacceptcopy_refuses_page_that_is_not_pending: MISMATCH, (SSA_2, PT_REG | R);
    eacceptcopy_refuses_modified_page: MISMATCH, (TRIMMED_PAGE, PT_REG | R);
    eacceptcopy_refuses_a_tcs: MISMATCH, (TCS_2, PT_REG | R);
}

#[test]
fn eacceptcopy_refuses_blocked_page() {
    let enclave = Enclave::launch();
    enclave.must(leaf::EBLOCK, PENDING_PAGE, 0);
    let mut cpu = enclave.enter();
    assert_eq!(cpu.with_secinfo(enclu::EACCEPTCOPY, PT_REG | R, PENDING_PAGE, HEAP), MISMATCH);
}

#[test]
fn eacceptcopy_copies_the_page_and_sets_only_its_rights() {
    let mut enclave = Enclave::launch();
    let mut cpu = enclave.enter();
    let flags = PT_REG | R | X;
    assert_eq!(cpu.with_secinfo(enclu::EACCEPTCOPY, flags | MODIFIED, PENDING_PAGE, HEAP), Ok(0));
    assert_eq!(cpu.read(PENDING_PAGE), Ok([HEAP_BYTE; PAGE_SIZE]));
    cpu.eexit();
    assert_eq!(enclave.flags(PENDING_PAGE), flags);
}

/// The page's flags afterwards.
fn emodpe((address, flags): (u64, u64)) -> Result<u64, Exit> {
    let mut enclave = Enclave::launch();
    let mut cpu = enclave.enter();
    assert_eq!(cpu.with_secinfo(enclu::EMODPE, flags, address, 0)?, enclu::EMODPE.into());
    cpu.eexit();
    Ok(enclave.flags(address))
}

rules! { emodpe;
    emodpe_adds_rights: Ok(PT_REG | RWX), (HEAP, X);
    emodpe_changes_nothing_but_rights: Ok(PT_REG | R), (NO_RIGHTS, PT_TCS | R | PENDING);
    emodpe_takes_write_for_a_readable_page: Ok(PT_REG | R | W), (READ_ONLY, W);
    emodpe_refuses_write_without_read: Err(AEX_GP), (NO_RIGHTS, W);
    emodpe_refuses_pending_page: Err(refused(READ, PENDING_PAGE)), (PENDING_PAGE, X);
    emodpe_refuses_modified_page: Err(refused(READ, TRIMMED_PAGE)), (TRIMMED_PAGE, R);
    emodpe_refuses_blocked_page: Err(refused(READ, BLOCKED_PAGE)), (BLOCKED_PAGE, X);
    emodpe_refuses_a_tcs: Err(refused(READ, TCS_2)), (TCS_2, R);
}

#[test]
fn emodpe_takes_effect_without_an_exit() {
    let mut cpu = Enclave::launch().enter();
    cpu.access(READ, READ_ONLY).unwrap();
    cpu.with_secinfo(enclu::EMODPE, W, READ_ONLY, 0).unwrap();
    assert_eq!(cpu.write(READ_ONLY, &1u8), Ok(()));
}

fn discard(change: impl FnOnce(&Enclave, &mut Op)) -> u32 {
    check(|enclave| enclave.op(leaf::DISCARD, PENDING_PAGE, 0), change)
}

rules! { discard;
    discard_refuses_page_outside_the_epc: PF, |_, op| op.page = NOT_EPC;
    discard_refuses_unbacked_page: PF, |_, op| op.page = UNBACKED;
    discard_refuses_invalid_page: PF, |it, op| op.page = it.world.free_page();
    discard_refuses_a_secs: PF, |it, op| op.page = it.secs;
    discard_refuses_a_version_array: PF, |it, op| op.page = it.world.version_array();
    discard_refuses_a_trim_that_is_not_accepted: PAGE_NOT_MODIFIABLE, |it, op| op.page = it.page(TRIMMED_PAGE);
}

/// Whether DISCARD removes a page while a thread is inside, which has accepted it with these flags.
fn discarded((address, accepted): (u64, Option<u64>)) -> bool {
    let enclave = Enclave::launch();
    let (world, mut cpu) = (&enclave.world, enclave.enter());
    if let Some(flags) = accepted {
        assert_eq!(cpu.eaccept(address, flags), Ok(0));
    }
    let before = world.machine.valid_pages();
    let value = world.must(Op { value: 7, ..enclave.op(leaf::DISCARD, address, 0) }).value;
    assert_eq!(u64::from(before - world.machine.valid_pages()), value);
    assert_eq!(world.run(enclave.eaug(address)), if value == 1 { OK } else { GP });
    value == 1
}

rules! { discarded;
    discard_removes_a_pending_page: true, (PENDING_PAGE, None);
    discard_removes_an_accepted_trim: true, (TRIMMED_PAGE, Some(PT_TRIM | MODIFIED));
    discard_keeps_an_accepted_page: false, (PENDING_PAGE, Some(ADDED));
    discard_keeps_a_regular_page: false, (HEAP, None);
    discard_keeps_a_blocked_page: false, (BLOCKED_PAGE, None);
    discard_keeps_a_tcs: false, (TCS_2, None);
}
