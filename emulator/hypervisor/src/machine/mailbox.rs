//! The part of a vCPU that the others reach: each VMPL's APIC and VMSA.

use nsgx_snp_model::VMPLS;
use nsgx_snp_model::apic::Apic;

use super::regions::Place;
use crate::qemu::physical::Physical;

#[derive(Clone, Copy)]
pub struct VmsaPage {
    pub gpa: u64,
    pub host: Physical,
    /// Its number in the RMP. A launch VMSA outside guest memory has none.
    pub page: Option<usize>,
    /// The SEV features that the host was told it has.
    pub features: u64,
}

impl VmsaPage {
    pub fn at(Place { gpa, host, page }: Place, features: u64) -> Self {
        Self { gpa, host, page: Some(page), features }
    }
}

pub struct Mailbox {
    apics: [Apic; VMPLS],
    vmsas: [Option<VmsaPage>; VMPLS],
    /// The VMPLs, as bits, whose VMSA has been replaced or destroyed and must not go on running.
    revoked: u8,
    /// The VMPL that an AP creation asked to run.
    start: Option<u8>,
}

impl Mailbox {
    /// With a VMSA for VMPL0, the vCPU starts at once.
    pub(super) fn new(id: u8, first: Option<VmsaPage>) -> Self {
        let (apics, vmsas) = ([Apic::new(id); VMPLS], [first, None, None, None]);
        Self { apics, vmsas, revoked: 0, start: first.map(|_| 0) }
    }

    pub fn apic(&mut self, vmpl: u8) -> &mut Apic {
        &mut self.apics[usize::from(vmpl)]
    }

    /// When the first of the VMPLs' timers fires.
    pub fn next_deadline(&self) -> Option<u64> {
        self.apics.iter().filter_map(Apic::deadline).min()
    }

    /// Fires the timers that are due, and says whether one was.
    pub fn advance_timers(&mut self, now: u64) -> bool {
        let is_due = self.next_deadline().is_some_and(|deadline| deadline <= now);
        self.apics.iter_mut().for_each(|apic| apic.advance(now));
        is_due
    }

    pub fn vmsa(&self, vmpl: u8) -> Option<VmsaPage> {
        *self.vmsas.get(usize::from(vmpl))?
    }

    /// For the next switch to that VMPL. A VMSA that runs goes on.
    pub fn set_vmsa(&mut self, vmpl: u8, vmsa: Option<VmsaPage>) {
        self.vmsas[usize::from(vmpl)] = vmsa;
    }

    /// Resets the VMPL, and has the vCPU give up the old VMSA and start the new one.
    pub fn restart(&mut self, vmpl: u8, vmsa: Option<VmsaPage>) {
        self.set_vmsa(vmpl, vmsa);
        self.apic(vmpl).init();
        self.revoked |= 1 << vmpl;
        if vmsa.is_some() {
            self.start = Some(vmpl);
        }
    }

    /// Whether the vCPU has yet to hear of a restart.
    pub fn is_restarting(&self) -> bool {
        self.revoked != 0
    }

    /// The vCPU, which runs `vmpl`, hears of all restarts. Says whether that VMPL had one.
    pub fn take_revocation(&mut self, vmpl: u8) -> bool {
        core::mem::take(&mut self.revoked) & 1 << vmpl != 0
    }

    pub fn take_start(&mut self) -> Option<u8> {
        self.start.take()
    }
}
