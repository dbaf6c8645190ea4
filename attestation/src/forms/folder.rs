//! A folder of certificates, as snpguest saves them: `ark.pem`, `ask.pem`, `vcek.der`, `crl.pem`.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use crate::MAX_INPUT_SIZE;
use crate::bundle::Bundle;
use crate::error::{Result, escaped, unreadable};
use crate::platform::*;

const ENDINGS: [&str; 7] = [".pem", ".der", ".crt", ".cer", ".cert", ".crl", "auxblob"];

/// Reports and notes often lie there too, so files with other names are left alone.
pub(crate) fn read(folder: &Path) -> Result<Vec<Bundle>> {
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let mut entries = entries.map_err(|error| unreadable!("{error}"))?;
    entries.sort_by_cached_key(fs::DirEntry::file_name);
    let mut bundles = Vec::new();
    for entry in entries {
        let name = entry.file_name().to_string_lossy().into_owned();
        let is_named = ENDINGS.iter().any(|ending| name.to_lowercase().ends_with(ending));
        // macOS leaves a `._ark.pem` beside each file of an archive.
        if is_named && !name.starts_with('.') && !entry.path().is_dir() {
            let bundle = file(&entry.path()).and_then(|file| Bundle::read_offer(&file));
            bundles.push(bundle.map_err(|error| unreadable!("{}: {error}", escaped(&name)))?);
        }
    }
    if bundles.is_empty() {
        let endings = ENDINGS.join(", ");
        return Err(unreadable!("found a directory with no file whose name ends in {endings}"));
    }
    Ok(bundles)
}

fn file(path: &Path) -> Result<Vec<u8>> {
    let read = || {
        // Opening a pipe would wait for ever.
        if !path.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_INPUT_SIZE as u64 + 1).read_to_end(&mut bytes)?;
        Ok(bytes)
    };
    read().map_err(|error| unreadable!("{error}"))
}
