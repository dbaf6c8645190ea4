//! The switches behind `nsgx run --emulator KEY=VALUE`.

use std::ops::Range;

use nsgx_snp_model::cpuid::Successor;
use nsgx_snp_model::host::Quirks;

use crate::{Error, Result};

/// The switches that choose between kinds of host, each with its values. The first is the default.
const CHOICES: &[(&str, &[(&str, Quirks)])] = &[
    ("interrupts", &[("held", Quirks::NONE), ("preempt", Quirks::PREEMPTS)]),
    ("pages", &[("2m", Quirks::NONE), ("4k", Quirks::SMALL_PAGES), ("mixed", Quirks::MIXED_PAGES)]),
    ("entries", &[("asked", Quirks::NONE), ("spurious", Quirks::SPURIOUS_ENTRIES)]),
    (
        "psp",
        &[
            ("ready", Quirks::NONE),
            ("busy", Quirks::BUSY_PSP),
            ("throttled", Quirks::THROTTLED_PSP),
        ],
    ),
    ("certificates", &[("table", Quirks::NONE), ("none", Quirks::NO_CERTIFICATES)]),
    ("cpuid", &[("short", Quirks::NONE), ("full", Quirks::FULL_CPUID)]),
    ("timer", &[("on", Quirks::NONE), ("dead", Quirks::DEAD_TIMER), ("none", Quirks::NO_DOORBELL)]),
    ("collude", &[("off", Quirks::NONE), ("on", Quirks::COLLUDES)]),
    ("threads", &[("single", Quirks::NONE), ("parallel", Quirks::PARALLEL)]),
    (
        "sev-status",
        &[
            ("true", Quirks::NONE),
            ("debug-swap", Quirks::DEBUG_SWAP),
            ("reflect-vc", Quirks::REFLECT_VC),
        ],
    ),
    ("tlbsync", &[("twice", Quirks::NONE), ("once", Quirks::ONE_TLBSYNC)]),
    ("xsave-size", &[("true", Quirks::NONE), ("zero", Quirks::FALSE_XSAVE_SIZE)]),
    ("lies", &[("refusal", Quirks::NONE), ("junk", Quirks::JUNK)]),
    (
        "meter",
        &[
            ("off", Quirks::NONE),
            ("exits", Quirks::METERS_EXITS),
            ("instructions", Quirks::METERS_INSTRUCTIONS),
        ],
    ),
    ("profile", &[("off", Quirks::NONE), ("on", Quirks::PROFILES)]),
];

const PROCESSORS: &[(&str, Option<Successor>)] =
    &[("milan", None), ("genoa", Some(Successor::Genoa)), ("turin", Some(Successor::Turin))];

/// The features that a host may be asked to hide, as CPUID leaves and bits of EAX to EDX.
const FEATURES: &[(&str, (u32, u32))] = &[
    ("ibpb", (0x8000_0008, 32 + 12)),
    ("nx", (0x8000_0001, 96 + 20)),
    ("pv-eoi", (0x4000_0001, 6)),
    ("rdrand", (1, 64 + 30)),
    ("smap", (7, 32 + 20)),
    ("smep", (7, 32 + 7)),
    ("umip", (7, 64 + 2)),
];

/// Switches for testing the emulator. The default is an ordinary Milan host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Options {
    /// TCB_VERSION in Milan's layout.
    pub(crate) tcb: u64,
    /// The most RAM that goes below 4 GiB.
    pub(crate) low_ram: u64,
    pub(crate) most_cpus: u32,
    pub(crate) quirks: Quirks,
    pub(crate) lie: u64,
    pub(crate) successor: Option<Successor>,
    /// One of [`FEATURES`].
    pub(crate) hidden: Option<(u32, u32)>,
    /// A range that the IGVM memory map falsely lists.
    pub(crate) false_ram: Option<Range<u64>>,
    /// More for the command line of the guest's kernel.
    pub(crate) linux: Vec<String>,
}

impl Default for Options {
    fn default() -> Self {
        let tcb = u64::from_le_bytes([4, 0, 0, 0, 0, 0, 24, 219]);
        Self {
            tcb,
            low_ram: 2 << 30,
            // Linux boots on as many in about a minute. On 255 it had not after five.
            most_cpus: 64,
            quirks: Quirks::NONE,
            lie: 0,
            successor: None,
            hidden: None,
            false_ram: None,
            linux: Vec::new(),
        }
    }
}

impl Options {
    /// Sets one switch; `docs/emulator.md` lists them.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let bad = |wanted: &str| {
            Error::new(format!("emulator option {key} is {value:?}; it must be {wanted}"))
        };
        match key {
            "tcb" => {
                let parts: Option<Vec<u8>> =
                    value.split('.').map(|part| part.parse().ok()).collect();
                let Some(&[boot_loader, tee, snp, microcode]) = parts.as_deref() else {
                    return Err(bad(
                        "BOOTLOADER.TEE.SNP.MICROCODE, each 0 to 255, such as 4.0.24.219",
                    ));
                };
                self.tcb = u64::from_le_bytes([boot_loader, tee, 0, 0, 0, 0, snp, microcode]);
            }
            "most-cpus" => self.most_cpus = value.parse().map_err(|_| bad("a number"))?,
            "low-ram" => {
                let size = value.strip_suffix('M').and_then(|digits| digits.parse::<u64>().ok());
                let size = size.filter(|size| (2..=2048).contains(size) && size.is_multiple_of(2));
                self.low_ram = size.ok_or_else(|| bad("an even size from 2M to 2048M"))? << 20;
            }
            "lie" => self.lie = value.parse().map_err(|_| bad("the number of a reply"))?,
            "linux" => self.linux.push(value.into()),
            "cpu" => self.successor = choose(PROCESSORS, value).map_err(|wanted| bad(&wanted))?,
            "hide" => self.hidden = Some(choose(FEATURES, value).map_err(|wanted| bad(&wanted))?),
            "false-ram" => {
                let hex = |text| u64::from_str_radix(text, 16).ok();
                let range =
                    value.split_once('-').and_then(|(start, end)| Some(hex(start)?..hex(end)?));
                let range = range.filter(|range| !range.is_empty());
                self.false_ram = Some(range.ok_or_else(|| bad("START-END, in hex"))?);
            }
            _ => {
                let Some((_, values)) = CHOICES.iter().find(|choice| choice.0 == key) else {
                    return Err(Error::new(format!(
                        "the emulator has no option {key:?}; it has: tcb, low-ram, most-cpus, lie, hide, \
                         false-ram, linux, cpu, {}",
                        names(CHOICES)
                    )));
                };
                choose(values, value).map_err(|wanted| bad(&wanted))?;
                values.iter().for_each(|(name, quirk)| self.quirks.set(*quirk, *name == value));
            }
        }
        Ok(())
    }
}

/// The error says what is wanted.
fn choose<T: Copy>(table: &[(&str, T)], name: &str) -> std::result::Result<T, String> {
    let found = table.iter().find(|entry| entry.0 == name);
    found.map(|entry| entry.1).ok_or_else(|| format!("one of: {}", names(table)))
}

fn names<T>(table: &[(&str, T)]) -> String {
    table.iter().map(|entry| entry.0).collect::<Vec<_>>().join(", ")
}
