//! Judges a description of a machine, and names the cure for each thing that it lacks.

use nsgx_abi::snp::C_BIT;
use nsgx_abi::snp::vmsa::features::RESTRICTED_INJECTION;
use serde::Serialize;

use super::facts::{self, Device, Guest, Host, Machine, Qemu};

const KERNEL_CURE: &str =
    "boot a kernel from the svsm branch of github.com/coconut-svsm/linux, 7.2 or later";
const QEMU_CURE: &str = "build the svsm branch of github.com/coconut-svsm/qemu, 11.1 or later, \
    with --enable-igvm, and name it with --qemu";
const MONITOR_CURE: &str = "start this VM with `nsgx run`, or from the output of `nsgx image`";

/// Something that a machine may be able to do.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Ability {
    Emulator,
    Snp,
    /// In a guest.
    Enclaves,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Ok,
    /// It could not be checked, or only some programs need it.
    Note,
    Failed,
}

#[derive(Debug, Serialize)]
pub struct Check {
    #[serde(rename = "for")]
    pub ability: Ability,
    pub name: &'static str,
    pub status: Status,
    pub found: String,
    pub cure: Option<String>,
}

/// A check without its name.
struct Finding(Status, String, Option<String>);

fn ok(found: impl Into<String>) -> Finding {
    Finding(Status::Ok, found.into(), None)
}

fn note(found: impl Into<String>, cure: impl Into<String>) -> Finding {
    Finding(Status::Note, found.into(), Some(cure.into()))
}

fn failed(found: impl Into<String>, cure: impl Into<String>) -> Finding {
    Finding(Status::Failed, found.into(), Some(cure.into()))
}

fn named<const N: usize>(ability: Ability, all: [(&'static str, Finding); N]) -> Vec<Check> {
    let check = |(name, Finding(status, found, cure))| Check { ability, name, status, found, cure };
    all.into_iter().map(check).collect()
}

pub fn all(machine: &Machine) -> Vec<Check> {
    match machine {
        Machine::Host(host) => emulator(host).into_iter().chain(snp(host)).collect(),
        Machine::Guest(guest) => enclaves(guest),
    }
}

fn emulator(host: &Host) -> Vec<Check> {
    let cure = "install QEMU 7.2.15 or later (on Debian: apt install qemu-system-x86)";
    let qemu = match &host.qemu {
        Ok(qemu) if qemu.version < [7, 2, 15] => failed(describe(qemu), cure),
        Ok(qemu) => ok(describe(qemu)),
        Err(why) => failed(why, cure),
    };
    named(Ability::Emulator, [("files", files(&host.missing_files)), ("qemu", qemu)])
}

/// In the order in which they can be put right.
pub fn snp(host: &Host) -> Vec<Check> {
    let mut missing = host.missing_files.clone();
    missing.retain(|name| name != "emulator.bin");
    let no_kvm = "modprobe kvm_amd, and turn SVM on in the firmware's set-up";
    let no_sev = "modprobe ccp; the kernel needs CONFIG_CRYPTO_DEV_SP_PSP";
    let findings = [
        ("cpu", cpu(host)),
        ("firmware", firmware(host)),
        ("kernel", kernel(host)),
        ("planes", planes(host)),
        ("kvm-device", device("/dev/kvm", host.dev_kvm, "kvm", no_kvm)),
        ("sev-device", device("/dev/sev", host.dev_sev, "kvm", no_sev)),
        ("qemu", snp_qemu(host)),
        ("files", files(&missing)),
    ];
    named(Ability::Snp, findings)
}

fn describe(Qemu { path, version: [major, minor, patch], .. }: &Qemu) -> String {
    format!("{path} is version {major}.{minor}.{patch}")
}

fn files(missing: &[String]) -> Finding {
    match missing {
        [] => ok("all of nsgx's files are in place"),
        _ => failed(
            format!("the installation lacks {}", missing.join(", ")),
            "run `make` (or `make install`), or set NSGX_LIB to the folder that has them",
        ),
    }
}

fn cpu(host: &Host) -> Finding {
    const SNP_AND_VMPLS: u32 = 0b11 << 4;
    let (name, [features, bits]) = (&host.cpu_name, host.cpu_sev);
    let cure = "use an AMD EPYC 7003 (Milan) or later";
    match (features & SNP_AND_VMPLS == SNP_AND_VMPLS, bits & 0x3f) {
        (false, _) if host.is_virtual => {
            failed(format!("{name} has no SEV-SNP, in this VM"), format!("{cure}, on bare metal"))
        }
        (false, _) => failed(format!("{name} has no SEV-SNP"), cure),
        (true, bit) if bit != C_BIT.ilog2() => failed(
            format!("{name} has its C-bit at {bit}"),
            format!("use a processor that has it at {}, which the monitor assumes", C_BIT.ilog2()),
        ),
        (true, _) => ok(format!("{name} has SEV-SNP and VMPLs")),
    }
}

fn firmware(host: &Host) -> Finding {
    let found = |[major, minor, build]: [u8; 3]| format!("the PSP has {major}.{minor}.{build}");
    match host.psp_version {
        Some(version) if version < [1, 51, 0] => failed(
            found(version),
            "update the BIOS, or put SEV firmware 1.51 or later in /lib/firmware/amd",
        ),
        _ if !host.snp_flag => failed(
            "Linux found SEV-SNP turned off",
            "in the firmware's set-up, turn on SMEE, SEV-SNP, the RMP table (SNP memory coverage) \
             and the IOMMU, and set the SEV-ES ASID limit above 1; boot without iommu=pt",
        ),
        Some(version) => ok(format!("SEV-SNP is on, and {}", found(version))),
        None => note("SEV-SNP is on, but the PSP's version is unknown", "get access to /dev/sev"),
    }
}

fn kernel(host: &Host) -> Finding {
    let release = &host.kernel;
    match host.kvm_snp {
        Some(true) => ok(format!("KVM in Linux {release} has SEV-SNP on")),
        Some(false) => failed(
            format!("KVM in Linux {release} has SEV-SNP off"),
            "load kvm_amd with sev_snp=1; `dmesg | grep -i sev` says why if it stays off",
        ),
        None => failed(
            format!("Linux {release} has no kvm_amd with SEV-SNP loaded"),
            format!("modprobe kvm_amd; if that is not enough, {KERNEL_CURE}"),
        ),
    }
}

fn planes(host: &Host) -> Finding {
    let restricted = host.kvm_vmsa_features.map(|features| features & RESTRICTED_INJECTION != 0);
    let is_old = facts::version(&host.kernel).is_some_and(|version| version < [7, 2, 0]);
    match (host.kvm_planes, restricted) {
        (Some(false), _) => failed("KVM has no planes, so it runs only one VMPL", KERNEL_CURE),
        (_, Some(false)) => failed("KVM has no restricted injection", KERNEL_CURE),
        _ if is_old => failed("KVM is too old to launch from a VMSA in guest memory", KERNEL_CURE),
        (None, _) => note("/proc/kallsyms is not there to show KVM's planes", KERNEL_CURE),
        (_, None) => {
            note("KVM has planes, but did not list its features", "get access to /dev/kvm")
        }
        _ => ok("KVM has planes and restricted injection"),
    }
}

fn snp_qemu(host: &Host) -> Finding {
    let qemu = match &host.qemu {
        Ok(qemu) => qemu,
        Err(why) => return failed(why, QEMU_CURE),
    };
    let parts = [("SEV-SNP", qemu.snp), ("IGVM", qemu.igvm), ("planes", qemu.planes)];
    let missing: Vec<&str> = parts.iter().filter(|(_, has)| !has).map(|(name, _)| *name).collect();
    let found = describe(qemu);
    if !missing.is_empty() {
        failed(format!("{found}, and lacks {}", missing.join(", ")), QEMU_CURE)
    } else if qemu.version < [11, 1, 0] {
        failed(format!("{found}, too old to launch from a VMSA in guest memory"), QEMU_CURE)
    } else {
        ok(format!("{found}, with SEV-SNP, IGVM and planes"))
    }
}

fn device(path: &str, state: Device, group: &str, if_missing: &str) -> Finding {
    match state {
        Device::Usable => ok(format!("this user can open {path}")),
        Device::Missing => failed(format!("there is no {path}"), if_missing),
        Device::Denied => failed(
            format!("this user can't open {path}"),
            format!("give it to the group {group} with mode 0660 and join that group, or be root"),
        ),
    }
}

fn enclaves(guest: &Guest) -> Vec<Check> {
    let vmpl = match guest.vmpl {
        Some(0) => failed("Linux runs at VMPL0, so nothing is above it", MONITOR_CURE),
        Some(vmpl) => ok(format!("Linux runs at VMPL{vmpl} of an SEV-SNP VM")),
        None => failed(
            format!("Linux {} does not show its VMPL", guest.kernel),
            "boot Linux 6.12 or later, and mount /sys",
        ),
    };
    let monitor = match (guest.cpuid_sgx, guest.vmpl) {
        (true, _) => ok("the monitor offers SGX"),
        (false, Some(1..)) => failed(
            "what runs at VMPL0 offers no SGX",
            format!("{MONITOR_CURE}; if it was, the boot log says why enclaves are off"),
        ),
        (false, _) => failed("there is no monitor", MONITOR_CURE),
    };
    let driver = match guest.driver {
        true => ok("nsgx.ko is loaded"),
        false => failed("nsgx.ko is not loaded", "modprobe nsgx; `dmesg` says why if it declines"),
    };
    let absent = "load the driver; in a container, pass the device in";
    let enclave = match guest.dev_noexec {
        true => failed("/dev is mounted noexec", "mount -o remount,exec /dev"),
        false => device("/dev/sgx_enclave", guest.dev_enclave, "sgx", absent),
    };
    let provision = match device("/dev/sgx_provision", guest.dev_provision, "sgx_prv", absent) {
        Finding(Status::Failed, found, Some(cure)) => {
            note(format!("{found}, which only provisioning enclaves need"), cure)
        }
        usable => usable,
    };
    let findings = [
        ("vmpl", vmpl),
        ("monitor", monitor),
        ("driver", driver),
        ("enclave-device", enclave),
        ("provision-device", provision),
    ];
    named(Ability::Enclaves, findings)
}
