//! Requests to the AESM service, with a stand-in for the monitor's evidence.

#![no_main]

use std::io;

use libfuzzer_sys::fuzz_target;
use nsgx_abi::evidence::Receipt;
use nsgx_quoting::{Quoter, REPORT_SIZE, aesm};

struct StandIn;

impl Quoter for StandIn {
    fn evidence(&self, report: [u8; REPORT_SIZE], _: Option<&mut Receipt>) -> io::Result<Vec<u8>> {
        match report[0] {
            0 => Ok(vec![2; self.evidence_size()]),
            errno => Err(io::Error::from_raw_os_error(errno.into())),
        }
    }

    fn evidence_size(&self) -> usize {
        1818
    }
}

fuzz_target!(|request: &[u8]| {
    let Some(response) = aesm::respond(&StandIn, request) else { return };
    // It is one field, that of the request, and starts with an error code.
    let (mut request, mut response) = (request, &response[..]);
    let number = |bytes: &mut &[u8]| prost::decode_length_delimiter(bytes).unwrap();
    assert_eq!(number(&mut response), number(&mut request));
    assert_eq!(number(&mut response), response.len());
    assert_eq!(response[0], 1 << 3);
});
