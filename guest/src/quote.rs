//! The quote service, which turns an enclave's report into evidence. `docs/running.md` gives the
//! protocol. Nobody need trust it: the monitor checks the report, and the verifier the rest.

use std::io::{self, ErrorKind};
use std::os::fd::BorrowedFd;
use std::sync::Mutex;

use nsgx_abi::evidence::{Evidence, MAX_CERTIFICATES, Receipt};
use nsgx_quoting::{Quoter, REPORT_SIZE, certificates, target_info};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::server::Reply;
use crate::{aesm, sys};

const VERSION: u16 = 1;
const GET_TARGET_INFO: u16 = 1;
const GET_EVIDENCE: u16 = 2;
const MAX_REQUEST: u32 = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Status {
    Done = 0,
    UnknownVersion = 1,
    BadRequest = 2,
    RefusedReport = 3,
    Unavailable = 4,
}

/// Starts both requests and responses.
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct Header {
    version: U16,
    /// The operation or the status.
    code: U16,
    size: U32,
}

/// The same service for containers, which have a loopback of their own.
pub const SOCKET: &str = "/run/aesmd/nsgx.socket";

pub fn reply(request: &[u8], client: BorrowedFd) -> Reply {
    // Fortanix's `aesm-client` has only TCP. Its messages start with a size below 64 KiB, which
    // would be operation 0.
    if let [] | [_] | [_, _] | [_, _, _] | [_, _, 0, 0, ..] = request {
        return aesm::reply(request, client);
    }
    let Ok((header, body)) = Header::read_from_prefix(request) else {
        return Reply::Needs(size_of::<Header>());
    };
    if header.version != VERSION {
        let text = format!("the request has version {}; use {VERSION}", header.version);
        return Reply::Last(response(Status::UnknownVersion, text.as_bytes()));
    }
    if header.size > MAX_REQUEST {
        let text = format!("the request has {} bytes; the most is {MAX_REQUEST}", header.size);
        return Reply::Last(response(Status::BadRequest, text.as_bytes()));
    }
    let size = header.size.get() as usize;
    if body.len() < size {
        return Reply::Needs(size_of::<Header>() + size);
    }
    Reply::Answer(match answer(&Monitor { client }, header.code.get(), body) {
        Ok(body) => response(Status::Done, &body),
        Err((status, text)) => response(status, text.as_bytes()),
    })
}

fn response(status: Status, body: &[u8]) -> Vec<u8> {
    let size = u32::try_from(body.len()).expect("a response is a few KiB");
    let header =
        Header { version: VERSION.into(), code: (status as u16).into(), size: size.into() };
    [header.as_bytes(), body].concat()
}

fn answer(monitor: &Monitor, operation: u16, body: &[u8]) -> Result<Vec<u8>, (Status, String)> {
    let wrong_size = |wanted: usize| {
        let text = format!("operation {operation} takes {wanted} bytes, not {}", body.len());
        (Status::BadRequest, text)
    };
    match operation {
        GET_TARGET_INFO if body.is_empty() => Ok(target_info()),
        GET_TARGET_INFO => Err(wrong_size(0)),
        GET_EVIDENCE => {
            let report = body.try_into().map_err(|_| wrong_size(REPORT_SIZE))?;
            match monitor.evidence(report, None) {
                Ok(evidence) => Ok(evidence),
                Err(error) if error.raw_os_error() == Some(libc::EBADMSG) => Err((
                    Status::RefusedReport,
                    "the monitor refused the report; make it in this VM, for this TARGETINFO"
                        .into(),
                )),
                Err(error) => Err((Status::Unavailable, format!("/dev/nsgx: {error}"))),
            }
        }
        _ => Err((Status::BadRequest, format!("there is no operation {operation}"))),
    }
}

/// The monitor's evidence, with the host's certificates.
pub struct Monitor<'a> {
    pub client: BorrowedFd<'a>,
}

impl Quoter for Monitor<'_> {
    fn evidence(
        &self,
        report: [u8; REPORT_SIZE],
        mut receipt: Option<&mut Receipt>,
    ) -> io::Result<Vec<u8>> {
        let table = certificate_table();
        let size = u16::try_from(table.len()).expect("it has at most MAX_CERTIFICATES bytes");
        if let Some(receipt) = &mut receipt {
            receipt.certificates_size = size;
            receipt.certificates[..table.len()].copy_from_slice(&table);
        }
        let mut fixed = sys::quote(report, receipt, self.client)?;
        fixed.announce_certificates(size);
        Ok([fixed.as_bytes(), &table].concat())
    }

    fn evidence_size(&self) -> usize {
        size_of::<Evidence>() + certificate_table().len()
    }
}

/// The host's table, or nothing. Hosts ration these requests, so an answer is kept.
fn certificate_table() -> Vec<u8> {
    static TABLE: Mutex<Option<Vec<u8>>> = Mutex::new(None);
    let Ok(mut table) = TABLE.lock() else { return Vec::new() };
    if table.is_none() {
        match sys::host_certificates() {
            Ok(pages) => *table = Some(certificates::compact(&pages, MAX_CERTIFICATES)),
            Err(error) if error.kind() == ErrorKind::NotFound => *table = Some(Vec::new()),
            Err(error) => eprintln!("nsgx-guest: the host gave no certificates: {error}"),
        }
    }
    table.clone().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use nsgx_abi::evidence;
    use zerocopy::FromZeros;

    use super::*;

    #[test]
    fn evidence_without_a_table_stays_as_the_monitor_wrote_it() {
        let mut fixed = Evidence::new_zeroed();
        fixed.signature_data_size = evidence::BARE_SIGNATURE_DATA_SIZE.into();
        let before = fixed;
        fixed.announce_certificates(0);
        assert_eq!(fixed.as_bytes(), before.as_bytes());
    }

    #[test]
    fn a_table_raises_both_sizes() {
        let mut fixed = Evidence::new_zeroed();
        fixed.announce_certificates(100);
        assert_eq!(fixed.certificates_type, evidence::CERTIFICATES_GUID_TABLE);
        assert_eq!(fixed.certificates_size, 100);
        assert_eq!(fixed.signature_data_size.get() as usize, size_of::<Evidence>() + 100 - 436);
    }

    #[test]
    fn the_port_answers_aesms_messages_too() {
        let client = io::stdin();
        let reply = |request| reply(request, std::os::fd::AsFd::as_fd(&client));
        let count_keys = [3, 0, 0, 0, 0xaa, 1, 0];
        for end in 0..count_keys.len() {
            assert!(matches!(reply(&count_keys[..end]), Reply::Needs(size) if size <= 7));
        }
        let Reply::Answer(answer) = reply(&count_keys) else { panic!("it is whole") };
        assert_eq!(answer, [7, 0, 0, 0, 0xaa, 1, 4, 0x08, 0, 0x10, 1]);
    }
}
