//! The quote service, which turns an enclave's report into evidence. `docs/running.md` gives the
//! protocol. Nobody need trust it: the monitor checks the report, and the verifier the rest.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, TcpListener};
use std::sync::Mutex;

use nsgx_abi::evidence::{self, Evidence};
use nsgx_quoting::{Quoter, REPORT_SIZE, certificates, target_info};
use socket2::Socket;
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::server::{Protocol, Reply};
use crate::sys;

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

pub fn listen() -> io::Result<(Socket, Protocol)> {
    let listener = Socket::from(TcpListener::bind((Ipv4Addr::LOCALHOST, nsgx_link::QUOTE_PORT))?);
    // The longest backlog that Linux allows.
    listener.listen(i32::MAX)?;
    Ok((listener, reply))
}

fn reply(request: &[u8]) -> Reply {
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
    Reply::Answer(match answer(header.code.get(), body) {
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

fn answer(operation: u16, body: &[u8]) -> Result<Vec<u8>, (Status, String)> {
    let wrong_size = |wanted: usize| {
        let text = format!("operation {operation} takes {wanted} bytes, not {}", body.len());
        (Status::BadRequest, text)
    };
    match operation {
        GET_TARGET_INFO if body.is_empty() => Ok(target_info()),
        GET_TARGET_INFO => Err(wrong_size(0)),
        GET_EVIDENCE => {
            let report = body.try_into().map_err(|_| wrong_size(REPORT_SIZE))?;
            match Monitor.evidence(report) {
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
pub struct Monitor;

impl Quoter for Monitor {
    fn evidence(&self, report: [u8; REPORT_SIZE]) -> io::Result<Vec<u8>> {
        Ok(attach(sys::quote(report)?, &certificate_table()))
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
            Ok(pages) => {
                let room = evidence::MAX_SIZE - size_of::<Evidence>();
                *table = Some(certificates::compact(&pages, room));
            }
            Err(error) if error.kind() == ErrorKind::NotFound => *table = Some(Vec::new()),
            Err(error) => eprintln!("nsgx-guest: the host gave no certificates: {error}"),
        }
    }
    table.clone().unwrap_or_default()
}

fn attach(mut fixed: Evidence, table: &[u8]) -> Vec<u8> {
    let Ok(size @ 1..) = u32::try_from(table.len()) else { return fixed.as_bytes().to_vec() };
    fixed.certificates_type = evidence::CERTIFICATES_GUID_TABLE.into();
    fixed.certificates_size = size.into();
    fixed.signature_data_size = (evidence::BARE_SIGNATURE_DATA_SIZE + size).into();
    [fixed.as_bytes(), table].concat()
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    #[test]
    fn evidence_without_a_table_stays_as_the_monitor_wrote_it() {
        let mut fixed = Evidence::new_zeroed();
        fixed.signature_data_size = evidence::BARE_SIGNATURE_DATA_SIZE.into();
        assert_eq!(attach(fixed, &[]), fixed.as_bytes());
    }

    #[test]
    fn a_table_raises_both_sizes() {
        let bytes = attach(Evidence::new_zeroed(), &[7; 100]);
        let (fixed, table) = Evidence::read_from_prefix(&bytes).unwrap();
        assert_eq!(table, [7; 100]);
        assert_eq!(fixed.certificates_type, evidence::CERTIFICATES_GUID_TABLE);
        assert_eq!(fixed.certificates_size, 100);
        assert_eq!(fixed.signature_data_size.get() as usize, bytes.len() - 436);
    }
}
