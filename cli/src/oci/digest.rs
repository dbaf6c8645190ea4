//! SHA-256 digests, as images write them.

use std::fmt;
use std::io::{self, Read};

use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest::{Context as Hash, SHA256};
use nsgx_attestation::Hex;
use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest([u8; 32]);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        let mut hash = Hash::new(&SHA256);
        hash.update(bytes);
        Self::finish(hash)
    }

    fn finish(hash: Hash) -> Self {
        Self(hash.finish().as_ref().try_into().expect("SHA-256 has 32 bytes"))
    }

    pub fn hex(self) -> String {
        Hex(self.0).to_string()
    }

    pub fn check(self, found: Self) -> Result<()> {
        ensure!(found == self, "what should be {self} has the digest {found}");
        Ok(())
    }
}

impl TryFrom<String> for Digest {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let hex = text.strip_prefix("sha256:").and_then(|hex| hex.parse::<Hex<32>>().ok());
        Ok(Self(hex.with_context(|| format!("{text:.80?} is no SHA-256 digest"))?.0))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", self.hex())
    }
}

/// Hashes what is read through it.
pub struct Hashing<R>(R, Hash);

impl<R: Read> Hashing<R> {
    pub fn new(reader: R) -> Self {
        Self(reader, Hash::new(&SHA256))
    }

    /// Reads the rest.
    pub fn finish(mut self) -> io::Result<Digest> {
        io::copy(&mut self, &mut io::sink())?;
        Ok(Digest::finish(self.1))
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&size| self.1.update(&buffer[..size]))
    }
}
