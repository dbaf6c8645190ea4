//! What `nsgx run` promises a program that it runs.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::Duration;

use nsgx_tests::{Sandbox, Signal, built, bulk_data, output, root, skip, text, write_script};

#[test]
fn a_program_gets_the_machine_and_files_that_were_asked_for() {
    let sandbox = Sandbox::on_any_platform();
    let dir = sandbox.dir();
    let [readable, writable, unshared] = ["readable", "writable", "unshared"].map(|name| {
        fs::create_dir(sandbox.path(name)).unwrap();
        fs::write(sandbox.path(name).join("file"), name).unwrap();
        text(sandbox.path(name))
    });
    fs::create_dir(dir.join("inner")).unwrap();
    let state = dir.join("inner/state");
    #[rustfmt::skip]
    let options = [
        "--cpus", "2", "--memory", "768M", "--epc", "8M", "--epc-max", "32M",
        "--state", &text(&state), "--mount", &format!("{readable}:ro"), "--mount", &writable,
        "--env", "GIVEN=a=b c", "--env", "PASSED",
    ];
    let run = sandbox.run(&options).host_env("PASSED", "on").host_env("PRIVATE", "kept");
    let mut vm = run.host_env("HOME", "/home/someone").host_env("TERM", "vt100").shell();

    assert_eq!(vm.sh("id -u; nproc; pwd").success(), format!("0\n2\n{}\n", dir.display()));
    let memory = vm.sh("cat /sys/firmware/memmap/*/end").success().to_owned();
    let mut ends = memory.lines().map(|end| u64::from_str_radix(&end[2..], 16).unwrap() + 1);
    assert!(ends.any(|end| end == 768 << 20), "{memory}");
    assert_eq!(
        vm.sh("tr '\\0' '\\n' </proc/$$/environ").success(),
        "GIVEN=a=b c\nHOME=/home/someone\nLANG=C.UTF-8\nPASSED=on\n\
         PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin\nTERM=vt100\n"
    );
    vm.sh("touch ~/file /tmp/file").success();
    assert_eq!(vm.sh("ls /sys/class/net").success(), "lo\n");

    fs::write(dir.join("in"), bulk_data()).unwrap();
    vm.sh(&format!("cp in out && mv in moved && echo new >{writable}/file")).success();
    assert!(fs::read(dir.join("out")).unwrap() == bulk_data());
    assert!(dir.join("moved").exists() && !dir.join("in").exists());
    assert_eq!(fs::read_to_string(format!("{writable}/file")).unwrap(), "new\n");
    vm.sh(&format!("cat {unshared}/file")).failure(1, "No such file");
    vm.sh("test -r /usr/bin/env && ! test -w /usr/bin && ! test -w /etc").success();
    // The guest's own flag is only a courtesy.
    vm.sh(&format!("mount -o remount,bind,rw {readable}")).success();
    for change in ["touch new", "truncate -s 0 file", "rm file", "chmod 0 file"] {
        vm.sh(&format!("cd {readable} && {change}")).failure(1, "Read-only file system");
    }
    assert_eq!(vm.sh(&format!("cat {readable}/*")).success(), "readable");

    assert_eq!(vm.sh("ls -A inner").success(), "");
    vm.sh("cat inner/state/chip-secret").failure(1, "No such file");
    vm.sh("mv inner elsewhere").failure(1, "busy");
    for name in ["chip-secret", "trust-root.pem", "id-key.pem"] {
        assert_eq!(state.join(name).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }

    let end = vm.finish();
    assert_eq!((&*end.stdout, &*end.stderr), ("", ""));
    assert_eq!(fs::read_dir(state.join("runs")).unwrap().count(), 0);
    let stats = &end.stats;
    let platform = if nsgx_tests::on_hardware() { "snp" } else { "emulator" };
    assert_eq!((&stats["version"], &stats["platform"]), (&1.into(), &platform.into()));
    assert!(platform == "snp" || stats["emulator"]["vmpl_switches"].as_u64().unwrap() > 0);
    assert_eq!(stats["driver"]["epc_boot_pages"], 2048);
    assert_eq!(stats["driver"]["epc_max_pages"], 8192);
    assert!(stats["overhead"].is_null(), "no enclave ran: {stats}");
}

#[test]
fn streams_and_status_pass_through_with_only_the_emulators_notice_added() {
    let sandbox = Sandbox::new();
    let [program, input, result] = ["program", "in", "out"].map(|name| text(sandbox.path(name)));
    write_script(&program, "#!/bin/sh\ncat; printf '%s|' \"$@\" >&2; exit 7\n");
    fs::write(&input, bulk_data()).unwrap();
    let run = sandbox.run(&["--platform", "auto", "--qemu", "/usr/bin/qemu-system-x86_64"]);
    let run = run.host_env("IN", input).host_env("OUT", &result);
    let run = run.under(&["sh", "-c", r#"exec "$@" <"$IN" >"$OUT""#, "sh"]);
    let end = run.output(&[&program, "two words", "", "--net"]);
    assert_eq!(end.status, 7, "{end}");
    let (notice, rest) = end.stderr.split_once('\n').unwrap();
    assert!(notice.contains("emulator") && notice.contains("nothing"), "{end}");
    assert_eq!(rest, "two words||--net|");
    assert!(fs::read(result).unwrap() == bulk_data());
}

#[test]
fn user_and_net_apply_and_sigterm_reaches_the_program() {
    let sandbox = Sandbox::on_any_platform();
    let private = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = private.local_addr().unwrap().port();
    let addresses = output(Command::new("hostname").arg("-I")).stdout;
    let address = addresses.split(' ').find_map(|address| address.parse::<Ipv4Addr>().ok());
    let outside = match address.filter(|address| address.octets()[..3] != [10, 0, 2]) {
        Some(address) => {
            let server = TcpListener::bind((address, 0)).unwrap();
            let port = server.local_addr().unwrap().port();
            thread::spawn(move || {
                let client = server.accept()?.0;
                let size = io::copy(&mut (&client).take(5_000_000), &mut io::sink())?;
                writeln!(&client, "the host got {size}")
            });
            format!("{{ head -c 5000000 /dev/zero >&0; cat; }} <>/dev/tcp/{address}/{port}")
        }
        None => {
            skip("an outbound connection", "this machine has only loopback addresses");
            "echo the host got 5000000".into()
        }
    };
    // To QEMU's user network, 10.0.2.2 is the host's loopback.
    let script = format!(
        "id -u; id -g; test -w /dev/sgx_enclave && ! test -r /dev/sgx_provision && echo devices
        {outside}
        {{ : </dev/tcp/10.0.2.2/{port}; }} 2>&1 | grep -om1 'Connection refused'
        trap 'echo caught; kill -SEGV $$' TERM; echo ready; while :; do sleep 1; done"
    );
    let mut vm = sandbox.run(&["--user", "1234:56", "--net"]).start(&["bash", "-c", &script]);
    assert_eq!(
        vm.expect("ready\n"),
        "1234\n56\ndevices\nthe host got 5000000\nConnection refused\n"
    );
    vm.expect_stderr(&format!("--forward {port}:{port}"));
    private.set_nonblocking(true).unwrap();
    assert_eq!(private.accept().unwrap_err().kind(), io::ErrorKind::WouldBlock);
    vm.signal(Signal::SIGTERM);
    let end = vm.wait();
    assert_eq!((end.status, &*end.stdout), (128 + Signal::SIGSEGV as i32, "caught\n"), "{end}");
}

#[test]
fn ctrl_c_on_a_terminal_ends_a_spinning_enclave() {
    let sandbox = Sandbox::on_any_platform();
    let on_terminal = r#"SHELL=/bin/bash exec script -qec "stty rows 31 cols 97; stty -g
        ${*@Q}; echo status \$?; stty -g" /dev/null"#;
    let program = r#"stty size; exec "$0" "$1""#;
    let [runner, enclave] = ["fortanix/bin/ftxsgx-runner", "tests/spinner.sgxs"].map(built);
    let run = sandbox.run(&[]).under(&["bash", "-c", on_terminal, "bash"]);
    let mut vm = run.start(&["sh", "-c", program, &text(runner), &text(enclave)]);
    let settings = vm.expect("\r\n");
    assert_eq!(vm.expect("spinning\r\n"), "31 97\r\n");
    thread::sleep(Duration::from_secs(2));
    vm.send("\x03");
    vm.expect("status ");
    assert_eq!([vm.expect("\r\n"), vm.expect("\r\n")], ["130".into(), settings]);
    // Only a guest that has seen the program end gives its counters.
    let counters = &vm.wait().stats["driver"];
    assert!(counters["aex_interrupt"].as_u64().unwrap() > 0, "{counters}");
}

#[test]
fn sigint_to_nsgx_ends_a_spinning_enclave_and_stats_has_its_overhead() {
    let sandbox = Sandbox::on_any_platform();
    let [runner, enclave] = ["fortanix/bin/ftxsgx-runner", "tests/spinner.sgxs"].map(built);
    let mut vm = sandbox.run(&[]).start(&[&text(runner), &text(enclave)]);
    vm.expect("spinning\n");
    vm.signal(Signal::SIGINT);
    let end = vm.wait();
    end.failure(130, "million modelled cycles");
    assert!(end.stats["driver"]["entries"].as_u64().unwrap() > 0, "{end}");
    let overhead = &end.stats["overhead"];
    let cycles = |part: &str| overhead["modelled_cycles"][part].as_u64().unwrap();
    assert!(cycles("calls") > 0 && cycles("loading") > 0 && cycles("eviction") == 0, "{overhead}");
    // A few calls are not worth a remedy, and each remedy is one line.
    let advice = overhead["advice"].as_array().unwrap();
    assert!(advice.iter().all(|advice| advice["remedy"] != "switchless_calls"), "{overhead}");
    assert_eq!(end.stderr.lines().count(), 1 + advice.len(), "{end}");
}

#[test]
fn a_program_that_outlasts_the_timeout_gives_124_and_keeps_its_output() {
    let sandbox = Sandbox::on_any_platform();
    // The timeout includes the boot, which is slow on a busy machine.
    let end = ["30", "90", "270"]
        .iter()
        .map(|seconds| {
            sandbox.run(&["--timeout", seconds]).script("trap '' TERM; echo begun; sleep 999")
        })
        .find(|end| !end.stdout.is_empty() || end.status != 124)
        .unwrap();
    end.failure(124, "timed out after");
    assert_eq!(end.stdout, "begun\n");
}

#[test]
fn an_installed_nsgx_needs_nothing_from_the_checkout() {
    let sandbox = Sandbox::new();
    let (first, prefix) = (sandbox.path("first place"), sandbox.path("prefix, moved"));
    output(Command::new(root().join("scripts/install.sh")).arg(&first)).success();
    fs::rename(first, &prefix).unwrap();
    let run = sandbox.run(&[]).host_env("COMMAND", prefix.join("bin/nsgx"));
    let run = run.under(&["sh", "-c", r#"exec "$COMMAND" "$@""#]);
    let mut vm = run.start(&["sh", "-c", "ls /dev/sgx_enclave; sleep 999"]);
    vm.expect("/dev/sgx_enclave\n");
    let qemu = fs::read_to_string(format!("/proc/{}/cmdline", vm.children()[0])).unwrap();
    let paths = qemu.split('\0').map(Path::new).filter(|path| path.starts_with(root()));
    assert_eq!(paths.map(|path| path.starts_with(&prefix)).collect::<Vec<_>>(), [true; 3]);
    vm.signal(Signal::SIGTERM);
    assert_eq!(vm.wait().status, 128 + Signal::SIGTERM as i32);
}

#[test]
fn a_reader_that_leaves_breaks_the_programs_pipe() {
    let sandbox = Sandbox::on_any_platform();
    let run = sandbox.run(&[]).under(&["bash", "-c", r#"set -o pipefail; "$@" | head -n 2"#, "-"]);
    let end = run.output(&["yes"]);
    let status = 128 + Signal::SIGPIPE as i32;
    assert_eq!((end.status, &*end.stdout, &*end.stderr), (status, "y\ny\n", ""), "{end}");
}
