//! Fortanix's `aesm-client`, with no forwarder.

use std::net::TcpStream;

use aesm_client::AesmClient;
use aesm_client::sgx::AesmClientExt;
use sgx_isa::{Report, Targetinfo};
use sha2::{Digest, Sha256};

#[test]
fn aesm_client_gets_a_quote_and_a_report_of_it() {
    let client = <AesmClient as AesmClientExt>::new(TcpStream::connect("127.0.0.1:7439").unwrap());
    let key = client.get_supported_att_key_ids().unwrap().remove(0);
    let target = client.init_quote_ex(key.clone()).unwrap();
    let target = Targetinfo::try_copy_from(target.target_info()).unwrap();
    let report = Report::for_target(&target, &[7; 64]);
    let (report, nonce): (&[u8], _) = (report.as_ref(), vec![9; 16]);

    let result = client.get_quote_ex(key, report.into(), None, nonce.clone()).unwrap();
    assert_eq!(result.quote()[48..432], report[..384]);
    assert!(result.quote().len() > 1818, "the report must cover certificates too");
    let receipt = Report::try_copy_from(result.qe_report()).unwrap();
    assert_eq!(receipt.mrenclave, target.measurement);
    assert_eq!(receipt.reportdata[..32], Sha256::digest([&nonce, result.quote()].concat())[..]);
}
