//! The multiplication that checking an RSA-3072 signature takes. `crypto-bigint`'s takes twice
//! the instructions, and in Rust the compiler loses the carry flag between limbs.

core::arch::global_asm!(include_str!("product.s"));

unsafe extern "sysv64" {
    fn multiply_3072(product: &mut [u64; 96], left: &[u64; 48], right: &[u64; 48]);
}

/// The lowest limb of each number is first.
pub fn product(left: &[u64; 48], right: &[u64; 48]) -> [u64; 96] {
    let mut product = [0; _];
    // SAFETY: every x86-64 CPU has its instructions, and it keeps to the three arrays.
    unsafe { multiply_3072(&mut product, left, right) };
    product
}
