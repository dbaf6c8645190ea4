//! `--publish` and `--forward` lose nothing, and the quote services are fair.

use std::fs;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nsgx_tests::{
    Sandbox, Shell, Signal, bulk_data, free_port, nsgx, output, skip, skip_test, text, write_script,
};
use socket2::SockRef;

const PATIENCE: Option<Duration> = Some(Duration::from_secs(600));
/// The limit that the manual states.
const MOST_CLIENTS: usize = 12_000;
const TOO_FEW_DESCRIPTORS: &str = "the hard limit on descriptors is below 19,200";

/// Waits for nsgx to listen, which it does before the boot.
fn connect(port: u16) -> TcpStream {
    for _ in 0..6000 {
        if let Ok(stream) = TcpStream::connect(("127.0.0.1", port)) {
            stream.set_read_timeout(PATIENCE).unwrap();
            return stream;
        }
        thread::sleep(Duration::from_millis(20));
    }
    panic!("nothing listens on {port}");
}

fn read_all(mut source: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.read_to_end(&mut bytes).map(|_| bytes)
}

/// A reset can come before `connect` has returned.
#[track_caller]
fn assert_turned_away(port: u16) {
    let result = TcpStream::connect(("127.0.0.1", port)).and_then(|client| {
        client.set_read_timeout(PATIENCE)?;
        read_all(client)
    });
    assert_eq!(result.unwrap_err().kind(), ErrorKind::ConnectionReset);
}

/// Sends a request, and returns all that comes back.
fn exchange(port: u16, request: &[u8]) -> Vec<u8> {
    let stream = connect(port);
    thread::scope(|scope| {
        scope.spawn(|| {
            (&stream).write_all(request).unwrap();
            stream.shutdown(Shutdown::Write).unwrap();
        });
        read_all(&stream).unwrap()
    })
}

/// A command that runs Perl with a listening `$server`. It closes its stdout when it listens.
fn server(address: &str, code: &str) -> String {
    format!(
        r#"perl -MIO::Socket::INET -e '
            $server = IO::Socket::INET->new(LocalAddr => "{address}", Listen => 128) or die $!;
            close STDOUT; {code}'"#
    )
}

/// Starts a command in the background, and returns when it has closed its stdout.
fn start(vm: &mut Shell, command: &str) {
    vm.sh(&format!("{{ exec {command} & }} | cat")).success();
}

#[test]
fn connections_lose_nothing_in_either_direction() {
    let sandbox = Sandbox::on_any_platform();
    let [echo, rude, crowd, bulk, never, quotes, closed] = [(); 7].map(|()| free_port());
    let service = TcpListener::bind("127.0.0.1:0").unwrap();
    let options = [
        format!("--publish={echo}:9000"),
        format!("--publish={rude}:9001"),
        format!("--publish={crowd}:9002"),
        format!("--publish={bulk}:9003"),
        format!("--publish={never}:9004"),
        format!("--publish={quotes}:7439"),
        format!("--forward=80:{}", service.local_addr().unwrap()),
        format!("--forward=81:{closed}"),
    ];
    let mut vm = sandbox.run(&options.each_ref().map(String::as_str)).shell();
    // These come during the boot, and their servers start late or never.
    let (early, unserved) = (connect(bulk), connect(never));

    let copy = "print $client $data while sysread $client, $data, 65536; close $client";
    let echoes = format!("while ($client = $server->accept) {{ {copy} }}");
    start(&mut vm, &server("127.0.0.1:9000", &echoes));
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| assert!(exchange(echo, &bulk_data()) == bulk_data()));
        }
    });
    // The address is free only because nsgx does not listen on all of them.
    TcpListener::bind(("127.0.0.2", echo)).unwrap();

    check_resets(&mut vm, rude);
    check_forwarding(&mut vm, &service, &sandbox);
    check_quote_protocol(quotes);
    check_quote_fairness(&mut vm, echo);
    // Those two count too.
    check_crowd(&mut vm, crowd, MOST_CLIENTS - 2);

    let sent = bulk_data().repeat(8);
    fs::write(sandbox.dir().join("bulk"), &sent).unwrap();
    let _idle = connect(quotes);
    let last = r#"$client = $server->accept; open $file, "<bulk"; print {$client} <$file>"#;
    thread::scope(|scope| {
        let vm = scope.spawn(|| vm.finish_with(&server("0.0.0.0:9003", last)));
        let mut received = Vec::new();
        let ending = loop {
            match (&early).take(100_000).read_to_end(&mut received) {
                Ok(1..) => thread::sleep(Duration::from_millis(30)),
                ending => break ending,
            }
        };
        let end = vm.join().unwrap();
        assert_eq!((end.success(), &*end.stderr), ("", ""));
        assert!(ending.is_ok() && received == sent, "{ending:?} after {} bytes", received.len());
    });
    assert_eq!(read_all(unserved).unwrap_err().kind(), ErrorKind::ConnectionReset);
}

fn check_resets(vm: &mut Shell, port: u16) {
    let code = r#"$client = $server->accept; print $client "hello";
        $ending = defined(sysread $client, $data, 1) ? "a clean end" : "$!";
        $client = $server->accept; close $server; print $client $ending; sysread $client, $data, 1;
        setsockopt $client, SOL_SOCKET, SO_LINGER, pack "ii", 1, 0"#;
    start(vm, &server("127.0.0.1:9001", code));
    let mut first = connect(port);
    first.read_exact(&mut [0; 5]).unwrap();
    SockRef::from(&first).set_linger(Some(Duration::ZERO)).unwrap();
    drop(first);
    let (mut second, mut ending) = (connect(port), Vec::new());
    second.write_all(b".").unwrap();
    assert_eq!(second.read_to_end(&mut ending).unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert_eq!(String::from_utf8_lossy(&ending), "Connection reset by peer");
    // A server that has gone is not waited for.
    assert_turned_away(port);
}

fn check_forwarding(vm: &mut Shell, service: &TcpListener, sandbox: &Sandbox) {
    let service_port = service.local_addr().unwrap().port();
    let service = service.try_clone().unwrap();
    let host = thread::spawn(move || {
        service.accept()?.0.write_all(&bulk_data())?;
        read_all(service.accept()?.0)
    });
    vm.sh("bash -c 'cat </dev/tcp/127.0.0.1/80 >got && cat got >/dev/tcp/::1/80'").success();
    assert!(fs::read(sandbox.dir().join("got")).unwrap() == bulk_data());
    assert!(host.join().unwrap().unwrap() == bulk_data());
    vm.sh("bash -c 'cat </dev/tcp/127.0.0.1/81'").failure(1, "reset by peer");
    vm.sh(&format!("bash -c 'cat </dev/tcp/127.0.0.1/{service_port}'")).failure(1, "refused");
    assert_eq!(vm.sh("ls /sys/class/net").success(), "lo\n");
}

fn check_quote_protocol(port: u16) {
    let ask = |version: u16, operation: u16, body: &[u8]| {
        let size = u32::try_from(body.len()).unwrap().to_le_bytes();
        let request = [&version.to_le_bytes()[..], &operation.to_le_bytes(), &size, body].concat();
        let response = exchange(port, &request);
        (response[2], response[8..].to_vec())
    };
    let (status, target) = ask(1, 1, &[]);
    assert_eq!((status, target.len()), (0, 512));
    assert_eq!(target[..32], nsgx_abi::evidence::QUOTING_MEASUREMENT);
    assert_eq!(ask(2, 1, &[]).0, 1, "an unknown version");
    assert_eq!(ask(1, 9, &[]).0, 2, "an unknown operation");
    assert_eq!(ask(1, 2, &[0; 431]).0, 2, "a short report");
    assert_eq!(
        ask(1, 2, &[0; size_of::<nsgx_abi::sgx::Report>()]).0,
        3,
        "a report that no enclave made"
    );
}

/// One user holds idle connections to both services, and then more unfinished requests than
/// the services keep. Another user's connections, older than all of those, still get answers.
fn check_quote_fairness(vm: &mut Shell, echo: u16) {
    let script = r#"perl -MSocket -e '
        sub tcp { socket my $s, AF_INET, SOCK_STREAM, 0;
            connect $s, pack_sockaddr_in 7439, INADDR_LOOPBACK or die $!; $s }
        sub aesm { socket my $s, AF_UNIX, SOCK_STREAM, 0;
            connect $s, pack_sockaddr_un "/run/aesmd/aesm.socket" or die $!; $s }
        sub ask { syswrite $_[0], $_[1]; sysread($_[0], $answer, 999) || "nothing" }
        sub both { join " ", ask($_[0], pack "vvV", 1, 1, 0), ask($_[1], "\3\0\0\0\xaa\1\0") }
        $SIG{PIPE} = "IGNORE";
        $> = 1001; @modest = (tcp, aesm); both @modest;
        $> = 0; $> = 1002; @idle = map { tcp, aesm } 1 .. 1040; both @idle[-2, -1];
        $> = 0; $> = 1001; print both(tcp, aesm), "\n";
        $> = 0; $> = 1002; @large = map aesm, 1 .. 20;
        syswrite $_, pack("V", 1 << 20) . "x" x 1_000_000 for @large;
        print both(@idle), "\n", both(@modest), "\n";
        $> = 0; close STDOUT; sleep 999 unless fork'"#;
    let answers = vm.sh(&format!("{script} 2>/tmp/errors; cat /tmp/errors"));
    assert_eq!(answers.success(), "520 11\nnothing nothing\n520 11\n");
    assert_eq!(exchange(echo, b"alive"), b"alive");
}

fn allow_a_crowd() -> bool {
    let (_, limit) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, limit, limit).unwrap();
    limit >= 19_200
}

/// The server answers nobody until it has them all.
fn check_crowd(vm: &mut Shell, port: u16, count: usize) {
    if !allow_a_crowd() {
        return skip("12,000 clients at once", TOO_FEW_DESCRIPTORS);
    }
    let code = format!(
        "accept $clients[$_], $server or die $! for 1 .. {count}; shift @clients;
        for (@clients) {{ sysread $_, $data, 99; syswrite $_, $data; close $_ }}"
    );
    start(vm, &server("127.0.0.1:9002", &code));
    let clients: Vec<_> = (0..count).map(|_| connect(port)).collect();
    assert_turned_away(port);
    for (number, mut client) in clients.iter().enumerate() {
        client.write_all(number.to_string().as_bytes()).unwrap();
    }
    for (number, client) in clients.into_iter().enumerate() {
        assert_eq!(read_all(client).unwrap(), number.to_string().as_bytes());
    }
}

/// The server writes what it can to each client without waiting, closes those that have it all,
/// and then does the same for the rest.
#[test]
#[ignore = "it takes minutes; run `make test-crowd`"]
fn a_crowd_gets_answers_that_together_exceed_the_guests_memory() {
    const COUNT: usize = 10_000;
    const SIZE: usize = 50_000;
    if !allow_a_crowd() {
        return skip_test(TOO_FEW_DESCRIPTORS);
    }
    let (sandbox, port) = (Sandbox::on_any_platform(), free_port());
    let code = format!(
        r#"accept $clients[$_], $server or die $! for 1 .. {COUNT}; $answer = "x" x {SIZE};
        for $flags (MSG_DONTWAIT, 0) {{ for (grep $sent[$_] < {SIZE}, 1 .. {COUNT}) {{
            $sent[$_] += send $clients[$_], substr($answer, $sent[$_]), $flags;
            close $clients[$_] if $sent[$_] == {SIZE} }} }}"#
    );
    let run = sandbox.run(&["--publish", &format!("{port}:9000"), "--timeout", "1800"]);
    let vm = run.start(&["sh", "-c", &server("127.0.0.1:9000", &code)]);
    let clients: Vec<_> = (0..COUNT).map(|_| connect(port)).collect();
    for client in clients {
        assert_eq!(read_all(client).unwrap().len(), SIZE);
    }
    vm.wait().success();
}

#[test]
fn few_descriptors_lower_the_limit_and_a_killed_nsgx_resets_its_clients() {
    let (sandbox, port) = (Sandbox::new(), free_port());
    let qemu = text(sandbox.path("qemu"));
    write_script(&qemu, "#!/bin/sh\nexec sleep 600\n");
    let run = sandbox.run(&["--qemu", &qemu, "--publish", &format!("{port}:80")]);
    let vm = run.under(&["sh", "-c", r#"ulimit -n 512; exec "$@""#, "sh"]).start(&["true"]);
    let clients: Vec<_> = (0..320).map(|_| connect(port)).collect();
    assert_turned_away(port);
    let ending = |client: &TcpStream| client.peek(&mut [0]).unwrap_err().kind();
    for client in &clients {
        client.set_nonblocking(true).unwrap();
        assert_eq!(ending(client), ErrorKind::WouldBlock);
        client.set_nonblocking(false).unwrap();
    }
    vm.signal(Signal::SIGKILL);
    assert!(clients.iter().all(|client| ending(client) == ErrorKind::ConnectionReset));
}

#[test]
fn a_forward_that_could_not_work_is_refused() {
    let sandbox = Sandbox::new();
    let publish = format!("--publish={}:80", free_port());
    let cases: [(&[&str], &str); 4] = [
        (&["--forward=80"], "such as 80:8080"),
        (&["--forward=7439:1"], "the quote service has the guest's port 7439"),
        (&["--forward=80:1", "--forward=80:2"], "another --forward has"),
        (&["--forward=80:1", &publish], "--publish has"),
    ];
    for (options, cure) in cases {
        sandbox.run(options).output(&["true"]).failure(125, cure);
    }
    output(nsgx().args(["run", "--disk=disk", "--forward=80:1"]))
        .failure(125, "ssh -R 80:127.0.0.1:1");
}
