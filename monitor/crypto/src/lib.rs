//! SHA-256, AES-GCM and two MACs, with the CPU's instructions where it has them; ECDSA; and RSA's product.
//!
//! The monitor's target is soft-float, so only assembly can reach those instructions. Each routine
//! has no branch or address that depends on a secret, and leaves the vector registers as it found
//! them. None has a VEX prefix, so they work whatever XCR0 is, and keep the registers' upper parts.

#![no_std]
#![expect(unsafe_code, reason = "calls the assembly")]
#![deny(
    clippy::arithmetic_side_effects,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic,
    clippy::unwrap_used
)]

extern crate alloc;

#[expect(clippy::arithmetic_side_effects, reason = "arithmetic in fields")]
mod ecdsa;
mod gcm;
mod mac;
mod product;
mod sha256;

// Together, since they share macros.
core::arch::global_asm!(
    concat!(include_str!("vectors.s"), include_str!("gcm.s"), include_str!("sha256.s")),
    constants = sym sha256::ROUND_CONSTANTS,
);

pub use ecdsa::Secret;
pub use gcm::{Aes128Gcm, Refused};
pub use mac::{HmacKey, cmac};
pub use product::product;
pub use sha256::Sha256;

/// Proof of which instructions may be used.
#[derive(Clone, Copy, Debug)]
pub struct Features {
    sha: bool,
    aes: bool,
}

impl Features {
    /// Only the portable code of `sha2`, `aes-gcm` and `cmac`.
    pub const NONE: Self = Self { sha: false, aes: false };

    /// From ECX of CPUID leaf 1 and EBX of leaf 7.
    ///
    /// # Safety
    /// The CPU has each feature that they show. Wherever the result is used, CR4.OSFXSR is set.
    pub unsafe fn from_cpuid(basic: u32, structured: u32) -> Self {
        let [pclmulqdq, ssse3, aes] = [1, 9, 25].map(|bit| basic >> bit & 1 != 0);
        Self { sha: ssse3 && structured & 1 << 29 != 0, aes: ssse3 && aes && pclmulqdq }
    }

    /// Asks the CPU. The monitor can't: the host would answer.
    #[cfg(not(target_os = "none"))]
    pub fn detect() -> Self {
        use core::arch::x86_64::{__cpuid, __cpuid_count};
        let structured = if __cpuid(0).eax >= 7 { __cpuid_count(7, 0).ebx } else { 0 };
        // SAFETY: under an operating system SSE is on.
        unsafe { Self::from_cpuid(__cpuid(1).ecx, structured) }
    }

    /// Whether [`Sha256`] uses SHA-NI.
    pub fn has_sha(self) -> bool {
        self.sha
    }

    /// Whether [`Aes128Gcm`] and [`cmac()`] use AES-NI, and the first PCLMULQDQ.
    pub fn has_aes(self) -> bool {
        self.aes
    }
}
