//! Gets evidence from the guest's quote service. On Intel's hardware, this is the one part that
//! would differ: it would ask AESM.

use std::io::{Read, Write};
use std::net::TcpStream;

use sgx_isa::{Report, Targetinfo};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const SERVICE: &str = "127.0.0.1:7439";
const VERSION: u16 = 1;
const GET_TARGET_INFO: u16 = 1;
const GET_EVIDENCE: u16 = 2;
const MAX_RESPONSE: u32 = 8192;

/// Evidence that this enclave has stated `report_data`.
pub fn get(report_data: &[u8; 64]) -> Result<Vec<u8>> {
    let mut service = TcpStream::connect(SERVICE)?;
    let target = call(&mut service, GET_TARGET_INFO, &[])?;
    let target = Targetinfo::try_copy_from(&target).ok_or("TARGETINFO has the wrong size")?;
    let report = Report::for_target(&target, report_data);
    call(&mut service, GET_EVIDENCE, report.as_ref())
}

fn call(service: &mut TcpStream, operation: u16, body: &[u8]) -> Result<Vec<u8>> {
    let size = u32::try_from(body.len())?.to_le_bytes();
    service
        .write_all(&[&VERSION.to_le_bytes()[..], &operation.to_le_bytes(), &size, body].concat())?;

    let mut header = [0; 8];
    service.read_exact(&mut header)?;
    let [_, _, status @ .., a, b, c, d] = header;
    // The service is outside the enclave, so it may say anything.
    let size = u32::from_le_bytes([a, b, c, d]);
    if size > MAX_RESPONSE {
        return Err("the quote service's response is too long".into());
    }
    let mut body = vec![0; size as usize];
    service.read_exact(&mut body)?;
    match u16::from_le_bytes(status) {
        0 => Ok(body),
        _ => Err(format!("no evidence: {}", String::from_utf8_lossy(&body)).into()),
    }
}
