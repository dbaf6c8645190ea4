//! From what the launch has left to a monitor, and to the guest's first pages.

pub mod cpuid;
mod guest;
mod parameters;

use nsgx_abi::PAGE;
use nsgx_abi::call::Info;
use nsgx_abi::launch::{CPU_SVN_LABEL, Firmware, Sizes, Stop};
use nsgx_abi::snp::cpuid::CpuidPage;
use nsgx_abi::snp::secrets::SecretsPage;
use nsgx_sgx::{Config, Features, Machine};
use zerocopy::transmute;

pub use self::guest::STUB;
pub use self::parameters::{MemoryMap, Parameters};
use crate::memory::Memory;
use crate::psp::Keys;
use crate::svsm::{Vcpu, Vcpus};
use crate::{Hardware, Monitor};

/// Private copies of the launch pages, and what the boot has learnt of the host.
pub struct Launch<'a> {
    pub parameters: Parameters,
    /// The host has been asked for private backing of what this wants validated.
    pub firmware: &'a Firmware,
    pub cpuid: &'a CpuidPage,
    /// Its VMPCK0 is wiped.
    pub secrets: &'a mut SecretsPage,
    pub features: Features,
    pub offers_sgx: bool,
    /// Writes a line to the boot log.
    pub log: fn(core::fmt::Arguments),
}

impl<H: Hardware> Monitor<H> {
    pub fn new(cpu: &H, launch: Launch) -> Self {
        let Launch { parameters, firmware, cpuid, secrets, features, offers_sgx, log } = launch;
        let Parameters { cpus, sizes, memory_end } = parameters;
        let memory = Memory::new(cpu, memory_end, cpus, &sizes);
        let own = memory.own_pages();
        let info = Info {
            epc_base: own.boot_epc.start,
            boot_pages: (own.boot_epc.size / PAGE).try_into().unwrap_or(0),
            max_pages: sizes.max_epc_pages,
            attributes: nsgx_sgx::ATTRIBUTES,
            xfrm: cpuid::xfrm(cpuid),
            miscselect: nsgx_sgx::MISCSELECT,
            ..Info::default()
        };
        let keys = Keys::new(cpu, &secrets.vmpck[0]);
        let newest = keys.cpu_svn();
        log(format_args!("{CPU_SVN_LABEL}{:032x}", u128::from_be_bytes(transmute!(newest))));
        // The host chooses this one. Enclaves get no key of a newer, and their evidence shows it.
        let cpu_svn = if sizes.version == Sizes::WITH_CPU_SVN { sizes.cpu_svn } else { newest };
        if !newest.has_reached(&cpu_svn) {
            H::stop(Stop::CpuSvn);
        }

        let shown = if offers_sgx {
            cpuid::for_guest(cpuid, &info, firmware.options)
        } else {
            Some(*cpuid)
        };
        let shown = shown.as_ref().unwrap_or_else(|| H::stop(Stop::CpuFeatures));
        if guest::prepare_memory(&memory, cpu, firmware).is_err()
            || guest::write_pages(&memory, cpu, firmware, &sizes, secrets, shown).is_err()
        {
            H::stop(Stop::Memory);
        }

        let sgx = Machine::new(Config {
            boot_pages: info.boot_pages,
            max_pages: info.max_pages,
            xfrm: info.xfrm,
            cpu_svn,
            seed: transmute!([(); 4].map(|()| cpu.random())),
            features,
        });
        let boot = Vcpu { vmsa: own.boot_vmsa, calling_area: firmware.calling_area };
        Self { memory, vcpus: Vcpus::new(cpus, boot), sgx, keys, info, offers_sgx }
    }
}
