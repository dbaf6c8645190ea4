mod decoding;
mod delivery;
mod paging;
mod registers;
mod vectors;

use std::cell::{Cell, RefCell};

use nsgx_abi::paging::{PRESENT, USER, WRITABLE};
use nsgx_abi::snp::vmsa::{Segment, Vmsa, features};
use nsgx_abi::snp::{C_BIT, rmp};
use nsgx_abi::{PAGE, PAGE_SIZE};
use zerocopy::{FromBytes, IntoBytes};

use super::code::Code;
use super::event::Fault;
use super::linear::{Linear, Memory};
use super::state::{CR0_PE, CR0_PG, CR4_PAE, EFER_LMA, EFER_LME};
use crate::rmp::{BLOCK, Entry, Rmp};

const OPEN: u64 = PRESENT | WRITABLE | USER | C_BIT;
/// The first of four tables, one for each level.
const ROOT: u64 = 0x1000;
const LAST_TABLE: u64 = 0x4000;
/// A linear address, and the page that [`Guest::new`] maps there. The next ones are not mapped.
const DATA: u64 = 0x10_0000;
const FRAME: u64 = 0x8000;

/// 2 MiB that VMPL1 owns.
struct Ram {
    bytes: RefCell<Vec<u8>>,
    rmp: Rmp<'static>,
    /// Another vCPU changes each entry just before it is marked.
    is_racing: Cell<bool>,
}

impl Ram {
    fn put(&self, gpa: u64, bytes: &[u8]) {
        self.write(gpa, bytes).unwrap();
    }

    fn get<T: FromBytes>(&self, gpa: u64) -> T {
        T::read_from_prefix(&self.bytes.borrow()[gpa as usize..]).unwrap().0
    }

    fn set_rights(&mut self, gpa: u64, rights: u8) {
        self.rmp.rmpadjust((gpa / PAGE) as usize, false, 0, rmp::attributes(1, rights)).unwrap();
    }
}

impl Memory for Ram {
    fn word(&self, gpa: u64) -> Option<u64> {
        assert!(gpa.is_multiple_of(8));
        self.rmp_entry(gpa).map(|_| self.get(gpa))
    }

    fn exchange(&self, gpa: u64, old: u64, new: u64) -> Option<()> {
        (self.word(gpa)? == old && !self.is_racing.get()).then(|| self.put(gpa, new.as_bytes()))
    }

    fn read(&self, gpa: u64, bytes: &mut [u8]) -> Option<()> {
        assert!(gpa % PAGE + bytes.len() as u64 <= PAGE);
        bytes.copy_from_slice(self.bytes.borrow().get(gpa as usize..gpa as usize + bytes.len())?);
        Some(())
    }

    fn write(&self, gpa: u64, bytes: &[u8]) -> Option<()> {
        assert!(gpa % PAGE + bytes.len() as u64 <= PAGE);
        let mut all = self.bytes.borrow_mut();
        all.get_mut(gpa as usize..gpa as usize + bytes.len())?.copy_from_slice(bytes);
        Some(())
    }

    fn rmp_entry(&self, gpa: u64) -> Option<Entry> {
        let page = (gpa / PAGE) as usize;
        (page < BLOCK).then(|| self.rmp.entry(page))
    }
}

/// 64-bit ring 3 at VMPL1.
struct Guest {
    state: Vmsa,
    ram: Ram,
}

impl Guest {
    fn new() -> Self {
        let mut table = Rmp::new(vec![Entry::default(); BLOCK].leak());
        table.pvalidate(0, true, true).unwrap();
        table.rmpadjust(0, true, 0, rmp::attributes(1, rmp::ALL)).unwrap();
        let bytes = vec![0; BLOCK * PAGE_SIZE].into();
        let ram = Ram { bytes, rmp: table, is_racing: false.into() };
        for table in [ROOT, ROOT + PAGE, ROOT + 2 * PAGE] {
            ram.put(table, ((table + PAGE) | OPEN).as_bytes());
        }
        let reset = Vmsa::after_reset(1, features::SNP);
        let state = Vmsa {
            cs: Segment::new(0x33, 0xafb, u32::MAX),
            cpl: 3,
            cr0: CR0_PG | CR0_PE,
            cr3: ROOT | C_BIT,
            cr4: CR4_PAE,
            efer: reset.efer | EFER_LME | EFER_LMA,
            ..reset
        };
        let guest = Self { state, ram };
        guest.map(DATA, FRAME | OPEN);
        guest
    }

    fn slot(linear: u64) -> u64 {
        LAST_TABLE + linear / PAGE * 8
    }

    fn map(&self, linear: u64, entry: u64) {
        self.ram.put(Self::slot(linear), entry.as_bytes());
    }

    fn linear(&self) -> Linear<'_, Ram> {
        Linear::new(&self.state, &self.ram)
    }

    /// Points RIP at these bytes, which are the last that are mapped.
    fn code(&mut self, bytes: &[u8]) -> Code {
        let offset = PAGE - bytes.len() as u64;
        self.ram.put(FRAME + offset, bytes);
        self.state.rip = DATA + offset;
        self.linear().code()
    }
}

fn page_fault<T>(address: u64, error_code: u32) -> Result<T, Fault> {
    Err(Fault::Page { address, error_code })
}
