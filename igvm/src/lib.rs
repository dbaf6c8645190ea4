//! The one place where an IGVM file is parsed. The verifier, the emulator and `nsgx run` all take
//! the same files, and no file makes them panic.

mod hazards;

use igvm::{IgvmFile, IgvmInitializationHeader, IgvmPlatformHeader, IsolationType};
use igvm_defs::{IGVM_FIXED_HEADER, IgvmPlatformType};
use zerocopy::FromBytes;

/// The first bytes of an IGVM file.
pub const MAGIC: &[u8] = b"IGVM";
/// For all of an image's parameter areas: far above any need, and a bound on the work that a small
/// file can ask for.
const MAX_PARAMETER_BYTES: u64 = 64 << 20;

/// Why a file was refused. It quotes nothing from the file but numbers.
#[derive(Debug)]
pub struct Error(String);

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "it is not an IGVM file for SEV-SNP ({}); `nsgx image` makes one", self.0)
    }
}

impl std::error::Error for Error {}

impl Error {
    /// The cause alone.
    pub fn cause(&self) -> &str {
        &self.0
    }
}

/// The headers of the file that apply to SEV-SNP.
pub fn parse(bytes: &[u8]) -> Result<IgvmFile, Error> {
    let header = IGVM_FIXED_HEADER::read_from_prefix(bytes).ok();
    let (header, _) = header
        .filter(|_| bytes.starts_with(MAGIC))
        .ok_or_else(|| Error("found no IGVM header".into()))?;
    let (found, wanted) = (bytes.len(), header.total_file_size);
    if found != wanted as usize {
        let sizes = format!("found {found} bytes of IGVM image, wanted the header's {wanted}");
        return Err(Error(sizes));
    }
    let damaged = |why: &str| Error(format!("the IGVM image is damaged: {why}"));
    hazards::check(&header, bytes).map_err(damaged)?;
    // In case a later release of the parser has a panic that `hazards` does not know.
    let file =
        std::panic::catch_unwind(|| IgvmFile::new_from_binary(bytes, Some(IsolationType::Snp)))
            .map_err(|_| damaged("a directive is malformed"))?
            .map_err(|error| damaged(&error.to_string()))?;
    let is_snp = |IgvmPlatformHeader::SupportedPlatform(platform): &IgvmPlatformHeader| {
        platform.platform_type == IgvmPlatformType::SEV_SNP
    };
    match file.platforms().iter().any(is_snp) {
        true => Ok(file),
        false => Err(Error("the IGVM image is not for SEV-SNP".into())),
    }
}

/// The guest policy that a file from [`parse`] asks for.
pub fn guest_policy(file: &IgvmFile) -> Option<u64> {
    file.initializations().iter().find_map(|header| match header {
        IgvmInitializationHeader::GuestPolicy { policy, .. } => Some(*policy),
        _ => None,
    })
}
