//! What this machine is like. Nothing here judges, so a description can be judged elsewhere.

use std::arch::x86_64::__cpuid_count;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::{Command, Stdio};

use nix::libc;
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::{AccessFlags, access};
use serde::{Deserialize, Serialize};

/// What `nsgx run` needs from the installation on any platform, and on the emulator.
const FILES: [&str; 5] = ["monitor.elf", "OVMF.fd", "vmlinuz", "initrd.img", "emulator.bin"];

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(tag = "role", rename_all = "snake_case")]
pub enum Machine {
    Host(Host),
    /// An SEV-SNP guest.
    Guest(Guest),
}

/// `None` is something that could not be found out.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Host {
    pub cpu_name: String,
    /// EAX and EBX of CPUID leaf 0x8000001F, which describes SEV. Zeros if there is none.
    pub cpu_sev: [u32; 2],
    pub is_virtual: bool,
    /// Linux shows `sev_snp` in /proc/cpuinfo only if the firmware has set SNP up.
    pub snp_flag: bool,
    /// The PSP's firmware: major, minor and build.
    pub psp_version: Option<[u8; 3]>,
    pub kernel: String,
    /// `kvm_amd`'s parameter `sev_snp`, if the module is loaded.
    pub kvm_snp: Option<bool>,
    pub kvm_planes: Option<bool>,
    /// The SEV features that KVM lets a launch VMSA have.
    pub kvm_vmsa_features: Option<u64>,
    pub dev_kvm: Device,
    pub dev_sev: Device,
    pub qemu: Result<Qemu, String>,
    pub missing_files: Vec<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Qemu {
    pub path: String,
    pub version: [u32; 3],
    pub snp: bool,
    pub igvm: bool,
    pub planes: bool,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Guest {
    pub kernel: String,
    pub vmpl: Option<u8>,
    /// Only the monitor puts SGX in the CPUID of an SEV-SNP guest.
    pub cpuid_sgx: bool,
    pub driver: bool,
    pub dev_enclave: Device,
    pub dev_provision: Device,
    pub dev_noexec: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Device {
    Missing,
    Denied,
    Usable,
}

impl Machine {
    pub fn probe(qemu: Option<&Path>) -> Self {
        let vmpl = text("/sys/devices/system/cpu/sev/vmpl").and_then(|text| text.parse().ok());
        if vmpl.is_none() && device("/dev/sev-guest") == Device::Missing {
            return Self::Host(Host::probe(qemu));
        }
        Self::Guest(Guest {
            kernel: kernel(),
            vmpl,
            cpuid_sgx: cpuid(7)[1] & 1 << 2 != 0,
            driver: Path::new("/sys/kernel/nsgx").is_dir(),
            dev_enclave: device("/dev/sgx_enclave"),
            dev_provision: device("/dev/sgx_provision"),
            dev_noexec: statvfs("/dev/sgx_enclave")
                .is_ok_and(|mount| mount.flags().contains(FsFlags::ST_NOEXEC)),
        })
    }
}

impl Host {
    pub fn probe(qemu: Option<&Path>) -> Self {
        let cpuinfo = text("/proc/cpuinfo").unwrap_or_default();
        let field = |name| {
            let line = cpuinfo.lines().find(|line| line.starts_with(name));
            line.and_then(|line| line.split_once(':')).map_or("", |(_, value)| value.trim())
        };
        let [sev_features, sev_bits, ..] = cpuid(0x8000_001f);
        let kvm_snp = kvm_snp();
        let qemu = super::find_qemu(qemu).map_err(|error| format!("{error:#}"));
        let is_missing = |name: &&str| crate::assets::path(name).is_err();
        Self {
            cpu_name: field("model name").into(),
            cpu_sev: [sev_features, sev_bits],
            is_virtual: cpuid(1)[2] >> 31 != 0,
            snp_flag: field("flags").split(' ').any(|flag| flag == "sev_snp"),
            psp_version: psp_version(),
            kernel: kernel(),
            kvm_snp,
            kvm_planes: File::open("/proc/kallsyms").ok().map(BufReader::new).map(has_planes),
            kvm_vmsa_features: kvm_snp.filter(|&on| on).and_then(|_| kvm_vmsa_features()),
            dev_kvm: device("/dev/kvm"),
            dev_sev: device("/dev/sev"),
            qemu: qemu.and_then(|path| Qemu::probe(&path)),
            missing_files: FILES.into_iter().filter(is_missing).map(String::from).collect(),
        }
    }
}

impl Qemu {
    fn probe(path: &Path) -> Result<Self, String> {
        let ask = |arguments: &[&str]| {
            let output = Command::new(path).args(arguments).stdin(Stdio::null()).output();
            let output = output.map_err(|error| format!("cannot run {path:?}: {error}"))?;
            Ok::<_, String>(String::from_utf8_lossy(&output.stdout).into_owned())
        };
        let version = qemu_version(&ask(&["-version"])?);
        let version = version.ok_or_else(|| format!("{path:?} does not say that it is QEMU"))?;
        let objects = ask(&["-object", "help"])?;
        let has_object = |name| objects.lines().any(|line| line.trim() == name);
        Ok(Self {
            path: path.display().to_string(),
            version,
            snp: has_object("sev-snp-guest"),
            igvm: has_object("igvm-cfg"),
            planes: ask(&["-machine", "q35,help"])?.contains("device-plane="),
        })
    }
}

/// The first numbers of a version such as `7.2.0-rc1`. Those that it lacks are zero.
pub fn version(text: &str) -> Option<[u32; 3]> {
    let numeric = text.split(|c: char| !c.is_ascii_digit() && c != '.').next()?;
    let mut numbers = numeric.split('.').map(|number| number.parse().ok());
    Some([numbers.next()??, numbers.next()??, numbers.next().flatten().unwrap_or(0)])
}

fn qemu_version(banner: &str) -> Option<[u32; 3]> {
    version(banner.split_once("QEMU emulator version ")?.1)
}

/// KVM_CAP_PLANES has had another number in each version of the patches, so this goes by the names
/// of KVM's functions, which any user may read.
fn has_planes(symbols: impl BufRead) -> bool {
    symbols.lines().map_while(Result::ok).any(|line| {
        let name = line.split_whitespace().nth(2).unwrap_or_default();
        name.starts_with("kvm_") && name.contains("_plane")
    })
}

pub fn kvm_snp() -> Option<bool> {
    text("/sys/module/kvm_amd/parameters/sev_snp").map(|value| value == "Y" || value == "1")
}

fn text(path: &str) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().into())
}

fn kernel() -> String {
    text("/proc/sys/kernel/osrelease").unwrap_or_default()
}

fn device(path: &str) -> Device {
    match access(path, AccessFlags::R_OK | AccessFlags::W_OK) {
        Ok(()) => Device::Usable,
        Err(nix::errno::Errno::ENOENT) => Device::Missing,
        Err(_) => Device::Denied,
    }
}

/// Zeros for a leaf beyond the highest of its range.
fn cpuid(leaf: u32) -> [u32; 4] {
    let found = __cpuid_count(leaf, 0);
    let exists = __cpuid_count(leaf & 0x8000_0000, 0).eax >= leaf;
    if exists { [found.eax, found.ebx, found.ecx, found.edx] } else { [0; 4] }
}

/// KVM_X86_SEV_VMSA_FEATURES, in the group KVM_X86_GRP_SEV.
#[allow(unsafe_code, reason = "an ioctl")]
fn kvm_vmsa_features() -> Option<u64> {
    const KVM_GET_DEVICE_ATTR: libc::Ioctl = 0x4018_aee2;
    #[repr(C)]
    struct Attribute {
        flags: u32,
        group: u32,
        attribute: u64,
        value: *mut u64,
    }
    let (kvm, mut features) = (File::open("/dev/kvm").ok()?, 0);
    let request = Attribute { flags: 0, group: 1, attribute: 0, value: &raw mut features };
    // SAFETY: the kernel reads `request` and writes 8 bytes to `features`.
    let status = unsafe { libc::ioctl(kvm.as_raw_fd(), KVM_GET_DEVICE_ATTR, &raw const request) };
    (status == 0).then_some(features)
}

/// SEV_PLATFORM_STATUS. The device is open only for reading, which rules out any change.
#[allow(unsafe_code, reason = "an ioctl")]
fn psp_version() -> Option<[u8; 3]> {
    const SEV_ISSUE_CMD: libc::Ioctl = 0xc010_5300;
    #[repr(C, packed)]
    struct Request {
        command: u32,
        data: *mut [u8; 12],
        error: u32,
    }
    let (sev, mut data) = (File::open("/dev/sev").ok()?, [0; 12]);
    let mut request = Request { command: 1, data: &raw mut data, error: 0 };
    // SAFETY: the kernel updates `request` and writes a 12-byte `sev_user_data_status` to `data`.
    let status = unsafe { libc::ioctl(sev.as_raw_fd(), SEV_ISSUE_CMD, &raw mut request) };
    (status == 0).then_some([data[0], data[1], data[7]])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_read_up_to_their_suffix() {
        assert_eq!(version("7.2.0-rc3-svsm+"), Some([7, 2, 0]));
        assert_eq!(version("6.12+unreleased"), Some([6, 12, 0]));
        assert_eq!([version(""), version("seven"), version("7")], [None; 3]);
        let banner = "QEMU emulator version 7.2.22 (Debian 1:7.2+dfsg-7)\nCopyright";
        assert_eq!(qemu_version(banner), Some([7, 2, 22]));
    }

    #[test]
    fn only_kvms_own_planes_count() {
        let others = "0 T drm_plane_cleanup\t[drm]\n0 t kvm_vcpu_ioctl\t[kvm]\n\n";
        assert!(!has_planes(others.as_bytes()));
        assert!(has_planes(format!("{others}0 T kvm_vcpu_select_plane\t[kvm]\n").as_bytes()));
    }
}
