//! Signs the ID block, here or elsewhere.

use std::path::Path;

use anyhow::{Context, Result};
use igvm::IgvmDirectiveHeader;
use igvm_defs::{IGVM_VHS_SNP_ID_BLOCK_PUBLIC_KEY, IGVM_VHS_SNP_ID_BLOCK_SIGNATURE};
use nsgx_abi::snp::id_block::{ALGORITHM_P384, CURVE_P384, IdBlock};
use nsgx_abi::snp::number::from_big_endian;
use p384::SecretKey;
use p384::ecdsa::signature::{Signer, Verifier};
use p384::ecdsa::{Signature, SigningKey, VerifyingKey};
use p384::pkcs8::{DecodePrivateKey, DecodePublicKey};
use zerocopy::{FromZeros, IntoBytes};

use super::layout::SNP;

/// The first PEM block with this label, whatever text and line ends are around it.
fn pem_block(file: &[u8], label: &str) -> Option<String> {
    let text = String::from_utf8_lossy(file);
    let (begin, end) = (format!("-----BEGIN {label}-----"), format!("-----END {label}-----"));
    let base64: Vec<char> = text
        .split_once(&begin)?
        .1
        .split_once(&end)?
        .0
        .chars()
        .filter(|c| !c.is_whitespace())
        .collect();
    let lines: Vec<String> = base64.chunks(64).map(String::from_iter).collect();
    Some(format!("{begin}\n{}\n{end}\n", lines.join("\n")))
}

/// Reads a P-384 private key: PKCS#8 or SEC1, as PEM or DER.
pub fn read_id_key(path: &Path) -> Result<SigningKey> {
    let file = super::read(path)?;
    let key = pem_block(&file, "PRIVATE KEY")
        .and_then(|pem| SecretKey::from_pkcs8_pem(&pem).ok())
        .or_else(|| SecretKey::from_sec1_pem(&pem_block(&file, "EC PRIVATE KEY")?).ok())
        .or_else(|| SecretKey::from_pkcs8_der(&file).ok())
        .or_else(|| SecretKey::from_sec1_der(&file).ok());
    key.map(SigningKey::from).with_context(|| {
        format!(
            "{} is not an unencrypted P-384 private key; make one with \
             `openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-384`",
            path.display()
        )
    })
}

pub(super) fn sign(block: &IdBlock, key: &SigningKey) -> IgvmDirectiveHeader {
    directive(block, &key.sign(block.as_bytes()), key.verifying_key())
}

/// Takes a signature that was made elsewhere, if the PSP will.
pub(super) fn attach(block: &IdBlock, signature: &[u8], key: &[u8]) -> Result<IgvmDirectiveHeader> {
    let key = pem_block(key, "PUBLIC KEY")
        .and_then(|pem| VerifyingKey::from_public_key_pem(&pem).ok())
        .or_else(|| VerifyingKey::from_public_key_der(key).ok())
        .context("--id-public-key is not a P-384 public key; get it with `openssl pkey -pubout`")?;
    let signature = Signature::from_der(signature)
        .or_else(|_| Signature::from_slice(signature))
        .ok()
        .context("--id-signature is neither a DER signature nor 96 bytes of R and S")?;
    key.verify(block.as_bytes(), &signature).ok().context(
        "--id-signature is not that key's signature of this ID block; sign the output of \
         --emit-id-block with SHA-384, and give the same options in both steps",
    )?;
    Ok(directive(block, &signature, &key))
}

fn directive(block: &IdBlock, signature: &Signature, key: &VerifyingKey) -> IgvmDirectiveHeader {
    let (r, s) = signature.split_bytes();
    let point = key.to_sec1_point(false);
    let (x, y) = point.as_bytes()[1..].split_at(48);
    IgvmDirectiveHeader::SnpIdBlock {
        compatibility_mask: SNP,
        author_key_enabled: 0,
        reserved: [0; 3],
        ld: block.launch_digest,
        family_id: block.family_id,
        image_id: block.image_id,
        version: block.version,
        guest_svn: block.guest_svn,
        id_key_algorithm: ALGORITHM_P384,
        author_key_algorithm: 0,
        id_key_signature: Box::new(IGVM_VHS_SNP_ID_BLOCK_SIGNATURE {
            r_comp: from_big_endian(&r),
            s_comp: from_big_endian(&s),
        }),
        id_public_key: Box::new(IGVM_VHS_SNP_ID_BLOCK_PUBLIC_KEY {
            curve: CURVE_P384,
            reserved: 0,
            qx: from_big_endian(x),
            qy: from_big_endian(y),
        }),
        author_key_signature: Box::new(FromZeros::new_zeroed()),
        author_public_key: Box::new(FromZeros::new_zeroed()),
    }
}
