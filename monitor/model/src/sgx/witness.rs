//! Stands between the SGX machine and the monitor's [`Platform`], and panics when the machine breaks
//! its contract or an invariant.

use std::cell::{Cell, RefCell};
use std::sync::atomic::Ordering::SeqCst;

use nsgx_abi::call::Thread;
use nsgx_core::Call;
use nsgx_sgx::{HmacKey, NotGuestMemory, Platform, Rights, XsaveArea, xsave_size};
use sha2::{Digest, Sha256};

use super::*;

/// A CPU's vector registers.
pub struct Vectors {
    pub xcr0: Cell<u64>,
    /// As an XSAVE image.
    pub image: RefCell<[u8; 2752]>,
}

/// What a CPU has called the machine for.
pub enum Task<'a> {
    Leaf(Op),
    Thread { secs: EpcPage, id: u64, root: Gpa, vectors: &'a Vectors },
}

pub struct Witness<'a> {
    world: &'a World,
    task: Task<'a>,
    real: Call<'a, crate::Cpu>,
    /// The number of a thread's shadow.
    shadow: Option<u16>,
}

impl Witness<'_> {
    pub fn of<T>(world: &World, task: Task, work: impl FnOnce(&Witness) -> T) -> T {
        // Any but the first, which makes the guest's other calls.
        let cpu = world.host.cpu(1);
        let real = Call::new(&world.host.monitor, &cpu);
        let shadow = match task {
            Task::Thread { id: id @ 1.., root, .. } => {
                let shadow = real.attach(id, &Thread { space: root.0, ..Thread::default() });
                // It may have been another's.
                let asked = &mut world.mmu.lock().unwrap().asked;
                asked.retain(|place, it| it.0 != shadow || (place.0, place.1) == (id, root));
                Some(shadow)
            }
            _ => None,
        };
        work(&Witness { world, task, real, shadow })
    }

    fn assert_unreachable(&self, page: EpcPage) {
        let stale =
            self.world.translations().into_iter().find(|it| it.1.target == Target::Epc(page));
        assert!(stale.is_none(), "invariant 4: {page:?} changes hands under {stale:x?}");
    }

    /// A privileged leaf that fills a whole page gives it a new use.
    fn begin_tenancy(&self, page: EpcPage) {
        let Task::Leaf(op) = self.task else { return };
        self.assert_unreachable(page);
        self.world.fills.fetch_add(1, SeqCst);
        let is_child = matches!(op.leaf, leaf::EADD | leaf::EAUG)
            || (matches!(op.leaf, leaf::ELDB | leaf::ELDU) && op.address != Gva(0));
        self.world.backing(page, |it| it.tenant = is_child.then_some((op.secs, op.address)));
    }

    /// On behalf of a thread, the machine touches only the pages of that thread's enclave.
    fn epc(&self, page: EpcPage, access: impl FnOnce()) {
        self.world.backing(page, |backing| {
            if let Task::Thread { secs, .. } = self.task {
                let owner = backing.tenant.map_or(page, |(owner, _)| owner);
                assert_eq!(owner, secs, "a thread reached {page:?} of another enclave");
            }
            access();
        });
    }

    fn note_mapping(&self, address: Gva, target: Target, frame: Gpa) {
        assert!(address.is_aligned(PAGE) && address.0 < 1 << 47 && frame.is_aligned(PAGE));
        let Task::Thread { id, root, .. } = self.task else { panic!("no thread to map for") };
        let asked = (self.shadow.unwrap(), target, frame, self.world.tick());
        self.world.mmu.lock().unwrap().asked.insert((id, root, address), asked);
    }

    fn vectors(&self) -> &Vectors {
        let Task::Thread { vectors, .. } = self.task else { panic!("no thread has registers") };
        vectors
    }
}

impl Platform for Witness<'_> {
    fn read_epc(&self, page: EpcPage, offset: usize, bytes: &mut [u8]) {
        self.epc(page, || self.real.read_epc(page, offset, bytes));
    }

    fn write_epc(&self, page: EpcPage, offset: usize, bytes: &[u8]) {
        if bytes.len() == PAGE_SIZE {
            self.begin_tenancy(page);
        }
        self.epc(page, || self.real.write_epc(page, offset, bytes));
    }

    fn zero_epc(&self, page: EpcPage) {
        self.begin_tenancy(page);
        self.epc(page, || self.real.zero_epc(page));
    }

    fn back_epc(&self, page: EpcPage, frame: Gpa) -> Result<(), NotGuestMemory> {
        // Gives other CPUs time to use the slot.
        std::thread::yield_now();
        self.real.back_epc(page, frame)?;
        // That has waited for the threads to leave ring 3, which they are played as never doing.
        self.world.mmu.lock().unwrap().tlbs.retain(|_, found| found.target != Target::Guest(frame));
        let backing = Backing { frame, tenant: None };
        let before = self.world.epc[page.index()].lock().unwrap().replace(backing);
        assert!(before.is_none(), "{page:?} is backed twice");
        Ok(())
    }

    fn release_epc(&self, page: EpcPage) -> Gpa {
        std::thread::yield_now();
        self.assert_unreachable(page);
        self.world.epc[page.index()].lock().unwrap().take().expect("the page is not backed");
        self.real.release_epc(page)
    }

    fn read_guest(&self, address: Gpa, bytes: &mut [u8]) -> Result<(), NotGuestMemory> {
        self.real.read_guest(address, bytes)
    }

    fn write_guest(&self, address: Gpa, bytes: &[u8]) -> Result<(), NotGuestMemory> {
        let Task::Leaf(Op { leaf: leaf::EWB, page, .. }) = self.task else {
            panic!("only EWB writes to the guest")
        };
        self.assert_unreachable(page);
        self.real.write_guest(address, bytes)
    }

    fn read_entry(&self, address: Gpa) -> Result<u64, NotGuestMemory> {
        assert!(address.is_aligned(8));
        self.real.read_entry(address)
    }

    fn swap_entry(&self, address: Gpa, old: u64, new: u64) -> Result<bool, NotGuestMemory> {
        assert!(address.is_aligned(8));
        assert_eq!((old ^ new) & !(pte::ACCESSED | pte::DIRTY), 0, "a walk changed other bits");
        let races = self.world.entries_race.load(SeqCst);
        self.real.swap_entry(address, if races { !old } else { old }, new)
    }

    fn map_epc(&self, address: Gva, page: EpcPage, rights: Rights) {
        self.note_mapping(address, Target::Epc(page), self.world.backing(page, |it| it.frame));
        self.real.map_epc(address, page, rights);
    }

    fn map_guest(&self, address: Gva, frame: Gpa, write: bool) -> Result<(), NotGuestMemory> {
        self.note_mapping(address, Target::Guest(frame), frame);
        self.real.map_guest(address, frame, write)
    }

    fn unmap(&self, enclave: u64, address: Gva) {
        if !self.world.ignores_unmap.load(SeqCst) {
            self.real.unmap(enclave, address);
        }
    }

    fn forget(&self, enclave: u64) {
        self.real.forget(enclave);
    }

    fn remember(&self, address: Gva, page: EpcPage, writable: bool) {
        self.real.remember(address, page, writable);
    }

    fn recall(&self, address: Gva) -> Option<(EpcPage, bool)> {
        self.real.recall(address)
    }

    fn interrupt(&self, enclave: u64) {
        self.world.interrupts.lock().unwrap().push(enclave);
        self.real.interrupt(enclave);
    }

    fn load_vectors(&self, xfrm: u64, image: Option<&XsaveArea>) {
        let image = image.map_or_else(initial_vectors, |image| image.0);
        let header = <[u64; 8]>::read_from_prefix(&image[512..]).unwrap().0;
        let legal = header[0] & !xfrm == 0 && header[1..] == [0; 7] && image[26..28] == [0; 2];
        assert!(legal, "XRSTOR faults in the monitor");
        self.vectors().xcr0.set(xfrm);
        self.vectors().image.replace(image);
    }

    fn save_vectors(&self, image: &mut XsaveArea) {
        let (xcr0, registers) = (self.vectors().xcr0.get(), self.vectors().image.borrow());
        for part in [0..416, 576..xsave_size(xcr0)] {
            image.0[part.clone()].copy_from_slice(&registers[part]);
        }
        image.0[512..520].copy_from_slice(&xcr0.to_le_bytes());
    }

    fn sealing_root(&self, guest_svn: u32, tcb: u64) -> Option<HmacKey> {
        self.world.psp_requests.fetch_add(1, SeqCst);
        let hash = Sha256::new_with_prefix((*self.world.psp.lock().unwrap())?);
        let hash = hash.chain_update(guest_svn.to_le_bytes()).chain_update(tcb.to_le_bytes());
        Some(HmacKey::new(&hash.finalize().into()))
    }
}
