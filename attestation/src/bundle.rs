//! The certificates and revocation lists of a file, and their binary forms: DER, and the host's
//! GUID table.

use nsgx_abi::snp::certificates::{ARK, ASK, CRL, Entry, VCEK, VLEK};
use x509_cert::der::{Reader, SliceReader};
use zerocopy::FromBytes;

use crate::crl::Crl;
use crate::error::{Result, unreadable};
use crate::forms::Content;
use crate::input::{self, Pem};
use crate::platform::*;
use crate::report::is_zero;
use crate::x509::Certificate;

const GUIDS: [[u8; 16]; 5] = [VCEK, VLEK, ASK, ARK, CRL];
const WANTED: &str = "certificates or a revocation list";

#[derive(Clone, Debug, Default)]
pub(crate) struct Bundle {
    pub certificates: Vec<Certificate>,
    pub lists: Vec<Crl>,
    /// The lists of a host's table. Wherever that is given, they can only revoke.
    pub hosts_lists: Vec<Crl>,
}

impl Bundle {
    /// Never returns an empty bundle.
    pub fn read(file: &[u8]) -> Result<Self> {
        match Content::read(file).map_err(crate::Error::into_unreadable)? {
            Content::Bundle(bundle) if !bundle.is_empty() => Ok(bundle),
            other => Err(other.instead_of(WANTED)),
        }
    }

    /// Reads what a host hands out, which is often nothing, or has the report in it too.
    pub fn read_offer(file: &[u8]) -> Result<Self> {
        if file.is_empty() {
            return Ok(Self::default());
        }
        match Content::read(file).map_err(crate::Error::into_unreadable)? {
            Content::Blank => Ok(Self::default()),
            Content::Bundle(bundle) => Ok(bundle),
            Content::Report(_, bundle) if !bundle.is_empty() => Ok(bundle),
            other => Err(other.instead_of(WANTED)),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.certificates.is_empty() && self.all_lists().next().is_none()
    }

    pub fn all_lists(&self) -> impl Iterator<Item = &Crl> {
        self.lists.iter().chain(&self.hosts_lists)
    }

    pub fn add(&mut self, other: Self) {
        self.certificates.extend(other.certificates);
        self.lists.extend(other.lists);
        self.hosts_lists.extend(other.hosts_lists);
    }

    /// Takes in what the host has put beside a report.
    pub fn add_hosts(&mut self, other: Self) {
        self.certificates.extend(other.certificates);
        self.hosts_lists.extend(other.lists.into_iter().chain(other.hosts_lists));
    }

    /// Takes in what the host gave as its revocation list. That may do nothing but revoke, so a
    /// damaged one is as good as none.
    pub fn add_hosts_list(&mut self, data: &[u8]) {
        self.hosts_lists.extend(Self::der_or_pem(data).unwrap_or_default().lists);
    }

    /// Other kinds of block are skipped.
    pub fn pem(blocks: &[Pem]) -> Result<Self> {
        let mut bundle = Self::default();
        for block in blocks {
            match block.label {
                "CERTIFICATE" | "X509 CERTIFICATE" => {
                    bundle.certificates.push(Certificate::from_der(&block.decode()?)?);
                }
                "X509 CRL" => bundle.lists.push(Crl::from_der(&block.decode()?)?),
                _ => {}
            }
        }
        Ok(bundle)
    }

    /// `None` if it is neither DER nor a table.
    pub fn binary(bytes: &[u8]) -> Result<Option<Self>> {
        if entries(bytes).any(|entry| GUIDS.contains(&entry.guid)) {
            Self::table(bytes).map(Some)
        } else if is_der(bytes) {
            Self::der(bytes).map(Some)
        } else if entries(bytes).any(|entry| GUIDS.contains(&swapped(entry.guid))) {
            Err(unreadable!(
                "the certificate table has its GUIDs in UEFI's byte order, wanted RFC 4122's"
            ))
        } else {
            Ok((is_zero(bytes) || is_table_of_other_things(bytes)).then(Self::default))
        }
    }

    /// One DER object after another, and then padding or a line end.
    fn der(mut bytes: &[u8]) -> Result<Self> {
        let mut bundle = Self::default();
        while !bytes.iter().all(|byte| *byte == 0 || byte.is_ascii_whitespace()) {
            let object = SliceReader::new(bytes).and_then(|mut reader| reader.tlv_bytes());
            let object = object.map_err(|error| unreadable!("the DER is damaged: {error}"))?;
            match Crl::from_der(object) {
                Ok(list) => bundle.lists.push(list),
                Err(_) => bundle.certificates.push(Certificate::from_der(object)?),
            }
            bytes = &bytes[object.len()..];
        }
        Ok(bundle)
    }

    fn der_or_pem(data: &[u8]) -> Result<Self> {
        if is_der(data) || is_zero(data) {
            return Self::der(data);
        }
        match &input::pem_blocks(&input::text(data).0)?[..] {
            [] => Err(unreadable!("an entry of the certificate table is neither DER nor PEM")),
            blocks => Self::pem(blocks),
        }
    }

    /// Entries of other kinds are skipped.
    pub fn table(bytes: &[u8]) -> Result<Self> {
        let mut bundle = Self::default();
        // Entries may overlap, so the work on each kind is limited to the table's size.
        let mut unread = [bytes.len(); 2];
        for Entry { guid, offset, length } in entries(bytes).filter(|at| GUIDS.contains(&at.guid)) {
            let (size, unread) = (length as usize, &mut unread[usize::from(guid == CRL)]);
            let data = bytes.get(offset as usize..).and_then(|rest| rest.get(..size));
            let data = data.filter(|_| size <= *unread).inspect(|_| *unread -= size);
            match (guid, data) {
                (CRL, data) => bundle.add_hosts_list(data.unwrap_or_default()),
                (_, Some(data)) => bundle.add_hosts(Self::der_or_pem(data)?),
                (_, None) => {
                    return Err(unreadable!(
                        "an entry of the certificate table ({length} bytes at {offset}) does not \
                         fit in the table's {} bytes",
                        bytes.len()
                    ));
                }
            }
        }
        Ok(bundle)
    }
}

/// Whether it starts a SEQUENCE of 128 bytes or more, which no text does.
fn is_der(bytes: &[u8]) -> bool {
    matches!(bytes, [0x30, 0x81..=0x84, ..])
}

/// Where the host has stored no certificate, go-sev-guest still adds an entry of its own.
fn is_table_of_other_things(bytes: &[u8]) -> bool {
    let header = (entries(bytes).count() as u64 + 1) * size_of::<Entry>() as u64;
    let fits = |Entry { offset, length, .. }| {
        header <= u64::from(offset) && u64::from(offset) + u64::from(length) <= bytes.len() as u64
    };
    entries(bytes).next().is_some() && entries(bytes).all(fits)
}

fn entries(table: &[u8]) -> impl Iterator<Item = Entry> {
    let chunks = table.chunks_exact(size_of::<Entry>());
    chunks.flat_map(Entry::read_from_bytes).take_while(|entry| entry.guid != [0; 16])
}

/// A GUID with its first three fields in the other byte order.
fn swapped(mut guid: [u8; 16]) -> [u8; 16] {
    for field in [0..4, 4..6, 6..8] {
        guid[field].reverse();
    }
    guid
}
