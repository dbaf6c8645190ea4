//! AMD's products, and the numbers and flags that depend on them (VCEK specification,
//! 57230; firmware ABI, 56860).

use core::fmt;
use core::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, escaped, unreadable};
use crate::platform::*;

/// A generation of processors with a root key of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Product {
    /// EPYC 7003.
    #[serde(alias = "milan")]
    Milan,
    /// EPYC 9004 and 8004: Genoa, Bergamo and Siena.
    #[serde(alias = "genoa")]
    Genoa,
    /// EPYC 9005.
    #[serde(alias = "turin")]
    Turin,
}

impl Product {
    pub(crate) fn of_cpu(family: u8, model: u8) -> Option<Self> {
        match (family, model >> 4) {
            (0x19, 0) => Some(Self::Milan),
            (0x19, 1 | 0xa) => Some(Self::Genoa),
            (0x1a, 0 | 1) => Some(Self::Turin),
            _ => None,
        }
    }

    /// From a leaf's productName. A stepping may follow the name, and need not be the chip's.
    pub(crate) fn of_name(name: &str) -> Option<Self> {
        match name.split('-').next()? {
            "Milan" => Some(Self::Milan),
            "Genoa" | "Bergamo" | "Siena" => Some(Self::Genoa),
            "Turin" => Some(Self::Turin),
            _ => None,
        }
    }

    /// How many bytes of the chip id name the chip.
    pub(crate) fn hardware_id_size(self) -> usize {
        if self == Self::Turin { 8 } else { 64 }
    }
}

impl fmt::Display for Product {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// The versions of a platform's firmware. They have no order as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Tcb {
    /// The first mutable code, from Turin on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fmc: Option<u8>,
    /// The PSP's boot loader.
    pub bootloader: u8,
    /// The PSP's operating system.
    pub tee: u8,
    /// The SNP firmware.
    pub snp: u8,
    /// The lowest microcode level of all cores.
    pub microcode: u8,
}

impl Tcb {
    pub(crate) fn decode(raw: u64, product: Product) -> Self {
        match (product, raw.to_le_bytes()) {
            (Product::Turin, [fmc, bootloader, tee, snp, _, _, _, microcode]) => {
                Self { fmc: Some(fmc), bootloader, tee, snp, microcode }
            }
            (_, [bootloader, tee, _, _, _, _, snp, microcode]) => {
                Self { fmc: None, bootloader, tee, snp, microcode }
            }
        }
    }

    /// The minimum that this TCB just meets.
    pub(crate) fn as_minimum(self) -> MinTcb {
        let Self { fmc, bootloader, tee, snp, microcode } = self;
        MinTcb::of([fmc, Some(bootloader), Some(tee), Some(snp), Some(microcode)])
    }
}

impl fmt::Display for Tcb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_minimum().fmt(f)
    }
}

/// The lowest accepted version of some components of a [`Tcb`]. As text: `snp=24,microcode=219`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are those of Tcb")]
pub struct MinTcb {
    pub fmc: Option<u8>,
    pub bootloader: Option<u8>,
    pub tee: Option<u8>,
    pub snp: Option<u8>,
    pub microcode: Option<u8>,
}

impl MinTcb {
    const NAMES: [&str; 5] = ["fmc", "bootloader", "tee", "snp", "microcode"];

    pub(crate) fn of([fmc, bootloader, tee, snp, microcode]: [Option<u8>; 5]) -> Self {
        Self { fmc, bootloader, tee, snp, microcode }
    }

    pub(crate) fn values(self) -> [Option<u8>; 5] {
        [self.fmc, self.bootloader, self.tee, self.snp, self.microcode]
    }

    /// The components that are set, by name.
    pub(crate) fn named(self) -> impl Iterator<Item = (&'static str, u8)> {
        Self::NAMES.into_iter().zip(self.values()).filter_map(|(name, value)| Some((name, value?)))
    }

    /// The components of `tcb` that this names.
    pub(crate) fn found_in(self, tcb: Tcb) -> Self {
        let (wanted, found) = (self.values(), tcb.as_minimum().values());
        Self::of(core::array::from_fn(|at| wanted[at].map(|_| found[at].unwrap_or(0))))
    }

    /// A component that the product lacks counts as zero.
    pub(crate) fn is_met_by(self, tcb: Tcb) -> bool {
        let mut pairs = self.values().into_iter().zip(tcb.as_minimum().values());
        pairs.all(|(wanted, found)| wanted.unwrap_or(0) <= found.unwrap_or(0))
    }
}

impl fmt::Display for MinTcb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts: Vec<_> = self.named().map(|(name, value)| format!("{name}={value}")).collect();
        f.write_str(&parts.join(","))
    }
}

impl FromStr for MinTcb {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut values = [None; 5];
        for part in text.to_ascii_lowercase().split(',') {
            let wrong = |wanted: &str| unreadable!("found '{}', wanted {wanted}", escaped(part));
            let (name, value) = part.split_once('=').ok_or_else(|| wrong("a form like snp=24"))?;
            let index = Self::NAMES.iter().position(|known| *known == name.trim());
            let index =
                index.ok_or_else(|| wrong(&format!("one of {}", Self::NAMES.join(", "))))?;
            let value = match value.trim().strip_prefix("0x") {
                Some(digits) => u8::from_str_radix(digits, 16),
                None => value.trim().parse(),
            };
            if values[index].replace(value.map_err(|_| wrong("0 to 255"))?).is_some() {
                return Err(wrong("each component once"));
            }
        }
        Ok(Self::of(values))
    }
}

/// The kind of key that signed a report.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum SigningKey {
    /// The chip's own key.
    #[serde(rename = "VCEK", alias = "vcek")]
    Vcek,
    /// A key that AMD gave to a cloud provider.
    #[serde(rename = "VLEK", alias = "vlek")]
    Vlek,
}

impl fmt::Display for SigningKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Vcek { "VCEK" } else { "VLEK" })
    }
}

/// Declares the named bits of a 64-bit field.
macro_rules! flags {
    ($(#[$doc:meta])* $type:ident { $($(#[$about:meta])* $flag:ident = $bit:literal $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum $type {
            $($(#[$about])* #[serde(rename = $name)] $flag = $bit,)*
        }

        impl $type {
            pub(crate) fn set_in(field: u64) -> Vec<Self> {
                [$(Self::$flag),*].into_iter().filter(|&flag| field >> flag as u8 & 1 == 1).collect()
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self { $(Self::$flag => $name,)* })
            }
        }
    };
}

flags! {
    /// A bit of the guest policy, which the host fixes at launch.
    GuestPolicyFlag {
        /// The VM may run with simultaneous multithreading on.
        Smt = 16 "smt",
        /// A migration agent may export the VM's memory.
        MigrationAgent = 18 "migration-agent",
        /// The host may read and write the VM's memory.
        Debug = 19 "debug",
        /// The VM runs on one socket only.
        SingleSocket = 20 "single-socket",
        /// The platform may have CXL devices or memory.
        Cxl = 21 "cxl",
        /// Memory must be encrypted with AES-256-XTS.
        Aes256Xts = 22 "aes-256-xts",
        /// Power metering must be off.
        RaplDisabled = 23 "rapl-disabled",
        /// The host must not see ciphertext.
        CiphertextHiding = 24 "ciphertext-hiding",
        /// The host may not move or swap the VM's pages.
        PageSwapDisabled = 25 "page-swap-disabled",
    }
}

flags! {
    /// A bit of PLATFORM_INFO.
    PlatformFlag {
        /// Simultaneous multithreading is on.
        Smt = 0 "smt",
        /// Transparent memory encryption is on.
        Tsme = 1 "tsme",
        /// Memory has error correction.
        Ecc = 2 "ecc",
        /// Power metering is off.
        RaplDisabled = 3 "rapl-disabled",
        /// The host can't see ciphertext.
        CiphertextHiding = 4 "ciphertext-hiding",
        /// The firmware has found no aliased memory.
        AliasCheck = 5 "alias-check",
        /// The IOMMU can't be made to write to guests' memory.
        IommuWriteSafe = 6 "iommu-write-safe",
        /// Trusted I/O is on.
        Tio = 7 "tio",
    }
}
