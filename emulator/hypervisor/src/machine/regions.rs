//! Where guest-physical memory is in QEMU's RAM.

use nsgx_abi::{LARGE_PAGE, PAGE};
use nsgx_snp_model::handoff::Region;

use crate::qemu::physical::Physical;

/// One byte of guest memory, by each of its names.
#[derive(Clone, Copy)]
pub struct Place {
    pub gpa: u64,
    pub host: Physical,
    /// Its page's number in the RMP.
    pub page: usize,
}

impl Place {
    /// The first byte of its page.
    pub fn start(self) -> Self {
        let offset = self.gpa % PAGE;
        Self { gpa: self.gpa - offset, host: Physical(self.host.0 - offset), ..self }
    }
}

pub struct Regions(&'static [Region]);

impl Regions {
    pub fn new(all: &'static [Region]) -> Self {
        Self(&all[..all.iter().take_while(|region| region.size != 0).count()])
    }

    /// How many times 2 MiB there is.
    pub fn blocks(&self) -> usize {
        self.0.iter().map(|region| (region.size / LARGE_PAGE) as usize).sum()
    }

    pub fn locate(&self, gpa: u64) -> Option<Place> {
        let mut before = 0;
        for region in self.0 {
            let offset = gpa.wrapping_sub(region.gpa);
            if offset < region.size {
                let page = ((before + offset) / PAGE) as usize;
                return Some(Place { gpa, host: Physical(region.host + offset), page });
            }
            before += region.size;
        }
        None
    }
}
