//! How a VM ended, in the user's terms.

use std::path::Path;

use nsgx_abi::launch::{STOP_REASON_SET, Stop};
use nsgx_emulator::Ending;

use super::cpusvn;
use super::launch::{Launch, Machine};
use crate::machine;

const CRASHED: &str = "the guest crashed or powered off";

impl Launch {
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
    pub fn explain(&self, qemu_failure: Option<String>, boot_log: &Path) -> String {
        let monitors = |set, code| {
            let why = Stop::explain(code).filter(|_| set == STOP_REASON_SET)?;
            let advice = self.cpu_svn.and_then(|it| cpusvn::advice(it, code, &read(boot_log)));
            let advice = advice.map(|text| format!("\nnsgx: {text}")).unwrap_or_default();
            Some(format!("the monitor stopped: {why}{advice}"))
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
                (None, Some(failure)) => match machine::snp_obstacle(qemu.as_deref()) {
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
}

/// For a guest that could not say so itself, as when files in memory have taken it all.
pub fn ran_out_of_memory(boot_log: &Path) -> bool {
    read(boot_log).contains("] Out of memory")
}

fn read(boot_log: &Path) -> String {
    // The user may have named a terminal or a pipe.
    let log = boot_log.is_file().then(|| std::fs::read(boot_log).ok()).flatten();
    String::from_utf8_lossy(&log.unwrap_or_default()).into_owned()
}
