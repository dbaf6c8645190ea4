//! The command line of `nsgx run`.

use std::ffi::{OsStr, OsString};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};
use nsgx_abi::launch::MAX_CPUS;
use nsgx_abi::sgx::CpuSvn;
use nsgx_attestation::Hex;

use super::{cpusvn, files};
use crate::machine::Platform;
use crate::named::{Name, Record};
use crate::oci::Pull;

const MIB: u64 = 1 << 20;
const MIN_MEMORY: u64 = 256 * MIB;
pub const DEFAULT_MEMORY: u64 = 512 * MIB;

#[derive(clap::Args)]
#[command(after_help = "The exit status is the program's, 128+N if signal N ended it, 124 on \
    timeout, 125 if nsgx itself failed, 126 if the program cannot be run and 127 if it is not found.")]
pub struct Args {
    /// Where to run. auto takes SEV-SNP hardware if it can. The emulator protects nothing
    #[arg(long, value_enum, default_value_t = Platform::Auto)]
    pub(super) platform: Platform,
    /// The QEMU to start [default: qemu-system-x86_64 on PATH]
    #[arg(long, value_name = "FILE")]
    pub(super) qemu: Option<PathBuf>,
    /// Up to 32 bytes for HOST_DATA in the VM's reports. Sealing keys depend on them
    #[arg(long, value_name = "HEX", value_parser = host_data)]
    pub(super) host_data: Option<[u8; 32]>,
    /// Boot as an older CPUSVN, to open data that was sealed under it: 32 hex digits, or a file of
    /// evidence from that time. Verifiers refuse such a VM unless their policy allows it
    #[arg(long, value_name = "HEX|FILE", value_parser = OsStringValueParser::new().try_map(cpusvn::parse))]
    pub(super) cpusvn: Option<CpuSvn>,
    /// Print QEMU's command line, and start nothing
    #[arg(long)]
    pub(super) print_command: bool,
    /// An IGVM image to boot [default: the installed monitor; on the emulator, signed with the
    /// state's ID key]
    #[arg(long, value_name = "FILE")]
    pub(super) image: Option<PathBuf>,
    /// The number of vCPUs
    #[arg(long, value_name = "N", default_value_t = 1,
        value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_CPUS)))]
    pub(super) cpus: u32,
    /// Whether idle vCPUs run enclaves for callers on the others, which spares a VMPL switch
    #[arg(long, value_name = "WHEN", default_value = "auto", conflicts_with = "disk",
        value_parser = ["off", "auto", "always"])]
    pub(super) residents: String,
    /// The guest's RAM [default: 512M, plus what --epc-max may borrow]
    #[arg(long, value_name = "SIZE", value_parser = memory)]
    pub(super) memory: Option<u64>,
    /// Enclave memory set aside at boot, besides the RAM
    #[arg(long, value_name = "SIZE", default_value = "64M", value_parser = size)]
    pub(super) epc: u64,
    /// How far enclave memory may grow by borrowing the guest's RAM [default: --epc]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub(super) epc_max: Option<u64>,
    /// Boot this disk, raw or *.qcow2, with a console and an SSH port, in place of a PROGRAM
    #[arg(long, value_name = "FILE", conflicts_with_all = ["command", "dir", "mount", "env", "user"])]
    pub(super) disk: Option<PathBuf>,
    /// With --disk: put the guest on this tap device of the host, in place of QEMU's own network
    #[arg(long, value_name = "NAME", requires = "disk", conflicts_with_all = ["net", "publish"], value_parser = interface)]
    pub(super) tap: Option<String>,
    /// Run an OCI image: a registry's reference, or the path of an OCI layout or of a `docker save`
    /// archive. PROGRAM then takes the place of its command
    #[arg(long, value_name = "IMAGE", conflicts_with_all = ["disk", "dir"])]
    pub(super) oci: Option<OsString>,
    /// With --oci: when to ask the registry
    #[arg(long, value_name = "WHEN", value_enum, default_value_t = Pull::Missing, requires = "oci")]
    pub(super) pull: Pull,
    /// With --oci: run this in place of the image's entrypoint and command; "" for none
    #[arg(long, value_name = "PROGRAM", requires = "oci")]
    pub(super) entrypoint: Option<OsString>,
    /// With --oci: the working directory in the image
    #[arg(long, value_name = "DIR", requires = "oci")]
    pub(super) workdir: Option<OsString>,
    /// A name for `nsgx exec`, `ps`, `logs` and `stop`
    #[arg(long)]
    pub(super) name: Option<Name>,
    /// Return once the program has started, and keep its output for `nsgx logs`. Without a PROGRAM
    /// the VM only waits for `nsgx exec`
    #[arg(long, requires = "name", conflicts_with = "print_command")]
    pub(super) detach: bool,
    #[command(flatten)]
    pub(super) files: files::Options,
    /// Set a variable; K alone passes on the host's value
    #[arg(long, value_name = "K=V", value_parser = OsStringValueParser::new().try_map(variable))]
    pub(super) env: Vec<(OsString, Option<OsString>)>,
    /// Allow outbound connections, but not to the host's loopback
    #[arg(long)]
    pub(super) net: bool,
    /// Let clients of a TCP port of the host (by default on 127.0.0.1) reach one of the guest
    #[arg(long, value_name = "[ADDR:]HOST:GUEST", value_parser = publish)]
    pub(super) publish: Vec<Publish>,
    /// Let the guest reach one TCP service of the host (by default on 127.0.0.1), as a port of its
    /// own loopback
    #[arg(long, value_name = "GUEST:[ADDR:]HOST", value_parser = forward)]
    pub(super) forward: Vec<Forward>,
    /// Where the emulated chip's secret and the ID key are kept [default: $XDG_STATE_HOME/nsgx]
    #[arg(long, value_name = "DIR")]
    pub(super) state: Option<PathBuf>,
    /// End the VM after this long, boot included
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub(super) timeout: Option<Duration>,
    /// Write the emulator's and the driver's counters as JSON, and say where enclaves' overhead goes
    #[arg(long, value_name = "FILE")]
    pub(super) stats: Option<PathBuf>,
    /// Write the boot log here, and keep it even if all goes well
    #[arg(long, value_name = "FILE")]
    pub(super) boot_log: Option<PathBuf>,
    /// A switch for testing the emulator; not a stable interface
    #[arg(long, value_name = "KEY=VALUE", value_parser = switch)]
    pub(super) emulator: Vec<(String, String)>,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required_unless_present_any = ["disk", "oci", "detach"], trailing_var_arg = true)]
    pub(super) command: Vec<OsString>,
}

impl Args {
    pub fn command(&self) -> &[OsString] {
        &self.command
    }

    /// The same VM for another program, which may read these files too.
    pub fn with_command(
        mut self,
        command: Vec<OsString>,
        files: impl Iterator<Item = PathBuf>,
    ) -> Self {
        self.command = command;
        self.files.add_read_only(files);
        self
    }

    /// What `nsgx ps` shows.
    pub(super) fn record(&self) -> Record {
        let source = self.oci.as_deref().or(self.disk.as_deref().map(|disk| disk.as_os_str()));
        let words = source.into_iter().chain(self.command.iter().map(|word| &**word));
        let words: Vec<_> = words.map(OsStr::to_string_lossy).collect();
        let ports = self.publish.iter().map(|Publish { host, guest }| format!("{host}:{guest}"));
        Record::new(words.join(" "), ports.collect(), self.disk.is_some())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Publish {
    pub host: SocketAddr,
    pub guest: u16,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Forward {
    pub guest: u16,
    pub host: SocketAddr,
}

pub fn size(text: &str) -> Result<u64, String> {
    let (digits, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let scale: Option<u64> = match unit.to_ascii_uppercase().as_str() {
        "" | "B" => Some(1),
        "K" | "KB" | "KIB" => Some(1 << 10),
        "M" | "MB" | "MIB" => Some(MIB),
        "G" | "GB" | "GIB" => Some(1 << 30),
        _ => None,
    };
    scale
        .and_then(|scale| scale.checked_mul(digits.parse().ok()?))
        .filter(|bytes| *bytes > 0 && bytes.is_multiple_of(MIB))
        .ok_or_else(|| "give a whole number of mebibytes with its unit, such as 512M or 2G".into())
}

fn memory(text: &str) -> Result<u64, String> {
    match size(text)? {
        ..MIN_MEMORY => Err(format!("Linux needs at least {}M here", MIN_MEMORY / MIB)),
        bytes => Ok(bytes),
    }
}

pub fn variable(text: OsString) -> Result<(OsString, Option<OsString>), &'static str> {
    let mut parts = text.as_bytes().splitn(2, |&c| c == b'=').map(|s| OsStr::from_bytes(s).into());
    match parts.next().filter(|name: &OsString| !name.is_empty()) {
        Some(name) => Ok((name, parts.next())),
        None => Err("the variable has no name; write it as NAME=VALUE"),
    }
}

fn port(text: &str) -> Option<u16> {
    text.parse().ok().filter(|&port| port != 0)
}

/// `[ADDR:]PORT`
fn host_port(text: &str) -> Option<SocketAddr> {
    let (address, number) = text.rsplit_once(':').unwrap_or(("localhost", text));
    let address: IpAddr = match address {
        "localhost" => Ipv4Addr::LOCALHOST.into(),
        _ => address.trim_matches(['[', ']']).parse().ok()?,
    };
    Some(SocketAddr::new(address, port(number)?))
}

fn publish(text: &str) -> Result<Publish, &'static str> {
    (text.rsplit_once(':'))
        .and_then(|(host, guest)| Some(Publish { host: host_port(host)?, guest: port(guest)? }))
        .ok_or("give two ports from 1 to 65535, such as 8080:80 or 0.0.0.0:8080:80")
}

fn forward(text: &str) -> Result<Forward, &'static str> {
    (text.split_once(':'))
        .and_then(|(guest, host)| Some(Forward { guest: port(guest)?, host: host_port(host)? }))
        .ok_or("give two ports from 1 to 65535 and no host name, such as 80:8080 or 80:[::1]:8080")
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|&seconds: &f64| seconds > 0.0 && seconds < 1e10);
    seconds.map(Duration::from_secs_f64).ok_or("give a number of seconds above 0")
}

fn host_data(text: &str) -> Result<[u8; 32], nsgx_attestation::Error> {
    Hex::padded(text).map(|bytes| bytes.0)
}

/// It goes into one of QEMU's options, where other characters have a meaning.
fn interface(text: &str) -> Result<String, &'static str> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte));
    let is_name = is_plain && (1..16).contains(&text.len());
    is_name.then(|| text.into()).ok_or("give the name of a tap device, such as tap0")
}

fn switch(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE")?;
    Ok((key.into(), value.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_whole_mebibytes() {
        assert_eq!(["64M", "64mib", "65536K", "67108864"].map(size), [const { Ok(64 * MIB) }; 4]);
        assert_eq!(size("2G"), Ok(2048 * MIB));
        for bad in ["", "M", "512", "0M", "1.5G", "-1M", "1X", "99999999999999G"] {
            assert!(size(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn ports_are_published_on_loopback_unless_an_address_is_given() {
        let host = |text| publish(text).map(|port| (port.host.to_string(), port.guest));
        assert_eq!(host("8080:80"), Ok(("127.0.0.1:8080".into(), 80)));
        assert_eq!(host("0.0.0.0:1:2"), Ok(("0.0.0.0:1".into(), 2)));
        assert_eq!(host("[::1]:1:2"), Ok(("[::1]:1".into(), 2)));
        for bad in ["80", "0:80", "80:65536", "a:b", "nowhere:1:2"] {
            assert!(publish(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn ports_are_forwarded_to_loopback_unless_an_address_is_given() {
        let host = |text| forward(text).map(|port| (port.guest, port.host.to_string()));
        assert_eq!(host("80:8080"), Ok((80, "127.0.0.1:8080".into())));
        assert_eq!(host("1:192.0.2.1:2"), Ok((1, "192.0.2.1:2".into())));
        assert_eq!(host("1:[::1]:2"), Ok((1, "[::1]:2".into())));
        for bad in ["80", "0:80", "80:0", "1::2", "127.0.0.1:1:2", "1:nowhere:2"] {
            assert!(forward(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn host_data_is_whole_bytes_padded_with_zeros() {
        assert_eq!(host_data("aB01").unwrap()[..3], [0xab, 1, 0]);
        assert_eq!(host_data("0xAB:01").unwrap()[..3], [0xab, 1, 0]);
        assert_eq!(host_data(&"ff".repeat(32)).unwrap(), [0xff; 32]);
        for bad in ["", "a", "+1", "é1", &"00".repeat(33)] {
            assert!(host_data(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_value_may_hold_its_separator() {
        assert_eq!(variable("A=b=c".into()), Ok(("A".into(), Some("b=c".into()))));
    }
}
