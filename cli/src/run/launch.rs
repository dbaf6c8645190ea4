//! A VM on the emulator or on hardware, which hides the difference from the rest of `run`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use nsgx_abi::sgx::CpuSvn;

use super::args::Args;
use super::overhead::Vm;
use super::{sizes, snp, tell};
use crate::machine::{self, Platform};
use crate::state::State;
use crate::{assets, image};

/// A VM that is ready for QEMU.
pub struct Launch {
    pub machine: Machine,
    pub vm: Vm,
    pub cpu_svn: Option<CpuSvn>,
}

pub enum Machine {
    Emulator(nsgx_emulator::Launch),
    /// With the QEMU that the user chose.
    Snp(snp::Launch, Option<PathBuf>),
}

impl Launch {
    /// Writes what QEMU will read into `folder`.
    pub fn prepare(args: &Args, state: &State, folder: &Path) -> Result<Self> {
        let has_switches = !args.emulator.is_empty();
        let hardware =
            args.platform.is_hardware(has_switches, || machine::can_run_snp(args.qemu.as_deref()));
        ensure!(!(hardware && has_switches), "--emulator does not go with --platform snp");
        let sizes = sizes::choose(args.cpus, args.memory, args.epc, args.epc_max)?;
        // A printed command may be for another host.
        sizes::ensure_fit(&sizes, sizes::host_bytes().filter(|_| !args.print_command))?;
        let image::Sizes { cpus, memory, epc, epc_max } = sizes;
        let vm = Vm { cpus, memory, has_own_memory: args.memory.is_some(), epc, epc_max };
        let mut options = nsgx_emulator::Options::default();
        for (key, value) in &args.emulator {
            options.set(key, value)?;
        }
        let image = super::image::choose(args, state, hardware, &sizes)?;
        let host_data = args.host_data.unwrap_or_default();
        let on = |machine| Self { machine, vm, cpu_svn: args.cpusvn };
        if hardware {
            let launch = snp::Launch::prepare(&image, cpus, memory, host_data, folder)?;
            return Ok(on(Machine::Snp(launch, args.qemu.clone())));
        }
        let config = nsgx_emulator::Config {
            firmware: assets::path("emulator.bin")?,
            image,
            cpus,
            memory_bytes: memory,
            chip_secret: state.chip_secret,
            host_data,
            options,
        };
        Ok(on(Machine::Emulator(nsgx_emulator::Launch::prepare(config, folder)?)))
    }

    /// Warns a user who did not ask for the emulator.
    pub fn announce(&self, asked: Platform) {
        if asked == Platform::Auto && matches!(self.machine, Machine::Emulator(_)) {
            tell("running on the emulator: nothing in this VM is protected from the host");
        }
    }

    /// QEMU's arguments for the machine, without devices.
    pub fn qemu_args(&self) -> Vec<OsString> {
        match &self.machine {
            Machine::Emulator(launch) => launch.qemu_args(),
            Machine::Snp(launch, _) => launch.args.clone(),
        }
    }

    pub fn kernel_args(&self) -> Vec<String> {
        let mut words = sizes::kernel_args(self.vm.cpus, self.vm.memory);
        if let Machine::Emulator(launch) = &self.machine {
            words.extend_from_slice(launch.kernel_args());
        }
        words
    }
}
