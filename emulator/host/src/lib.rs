//! The host side of the SEV-SNP emulator: turns an IGVM image into a QEMU command line and reads
//! back how the VM ended. The emulator protects nothing; `docs/emulator.md` says what it models.

mod certificates;
mod image;
mod layout;
mod options;
mod outcome;

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;
use std::{fmt, fs};

use nsgx_abi::snp::vmsa::features::DEBUG_SWAP;
use nsgx_psp::Chip;
use nsgx_snp_model::cpuid;
use nsgx_snp_model::handoff::{self, Handoff, LOG_PORT, MAILBOX};
use nsgx_snp_model::host::Quirks;
use zerocopy::IntoBytes;

use crate::layout::Layout;
pub use crate::options::Options;
pub use crate::outcome::{Ending, Outcome};

/// Each device that the guest probes costs hundreds of exits.
const MACHINE: &str = "q35,smm=off,i8042=off,sata=off,smbus=off,vmport=off";
/// QEMU's software APIC has 8-bit ids, and one of them is the broadcast.
const MAX_CPUS: u32 = 255;

/// Why a launch could not be prepared or its result not be read, as a sentence for the user.
#[derive(Debug)]
pub struct Error(String);

impl Error {
    fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

/// The result of this crate's functions.
pub type Result<T> = std::result::Result<T, Error>;

/// The VM to emulate.
pub struct Config {
    /// The path of `emulator.bin`.
    pub firmware: PathBuf,
    /// The contents of an IGVM file for SEV-SNP.
    pub image: Vec<u8>,
    /// The number of vCPUs.
    pub cpus: u32,
    /// The guest's RAM, not counting the image's RequiredMemory outside it.
    pub memory_bytes: u64,
    /// The secret from which the emulated chip's keys and certificates are derived.
    pub chip_secret: [u8; 32],
    /// What the host puts in each report's HOST_DATA. Every derived key depends on it.
    pub host_data: [u8; 32],
    /// Switches for tests.
    pub options: Options,
}

/// A VM that is ready for QEMU.
pub struct Launch {
    args: Vec<OsString>,
    kernel_args: Vec<String>,
    log: PathBuf,
    launch_digest: [u8; 48],
}

impl Launch {
    /// Checks the image and writes what QEMU will read into `work_dir`, which must exist, be
    /// private to this VM and outlive it. One of the files (mode 0600) holds the chip secret.
    pub fn prepare(config: Config, work_dir: &Path) -> Result<Self> {
        let Config { firmware, image, cpus, memory_bytes, chip_secret, host_data, options } =
            config;
        let parallel = options.quirks.has(Quirks::PARALLEL);
        let most = options.most_cpus.min(MAX_CPUS - u32::from(parallel));
        if !(1..=most).contains(&cpus) {
            return Err(Error::new(format!("the emulator runs 1 to {most} vCPUs, not {cpus}")));
        }
        let counts_instructions = options.quirks.has(Quirks::METERS_INSTRUCTIONS);
        if counts_instructions && parallel {
            return Err(Error::new(
                "meter=instructions needs threads=single; meter=exits does not",
            ));
        }
        if options.quirks.has(Quirks::PROFILES) && !counts_instructions {
            return Err(Error::new("profile=on needs meter=instructions"));
        }
        let cores = cpus + u32::from(parallel);
        let mut kernel_args = options.linux;
        // QEMU's ACPI tables list the spare too.
        kernel_args.extend(parallel.then(|| format!("nr_cpus={cpus}")));
        fs::metadata(&firmware).map_err(|error| {
            Error::new(format!("can't read {}: {error}; `make` builds it", firmware.display()))
        })?;
        let chip = Chip::new(chip_secret, options.tcb);
        let quirks = options.quirks;
        let certificates = match quirks.has(Quirks::NO_CERTIFICATES) {
            true => [0; _],
            false => certificates::table(&chip).map_err(no_certificate)?,
        };
        let mut cpuid = cpuid::page(cpus);
        if let Some(successor) = options.successor {
            cpuid::upgrade(&mut cpuid, successor);
        }
        if quirks.has(Quirks::FULL_CPUID) {
            cpuid::fill(&mut cpuid);
        }
        if quirks.has(Quirks::FALSE_XSAVE_SIZE) {
            cpuid::zero_xsave_sizes(&mut cpuid);
        }
        if let Some((leaf, bit)) = options.hidden {
            cpuid::hide(&mut cpuid, leaf, bit);
        }
        let ram = layout::ram(memory_bytes, options.low_ram)?;
        let listed: Vec<_> = ram.iter().cloned().chain(options.false_ram).collect();
        let features = if quirks.has(Quirks::DEBUG_SWAP) { DEBUG_SWAP } else { 0 };
        let loaded = image::load(&image, chip, cpus, &listed, host_data, features)?;
        let pages = loaded.pages.as_bytes();
        let size = (size_of::<Handoff>() + pages.len()) as u64;
        let layout = Layout::new(&ram, &loaded.memory, cores, size)?;
        let handoff = Handoff {
            version: handoff::VERSION,
            cpus,
            hidden_start: layout.hidden.start,
            hidden_end: layout.hidden.end,
            heap: layout.heap,
            pages: loaded.pages.len() as u64,
            start_time: UNIX_EPOCH.elapsed().map_or(0, |t| t.as_nanos().try_into().unwrap_or(0)),
            regions: layout.regions,
            quirks,
            lie: options.lie,
            cpuid,
            vmsa: loaded.vmsa,
            certificates,
            guest: loaded.guest,
        };
        let (file, log) = (work_dir.join("emulator.handoff"), work_dir.join("emulator.log"));
        write_private(&file, &[handoff.as_bytes(), pages])?;
        write_private(&log, &[])?;

        let (total, low, address) = (layout.total(), layout.low_ram, layout.handoff);
        let options: [(&str, OsString); 11] = [
            ("-machine", format!("{MACHINE},max-ram-below-4g={low},memory-backend=ram").into()),
            ("-accel", if parallel { "tcg,thread=multi" } else { "tcg,thread=single" }.into()),
            ("-cpu", "max,phys-bits=52,mpx=off".into()),
            ("-smp", format!("{cores},sockets=1,cores={cores},threads=1").into()),
            ("-m", format!("{}M", total >> 20).into()),
            ("-object", format!("memory-backend-memfd,id=ram,size={total},share=on").into()),
            ("-bios", firmware.into()),
            ("-device", with_path(&format!("loader,addr={address:#x},force-raw=on,file="), &file)),
            ("-device", format!("loader,addr={MAILBOX:#x},data={address:#x},data-len=8").into()),
            ("-chardev", with_path("file,id=emulator,path=", &log)),
            ("-device", format!("isa-debugcon,chardev=emulator,iobase={LOG_PORT:#x}").into()),
        ];
        let icount = counts_instructions.then(|| ("-icount", "shift=0".into()));
        let args = options.into_iter().chain(icount).flat_map(|(name, value)| [name.into(), value]);
        let args = args.chain(["-no-reboot".into()]).collect();
        Ok(Self { args, kernel_args, log, launch_digest: handoff.guest.launch_digest() })
    }

    /// QEMU's arguments for the machine: `-machine`, `-accel`, `-cpu`, `-smp`, `-m` and its shared
    /// memory backend, `-bios`, `-no-reboot` and the emulator's own channels. The caller adds
    /// `-nodefaults`, `-display none`, the kernel, the serial port and other devices.
    pub fn qemu_args(&self) -> Vec<OsString> {
        self.args.clone()
    }

    /// What the switches add to the command line of the guest's kernel.
    pub fn kernel_args(&self) -> &[String] {
        &self.kernel_args
    }

    /// Reads the result, once QEMU has ended.
    pub fn outcome(&self) -> Result<Outcome> {
        let log = fs::read(&self.log)
            .map_err(|error| Error::new(format!("can't read {}: {error}", self.log.display())))?;
        Ok(Outcome::parse(&String::from_utf8_lossy(&log), self.launch_digest))
    }
}

/// The root certificate of the chip with this secret, for `nsgx verify --trust-root`.
pub fn trust_root_pem(chip_secret: &[u8; 32]) -> Result<String> {
    certificates::root_pem(&Chip::new(*chip_secret, 0)).map_err(no_certificate)
}

fn no_certificate(error: Box<dyn std::error::Error>) -> Error {
    Error::new(format!("can't make the emulator's certificates: {error}"))
}

fn write_private(path: &Path, parts: &[&[u8]]) -> Result<()> {
    let write = || -> io::Result<()> {
        let mut file =
            fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?;
        parts.iter().try_for_each(|part| file.write_all(part))
    };
    write().map_err(|error| Error::new(format!("can't write {}: {error}", path.display())))
}

/// Appends a path to a QEMU option, in which a comma is written twice.
fn with_path(option: &str, path: &Path) -> OsString {
    let parts: Vec<&[u8]> = path.as_os_str().as_bytes().split(|&byte| byte == b',').collect();
    OsString::from_vec([option.as_bytes(), &parts.join(&b",,"[..])].concat())
}
