//! Answers on the socket of Intel's AESM service, with evidence for quotes.
//!
//! Each message follows its 32-bit length.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use socket2::Socket;

use crate::quote::Monitor;
use crate::server::{Protocol, Reply};

const FOLDER: &str = "/run/aesmd";
const MAX_REQUEST: u32 = 1 << 20;

pub fn socket() -> PathBuf {
    Path::new(FOLDER).join("aesm.socket")
}

/// Call this in the program's root.
pub fn listen() -> io::Result<(Socket, Protocol)> {
    fs::create_dir_all(FOLDER)?;
    let path = socket();
    let listener = UnixListener::bind(&path)?;
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok((listener.into(), reply))
}

/// The protocol has no answer to a message that can't be read, so that ends the connection.
pub fn reply(bytes: &[u8]) -> Reply {
    let Some((size, request)) = bytes.split_first_chunk() else { return Reply::Needs(4) };
    let size @ ..=MAX_REQUEST = u32::from_le_bytes(*size) else { return Reply::Last(Vec::new()) };
    if request.len() < size as usize {
        return Reply::Needs(4 + size as usize);
    }
    let framed = nsgx_quoting::aesm::respond(&Monitor, request).and_then(|response| {
        Some([&u32::try_from(response.len()).ok()?.to_le_bytes()[..], &response].concat())
    });
    framed.map_or(Reply::Last(Vec::new()), Reply::Answer)
}
