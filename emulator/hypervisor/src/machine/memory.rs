//! Guest-physical memory. Only this module changes the RMP, so the nested tables and the TLBs
//! always follow it.

use core::sync::atomic::Ordering::SeqCst;

use nsgx_abi::PAGE;
use nsgx_abi::snp::cpuid::CpuidPage;
use nsgx_abi::snp::rmp::VMSA;
use nsgx_snp_model::VMPLS;
use nsgx_snp_model::cpu::linear;
use nsgx_snp_model::handoff::{Handoff, LaunchPage};
use nsgx_snp_model::nested::{GuestAccess, View};
use nsgx_snp_model::rmp::{BLOCK, Entry, Rmp, Violation};
use spin::mutex::SpinMutex;

use super::nested::{Nested, Roots};
use super::presence::Presence;
use super::regions::{Place, Regions};
use crate::qemu::physical::{Heap, Physical};

struct Tables {
    rmp: Rmp<'static>,
    nested: Nested,
}

pub struct Memory {
    regions: Regions,
    roots: [Roots; VMPLS],
    tables: SpinMutex<Tables>,
    presence: Presence,
}

impl Memory {
    pub(super) fn new(handoff: &'static Handoff, heap: &'static Heap) -> Self {
        let regions = Regions::new(&handoff.regions);
        let (nested, roots) = Nested::new(heap, regions.blocks());
        let rmp = Rmp::new(heap.zeroed(regions.blocks() * BLOCK));
        let presence = Presence::new(heap, handoff.cpus as usize);
        Self { regions, roots, tables: SpinMutex::new(Tables { rmp, nested }), presence }
    }

    pub fn root(&self, vmpl: u8, has_c_bit: bool) -> Physical {
        self.roots[usize::from(vmpl)].select(has_c_bit)
    }

    pub fn presence(&self) -> &Presence {
        &self.presence
    }

    /// Finds an address, without the C-bit, if there is memory at it.
    pub fn locate(&self, gpa: u64) -> Option<Place> {
        self.regions.locate(gpa)
    }

    /// Finds an address that the host can use: one in a shared page.
    pub fn locate_shared(&self, gpa: u64) -> Option<Physical> {
        self.locate(gpa).filter(|&place| self.entry(place).is_shared()).map(|place| place.host)
    }

    pub fn entry(&self, place: Place) -> Entry {
        self.tables.lock().rmp.entry(place.page)
    }

    pub(super) fn launch(&self, page: &LaunchPage, cpuid: &CpuidPage) -> Place {
        let place = self.locate(page.gpa).expect("the host side backs each page of the image");
        let rmp = &mut self.tables.lock().rmp;
        match page.kind {
            LaunchPage::SHARED => rmp.convert(place.page, false, true, |_| ()).expect("none runs"),
            _ => rmp.launch(place.page),
        }
        match page.kind {
            LaunchPage::CPUID => place.host.write_bytes(cpuid),
            _ => place.host.write_bytes(&page.data),
        }
        if page.kind == LaunchPage::VMSA {
            rmp.rmpadjust(place.page, false, 0, VMSA | 1).expect("the launch validated it");
        }
        place
    }

    pub fn claim_vmsa(&self, page: usize) -> Result<(), Violation> {
        self.tables.lock().rmp.claim_vmsa(page)
    }

    pub fn release_vmsa(&self, page: usize) {
        self.tables.lock().rmp.release_vmsa(page);
    }

    /// Handles a nested page fault: maps the page if the RMP allows the access.
    pub fn touch(&self, vmpl: u8, place: Place, access: GuestAccess) -> Result<(), Violation> {
        let Tables { rmp, nested } = &mut *self.tables.lock();
        access.check(rmp.entry(place.page), vmpl)?;
        if access.counts_as_private() && !access.private {
            nested.alias(rmp, vmpl, place);
        } else {
            nested.enter(rmp, View { vmpl, private: access.private }, place);
        }
        Ok(())
    }

    /// Changes the RMP for a page or a block. When this returns, no CPU has the old rights.
    pub fn change_rmp<T>(
        &self,
        place: Place,
        large: bool,
        change: impl FnOnce(&mut Rmp<'static>) -> T,
    ) -> T {
        let mut tables = self.tables.lock();
        let result = change(&mut tables.rmp);
        let losers = tables.nested.follow(&tables.rmp, place, large);
        drop(tables);
        self.presence.shoot_down(losers);
        result
    }

    /// A page state change. What a private page held is lost, as it is to a host without the key.
    pub fn convert(&self, place: Place, large: bool, shared: bool) -> Result<(), Violation> {
        self.change_rmp(place, large, |rmp| {
            rmp.convert(place.page, large, shared, |pages| {
                let start = place.host.add((pages.start - place.page) as u64 * PAGE);
                start.zero(pages.len() as u64 * PAGE);
            })
        })
    }
}

impl linear::Memory for Memory {
    fn word(&self, gpa: u64) -> Option<u64> {
        self.locate(gpa).map(|place| place.host.read())
    }

    fn exchange(&self, gpa: u64, old: u64, new: u64) -> Option<()> {
        self.locate(gpa)?.host.atomic().compare_exchange(old, new, SeqCst, SeqCst).ok().map(drop)
    }

    #[inline(always)]
    fn read(&self, gpa: u64, bytes: &mut [u8]) -> Option<()> {
        self.locate(gpa)?.host.read_bytes(bytes);
        Some(())
    }

    fn write(&self, gpa: u64, bytes: &[u8]) -> Option<()> {
        self.locate(gpa).map(|place| place.host.write_bytes(bytes))
    }

    fn rmp_entry(&self, gpa: u64) -> Option<Entry> {
        self.locate(gpa).map(|place| self.entry(place))
    }
}
