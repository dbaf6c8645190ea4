//! A named VM's folder, `runs/nsgx-vm-NAME` in the state folder. Only its owner can enter it.
//!
//! Nothing keeps a list: the `nsgx run` that has the VM holds a lock on a file there, which tells
//! others that it lives and which process it is.

use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use nix::unistd::{Pid, geteuid};
use serde::{Deserialize, Serialize};

const PREFIX: &str = "nsgx-vm-";
const VERSION: u32 = 1;
const RECORD: &str = "vm.json";
const LOCK: &str = "lock";
const LOG: &str = "output.log";
const SOCKET: &str = "exec.sock";

#[derive(Clone, Debug)]
pub struct Name(String);

impl std::str::FromStr for Name {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_plain =
            text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte));
        let starts_well = text.starts_with(|c: char| c.is_ascii_alphanumeric());
        (is_plain && starts_well && text.len() <= 64).then(|| Self(text.into())).ok_or(
            "give up to 64 letters, digits and any of _.- and start with a letter or a digit",
        )
    }
}

impl std::fmt::Display for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    /// Seconds since 1970.
    pub started: u64,
    /// The image or the disk, and the command.
    pub runs: String,
    pub ports: Vec<String>,
    pub is_disk: bool,
    /// `None` while it runs, and if nsgx was killed.
    pub status: Option<u8>,
}

impl Record {
    pub fn new(runs: String, ports: Vec<String>, is_disk: bool) -> Self {
        Self { version: VERSION, started: now(), runs, ports, is_disk, status: None }
    }
}

pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

pub struct Vm {
    pub name: Name,
    folder: File,
}

fn whole_file() -> libc::flock {
    const WRITE: libc::c_short = 1;
    libc::flock { l_type: WRITE, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 }
}

impl Vm {
    fn folder(state: &Path, name: &Name) -> PathBuf {
        state.join("runs").join(format!("{PREFIX}{name}"))
    }

    pub fn find(state: &Path, name: &Name) -> Result<Self> {
        let path = Self::folder(state, name);
        let folder = match File::open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                bail!("there is no VM named {name} in {}; `nsgx ps` lists them", state.display())
            }
            folder => folder.with_context(|| format!("cannot open {}", path.display()))?,
        };
        let found = folder.metadata()?;
        ensure!(found.uid() == geteuid().as_raw(), "the VM {name} is another user's");
        ensure!(
            found.mode() & 0o077 == 0,
            "others may enter {}; run chmod 700 on it",
            path.display()
        );
        Ok(Self { name: name.clone(), folder })
    }

    /// The caller's, by name.
    pub fn all(state: &Path) -> Vec<Self> {
        let files = fs::read_dir(state.join("runs")).into_iter().flatten().flatten();
        let names =
            files.filter_map(|file| file.file_name().to_str()?.strip_prefix(PREFIX)?.parse().ok());
        let mut all: Vec<_> = names.filter_map(|name| Self::find(state, &name).ok()).collect();
        all.sort_by(|a, b| a.name.0.cmp(&b.name.0));
        all
    }

    /// The state folder's own path could be too long for a socket's address.
    fn path(&self, file: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{file}", self.folder.as_raw_fd()).into()
    }

    /// The process that has it, while it runs.
    pub fn owner(&self) -> Option<Pid> {
        let mut lock = whole_file();
        fcntl(File::open(self.path(LOCK)).ok()?, FcntlArg::F_GETLK(&mut lock)).ok()?;
        (i32::from(lock.l_type) != libc::F_UNLCK).then(|| Pid::from_raw(lock.l_pid))
    }

    pub fn record(&self) -> Result<Record> {
        let record: Record = serde_json::from_slice(&fs::read(self.path(RECORD))?)?;
        ensure!(record.version == VERSION, "the VM {} is of another version of nsgx", self.name);
        Ok(record)
    }

    pub fn log(&self) -> Result<File> {
        File::open(self.path(LOG))
            .with_context(|| format!("{} has no log; only --detach keeps one", self.name))
    }

    pub fn connect(&self) -> Result<UnixStream> {
        let name = &self.name;
        ensure!(self.owner().is_some(), "the VM {name} has ended; see `nsgx logs {name}`");
        ensure!(!self.record()?.is_disk, "{name} boots a disk, whose guest has no agent; use ssh");
        UnixStream::connect(self.path(SOCKET))
            .with_context(|| format!("cannot reach the VM {name}"))
    }
}

/// A name, held until this process ends.
pub struct Claim {
    vm: Vm,
    record: Record,
    _lock: File,
}

impl Claim {
    /// What an earlier VM of this name has left is removed.
    pub fn take(state: &Path, name: &Name, record: Record) -> Result<(Self, UnixListener)> {
        DirBuilder::new().recursive(true).mode(0o700).create(Vm::folder(state, name))?;
        let vm = Vm::find(state, name)?;
        let lock = File::create(vm.path(LOCK))?;
        match fcntl(&lock, FcntlArg::F_SETLK(&whole_file())) {
            Err(Errno::EAGAIN | Errno::EACCES) => {
                bail!(
                    "a VM named {name} is running; choose another name, or run `nsgx stop {name}`"
                )
            }
            locked => locked.context("the state folder's filesystem has no locks")?,
        };
        for file in [LOG, SOCKET] {
            let _ = fs::remove_file(vm.path(file));
        }
        let listener = UnixListener::bind(vm.path(SOCKET))?;
        let claim = Self { vm, record, _lock: lock };
        claim.write().map(|()| (claim, listener))
    }

    fn write(&self) -> Result<()> {
        let new = self.vm.path("vm.new");
        fs::write(&new, serde_json::to_vec(&self.record)?)?;
        Ok(fs::rename(new, self.vm.path(RECORD))?)
    }

    pub fn create_log(&self) -> Result<File> {
        Ok(File::options().append(true).create(true).open(self.vm.path(LOG))?)
    }

    pub fn end(mut self, status: u8) {
        self.record.status = Some(status);
        // `nsgx ps` then shows it as killed.
        let _ = self.write();
        let _ = fs::remove_file(self.vm.path(SOCKET));
    }
}
