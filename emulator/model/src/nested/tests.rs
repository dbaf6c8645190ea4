use nsgx_abi::snp::rmp::{self, ALL, EXECUTE_USER, READ, WRITE};

use super::*;
use crate::rmp::{BLOCK, Rmp};

const HOST: u64 = 0x5000;

/// A valid page with these rights for VMPL1, or a shared one.
fn entry(rights: Option<u8>) -> Entry {
    let mut entries = [Entry::default(); BLOCK];
    let mut table = Rmp::new(&mut entries);
    table.launch(0);
    match rights {
        Some(rights) => drop(table.rmpadjust(0, false, 0, rmp::attributes(1, rights)).unwrap()),
        None => table.convert(0, false, true, |_| ()).unwrap(),
    }
    table.entry(0)
}

#[test]
fn a_leaf_gives_no_more_than_the_rmp() {
    let leaf = |vmpl, private, rights| View { vmpl, private }.leaf(entry(rights), HOST);
    assert_eq!(leaf(1, true, Some(ALL)), HOST | OPEN);
    assert_eq!(leaf(1, true, Some(READ)), HOST | MAPPED | NO_EXECUTE);
    assert_eq!(leaf(1, true, Some(READ | EXECUTE_USER)), HOST | MAPPED);
    assert_eq!(leaf(0, true, Some(0)), HOST | OPEN);
    assert_eq!(leaf(1, false, None), HOST | OPEN | NO_EXECUTE);
    let closed =
        [(1, true, Some(WRITE)), (2, true, Some(ALL)), (0, true, None), (0, false, Some(ALL))];
    assert_eq!(closed.map(|(vmpl, private, rights)| leaf(vmpl, private, rights)), [0; 4]);
    assert_eq!(View { vmpl: 0, private: true }.leaf(Entry::default(), HOST), 0, "not validated");
}

#[test]
fn only_a_lost_right_needs_a_shootdown() {
    for less in [0, MAPPED, OPEN | NO_EXECUTE] {
        assert!(takes_a_right(OPEN, less) && !takes_a_right(less, OPEN));
        assert!(!takes_a_right(less, less));
    }
    assert!(takes_a_right(MAPPED, OPEN | NO_EXECUTE));
}

#[test]
fn walks_and_fetches_are_private_without_the_c_bit() {
    let check = |error_code, address, has_c_bit| {
        let access = GuestAccess::of_fault(error_code, address, has_c_bit);
        assert_eq!(access.gpa, HOST);
        access.check(entry(Some(READ | EXECUTE_USER)), 1)
    };
    let refused = Err(Violation::Permission { vmsa: false });
    assert_eq!(check(4, HOST, true), Err(Violation::Private));
    assert_eq!([check(4, HOST | C_BIT, true), check(4, HOST, false)], [Ok(()); 2]);
    assert_eq!(check(6, HOST | C_BIT, true), refused);
    assert_eq!(check(0x14, HOST, true), Ok(()));
    assert_eq!(check(IN_WALK | 4, HOST, true), refused, "a walk may write");
}
