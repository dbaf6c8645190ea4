//! The enclave of the upgrade tests. It seals to its signer, so that a later build of it opens the
//! blobs in `tests/fixtures`. A blob is its CPUSVN, its KEYID and AES-GCM's output, in hex.
//!
//! Each argument is a command, and gets one line of output: `evidence`, `seal:TEXT`,
//! `seal:TEXT:CPUSVN` or `open:BLOB`.

use aes_gcm::aead::Aead;
use aes_gcm::{Aes128Gcm, KeyInit};
use sgx_isa::{Keyname, Keypolicy, Keyrequest, Report};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Each blob has a key of its own.
const NONCE: [u8; 12] = [0; 12];

fn main() {
    for command in std::env::args().skip(1) {
        println!("{}", run(&command).unwrap_or_else(|error| format!("failed: {error}")));
    }
}

fn run(command: &str) -> Result<String> {
    match command.split(':').collect::<Vec<_>>()[..] {
        ["evidence"] => Ok(hex::encode(nsgx_evidence::get(&[0x5e; 64])?)),
        ["seal", text] => seal(text, &Report::for_self().cpusvn),
        ["seal", text, cpu_svn] => seal(text, &hex::decode(cpu_svn)?),
        ["open", blob] => {
            let blob = hex::decode(blob)?;
            let (header, body) = blob.split_at_checked(48).ok_or("short blob")?;
            let text = cipher(header)?.decrypt(&NONCE.into(), body).map_err(|_| "another key")?;
            Ok(String::from_utf8(text)?)
        }
        _ => Err("unknown command".into()),
    }
}

fn seal(text: &str, cpu_svn: &[u8]) -> Result<String> {
    let mut key_id = [0; 32];
    getrandom::fill(&mut key_id).map_err(|error| error.to_string())?;
    let header = [cpu_svn, &key_id].concat();
    let body = cipher(&header)?.encrypt(&NONCE.into(), text.as_bytes()).map_err(|_| "too long")?;
    Ok(hex::encode([header, body].concat()))
}

fn cipher(header: &[u8]) -> Result<Aes128Gcm> {
    let request = Keyrequest {
        keyname: Keyname::Seal as u16,
        keypolicy: Keypolicy::MRSIGNER,
        isvsvn: 1,
        cpusvn: header[..16].try_into()?,
        keyid: header[16..].try_into()?,
        attributemask: [!0, 0],
        miscmask: !0,
        ..Default::default()
    };
    Ok(Aes128Gcm::new(&request.egetkey().map_err(|error| format!("{error:?}"))?.into()))
}
