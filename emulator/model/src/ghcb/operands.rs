//! The operands of the requests that have rules of their own.

use nsgx_abi::snp::ghcb::{PageStateHeader, ap, page_state};
use nsgx_abi::{LARGE_PAGE, PAGE};

use super::page::{Failure, Words};
use crate::VMPLS;

const PAGE_NUMBER: u64 = (1 << 52) - PAGE;
const OPERATION: u64 = 0xf << 52;
const BAD_LIST_HEADER: u64 = 1 << 32 | 1;
const BAD_LIST_ENTRY: u64 = 1 << 32 | 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageStateChange {
    Convert {
        gpa: u64,
        large: bool,
        shared: bool,
    },
    /// To split or join a 2 MiB entry, which a host may ignore.
    Hint,
}

impl PageStateChange {
    pub fn decode(entry: u64) -> Option<Self> {
        const SPLIT: u64 = 3 << 52;
        const JOIN: u64 = 4 << 52;
        let (gpa, large) = (entry & PAGE_NUMBER, entry & page_state::LARGE != 0);
        match entry & OPERATION {
            _ if entry >> 57 != 0 || large && !gpa.is_multiple_of(LARGE_PAGE) => None,
            page_state::PRIVATE => Some(Self::Convert { gpa, large, shared: false }),
            page_state::SHARED => Some(Self::Convert { gpa, large, shared: true }),
            SPLIT | JOIN => Some(Self::Hint),
            _ => None,
        }
    }
}

/// Works through a list of page state changes, noting the progress in it. `fits` says whether so
/// many bytes of it are there, and `change` whether an entry made sense. Returns SW_EXITINFO2.
pub fn change_page_states(
    list: &impl Words,
    fits: impl FnOnce(u64) -> bool,
    mut change: impl FnMut(PageStateChange) -> bool,
) -> u64 {
    let header: PageStateHeader = zerocopy::transmute!(list.get(0));
    if !fits(16 + u64::from(header.last) * 8) {
        return BAD_LIST_HEADER;
    }
    for index in header.current..=header.last {
        let slot = 8 + u64::from(index) * 8;
        let entry = list.get(slot);
        if !PageStateChange::decode(entry).is_some_and(&mut change) {
            return BAD_LIST_ENTRY;
        }
        list.set(slot, entry & !0xfff | if entry & page_state::LARGE != 0 { 512 } else { 1 });
        list.set(0, zerocopy::transmute!(PageStateHeader { current: index + 1, ..header }));
    }
    0
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortIo {
    pub port: u16,
    /// 1, 2 or 4.
    pub size: usize,
    pub is_input: bool,
    pub is_string: bool,
}

impl PortIo {
    pub fn decode(info: u64) -> Result<Self, Failure> {
        let (port, size) = ((info >> 16) as u16, (info >> 4 & 7) as usize);
        let io = Self { port, size, is_input: info & 1 != 0, is_string: info & 4 != 0 };
        size.is_power_of_two().then_some(io).ok_or(Failure::Input)
    }

    /// The part of EAX that it uses.
    pub fn mask(self) -> u32 {
        u32::MAX >> (32 - 8 * self.size)
    }
}

/// The size of an MMIO request that one access can serve.
pub fn mmio_size(gpa: u64, size: u64) -> Result<usize, Failure> {
    let usable = matches!(size, 1 | 2 | 4 | 8) && gpa % PAGE + size <= PAGE;
    usable.then_some(size as usize).ok_or(Failure::Input)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ApCreation {
    pub id: u8,
    pub vmpl: u8,
    /// The address of the new VMSA. Nothing, to destroy the old one.
    pub vmsa: Option<u64>,
    /// The old VMSA goes on running.
    pub waits_for_init: bool,
}

impl ApCreation {
    /// A request from `caller`, a vCPU's id and its VMPL, in a VM of so many vCPUs.
    pub fn decode([info, gpa]: [u64; 2], caller: (u8, u8), cpus: u32) -> Result<Self, Failure> {
        let (action, vmpl, id) = (info & 0xffff, (info >> 16 & 0xf) as u8, info >> 32);
        let exists = id < cpus.into() && usize::from(vmpl) < VMPLS;
        if !exists || vmpl == 0 && (caller.1 != 0 || id == caller.0.into()) {
            return Err(Failure::Input);
        }
        // KVM refuses a VMSA at the start of a 2 MiB page, because of an erratum.
        let usable = gpa.is_multiple_of(PAGE) && !gpa.is_multiple_of(LARGE_PAGE);
        let vmsa = match action {
            ap::DESTROY => None,
            ap::CREATE | ap::CREATE_ON_INIT if usable => Some(gpa),
            _ => return Err(Failure::Input),
        };
        Ok(Self { id: id as u8, vmpl, vmsa, waits_for_init: action == ap::CREATE_ON_INIT })
    }
}

/// The SEV features of each VMPL, which its first VMSA fixes.
pub struct FixedFeatures([u64; VMPLS]);

impl FixedFeatures {
    pub fn new(at_launch: u64) -> Self {
        Self([at_launch, 0, 0, 0])
    }

    pub fn admit(&mut self, vmpl: u8, features: u64) -> Result<(), Failure> {
        match &mut self.0[usize::from(vmpl)] {
            unset @ 0 => *unset = features,
            fixed if *fixed != features => return Err(Failure::Input),
            _ => {}
        }
        Ok(())
    }
}
