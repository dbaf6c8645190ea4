//! Undoes what mail, editors and shells do to a binary file.

use alloc::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::error::{Result, escaped, unreadable};
use crate::hex;
use crate::platform::*;

/// The most bytes that a report, evidence, a policy or a file of certificates may have.
pub const MAX_INPUT_SIZE: usize = 1 << 20;

pub(crate) fn check_size(file: &[u8]) -> Result<()> {
    match file.len() {
        0 => Err(unreadable!("the file is empty")),
        1..=MAX_INPUT_SIZE => Ok(()),
        _ => {
            Err(unreadable!("the file is larger than 1 MiB; a report or certificate has a few KiB"))
        }
    }
}

/// The file as UTF-8, or as UTF-16 after its byte order mark, and whether any of it was neither.
pub(crate) fn text(file: &[u8]) -> (Cow<'_, str>, bool) {
    let (text, _, is_damaged) = encoding_rs::UTF_8.decode(file);
    (text, is_damaged)
}

/// Without the white space around it. DOS ends a file with Ctrl-Z, and a C program may write its
/// string's NUL.
pub(crate) fn trimmed(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || ['\x1a', '\0', '\u{feff}'].contains(&c))
}

/// Reads a TOML file that must have this version. `kind` says what it is.
pub(crate) fn versioned_toml<T: DeserializeOwned>(
    file: &[u8],
    kind: &str,
    version: i64,
) -> Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        version: Option<i64>,
    }

    check_size(file)?;
    let (text, is_damaged) = text(file);
    // Text that was copied from a web page may have no-break spaces.
    let text = text.replace("\r\n", "\n").replace('\r', "\n").replace('\u{a0}', " ");
    let text = text.trim_end_matches(['\x1a', '\0']).replace('\u{feff}', "");
    let located = |error: toml::de::Error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        let index = before.matches('\n').count();
        let line: String = text.lines().nth(index).unwrap_or_default().chars().take(40).collect();
        if is_damaged && line.contains(char::REPLACEMENT_CHARACTER) {
            return unreadable!(
                "found a binary file, or text that is not UTF-8 in line {}; wanted a TOML {kind}",
                index + 1
            );
        }
        unreadable!("line {} ({}): {}", index + 1, escaped(line.trim()), escaped(error.message()))
    };
    // The version comes first, since a later one's keys would be unknown.
    match toml::from_str::<Versioned>(&text).map_err(located)?.version {
        Some(found) if found == version => toml::from_str(&text).map_err(located),
        Some(other) => Err(unreadable!(
            "found {kind} version {other}, wanted {version}; a newer one needs a newer nsgx"
        )),
        None => Err(unreadable!("the {kind} needs the line: version = {version}")),
    }
}

/// Decodes hex or base64. Nothing that we read is short enough for its base64 to look like hex.
pub(crate) fn decode(text: &str) -> Result<Vec<u8>> {
    let text = text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(text);
    if hex::digits(text).is_ok() { hex::decode(text) } else { base64(text) }
}

/// Decodes base64 of either alphabet, wrapped or not, padded or not.
pub(crate) fn base64(text: &str) -> Result<Vec<u8>> {
    let mut symbols = String::new();
    for (index, line) in text.lines().enumerate() {
        for character in line.chars().filter(|c| !c.is_whitespace()) {
            symbols.push(match character {
                '-' => '+',
                '_' => '/',
                'a'..='z' | 'A'..='Z' | '0'..='9' | '+' | '/' | '=' => character,
                _ => {
                    return Err(unreadable!(
                        "found '{}' in line {} of the encoded text, wanted only hex or base64",
                        character.escape_default(),
                        index + 1
                    ));
                }
            });
        }
    }
    STANDARD_NO_PAD
        .decode(symbols.trim_end_matches('='))
        .map_err(|error| unreadable!("the text is neither hex nor whole base64: {error}"))
}

/// A PEM block's label and its undecoded body.
pub(crate) struct Pem<'a> {
    pub label: &'a str,
    body: &'a str,
}

impl Pem<'_> {
    pub fn decode(&self) -> Result<Vec<u8>> {
        // PEM that was copied out of a JSON string still has its escapes.
        let string = || format!("\"{}\"", String::from_iter(self.body.split_whitespace()));
        let unescaped =
            self.body.contains('\\').then(|| serde_json::from_str::<String>(&string()).ok());
        base64(unescaped.flatten().as_deref().unwrap_or(self.body))
    }
}

/// The PEM blocks in `text`, whatever stands around them.
pub(crate) fn pem_blocks(text: &str) -> Result<Vec<Pem<'_>>> {
    text.split("-----BEGIN ")
        .skip(1)
        .map(|block| {
            let (label, rest) = block.split_once("-----")?;
            Some(Pem { label, body: rest.split_once("-----END ")?.0 })
        })
        .collect::<Option<_>>()
        .ok_or_else(|| unreadable!("a PEM block has no END line; the file is cut short"))
}
