//! `nsgx inspect`.

use std::path::PathBuf;
use std::process::ExitCode;

use nsgx_attestation::{Document, Error};
use serde_json::{Value, json};

use super::{Result, document, finish, in_file, print};

/// The numbers that are fields of bits, and read better in hex.
const BIT_FIELDS: [&str; 10] = [
    "attributes",
    "attributes_mask",
    "current_mitigations",
    "guest_policy",
    "launch_mitigations",
    "miscselect",
    "miscselect_mask",
    "platform_info",
    "xfrm",
    "xfrm_mask",
];

#[derive(clap::Args)]
pub struct Args {
    /// Evidence, a report, an image, an enclave, a SIGSTRUCT or certificates; - is stdin
    file: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print a policy that names what the evidence or report shows, to check and then edit
    #[arg(long, conflicts_with = "json")]
    emit_policy: bool,
}

pub fn main(args: &Args) -> ExitCode {
    finish(inspect(args))
}

fn inspect(args: &Args) -> Result<()> {
    match document(&args.file)? {
        Document::Evidence(claims) | Document::SnpReport(claims) if args.emit_policy => {
            print(&claims.starting_policy())
        }
        _ if args.emit_policy => {
            let text = "--emit-policy needs evidence or an SNP report";
            Err(in_file(&args.file, Error::Input(text.into())))
        }
        document if args.json => print(&(document.to_json() + "\n")),
        document => {
            let mut text = String::new();
            outline(&json!(document), 0, &mut text);
            print(&text)
        }
    }
}

/// Writes the members of an object one to a line, and those of inner objects indented.
fn outline(object: &Value, depth: usize, text: &mut String) {
    for (key, value) in object.as_object().into_iter().flatten() {
        let label = format!("{}{}:", "  ".repeat(depth), key.replace('_', "-"));
        let inner = match value {
            Value::Array(items) => items.iter().filter(|item| item.is_object()).collect(),
            Value::Object(members) if !members.values().all(Value::is_number) => vec![value],
            _ => Vec::new(),
        };
        if inner.is_empty() {
            *text += &format!("{label:<29} {}\n", inline(key, value));
        }
        for item in inner {
            *text += &format!("{label}\n");
            outline(item, depth + 1, text);
        }
    }
}

fn inline(key: &str, value: &Value) -> String {
    let parts: Vec<_> = match value {
        Value::Null => Vec::new(),
        Value::String(text) => vec![text.clone()],
        Value::Array(items) => items.iter().map(|item| inline(key, item)).collect(),
        Value::Object(members) => {
            members.iter().map(|(key, item)| format!("{key}={item}")).collect()
        }
        _ => match value.as_u64() {
            Some(bits) if BIT_FIELDS.contains(&key) => vec![format!("{bits:#x}")],
            _ => vec![value.to_string()],
        },
    };
    if parts.is_empty() { "none".into() } else { parts.join(",") }
}
