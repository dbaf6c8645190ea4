//! go-sev-guest's `Attestation` and `Report` messages. They have the names of its JSON form, and
//! are read as that.

use alloc::collections::BTreeMap;

use prost::Message;
use serde::Serialize;

use super::{Content, json};
use crate::error::{Result, unreadable};
use crate::platform::*;

/// `None` if `bytes` does not start as they do: with the report, and that with its version.
pub(super) fn read(bytes: &[u8], layers: u8) -> Result<Option<Content>> {
    let decoded = match bytes {
        [0x0a, 0x80..=0xff, _, 0x08, ..] => Attestation::decode(bytes),
        [0x08, 2..0x20, ..] => {
            Report::decode(bytes).map(|report| Attestation { report: Some(report), chain: None })
        }
        _ => return Ok(None),
    };
    let message =
        decoded.map_err(|error| unreadable!("go-sev-guest's protobuf is damaged: {error}"))?;
    let value = serde_json::to_value(message).expect("its keys are strings");
    json::read(&value, layers).map(Some)
}

#[derive(Message, Serialize)]
struct Attestation {
    #[prost(message, optional, tag = "1")]
    report: Option<Report>,
    #[prost(message, optional, tag = "2")]
    chain: Option<Chain>,
}

#[derive(Message, Serialize)]
struct Chain {
    #[prost(bytes, tag = "1")]
    vcek_cert: Vec<u8>,
    #[prost(bytes, tag = "2")]
    ask_cert: Vec<u8>,
    #[prost(bytes, tag = "3")]
    ark_cert: Vec<u8>,
    #[prost(bytes, tag = "6")]
    vlek_cert: Vec<u8>,
    #[prost(btree_map = "string, bytes", tag = "7")]
    extras: BTreeMap<String, Vec<u8>>,
}

#[derive(Message, Serialize)]
struct Report {
    #[prost(uint32, tag = "1")]
    version: u32,
    #[prost(uint32, tag = "2")]
    guest_svn: u32,
    #[prost(uint64, tag = "3")]
    policy: u64,
    #[prost(bytes, tag = "4")]
    family_id: Vec<u8>,
    #[prost(bytes, tag = "5")]
    image_id: Vec<u8>,
    #[prost(uint32, tag = "6")]
    vmpl: u32,
    #[prost(uint32, tag = "7")]
    signature_algo: u32,
    #[prost(uint64, tag = "8")]
    current_tcb: u64,
    #[prost(uint64, tag = "9")]
    platform_info: u64,
    #[prost(uint32, tag = "10")]
    signer_info: u32,
    #[prost(bytes, tag = "11")]
    report_data: Vec<u8>,
    #[prost(bytes, tag = "12")]
    measurement: Vec<u8>,
    #[prost(bytes, tag = "13")]
    host_data: Vec<u8>,
    #[prost(bytes, tag = "14")]
    id_key_digest: Vec<u8>,
    #[prost(bytes, tag = "15")]
    author_key_digest: Vec<u8>,
    #[prost(bytes, tag = "16")]
    report_id: Vec<u8>,
    #[prost(bytes, tag = "17")]
    report_id_ma: Vec<u8>,
    #[prost(uint64, tag = "18")]
    reported_tcb: u64,
    #[prost(bytes, tag = "19")]
    chip_id: Vec<u8>,
    #[prost(uint64, tag = "20")]
    committed_tcb: u64,
    #[prost(uint32, tag = "21")]
    current_build: u32,
    #[prost(uint32, tag = "22")]
    current_minor: u32,
    #[prost(uint32, tag = "23")]
    current_major: u32,
    #[prost(uint32, tag = "24")]
    committed_build: u32,
    #[prost(uint32, tag = "25")]
    committed_minor: u32,
    #[prost(uint32, tag = "26")]
    committed_major: u32,
    #[prost(uint64, tag = "27")]
    launch_tcb: u64,
    #[prost(bytes, tag = "28")]
    signature: Vec<u8>,
    #[prost(uint32, tag = "29")]
    cpuid1eax_fms: u32,
    #[prost(uint64, tag = "30")]
    launch_mit_vector: u64,
    #[prost(uint64, tag = "31")]
    current_mit_vector: u64,
}
