//! The JSON in which Trustee, configfs-tsm clients, go-sev-guest and Azure keep reports and
//! certificates. Members are found by name at any depth, since services nest one another's.

use alloc::sync::Arc;

use serde_json::{Map, Value};

use super::{Content, PEM, fields};
use crate::bundle::Bundle;
use crate::error::{Error, Result, escaped, unreadable};
use crate::platform::*;

/// The members that hold a file of their own, as [`fields::plain`] spells them.
const FILES: [&str; 14] = [
    "arkcert",
    "askcert",
    "attestationreport",
    "auxblob",
    "certificatechain",
    "evidence",
    "hclreport",
    "outblob",
    "primaryevidence",
    "report",
    "teeevidence",
    "vcek",
    "vcekcert",
    "vlekcert",
];
/// go-sev-guest keeps the other entries of the host's table under their GUIDs.
const LIST: &str = "92f81bc358114d3d97ffd19f88dc67ea";
const CURE: &str = "Give Trustee's evidence, go-sev-guest's attestation, an outblob and auxblob, or \
                    Azure's THIM answer; or take the value out with jq -r";

#[derive(Default)]
struct Finds {
    attestation: Option<Content>,
    bundle: Bundle,
    has_empty_table: bool,
    /// Why a member with a common name was passed over.
    stray: Option<Error>,
}

pub(super) fn read(value: &Value, layers: u8) -> Result<Content> {
    if let Some(file) = file(value) {
        return Content::layer(&file, layers);
    }
    let mut finds = Finds::default();
    finds.walk(value, layers)?;
    Ok(match finds.attestation {
        Some(Content::Report(report, mut carried)) => {
            carried.add_hosts(finds.bundle);
            Content::Report(report, carried)
        }
        Some(Content::Evidence(mut evidence)) => {
            Arc::make_mut(&mut evidence.carried).add_hosts(finds.bundle);
            Content::Evidence(evidence)
        }
        _ if !finds.bundle.is_empty() || finds.has_empty_table => Content::Bundle(finds.bundle),
        _ => match finds.stray {
            Some(error) => return Err(error),
            None => {
                Content::Other("JSON that holds no report and no certificate".into(), Some(CURE))
            }
        },
    })
}

/// A string's text, or an array's bytes.
fn file(value: &Value) -> Option<Vec<u8>> {
    match value {
        Value::String(text) => Some(text.as_bytes().into()),
        _ => fields::byte_array(value),
    }
}

impl Finds {
    fn walk(&mut self, value: &Value, layers: u8) -> Result<()> {
        match value {
            Value::Object(members) if fields::is_report(members) => {
                self.take(Content::Report(fields::report(members)?.into(), Bundle::default()))
            }
            Value::Object(members)
                if members.contains_key("cert_type") && members.contains_key("data") =>
            {
                self.entry(members, layers)
            }
            Value::Object(members) => {
                members.iter().try_for_each(|(name, value)| self.member(name, value, layers))
            }
            Value::Array(items) => items.iter().try_for_each(|item| self.walk(item, layers)),
            Value::String(text) if text.contains(PEM) => {
                match Content::layer(text.as_bytes(), layers)? {
                    bundle @ Content::Bundle(_) => self.take(bundle),
                    _ => Ok(()),
                }
            }
            _ => Ok(()),
        }
    }

    fn member(&mut self, name: &str, value: &Value, layers: u8) -> Result<()> {
        let plain = fields::plain(name);
        let in_member = |error| match error {
            Error::Input(text) => unreadable!("in the JSON's '{}': {text}", escaped(name)),
            other => other,
        };
        let content = match (&plain[..], file(value)) {
            (LIST, _) => return self.list(value),
            (plain, Some(file)) if FILES.contains(&plain) => {
                Content::layer(&file, layers).map_err(in_member)?
            }
            _ => return self.walk(value, layers),
        };
        let may_be_unrelated =
            matches!((&plain[..], &content), ("report" | "evidence", Content::Other(..)));
        match self.take(content).map_err(in_member) {
            Err(error) if may_be_unrelated => self.stray = Some(error),
            result => result?,
        }
        Ok(())
    }

    /// An entry of the host's table, as the `sev` crate writes it.
    fn entry(&mut self, members: &Map<String, Value>, layers: u8) -> Result<()> {
        let data = &members["data"];
        // Any other kind is an object with its GUID.
        match members["cert_type"].as_str().map(fields::plain).as_deref() {
            None | Some("empty") => Ok(()),
            Some("crl") => self.list(data),
            Some(_) => self.take(Content::layer(&file(data).unwrap_or_default(), layers)?),
        }
    }

    fn list(&mut self, value: &Value) -> Result<()> {
        self.bundle.add_hosts_list(&fields::bytes(value).unwrap_or_default());
        Ok(())
    }

    fn take(&mut self, content: Content) -> Result<()> {
        match content {
            Content::Blank => self.has_empty_table = true,
            Content::Bundle(bundle) => {
                self.has_empty_table |= bundle.is_empty();
                self.bundle.add(bundle);
            }
            Content::Report(..) | Content::Evidence(_) if self.attestation.is_some() => {
                return Err(unreadable!("found a second report; verify one at a time"));
            }
            Content::Report(..) | Content::Evidence(_) => self.attestation = Some(content),
            other => return Err(other.instead_of("a report or certificates")),
        }
        Ok(())
    }
}
