//! `nsgx measure`.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::ValueEnum;
use nsgx_attestation::{Document, Error};

use super::{document, finish, in_file, print};

#[derive(clap::Args)]
pub struct Args {
    /// An IGVM image, an SGXS stream, a SIGSTRUCT, a signed enclave of Intel's SDK or Open Enclave, or a public key; - is stdin
    file: PathBuf,
    /// What to print [default: the first of these that the file has]
    #[arg(long, ignore_case = true)]
    field: Option<Field>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Field {
    /// Of an image, for --monitor
    #[value(alias = "monitor", alias = "measurement")]
    LaunchDigest,
    /// The same, on a host that turns debug swap on
    DebugSwapDigest,
    /// Of an enclave
    Mrenclave,
    /// Of a signed enclave or an RSA-3072 public key
    Mrsigner,
    /// Of a signed image or a P-384 public key
    IdKeyDigest,
}

pub fn main(args: &Args) -> ExitCode {
    finish(document(&args.file).and_then(|document| {
        let value = measure(&document, args.field);
        print(&(value.map_err(|text| in_file(&args.file, Error::Input(text.into())))? + "\n"))
    }))
}

fn measure(document: &Document, field: Option<Field>) -> Result<String, &'static str> {
    match (document, field) {
        (Document::Image(image), None | Some(Field::LaunchDigest)) => {
            Ok(image.launch_digest.to_string())
        }
        (Document::Image(image), Some(Field::DebugSwapDigest)) => {
            Ok(image.debug_swap_digest.to_string())
        }
        (Document::Image(image), Some(Field::IdKeyDigest)) => match &image.id_block {
            Some(block) => Ok(block.id_key_digest.to_string()),
            None => Err("the image is not signed, so it has no ID key"),
        },
        (Document::Image(_), _) => {
            Err("an image has only a launch-digest, a debug-swap-digest and an id-key-digest")
        }
        (Document::Sgxs(stream), None | Some(Field::Mrenclave)) => Ok(stream.mrenclave.to_string()),
        (Document::Sgxs(_), _) => {
            Err("an SGXS stream has only an mrenclave; the mrsigner is in its .sig file")
        }
        (Document::Sigstruct(found), _) if !found.signature_fits => {
            Err("the SIGSTRUCT's signature does not fit its contents; sign the enclave again")
        }
        (Document::Sigstruct(found), None | Some(Field::Mrenclave)) => {
            Ok(found.mrenclave.to_string())
        }
        (Document::Sigstruct(found), Some(Field::Mrsigner)) => Ok(found.mrsigner.to_string()),
        (Document::Sigstruct(_), _) => Err("an enclave has only an mrenclave and an mrsigner"),
        (Document::PublicKey(key), _) => match (key.id_key_digest, key.mrsigner, field) {
            (Some(digest), _, None | Some(Field::IdKeyDigest)) => Ok(digest.to_string()),
            (_, Some(digest), None | Some(Field::Mrsigner)) => Ok(digest.to_string()),
            _ => Err("a P-384 key has only an id-key-digest, and an RSA key only an mrsigner"),
        },
        _ => Err(
            "found evidence, a report or certificates, wanted an image, an enclave or a public \
                  key; nsgx inspect shows what such a file claims",
        ),
    }
}
