//! VMGEXIT. This file has the MSR protocol, and finds the GHCB for any other request.

mod page;
mod services;
mod vmsas;

use nsgx_abi::snp::vmsa::EXIT_VMGEXIT;
use nsgx_snp_model::cpu::decode::VMGEXIT;
use nsgx_snp_model::ghcb::FEATURES;
use nsgx_snp_model::ghcb::msr::{self, Request};
use nsgx_snp_model::{VMPLS, cpuid};

use self::page::Call;
pub use self::services::Services;
use self::services::{Lie, change_page_state, terminate};
use super::interrupts::Interrupts;
use super::msrs::Msrs;
use crate::vcpu::{Activity, Vcpu};

/// One vCPU's side of it.
pub struct Protocol {
    services: &'static Services,
    registered: [Option<u64>; VMPLS],
    msrs: Msrs,
}

impl Protocol {
    pub fn new(services: &'static Services) -> Self {
        Self { services, registered: [None; VMPLS], msrs: Msrs::default() }
    }

    pub fn vmgexit(&mut self, vcpu: &mut Vcpu, interrupts: &mut Interrupts) {
        vcpu.skip(VMGEXIT.len());
        let caller = vcpu.vmpl();
        let value = *vcpu.ghcb_msr(caller);
        let request = Request::decode(value);
        if let Request::Page(gpa) = request {
            if self.registered[usize::from(caller)] != Some(gpa) {
                vcpu.stop(format_args!(
                    "ran VMGEXIT with a GHCB at {gpa:#x} that it has not registered"
                ));
            }
            return Call::new(vcpu, interrupts, &mut self.msrs, self.services, gpa).answer();
        }
        vcpu.count(request.counter());
        let may_lie = !matches!(request, Request::RunVmpl(_) | Request::Terminate { .. });
        *vcpu.ghcb_msr(caller) = match may_lie.then(|| self.services.lie(vcpu)).flatten() {
            Some(Lie::Refusal) => 0,
            Some(Lie::Junk) => msr::response(value, msr::DATA),
            None => self.serve(vcpu, request, value),
        };
    }

    /// Returns what follows `value` in the MSR.
    fn serve(&mut self, vcpu: &mut Vcpu, request: Request, value: u64) -> u64 {
        let data = match request {
            Request::RunVmpl(vmpl) if vcpu.switch_to(vmpl) => 0,
            Request::PageState(Some(change)) if change_page_state(vcpu, change) => 0,
            Request::RunVmpl(_) | Request::PageState(_) => msr::FAILED,
            Request::SevInfo => return msr::SEV_INFO,
            Request::Features => FEATURES << 12,
            Request::Cpuid { leaf, register } => {
                let all = cpuid::answer(&vcpu.machine().handoff().cpuid, vcpu.id(), leaf, 0);
                u64::from(all[register]) << 32 | (register as u64) << 30
            }
            Request::PreferredAddress => msr::DATA,
            Request::Register(gpa) => *self.registered[usize::from(vcpu.vmpl())].insert(gpa),
            Request::ResetHold => {
                vcpu.leave(Activity::Parked, EXIT_VMGEXIT);
                0
            }
            Request::Terminate { set, code } => terminate(vcpu, set, code),
            Request::Page(_) | Request::Unknown => return value,
        };
        msr::response(value, data)
    }
}
