//! Keeps one enclave from training the branch predictor that the next one runs with.

#![expect(unsafe_code, reason = "IBPB")]

use core::cell::Cell;

use x86_64::registers::model_specific::Msr;

const PRED_CMD: u32 = 0x49;
const IBPB: u64 = 1;

/// One CPU's branch predictor.
#[derive(Default)]
pub struct Predictor {
    last_enclave: Cell<u64>,
}

impl Predictor {
    /// Empties it, unless `enclave` was the last to run on this CPU.
    pub fn switch_to(&self, enclave: u64) {
        if self.last_enclave.replace(enclave) != enclave {
            // SAFETY: it changes only predictions. A host that intercepts it gets a stopped VM.
            unsafe { Msr::new(PRED_CMD).write(IBPB) }
        }
    }
}
