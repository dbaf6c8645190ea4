//! Gives the SGX machine its hardware, and runs its threads.

use core::cell::Cell;

use nsgx_abi::address::{EpcPage, Gpa, Gva};
use nsgx_abi::call::{Exit, Thread, exit};
use nsgx_abi::launch::Stop;
use nsgx_abi::paging::USER_END;
use nsgx_abi::vector;
use nsgx_sgx::{HmacKey, NotGuestMemory, Platform, Rights, Trap, XsaveArea};

use crate::memory::Mappable;
use crate::shadow::{Lease, Presence, Table};
use crate::{Hardware, Monitor};

/// The machine, as one CPU sees it during one call.
pub struct Call<'a, H: Hardware> {
    monitor: &'a Monitor<H>,
    cpu: &'a H,
    /// The shadow of the thread that this CPU is serving.
    lease: Cell<Option<Lease<'a, H>>>,
}

impl<'a, H: Hardware> Call<'a, H> {
    pub fn new(monitor: &'a Monitor<H>, cpu: &'a H) -> Self {
        Self { monitor, cpu, lease: Cell::new(None) }
    }

    /// Carries out EENTER or ERESUME, and runs the thread until it leaves.
    pub fn run(&self, thread: &mut Thread) -> Exit {
        let Some(enclave) = self.monitor.sgx.enclave_id(thread.secs) else {
            return Exit { reason: exit::FAULT, vector: vector::GP.into(), ..Exit::default() };
        };
        let presence = self.monitor.memory.shadows().presences().of(self.cpu);
        presence.serve(enclave);
        let exit = self.serve(presence, enclave, thread);
        presence.serve(0);
        exit
    }

    fn serve(&self, presence: &Presence<H>, enclave: u64, thread: &mut Thread) -> Exit {
        let (sgx, shadows, cpu) = (&self.monitor.sgx, self.monitor.memory.shadows(), self.cpu);
        let mut lease = shadows.lease(cpu, enclave, thread);
        self.lease.set(Some(lease));
        let mut entered = sgx.enter(self, enclave, thread);
        let running = match &mut entered {
            Ok(running) => running,
            Err(exit) => return *exit,
        };
        cpu.switch_to(enclave);
        cpu.start_slice(thread.slice);
        loop {
            let trap = if cpu.slice_is_over() || presence.is_interrupted() {
                Trap::Interrupt
            } else {
                match shadows.run(cpu, lease, &mut thread.registers) {
                    Some(Some(trap)) => trap,
                    paused => {
                        if paused.is_none() {
                            lease = shadows.lease_anew(cpu, enclave, thread);
                            self.lease.set(Some(lease));
                        }
                        cpu.take_event();
                        // IRET can't take a thread that has run off the end of the lower half. And
                        // the host could single-step one unseen that has asked to be told.
                        if thread.registers.rip != USER_END && !sgx.wants_notice(self, running) {
                            continue;
                        }
                        cpu.slice_is_over();
                        Trap::Interrupt
                    }
                }
            };
            if matches!(trap, Trap::Exception { vector: vector::PF, .. }) {
                presence.count_fault();
            }
            if let Some(exit) = sgx.trap(self, running, &mut thread.registers, trap) {
                return exit;
            }
        }
    }

    /// For a model that plays a thread trap by trap: leases its shadow, and returns the index of
    /// the root in [`Self::tables`].
    pub fn attach(&self, enclave: u64, thread: &Thread) -> u16 {
        let lease = self.monitor.memory.shadows().lease(self.cpu, enclave, thread);
        self.lease.set(Some(lease));
        lease.number()
    }

    pub fn tables(&self) -> &[Table] {
        self.monitor.memory.shadows().tables()
    }

    fn map(&self, address: Gva, page: &Mappable<H>, rights: Rights) {
        if let Some(lease) = self.lease.get() {
            self.monitor.memory.shadows().map(self.cpu, lease, address, page, rights);
        }
    }
}

impl<H: Hardware> Platform for Call<'_, H> {
    #[inline(always)]
    fn read_epc(&self, page: EpcPage, offset: usize, bytes: &mut [u8]) {
        self.cpu.read_epc(self.monitor.memory.epc(page).frame(), offset, bytes);
    }

    #[inline(always)]
    fn write_epc(&self, page: EpcPage, offset: usize, bytes: &[u8]) {
        self.cpu.write_epc(self.monitor.memory.epc(page).frame(), offset, bytes);
    }

    fn zero_epc(&self, page: EpcPage) {
        let zeroed = self.cpu.zero(self.monitor.memory.epc(page).frame());
        zeroed.unwrap_or_else(|_| H::stop(Stop::Memory));
    }

    fn back_epc(&self, page: EpcPage, frame: Gpa) -> Result<(), NotGuestMemory> {
        self.monitor.memory.lend(self.cpu, page, frame).map_err(|_| NotGuestMemory)
    }

    fn release_epc(&self, page: EpcPage) -> Gpa {
        self.monitor.memory.give_back(self.cpu, page)
    }

    fn read_guest(&self, address: Gpa, bytes: &mut [u8]) -> Result<(), NotGuestMemory> {
        self.monitor.memory.read_bytes(self.cpu, address, bytes)
    }

    fn write_guest(&self, address: Gpa, bytes: &[u8]) -> Result<(), NotGuestMemory> {
        self.monitor.memory.write_bytes(self.cpu, address, bytes)
    }

    fn read_entry(&self, address: Gpa) -> Result<u64, NotGuestMemory> {
        self.monitor.memory.with_page(address, |frame| self.cpu.load(frame, address.offset()))
    }

    fn swap_entry(&self, address: Gpa, old: u64, new: u64) -> Result<bool, NotGuestMemory> {
        let memory = &self.monitor.memory;
        memory.with_page(address, |frame| self.cpu.swap(frame, address.offset(), old, new))
    }

    fn map_epc(&self, address: Gva, page: EpcPage, rights: Rights) {
        self.map(address, &self.monitor.memory.epc(page), rights);
    }

    fn map_guest(&self, address: Gva, frame: Gpa, write: bool) -> Result<(), NotGuestMemory> {
        let page = self.monitor.memory.for_shadow(frame).ok_or(NotGuestMemory)?;
        self.map(address, &page, Rights { write, execute: false });
        Ok(())
    }

    fn unmap(&self, enclave: u64, address: Gva) {
        self.monitor.memory.shadows().unmap(enclave, address);
    }

    fn forget(&self, enclave: u64) {
        self.monitor.memory.shadows().forget(self.cpu, enclave);
    }

    fn remember(&self, address: Gva, page: EpcPage, writable: bool) {
        if let Some(lease) = self.lease.get() {
            self.monitor.memory.shadows().remember(lease, address, page, writable);
        }
    }

    #[inline]
    fn recall(&self, address: Gva) -> Option<(EpcPage, bool)> {
        self.lease.get()?.recall(address)
    }

    fn interrupt(&self, enclave: u64) {
        self.monitor.memory.shadows().presences().interrupt(self.cpu, enclave);
    }

    fn load_vectors(&self, xfrm: u64, image: Option<&XsaveArea>) {
        self.cpu.load_vectors(xfrm, image);
    }

    fn save_vectors(&self, image: &mut XsaveArea) {
        self.cpu.save_vectors(image);
    }

    fn sealing_root(&self, guest_svn: u32, tcb: u64) -> Option<HmacKey> {
        self.monitor.keys.sealing_root(self.cpu, guest_svn, tcb)
    }
}
