//! A child process that can be talked to, that never hangs a test, and that never outlives one.

use std::fmt;
use std::fs;
use std::io::{Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

/// The longest wait for any one thing. It only catches hangs, so it allows for a busy machine.
const PATIENCE: Duration = Duration::from_secs(600);

/// What a command did. `Display` shows all of it, for an assertion's message.
#[derive(Clone, Default)]
pub struct Output {
    /// As a shell gives it: 128+N for signal N.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
    /// Only from a whole `nsgx run`.
    pub boot_log: String,
    /// The `--stats` of a whole `nsgx run`, else null.
    pub stats: serde_json::Value,
}

impl Output {
    /// Asserts status 0 and returns stdout.
    #[track_caller]
    pub fn success(&self) -> &str {
        assert_eq!(self.status, 0, "{self}");
        &self.stdout
    }

    /// Asserts this status, and that stderr has this text.
    #[track_caller]
    pub fn failure(&self, status: i32, text: &str) {
        let wanted = self.status == status && self.stderr.contains(text);
        assert!(wanted, "wanted status {status} and {text:?}, got {self}");
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "status {}", self.status)?;
        let parts =
            [("stdout", &self.stdout), ("stderr", &self.stderr), ("boot log", &self.boot_log)];
        for (name, text) in parts.into_iter().filter(|(_, text)| !text.is_empty()) {
            let start = text.ceil_char_boundary(text.len().saturating_sub(8000));
            write!(f, "\n--- {name}\n{}", &text[start..])?;
        }
        Ok(())
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Stream {
    Stdout,
    Stderr,
}

/// A process, killed on drop together with its process group.
pub struct Running {
    child: Child,
    input: Option<mpsc::Sender<Vec<u8>>>,
    chunks: mpsc::Receiver<(Stream, Vec<u8>)>,
    /// Output that has come and not been taken, by stream.
    unread: [Vec<u8>; 2],
    /// The boot log and the statistics.
    pub(crate) files: Option<(PathBuf, PathBuf)>,
}

impl Running {
    /// Starts a command with pipes as its standard streams.
    #[track_caller]
    pub fn start(command: &mut Command) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let child = command.process_group(0).spawn();
        let mut child = child.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        let (sender, chunks) = mpsc::channel();
        let collect = |stream, mut source: Box<dyn Read + Send>| {
            let sender = sender.clone();
            thread::spawn(move || {
                let mut buffer = vec![0; 65536];
                while let Ok(size @ 1..) = source.read(&mut buffer) {
                    let _ = sender.send((stream, buffer[..size].to_vec()));
                }
            });
        };
        collect(Stream::Stdout, Box::new(child.stdout.take().expect("it is piped")));
        collect(Stream::Stderr, Box::new(child.stderr.take().expect("it is piped")));
        let (input, queue) = mpsc::channel::<Vec<u8>>();
        let mut stdin = child.stdin.take().expect("it is piped");
        thread::spawn(move || queue.iter().try_for_each(|bytes| stdin.write_all(&bytes)));
        Self { child, input: Some(input), chunks, unread: Default::default(), files: None }
    }

    /// Writes to its stdin, without blocking.
    pub fn send(&self, bytes: impl AsRef<[u8]>) {
        // If it has ended, the next wait says so.
        let _ = self.input.as_ref().map(|input| input.send(bytes.as_ref().to_vec()));
    }

    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).expect("the process exists");
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().cast_signed())
    }

    /// The ids of the processes that it has started. For `nsgx run`, that is QEMU.
    pub fn children(&self) -> Vec<u32> {
        let parent = self.pid().to_string();
        let processes = fs::read_dir("/proc").expect("/proc is mounted").flatten();
        processes
            .filter_map(|process| {
                let stat = fs::read_to_string(process.path().join("stat")).ok()?;
                let is_ours = stat.rsplit_once(") ")?.1.split(' ').nth(1)? == parent;
                process.file_name().to_str()?.parse().ok().filter(|_| is_ours)
            })
            .collect()
    }

    /// Waits for a text on stdout, and takes it and all before it. Returns what came before.
    #[track_caller]
    pub fn expect(&mut self, text: &str) -> String {
        self.take_until(Stream::Stdout, text)
    }

    /// The same for stderr.
    #[track_caller]
    pub fn expect_stderr(&mut self, text: &str) -> String {
        self.take_until(Stream::Stderr, text)
    }

    #[track_caller]
    fn take_until(&mut self, stream: Stream, text: &str) -> String {
        let deadline = Instant::now() + PATIENCE;
        let mut searched = 0;
        loop {
            let unread = &mut self.unread[stream as usize];
            if let Some(at) =
                unread[searched..].windows(text.len()).position(|w| w == text.as_bytes())
            {
                let before = String::from_utf8_lossy(&unread[..searched + at]).into_owned();
                unread.drain(..searched + at + text.len());
                return before;
            }
            searched = unread.len().saturating_sub(text.len());
            if !self.read_more(deadline) {
                panic!("it ended before printing {text:?}: {}", self.collect());
            }
        }
    }

    /// False once both streams have ended.
    #[track_caller]
    fn read_more(&mut self, deadline: Instant) -> bool {
        let left = deadline.checked_duration_since(Instant::now());
        match left.map_or(Err(RecvTimeoutError::Timeout), |left| self.chunks.recv_timeout(left)) {
            Ok((stream, chunk)) => self.unread[stream as usize].extend(chunk),
            Err(RecvTimeoutError::Disconnected) => return false,
            Err(RecvTimeoutError::Timeout) => {
                self.kill();
                panic!("it hung: {}", self.collect());
            }
        }
        true
    }

    /// Closes its stdin and waits for its end. The output is what has not been taken.
    #[track_caller]
    pub fn wait(mut self) -> Output {
        self.input = None;
        let deadline = Instant::now() + PATIENCE;
        while self.read_more(deadline) {}
        self.collect()
    }

    /// Waits for a process whose output goes elsewhere.
    #[track_caller]
    pub fn exit_status(mut self) -> i32 {
        let deadline = Instant::now() + PATIENCE;
        while matches!(self.child.try_wait(), Ok(None)) {
            assert!(Instant::now() < deadline, "it hung");
            thread::sleep(Duration::from_millis(20));
        }
        self.collect().status
    }

    fn collect(&mut self) -> Output {
        let status = self.child.wait().expect("the process is ours");
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let (log, stats) = self.files.clone().unwrap_or_default();
        Output {
            status: status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)),
            stdout: text(&self.unread[Stream::Stdout as usize]),
            stderr: text(&self.unread[Stream::Stderr as usize]),
            boot_log: text(&fs::read(log).unwrap_or_default()),
            stats: serde_json::from_slice(&fs::read(stats).unwrap_or_default()).unwrap_or_default(),
        }
    }

    /// QEMU dies with the `nsgx` that started it.
    fn kill(&mut self) {
        if matches!(self.child.try_wait(), Ok(None)) {
            let _ = killpg(self.pid(), Signal::SIGKILL);
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.kill();
        let _ = self.child.wait();
    }
}
