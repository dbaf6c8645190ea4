//! The relying party's commands. They need no VM.

pub mod inspect;
pub mod measure;
mod options;
pub mod trust;
pub mod verify;

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};

use nsgx_attestation::{Document, Error, MAX_INPUT_SIZE};

use crate::message::{plain, tell};

/// The most bytes of an image or an enclave. IGVM's own limit is the same.
const MAX_LARGE_SIZE: u64 = 4 << 30;

const REFUSED: u8 = 1;
const UNREADABLE: u8 = 2;
const UNAVAILABLE: u8 = 3;

type Result<T> = std::result::Result<T, Error>;

/// Reads a file, or stdin for `-`. It stops just past the limit, which the library then reports.
fn read(path: &Path, allow_large: bool) -> Result<Vec<u8>> {
    static STDIN_USED: AtomicBool = AtomicBool::new(false);
    let read = || {
        let mut source: Box<dyn Read> = if path != Path::new("-") {
            Box::new(File::open(path)?)
        } else if STDIN_USED.swap(true, Ordering::Relaxed) {
            return Err(io::Error::other("only one file can come from it"));
        } else {
            Box::new(io::stdin())
        };
        let mut bytes = Vec::new();
        source.by_ref().take(MAX_INPUT_SIZE as u64 + 1).read_to_end(&mut bytes)?;
        if allow_large && Document::may_be_large(&bytes) {
            source.take(MAX_LARGE_SIZE).read_to_end(&mut bytes)?;
            if bytes.len() as u64 > MAX_LARGE_SIZE {
                return Err(io::Error::other("the file is larger than 4 GiB"));
            }
        }
        Ok(bytes)
    };
    read().map_err(|error| in_file(path, Error::Input(error.to_string())))
}

/// Reads a small file and hands it to `parse`.
pub fn load<T>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
    parse(&read(path, false)?).map_err(|error| in_file(path, error))
}

pub fn document(path: &Path) -> Result<Document> {
    Document::read(&read(path, true)?).map_err(|error| match error {
        Error::Input(_) => in_file(path, error),
        // An unknown version is a refusal only where something is judged.
        _ => in_file(path, Error::Input(error.to_string())),
    })
}

/// Names the file in an error about its contents.
fn in_file(path: &Path, error: Error) -> Error {
    let name = if path == Path::new("-") { "stdin".into() } else { plain(&path.to_string_lossy()) };
    match error {
        Error::Input(text) => Error::Input(format!("{name}: {text}")),
        other => other,
    }
}

/// Writes to stdout. A reader that has gone, like `head`, is no failure; a full disk is.
fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::Input(format!("can't write to stdout: {error}")))
        }
        _ => Ok(()),
    }
}

/// Reports an error on stderr and gives the exit status.
fn finish(result: Result<()>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    let (status, prefix) = match error {
        Error::Refused(_) => (REFUSED, "refused: "),
        Error::Unavailable(_) => (UNAVAILABLE, ""),
        _ => (UNREADABLE, ""),
    };
    for line in error.to_string().lines() {
        tell(&format!("{prefix}{line}"));
    }
    ExitCode::from(status)
}
