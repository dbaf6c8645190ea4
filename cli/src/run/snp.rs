//! A launch on SEV-SNP hardware, by the QEMU of a host that has KVM planes.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use base64::Engine;
use nsgx_abi::snp::C_BIT;

use super::qemu;
use crate::image;

/// In the run's folder, which is QEMU's working directory.
const IMAGE: &str = "image.igvm";
/// The emulator's devices, so that the guest sees the machine that it was tested on.
const MACHINE: &str = "q35,smm=off,i8042=off,sata=off,smbus=off,vmport=off";
/// The model that COCONUT-SVSM uses, whose CPUID page every PSP accepts. It lacks UMIP, which the
/// monitor needs and every SEV-SNP processor has. With an invariant TSC, QEMU gives its frequency
/// in leaf 0x40000010, and Gramine reads the clock without leaving the enclave.
const CPU: &str = "EPYC-v4,umip=on,invtsc=on";

pub struct Launch {
    pub args: Vec<OsString>,
    /// As predicted: only a report can show what the PSP measured.
    pub launch_digest: Option<[u8; 48]>,
    qemu_log: PathBuf,
}

impl Launch {
    pub fn prepare(
        image: &[u8],
        cpus: u32,
        memory: u64,
        host_data: [u8; 32],
        folder: &Path,
    ) -> Result<Self> {
        let file = nsgx_igvm::parse(image).context("cannot use the image")?;
        // QEMU has started the launch by the time that it reads the image's own policy.
        let policy = nsgx_igvm::guest_policy(&file).unwrap_or(image::DEFAULT_GUEST_POLICY);
        // Devices interrupt the guest's VMPL. The other SVSM that these hosts run has it at 2.
        let plane = if image::is_ours(&file) { 1 } else { 2 };
        let path = folder.join(IMAGE);
        fs::write(&path, image).with_context(|| format!("cannot write {path:?}"))?;

        let (megabytes, c_bit) = (memory >> 20, C_BIT.ilog2());
        let host_data = base64::engine::general_purpose::STANDARD.encode(host_data);
        let machine = format!(
            "{MACHINE},confidential-guest-support=snp,igvm-cfg=igvm,memory-backend=ram,\
             kernel-irqchip=split,device-plane={plane}"
        );
        let snp = format!(
            "sev-snp-guest,id=snp,cbitpos={c_bit},reduced-phys-bits=1,policy={policy:#x},\
             host-data={host_data}"
        );
        let ram = format!("memory-backend-memfd,id=ram,size={megabytes}M,share=on,reserve=off");
        let options = [
            ("-machine", machine),
            ("-accel", "kvm".into()),
            ("-cpu", CPU.into()),
            // The monitor takes a vCPU's number for its APIC id, so the ids may have no gaps.
            ("-smp", format!("{cpus},sockets=1,cores={cpus},threads=1")),
            ("-m", format!("{megabytes}M")),
            ("-object", ram),
            ("-object", snp),
            ("-object", format!("igvm-cfg,id=igvm,file={IMAGE}")),
            // Without this, QEMU does not say why a guest asked to be terminated.
            ("-d", "guest_errors".into()),
        ];
        let args = options.into_iter().flat_map(|(name, value)| [name.into(), value.into()]);
        Ok(Self {
            args: args.chain(["-no-reboot".into()]).collect(),
            launch_digest: nsgx_attestation::launch_digest(image).ok(),
            qemu_log: folder.join(qemu::LOG),
        })
    }

    /// The reason set and code, if the guest asked the host to end it.
    pub fn termination(&self) -> Option<(u8, u8)> {
        termination(&String::from_utf8_lossy(&fs::read(&self.qemu_log).ok()?))
    }

    /// QEMU's messages may be all that there is of a failed launch.
    pub fn copy_qemu_log(&self, boot_log: &Path) -> io::Result<u64> {
        io::copy(
            &mut File::open(&self.qemu_log)?,
            &mut File::options().append(true).open(boot_log)?,
        )
    }
}

fn termination(log: &str) -> Option<(u8, u8)> {
    let (_, rest) = log.split_once("SEV termination (reason set: ")?;
    let (set, code) = rest.split_once(')')?.0.split_once(" code: ")?;
    Some((set.parse().ok()?, code.parse().ok()?))
}
