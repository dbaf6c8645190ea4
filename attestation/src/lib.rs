//! Verifies nsgx evidence and SEV-SNP reports, and predicts the measurements in them.
//!
//! A [`Verifier`] holds certificates and checks signatures. A [`Policy`] says what to trust.
//!
//! ```no_run
//! use nsgx_attestation::{Policy, Verifier};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let nonce = [0; 32];
//! let mut verifier = Verifier::new();
//! verifier.add_certificates(&std::fs::read("vcek.der")?)?;
//! let mut policy = Policy::parse(&std::fs::read("policy.toml")?)?;
//! policy.report_data = Some(nsgx_attestation::ReportData::new(&nonce)?);
//! verifier.verify(&std::fs::read("evidence.bin")?, &policy)?;
//! # Ok(())
//! # }
//! ```
//!
//! A function that takes a file takes it raw, as hex, as base64 or in the wrappers of other tools.
//! [`Verifier::verify_raw`] is for a caller that reads the same bytes itself.
//!
//! Without its default features it also builds for enclaves and WebAssembly, and for
//! `x86_64-unknown-none` with only `alloc`. There it reads no IGVM image and no folder.

#![no_std]
#![warn(missing_docs)]

#[macro_use]
extern crate alloc;
#[cfg(not(target_os = "none"))]
extern crate std;

mod advisories;
mod amd;
mod appraise;
mod authorities;
mod bundle;
mod chain;
mod crl;
mod document;
mod enclave;
mod endorse;
mod error;
mod evidence;
mod forms;
mod hex;
#[cfg(not(portable))]
mod image;
mod input;
mod intel;
mod kds;
mod platform;
mod policy;
mod ra_tls;
mod report;
mod signature;
mod template;
mod time;
#[cfg(feature = "tls")]
pub mod tls;
mod verdict;
mod verifier;
mod x509;

pub use amd::{GuestPolicyFlag, MinTcb, PlatformFlag, Product, SigningKey, Tcb};
pub use document::{CertificateClaims, Claims, Document, PublicKey};
pub use enclave::{SigStruct, Stream};
pub use error::Error;
pub use evidence::{EnclaveClaims, is_evidence};
pub use hex::{Hex, ReportData};
#[cfg(not(portable))]
pub use image::{IdBlock, Image, launch_digest};
pub use input::MAX_INPUT_SIZE;
#[cfg(feature = "fetch")]
pub use kds::client::KeyServer;
pub use platform::SystemTime;
pub use policy::Policy;
pub use ra_tls::TlsClaims;
pub use report::{Cpu, SnpClaims};
pub use time::parse_time;
pub use verdict::{Check, Collateral, Outcome, Verdict, to_json};
pub use verifier::Verifier;
