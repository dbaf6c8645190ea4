//! A launch and a guest's side of the message protocol, for the tests below.

mod keys;
mod known_answers;
mod launch;
mod messages;
mod reports;

use aes_gcm::aead::{Aead, Payload};
use aes_gcm::{Aes256Gcm, KeyInit};
use nsgx_abi::PAGE_SIZE;
use nsgx_abi::snp::id_block::{ALGORITHM_P384, CURVE_P384, IdAuth, IdBlock, PublicKey};
use nsgx_abi::snp::message::{
    Header, KEY_REQUEST, KeyRequest, KeyResponse, REPORT_REQUEST, ReportRequest, ReportResponse,
    SELECT_VCEK,
};
use nsgx_abi::snp::number::from_big_endian;
use nsgx_abi::snp::report::Report;
use nsgx_abi::snp::secrets::SecretsPage;
use p384::ecdsa::SigningKey;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::signature::sign;
use crate::{Chip, Guest, Identity, Launch, LaunchError, PageType};

const TCB: u64 = u64::from_le_bytes([4, 0, 0, 0, 0, 0, 24, 219]);
const OLD_TCB: u64 = u64::from_le_bytes([3, 0, 0, 0, 0, 0, 8, 115]);
const POLICY: u64 = 0x3_0000;
const INVALID_PARAMETERS: u32 = 0x16;
const INVALID_KEY: u32 = 0x27;

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn signer(seed: u8) -> SigningKey {
    SigningKey::from_slice(&[seed; 48]).unwrap()
}

fn public(key: &SigningKey) -> PublicKey {
    let point = key.verifying_key().to_sec1_point(false);
    let (x, y) = point.as_bytes()[1..].split_at(48);
    PublicKey {
        curve: CURVE_P384,
        x: from_big_endian(x),
        y: from_big_endian(y),
        reserved: [0; 880],
    }
}

/// All that goes into a launch. Keys are given by the seeds of [`signer`].
#[derive(Clone, Copy)]
struct Recipe {
    secret: [u8; 32],
    tcb: u64,
    entropy: u8,
    policy: u64,
    code: u8,
    host_data: u8,
    family_id: u8,
    image_id: u8,
    svn: u32,
    id_key: Option<u8>,
    author_key: Option<u8>,
}

const UNSIGNED: Recipe = Recipe {
    secret: [1; 32],
    tcb: TCB,
    entropy: 2,
    policy: POLICY,
    code: 0x90,
    host_data: 0x0d,
    family_id: 0xfa,
    image_id: 0x1a,
    svn: 5,
    id_key: None,
    author_key: None,
};
const SIGNED: Recipe = Recipe { id_key: Some(0x11), ..UNSIGNED };
const AUTHORED: Recipe = Recipe { author_key: Some(0x22), ..SIGNED };

impl Recipe {
    fn chip(self) -> Chip {
        Chip::new(self.secret, self.tcb)
    }

    fn measure(self) -> (Launch, SecretsPage) {
        let mut launch = Launch::start(self.chip(), self.policy, &[self.entropy; 32]).unwrap();
        let mut secrets = [0xff; PAGE_SIZE];
        launch.update(0x1000, PageType::Normal, &mut [self.code; PAGE_SIZE]);
        launch.update(0x2000, PageType::Secrets, &mut secrets);
        (launch, zerocopy::transmute!(secrets))
    }

    fn identity(self) -> Option<Identity> {
        let key = signer(self.id_key?);
        let block = IdBlock {
            launch_digest: self.finish(None).unwrap().launch_digest(),
            family_id: [self.family_id; 16],
            image_id: [self.image_id; 16],
            version: 1,
            guest_svn: self.svn,
            policy: self.policy,
        };
        let mut auth = IdAuth {
            id_key_algorithm: ALGORITHM_P384,
            id_block_signature: sign(&key, block.as_bytes()),
            id_key: public(&key),
            ..IdAuth::new_zeroed()
        };
        if let Some(author) = self.author_key.map(signer) {
            auth.author_key_algorithm = ALGORITHM_P384;
            auth.id_key_signature = sign(&author, auth.id_key.as_bytes());
            auth.author_key = public(&author);
        }
        Some(Identity { block, auth, author_key_enabled: self.author_key.is_some() })
    }

    fn finish(self, identity: Option<&Identity>) -> Result<Guest, LaunchError> {
        self.measure().0.finish(identity, [self.host_data; 32])
    }

    fn boot(self) -> Vm {
        let guest = self.finish(self.identity().as_ref()).unwrap();
        Vm { guest, keys: self.measure().1.vmpck, counts: [0; 4] }
    }
}

/// A running guest. It encrypts by the ABI's offsets, and shares no code with the PSP.
struct Vm {
    guest: Guest,
    keys: [[u8; 32]; 4],
    counts: [u64; 4],
}

fn nonce(message: &[u8]) -> [u8; 12] {
    core::array::from_fn(|i| if i < 8 { message[0x20 + i] } else { 0 })
}

fn encrypt(key: &[u8; 32], header: Header, payload: &[u8]) -> [u8; PAGE_SIZE] {
    let mut page = [0; PAGE_SIZE];
    page[..0x60].copy_from_slice(header.as_bytes());
    let input = Payload { msg: payload, aad: &page[0x30..0x60] };
    let output = Aes256Gcm::new(key.into()).encrypt(&nonce(&page).into(), input).unwrap();
    let (body, tag) = output.split_at(payload.len());
    page[..16].copy_from_slice(tag);
    page[0x60..][..body.len()].copy_from_slice(body);
    page
}

fn decrypt(key: &[u8; 32], page: &[u8; PAGE_SIZE]) -> (Header, Vec<u8>) {
    let (header, body) = Header::read_from_prefix(page).unwrap();
    let sealed = [&body[..header.message_size.into()], &page[..16]].concat();
    let input = Payload { msg: &sealed, aad: &page[0x30..0x60] };
    (header, Aes256Gcm::new(key.into()).decrypt(&nonce(page).into(), input).unwrap())
}

impl Vm {
    fn exchange<T: FromBytes>(&mut self, sender: u8, kind: u8, payload: &[u8]) -> T {
        let (key, count) = (&self.keys[usize::from(sender)], &mut self.counts[usize::from(sender)]);
        let header = Header::new(sender, *count + 1, kind, payload.len().try_into().unwrap());
        let (answer, body) =
            decrypt(key, &self.guest.request(encrypt(key, header, payload)).unwrap());
        *count += 2;
        let wanted = Header::new(sender, *count, kind + 1, size_of::<T>().try_into().unwrap());
        assert_eq!(answer, Header { tag: answer.tag, ..wanted });
        T::read_from_bytes(&body).unwrap()
    }

    fn key(&mut self, sender: u8, request: KeyRequest) -> Result<[u8; 32], u32> {
        let response: KeyResponse = self.exchange(sender, KEY_REQUEST, request.as_bytes());
        assert_eq!(response.status == 0, response.key != [0; 32]);
        if response.status == 0 { Ok(response.key) } else { Err(response.status) }
    }

    fn report(&mut self, sender: u8, request: ReportRequest) -> Result<Report, u32> {
        let response: ReportResponse = self.exchange(sender, REPORT_REQUEST, request.as_bytes());
        assert_eq!(response.report_size as usize, size_of::<Report>());
        assert_eq!(response.status == 0, response.report.as_bytes() != [0; size_of::<Report>()]);
        if response.status == 0 { Ok(response.report) } else { Err(response.status) }
    }
}

fn key_request(fields: u64) -> KeyRequest {
    KeyRequest { select: SELECT_VCEK, reserved: 0, fields, vmpl: 0, guest_svn: 0, tcb: OLD_TCB }
}

fn report_request(vmpl: u32) -> ReportRequest {
    ReportRequest { report_data: [0xda; 64], vmpl, select: 0, reserved: [0; 24] }
}
