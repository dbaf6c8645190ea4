//! The QEMU process. It never outlives nsgx.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{getpid, getppid};

use super::launch::Launch;
use super::{files, network};
use crate::{assets, message};

/// QEMU's stderr, in the run's folder.
pub const LOG: &str = "qemu.log";
/// The serial port is slow, so only warnings go there; `dmesg` in the guest has the rest.
/// A panic resets the machine, which ends QEMU. Probing 255 empty PCI buses takes seconds.
/// The self-tests of Linux's ciphers would still be running beside the program. The security
/// modules that are left out would have no policy, and cost each ioctl 200 instructions. Linux's own
/// SGX driver would run EREMOVE on the EPC that CPUID shows, before it finds no launch control.
const KERNEL_COMMAND_LINE: &str = "console=ttyS0 loglevel=5 panic=-1 pci=lastbus=0 cryptomgr.notests \
     lsm=landlock,lockdown,yama initcall_blacklist=sgx_init";
/// An SNP guest refuses a virtio device that might reach into its private memory.
pub const VIRTIO: &str = "iommu_platform=on,disable-legacy=on";

/// The machine, with no device yet.
pub fn command(executable: &Path, launch: &Launch) -> Command {
    let mut command = Command::new(executable);
    command.args(launch.qemu_args()).args(["-nodefaults", "-no-user-config", "-display", "none"]);
    command
}

/// The machine that runs one program. The agent's link is to be its stdin, the boot log its stdout.
pub fn for_program(executable: &Path, launch: &Launch, net: bool) -> Result<Command> {
    let mut command = command(executable, launch);
    command.arg("-kernel").arg(assets::path("vmlinuz")?);
    command.arg("-initrd").arg(assets::path("initrd.img")?);
    let words = [vec![KERNEL_COMMAND_LINE.into()], launch.kernel_args()].concat();
    command.arg("-append").arg(words.join(" "));
    command.args(["-chardev", "file,id=log,path=/dev/stdout,append=on", "-serial", "chardev:log"]);
    command.args(["-chardev", "socket,id=agent,fd=0"]);
    let mut devices = vec![
        format!("virtio-serial-pci,max_ports=2,{VIRTIO}"),
        format!("virtserialport,chardev=agent,name={}", nsgx_link::PORT_NAME),
    ];
    if net {
        command.args(["-netdev", "user,id=net"]).args(network::qemu_args());
        devices.push(format!("virtio-net-pci,netdev=net,romfile=,{VIRTIO}"));
    }
    command.args(devices.iter().flat_map(|device| ["-device", device]));
    command.args(files::qemu_args());
    Ok(command)
}

/// Prints the command as a shell would take it, and returns the exit status.
pub fn print(command: &Command) -> Result<u8> {
    let quote = |word: &OsStr| {
        let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"+,-./:=_".contains(byte);
        let bytes = word.as_bytes();
        if !bytes.is_empty() && bytes.iter().all(is_plain) {
            return bytes.to_vec();
        }
        let octal = |bytes: &[u8]| {
            let escapes: String = bytes.iter().map(|byte| format!("\\{byte:03o}")).collect();
            format!(r#"'"$(printf '{escapes}')"'"#)
        };
        let mut text = String::from("'");
        for chunk in bytes.utf8_chunks() {
            text.extend(chunk.valid().chars().map(|c| match c {
                '\'' => r"'\''".into(),
                // A shell would drop a newline from printf's output.
                _ if c != '\n' && message::is_active(c) => octal(c.to_string().as_bytes()),
                _ => c.to_string(),
            }));
            text.extend(chunk.invalid().chunks(1).map(octal));
        }
        (text + "'").into_bytes()
    };
    let mut text = quote(command.get_program());
    for word in command.get_args() {
        text.extend(if word.as_bytes().starts_with(b"-") { &b" \\\n    "[..] } else { b" " });
        text.extend(quote(word));
    }
    text.push(b'\n');
    std::io::stdout().write_all(&text).context("cannot print the command")?;
    Ok(0)
}

pub struct Qemu {
    child: Child,
    errors: PathBuf,
}

impl Qemu {
    /// Call this on the main thread: QEMU is killed when the calling thread ends.
    pub fn spawn(mut command: Command, folder: &Path) -> Result<Self> {
        let errors = folder.join(LOG);
        command.stderr(File::create(&errors)?);
        // In a group of its own, QEMU does not get the terminal's Ctrl-C.
        command.current_dir(folder).process_group(0);
        tie_to_parent(&mut command);
        let child = command.spawn();
        let child =
            child.with_context(|| format!("cannot run {}", command.get_program().display()))?;
        Ok(Self { child, errors })
    }

    /// Gives QEMU some time to end, then kills it. If it failed by itself, says how.
    pub fn end(&mut self, patience: Duration) -> Option<String> {
        let start = Instant::now();
        while matches!(self.child.try_wait(), Ok(None)) && start.elapsed() < patience {
            std::thread::sleep(Duration::from_millis(10));
        }
        let status = self.child.try_wait().ok().flatten();
        // Both fail only if it has gone already.
        let _ = self.child.kill();
        let _ = self.child.wait();
        let status = status.filter(|status| !status.success())?;
        let errors = fs::read_to_string(&self.errors).unwrap_or_default();
        Some(match errors.lines().rfind(|line| !line.contains("warning:")) {
            Some(last) => format!("QEMU failed ({status}): {last}"),
            None => format!("QEMU failed ({status})"),
        })
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        self.end(Duration::ZERO);
    }
}

/// Has the kernel kill the child even if nsgx gets no chance to.
#[allow(unsafe_code, reason = "set-up between fork and exec")]
fn tie_to_parent(command: &mut Command) {
    let parent = getpid();
    let set_up = move || {
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
        if getppid() != parent {
            return Err(nix::errno::Errno::ESRCH.into());
        }
        Ok(SigSet::empty().thread_set_mask()?)
    };
    // SAFETY: the closure only makes system calls.
    unsafe { command.pre_exec(set_up) };
}
