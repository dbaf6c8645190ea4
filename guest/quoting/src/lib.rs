//! The part of the guest's quote services that reads others' bytes. It needs no guest, so that it
//! can be fuzzed.

pub mod aesm;
pub mod certificates;

use std::io;

use nsgx_abi::evidence::{QUOTING_MEASUREMENT, Receipt};
use nsgx_abi::sgx::{Report, TargetInfo};

pub const REPORT_SIZE: usize = size_of::<Report>();

/// Turns an enclave's report into evidence.
pub trait Quoter {
    /// Fails with EBADMSG if the monitor refuses the report. Given a receipt's nonce and target, it
    /// fills in the rest.
    fn evidence(
        &self,
        report: [u8; REPORT_SIZE],
        receipt: Option<&mut Receipt>,
    ) -> io::Result<Vec<u8>>;
    fn evidence_size(&self) -> usize;
}

/// The TARGETINFO of the monitor's quoting identity.
pub fn target_info() -> Vec<u8> {
    let mut target = QUOTING_MEASUREMENT.to_vec();
    target.resize(size_of::<TargetInfo>(), 0);
    target
}
