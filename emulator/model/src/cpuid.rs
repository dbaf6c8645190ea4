//! The CPU that the guest sees: by default a Milan, less what QEMU's software CPU can't run.

use nsgx_abi::snp::C_BIT;
use nsgx_abi::snp::cpuid::{CpuidPage, Entry};
use zerocopy::FromZeros;

#[cfg(test)]
mod tests;

/// Family 19h, model 1, stepping 1.
pub const SIGNATURE: u32 = nsgx_psp::CPU_SIGNATURE;
/// The width of a guest-physical address.
pub const PHYSICAL_BITS: u32 = 48;

/// In EBX of leaf 0x8000_0008.
pub const IBPB: u32 = 1 << 12;

/// VMware's leaf for the frequencies of the TSC and the APIC timer, in kHz. QEMU has it too.
const TIMING: u32 = 0x4000_0010;
const X2APIC: u32 = 1 << 21;
const HYPERVISOR: u32 = 1 << 31;
const CMP_LEGACY: u32 = 1 << 1;
/// The end of the XSAVE area, with PKRU where QEMU puts it.
const XSAVE_SIZE: u32 = 0xa88;

fn bits(numbers: &[u32]) -> u32 {
    numbers.iter().fold(0, |mask, number| mask | 1 << number)
}

fn text(bytes: &[u8], word: usize) -> u32 {
    u32::from_le_bytes(core::array::from_fn(|i| bytes.get(word * 4 + i).copied().unwrap_or(0)))
}

/// The CPUID page for one socket of `cpus` cores.
pub fn page(cpus: u32) -> CpuidPage {
    let vendor = |max| [max, text(b"Auth", 0), text(b"cAMD", 0), text(b"enti", 0)];
    let brand = |part: usize| {
        core::array::from_fn(|word| text(b"AMD EPYC-Milan (nsgx emulator)", part * 4 + word))
    };
    // The hosts that can run an SVSM are KVM, and Linux takes the x2APIC only from one that says so.
    let kvm = |word| text(b"KVMKVMKVM", word);
    let several = u32::from(cpus > 1);
    let id_bits = cpus.next_power_of_two().ilog2();
    // SSE3, PCLMULQDQ, SSSE3, FMA, CMPXCHG16B, SSE4.1, SSE4.2, MOVBE, POPCNT, AES, XSAVE, AVX, F16C, RDRAND.
    let basic = bits(&[0, 1, 9, 12, 13, 19, 20, 22, 23, 25, 26, 28, 29, 30]) | X2APIC | HYPERVISOR;
    // FSGSBASE, BMI1, AVX2, SMEP, BMI2, RDSEED, ADX, SMAP, CLFLUSHOPT, CLWB, SHA. ERMS is left out:
    // it would make guests copy by the byte, which is slow here.
    let structured = bits(&[0, 3, 5, 7, 8, 18, 19, 20, 23, 24, 29]);
    // LAHF, CR8 in legacy mode, LZCNT, SSE4A, PREFETCHW.
    let extended = bits(&[0, 4, 5, 6, 8]) | (several * CMP_LEGACY);
    // SEV, SEV-ES, SNP, VMPLs, coherency across keys, restricted injection; then 4 VMPLs.
    let sev = [bits(&[1, 3, 4, 5, 10, 12]), 4 << 12 | 1 << 6 | C_BIT.ilog2(), 0, 0];
    let leaves = [
        (0, 0, vendor(0x10)),
        (1, 0, [SIGNATURE, cpus << 16 | 0x800, basic, 0x078b_fbff | several << 28]),
        (6, 0, [1 << 2, 0, 0, 0]), // The APIC timer always runs.
        (7, 0, [0, structured, bits(&[2, 3, 22]), 0]), // UMIP, PKU, RDPID.
        (0xb, 0, [0, 1, 0x100, 0]),
        (0xb, 1, [id_bits, cpus, 0x201, 0]),
        (0xb, 2, [0, 0, 2, 0]),
        (0xd, 0, [0x207, 0x240, XSAVE_SIZE, 0]),
        (0xd, 1, [bits(&[0, 2]), 0, 0, 0]), // XSAVEOPT, XGETBV with ECX = 1.
        (0xd, 2, [0x100, 0x240, 0, 0]),
        (0xd, 9, [8, XSAVE_SIZE - 8, 0, 0]),
        (0x4000_0000, 0, [TIMING, kvm(0), kvm(1), kvm(2)]),
        // Port I/O needs no delays, there is a stable kvmclock, and EOIs may be paravirtual.
        (0x4000_0001, 0, [bits(&[1, 3, 6, 24]), 0, 0, 0]),
        (TIMING, 0, [0, 1_000_000, 0, 0]), // `set_tsc_frequency` completes it.
        (0x8000_0000, 0, vendor(0x8000_001f)),
        (0x8000_0001, 0, [SIGNATURE, 0, extended, 0x2dd3_fbff]),
        (0x8000_0002, 0, brand(0)),
        (0x8000_0003, 0, brand(1)),
        (0x8000_0004, 0, brand(2)),
        (0x8000_0005, 0, [0xff40_ff40, 0xff40_ff40, 0x2008_0140, 0x2008_0140]),
        (0x8000_0006, 0, [0x4800_2200, 0x6800_4200, 0x0200_6140, 0x0100_8140]),
        (0x8000_0007, 0, [0, 0, 0, 1 << 8]), // Invariant TSC.
        (0x8000_0008, 0, [48 << 8 | PHYSICAL_BITS, 1 << 2 | IBPB, id_bits << 12 | (cpus - 1), 0]),
        (0x8000_001f, 0, sev),
    ];
    let mut page = CpuidPage::new_zeroed();
    for (entry, (leaf, subleaf, [eax, ebx, ecx, edx])) in page.entries.iter_mut().zip(leaves) {
        let xcr0 = u64::from(leaf == 0xd && subleaf <= 1);
        *entry = Entry { leaf, subleaf, xcr0, eax, ebx, ecx, edx, ..Entry::new_zeroed() };
        page.count += 1;
    }
    page
}

pub fn set_tsc_frequency(page: &mut CpuidPage, kilohertz: u32) {
    for entry in page.entries.iter_mut().filter(|entry| entry.leaf == TIMING) {
        entry.eax = kilohertz;
    }
}

/// A processor that has AVX-512.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Successor {
    Genoa,
    Turin,
}

/// Gives Milan's page the signature, the AVX-512 and the XSAVE offsets of a later processor.
/// QEMU can't run those instructions, and keeps PKRU where it was.
pub fn upgrade(page: &mut CpuidPage, to: Successor) {
    let (signature, edx) = match to {
        Successor::Genoa => (0x00a1_0f11, 0),
        Successor::Turin => (0x00b0_0f21, avx_512()[2]),
    };
    for entry in &mut page.entries {
        match (entry.leaf, entry.subleaf) {
            (1 | 0x8000_0001, _) => entry.eax = signature,
            (7, 0) => {
                let [ebx, ecx, _] = avx_512();
                *entry =
                    Entry { eax: 1, ebx: entry.ebx | ebx, ecx: entry.ecx | ecx, edx, ..*entry };
            }
            (0xd, 0) => entry.eax |= bits(&[5, 6, 7]),
            _ => {}
        }
    }
    // BF16; then the size and offset of the opmask, ZMM_Hi256 and Hi16_ZMM.
    let more =
        [(7, 1, 1 << 5, 0), (0xd, 5, 0x40, 0x340), (0xd, 6, 0x200, 0x380), (0xd, 7, 0x400, 0x580)];
    for (leaf, subleaf, eax, ebx) in more {
        page.entries[page.count as usize] = Entry { leaf, subleaf, eax, ebx, ..Entry::default() };
        page.count += 1;
    }
}

/// Turin's, in EBX, ECX and EDX of leaf 7: F, DQ, IFMA, CD, BW and VL; VBMI, VBMI2, VNNI, BITALG
/// and VPOPCNTDQ; VP2INTERSECT.
fn avx_512() -> [u32; 3] {
    [bits(&[16, 17, 21, 28, 30, 31]), bits(&[1, 6, 11, 12, 14]), bits(&[8])]
}

/// Fills the page's spare entries with further leaves of the hypervisor's, none of them empty.
pub fn fill(page: &mut CpuidPage) {
    for (entry, leaf) in page.entries.iter_mut().skip(page.count as usize).zip(TIMING + 1..) {
        *entry = Entry { leaf, edx: 1, ..Entry::new_zeroed() };
        page.count += 1;
    }
}

/// Clears a bit of a leaf, counting from the lowest of EAX to the highest of EDX.
pub fn hide(page: &mut CpuidPage, leaf: u32, bit: u32) {
    for entry in page.entries.iter_mut().filter(|entry| entry.leaf == leaf) {
        let Entry { eax, ebx, ecx, edx, .. } = entry;
        *[eax, ebx, ecx, edx][bit as usize / 32] &= !(1 << (bit % 32));
    }
}

pub fn zero_xsave_sizes(page: &mut CpuidPage) {
    for entry in page.entries.iter_mut().filter(|entry| entry.leaf == 0xd) {
        (entry.ebx, entry.ecx) = (0, 0);
        if entry.subleaf > 1 {
            entry.eax = 0;
        }
    }
}

/// Clears the instruction set extensions that `real`, QEMU's own CPUID, lacks. AVX-512 is there
/// only if it was asked for, and stays.
pub fn restrict(page: &mut CpuidPage, real: impl Fn(u32) -> [u32; 4]) {
    for entry in &mut page.entries {
        match entry.leaf {
            1 => entry.ecx &= real(1)[2] | X2APIC | HYPERVISOR,
            7 => {
                entry.ebx &= real(7)[1] | avx_512()[0];
                entry.ecx &= real(7)[2] | avx_512()[1];
            }
            0x8000_0001 => entry.ecx &= real(0x8000_0001)[2] | CMP_LEGACY,
            _ => {}
        }
    }
}

/// The host's answer to a CPUID request from the vCPU with this APIC id.
pub fn answer(page: &CpuidPage, apic_id: u8, leaf: u32, subleaf: u32) -> [u32; 4] {
    let indexed = matches!(leaf, 7 | 0xb | 0xd);
    let mut entries = page.entries.iter().take(page.count as usize);
    let found = entries.find(|entry| entry.leaf == leaf && (!indexed || entry.subleaf == subleaf));
    let mut result = found.map_or([0; 4], |entry| [entry.eax, entry.ebx, entry.ecx, entry.edx]);
    match leaf {
        1 => result[1] |= u32::from(apic_id) << 24,
        0xb => (result[2], result[3]) = (result[2] | subleaf & 0xff, apic_id.into()),
        0x8000_001e => result[0] = apic_id.into(),
        _ => {}
    }
    result
}
