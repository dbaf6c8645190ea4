//! The ways in which a verification can end without trust.

use core::fmt;

use crate::platform::*;
use crate::{Check, Verdict};

/// Why nothing was trusted. `Display` gives sentences that are safe to print on a terminal.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Error {
    /// A file or a value can't be read.
    Input(String),
    /// The policy can't be read, contradicts itself or proves nothing.
    Policy(String),
    /// A check failed.
    Refused(Box<Verdict>),
    /// A certificate or revocation list can't be had. Another try may succeed.
    Unavailable(String),
}

impl Error {
    /// A refusal before any claim could be read.
    pub(crate) fn refused(check: Check) -> Self {
        Self::Refused(Box::new(Verdict::of(vec![check])))
    }

    /// An unknown version or product is a refusal only where something is judged.
    pub(crate) fn into_unreadable(self) -> Self {
        Self::Input(self.to_string())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Input(text) | Self::Policy(text) | Self::Unavailable(text) => f.write_str(text),
            Self::Refused(verdict) => {
                let failures: Vec<_> = verdict.failures().map(Check::to_string).collect();
                f.write_str(&failures.join("\n"))
            }
        }
    }
}

impl core::error::Error for Error {}

pub(crate) type Result<T> = core::result::Result<T, Error>;

/// Makes an [`Error::Input`] as `format!` makes a string.
macro_rules! unreadable {
    ($($argument:tt)*) => { $crate::Error::Input(format!($($argument)*)) };
}
pub(crate) use unreadable;

/// Text from an untrusted file, with everything but printable ASCII escaped.
pub(crate) fn escaped(text: &str) -> String {
    let mut result = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            ' '..='~' => result.push(character),
            _ => result.extend(character.escape_default()),
        }
    }
    result
}
