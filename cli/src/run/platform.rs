//! Chooses between the emulator and hardware, and hides the difference from the rest of `run`.

mod sizes;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nsgx_abi::launch::{STOP_REASON_SET, Stop};
use nsgx_emulator::Ending;

use super::args::{Args, Platform};
use super::overhead::{Overhead, Vm};
use super::{snp, tell};
use crate::state::State;
use crate::{assets, doctor, image};

const CRASHED: &str = "the guest crashed or powered off";

/// A VM that is ready for QEMU.
pub struct Launch {
    machine: Machine,
    vm: Vm,
}

enum Machine {
    Emulator(nsgx_emulator::Launch),
    Snp(snp::Launch, Option<PathBuf>),
}

/// The emulator's switches ask for the emulator.
fn is_on_hardware(platform: Platform, has_switches: bool, can: impl FnOnce() -> bool) -> bool {
    platform == Platform::Snp || platform == Platform::Auto && !has_switches && can()
}

impl Launch {
    /// Writes what QEMU will read into `folder`.
    pub fn prepare(args: &Args, state: &State, folder: &Path) -> Result<Self> {
        let has_switches = !args.emulator.is_empty();
        let hardware = is_on_hardware(args.platform, has_switches, || {
            doctor::can_run_snp(args.qemu.as_deref())
        });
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
        let read = |path| fs::read(&path).with_context(|| format!("cannot read {path:?}"));
        let image = match &args.image {
            Some(path) => read(path.clone())?,
            None => image::build(&image::Recipe {
                monitor: &read(assets::path("monitor.elf")?)?,
                firmware: &read(assets::path("OVMF.fd")?)?,
                // Whoever holds the ID key can unseal, and this one lies on the host.
                id_key: (!hardware).then(|| state.id_key()).transpose()?.as_ref(),
                svn: 0,
                guest_policy: image::DEFAULT_GUEST_POLICY,
                allow_no_timer: false,
            })?,
        };
        let image = image::with_sizes(&image, &sizes)?;
        let host_data = args.host_data.unwrap_or_default();
        if hardware {
            let launch = snp::Launch::prepare(&image, cpus, memory, host_data, folder)?;
            return Ok(Self { machine: Machine::Snp(launch, args.qemu.clone()), vm });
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
        Ok(Self { machine: Machine::Emulator(nsgx_emulator::Launch::prepare(config, folder)?), vm })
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

    pub fn kernel_args(&self) -> &[String] {
        match &self.machine {
            Machine::Emulator(launch) => launch.kernel_args(),
            Machine::Snp(..) => &[],
        }
    }

    /// Once QEMU has ended: whether the guest powered off or reset, and was not stopped.
    pub fn ended_well(&self) -> bool {
        match &self.machine {
            Machine::Emulator(launch) => {
                launch.outcome().is_ok_and(|o| o.ending == Ending::PoweredOff)
            }
            Machine::Snp(launch, _) => launch.termination().is_none(),
        }
    }

    /// Once QEMU has ended: adds to the boot log what only the host saw.
    pub fn finish_log(&self, boot_log: &Path) {
        if let Machine::Snp(launch, _) = &self.machine {
            // The log is still of use without it.
            let _ = launch.copy_qemu_log(boot_log);
        }
    }

    /// Why the VM ended before its program did.
    pub fn explain(&self, qemu_failure: Option<String>) -> String {
        let monitors = |set, code| {
            let why = Stop::explain(code).filter(|_| set == STOP_REASON_SET)?;
            Some(format!("the monitor stopped: {why}"))
        };
        match &self.machine {
            Machine::Emulator(launch) => match (launch.outcome().map(|o| o.ending), qemu_failure) {
                (Ok(Ending::Interrupted) | Err(_), Some(failure)) => failure,
                (Err(error), None) => error.to_string(),
                (Ok(Ending::PoweredOff), _) => CRASHED.into(),
                (Ok(ending @ Ending::Terminated { vmpl: 0, reason_set, reason_code }), _) => {
                    monitors(reason_set, reason_code).unwrap_or_else(|| ending.to_string())
                }
                (Ok(ending), _) => ending.to_string(),
            },
            Machine::Snp(launch, qemu) => match (launch.termination(), qemu_failure) {
                (Some((set, code)), _) => {
                    let what = monitors(set, code);
                    let what = what.as_deref().unwrap_or("the guest asked the host to end the VM");
                    format!("{what} (reason set {set}, code {code:#x})")
                }
                // The checks come after the attempt, so that a wrong one keeps nobody from booting.
                (None, Some(failure)) => match doctor::snp_obstacle(qemu.as_deref()) {
                    Some(obstacle) => format!(
                        "{failure}\nnsgx: {obstacle}\n\
                         nsgx: --platform snp never falls back; `nsgx doctor` has all the checks"
                    ),
                    None => failure,
                },
                (None, None) => CRASHED.into(),
            },
        }
    }

    /// Also tells the user of an enclave where its overhead goes.
    pub fn write_stats(&self, mut file: File, driver: &BTreeMap<String, u64>) -> Result<()> {
        let (platform, digest, counters) = match &self.machine {
            Machine::Emulator(launch) => match launch.outcome() {
                Ok(outcome) => ("emulator", outcome.launch_digest, outcome.counters),
                Err(_) => ("emulator", None, BTreeMap::new()),
            },
            Machine::Snp(launch, _) => ("snp", launch.launch_digest, BTreeMap::new()),
        };
        let overhead = Overhead::of(driver, &self.vm);
        overhead.iter().flat_map(Overhead::sentences).for_each(|sentence| tell(&sentence));
        let stats = serde_json::json!({
            "version": 1,
            "platform": platform,
            "launch_digest": digest.map(|bytes| bytes.map(|byte| format!("{byte:02x}")).concat()),
            "emulator": counters,
            "driver": driver,
            "overhead": overhead.as_ref().map(Overhead::json),
        });
        writeln!(file, "{stats:#}").context("cannot write the --stats file")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_auto_asks_the_host_and_nothing_falls_back() {
        let unasked = || unreachable!();
        assert!(is_on_hardware(Platform::Snp, false, unasked));
        assert!(!is_on_hardware(Platform::Emulator, false, unasked));
        assert!(!is_on_hardware(Platform::Auto, true, unasked));
        assert!(is_on_hardware(Platform::Auto, false, || true));
        assert!(!is_on_hardware(Platform::Auto, false, || false));
    }
}
