//! Byte strings that people read and type as hex.

use core::fmt;
use core::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use sha2::Digest;

use crate::error::{Error, Result, unreadable};
use crate::platform::*;

/// `N` bytes, shown as lowercase hex. Parsing also takes `0x`, capitals, colons and spaces.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Hex<const N: usize>(pub [u8; N]);

impl<const N: usize> Hex<N> {
    /// Reads 1 to `N` bytes, and pads them with zeros.
    pub fn padded(text: &str) -> Result<Self> {
        Self::pad(&decode(text)?, "")
    }

    /// No bytes at all is an error, since that is what an unset variable gives.
    fn pad(bytes: &[u8], of: &str) -> Result<Self> {
        if !(1..=N).contains(&bytes.len()) {
            return Err(unreadable!("found {} bytes{of}, wanted 1 to {N}", bytes.len()));
        }
        let mut padded = [0; N];
        padded[..bytes.len()].copy_from_slice(bytes);
        Ok(Self(padded))
    }

    /// `None` for zeros, which stand for "absent" in a report.
    pub(crate) fn unless_zero(bytes: [u8; N]) -> Option<Self> {
        (bytes != [0; N]).then_some(Self(bytes))
    }

    /// The digest of `parts`, one after another, by an algorithm that gives `N` bytes.
    pub(crate) fn digest<D: Digest>(parts: &[&[u8]]) -> Self {
        Self::finish(parts.iter().fold(D::new(), D::chain_update))
    }

    pub(crate) fn finish(hash: impl Digest) -> Self {
        Self(hash.finalize()[..].try_into().expect("the algorithm gives N bytes"))
    }
}

impl<const N: usize> fmt::Display for Hex<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&encode(&self.0))
    }
}

impl<const N: usize> fmt::Debug for Hex<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl<const N: usize> FromStr for Hex<N> {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bytes = decode(text)?;
        let found = bytes.len() * 2;
        let bytes = bytes.try_into();
        bytes.map(Self).map_err(|_| unreadable!("found {found} hex digits, wanted {}", N * 2))
    }
}

impl<const N: usize> Serialize for Hex<N> {
    fn serialize<S: Serializer>(&self, serializer: S) -> core::result::Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de, const N: usize> Deserialize<'de> for Hex<N> {
    fn deserialize<D: Deserializer<'de>>(source: D) -> core::result::Result<Self, D::Error> {
        String::deserialize(source)?.parse().map_err(de::Error::custom)
    }
}

/// The 64 bytes that a report must carry, usually a nonce or the hash of a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReportData(pub(crate) Hex<64>);

impl ReportData {
    /// Pads 1 to 64 bytes with zeros. No bytes at all is an error, since that is what an unset
    /// variable gives.
    pub fn new(bytes: &[u8]) -> Result<Self> {
        Hex::pad(bytes, " of report data").map(Self)
    }
}

impl FromStr for ReportData {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::new(&decode(text)?)
    }
}

impl<'de> Deserialize<'de> for ReportData {
    fn deserialize<D: Deserializer<'de>>(source: D) -> core::result::Result<Self, D::Error> {
        String::deserialize(source)?.parse().map_err(de::Error::custom)
    }
}

pub(crate) fn encode(bytes: &[u8]) -> String {
    let mut digits = vec![0; 2 * bytes.len()];
    ::hex::encode_to_slice(bytes, &mut digits).expect("it has room");
    String::from_utf8(digits).expect("they are ASCII")
}

/// The values of the digits in `text`, or the first character that is none.
pub(crate) fn digits(text: &str) -> core::result::Result<Vec<u8>, char> {
    text.split(|c: char| c.is_whitespace() || c == ':' || c == ',')
        .map(|word| word.strip_prefix("0x").or(word.strip_prefix("0X")).unwrap_or(word))
        .flat_map(str::chars)
        .map(|c| c.to_digit(16).and_then(|value| u8::try_from(value).ok()).ok_or(c))
        .collect()
}

pub(crate) fn decode(text: &str) -> Result<Vec<u8>> {
    let digits = digits(text)
        .map_err(|c| unreadable!("found '{}', wanted a hex digit", c.escape_default()))?;
    let is_odd = |group| self::digits(group).is_ok_and(|digits| digits.len() % 2 == 1);
    if text.contains([':', ',']) && text.split([':', ',']).any(is_odd) {
        return Err(unreadable!(
            "found half a byte between separators, wanted two digits for each"
        ));
    }
    match digits.as_chunks() {
        (pairs, []) => Ok(pairs.iter().map(|[high, low]| high << 4 | low).collect()),
        _ => Err(unreadable!("found {} hex digits, wanted an even number", digits.len())),
    }
}
