//! The numbers of P-384 as the firmware's structures hold them.

/// Little-endian, and padded with zeros.
pub type Number = [u8; 72];

/// From the form that all other software uses.
pub fn from_big_endian(bytes: &[u8]) -> Number {
    core::array::from_fn(|index| bytes.iter().rev().nth(index).copied().unwrap_or(0))
}

/// `None` if the padding is not zero.
pub fn to_big_endian(number: &Number) -> Option<[u8; 48]> {
    (number[48..] == [0; 24]).then(|| core::array::from_fn(|index| number[47 - index]))
}
