//! VMRUN's checks of what a VMSA holds. [`crate::rmp::Rmp::claim_vmsa`] has those of its page.

use core::fmt;

use nsgx_abi::snp::vmsa::{EFER_SVME, Vmsa, features};

const KNOWN_FEATURES: u64 = features::SNP | features::RESTRICTED_INJECTION | features::DEBUG_SWAP;
const XCR0_PKRU: u64 = 1 << 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Disabled,
    Vmpl(u8),
    OtherFeatures { found: u64, told: u64 },
    UnknownFeatures(u64),
    Xcr0(u64),
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Disabled => write!(f, "EFER.SVME is clear"),
            Self::Vmpl(vmpl) => write!(f, "it is for VMPL{vmpl}"),
            Self::OtherFeatures { found, told } => {
                write!(f, "its SEV features are {found:#x}, not {told:#x} as requested")
            }
            Self::UnknownFeatures(found) => write!(
                f,
                "its SEV features are {found:#x}; the emulator has SNP (0x1, required), \
                 restricted injection (0x8) and debug swap (0x20)"
            ),
            Self::Xcr0(xcr0) => write!(f, "XCR0 {xcr0:#x} is not valid"),
        }
    }
}

/// The host means to run `vmpl`, and was `told` its SEV features.
pub fn check(state: &Vmsa, vmpl: u8, told: u64) -> Result<(), Refusal> {
    let found = state.sev_features;
    if state.efer & EFER_SVME == 0 {
        Err(Refusal::Disabled)
    } else if state.vmpl != vmpl {
        Err(Refusal::Vmpl(state.vmpl))
    } else if found != told {
        Err(Refusal::OtherFeatures { found, told })
    } else if found & features::SNP == 0 || found & !KNOWN_FEATURES != 0 {
        Err(Refusal::UnknownFeatures(found))
    } else if !matches!(state.xcr0 & !XCR0_PKRU, 1 | 3 | 7) {
        Err(Refusal::Xcr0(state.xcr0))
    } else {
        Ok(())
    }
}
