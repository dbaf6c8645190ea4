//! Requests to the host, through the GHCB. No answer is trusted with anything but liveness.

mod apic;
mod msr;
mod shared;

use core::mem::offset_of;

use nsgx_abi::address::Gpa;
use nsgx_abi::launch::{MAX_CPUS, Span, Stop};
use nsgx_abi::snp::ghcb::{self, Ghcb, PageStateHeader, exit, page_state};
use nsgx_abi::{LARGE_PAGE, PAGE};

pub use self::apic::Apic;
pub use self::msr::{check_version, share, terminate};
pub use self::shared::SharedPage;
use crate::console::stop;

/// The host says that it did not do what was asked.
#[derive(Clone, Copy)]
pub struct Refused;

/// Stops the VM unless the host did something that the monitor can't do without.
pub fn required<T>(result: Result<T, Refused>) -> T {
    result.unwrap_or_else(|Refused| stop(Stop::HostProtocol))
}

/// One CPU's channel to the host.
pub struct Host {
    ghcb: SharedPage,
}

impl Host {
    /// Registers this CPU's GHCB, which is already shared. The GHCB MSR then points at it for good.
    pub fn connect(cpu: u32) -> Self {
        let ghcb = SharedPage::ghcb(cpu);
        msr::register(ghcb.address());
        Self { ghcb }
    }

    /// The channel that the GHCB MSR points at, for logging from anywhere.
    pub fn current() -> Option<Self> {
        let address = Gpa(msr::read());
        let ghcb = (0..MAX_CPUS).map(SharedPage::ghcb).find(|page| page.address() == address)?;
        Some(Self { ghcb })
    }

    /// Makes a request with these further fields, by offset, and returns its second result.
    fn call(&self, code: u64, info: [u64; 2], fields: &[(usize, u64)]) -> Result<u64, Refused> {
        let request = [
            (offset_of!(Ghcb, exit_code), code),
            (offset_of!(Ghcb, exit_info_1), info[0]),
            (offset_of!(Ghcb, exit_info_2), info[1]),
        ];
        let mut valid = 0_u128;
        for &(offset, value) in request.iter().chain(fields) {
            self.ghcb.write(offset, value);
            valid |= 1 << (offset / 8);
        }
        self.ghcb.write(offset_of!(Ghcb, valid), valid);
        self.ghcb.write(offset_of!(Ghcb, version), ghcb::VERSION);
        self.ghcb.write(offset_of!(Ghcb, usage), 0_u32);
        msr::vmgexit();
        // An enclave can run VMGEXIT, so no request may stay behind for it to repeat.
        self.ghcb.write(offset_of!(Ghcb, valid), 0_u128);
        match self.ghcb.read::<u32>(offset_of!(Ghcb, exit_info_1)) {
            0 => Ok(self.ghcb.read(offset_of!(Ghcb, exit_info_2))),
            _ => Err(Refused),
        }
    }

    pub fn write_port(&self, port: u16, byte: u8) -> Result<(), Refused> {
        const OUT_BYTE: u64 = 1 << 4;
        let info = [u64::from(port) << 16 | OUT_BYTE, 0];
        self.call(exit::IO, info, &[(offset_of!(Ghcb, rax), byte.into())]).map(drop)
    }

    fn read_msr(&self, msr: u32) -> Result<u64, Refused> {
        self.call(exit::MSR, [0, 0], &[(offset_of!(Ghcb, rcx), msr.into())])?;
        let half = |offset| u64::from(self.ghcb.read::<u32>(offset));
        Ok(half(offset_of!(Ghcb, rdx)) << 32 | half(offset_of!(Ghcb, rax)))
    }

    fn write_msr(&self, msr: u32, value: u64) -> Result<(), Refused> {
        let fields = [
            (offset_of!(Ghcb, rcx), msr.into()),
            (offset_of!(Ghcb, rax), value & 0xffff_ffff),
            (offset_of!(Ghcb, rdx), value >> 32),
        ];
        self.call(exit::MSR, [1, 0], &fields).map(drop)
    }

    /// Asks for private backing, so that `span` can be validated.
    #[expect(clippy::arithmetic_side_effects, reason = "only at boot")]
    pub fn make_private(&self, span: Span) -> Result<(), Refused> {
        const LIST: usize = offset_of!(Ghcb, buffer);
        const CAPACITY: u16 = 253;
        let large = span.start.is_aligned(LARGE_PAGE) && span.size.is_multiple_of(LARGE_PAGE);
        let (step, size) = if large { (LARGE_PAGE, page_state::LARGE) } else { (PAGE, 0) };
        let mut pages = (0..span.size / step).map(|page| span.start.0 + page * step).peekable();
        while pages.peek().is_some() {
            let mut last = 0;
            for (index, address) in (0..CAPACITY).zip(&mut pages) {
                let entry = address | page_state::PRIVATE | size;
                self.ghcb.write(LIST + 8 + 8 * usize::from(index), entry);
                last = index;
                // KVM joins adjacent entries, and QEMU fails on a run that leaves a RequiredMemory
                // range. Those end at multiples of this.
                if (address + step).is_multiple_of(1 << 30) {
                    break;
                }
            }
            self.ghcb.write(LIST, PageStateHeader { current: 0, last, reserved: 0 });
            // The host may stop part of the way through.
            while self.ghcb.read::<PageStateHeader>(LIST).current <= last {
                let scratch = (offset_of!(Ghcb, scratch), self.ghcb.address().0 + LIST as u64);
                if self.call(exit::PAGE_STATE, [0, 0], &[scratch])? != 0 {
                    return Err(Refused);
                }
            }
        }
        Ok(())
    }

    /// Gives the host a VMSA for one VMPL of a CPU. `request` is one of [`ghcb::ap`].
    pub fn set_vmsa(
        &self,
        request: u64,
        cpu: u32,
        vmpl: u8,
        vmsa: Gpa,
        features: u64,
    ) -> Result<(), Refused> {
        let info = [u64::from(cpu) << 32 | u64::from(vmpl) << 16 | request, vmsa.0];
        self.call(exit::AP_CREATION, info, &[(offset_of!(Ghcb, rax), features)]).map(drop)
    }

    /// Lets another VMPL run on this CPU. The host comes back when it likes.
    pub fn run_vmpl(&self, vmpl: u8) -> Result<(), Refused> {
        crate::cpu::clear_buffers();
        self.call(exit::RUN_VMPL, [vmpl.into(), 0], &[]).map(drop)
    }

    /// Passes the message in the request page to the PSP, and waits out the host's throttling.
    pub fn send_to_psp(&self) -> Result<(), Refused> {
        let pages =
            [SharedPage::PSP_REQUEST, SharedPage::PSP_RESPONSE].map(|page| page.address().0);
        loop {
            match self.call(exit::GUEST_REQUEST, pages, &[])? {
                0 => return Ok(()),
                ghcb::REQUEST_BUSY => core::hint::spin_loop(),
                _ => return Err(Refused),
            }
        }
    }
}
