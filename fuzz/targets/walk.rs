//! The walk of the application's page table, against a second walker, with forged tables.

#![no_main]

use libfuzzer_sys::fuzz_target;
use nsgx_monitor_model::sgx::pte::*;
use nsgx_monitor_model::sgx::*;

/// The frame that a user-mode access reaches, if a processor allows it, and the page is private.
fn permitted(space: &Space, address: u64, access: u64) -> Option<Gpa> {
    let needed = PRESENT | USER | if access == WRITE { WRITABLE } else { 0 };
    let mut table = space.root.0;
    for level in (0..space.levels).rev() {
        let size = PAGE << (9 * level);
        let slot = Gpa(table + address / size % 512 * 8);
        let entry =
            space.world.guest(slot, |bytes| u64::read_from_prefix(bytes).unwrap().0).ok()?;
        if entry & needed != needed {
            return None;
        }
        if level == 0 || entry & LARGE != 0 {
            let frame = (entry & FRAME) / size * size + address % size;
            return (level < 3 && entry & PRIVATE != 0).then_some(Gpa(frame).page());
        }
        table = entry & FRAME;
    }
    None
}

const PLACES: [u64; 4] = [OUTSIDE, HEAP, HOLE, 0x1000_4000_0000];

/// A place, a level and an access, the bits to invert in that entry, and another table to point it at.
type Change = (u8, u8, u64, Option<u8>);

fuzz_target!(|input: (bool, Vec<Change>)| {
    let (five_levels, changes) = input;
    let enclave = Enclave::launch();
    let space = enclave.new_space(if five_levels { 5 } else { 4 });
    PLACES.iter().for_each(|&place| _ = space.map(place));
    let slots = PLACES.map(|at| (1..=space.levels).map(|n| space.slot(at, n)).collect::<Vec<_>>());
    let all = slots.concat();
    let mut cpu = Cpu::new(&space, enclave.secs);
    for (place, level, bits, table) in changes {
        let place = usize::from(place) % PLACES.len();
        let (address, slots) = (PLACES[place], &slots[place]);
        // The thread enters first, since the change may also hide its TCS.
        if !cpu.is_inside() && cpu.eresume(TCS).or_else(|_| cpu.eenter(TCS)).is_err() {
            return;
        }
        space.world.edit(slots[usize::from(level) % slots.len()], |entry: &mut u64| {
            if let Some(table) = table {
                *entry = *entry & !FRAME | all[usize::from(table) % all.len()].page().0;
            }
            *entry ^= bits;
        });
        space.world.flush(space.root);

        let access = [READ, WRITE, FETCH][usize::from(level) / 8 % 3];
        let frame = permitted(&space, address, access);
        let is_outside = !(BASE..BASE + SIZE).contains(&address);
        let is_the_guests = frame.is_some_and(|frame| space.world.guest(frame, |_| ()).is_ok());
        let wanted = frame.filter(|_| is_outside && is_the_guests && access != FETCH);
        match cpu.access(access, address) {
            Ok(Target::Guest(found)) => assert_eq!(Some(found), wanted),
            Ok(Target::Epc(page)) => assert!(address == HEAP && page == enclave.page(HEAP)),
            Err(_) => assert_eq!(wanted, None),
        }
    }
});
