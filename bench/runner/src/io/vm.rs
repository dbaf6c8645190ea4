//! The two VMs. They have the same QEMU, kernel, CPU model and RAM, and run the same program.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{self, Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::time::clock_getcpuclockid;
use nix::unistd::{Pid, geteuid};

use crate::run::nsgx_run;
use crate::{OUT, Platform};

/// As in `bench/io/main.c`.
const ORDER_SIZE: usize = 64;
const GUEST_PORT: u16 = 7000;
const MEMORY: &str = "512M";
/// This only catches hangs, so it allows for a busy machine.
const PATIENCE: Option<Duration> = Some(Duration::from_secs(300));

/// Debian 13 has it in a package of its own. Debian 12's comes with QEMU, and runs only as root.
pub fn stock_virtiofsd() -> Option<&'static Path> {
    let old = geteuid().is_root().then_some("/usr/lib/qemu/virtiofsd");
    ["/usr/libexec/virtiofsd"].into_iter().chain(old).map(Path::new).find(|path| path.exists())
}

/// It is killed when dropped.
struct Process(Child);

impl Process {
    fn start(command: &mut Command) -> Result<Self> {
        command.spawn().map(Self).with_context(|| format!("cannot run {command:?}"))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only if it has gone already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub struct Vm {
    pub name: &'static str,
    pub stdin: UnixStream,
    pub stdout: BufReader<UnixStream>,
    share: PathBuf,
    folders: u32,
    port: u16,
    processes: Vec<Process>,
}

impl Vm {
    pub fn ours(qemu: &Path) -> Result<Self> {
        let (mut vm, streams, log) = Self::new("nsgx")?;
        let mut command = nsgx_run(Platform::Emulator, qemu);
        command.args(["--memory", MEMORY, "--emulator", "meter=exits", "--dir"]).arg(&vm.share);
        command.args(["--publish", &format!("{}:{GUEST_PORT}", vm.port), "--"]);
        command.arg(path::absolute(format!("{OUT}/io/io"))?);
        command.stdin(streams.try_clone()?).stdout(streams).stderr(log);
        vm.processes.push(Process::start(&mut command)?);
        drop(command);
        vm.answer().map(|_| vm)
    }

    pub fn plain(qemu: &Path, virtiofsd: &Path) -> Result<Self> {
        let (mut vm, streams, log) = Self::new("plain")?;
        let socket = format!("{OUT}/io/virtiofsd.sock");
        // There is none before the first run.
        let _ = fs::remove_file(&socket);
        let listener = OwnedFd::from(UnixListener::bind(&socket)?);
        let mut server = Command::new(virtiofsd);
        server.args(["--fd=0", "-o"]).arg(format!("source={}", vm.share.display()));
        server.stdin(listener).stdout(Stdio::null()).stderr(log.try_clone()?);
        vm.processes.push(Process::start(&mut server)?);
        drop(server);

        let ram = format!("memory-backend-memfd,id=ram,size={MEMORY},share=on");
        let forward = format!("hostfwd=tcp:127.0.0.1:{}-:{GUEST_PORT}", vm.port);
        let linux = "console=ttyS0 quiet panic=-1 cryptomgr.notests lsm=landlock,lockdown,yama";
        let mut command = Command::new(qemu);
        command.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"]);
        for (option, value) in [
            ("-machine", "q35,memory-backend=ram"),
            ("-accel", "tcg,thread=single"),
            // The emulator's guest has four levels of page tables, and copies by the word.
            ("-cpu", "max,la57=off,erms=off"),
            ("-m", MEMORY),
            ("-object", &ram),
            ("-kernel", "target/lib/nsgx/vmlinuz"),
            ("-initrd", &format!("{OUT}/io/plain.img")),
            ("-append", &format!("{linux} rdinit=/io -- plain")),
            ("-chardev", "file,id=log,path=/dev/stdout,append=on"),
            ("-serial", "chardev:log"),
            ("-chardev", "socket,id=streams,fd=0"),
            ("-device", "virtio-serial-pci,max_ports=2"),
            ("-device", "virtserialport,chardev=streams"),
            ("-chardev", &format!("socket,id=files,path={socket}")),
            ("-device", "vhost-user-fs-pci,chardev=files,tag=share"),
            ("-netdev", &format!("user,id=net,restrict=on,{forward}")),
            ("-device", "virtio-net-pci,netdev=net,romfile="),
        ] {
            command.args([option, value]);
        }
        command.stdin(streams).stdout(log.try_clone()?).stderr(log);
        vm.processes.push(Process::start(&mut command)?);
        drop(command);
        vm.answer().map(|_| vm)
    }

    /// With the other end of its streams, and its log.
    fn new(name: &'static str) -> Result<(Self, OwnedFd, File)> {
        let share = path::absolute(format!("{OUT}/io/{name}-share"))?;
        // There is none before the first run.
        let _ = fs::remove_dir_all(&share);
        fs::create_dir_all(&share)?;
        let (stdin, theirs) = UnixStream::pair()?;
        stdin.set_read_timeout(PATIENCE)?;
        stdin.set_write_timeout(PATIENCE)?;
        let stdout = BufReader::new(stdin.try_clone()?);
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        let vm = Self { name, stdin, stdout, share, folders: 0, port, processes: Vec::new() };
        Ok((vm, theirs.into(), File::create(Self::log(name))?))
    }

    fn log(name: &str) -> String {
        format!("{OUT}/logs/io-{name}.log")
    }

    pub fn order(&mut self, order: &str) -> Result<()> {
        Ok(self.stdin.write_all(format!("{order:ORDER_SIZE$}").as_bytes())?)
    }

    /// The lines up to the empty one that ends an answer.
    pub fn answer(&mut self) -> Result<Vec<String>> {
        let mut lines = Vec::new();
        loop {
            let mut line = String::new();
            let is_alive = self.stdout.read_line(&mut line).is_ok_and(|size| size > 0);
            ensure!(is_alive, "the guest does not answer; see {}", Self::log(self.name));
            match line.trim_end() {
                "" => return Ok(lines),
                line => lines.push(line.into()),
            }
        }
    }

    /// The emulator's.
    pub fn counters(&mut self) -> Result<BTreeMap<String, u64>> {
        self.order("counters - 0 0")?;
        let parse = |line: &String| {
            line.split_once(' ').and_then(|(name, count)| Some((name.into(), count.parse().ok()?)))
        };
        self.answer()?.iter().map(parse).collect::<Option<_>>().context("a counter is garbled")
    }

    pub fn connect(&self) -> Result<TcpStream> {
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port))?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(PATIENCE)?;
        stream.set_write_timeout(PATIENCE)?;
        Ok(stream)
    }

    /// Its name in the guest's working directory, and its path.
    pub fn new_folder(&mut self) -> Result<(String, PathBuf)> {
        self.folders += 1;
        let path = self.share.join(self.folders.to_string());
        fs::create_dir(&path)?;
        Ok((self.folders.to_string(), path))
    }

    pub fn cpu_time(&self) -> Result<Duration> {
        self.processes.iter().map(|process| cpu_time(process.0.id().cast_signed())).sum()
    }
}

/// That of a process and of all below it.
fn cpu_time(id: i32) -> Result<Duration> {
    let mut sum = Duration::from(clock_getcpuclockid(Pid::from_raw(id))?.now()?);
    for thread in fs::read_dir(format!("/proc/{id}/task"))? {
        // A thread may end meanwhile.
        let children = fs::read_to_string(thread?.path().join("children")).unwrap_or_default();
        for child in children.split_whitespace() {
            sum += cpu_time(child.parse()?)?;
        }
    }
    Ok(sum)
}
