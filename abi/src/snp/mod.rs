//! AMD SEV-SNP structures, one module for each.
//!
//! The sources are the APM volume 2 (24593), the firmware ABI (56860), and the GHCB (56421) and
//! SVSM (58019) specifications.

pub mod certificates;
pub mod cpuid;
pub mod ghcb;
pub mod id_block;
pub mod message;
pub mod number;
pub mod report;
pub mod secrets;
pub mod svsm;
pub mod vmsa;

/// The page table bit that makes a mapping private, on every processor that has SNP.
pub const C_BIT: u64 = 1 << 51;

/// The MSR that shows a guest its [`vmsa::features`], shifted left by two.
pub const MSR_SEV_STATUS: u32 = 0xc001_0131;

/// The #VC error code for an access to a private page that is not validated.
pub const VC_NOT_VALIDATED: u64 = 0x404;

/// Operands and results of PVALIDATE and RMPADJUST (APM volume 3).
pub mod rmp {
    pub const READ: u8 = 1;
    pub const WRITE: u8 = 2;
    pub const EXECUTE_USER: u8 = 4;
    pub const EXECUTE_SUPERVISOR: u8 = 8;
    pub const ALL: u8 = READ | WRITE | EXECUTE_USER | EXECUTE_SUPERVISOR;
    /// In RMPADJUST's RDX, above the target VMPL (bits 0 to 7) and its rights (bits 8 to 15).
    pub const VMSA: u64 = 1 << 16;

    pub const FAIL_INPUT: u32 = 1;
    pub const FAIL_PERMISSION: u32 = 2;
    pub const FAIL_INUSE: u32 = 3;
    pub const FAIL_SIZEMISMATCH: u32 = 6;
    /// No result of the instruction's: the SVSM specification's number for PVALIDATE's carry flag.
    pub const UNCHANGED: u32 = 0x10;

    /// RMPADJUST's RDX.
    pub const fn attributes(vmpl: u8, rights: u8) -> u64 {
        vmpl as u64 | (rights as u64) << 8
    }
}

/// Bits of the guest policy (firmware ABI, 4.3).
pub mod policy {
    pub const SMT: u64 = 1 << 16;
    pub const MUST_BE_ONE: u64 = 1 << 17;
    pub const MIGRATION_AGENT: u64 = 1 << 18;
    pub const DEBUG: u64 = 1 << 19;
    pub const SINGLE_SOCKET: u64 = 1 << 20;
}
