use nsgx_abi::paging::{ACCESSED, DIRTY, LARGE};

use super::*;
use crate::cpu::linear::Unwritable;
use crate::cpu::state::CR4_PSE;
use crate::nested::{GuestAccess, Touch};
use crate::rmp::Violation;

fn found(guest: &Guest, linear: u64) -> Option<(u64, bool)> {
    guest.linear().translate(linear).map(|to| (to.gpa, to.private))
}

fn refused(gpa: u64, private: bool, touch: Touch) -> Result<(), Fault> {
    Err(Fault::Nested(GuestAccess { gpa, private, touch }))
}

#[test]
fn long_mode_has_three_page_sizes_and_a_c_bit() {
    let guest = Guest::new();
    guest.ram.put(ROOT + 2 * PAGE + 8, (0x60_0000 | PRESENT | LARGE).as_bytes());
    guest.ram.put(ROOT + PAGE + 8, (0xc000_0000 | OPEN | LARGE).as_bytes());
    assert_eq!(found(&guest, DATA + 5), Some((FRAME + 5, true)));
    assert_eq!(found(&guest, 0x21_2345), Some((0x61_2345, false)));
    assert_eq!(found(&guest, 0x4123_4567), Some((0xc123_4567, true)));
    assert_eq!(found(&guest, DATA + PAGE), None);
    guest.ram.put(ROOT, (1 << 40 | OPEN).as_bytes());
    assert_eq!(found(&guest, DATA), None, "a table where there is no memory");
}

#[test]
fn without_room_for_the_c_bit_every_page_is_private() {
    let mut guest = Guest::new();
    (guest.state.efer, guest.state.cr4, guest.state.cr3) = (0, 0, 0x5000);
    guest.ram.put(0x5000, [0, 0x6003_u32, 0x80_0083].as_bytes());
    guest.ram.put(0x6000, [0x7003_u32, 0x9003].as_bytes());
    assert_eq!(found(&guest, 0x40_0001), Some((0x7001, true)));
    assert_eq!(found(&guest, 0x40_1001), Some((0x9001, true)));
    assert_eq!(found(&guest, 0x81_0000), None, "LARGE means nothing without PSE");
    guest.state.cr4 = CR4_PSE;
    assert_eq!(found(&guest, 0x81_0000), Some((0x81_0000, true)));
    guest.state.cr0 = CR0_PE;
    assert_eq!(found(&guest, 0x1234), Some((0x1234, true)));
}

#[test]
fn the_top_table_of_pae_has_no_rights() {
    let mut guest = Guest::new();
    (guest.state.efer, guest.state.cr3) = (0, 0x5020);
    guest.ram.put(0x5020, ((ROOT + 2 * PAGE) | PRESENT).as_bytes());
    assert_eq!(guest.linear().write_system(DATA, &[1]), Ok(()));
}

#[test]
fn an_access_follows_each_of_its_pages_and_marks_them() {
    let guest = Guest::new();
    guest.map(DATA + PAGE, 0xa000 | OPEN);
    let marks = || [DATA, DATA + PAGE].map(|at| guest.ram.get::<u64>(Guest::slot(at)) & 0x60);
    guest.ram.put(0xa000, &[7, 8]);
    let mut bytes = [9; 4];
    guest.linear().read_user(DATA + PAGE - 2, &mut bytes).unwrap();
    assert_eq!((bytes, marks()), ([0, 0, 7, 8], [ACCESSED; 2]));
    guest.linear().write_user(DATA + PAGE - 1, &[1, 2]).unwrap();
    assert_eq!([FRAME + PAGE - 1, 0xa000].map(|gpa| guest.ram.get::<u8>(gpa)), [1, 2]);
    assert_eq!(marks(), [ACCESSED | DIRTY; 2]);
}

#[test]
fn an_access_that_runs_off_its_page_is_never_short() {
    let (guest, last) = (Guest::new(), DATA + PAGE - 1);
    assert_eq!(guest.linear().read_user(last, &mut [0; 2]), page_fault(DATA + PAGE, 4));
    assert_eq!(guest.linear().write_user(last, &[0; 2]), page_fault(DATA + PAGE, 6));
    assert_eq!(guest.linear().read_system(last, &mut [0; 2]), None);
    assert_eq!(guest.linear().write_system(last, &[0; 2]), Err(Unwritable::NotMapped));
}

#[test]
fn ring_3_needs_its_rights_at_every_level() {
    for slot in [ROOT, ROOT + PAGE, ROOT + 2 * PAGE, Guest::slot(DATA)] {
        let guest = Guest::new();
        let entry = guest.ram.get::<u64>(slot);
        guest.ram.put(slot, (entry & !WRITABLE).as_bytes());
        assert_eq!(guest.linear().read_user(DATA, &mut [0]), Ok(()));
        assert_eq!(guest.linear().write_user(DATA, &[0]), page_fault(DATA, 7));
        guest.ram.put(slot, (entry & !USER).as_bytes());
        assert_eq!(guest.linear().read_user(DATA, &mut [0]), page_fault(DATA, 5));
    }
}

#[test]
fn an_address_that_is_not_canonical_is_no_alias() {
    let mut guest = Guest::new();
    assert_eq!(guest.linear().read_user(1 << 48 | DATA, &mut [0]), Err(Fault::GeneralProtection));
    guest.state.rip = 1 << 48 | DATA;
    assert_eq!(guest.linear().code().byte(0), Err(Fault::GeneralProtection));
}

#[test]
fn the_rmp_checks_what_the_emulator_reads_and_writes_for_ring_3() {
    let mut guest = Guest::new();
    guest.ram.set_rights(FRAME, rmp::READ);
    assert_eq!(guest.linear().read_user(DATA, &mut [0]), Ok(()));
    assert_eq!(guest.linear().write_user(DATA, &[1]), refused(FRAME, true, Touch::Write));
    let rule = Violation::Permission { vmsa: false };
    assert_eq!(guest.linear().write_system(DATA, &[1]), Err(Unwritable::Rmp(FRAME, rule)));
    assert_eq!(guest.ram.get::<u8>(FRAME), 0);
    guest.ram.set_rights(FRAME, 0);
    assert_eq!(guest.linear().read_user(DATA, &mut [0]), refused(FRAME, true, Touch::Read));
    guest.map(DATA, 0xa000 | OPEN & !C_BIT);
    assert_eq!(guest.linear().read_user(DATA, &mut [0]), refused(0xa000, false, Touch::Read));
    guest.map(DATA, 1 << 32 | OPEN);
    assert_eq!(guest.linear().read_user(DATA, &mut [0]), refused(1 << 32, true, Touch::Read));
}

#[test]
fn an_entry_is_marked_only_if_the_rmp_allows_and_it_has_not_changed() {
    let mut guest = Guest::new();
    guest.ram.is_racing.set(true);
    assert_eq!(guest.linear().write_user(DATA, &[1]), Err(Fault::Raced));
    guest.ram.is_racing.set(false);
    guest.ram.set_rights(LAST_TABLE, rmp::READ);
    assert_eq!(
        guest.linear().write_user(DATA, &[1]),
        refused(Guest::slot(DATA), true, Touch::Walk)
    );
    assert_eq!((guest.ram.get(Guest::slot(DATA)), guest.ram.get(FRAME)), (FRAME | OPEN, 0_u8));
}

#[test]
fn an_instruction_may_span_two_pages_at_any_alignment() {
    let mut guest = Guest::new();
    guest.map(DATA + PAGE, 0xa000 | OPEN);
    let bytes: Vec<u8> = (1..=40).collect();
    guest.linear().write_user(DATA + PAGE - 20, &bytes).unwrap();
    for start in 0..20 {
        guest.state.rip = DATA + PAGE - 20 + start as u64;
        let code = guest.linear().code();
        assert!((0..Code::SIZE).all(|index| code.byte(index) == Ok(bytes[start + index])));
    }
}
