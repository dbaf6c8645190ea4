//! An application's page table, as Linux keeps it.

use std::sync::Arc;

use super::*;

pub mod pte {
    pub use nsgx_abi::paging::{
        ACCESSED, ADDRESS as FRAME, DIRTY, LARGE, NO_EXECUTE, PRESENT, USER, WRITABLE,
    };
    pub use nsgx_abi::snp::C_BIT as PRIVATE;

    /// A private page that user mode can read, write and run.
    pub const ALL: u64 = PRESENT | WRITABLE | USER | PRIVATE;
}

#[derive(Clone)]
pub struct Space {
    pub world: Arc<World>,
    pub root: Gpa,
    pub levels: u32,
}

impl Space {
    pub fn new(world: &Arc<World>, levels: u32) -> Self {
        Self { world: world.clone(), root: world.buffer(&()), levels }
    }

    /// Where the entry for `address` is at a level, of which 1 is the lowest. Makes missing tables.
    pub fn slot(&self, address: u64, level: u32) -> Gpa {
        let mut table = self.root.0;
        if level < self.levels {
            let above = self.slot(address, level + 1);
            if self.world.get::<u64>(above) == 0 {
                self.world.put(above, &(self.world.buffer(&()).0 | pte::ALL));
            }
            table = self.world.get::<u64>(above) & pte::FRAME;
        }
        Gpa(table + (address >> (3 + 9 * level)) % 512 * 8)
    }

    pub fn entry(&self, address: u64, level: u32) -> u64 {
        self.world.get(self.slot(address, level))
    }

    /// Changes an entry, and flushes as the driver's MMU notifier does.
    pub fn set(&self, address: u64, level: u32, entry: u64) {
        self.world.put(self.slot(address, level), &entry);
        self.world.flush(self.root);
    }

    /// Inverts bits of an entry.
    pub fn flip(&self, address: u64, level: u32, bits: u64) {
        self.set(address, level, self.entry(address, level) ^ bits);
    }

    /// Maps a new page with all rights.
    pub fn map(&self, address: u64) -> Gpa {
        let frame = self.world.buffer(&());
        self.set(address, 1, frame.0 | pte::ALL);
        frame
    }
}
