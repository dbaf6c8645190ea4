//! Gives the firmware what it would find after a launch without an SVSM.

use nsgx_abi::PAGE;
use nsgx_abi::address::Gpa;
use nsgx_abi::launch::{BASE, Firmware, Sizes, Span};
use nsgx_abi::snp::cpuid::CpuidPage;
use nsgx_abi::snp::secrets::SecretsPage;
use nsgx_abi::snp::svsm;

use crate::Hardware;
use crate::memory::{GUEST_VMPL, Memory, Refusal};

/// The monitor's 32-bit entry code and its page tables, which must be below 4 GiB.
pub const STUB: Span = Span { start: Gpa(0x10_0000), size: 6 * PAGE };

/// Records the pages that the launch validated in guest memory, and validates the firmware's others.
pub fn prepare_memory<H: Hardware>(
    memory: &Memory<H>,
    cpu: &H,
    firmware: &Firmware,
) -> Result<(), Refusal> {
    STUB.pages().chain(firmware.code.pages()).try_for_each(|page| memory.adopt(cpu, page))?;
    // The firmware takes the stub's pages for ordinary RAM, and will validate them.
    STUB.pages().try_for_each(|start| memory.invalidate(cpu, Span { start, size: PAGE }))?;
    for span in firmware.validated {
        span.pages().try_for_each(|start| memory.validate(cpu, Span { start, size: PAGE }))?;
    }
    Ok(())
}

/// Writes the guest's copies of the secrets and CPUID pages. The first lacks VMPCK0.
pub fn write_pages<H: Hardware>(
    memory: &Memory<H>,
    cpu: &H,
    firmware: &Firmware,
    sizes: &Sizes,
    secrets: &mut SecretsPage,
    cpuid: &CpuidPage,
) -> Result<(), nsgx_sgx::NotGuestMemory> {
    zeroize::Zeroize::zeroize(&mut secrets.vmpck[0]);
    secrets.svsm_base = BASE;
    secrets.svsm_size = sizes.end().0 - BASE;
    secrets.svsm_calling_area = firmware.calling_area.0;
    secrets.svsm_max_version = svsm::CORE_VERSION;
    secrets.svsm_guest_vmpl = GUEST_VMPL;
    memory.write(cpu, firmware.secrets, secrets)?;
    memory.write(cpu, firmware.cpuid, cpuid)
}
