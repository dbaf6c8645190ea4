//! The requests that come in the GHCB page.

use nsgx_abi::PAGE;
use nsgx_abi::snp::ghcb::{DOORBELL_SET, exit};
use nsgx_abi::snp::vmsa::EXIT_VMGEXIT;
use nsgx_snp_model::apic::register;
use nsgx_snp_model::cpu::state::State;
use nsgx_snp_model::cpuid;
use nsgx_snp_model::ghcb::FEATURES;
use nsgx_snp_model::ghcb::operands::{self, PortIo};
use nsgx_snp_model::ghcb::page::{self, Answer, Failure, RAX, RBX, RCX, RDX, Request, Scratch};
use nsgx_snp_model::host::Quirks;

use super::services::{Lie, Services, change_page_state, terminate};
use crate::host::interrupts::Interrupts;
use crate::host::msrs::Msrs;
use crate::qemu::control::exit as svm;
use crate::qemu::physical::Physical;
use crate::vcpu::{Activity, Vcpu};

const UNSUPPORTED_EVENT: u64 = 0x8000_ffff;
const BUFFER_TOO_SMALL: u64 = 1 << 32;

/// One request, with all that its answer may need.
pub struct Call<'a> {
    vcpu: &'a mut Vcpu,
    interrupts: &'a mut Interrupts,
    msrs: &'a mut Msrs,
    services: &'a Services,
    request: Request<Physical>,
}

impl<'a> Call<'a> {
    pub fn new(
        vcpu: &'a mut Vcpu,
        interrupts: &'a mut Interrupts,
        msrs: &'a mut Msrs,
        services: &'a Services,
        gpa: u64,
    ) -> Self {
        let Some(page) = vcpu.memory().locate_shared(gpa) else {
            vcpu.stop(format_args!(
                "ran VMGEXIT with a GHCB at {gpa:#x}, which is not a shared page"
            ));
        };
        Self { vcpu, interrupts, msrs, services, request: Request::new(gpa, page) }
    }

    pub fn answer(mut self) {
        let code = self.request.exit_code();
        self.vcpu.count(page::counter(code));
        let may_lie = !matches!(code, Ok(exit::RUN_VMPL | exit::IO));
        let lie = may_lie.then(|| self.services.lie(self.vcpu)).flatten();
        let code = if lie == Some(Lie::Refusal) { Err(Failure::Event) } else { code };
        let answer = code.and_then(|code| self.serve(code));
        match lie {
            Some(Lie::Junk) => self.request.answer_with_junk(),
            _ => self.request.answer(answer),
        }
    }

    fn serve(&mut self, code: u64) -> Answer {
        let (vcpu, info @ [info_1, _]) = (&mut *self.vcpu, self.request.info());
        match code {
            exit::RUN_VMPL if vcpu.switch_to(info_1 & 0xffff_ffff) => {}
            exit::RUN_VMPL => return Err(Failure::Input),
            exit::IO => self.io()?,
            exit::MMIO_READ | exit::MMIO_WRITE => self.mmio(code == exit::MMIO_WRITE)?,
            exit::MSR => self.msr()?,
            exit::CPUID => self.cpuid()?,
            exit::PAGE_STATE => return self.page_state_list(),
            exit::GUEST_REQUEST => return self.guest_request(),
            exit::EXTENDED_GUEST_REQUEST => return self.extended_guest_request(),
            exit::AP_CREATION => self.services.vmsas().create(vcpu, &self.request)?,
            exit::AP_RESET_HOLD => vcpu.leave(Activity::Parked, EXIT_VMGEXIT),
            exit::AP_JUMP_TABLE => return self.services.jump_table(info),
            exit::APIC_IDS => self.apic_ids()?,
            exit::DOORBELL => return self.doorbell(),
            exit::IPI if vcpu.state().has_restricted_injection() => {
                let sent = self.interrupts.write_apic(vcpu, register::ICR, info_1);
                sent.map_err(|_| Failure::Input)?;
            }
            exit::NMI_COMPLETE => self.interrupts.unmask_nmi(vcpu.vmpl()),
            exit::FEATURES => return Ok(FEATURES),
            exit::TERMINATE => terminate(vcpu, info_1 & 0xf, info_1 >> 4 & 0xff),
            UNSUPPORTED_EVENT => {
                vcpu.stop(format_args!("reported a #VC that it can't handle: {info_1:#x}"));
            }
            // KVM_ENOSYS: no hypercall is advertised.
            svm::VMMCALL => self.request.set(RAX, -1000i64 as u64),
            svm::RDPMC => return Err(Failure::GeneralProtection),
            svm::READ_DR7 | svm::WRITE_DR7 | svm::WBINVD | svm::INVD => {}
            svm::MONITOR | svm::MWAIT => {}
            _ => return Err(Failure::Event),
        }
        Ok(0)
    }

    fn scratch(&self, size: u64) -> Result<Physical, Failure> {
        match self.request.scratch(size)? {
            Scratch::Buffer(offset) => Ok(self.request.page().add(offset)),
            Scratch::Elsewhere(gpa) => {
                self.vcpu.memory().locate_shared(gpa).ok_or(Failure::Scratch)
            }
        }
    }

    fn shared_page(&self, gpa: u64) -> Result<Physical, Failure> {
        let page = self.vcpu.memory().locate_shared(gpa);
        page.filter(|_| gpa.is_multiple_of(PAGE)).ok_or(Failure::Input)
    }

    fn io(&mut self) -> Result<(), Failure> {
        let ([info, count], machine) = (self.request.info(), self.vcpu.machine());
        let (io @ PortIo { port, size, .. }, devices) =
            (PortIo::decode(info)?, self.services.devices());
        let input = || devices.port_in(machine, port, size) & io.mask();
        let output = |value: u32| devices.port_out(machine, port, size, value & io.mask());
        if !io.is_string {
            match io.is_input {
                true => self.request.set(RAX, input().into()),
                false => output(self.request.get(RAX)? as u32),
            }
            return Ok(());
        }
        let buffer = self.scratch(count.saturating_mul(size as u64))?;
        for item in (0..count).map(|index| buffer.add(index * size as u64)) {
            match io.is_input {
                true => item.write_sized(size, input().into()),
                false => output(item.read_sized(size) as u32),
            }
        }
        Ok(())
    }

    fn mmio(&mut self, write: bool) -> Result<(), Failure> {
        let ([gpa, bytes], devices) = (self.request.info(), self.services.devices());
        let (size, buffer) = (operands::mmio_size(gpa, bytes)?, self.scratch(bytes)?);
        if write {
            devices.mmio_write(self.vcpu, self.interrupts, gpa, size, buffer.read_sized(size));
        } else {
            buffer.write_sized(size, devices.mmio_read(self.vcpu, self.interrupts, gpa, size));
        }
        Ok(())
    }

    fn msr(&mut self) -> Result<(), Failure> {
        let request = &mut self.request;
        let msr = request.get(RCX)? as u32;
        let result = if request.info()[0] == 0 {
            self.msrs.read(self.vcpu, self.interrupts, msr).map(|value| {
                request.set(RAX, value & 0xffff_ffff);
                request.set(RDX, value >> 32);
            })
        } else {
            let value = request.get(RDX)? << 32 | request.get(RAX)? & 0xffff_ffff;
            self.msrs.write(self.vcpu, self.interrupts, msr, value)
        };
        result.map_err(|_| Failure::GeneralProtection)
    }

    fn cpuid(&mut self) -> Result<(), Failure> {
        let (leaf, subleaf) = (self.request.get(RAX)? as u32, self.request.get(RCX)? as u32);
        let page = &self.vcpu.machine().handoff().cpuid;
        let values = cpuid::answer(page, self.vcpu.id(), leaf, subleaf);
        for (field, value) in [RAX, RBX, RCX, RDX].into_iter().zip(values) {
            self.request.set(field, value.into());
        }
        Ok(())
    }

    fn page_state_list(&self) -> Answer {
        let (list, fits) = (self.scratch(8)?, |size| self.scratch(size).is_ok());
        Ok(operands::change_page_states(&list, fits, |one| change_page_state(self.vcpu, one)))
    }

    fn guest_request(&self) -> Answer {
        let [input, output] = self.request.info().map(|gpa| self.shared_page(gpa));
        Ok(self.services.psp().request(self.vcpu, input?, output?))
    }

    fn extended_guest_request(&mut self) -> Answer {
        let (table, pages) = (self.request.get(RAX)?, self.request.get(RBX)?);
        if pages == 0 {
            self.request.set(RBX, 1);
            return Ok(BUFFER_TOO_SMALL);
        }
        self.shared_page(table)?.write_bytes(&self.vcpu.machine().handoff().certificates);
        self.guest_request()
    }

    fn apic_ids(&mut self) -> Result<(), Failure> {
        let (pages, count) = (self.request.get(RAX)?, self.vcpu.machine().handoff().cpus);
        if pages != 0 {
            let list = self.shared_page(self.request.info()[0])?;
            list.write(count);
            (0..count).for_each(|id| list.add(4 + u64::from(id) * 4).write(id));
        }
        self.request.set(RAX, pages.max(1));
        Ok(())
    }

    fn doorbell(&mut self) -> Answer {
        const NONE: u64 = u64::MAX;
        let ([action, gpa], vmpl) = (self.request.info(), self.vcpu.vmpl());
        let is_refused = self.vcpu.machine().has(Quirks::NO_DOORBELL);
        if is_refused || !self.vcpu.state().has_restricted_injection() {
            return Err(Failure::Event);
        }
        match action {
            0 => Ok(NONE),
            DOORBELL_SET => {
                self.shared_page(gpa)?;
                self.interrupts.set_doorbell(vmpl, Some(gpa));
                Ok(gpa)
            }
            2 => Ok(self.interrupts.doorbell(vmpl).unwrap_or(NONE)),
            3 => {
                self.interrupts.set_doorbell(vmpl, None);
                Ok(0)
            }
            _ => Err(Failure::Input),
        }
    }
}
