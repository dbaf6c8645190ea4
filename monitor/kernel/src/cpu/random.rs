//! The monitor's only source of randomness.

#![expect(unsafe_code, reason = "RDRAND")]

use nsgx_abi::launch::Stop;

use crate::console::stop;

/// Faulty processors have reported success with all zeros or all ones, so those are retried.
pub fn random() -> u64 {
    for _ in 0..1000 {
        let mut value = 0;
        // SAFETY: the monitor does not boot without RDRAND.
        let success = unsafe { core::arch::x86_64::_rdrand64_step(&mut value) };
        if success == 1 && value != 0 && value != u64::MAX {
            return value;
        }
    }
    stop(Stop::Random)
}
