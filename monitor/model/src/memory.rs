//! Memory under the RMP, the PSP, and the host that controls both.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::offset_of;

use nsgx_abi::address::Gpa;
use nsgx_abi::launch::Span;
use nsgx_abi::snp::rmp::{self, ALL, READ, VMSA, WRITE};
use nsgx_abi::snp::vmsa::Vmsa;
use nsgx_abi::{PAGE, PAGE_SIZE};
use nsgx_core::Gone;
use nsgx_snp_model::rmp::{Access, Entry, Rmp};

/// What most machines have: two large pages.
pub const RAM: u64 = 4 << 20;
/// What the host leaves in a page.
const JUNK: u8 = 0xa5;

/// One of the host's pages.
#[derive(Clone)]
pub(crate) struct Page {
    pub bytes: Box<[u8; PAGE_SIZE]>,
    /// It holds what the guest must not get: the host's junk, or an enclave's data.
    pub is_tainted: bool,
    /// The monitor has zeroed it while no lower VMPL could reach it.
    pub is_epc: bool,
    pub is_vmsa: bool,
    /// The first and the last cache line, if they have not been read since it was validated.
    pub uncached: [bool; 2],
}

impl Default for Page {
    fn default() -> Self {
        let bytes = Box::new([JUNK; _]);
        Self { bytes, is_tainted: true, is_epc: false, is_vmsa: false, uncached: [false; 2] }
    }
}

/// What the host does to the next message for the PSP. In each case it reports success.
#[derive(Clone, Copy, Debug)]
pub enum Spoil {
    /// The PSP never gets it, and the response is the last one.
    Replay,
    /// The PSP answers, and a bit of the answer is changed.
    Corrupt,
}

pub struct World {
    entries: Vec<Entry>,
    pages: BTreeMap<Gpa, Page>,
    /// The host pages that [`Self::swap`] has taken away from an address.
    hidden: BTreeMap<Gpa, (Entry, Page)>,
    /// Pages that a lower VMPL may still reach through a TLB, by the CPU that took the right.
    pub(crate) stale: BTreeSet<(u32, Gpa)>,
    /// The pages in the TLB of each CPU that is in ring 3.
    pub(crate) cached: BTreeSet<(u32, Gpa)>,
    pub(crate) psp: nsgx_psp::Guest,
    pub(crate) last_response: [u8; PAGE_SIZE],
    /// The sequence number of each request that the host has seen.
    pub sequences: Vec<u64>,
    pub spoil: Option<Spoil>,
    /// The CPUs that have been sent an IPI.
    pub(crate) kicked: BTreeSet<u32>,
    pub withholds_ipis: bool,
}

fn number(page: Gpa) -> usize {
    (page.0 / PAGE).try_into().unwrap()
}

impl World {
    pub(crate) fn new(psp: nsgx_psp::Guest, ram: u64) -> Self {
        Self {
            entries: vec![Entry::default(); number(Gpa(ram))],
            pages: BTreeMap::new(),
            hidden: BTreeMap::new(),
            stale: BTreeSet::new(),
            cached: BTreeSet::new(),
            psp,
            last_response: [0; _],
            sequences: Vec::new(),
            spoil: None,
            kicked: BTreeSet::new(),
            withholds_ipis: false,
        }
    }

    fn rmp(&mut self) -> Rmp<'_> {
        Rmp::new(&mut self.entries)
    }

    pub(crate) fn page(&mut self, address: Gpa) -> &mut Page {
        self.pages.entry(address.page()).or_default()
    }

    /// As SNP_LAUNCH_UPDATE leaves it. The monitor's own pages are not in the RMP here.
    pub(crate) fn launch(&mut self, address: Gpa) -> &mut Page {
        if number(address) < self.entries.len() {
            self.rmp().launch(number(address));
        }
        let page = self.page(address);
        *page = Page { bytes: Box::new([0; _]), is_tainted: false, ..Page::default() };
        page
    }

    /// The rights of a VMPL to a page.
    pub fn rights(&mut self, address: Gpa, vmpl: u8) -> u8 {
        match number(address) < self.entries.len() {
            true => self.rmp().entry(number(address)).permissions(vmpl),
            false if vmpl == 0 && self.pages.contains_key(&address.page()) => ALL,
            false => 0,
        }
    }

    /// A page as the monitor reaches it.
    pub(crate) fn for_monitor(&mut self, cpu: u32, address: Gpa) -> Result<&mut Page, Gone> {
        let is_stale = self.stale.contains(&(cpu, address));
        assert!(!is_stale, "invariant 4: {address:x?} is used while a lower VMPL can write to it");
        if self.rights(address, 0) == 0 { Err(Gone) } else { Ok(self.page(address)) }
    }

    /// The guest's memory from `address` to the end of its page, if VMPL1 may have it.
    pub fn for_guest(&mut self, address: Gpa, access: Access) -> Option<&mut [u8]> {
        let is_allowed = access.is_allowed_by(self.rights(address, 1));
        is_allowed.then(|| &mut self.page(address).bytes[address.offset()..])
    }

    /// The bytes of any page, as nobody can see them on hardware.
    pub fn peek(&mut self, address: Gpa) -> &[u8] {
        &self.page(address).bytes[address.offset()..]
    }

    /// The host maps another of its pages at this address: a new one, or the one that it hid last.
    pub fn swap(&mut self, address: Gpa) {
        let (entry, page) = self.hidden.remove(&address).unwrap_or_default();
        let entry = self.rmp().exchange(number(address), entry);
        let page = std::mem::replace(self.page(address), page);
        self.hidden.insert(address, (entry, page));
    }

    fn assert_in_no_tlb(&self, span: Span) {
        let reaches = |&&(_, page): &&(u32, Gpa)| page.0.wrapping_sub(span.start.0) < span.size;
        let found = self.cached.iter().find(reaches);
        assert!(found.is_none(), "invariant 4: a page changes hands under the TLB of {found:x?}");
    }

    pub(crate) fn pvalidate(&mut self, span: Span, validate: bool) -> Result<u32, Gone> {
        self.assert_in_no_tlb(span);
        let done = self.rmp().pvalidate(number(span.start), span.size != PAGE, validate);
        let done = done.map_err(|_| Gone)?;
        if done.code == 0 && !done.unchanged && validate {
            for address in span.pages() {
                let other = self.hidden.get(&address).map_or(0, |(entry, _)| entry.permissions(0));
                assert_eq!(other, 0, "invariant 1: two host pages are valid at {address:x?}");
                *self.page(address) = Page { uncached: [true; 2], ..Page::default() };
            }
        }
        Ok(if done.code == 0 && done.unchanged { rmp::UNCHANGED } else { done.code })
    }

    pub(crate) fn rmpadjust(&mut self, cpu: u32, span: Span, attributes: u64) -> Result<u32, Gone> {
        self.assert_in_no_tlb(span);
        let [vmpl, rights, ..] = attributes.to_le_bytes();
        let before = self.rights(span.start, vmpl);
        let done = self.rmp().rmpadjust(number(span.start), span.size != PAGE, 0, attributes);
        let code = done.map_err(|_| Gone)?.code;
        for address in span.pages().filter(|_| code == 0) {
            if before & !rights & WRITE != 0 {
                self.stale.insert((cpu, address));
            }
            let page = self.page(address);
            assert!(rights == 0 || !page.is_tainted, "invariant 2: {address:x?} is not zeroed");
            page.is_epc &= rights == 0;
            page.is_vmsa = attributes & VMSA != 0;
            if page.is_vmsa {
                assert_eq!(rights, READ, "invariant 2: the guest can write to a VMSA");
                assert_eq!(
                    page.bytes[offset_of!(Vmsa, vmpl)],
                    1,
                    "invariant 2: a VMSA is not VMPL1's"
                );
            }
        }
        Ok(code)
    }
}
