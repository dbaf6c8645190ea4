//! AP creation, by which a vCPU gets a VMSA or loses it.

use nsgx_abi::snp::vmsa::EXIT_VMGEXIT;
use nsgx_snp_model::ghcb::operands::{ApCreation, FixedFeatures};
use nsgx_snp_model::ghcb::page::{Failure, RAX, Request};
use spin::mutex::SpinMutex;

use crate::machine::VmsaPage;
use crate::qemu::physical::Physical;
use crate::vcpu::{Activity, Vcpu};

pub struct Vmsas(SpinMutex<FixedFeatures>);

impl Vmsas {
    pub fn new(features_at_launch: u64) -> Self {
        Self(SpinMutex::new(FixedFeatures::new(features_at_launch)))
    }

    pub fn create(&self, vcpu: &mut Vcpu, request: &Request<Physical>) -> Result<(), Failure> {
        let (machine, caller) = (vcpu.machine(), (vcpu.id(), vcpu.vmpl()));
        let ApCreation { id, vmpl, vmsa, waits_for_init } =
            ApCreation::decode(request.info(), caller, machine.handoff().cpus)?;
        let vmsa = match vmsa {
            Some(gpa) => {
                let place = machine.memory().locate(gpa).ok_or(Failure::Input)?;
                let features = request.get(RAX)?;
                self.0.lock().admit(vmpl, features)?;
                Some(VmsaPage::at(place, features))
            }
            None => None,
        };
        let target = &machine.mailboxes()[usize::from(id)];
        if waits_for_init {
            target.lock().set_vmsa(vmpl, vmsa);
            return Ok(());
        }
        target.lock().restart(vmpl, vmsa);
        // The caller will next give up the old VMSA, which fails while that still runs. So wait,
        // without holding on to a VMSA that the target may be waiting for in turn.
        vcpu.leave(Activity::Running, EXIT_VMGEXIT);
        machine.kick(id);
        while target.lock().is_restarting() && !vcpu.mailbox().is_restarting() {
            machine.relax(vcpu.id());
        }
        Ok(())
    }
}
