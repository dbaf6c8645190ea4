//! SNP_GUEST_REQUEST: a running guest's encrypted messages, and the reports and keys it asks for.

use aes_gcm::{AeadInOut, Aes256Gcm, KeyInit};
use nsgx_abi::PAGE_SIZE;
use nsgx_abi::snp::id_block::ALGORITHM_P384;
use nsgx_abi::snp::message::{
    AUTHENTICATED_OFFSET, Header, INVALID_PARAMETERS, KEY_REQUEST, KeyRequest, KeyResponse,
    REPORT_REQUEST, ReportRequest, ReportResponse, SELECT_VCEK, SELECT_VMRK, mix,
};
use nsgx_abi::snp::report::{AUTHOR_KEY_ENABLED, Report, SIGNED_SIZE};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::chip::derive;
use crate::{Chip, FIRMWARE, signature};

const HEADER_SIZE: usize = size_of::<Header>();
/// A response's status when the VLEK is asked for: this chip has none.
pub(crate) const INVALID_KEY: u32 = 0x27;
const LAST_VMPL: u32 = 3;

/// Why a message got no response. The number is the firmware's status, which the host passes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MessageError {
    /// It was not encrypted with the VMPCK that it names, or was changed.
    Authentication = 0x0b,
    Malformed = 0x16,
    /// Its sequence number is not the next one.
    Sequence = 0x1d,
}

/// The guest context.
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Guest {
    pub(crate) chip: Chip,
    pub(crate) policy: u64,
    pub(crate) measurement: [u8; 48],
    pub(crate) host_data: [u8; 32],
    pub(crate) report_id: [u8; 32],
    pub(crate) vmrk: [u8; 32],
    pub(crate) vmpck: [[u8; 32]; 4],
    message_counts: [u64; 4],
    pub(crate) family_id: [u8; 16],
    pub(crate) image_id: [u8; 16],
    pub(crate) svn: u32,
    /// 0 without an ID block, 1 with an ID key, 2 with an author key too.
    pub(crate) signers: u32,
    pub(crate) id_key_digest: [u8; 48],
    pub(crate) author_key_digest: [u8; 48],
}

/// Encrypts `payload` under `key` into a message.
pub(crate) fn seal(key: &[u8; 32], mut header: Header, payload: &[u8]) -> [u8; PAGE_SIZE] {
    let mut page = [0; PAGE_SIZE];
    let body = &mut page[HEADER_SIZE..][..payload.len()];
    body.copy_from_slice(payload);
    let authenticated = &header.as_bytes()[AUTHENTICATED_OFFSET..];
    header.tag = Aes256Gcm::new(key.into())
        .encrypt_inout_detached(&header.nonce().into(), authenticated, body.into())
        .expect("a page is far below AES-GCM's limit")
        .into();
    page[..HEADER_SIZE].copy_from_slice(header.as_bytes());
    page
}

/// Decrypts the payload that follows `header`, in place.
pub(crate) fn open(key: &[u8; 32], header: &Header, body: &mut [u8]) -> Result<(), MessageError> {
    let authenticated = &header.as_bytes()[AUTHENTICATED_OFFSET..];
    let (nonce, tag) = (header.nonce().into(), header.tag.into());
    Aes256Gcm::new(key.into())
        .decrypt_inout_detached(&nonce, authenticated, body.into(), &tag)
        .map_err(|_| MessageError::Authentication)
}

fn parse<T: FromBytes>(bytes: &[u8]) -> Result<T, MessageError> {
    T::read_from_prefix(bytes).map(|(value, _)| value).map_err(|_| MessageError::Malformed)
}

impl Guest {
    pub fn launch_digest(&self) -> [u8; 48] {
        self.measurement
    }

    /// For tests that look for it where it must not be.
    pub fn vmpck0(&self) -> [u8; 32] {
        self.vmpck[0]
    }

    /// Answers one message: MSG_KEY_REQ or MSG_REPORT_REQ, the only two that are modelled.
    /// A message that is refused does not use up its sequence number.
    pub fn request(&mut self, mut page: [u8; PAGE_SIZE]) -> Result<[u8; PAGE_SIZE], MessageError> {
        let header: Header = parse(&page)?;
        let (index, size) = (usize::from(header.vmpck), usize::from(header.message_size));
        let well_formed = (header.algorithm, header.header_version) == (1, 1)
            && usize::from(header.header_size) == HEADER_SIZE
            && size != 0
            && size.is_multiple_of(16);
        let key = *self.vmpck.get(index).filter(|_| well_formed).ok_or(MessageError::Malformed)?;
        let body = page[HEADER_SIZE..].get_mut(..size).ok_or(MessageError::Malformed)?;
        open(&key, &header, body)?;
        if header.sequence != self.message_counts[index] + 1 {
            return Err(MessageError::Sequence);
        }
        let respond = |payload: &[u8]| {
            let size = u16::try_from(payload.len()).expect("a response fits in a page");
            let (sequence, kind) = (header.sequence + 1, header.message_type + 1);
            seal(&key, Header::new(header.vmpck, sequence, kind, size), payload)
        };
        let sender = u32::from(header.vmpck);
        let response = match (header.message_type, header.message_version) {
            (KEY_REQUEST, 1) => {
                let mut response = KeyResponse::new_zeroed();
                match self.key(sender, &parse(body)?) {
                    Ok(key) => response.key = key,
                    Err(status) => response.status = status,
                }
                respond(response.as_bytes())
            }
            (REPORT_REQUEST, 1) => {
                let mut response = ReportResponse::new_zeroed();
                response.report_size = size_of::<Report>().try_into().expect("it fits a page");
                match self.report(sender, &parse(body)?) {
                    Ok(report) => response.report = report,
                    Err(status) => response.status = status,
                }
                respond(response.as_bytes())
            }
            _ => return Err(MessageError::Malformed),
        };
        self.message_counts[index] += 2;
        Ok(response)
    }

    fn report(&self, sender: u32, request: &ReportRequest) -> Result<Report, u32> {
        if request.reserved != [0; 24] || request.select > 3 {
            return Err(INVALID_PARAMETERS);
        }
        if request.select > 1 {
            return Err(INVALID_KEY);
        }
        if !(sender..=LAST_VMPL).contains(&request.vmpl) {
            return Err(INVALID_PARAMETERS);
        }
        let tcb = self.chip.tcb;
        let mut report = Report {
            version: 3,
            guest_svn: self.svn,
            policy: self.policy,
            family_id: self.family_id,
            image_id: self.image_id,
            vmpl: request.vmpl,
            signature_algorithm: ALGORITHM_P384,
            current_tcb: tcb,
            key_info: if self.signers == 2 { AUTHOR_KEY_ENABLED } else { 0 },
            report_data: request.report_data,
            measurement: self.measurement,
            host_data: self.host_data,
            id_key_digest: self.id_key_digest,
            author_key_digest: self.author_key_digest,
            report_id: self.report_id,
            migration_agent_report_id: [0xff; 32],
            reported_tcb: tcb,
            cpuid: [0x19, 1, 1],
            chip_id: self.chip.id(),
            committed_tcb: tcb,
            current_firmware: FIRMWARE,
            committed_firmware: FIRMWARE,
            launch_tcb: tcb,
            ..Report::new_zeroed()
        };
        report.signature = signature::sign(&self.chip.vcek(), &report.as_bytes()[..SIGNED_SIZE]);
        Ok(report)
    }

    fn key(&self, sender: u32, request: &KeyRequest) -> Result<[u8; 32], u32> {
        let mixes = |field| request.fields & field != 0;
        let mut tcbs = request.tcb.to_le_bytes().into_iter().zip(self.chip.tcb.to_le_bytes());
        if request.reserved != 0 || request.select > 7 {
            return Err(INVALID_PARAMETERS);
        }
        let from_vmrk = request.select & SELECT_VMRK != 0;
        if !from_vmrk && request.select > SELECT_VCEK {
            return Err(INVALID_KEY);
        }
        if request.fields >= mix::TCB << 1
            || !(sender..=LAST_VMPL).contains(&request.vmpl)
            || mixes(mix::GUEST_SVN) && request.guest_svn > self.svn
            || mixes(mix::TCB) && tcbs.any(|(wanted, committed)| wanted > committed)
        {
            return Err(INVALID_PARAMETERS);
        }
        // Without the TCB field the root is the current TCB's, so the key changes at each update.
        let chip_root =
            self.chip.versioned_secret(if mixes(mix::TCB) { request.tcb } else { self.chip.tcb });
        let optional = |field, bytes| if mixes(field) { bytes } else { &[][..] };
        let context = [
            request.vmpl.as_bytes(),
            &self.host_data,
            self.signers.as_bytes(),
            if self.signers == 2 { &self.author_key_digest } else { &self.id_key_digest },
            request.fields.as_bytes(),
            optional(mix::POLICY, self.policy.as_bytes()),
            optional(mix::IMAGE_ID, &self.image_id),
            optional(mix::FAMILY_ID, &self.family_id),
            optional(mix::MEASUREMENT, &self.measurement),
            optional(mix::GUEST_SVN, request.guest_svn.as_bytes()),
            optional(mix::TCB, request.tcb.as_bytes()),
        ];
        let root = if from_vmrk { &self.vmrk[..] } else { &chip_root };
        Ok(derive(root, "nsgx emulator guest key", &context))
    }
}
