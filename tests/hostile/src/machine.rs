//! The processor and memory. Addresses are guest-physical, and mapped one to one.

#![allow(unsafe_code, reason = "raw memory and privileged instructions")]

use core::arch::{asm, global_asm};
use core::hint::black_box;

use nsgx_abi::paging::{ACCESSED, DIRTY, LARGE, PRESENT, WRITABLE};
use nsgx_abi::snp::{C_BIT, ghcb};
use zerocopy::{FromBytes, IntoBytes};

pub const SECRETS: u64 = 0x80_0000;
pub const CALLING_AREA: u64 = SECRETS + 0x2000;
/// Two pages for each vCPU's arguments.
pub const BUFFERS: u64 = CALLING_AREA + 0x2000;
pub const STACK_TOP: u64 = SECRETS + 0x6_0000;
pub const SECOND_STACK_TOP: u64 = STACK_TOP - 0x4_0000;
pub const PAGE_TABLE: u64 = 0xfffc_0000;
/// Add this to reach an address below 1 GiB without the C-bit.
pub const SHARED_VIEW: u64 = 512 << 30;
pub const CR0: u64 = 0x8001_0033;
/// PAE, OSFXSR and OSXSAVE.
pub const CR4: u64 = 0x4_0220;
pub const EFER: u64 = 0x1900;
const TABLE: u64 = PRESENT | WRITABLE | ACCESSED;

global_asm!(
    include_str!("boot.s"),
    c_bit = const C_BIT,
    table = const TABLE,
    gigabyte = const TABLE | DIRTY | LARGE,
    cr0 = const CR0,
    cr4 = const CR4,
    efer = const EFER,
    secrets = const SECRETS,
    calling_area = const CALLING_AREA,
    stack_top = const STACK_TOP,
    main = sym crate::main,
    options(att_syntax),
);

/// The machine code of some lines of assembly.
macro_rules! code {
    ($($line:literal),* $(,)?) => {{
        let (start, end): (*const u8, usize);
        #[allow(unsafe_code, reason = "the lines are data here, and run only in an enclave")]
        // SAFETY: only the two LEAs run, and the labels enclose read-only bytes.
        unsafe {
            core::arch::asm!(
                "lea {}, [rip + 88f]", "lea {}, [rip + 89f]",
                ".pushsection .rodata.code, \"a\"", "88:", $($line,)* "89:", ".popsection",
                out(reg) start, out(reg) end,
            );
            core::slice::from_raw_parts(start, end - start as usize)
        }
    }};
}

/// `address` must be in no Rust object.
pub fn read<T: FromBytes>(address: u64) -> T {
    // SAFETY: any bytes are a `T`. `black_box` keeps this access from being merged with another.
    unsafe { black_box(address as *const T).read_unaligned() }
}

/// `address` must be in no Rust object.
pub fn write<T: IntoBytes>(address: u64, value: T) {
    // SAFETY: as for `read`.
    unsafe { black_box(address as *mut T).write_unaligned(value) }
}

pub fn set_ghcb_msr(value: u64) {
    // SAFETY: the MSR only carries a value to the host.
    unsafe { asm!("wrmsr", in("ecx") ghcb::MSR, in("eax") value as u32, in("edx") value >> 32) }
}

/// VMGEXIT with RAX, RCX, RDX and R8. Returns RAX and RCX, which the monitor may have changed.
pub fn vmgexit(request: u64, [mut rax, mut rcx, rdx, r8]: [u64; 4]) -> [u64; 2] {
    set_ghcb_msr(request);
    // SAFETY: no scenario gives the monitor or the host an address in a Rust object.
    unsafe { asm!("rep vmmcall", inout("rax") rax, inout("rcx") rcx, in("rdx") rdx, in("r8") r8) }
    [rax, rcx]
}

pub fn vmmcall(mut rax: u64, [rdi, rsi, rdx]: [u64; 3]) -> u64 {
    // SAFETY: as for `vmgexit`, but for addresses that the host only reads.
    unsafe { asm!("vmmcall", inout("rax") rax, in("rdi") rdi, in("rsi") rsi, in("rdx") rdx) }
    rax
}

/// Gives a less privileged VMPL all rights to a page.
pub fn grant(page: u64, vmpl: u64) {
    let mut result = page;
    // SAFETY: it changes no memory.
    unsafe { asm!("rmpadjust", inout("rax") result, in("rcx") 0, in("rdx") 0xf00 | vmpl) }
    assert_eq!(result as u32, 0);
}

/// All the vector registers that VMPL1 has.
pub fn save_vectors(page: u64) {
    // SAFETY: this program uses no vector register, and the page holds no Rust object.
    unsafe { asm!("xsetbv", "xsave64 [{}]", in(reg) page, in("eax") 7, in("ecx") 0, in("edx") 0) }
}

/// Which vCPU this is.
pub fn cpu() -> u64 {
    let local = 0_u8;
    u64::from((black_box(&raw const local) as u64) < SECOND_STACK_TOP)
}

pub fn terminate(code: u64) -> ! {
    loop {
        vmgexit(code << 16 | 15 << 12 | ghcb::msr::TERMINATE, [0; 4]);
    }
}
