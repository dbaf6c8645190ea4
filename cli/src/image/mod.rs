//! `nsgx image`: builds the IGVM file that a host launches, out of the monitor and the firmware.

mod firmware;
mod layout;
mod monitor;
mod signing;
mod sizes;
#[cfg(test)]
mod tests;

use std::fs;
use std::io::{self, IsTerminal, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use nsgx_abi::snp::policy;
use p384::ecdsa::SigningKey;

use self::layout::Unsigned;
pub use self::signing::read_id_key;
pub use self::sizes::{Sizes, is_ours, with_parameters};

/// SMT is allowed; debugging and migration are not.
pub const DEFAULT_GUEST_POLICY: u64 = policy::MUST_BE_ONE | policy::SMT;

#[derive(clap::Args)]
pub struct Args {
    /// OVMF with SVSM support [default: the one that came with nsgx]
    #[arg(long, value_name = "FILE")]
    firmware: Option<PathBuf>,
    /// Sign with this P-384 private key (PEM). Whoever holds it can unseal
    #[arg(long, value_name = "FILE", group = "signing")]
    id_key: Option<PathBuf>,
    /// Write the 96-byte ID block instead of the image, to be signed elsewhere
    #[arg(long, group = "signing")]
    emit_id_block: bool,
    /// Attach this ECDSA P-384/SHA-384 signature of the ID block (DER, or R and S)
    #[arg(long, value_name = "FILE", group = "signing", requires = "id_public_key")]
    id_signature: Option<PathBuf>,
    /// The public key (PEM or DER) that goes with --id-signature
    #[arg(long, value_name = "FILE", requires = "id_signature")]
    id_public_key: Option<PathBuf>,
    /// The security version. A lower one can't open what a higher one sealed
    #[arg(long, value_name = "N", requires = "signing")]
    svn: Option<u32>,
    /// The SNP guest policy [default: 30000]
    #[arg(long, value_name = "HEX", value_parser = parse_policy)]
    guest_policy: Option<u64>,
    /// Run enclaves even on a host that gives VMPL0 no timer, where one can hang its vCPU
    #[arg(long)]
    allow_no_timer: bool,
    /// Ask for debug swap, so that the digest and the signature fit a host that always turns it on
    #[arg(long)]
    debug_swap: bool,
    /// Let the guest see the processor's AVX-512, with which Gramine does not start
    #[arg(long)]
    show_avx512: bool,
    /// Where to write; - is stdout
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

/// What an image is made from. The same recipe always gives the same file.
pub struct Recipe<'a> {
    /// The monitor's ELF file.
    pub monitor: &'a [u8],
    pub firmware: &'a [u8],
    pub id_key: Option<&'a SigningKey>,
    /// Has an effect only with an ID key.
    pub svn: u32,
    pub guest_policy: u64,
    pub allow_no_timer: bool,
    pub debug_swap: bool,
    pub show_avx512: bool,
}

/// Builds an image with the default [`Sizes`].
pub fn build(recipe: &Recipe<'_>) -> Result<Vec<u8>> {
    let image = Unsigned::new(recipe)?;
    let signature = match recipe.id_key {
        Some(key) => Some(signing::sign(&image.id_block()?, key)),
        None => None,
    };
    image.finish(signature)
}

pub fn main(args: Args) -> ExitCode {
    match make(&args).and_then(|bytes| write(&args.output, &bytes)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            crate::message::tell(&format!("{error:#}"));
            ExitCode::from(2)
        }
    }
}

fn make(args: &Args) -> Result<Vec<u8>> {
    let firmware = match &args.firmware {
        Some(path) => path.clone(),
        None => crate::assets::path("OVMF.fd")?,
    };
    let monitor = crate::assets::path("monitor.elf")?;
    let keys = [&args.id_key, &args.id_signature, &args.id_public_key].into_iter().flatten();
    for input in keys.chain([&firmware, &monitor]) {
        ensure!(
            !is_same_file(input, &args.output),
            "writing {} would destroy the input {}; give -o another name",
            args.output.display(),
            input.display()
        );
    }
    let id_key = args.id_key.as_deref().map(read_id_key).transpose()?;
    let recipe = Recipe {
        monitor: &read(&monitor)?,
        firmware: &read(&firmware)?,
        id_key: id_key.as_ref(),
        svn: args.svn.unwrap_or(0),
        guest_policy: args.guest_policy.unwrap_or(DEFAULT_GUEST_POLICY),
        allow_no_timer: args.allow_no_timer,
        debug_swap: args.debug_swap,
        show_avx512: args.show_avx512,
    };
    if args.emit_id_block {
        let block = Unsigned::new(&recipe)?.id_block()?;
        return Ok(zerocopy::IntoBytes::as_bytes(&block).to_vec());
    }
    let (Some(signature), Some(key)) = (&args.id_signature, &args.id_public_key) else {
        return build(&recipe);
    };
    let image = Unsigned::new(&recipe)?;
    let signature = signing::attach(&image.id_block()?, &read(signature)?, &read(key)?)?;
    image.finish(Some(signature))
}

/// Whether both name one regular file, by whatever links.
fn is_same_file(one: &Path, other: &Path) -> bool {
    let (Ok(one), Ok(other)) = (fs::metadata(one), fs::metadata(other)) else { return false };
    one.is_file() && (one.dev(), one.ino()) == (other.dev(), other.ino())
}

fn parse_policy(text: &str) -> Result<u64> {
    let digits = text.trim_start_matches("0x").trim_start_matches("0X");
    let value = u64::from_str_radix(digits, 16).context("wanted a hex number, such as 30000")?;
    ensure!(value & policy::MUST_BE_ONE != 0, "bit 17 must be set, as in the default, 30000");
    Ok(value)
}

/// Reads an input, unless it is far too large to be one.
fn read(path: &Path) -> Result<Vec<u8>> {
    const LIMIT: u64 = 64 << 20;
    let mut bytes = Vec::new();
    fs::File::open(path)
        .and_then(|file| file.take(LIMIT + 1).read_to_end(&mut bytes))
        .with_context(|| format!("can't read {}", path.display()))?;
    if bytes.len() as u64 > LIMIT {
        bail!("{} has more than 64 MiB, so it is no part of an image", path.display());
    }
    Ok(bytes)
}

fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    if path == Path::new("-") {
        let mut stdout = io::stdout().lock();
        ensure!(!stdout.is_terminal(), "the output is binary; redirect it, or give -o a file");
        return stdout.write_all(bytes).and_then(|()| stdout.flush()).context("can't write stdout");
    }
    replace(path, bytes).with_context(|| format!("can't write {}", path.display()))
}

/// Writes a file so that a failure, such as a full disk, leaves the old one whole.
fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let old = fs::metadata(path).ok();
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        return fs::write(path, bytes);
    }
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let mut file = tempfile::Builder::new()
        .permissions(fs::Permissions::from_mode(0o666))
        .tempfile_in(path.parent().unwrap_or(&path))?;
    if let Some(old) = old {
        file.as_file().set_permissions(old.permissions())?;
    }
    file.write_all(bytes)?;
    file.persist(path)?;
    Ok(())
}
