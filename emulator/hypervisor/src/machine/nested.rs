//! The nested page tables that enforce the RMP. A 2 MiB block enters a view when it is first
//! touched through it, and from then on follows the RMP.

use nsgx_abi::paging::{ADDRESS, LARGE, NO_EXECUTE, PRESENT};
use nsgx_abi::snp::C_BIT;
use nsgx_abi::{LARGE_PAGE, PAGE};
use nsgx_snp_model::VMPLS;
use nsgx_snp_model::nested::{OPEN, View, takes_a_right};
use nsgx_snp_model::rmp::{BLOCK, Rmp};

use super::regions::Place;
use crate::qemu::physical::{Heap, Physical};

const VIEWS: usize = 2 * VMPLS;
const HPET: u64 = 0xfed0_0000;

fn number(view: View) -> usize {
    usize::from(view.vmpl) * 2 + usize::from(view.private)
}

/// Replaces an entry, and says whether it took a right away.
fn replace(slot: Physical, new: u64) -> bool {
    let old = slot.read();
    slot.write(new);
    takes_a_right(old, new)
}

/// A VMPL's top tables. Without paging all accesses are private, though they have no C-bit.
#[derive(Clone, Copy)]
pub struct Roots {
    paged: Physical,
    unpaged: Physical,
}

impl Roots {
    pub fn select(self, has_c_bit: bool) -> Physical {
        if has_c_bit { self.paged } else { self.unpaged }
    }
}

pub struct Nested {
    heap: &'static Heap,
    /// Each view's fourth-level table.
    tops: [Physical; VIEWS],
    /// Room for a last-level table for each block in each view.
    tables: Physical,
    /// For each block, the views that it has entered, as bits.
    entered: &'static mut [u8],
}

impl Nested {
    pub fn new(heap: &'static Heap, blocks: usize) -> (Self, [Roots; VMPLS]) {
        let nested = Self {
            heap,
            tops: core::array::from_fn(|_| heap.pages(1)),
            tables: heap.pages((blocks * VIEWS) as u64),
            entered: heap.zeroed(blocks),
        };
        let roots = core::array::from_fn(|vmpl| {
            let [shared, private] = [false, true].map(|private| View { vmpl: vmpl as u8, private });
            let roots = Roots { paged: heap.pages(1), unpaged: heap.pages(1) };
            roots.paged.write(nested.tops[number(shared)].0 | OPEN);
            roots.paged.add((C_BIT >> 48) * 8).write(nested.tops[number(private)].0 | OPEN);
            roots.unpaged.write(nested.tops[number(private)].0 | OPEN);
            if vmpl > 0 {
                // Like the timers' ports, the HPET must answer fast enough to calibrate by.
                let table = heap.pages(1);
                table.add(HPET % LARGE_PAGE / PAGE * 8).write(HPET | OPEN | NO_EXECUTE);
                nested.directory_slot(shared, HPET).write(table.0 | OPEN);
            }
            roots
        });
        (nested, roots)
    }

    fn directory_slot(&self, view: View, gpa: u64) -> Physical {
        let mut table = self.tops[number(view)];
        for shift in [39, 30] {
            let slot = table.add((gpa >> shift & 511) * 8);
            if slot.read::<u64>() == 0 {
                slot.write(self.heap.pages(1).0 | OPEN);
            }
            table = Physical(slot.read::<u64>() & ADDRESS);
        }
        table.add((gpa >> 21 & 511) * 8)
    }

    /// Brings `count` pages of one block up to date in a view, as 4 KiB entries if `split` is set
    /// or the RMP's are. Says whether a right was taken away.
    fn update(&self, rmp: &Rmp<'_>, view: View, place: Place, count: usize, split: bool) -> bool {
        let slot = self.directory_slot(view, place.gpa);
        let old: u64 = slot.read();
        let had_table = old & (PRESENT | LARGE) == PRESENT;
        let host = place.host.0 & !(LARGE_PAGE - 1);
        let (first, offset) = (place.page - place.page % BLOCK, place.page % BLOCK);
        if rmp.entry(first).is_large() && !split {
            let leaf = view.leaf(rmp.entry(first), host);
            return replace(slot, if leaf == 0 { 0 } else { leaf | LARGE }) || had_table;
        }
        let table = self.table(view, place);
        let mut reduced = false;
        for index in if had_table { offset..offset + count } else { 0..BLOCK } {
            let leaf = view.leaf(rmp.entry(first + index), host + index as u64 * PAGE);
            reduced |= replace(table.add(index as u64 * 8), leaf);
        }
        slot.write(table.0 | OPEN);
        if had_table { reduced } else { old != 0 }
    }

    fn table(&self, view: View, place: Place) -> Physical {
        self.tables.add((place.page / BLOCK * VIEWS + number(view)) as u64 * PAGE)
    }

    /// Maps the block of a page that the RMP lets this view reach.
    pub fn enter(&mut self, rmp: &Rmp<'_>, view: View, place: Place) {
        self.entered[place.page / BLOCK] |= 1 << number(view);
        self.update(rmp, view, place, 1, false);
    }

    /// Maps a private page without the C-bit, until its RMP entry next changes. Hardware takes page
    /// walks and instruction fetches as private whatever the bit says.
    pub fn alias(&mut self, rmp: &Rmp<'_>, vmpl: u8, place: Place) {
        let view = View { vmpl, private: false };
        self.entered[place.page / BLOCK] |= 1 << number(view);
        self.update(rmp, view, place, 1, true);
        let leaf = View { vmpl, private: true }.leaf(rmp.entry(place.page), place.host.0 & ADDRESS);
        self.table(view, place).add((place.page % BLOCK) as u64 * 8).write(leaf);
    }

    /// Follows a change to the RMP. Returns the VMPLs that lost a right, as bits.
    pub fn follow(&self, rmp: &Rmp<'_>, place: Place, large: bool) -> u8 {
        let count = if large { BLOCK - place.page % BLOCK } else { 1 };
        let mut views = self.entered[place.page / BLOCK];
        let mut losers = 0;
        while views != 0 {
            let index = views.trailing_zeros() as u8;
            views &= views - 1;
            let view = View { vmpl: index / 2, private: index % 2 == 1 };
            losers |= u8::from(self.update(rmp, view, place, count, false)) << view.vmpl;
        }
        losers
    }
}
