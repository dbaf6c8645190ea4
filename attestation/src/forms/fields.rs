//! Puts a report together again from its fields, as the `sev` crate and go-sev-guest keep it.
//!
//! The signature is then checked over the bytes that result, and the claims are read from those. So
//! a field that was changed or lost on the way refuses the report, and can't be trusted by mistake.

use alloc::collections::BTreeMap;
use core::mem::offset_of;

use nsgx_abi::snp::number::Number;
use nsgx_abi::snp::report::{Report as Raw, Signature};
use serde_json::{Map, Value};

use crate::error::{Result, escaped, unreadable};
use crate::input;
use crate::platform::*;
use crate::report::{Report, SIZE};

macro_rules! at {
    ($field:ident) => {
        offset_of!(Raw, $field)
    };
}

/// Each field's names, its offset and its size. A member of an inner object has both names in one.
const FIELDS: &[(&[&str], usize, usize)] = &[
    (&["version"], at!(version), 4),
    (&["guestsvn"], at!(guest_svn), 4),
    (&["policy"], at!(policy), 8),
    (&["familyid"], at!(family_id), 16),
    (&["imageid"], at!(image_id), 16),
    (&["vmpl"], at!(vmpl), 4),
    (&["sigalgo", "signaturealgo"], at!(signature_algorithm), 4),
    (&["currenttcb"], at!(current_tcb), 8),
    (&["platinfo", "platforminfo"], at!(platform_info), 8),
    (&["keyinfo", "signerinfo", "authorkeyen"], at!(key_info), 4),
    (&["reportdata"], at!(report_data), 64),
    (&["measurement"], at!(measurement), 48),
    (&["hostdata"], at!(host_data), 32),
    (&["idkeydigest"], at!(id_key_digest), 48),
    (&["authorkeydigest"], at!(author_key_digest), 48),
    (&["reportid"], at!(report_id), 32),
    (&["reportidma"], at!(migration_agent_report_id), 32),
    (&["reportedtcb"], at!(reported_tcb), 8),
    (&["cpuidfamid"], at!(cpuid), 1),
    (&["cpuidmodid"], at!(cpuid) + 1, 1),
    (&["cpuidstep"], at!(cpuid) + 2, 1),
    (&["chipid"], at!(chip_id), 64),
    (&["committedtcb"], at!(committed_tcb), 8),
    (&["currentbuild"], at!(current_firmware), 1),
    (&["currentminor"], at!(current_firmware) + 1, 1),
    (&["currentmajor"], at!(current_firmware) + 2, 1),
    (&["committedbuild"], at!(committed_firmware), 1),
    (&["committedminor"], at!(committed_firmware) + 1, 1),
    (&["committedmajor"], at!(committed_firmware) + 2, 1),
    (&["launchtcb"], at!(launch_tcb), 8),
    (&["launchmitvector"], at!(launch_mitigations), 8),
    (&["currentmitvector"], at!(current_mitigations), 8),
    (&["currentetcb"], 0x220, 32),
    (&["launchetcb"], 0x240, 32),
    (&["committedetcb"], 0x260, 32),
    (&["signature"], at!(signature), size_of::<Signature>()),
    (&["signaturer"], at!(signature) + offset_of!(Signature, r), size_of::<Number>()),
    (&["signatures"], at!(signature) + offset_of!(Signature, s), size_of::<Number>()),
    // Before its version 6, `sev` kept the fields that it did not know in these.
    (&["reserved1"], at!(cpuid), 24),
    (&["reserved4"], at!(launch_mitigations), 168),
];

/// A name without its case and its separators.
pub(super) fn plain(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).map(|c| c.to_ascii_lowercase()).collect()
}

pub(super) fn is_report(members: &Map<String, Value>) -> bool {
    ["version", "measurement", "signature"].iter().all(|name| members.contains_key(*name))
}

/// A field that is absent is zero, as in protobuf.
pub(super) fn report(members: &Map<String, Value>) -> Result<Report> {
    // By its plain name, each value with the name that the file gives it.
    let mut values = BTreeMap::new();
    for (name, value) in members {
        let parts = match value {
            // No field has a long name, and each part would copy it.
            _ if name.len() > 64 => Vec::new(),
            Value::Object(inner) if !plain(name).ends_with("tcb") => {
                inner.iter().map(|(part, value)| (format!("{name}.{part}"), value)).collect()
            }
            Value::Null => Vec::new(),
            _ => vec![(name.clone(), value)],
        };
        values.extend(parts.into_iter().map(|(name, value)| (plain(&name), (name, value))));
    }
    let mut report = [0; SIZE];
    for &(names, offset, size) in FIELDS {
        let Some((name, value)) = names.iter().find_map(|name| values.get(*name)) else {
            continue;
        };
        let bytes = sized(value, size).ok_or_else(|| {
            unreadable!(
                "the report's field {} is not a whole number or an array that fits {size} bytes",
                escaped(name)
            )
        })?;
        report[offset..][..size].copy_from_slice(&bytes);
    }
    if let Some(&[low, middle, high, top]) =
        values.get("cpuid1eaxfms").and_then(|(_, eax)| sized(eax, 4)).as_deref()
    {
        let family = (middle & 15).wrapping_add(top << 4 | high >> 4);
        report[at!(cpuid)..][..3].copy_from_slice(&[family, high << 4 | low >> 4, low & 15]);
    }
    Report::new(&report)
}

fn sized(value: &Value, size: usize) -> Option<Vec<u8>> {
    let number = match value {
        Value::Object(parts) => return tcb(parts).filter(|bytes| bytes.len() == size),
        // Protobuf's JSON has 64-bit numbers in strings.
        Value::String(digits) if size <= 8 => digits.parse().ok()?,
        Value::Number(number) => number.as_u64()?,
        _ => return bytes(value).filter(|bytes| bytes.len() == size),
    };
    let bytes = number.to_le_bytes();
    let (low, high) = bytes.split_at_checked(size)?;
    high.iter().all(|&byte| byte == 0).then(|| low.into())
}

/// `sev` gives an FMC for exactly those products that have Turin's layout.
fn tcb(parts: &Map<String, Value>) -> Option<Vec<u8>> {
    let part = |name| u8::try_from(parts.get(name)?.as_u64()?).ok();
    let [bootloader, tee, snp, microcode] = ["bootloader", "tee", "snp", "microcode"].map(part);
    Some(match part("fmc") {
        Some(fmc) => vec![fmc, bootloader?, tee?, snp?, 0, 0, 0, microcode?],
        None => {
            let reserved = parts.get("_reserved").map_or(Some(vec![0; 4]), byte_array)?;
            [&[bootloader?, tee?], &reserved[..], &[snp?, microcode?]].concat()
        }
    })
}

/// An array of bytes, or a string of base64.
pub(super) fn bytes(value: &Value) -> Option<Vec<u8>> {
    match value {
        Value::String(text) => input::base64(text).ok(),
        _ => byte_array(value),
    }
}

pub(super) fn byte_array(value: &Value) -> Option<Vec<u8>> {
    value.as_array()?.iter().map(|item| u8::try_from(item.as_u64()?).ok()).collect()
}
