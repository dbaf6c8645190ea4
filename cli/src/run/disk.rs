//! `nsgx run --disk`: boots a whole system through its own boot loader, with its console on our
//! standard streams. An SNP guest can't be reset, so each reboot is a new launch.

use std::ffi::OsString;
use std::fs::{File, TryLockError};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sys::signal::{SigSet, Signal};

use super::args::{Args, Publish};
use super::card::{Card, SSH};
use super::launch::Launch;
use super::qemu::{self, Qemu, VIRTIO};
use super::{Exit, POWER_OFF_TIME, STATUS_TIMEOUT, network, stdio, tell, terminal};
use crate::named::Detached;
use crate::state::State;

/// Ctrl-], which stands in for Ctrl-C while the terminal's keys go to the guest.
const ESCAPE: u8 = 0x1d;
/// How long a guest gets to shut down after a signal.
const SHUTDOWN_TIME: Duration = Duration::from_secs(120);
/// A guest that is still booting misses the power button, so it is pressed again and again.
const BUTTON_INTERVAL: Duration = Duration::from_secs(3);
/// After a signal or the timeout, how long the console's reader has to take the rest.
const OUTPUT_TIME: Duration = Duration::from_secs(10);
const QCOW2_MAGIC: [u8; 4] = *b"QFI\xfb";

enum Event {
    Signal(Signal),
    /// QEMU has ended, for this reason if it gave one.
    Ended(Option<String>),
}

enum End {
    Guest(Option<String>),
    Signalled(Signal),
    TimedOut,
}

pub fn run(
    args: &Args,
    path: &Path,
    state: &State,
    signals: SigSet,
    deadline: Option<Instant>,
    mut detached: Option<Detached>,
) -> Result<u8> {
    let disk = Disk::open(path).with_context(|| format!("cannot use the disk {path:?}"))?;
    let executable = crate::machine::find_qemu(args.qemu.as_deref())?;
    let card = Card::new(args)?;
    let create = |path| File::create(&path).with_context(|| format!("cannot write {path:?}"));
    let mut folder = state.new_run()?;
    let mut launch = Launch::prepare(args, state, &folder.path)?;
    let command = |launch: &Launch| {
        let mut command = qemu::command(&executable, launch);
        command.args(["-chardev", "socket,id=console,fd=0", "-serial", "chardev:console"]);
        command.args(["-chardev", "socket,id=qmp,fd=1", "-mon", "chardev=qmp,mode=control"]);
        command.arg("-drive").arg(disk.option());
        command.args(["-device", &format!("virtio-blk-pci,drive=disk,bootindex=0,{VIRTIO}")]);
        command.args(card.qemu_args());
        command
    };
    if args.print_command {
        return qemu::print(&command(&launch));
    }
    let stats = args.stats.clone().map(create).transpose()?;
    let log_path = args.boot_log.clone().unwrap_or_else(|| folder.boot_log());
    let log = create(log_path.clone())?;

    if args.net {
        network::serve(&folder).context("cannot start the guest's network")?;
    }
    launch.announce(args.platform);
    for Publish { host, .. } in card.published.iter().filter(|port| port.guest == SSH) {
        tell(&format!("the guest's SSH port is at {host}"));
    }
    let console = Console::open(signals);
    let (end, qemu_failure) = loop {
        let (serial, their_serial) = UnixStream::pair()?;
        let (control, their_control) = UnixStream::pair()?;
        let mut command = command(&launch);
        command.stdin(OwnedFd::from(their_serial)).stdout(OwnedFd::from(their_control));
        let mut qemu = Qemu::spawn(command, &folder.path)?;

        let output = console.attach(serial, log.try_clone()?)?;
        let end = console.wait(control, deadline, &mut detached)?;
        let failure = qemu.end(POWER_OFF_TIME);
        let end = console.flush(&output, end, deadline);
        let is_reset = matches!(&end, End::Guest(Some(reason)) if reason == "guest-reset");
        if !is_reset || !launch.ended_well() {
            break (end, failure);
        }
        launch = Launch::prepare(args, state, &folder.path)?;
    };
    drop(console);

    launch.finish_log(&log_path);
    if let Some(file) = stats {
        super::stats::write(&launch, file, &Default::default())?;
    }
    match end {
        End::Guest(Some(reason)) if reason == "guest-shutdown" => Ok(0),
        End::Signalled(signal) => Ok(128 + signal as u8),
        End::TimedOut => {
            let seconds = args.timeout.unwrap_or_default().as_secs_f64();
            bail!(Exit(STATUS_TIMEOUT, format!("timed out after {seconds} s")))
        }
        End::Guest(_) => {
            folder.keep_log = true;
            let cause = launch.explain(qemu_failure, &log_path);
            bail!("{cause}\nnsgx: the boot log is {}", log_path.display())
        }
    }
}

struct Disk {
    path: PathBuf,
    is_qcow2: bool,
    /// QEMU's own lock has a gap at each reboot.
    _lock: File,
}

impl Disk {
    /// The name decides the format. Were it the contents, a guest could write a qcow2 header that
    /// names one of the host's files.
    fn open(path: &Path) -> Result<Self> {
        let kind = path.metadata()?.file_type();
        ensure!(kind.is_file() || kind.is_block_device(), "it is not a file or a block device");
        let mut file = File::options().read(true).write(true).open(path)?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            bail!("another VM is using it; end that one, or use a copy");
        }
        let mut start = [0; 512];
        file.read_exact(&mut start).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => anyhow!("it is smaller than one sector"),
            _ => error.into(),
        })?;
        let is_qcow2 = path.extension().is_some_and(|extension| extension == "qcow2");
        match (is_qcow2, start.starts_with(&QCOW2_MAGIC)) {
            (true, false) => bail!("it is not in the qcow2 format; rename it if it is raw"),
            (false, true) => bail!("it starts like a qcow2 file; if it is one, name it *.qcow2"),
            _ => Ok(Self { path: std::path::absolute(path)?, is_qcow2, _lock: file }),
        }
    }

    /// In QEMU's options a comma is written twice.
    fn option(&self) -> OsString {
        let format = if self.is_qcow2 { "qcow2" } else { "raw" };
        // By default QEMU pauses the VM when the host's disk is full, and nobody would resume it.
        let start = format!("if=none,id=disk,discard=unmap,werror=report,format={format},file=");
        let parts: Vec<_> = self.path.as_os_str().as_bytes().split(|&byte| byte == b',').collect();
        OsString::from_vec([start.as_bytes(), &parts.join(&b",,"[..])].concat())
    }
}

/// The user's side of the VM, which lasts through reboots: standard streams and signals.
struct Console {
    serial: Arc<Mutex<Option<Arc<UnixStream>>>>,
    sender: mpsc::Sender<Event>,
    events: mpsc::Receiver<Event>,
    raw: Option<terminal::Raw>,
}

impl Console {
    fn open(signals: SigSet) -> Self {
        let (sender, events) = mpsc::channel();
        let forward = sender.clone();
        thread::spawn(move || {
            while signals.wait().is_ok_and(|signal| {
                signal == Signal::SIGWINCH || forward.send(Event::Signal(signal)).is_ok()
            }) {}
        });
        let raw = terminal::detect().and_then(|_| {
            tell("this is the guest's console; Ctrl-] presses its power button");
            terminal::Raw::enter()
        });
        Self { serial: Arc::default(), sender, events, raw }
    }

    /// Connects a new VM's serial port. The thread ends when all its output has been passed on.
    fn attach(&self, serial: UnixStream, mut log: File) -> Result<thread::JoinHandle<()>> {
        let serial = Arc::new(serial);
        let mut slot = self.serial.lock().map_err(|_| anyhow!("the console's input failed"))?;
        if slot.replace(serial.clone()).is_none() {
            self.relay_input();
        }
        Ok(thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(size @ 1..) = (&*serial).read(&mut buffer) {
                // The guest goes on when nobody reads its console.
                let _ = log.write_all(&buffer[..size]);
                let _ = io::stdout().write_all(&buffer[..size]).and_then(|()| io::stdout().flush());
            }
        }))
    }

    fn relay_input(&self) {
        let Ok(stdin) = stdio::duplicate(io::stdin()) else { return };
        let (slot, sender, has_escape) =
            (self.serial.clone(), self.sender.clone(), self.raw.is_some());
        thread::spawn(move || {
            let mut buffer = [0; 4096];
            // A console has no end of file, and the guest is still of use without its input.
            let warn = |error: &_| tell(&format!("warning: cannot read stdin: {error}"));
            while let Ok(size @ 1..) = stdio::read_input(&stdin, &mut buffer).inspect_err(warn) {
                let serial = slot.lock().ok().and_then(|serial| serial.clone());
                let parts = buffer[..size].split(|&byte| has_escape && byte == ESCAPE);
                for (index, part) in parts.enumerate() {
                    if index > 0 {
                        let _ = sender.send(Event::Signal(Signal::SIGINT));
                    }
                    // What is typed during a reboot is lost, as on any machine.
                    let _ = serial.as_deref().map(|mut serial| serial.write_all(part));
                }
            }
        });
    }

    /// Waits for the rest of the output. A stalled reader does not outlast a signal or the timeout.
    fn flush(
        &self,
        output: &thread::JoinHandle<()>,
        mut end: End,
        deadline: Option<Instant>,
    ) -> End {
        let mut limit = None;
        while !output.is_finished() && limit.is_none_or(|limit| Instant::now() < limit) {
            match (self.events.recv_timeout(Duration::from_millis(10)), &end) {
                (Ok(Event::Signal(signal)), End::Guest(_)) => end = End::Signalled(signal),
                (_, End::Guest(_)) if deadline.is_some_and(|at| Instant::now() > at) => {
                    end = End::TimedOut;
                }
                (_, End::Guest(_)) => {}
                _ => limit = limit.or(Some(Instant::now() + OUTPUT_TIME)),
            }
        }
        end
    }

    /// Follows one launch on QEMU's control socket, until QEMU has ended or has been told to.
    fn wait(
        &self,
        mut control: UnixStream,
        deadline: Option<Instant>,
        detached: &mut Option<Detached>,
    ) -> Result<End> {
        let (mut replies, sender) = (BufReader::new(control.try_clone()?), self.sender.clone());
        // QEMU greets once it has opened all that it was given.
        if detached.is_some() && replies.fill_buf().is_ok_and(|greeting| !greeting.is_empty()) {
            detached.take().into_iter().for_each(Detached::release);
        }
        thread::spawn(move || sender.send(Event::Ended(shutdown_reason(replies))));
        // If QEMU has gone, the thread reports that.
        let mut execute = |name: &str| drop(writeln!(control, r#"{{"execute":"{name}"}}"#));
        execute("qmp_capabilities");

        let mut stopping: Option<(Signal, Instant)> = None;
        let end = loop {
            let now = Instant::now();
            let wait = deadline.map_or(Duration::MAX, |at| at.saturating_duration_since(now));
            match stopping {
                Some((signal, limit)) if now > limit => break End::Signalled(signal),
                _ if wait.is_zero() => break End::TimedOut,
                Some(_) => execute("system_powerdown"),
                None => {}
            }
            let wait = if stopping.is_some() { wait.min(BUTTON_INTERVAL) } else { wait };
            match (self.events.recv_timeout(wait), stopping) {
                (Ok(Event::Ended(reason)), None) => return Ok(End::Guest(reason)),
                (Ok(_), Some((signal, _))) => break End::Signalled(signal),
                (Ok(Event::Signal(signal)), None) => {
                    tell("shutting the guest down; repeat that to cut its power");
                    stopping = Some((signal, Instant::now() + SHUTDOWN_TIME));
                }
                (Err(_), _) => {}
            }
        };
        // Unlike a kill, this leaves a qcow2 file whole.
        execute("quit");
        Ok(end)
    }
}

/// Reads QMP messages to their end.
fn shutdown_reason(messages: impl BufRead) -> Option<String> {
    let reasons = messages.lines().map_while(Result::ok).filter_map(|line| {
        let message: serde_json::Value = serde_json::from_str(&line).ok()?;
        let reason = message["data"]["reason"].as_str()?;
        (message["event"] == "SHUTDOWN").then(|| reason.to_owned())
    });
    reasons.reduce(|first, _| first)
}
