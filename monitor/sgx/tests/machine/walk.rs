//! Invariant 3: what an enclave can reach, by the EPCM and by the application's page table.

use std::sync::atomic::Ordering::SeqCst;

use crate::model::pte::*;
use crate::model::*;

/// Aligned to 1 GiB, and under other tables than the enclave.
const FAR: u64 = 0x1000_4000_0000;

/// Tries a read, a write and a fetch, each on a new thread.
fn outcomes(enclave: &Enclave, space: &Space, address: u64) -> [Result<(), Exit>; 3] {
    let mut cpu = Cpu::new(space, enclave.secs);
    [READ, WRITE, FETCH].map(|access| {
        cpu.eenter(TCS).unwrap();
        let outcome = cpu.access(access, address).map(drop);
        if outcome.is_err() {
            cpu.eresume(TCS).unwrap();
        }
        cpu.eexit();
        outcome
    })
}

fn inside(address: u64) -> [Result<(), Exit>; 3] {
    let enclave = Enclave::launch();
    outcomes(&enclave, &enclave.space, address)
}

fn all(fault: fn(u64, u64) -> Exit, address: u64) -> [Result<(), Exit>; 3] {
    [READ, WRITE, FETCH].map(|access| Err(fault(access, address)))
}

rules! { inside;
    code_is_not_writable: [Ok(()), Err(refused(WRITE, CODE)), Ok(())], CODE;
    data_is_not_executable: [Ok(()), Ok(()), Err(refused(FETCH, HEAP))], HEAP;
    a_page_without_rights_is_out_of_reach: all(refused, NO_RIGHTS), NO_RIGHTS;
    a_tcs_is_out_of_reach: all(refused, TCS), TCS;
    a_blocked_page_is_out_of_reach: all(refused, BLOCKED_PAGE), BLOCKED_PAGE;
    a_pending_page_is_out_of_reach: all(refused, PENDING_PAGE), PENDING_PAGE;
    a_trimmed_page_is_out_of_reach: all(refused, TRIMMED_PAGE), TRIMMED_PAGE;
    guest_memory_mapped_into_elrange_is_out_of_reach: all(refused, HOLE), HOLE;
    an_unmapped_page_is_an_ordinary_fault: all(absent, UNMAPPED), UNMAPPED;
}

/// A page that the EPCM gives all rights, with bits of its page table entry inverted.
fn mapped_with(bits: u64) -> [Result<(), Exit>; 3] {
    let mut enclave = Enclave::build();
    enclave.add(HOLE, PT_REG | RWX, &(), 0);
    enclave.init();
    enclave.space.flip(HOLE, 1, bits);
    outcomes(&enclave, &enclave.space, HOLE)
}

rules! { mapped_with;
    an_epc_page_ignores_the_frame_in_its_entry: [Ok(()); 3], NOT_GUEST.0 | PRIVATE;
    an_epc_page_must_be_present: all(absent, HOLE), PRESENT;
    an_epc_page_must_be_a_user_page: all(forbidden, HOLE), USER;
    an_epc_page_obeys_a_read_only_entry: [Ok(()), Err(forbidden(WRITE, HOLE)), Ok(())], WRITABLE;
    an_epc_page_obeys_a_no_execute_entry: [Ok(()), Ok(()), Err(forbidden(FETCH, HOLE))], NO_EXECUTE;
}

#[test]
fn an_execute_only_page_is_neither_read_nor_run() {
    let mut enclave = Enclave::build();
    enclave.add(HOLE, PT_REG | X, &(), 0);
    enclave.init();
    assert_eq!(outcomes(&enclave, &enclave.space, HOLE), all(refused, HOLE));
}

#[test]
fn enclaves_at_one_address_reach_only_their_own_pages() {
    let enclave = Enclave::launch();
    let mut other = enclave.neighbour();
    other.augment(HOLE);
    assert_eq!(other.enter().eaccept(HOLE, PT_REG | R | W | PENDING), Ok(0));
    let mut cpu = Cpu::new(&other.space, enclave.secs);
    cpu.eenter(TCS).unwrap();
    assert_eq!(cpu.access(READ, HEAP), Ok(Target::Epc(enclave.page(HEAP))));
    assert_eq!(cpu.access(READ, HOLE), Err(refused(READ, HOLE)));
}

/// Reads and writes a page of the application after a change to the entry at each of `levels`, with
/// four levels and with five. The outcome must be the same for all.
fn outside((levels, change): (&[u32], fn(u64) -> u64)) -> [Result<(), Exit>; 2] {
    let enclave = Enclave::launch();
    let mut seen = Vec::new();
    for depth in [4, 5] {
        for &level in levels.iter().filter(|&&level| level <= depth) {
            for access in [READ, WRITE] {
                let space = enclave.new_space(depth);
                space.map(FAR);
                let mut cpu = Cpu::new(&space, enclave.secs);
                cpu.eenter(TCS).unwrap();
                // Only now, because the top entry of five covers the enclave too.
                space.set(FAR, level, change(space.entry(FAR, level)));
                seen.push(cpu.access(access, FAR).map(drop));
                if cpu.is_inside() {
                    cpu.interrupt();
                }
                let mut cpu = enclave.cpu();
                cpu.eresume(TCS).unwrap();
                cpu.eexit();
            }
        }
    }
    assert!(seen.chunks(2).all(|pair| pair == &seen[..2]), "{seen:x?}");
    [seen[0], seen[1]]
}

fn both(fault: fn(u64, u64) -> Exit) -> [Result<(), Exit>; 2] {
    [READ, WRITE].map(|access| Err(fault(access, FAR)))
}

const ANY: &[u32] = &[1, 2, 3, 4, 5];

rules! { outside;
    the_applications_memory_is_in_reach: [Ok(()); 2], (ANY, |entry| entry);
    every_level_must_be_present: both(absent), (ANY, |entry| entry & !PRESENT);
    every_level_must_allow_user_mode: both(forbidden), (ANY, |entry| entry & !USER);
    every_level_must_allow_a_write: [Ok(()), Err(forbidden(WRITE, FAR))], (ANY, |entry| entry & !WRITABLE);
    every_table_and_the_page_must_be_the_guests: both(refused), (ANY, |_| NOT_GUEST.0 | ALL);
    a_page_shared_with_the_host_is_out_of_reach: both(refused), (&[1], |entry| entry & !PRIVATE);
    tables_are_private_whatever_their_c_bit: [Ok(()); 2], (&ANY[1..], |entry| entry & !PRIVATE);
    the_top_levels_have_no_large_pages: both(refused), (&[4, 5], |entry| entry | LARGE);
    bit_7_of_the_last_level_is_no_page_size: [Ok(()); 2], (&[1], |entry| entry | LARGE);
    protection_keys_and_software_bits_are_ignored: [Ok(()); 2], (ANY, |entry| entry | 0x7ff << 52 | 0xe00);
}

#[test]
fn every_level_must_allow_a_fetch() {
    for level in 1..=5 {
        let enclave = Enclave::launch();
        let space = enclave.new_space(5);
        space.flip(CODE, level, NO_EXECUTE);
        let mut cpu = Cpu::new(&space, enclave.secs);
        cpu.eenter(TCS).unwrap();
        cpu.access(READ, CODE).unwrap();
        assert_eq!(cpu.access(FETCH, CODE), Err(forbidden(FETCH, CODE)));
    }
}

#[test]
fn nothing_outside_elrange_is_executable() {
    assert_eq!(inside(OUTSIDE), [Ok(()), Ok(()), Err(AEX_GP)]);
}

#[test]
fn the_root_table_must_be_the_guests() {
    let mut cpu = Enclave::launch().cpu();
    cpu.thread.page_table = NOT_GUEST;
    assert_eq!(cpu.eenter(TCS), Err(on_entry(refused(WRITE, TCS))));
}

#[test]
fn the_upper_half_is_out_of_reach_whatever_its_entries_say() {
    let enclave = Enclave::launch();
    let address = 0xffff_8000_0000_0000;
    enclave.space.map(address);
    assert_eq!(enclave.enter().access(READ, address), Err(absent(READ, address)));
}

#[test]
fn with_five_levels_the_application_may_live_above_47_bits() {
    let enclave = Enclave::launch();
    let mut cpu = Cpu::new(&enclave.new_space(5), enclave.secs);
    cpu.load(enclu::EENTER, [TCS, 1 << 55, 0]);
    cpu.enter().unwrap();
    assert_eq!(cpu.enclu(enclu::EEXIT, [1 << 55, 0, 0]), Err(Exit::default()));
    cpu.load(enclu::EENTER, [TCS, 1 << 56, 0]);
    assert_eq!(cpu.enter(), Err(on_entry(AEX_GP)));
}

#[test]
fn a_large_page_gives_the_frame_within_it() {
    const PAT: u64 = 1 << 12;
    for (level, offset) in [(2, 0x1f_e000), (3, 0x3fe0_2000)] {
        let enclave = Enclave::launch_in(&World::with_ram(2 << 30, |_| ()), |_| ());
        let frame = enclave.world.validate(Gpa((1 << 30) + offset));
        enclave.space.set(FAR, level, 1 << 30 | PAT | LARGE | ALL);
        assert_eq!(enclave.enter().access(WRITE, FAR + offset + 5), Ok(Target::Guest(frame)));
        assert_eq!(enclave.space.entry(FAR, level) & DIRTY, DIRTY);
    }
}

#[test]
fn a_walk_sets_accessed_at_every_level_and_dirty_at_the_first_write() {
    let enclave = Enclave::launch();
    enclave.space.map(FAR);
    let mut cpu = enclave.enter();
    for address in [FAR, HEAP] {
        let marks =
            || [1, 2, 3, 4].map(|level| enclave.space.entry(address, level) & (ACCESSED | DIRTY));
        cpu.access(READ, address).unwrap();
        assert_eq!(marks(), [ACCESSED; 4]);
        cpu.access(WRITE, address).unwrap();
        assert_eq!(marks(), [ACCESSED | DIRTY, ACCESSED, ACCESSED, ACCESSED]);
    }
}

#[test]
fn a_dirty_page_that_became_read_only_is_not_written() {
    let enclave = Enclave::launch();
    enclave.space.flip(OUTSIDE, 1, DIRTY | WRITABLE);
    assert_eq!(outcomes(&enclave, &enclave.space, OUTSIDE)[1], Err(forbidden(WRITE, OUTSIDE)));
}

#[test]
fn a_dirty_entry_does_not_make_a_read_only_epc_page_writable() {
    let enclave = Enclave::launch();
    enclave.space.flip(READ_ONLY, 1, DIRTY);
    assert_eq!(outcomes(&enclave, &enclave.space, READ_ONLY)[1], Err(refused(WRITE, READ_ONLY)));
}

#[test]
fn an_entry_that_changes_during_the_walk_is_an_ordinary_fault() {
    let enclave = Enclave::launch();
    let mut cpu = enclave.enter();
    enclave.world.entries_race.store(true, SeqCst);
    assert_eq!(cpu.access(WRITE, OUTSIDE), Err(absent(WRITE, OUTSIDE)));
}

#[test]
fn a_page_that_was_lent_to_the_epc_is_no_longer_the_applications() {
    let enclave = Enclave::launch();
    let data = enclave.space.map(FAR);
    enclave.world.must(Op { leaf: leaf::LEND, page: UNBACKED, data, ..Op::default() });
    assert_eq!(enclave.enter().access(READ, FAR), Err(refused(READ, FAR)));
}
