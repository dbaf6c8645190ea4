//! The standard streams keep their order and their errors, and nsgx's own messages say why.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::Duration;

use nsgx_tests::{Running, Sandbox, Signal, nsgx, output, text, write_script};
use socket2::SockRef;

#[test]
fn one_output_keeps_its_order_nohups_stdin_fails_and_a_lack_of_memory_is_named() {
    let sandbox = Sandbox::on_any_platform();
    let run = sandbox.run(&["--memory", "256M"]);
    let run = run.under(&["sh", "-c", r#"exec "$@" 2>&1 0>/dev/null"#, "sh"]);
    let end = run.script(
        "for n in $(seq 200); do echo out $n; echo error $n >&2; done; cat; exec tail /dev/zero",
    );
    let lines: String = (1..=200).map(|n| format!("out {n}\nerror {n}\n")).collect();
    let last = "cat: -: Bad file descriptor\n\
        nsgx: the guest ran out of memory, and Linux killed a process; raise --memory\n";
    assert_eq!((end.status, &end.stdout), (137, &(lines + last)), "{end}");
}

#[test]
fn a_lack_of_memory_that_stops_the_guest_is_named() {
    let sandbox = Sandbox::new();
    let qemu = text(sandbox.path("qemu"));
    write_script(
        &qemu,
        "#!/bin/sh\necho '[    9.358771] Out of memory and no killable processes'\n",
    );
    sandbox.run(&["--qemu", &qemu]).output(&["true"]).failure(125, "raise --memory");
}

#[test]
fn a_failing_stdin_is_an_error_and_never_an_end() {
    let sandbox = Sandbox::on_any_platform();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let redirect = format!(r#"exec "$@" </dev/tcp/127.0.0.1/{port}"#);
    let run = sandbox.run(&[]).under(&["bash", "-c", &redirect, "bash"]);
    let mut vm = run.start(&["sh", "-c", "cat; echo the end"]);
    let (mut input, _) = listener.accept().unwrap();
    input.write_all(b"a part\n").unwrap();
    vm.expect("a part\n");
    SockRef::from(&input).set_linger(Some(Duration::ZERO)).unwrap();
    drop(input);
    let end = vm.wait();
    end.failure(125, "cannot read stdin: Connection reset by peer");
    assert_eq!(end.stdout, "");
}

/// Runs `yes` with both outputs on a socket that is read only until the program has started.
fn stall(sandbox: &Sandbox, timeout: &str) -> (Running, TcpStream, bool) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let redirect = format!(r#"exec "$@" &>/dev/tcp/127.0.0.1/{port}"#);
    let run = sandbox.run(&["--timeout", timeout]).under(&["bash", "-c", &redirect, "bash"]);
    let vm = run.start(&["yes"]);
    let (mut reader, _) = listener.accept().unwrap();
    let mut first = [0];
    reader.read_exact(&mut first).unwrap();
    (vm, reader, first == *b"y")
}

fn is_alive(process: u32) -> bool {
    Path::new(&format!("/proc/{process}")).exists()
}

#[test]
fn a_stalled_reader_does_not_keep_the_run_from_a_signal() {
    let sandbox = Sandbox::on_any_platform();
    let (vm, _reader, _) = stall(&sandbox, "900");
    let qemu = vm.children()[0];
    // Until every buffer on the way is full.
    thread::sleep(Duration::from_secs(3));
    vm.signal(Signal::SIGTERM);
    assert_eq!(vm.exit_status(), 128 + Signal::SIGTERM as i32);
    assert!(!is_alive(qemu));
}

#[test]
fn a_stalled_reader_does_not_keep_the_run_from_its_timeout() {
    let sandbox = Sandbox::on_any_platform();
    // The timeout includes the boot, which is slow on a busy machine.
    let mut runs = ["30", "90", "270"].iter().map(|seconds| stall(&sandbox, seconds));
    let (vm, _reader, _) = runs.find(|(_, _, has_started)| *has_started).unwrap();
    let qemu = vm.children()[0];
    assert_eq!(vm.exit_status(), 124);
    assert!(!is_alive(qemu));
}

#[test]
fn a_stalled_reader_does_not_keep_a_full_guest_from_a_signal() {
    let sandbox = Sandbox::new();
    std::fs::write(sandbox.dir().join("disk"), [0; 4096]).unwrap();
    let mut command = Command::new("sh");
    let fill =
        r#"mkfifo pipe; exec 1<>pipe; dd if=/dev/zero of=pipe bs=1 oflag=nonblock; exec "$@""#;
    command.current_dir(sandbox.dir()).args(["-c", fill, "sh"]).arg(nsgx().get_program());
    command.args(["run", "--platform=emulator", "--disk=disk", "--net", "--timeout=900"]);
    let mut vm = Running::start(command.args(["--boot-log=log", "--state"]).arg(sandbox.state()));
    vm.expect_stderr("SSH port");
    let has_spoken = || sandbox.dir().join("log").metadata().unwrap().len() > 0;
    let mut waits = (0..6000).inspect(|_| thread::sleep(Duration::from_millis(100)));
    assert!(waits.any(|_| has_spoken()), "the firmware printed nothing");
    vm.signal(Signal::SIGTERM);
    vm.expect_stderr("shutting the guest down");
    vm.signal(Signal::SIGTERM);
    assert_eq!(vm.exit_status(), 128 + Signal::SIGTERM as i32);
}

#[test]
fn messages_carry_no_escape_codes() {
    const NAME: &str = "a\x1b]0;title\x07\u{9b}\n\r";
    const SHOWN: &str = r"a\u{1b}]0;title\u{7}\u{9b}\n\r";
    let sandbox = Sandbox::new();
    sandbox.run(&[]).output(&[NAME]).failure(127, SHOWN);
    sandbox.run(&["--cpus", NAME]).output(&["true"]).failure(125, SHOWN);

    // In QEMU's place: one that fails, and one whose guest sends a failure.
    let qemu = text(sandbox.path("qemu"));
    let fake = |script: &str| {
        write_script(&qemu, &format!("#!/bin/sh\n{script}\n"));
        sandbox.run(&["--qemu", &qemu]).output(&["true"])
    };
    fake(r"printf '\033[2Jbad\n' >&2; exit 1").failure(125, r"\u{1b}[2Jbad");
    let failure = nsgx_link::ToHost::Failed { status: 126, cause: format!("{NAME}.") };
    let (guest, mut host) = std::os::unix::net::UnixStream::pair().unwrap();
    let (relay, link) = nsgx_link::Relay::new(nsgx_link::Side::Guest, guest.into(), 0).unwrap();
    link.send(failure);
    relay.finish().unwrap();
    let mut bytes = nsgx_link::GREETING.to_vec();
    host.read_to_end(&mut bytes).unwrap();
    std::fs::write(sandbox.path("bytes"), bytes).unwrap();
    fake(&format!("cat '{}' >&0", sandbox.path("bytes").display())).failure(126, SHOWN);

    // A printed command is text too, and means the same to a shell.
    let odd = text(sandbox.path(NAME));
    write_script(&odd, "#!/bin/sh\necho ran\n");
    let printed = sandbox.run(&["--qemu", &odd, "--print-command"]).output(&["true"]);
    assert!(!printed.success().contains(|c: char| c.is_control() && c != '\n'), "{printed}");
    assert_eq!(output(Command::new("sh").args(["-c", &printed.stdout])).success(), "ran\n");
}
