//! The PSP, and the host that carries messages to it.

use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

use nsgx_abi::snp::ghcb::REQUEST_BUSY;
use nsgx_abi::{PAGE, PAGE_SIZE};
use nsgx_psp::Guest;
use nsgx_snp_model::counters::Counter;
use nsgx_snp_model::handoff::Handoff;
use nsgx_snp_model::host::spoil;
use nsgx_snp_model::kvm::time::PspGate;
use spin::mutex::SpinMutex;
use zerocopy::{FromBytes, IntoBytes};

use crate::qemu::physical::Physical;
use crate::vcpu::Vcpu;

pub struct Psp {
    guest: SpinMutex<Guest>,
    gate: PspGate,
    spoil: AtomicU64,
}

impl Psp {
    pub fn new(handoff: &Handoff) -> Self {
        let guest = Guest::read_from_bytes(handoff.guest.as_bytes()).expect("a Guest");
        Self { guest: SpinMutex::new(guest), gate: PspGate::default(), spoil: AtomicU64::new(0) }
    }

    /// A guest request between two shared pages. Returns SW_EXITINFO2.
    pub fn request(&self, vcpu: &Vcpu, input: Physical, output: Physical) -> u64 {
        if self.gate.is_shut(vcpu.machine().handoff().quirks, vcpu.machine().clock().now()) {
            vcpu.count(Counter::PspBusy);
            return REQUEST_BUSY;
        }
        let mut message = [0; PAGE_SIZE];
        input.read_bytes(&mut message);
        match self.spoil.swap(0, SeqCst) {
            0 => match self.guest.lock().request(message) {
                Ok(response) => output.write_bytes(&response),
                Err(status) => return status as u64,
            },
            spoil::DROP => output.zero(PAGE),
            spoil::REPLAY => {}
            _ => drop(self.guest.lock().request(message)),
        }
        0
    }

    /// `how` is one of [`spoil`].
    pub fn spoil_next(&self, how: u64) {
        self.spoil.store(how, SeqCst);
    }

    pub fn vmpck0(&self) -> [u8; 32] {
        self.guest.lock().vmpck0()
    }
}
