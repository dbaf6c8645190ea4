//! Answers on the socket of Intel's AESM service, with evidence for quotes.
//!
//! Each message follows its 32-bit length.

use std::os::fd::BorrowedFd;

use crate::quote::Monitor;
use crate::server::Reply;

const MAX_REQUEST: u32 = 1 << 20;

pub const SOCKET: &str = "/run/aesmd/aesm.socket";

/// The protocol has no answer to a message that can't be read, so that ends the connection.
pub fn reply(bytes: &[u8], client: BorrowedFd) -> Reply {
    let Some((size, request)) = bytes.split_first_chunk() else { return Reply::Needs(4) };
    let size @ ..=MAX_REQUEST = u32::from_le_bytes(*size) else { return Reply::Last(Vec::new()) };
    if request.len() < size as usize {
        return Reply::Needs(4 + size as usize);
    }
    let framed = nsgx_quoting::aesm::respond(&Monitor { client }, request).and_then(|response| {
        Some([&u32::try_from(response.len()).ok()?.to_le_bytes()[..], &response].concat())
    });
    framed.map_or(Reply::Last(Vec::new()), Reply::Answer)
}
