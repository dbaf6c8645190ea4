//! AESM's protobuf messages. A request has one field, whose number says what is asked, and the
//! response has the field of the same number.

use std::mem::offset_of;

use nsgx_abi::evidence::{QUOTING_MEASUREMENT, Receipt};
use prost::Message;
use zerocopy::{FromZeros, IntoBytes};

use crate::{Quoter, target_info};

const WIRE_BYTES: usize = 2;

const INIT_EPID_QUOTE: usize = 1;
const GET_EPID_QUOTE: usize = 2;
const GET_EXTENDED_EPID_GROUP: usize = 12;
const INIT_QUOTE: usize = 15;
const GET_QUOTE_SIZE: usize = 16;
const GET_QUOTE: usize = 17;
const SELECT_KEY: usize = 19;
const COUNT_KEYS: usize = 21;
const LIST_KEYS: usize = 22;

/// `sgx_att_key_id_t`, and where it names the algorithm.
const KEY_ID_SIZE: usize = 256;
const KEY_ALGORITHM: usize = 154;
const ECDSA_P256: u32 = 2;
const ECDSA_P384: u32 = 3;
/// The header of `sgx_ql_att_key_id_list_t`.
const KEY_LIST_HEADER: usize = 8;
/// A receipt starts with `sgx_qe_report_info_t`.
const QE_REPORT_INFO_SIZE: usize = offset_of!(Receipt, certificates_size);

/// `aesm_error_t`
#[derive(Clone, Copy, Debug, PartialEq)]
enum Error {
    NoDevice = 2,
    Parameter = 3,
    Unsupported = 30,
    UnsupportedKey = 38,
    InvalidReport = 47,
}

#[derive(Message)]
struct InitQuote {
    #[prost(bytes, tag = 1)]
    key_id: Vec<u8>,
    #[prost(bool, tag = 3)]
    wants_key_hash: bool,
    #[prost(uint64, tag = 4)]
    room: u64,
}

#[derive(Message)]
struct GetQuote {
    #[prost(bytes, tag = 1)]
    report: Vec<u8>,
    #[prost(bytes, tag = 2)]
    key_id: Vec<u8>,
    #[prost(bytes, tag = 3)]
    qe_report_info: Vec<u8>,
    #[prost(uint32, tag = 4)]
    room: u32,
}

/// The results of each kind of response. Its field 1 is the error code.
#[derive(Message)]
struct QuoteTarget {
    #[prost(bytes, tag = 2)]
    target_info: Vec<u8>,
    #[prost(uint64, tag = 3)]
    key_hash_size: u64,
    #[prost(bytes, tag = 4)]
    key_hash: Vec<u8>,
}

#[derive(Message)]
struct Count {
    #[prost(uint64, tag = 2)]
    count: u64,
}

#[derive(Message)]
struct Data {
    #[prost(bytes, tag = 2)]
    data: Vec<u8>,
    #[prost(bytes, tag = 3)]
    qe_report_info: Vec<u8>,
}

/// `None` if the request can't be read.
pub fn respond(quoter: &dyn Quoter, mut request: &[u8]) -> Option<Vec<u8>> {
    // A field's key and its length are both encoded as a length delimiter is.
    let key = prost::decode_length_delimiter(&mut request).ok()?;
    let size = prost::decode_length_delimiter(&mut request).ok()?;
    let body = request.get(..size).filter(|_| key & 7 == WIRE_BYTES)?;
    // The error code is a required field, so it is written even when it is zero.
    let body = match answer(quoter, key >> 3, body) {
        Ok(results) => [&[1 << 3, 0][..], &results].concat(),
        Err(error) => vec![1 << 3, error as u8],
    };
    let mut response = Vec::new();
    prost::encode_length_delimiter(key, &mut response).ok()?;
    prost::encode_length_delimiter(body.len(), &mut response).ok()?;
    response.extend(body);
    Some(response)
}

fn answer(quoter: &dyn Quoter, kind: usize, body: &[u8]) -> Result<Vec<u8>, Error> {
    let data = |data: &[u8]| Data { data: data.into(), ..Data::default() }.encode_to_vec();
    match kind {
        INIT_QUOTE => init_quote(&decode(body)?),
        GET_QUOTE => get_quote(quoter, decode(body)?),
        // `Vec<u8>` and `u32` decode as messages that have only field 1.
        GET_QUOTE_SIZE => {
            check_key(&decode::<Vec<u8>>(body)?)?;
            Ok(Count { count: quoter.evidence_size() as u64 }.encode_to_vec())
        }
        SELECT_KEY => match &decode::<Vec<u8>>(body)?[..] {
            [] => Ok(data(&our_key_id())),
            list => {
                let mut keys =
                    list.get(KEY_LIST_HEADER..).ok_or(Error::Parameter)?.chunks_exact(KEY_ID_SIZE);
                keys.find(|key| check_key(key).is_ok()).map(data).ok_or(Error::UnsupportedKey)
            }
        },
        COUNT_KEYS => Ok(Count { count: 1 }.encode_to_vec()),
        LIST_KEYS if (decode::<u32>(body)? as usize) < KEY_ID_SIZE => Err(Error::Parameter),
        LIST_KEYS => Ok(data(&our_key_id())),
        // Intel's key exchange starts by asking this, even for ECDSA. It needs field 2 to be there.
        GET_EXTENDED_EPID_GROUP => Ok(vec![2 << 3, 0]),
        INIT_EPID_QUOTE | GET_EPID_QUOTE => Err(Error::UnsupportedKey),
        _ => Err(Error::Unsupported),
    }
}

fn decode<T: Message + Default>(body: &[u8]) -> Result<T, Error> {
    T::decode(body).map_err(|_| Error::Parameter)
}

fn init_quote(request: &InitQuote) -> Result<Vec<u8>, Error> {
    check_key(&request.key_id)?;
    // There is one key for each boot, and so nothing for its hash to tell apart.
    let key_hash_size = QUOTING_MEASUREMENT.len() as u64;
    let key_hash = match request.wants_key_hash {
        true if request.room < key_hash_size => return Err(Error::Parameter),
        true => QUOTING_MEASUREMENT.to_vec(),
        false => Vec::new(),
    };
    Ok(QuoteTarget { target_info: target_info(), key_hash_size, key_hash }.encode_to_vec())
}

fn get_quote(quoter: &dyn Quoter, request: GetQuote) -> Result<Vec<u8>, Error> {
    check_key(&request.key_id)?;
    let report = request.report.try_into().map_err(|_| Error::Parameter)?;
    let (mut receipt, size) = (Receipt::new_zeroed(), request.qe_report_info.len());
    if ![0, QE_REPORT_INFO_SIZE].contains(&size) {
        return Err(Error::Parameter);
    }
    receipt.as_mut_bytes()[..size].copy_from_slice(&request.qe_report_info);
    let evidence = quoter.evidence(report, (size != 0).then_some(&mut receipt));
    let data = evidence.map_err(|error| match error.raw_os_error() {
        Some(libc::EBADMSG) => Error::InvalidReport,
        _ => Error::NoDevice,
    })?;
    if data.len() > request.room as usize {
        return Err(Error::Parameter);
    }
    Ok(Data { data, qe_report_info: receipt.as_bytes()[..size].into() }.encode_to_vec())
}

/// Programs have Intel's key id built in, so any ECDSA key stands for ours, as does none.
fn check_key(id: &[u8]) -> Result<(), Error> {
    let is = |algorithm: u32| id[KEY_ALGORITHM..].starts_with(&algorithm.to_le_bytes());
    match id.len() {
        0 => Ok(()),
        KEY_ID_SIZE if is(ECDSA_P256) || is(ECDSA_P384) => Ok(()),
        KEY_ID_SIZE => Err(Error::UnsupportedKey),
        _ => Err(Error::Parameter),
    }
}

/// It names P-256 because that is how clients pick the key for DCAP from the list.
fn our_key_id() -> [u8; KEY_ID_SIZE] {
    let mut id = [0; KEY_ID_SIZE];
    // The size of the quoting enclave's MRSIGNER, and that.
    id[4] = 32;
    id[6..38].copy_from_slice(&QUOTING_MEASUREMENT);
    id[KEY_ALGORITHM..][..4].copy_from_slice(&ECDSA_P256.to_le_bytes());
    id
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::REPORT_SIZE;

    /// None of these requests should get as far as the monitor.
    struct Unasked;

    impl Quoter for Unasked {
        fn evidence(
            &self,
            _: [u8; REPORT_SIZE],
            _: Option<&mut Receipt>,
        ) -> std::io::Result<Vec<u8>> {
            unreachable!()
        }

        fn evidence_size(&self) -> usize {
            unreachable!()
        }
    }

    fn key_id(algorithm: u8) -> Vec<u8> {
        let mut id = vec![0; 256];
        id[154] = algorithm;
        id
    }

    /// Gramine's request, byte for byte but for the key's signer.
    #[test]
    fn init_quote_gives_the_quoting_identity() {
        let request = [&[0x7a, 0x87, 2, 0x0a, 0x80, 2][..], &key_id(2), &[0x18, 1, 0x20, 32]];
        let expected = [
            &[0x7a, 0xa9, 4, 0x08, 0, 0x12, 0x80, 4][..],
            &QUOTING_MEASUREMENT,
            &[0; 480],
            &[0x18, 32, 0x22, 32],
            &QUOTING_MEASUREMENT,
        ];
        assert_eq!(respond(&Unasked, &request.concat()).unwrap(), expected.concat());
    }

    #[test]
    fn the_one_listed_key_is_one_that_clients_take_for_dcap() {
        assert_eq!(respond(&Unasked, &[0xaa, 1, 0]).unwrap(), [0xaa, 1, 4, 0x08, 0, 0x10, 1]);
        let listed =
            decode::<Data>(&answer(&Unasked, LIST_KEYS, &[0x08, 0x80, 2]).unwrap()).unwrap().data;
        assert_eq!((listed.len(), &listed[154..158]), (256, &[2, 0, 0, 0][..]));
        assert_eq!(answer(&Unasked, LIST_KEYS, &[0x08, 0xff, 1]), Err(Error::Parameter));
    }

    #[test]
    fn selection_takes_the_first_ecdsa_key() {
        let select = |keys: &[Vec<u8>]| {
            let list = [vec![0; KEY_LIST_HEADER], keys.concat()].concat();
            answer(&Unasked, SELECT_KEY, &list.encode_to_vec())
                .and_then(|found| decode::<Data>(&found))
        };
        assert_eq!(select(&[key_id(0), key_id(2), key_id(3)]).unwrap().data, key_id(2));
        assert_eq!(select(&[key_id(0)]).unwrap_err(), Error::UnsupportedKey);
    }

    #[test]
    fn epid_and_launch_tokens_get_an_error_in_their_own_field() {
        assert_eq!(respond(&Unasked, &[0x0a, 0]).unwrap(), [0x0a, 2, 0x08, 38]);
        assert_eq!(respond(&Unasked, &[0x1a, 0]).unwrap(), [0x1a, 2, 0x08, 30]);
        assert_eq!(
            answer(&Unasked, INIT_QUOTE, &key_id(0).encode_to_vec()),
            Err(Error::UnsupportedKey)
        );
    }

    #[test]
    fn the_extended_epid_group_is_the_default_one() {
        assert_eq!(respond(&Unasked, &[0x62, 0]).unwrap(), [0x62, 4, 0x08, 0, 0x10, 0]);
    }

    #[test]
    fn malformed_requests_are_refused() {
        for request in [&[][..], &[0x7a], &[0x7a, 5, 0], &[0x78, 0], &[0xff; 20]] {
            assert_eq!(respond(&Unasked, request), None, "{request:?}");
        }
        let short_report = GetQuote { report: vec![0; 431], room: 8192, ..GetQuote::default() };
        assert_eq!(get_quote(&Unasked, short_report), Err(Error::Parameter));
        let (report, qe_report_info) = (vec![0; 432], vec![0; 959]);
        let short_info = GetQuote { report, qe_report_info, room: 8192, ..GetQuote::default() };
        assert_eq!(get_quote(&Unasked, short_info), Err(Error::Parameter));
        assert_eq!(answer(&Unasked, INIT_QUOTE, &[0x0a, 3, 1, 2, 3]), Err(Error::Parameter));
        assert_eq!(answer(&Unasked, INIT_QUOTE, &[0x18, 1, 0x20, 31]), Err(Error::Parameter));
    }
}
