//! Reads an enclave's identity from an SGXS stream, a SIGSTRUCT or an enclave that Intel's SDK or
//! Open Enclave has signed.

use nsgx_abi::sgx::{self as abi, attribute};
use object::LittleEndian;
use object::elf::FileHeader64;
use object::read::elf::{FileHeader, SectionHeader};
use serde::Serialize;
use sha2::{Digest, Sha256};
use zerocopy::{FromBytes, IntoBytes};

use crate::error::{Result, unreadable};
use crate::platform::*;
use crate::{Hex, signature};

pub(crate) const ECREATE: &[u8] = b"ECREATE\0";
pub(crate) const UNSIZED: &[u8] = b"UNSIZED\0";
pub(crate) const ELF: &[u8] = b"\x7fELF";

/// An enclave as an SGXS stream.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Stream {
    /// Computed from the stream.
    pub mrenclave: Hex<32>,
    /// The size of ELRANGE in bytes.
    pub size: u64,
    /// How many pages the stream adds.
    pub pages: u64,
}

impl Stream {
    /// A stream is the 64-byte blocks that the processor hashes, and unmeasured data among them.
    pub(crate) fn read(file: &[u8]) -> Result<Self> {
        if file.starts_with(UNSIZED) {
            return Err(unreadable!(
                "the SGXS stream leaves its size open, so it has no MRENCLAVE"
            ));
        }
        let (mut hash, mut offset, mut pages) = (Sha256::new(), 0, 0);
        while offset < file.len() {
            let short =
                || unreadable!("the SGXS stream is cut short in the record at byte {offset}");
            let (size, measured) = match file.get(offset..offset + 8).ok_or_else(short)? {
                ECREATE if offset == 0 => (64, true),
                b"EADD\0\0\0\0" => {
                    pages += 1;
                    (64, true)
                }
                b"EEXTEND\0" => (64 + 256, true),
                b"UNMEASRD" => (64 + 256, false),
                tag => {
                    let tag = tag.escape_ascii();
                    return Err(unreadable!(
                        "found '{tag}' at byte {offset}, wanted an SGXS record"
                    ));
                }
            };
            let record = file.get(offset..offset + size).ok_or_else(short)?;
            if measured {
                hash.update(record);
            }
            offset += size;
        }
        let size = file.get(12..20).and_then(|bytes| u64::read_from_bytes(bytes).ok());
        Ok(Self { mrenclave: Hex::finish(hash), size: size.unwrap_or(0), pages })
    }
}

/// What an author signed. EINIT starts no enclave that differs from it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SigStruct {
    /// The hash of the enclave's pages.
    pub mrenclave: Hex<32>,
    /// The hash of the author's key.
    pub mrsigner: Hex<32>,
    /// The author's number for the product.
    pub isv_prod_id: u16,
    /// The author's security version.
    pub isv_svn: u16,
    /// The day of signing.
    pub date: String,
    /// Whether the enclave may be started as a debug enclave.
    pub debug_allowed: bool,
    /// The flags of ATTRIBUTES.
    pub attributes: u64,
    /// Those of them that the loader must keep.
    pub attributes_mask: u64,
    /// The processor state that the enclave uses.
    pub xfrm: u64,
    /// The bits of it that the loader must keep.
    pub xfrm_mask: u64,
    /// What its SSA frames hold besides.
    pub miscselect: u32,
    /// The bits of it that the loader must keep.
    pub miscselect_mask: u32,
    /// The author's choice, with KSS.
    pub isv_ext_prod_id: Hex<16>,
    /// The author's choice, with KSS.
    pub isv_family_id: Hex<16>,
    /// Whether the signature fits the key beside it. If not, the file is damaged.
    pub signature_fits: bool,
}

impl SigStruct {
    pub(crate) fn read(bytes: &[u8]) -> Result<Self> {
        let found = abi::SigStruct::read_from_bytes(bytes).map_err(|_| {
            let wanted = size_of::<abi::SigStruct>();
            unreadable!("found {} bytes of SIGSTRUCT, wanted {wanted}", bytes.len())
        })?;
        let big_endian = |number: &[u8]| number.iter().rev().copied().collect::<Vec<_>>();
        let signed = abi::SigStruct::SIGNED.map(|range| &found.as_bytes()[range]).concat();
        let fits = signature::rsa_pkcs1(
            &big_endian(&found.modulus),
            &signed,
            &big_endian(&found.signature),
        );
        let (flags, mask) = (found.attributes.flags, found.attribute_mask.flags);
        let [day, month, year, century] = found.date.to_le_bytes();
        Ok(Self {
            mrenclave: Hex(found.enclave_hash),
            mrsigner: Hex::digest::<Sha256>(&[&found.modulus]),
            isv_prod_id: found.isv_prod_id,
            isv_svn: found.isv_svn,
            date: format!("{century:02x}{year:02x}-{month:02x}-{day:02x}"),
            debug_allowed: (flags | !mask) & attribute::DEBUG != 0,
            attributes: flags,
            attributes_mask: mask,
            xfrm: found.attributes.xfrm,
            xfrm_mask: found.attribute_mask.xfrm,
            miscselect: found.miscselect,
            miscselect_mask: found.misc_mask,
            isv_ext_prod_id: Hex(found.isv_ext_prod_id),
            isv_family_id: Hex(found.isv_family_id),
            signature_fits: fits && found.exponent == abi::SigStruct::EXPONENT,
        })
    }

    /// Intel's `sgx_sign` and Open Enclave's `oesign` each leave it in a section of their own.
    pub(crate) fn in_elf(file: &[u8]) -> Result<Self> {
        let section = |name| {
            section(file, name)
                .map_err(|error| unreadable!("the ELF file can't be read as 64-bit: {error}"))
        };
        let (start, tool) = match (section(b".note.sgxmeta")?, section(b".oeinfo")?) {
            (Some(note), _) => (in_intel_note(note), "sgx_sign"),
            (_, Some(properties)) => (in_oe_properties(properties), "oesign"),
            _ => {
                return Err(unreadable!(
                    "found an ELF file without Intel's SGX metadata or Open Enclave's; for another \
                     SDK give the .sgxs or .sig file"
                ));
            }
        };
        let bytes = start.and_then(|start| start.get(..size_of::<abi::SigStruct>()));
        Self::read(
            bytes
                .ok_or_else(|| unreadable!("the enclave is not signed; run {tool} on it first"))?,
        )
    }
}

fn section<'a>(file: &'a [u8], name: &[u8]) -> object::Result<Option<&'a [u8]>> {
    let sections = FileHeader64::<LittleEndian>::parse(file)?.sections(LittleEndian, file)?;
    let found = sections.section_by_name(LittleEndian, name);
    found.map(|(_, section)| section.data(LittleEndian, file)).transpose()
}

fn in_intel_note(note: &[u8]) -> Option<&[u8]> {
    const METADATA_MAGIC: [u8; 8] = 0x86a8_0294_635d_0e4c_u64.to_le_bytes();
    // The note's name is not padded as ELF asks, so the sizes in its header must be used as is.
    let ([name_size, ..], rest) = <[u32; 3]>::read_from_prefix(note).ok()?;
    rest.get(name_size as usize..)?.strip_prefix(&METADATA_MAGIC)?.get(56..)
}

/// Only an end marker follows it.
fn in_oe_properties(properties: &[u8]) -> Option<&[u8]> {
    let start = properties.len().checked_sub(size_of::<abi::SigStruct>() + 8)?;
    Some(&properties[start..]).filter(|rest| rest.starts_with(&abi::SigStruct::HEADER))
}
