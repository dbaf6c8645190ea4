//! What stands behind both of the GHCB's protocols, for the whole VM.

use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

use nsgx_snp_model::counters::Counter;
use nsgx_snp_model::ghcb::operands::PageStateChange;
use nsgx_snp_model::ghcb::page::{Answer, Failure};
use nsgx_snp_model::handoff::Handoff;
use nsgx_snp_model::host::Quirks;

use super::vmsas::Vmsas;
use crate::host::devices::Devices;
use crate::host::psp::Psp;
use crate::qemu::space::AddressSpace;
use crate::vcpu::Vcpu;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Lie {
    Refusal,
    Junk,
}

pub struct Services {
    devices: Devices,
    psp: Psp,
    vmsas: Vmsas,
    /// The page that the guest named for its AP jump table.
    jump_table: AtomicU64,
    /// How many replies VMPL0 has had, if one is to be wrong.
    replies: AtomicU64,
}

impl Services {
    pub fn new(handoff: &Handoff, space: AddressSpace) -> Self {
        Self {
            devices: Devices::new(handoff, space),
            psp: Psp::new(handoff),
            vmsas: Vmsas::new(handoff.vmsa.sev_features),
            jump_table: AtomicU64::new(0),
            replies: AtomicU64::new(0),
        }
    }

    pub fn psp(&self) -> &Psp {
        &self.psp
    }

    pub(super) fn devices(&self) -> &Devices {
        &self.devices
    }

    pub(super) fn vmsas(&self) -> &Vmsas {
        &self.vmsas
    }

    pub(super) fn jump_table(&self, [action, gpa]: [u64; 2]) -> Answer {
        match action {
            0 => self.jump_table.store(gpa, SeqCst),
            1 => return Ok(self.jump_table.load(SeqCst)),
            _ => return Err(Failure::Input),
        }
        Ok(0)
    }

    /// How the reply that is now due is wrong, if it is.
    pub(super) fn lie(&self, vcpu: &Vcpu) -> Option<Lie> {
        let number = vcpu.machine().handoff().lie;
        if number == 0 || vcpu.vmpl() != 0 || self.replies.fetch_add(1, SeqCst) + 1 != number {
            return None;
        }
        vcpu.count(Counter::Lie);
        Some(if vcpu.machine().has(Quirks::JUNK) { Lie::Junk } else { Lie::Refusal })
    }
}

pub(super) fn terminate(vcpu: &Vcpu, set: u64, code: u64) -> ! {
    vcpu.machine().end(format_args!("terminated {} {set} {code}", vcpu.vmpl()))
}

/// Says whether the change made sense.
pub(super) fn change_page_state(vcpu: &Vcpu, change: PageStateChange) -> bool {
    let PageStateChange::Convert { gpa, large, shared } = change else { return true };
    // Where there is no memory, everything is shared already.
    let Some(place) = vcpu.memory().locate(gpa) else { return shared };
    if let Err(rule) = vcpu.memory().convert(place, large, shared) {
        vcpu.stop(format_args!("had the host share guest-physical address {gpa:#x}: {rule}"));
    }
    true
}
