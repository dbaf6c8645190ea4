//! The file that lists advisories. `docs/advisories.md` specifies it.

use alloc::collections::BTreeMap;

use serde::Deserialize;
use serde::de;

use crate::error::{Result, escaped, unreadable};
use crate::platform::*;
use crate::time::Day;
use crate::{Cpu, Hex, MinTcb, PlatformFlag, Product, input};

const VERSION: i64 = 1;
/// Each is judged against every fix.
const MOST_CPUS: usize = 32;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(super) struct Table {
    #[serde(rename = "version")]
    _version: de::IgnoredAny,
    pub date: Day,
    /// The key digests of other roots than AMD's under which the advisories apply.
    #[serde(default)]
    pub also_under: Vec<Hex<32>>,
    #[serde(default, rename = "cpu")]
    pub cpus: BTreeMap<Name, Vec<CpuId>>,
    #[serde(default, rename = "advisory")]
    pub advisories: Vec<Advisory>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(super) struct Advisory {
    pub name: Name,
    pub alias: Option<Name>,
    pub published: Day,
    pub lets_the_host: String,
    pub fixes: Vec<Fix>,
}

/// What some processors need.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(super) struct Fix {
    pub cpus: Vec<Name>,
    pub products: Vec<Product>,
    pub unaffected: bool,
    pub no_fix: bool,
    pub tcb: MinTcb,
    pub mitigation_bit: Option<u8>,
    pub platform: Option<PlatformFlag>,
    pub or_smt_off: bool,
    /// The parts of the fix whose values we don't have.
    pub unknown: Vec<Name>,
}

impl Fix {
    /// The parts whose values it gives, as `unknown` names them.
    pub fn parts(&self) -> impl Iterator<Item = &'static str> {
        let others =
            [self.mitigation_bit.map(|_| "mitigation-bit"), self.platform.map(|_| "platform")];
        self.tcb.named().map(|(name, _)| name).chain(others.into_iter().flatten())
    }

    /// A slip must not leave an entry that seems to check something and does not.
    fn validate(&self, is_cpu: impl Fn(&Name) -> bool) -> core::result::Result<(), String> {
        let has_level = self.parts().next().is_some() || !self.unknown.is_empty();
        if let Some(Name(name)) = self.cpus.iter().find(|name| !is_cpu(name)) {
            Err(format!("the CPU {name} is in no [cpu] table"))
        } else if self.cpus.is_empty() && self.products.is_empty() {
            Err("a fix names no cpus and no products".into())
        } else if [self.unaffected, self.no_fix, has_level].iter().filter(|&&is| is).count() != 1 {
            Err("a fix needs exactly one of: levels (tcb, mitigation-bit, platform), no-fix, unaffected".into())
        } else if self.mitigation_bit.is_some_and(|bit| bit > 63) {
            Err("mitigation-bit is the number of a bit, from 0 to 63".into())
        } else {
            Ok(())
        }
    }
}

impl Table {
    /// `is_known` says whether an earlier table has a CPU of that name.
    pub fn parse(file: &[u8], is_known: impl Fn(&Name) -> bool) -> Result<Self> {
        let table: Self = input::versioned_toml(file, "table of advisories", VERSION)?;
        if table.cpus.len() > MOST_CPUS {
            return Err(unreadable!(
                "found {} names of CPUs, wanted at most {MOST_CPUS}",
                table.cpus.len()
            ));
        }
        for advisory in &table.advisories {
            let wrong = |why| unreadable!("in {}: {why}", advisory.name.0);
            if advisory.fixes.is_empty() {
                return Err(wrong("fixes is empty".into()));
            }
            for fix in &advisory.fixes {
                fix.validate(|name| table.cpus.contains_key(name) || is_known(name))
                    .map_err(wrong)?;
            }
        }
        Ok(table)
    }
}

/// A word that can stand in a command line and in a list with commas.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Name(pub String);

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(name: String) -> core::result::Result<Self, String> {
        let is_word = name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        if is_word && name.len() <= 40 {
            Ok(Self(name))
        } else {
            Err(format!("found '{}', wanted up to 40 letters, digits, - . or _", escaped(&name)))
        }
    }
}

/// Family, model and stepping in hex, like `19/a0/2`.
#[derive(Debug, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct CpuId(pub Cpu, pub Product);

impl TryFrom<String> for CpuId {
    type Error = &'static str;

    fn try_from(text: String) -> core::result::Result<Self, Self::Error> {
        let numbers: Option<Vec<_>> =
            text.split('/').map(|part| u8::from_str_radix(part, 16).ok()).collect();
        let known = numbers.and_then(|numbers| {
            let [family, model, stepping] = numbers.try_into().ok()?;
            Some(Self(Cpu { family, model, stepping }, Product::of_cpu(family, model)?))
        });
        known.ok_or(
            "wanted the family, model and stepping of a Milan, Genoa or Turin in hex, like 19/a0/2",
        )
    }
}
