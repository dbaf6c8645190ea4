//! The SGX machine: EPCM, leaves, measurement and keys.
//!
//! Each leaf follows the Operation section of its page in Intel's manual (SDM volume 3D, "SGX
//! Instruction References"): the checks in that order, then the effects. `docs/sgx.md` lists the
//! differences. The lock order is in `epcm.rs`.

#![no_std]
#![forbid(unsafe_code)]
#![deny(
    clippy::arithmetic_side_effects,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic,
    clippy::unwrap_used
)]

extern crate alloc;

mod encls;
mod epcm;
mod keys;
mod memory;
mod platform;
mod secs;
mod signature;
mod thread;
mod xsave;

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use nsgx_abi::address::EpcPage;
use nsgx_abi::paging::USER_END;
use nsgx_abi::sgx::{CpuSvn, Report, TargetInfo, attribute, miscselect};

pub use nsgx_crypto::{Features, HmacKey};
pub use platform::*;
pub use thread::{Running, Trap};
pub use xsave::{KNOWN_XFRM, xsave_size};

/// An EID's low bits are its colour, which picks its set of shadow page tables. Colours are kept
/// even among the enclaves that exist, whichever have ended, so no set fills before the others.
const COLOURS: u8 = 128;

/// The ATTRIBUTES bits that ECREATE accepts. It insists on MODE64BIT.
pub const ATTRIBUTES: u64 = attribute::DEBUG
    | attribute::MODE64BIT
    | attribute::PROVISIONKEY
    | attribute::EINITTOKEN_KEY
    | attribute::KSS
    | attribute::AEXNOTIFY;

/// The MISCSELECT bits that ECREATE accepts.
pub const MISCSELECT: u32 = miscselect::EXINFO;

/// What a [`Machine`] is made from.
pub struct Config {
    /// EPC pages that are backed from the start.
    pub boot_pages: u32,
    /// Those, plus the slots for lent pages.
    pub max_pages: u32,
    /// The XCR0 bits that the CPU has. Those outside 0x2e7 are ignored.
    pub xfrm: u64,
    /// What reports show, and the newest that EGETKEY takes.
    pub cpu_svn: CpuSvn,
    /// Random at each boot. The report key, its id and the paging key come from it.
    pub seed: [u8; 32],
    /// The instructions that hashes, keys and paging may use.
    pub features: Features,
}

/// What all CPUs share of SGX. It takes 64 bytes of heap for each of `max_pages`, and never more.
pub struct Machine {
    epcm: epcm::Epcm,
    keys: keys::Keys,
    boot_pages: u32,
    xfrm: u64,
    features: Features,
    /// The next EID, less its colour. Like the next field, it is never zero and takes centuries to wrap.
    next_id: AtomicU64,
    /// The version, and so the nonce, of the next page that EWB writes.
    next_version: AtomicU64,
    /// How many enclaves have each colour.
    colours: [AtomicU64; COLOURS as usize],
    lent_pages: AtomicU64,
}

impl Machine {
    /// A machine whose EPC is all free.
    pub fn new(config: Config) -> Self {
        Self {
            epcm: epcm::Epcm::new(config.boot_pages, config.max_pages),
            keys: keys::Keys::new(&config),
            boot_pages: config.boot_pages,
            xfrm: config.xfrm & KNOWN_XFRM,
            features: config.features,
            next_id: AtomicU64::new(COLOURS.into()),
            next_version: AtomicU64::new(1),
            colours: [const { AtomicU64::new(0) }; _],
            lent_pages: AtomicU64::new(0),
        }
    }

    /// A new EID, of the first of the rarest colours. A race makes it less even, and no less unique.
    fn new_id(&self) -> u64 {
        let rarest = (0..).zip(&self.colours).min_by_key(|(_, count)| count.load(Relaxed));
        let id = self.next_id.fetch_add(COLOURS.into(), Relaxed)
            | rarest.map_or(0, |(colour, _)| colour);
        self.of_colour(id).fetch_add(1, Relaxed);
        id
    }

    #[expect(clippy::indexing_slicing, reason = "a remainder")]
    fn of_colour(&self, id: u64) -> &AtomicU64 {
        &self.colours[usize::from(id.to_le_bytes()[0] % COLOURS)]
    }

    /// How many pages the EPCM shows as valid.
    pub fn valid_pages(&self) -> u32 {
        self.epcm.valid_pages()
    }

    /// The EID of the enclave whose SECS is `secs`. It is never zero, and no other enclave ever
    /// has it. While the page changes hands the answer may be wrong, so [`Self::enter`] checks it.
    #[inline]
    pub fn enclave_id(&self, secs: EpcPage) -> Option<u64> {
        self.epcm.page(secs)?.as_enclave().map(epcm::Enclave::id)
    }

    /// Whether `report` came from an EREPORT on this machine, aimed at the quoting identity.
    pub fn verify_quoting_report(&self, report: &[u8; size_of::<Report>()]) -> bool {
        self.keys.verify_for_quoting(&zerocopy::transmute!(*report))
    }

    /// The quoting identity's report of `digest`, unless `target` is that identity.
    pub fn report_as_quoting(&self, target: &TargetInfo, digest: [u8; 32]) -> Option<Report> {
        self.keys.report_as_quoting(target, digest)
    }
}

/// One of the manual's checks: the leaf goes on only if `condition` holds.
#[inline(always)]
fn require<E>(condition: bool, failure: E) -> Result<(), E> {
    if condition {
        return Ok(());
    }
    core::hint::cold_path();
    Err(failure)
}

fn is_zero(bytes: &[u8]) -> bool {
    let (words, rest) = bytes.as_chunks();
    let all = words.iter().fold(0, |all, word| all | u64::from_ne_bytes(*word));
    rest.iter().fold(all, |all, &byte| all | u64::from(byte)) == 0
}
