//! The machine that nsgx runs on, and the platforms that it has. `run` and `doctor` both ask.

pub mod checks;
pub mod facts;
mod qemu;

use std::path::Path;

use self::checks::{Check, Status};
use self::facts::Host;
pub use self::qemu::find as find_qemu;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Platform {
    Auto,
    Emulator,
    Snp,
}

impl Platform {
    /// The emulator's switches ask for the emulator.
    pub fn is_hardware(self, has_switches: bool, can: impl FnOnce() -> bool) -> bool {
        self == Self::Snp || self == Self::Auto && !has_switches && can()
    }
}

/// Whether `--platform auto` should take the hardware. Most machines are ruled out by one file.
pub fn can_run_snp(qemu: Option<&Path>) -> bool {
    facts::kvm_snp() == Some(true) && snp_obstacle(qemu).is_none()
}

/// The first thing that keeps this machine from running a VM on its hardware, with the cure.
pub fn snp_obstacle(qemu: Option<&Path>) -> Option<String> {
    let checks = checks::snp(&Host::probe(qemu));
    let Check { found, cure, .. } = checks.into_iter().find(|c| c.status == Status::Failed)?;
    Some(format!("{found}: {}", cure?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_auto_asks_the_host_and_nothing_falls_back() {
        let unasked = || unreachable!();
        assert!(Platform::Snp.is_hardware(false, unasked));
        assert!(!Platform::Emulator.is_hardware(false, unasked));
        assert!(!Platform::Auto.is_hardware(true, unasked));
        assert!(Platform::Auto.is_hardware(false, || true));
        assert!(!Platform::Auto.is_hardware(false, || false));
    }
}
