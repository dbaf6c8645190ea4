//! File locks hold between two VMs and the host, and behave in each as local ones do.

use std::collections::HashSet;
use std::fs::{self, File};
use std::process::Command;
use std::thread;

use nsgx_tests::{Running, Sandbox, Shell};

/// `lock(FILE, COMMAND, TYPE, BYTE)` is `fcntl` on one byte, and returns the structure.
const PERL: &str = r#"use Fcntl; $| = 1;
    sub lock1 { my $l = pack "s s x4 q q i x4", $_[2], 0, $_[3], 1, 0;
        fcntl($_[0], $_[1], $l) ? [unpack "s s x4 q q i", $l] : undef }
    open F, "+>>", "ranges" or die;"#;

fn perl(script: &str) -> String {
    format!("perl -e '{PERL} {script}'")
}

#[test]
fn locks_hold_between_vms_and_against_the_host() {
    let sandbox = Sandbox::on_any_platform();
    let host = Running::start(Command::new("sh").current_dir(sandbox.dir()));
    let mut all = [sandbox.run(&[]).shell(), sandbox.run(&[]).shell(), Shell::new(host)];
    check_flock(&sandbox, &mut all[0]);
    check_ranges(&mut all);
    check_counter(&sandbox, &mut all);
    check_appends(&sandbox, &mut all);
    check_sqlite(&mut all);
    check_wal(&mut all);

    // A process that still waits does not keep the run from ending.
    let [first, second, _] = all;
    let held = File::create(sandbox.dir().join("lock")).unwrap();
    held.lock().unwrap();
    first.finish_with("flock lock true & sleep 1").success();
    second.finish();
}

/// Runs a script in all at once, and returns what each printed.
fn together(all: &mut [Shell; 3], script: &str) -> [String; 3] {
    thread::scope(|scope| {
        let threads = all.each_mut().map(|at| scope.spawn(|| at.sh(script).success().to_owned()));
        threads.map(|thread| thread.join().unwrap())
    })
}

/// Leaves a command running that prints a line when it is ready, and ends with its input.
fn hold(shell: &mut Shell, name: &str, command: &str, input: &str) {
    let script = format!(
        "rm -f {name}.*; mkfifo {name}.in {name}.out {name}.end
        ({command} <{name}.in >{name}.out; echo >{name}.end) >/dev/null 2>&1 &
        exec 3>{name}.in; sleep 900 >&3 2>&1 & echo $! >{name}.pid
        echo \"{input}\" >&3; head -n 1 {name}.out"
    );
    assert_ne!(shell.sh(&script).success(), "");
}

fn let_go(shell: &mut Shell, name: &str) {
    shell.sh(&format!("kill $(cat {name}.pid); cat {name}.end")).success();
}

fn check_flock(sandbox: &Sandbox, vm: &mut Shell) {
    let file = File::create(sandbox.dir().join("lock")).unwrap();
    file.lock_shared().unwrap();
    vm.sh("flock -sn lock true").success();
    vm.sh("flock -n lock true").failure(1, "");
    // Signals end a wait, whether they are caught or not.
    vm.sh("flock -w 0.3 -E 9 lock true").failure(9, "");
    vm.sh("timeout 1 flock lock true").failure(124, "");
    vm.sh("mkfifo /tmp/done; (flock lock touch got; echo >/tmp/done) >/dev/null 2>&1 &").success();
    vm.sh("sleep 0.5; test ! -e got").success();
    file.unlock().unwrap();
    vm.sh("cat /tmp/done; test -e got").success();

    hold(vm, "flock", "flock lock cat", "ready");
    assert!(file.try_lock_shared().is_err());
    let_go(vm, "flock");
    file.try_lock().unwrap();
}

fn check_ranges([first, second, host]: &mut [Shell; 3]) {
    let holder = perl(r#"lock1(F, F_SETLK, F_WRLCK, 5) or die; print "$$\n"; 1 while <STDIN>"#);
    hold(first, "range", &holder, "");
    let probe = perl(r#"print map { lock1(F, F_SETLK, F_RDLCK, $_) ? "free " : "held " } 4..6"#);
    for shell in [&mut *first, second, host] {
        assert_eq!(shell.sh(&probe).success(), "free held free ");
    }
    let_go(first, "range");
    assert_eq!(host.sh(&probe).success(), "free free free ");

    // The holder is named, and of two that wait for each other one is told so.
    let deadlock = perl(
        r#"lock1(F, F_SETLK, F_WRLCK, 0); pipe R, W; $parent = $$;
        if ($child = fork) { <R>; $mine = 1 } else {
            print "named\n" if lock1(F, F_GETLK, F_WRLCK, 0)->[4] == $parent;
            lock1(F, F_SETLK, F_WRLCK, 1); syswrite W, "\n"; $mine = 0 }
        lock1(F, F_SETLKW, F_WRLCK, $mine) or print "$!\n"; close F; wait"#,
    );
    assert_eq!(first.sh(&deadlock).success(), "named\nResource deadlock avoided\n");
}

/// The lock is on one file, and the data in another that is opened anew, or stays open.
fn check_counter(sandbox: &Sandbox, all: &mut [Shell; 3]) {
    for name in ["reopened", "kept"] {
        fs::write(sandbox.dir().join(name), "").unwrap();
    }
    let count = perl(
        r#"open K, "+<", "kept" or die;
        sub more { sysseek $_[0], 0, 0; sysread $_[0], my $n, 99; sysseek $_[0], 0, 0;
            syswrite $_[0], $n + 1 }
        for (1..100) {
            flock F, 2 or die; more(K); open N, "+<", "reopened" or die; more(N); close N;
            flock F, 8; select undef, undef, undef, 0.01 }"#,
    );
    together(all, &count);
    for name in ["reopened", "kept"] {
        assert_eq!(fs::read_to_string(sandbox.dir().join(name)).unwrap(), "300", "{name}");
    }
}

/// Each writer goes on until all three have written 400 records, many across the end of a page.
fn check_appends(sandbox: &Sandbox, all: &mut [Shell; 3]) {
    let append = r#"open L, ">>", "log" or die; open D, ">>", "done" or die;
        $record = substr(sprintf("%08d", rand 1e8) x 200, 0, 1499) . "\n";
        until (-s D == 3) {
            syswrite L, $record; syswrite D, "." if ++$n == 400; select undef, undef, undef, 0.001 }"#;
    together(all, &perl(append));
    let log = fs::read_to_string(sandbox.dir().join("log")).unwrap();
    let kinds: HashSet<_> = log.lines().collect();
    assert!(log.len() >= 1200 * 1500);
    assert_eq!(kinds.iter().map(|record| record.len()).collect::<Vec<_>>(), [1499; 3]);

    // Such a file can still be read back, and mapped.
    let mapped = r#"open M, "+>>", "mapped" or die; syswrite M, "one"; sysseek M, 0, 0; sysread M, $_, 9;
        print; $at = syscall 9, 0, 4096, 3, 1, fileno M, 0; syswrite M, "two";
        print unpack "P6", pack "Q", $at"#;
    assert_eq!(all[0].sh(&perl(mapped)).success(), "oneonetwo");
}

fn check_sqlite(all: &mut [Shell; 3]) {
    all[2].sh("sqlite3 db 'create table t(x)'").success();
    // Each row makes the file grow.
    let insert = "insert into t values (randomblob(5000));";
    let script = format!(
        "for n in $(seq 60); do echo '{insert}'; sleep 0.02; done |
        sqlite3 -bail -cmd '.timeout 500000' db"
    );
    together(all, &script);
    let check =
        "sqlite3 -cmd '.timeout 500000' db 'select count(*) from t; pragma integrity_check'";
    assert_eq!(together(all, check), ["180\nok\n"; 3]);
}

/// SQLite itself retries for ten seconds before it gives up, so both refusals run at once.
fn check_wal([first, second, host]: &mut [Shell; 3]) {
    let insert = |name: &str| format!("sqlite3 {name} 'insert into t values (1)'");
    for (name, holder) in [("guests", &mut *first), ("hosts", &mut *host)] {
        holder
            .sh(&format!("sqlite3 {name} 'pragma journal_mode=wal; create table t(x)'"))
            .success();
        hold(holder, name, &format!("sqlite3 {name}"), "insert into t values (1); select 1;");
    }
    first.sh(&insert("guests")).success();
    thread::scope(|scope| {
        scope.spawn(|| host.sh(&insert("guests")).failure(15, "locking protocol"));
        scope.spawn(|| first.sh(&insert("hosts")).failure(15, "in use outside this VM"));
        second.sh(&insert("guests")).failure(15, "locking protocol");
    });
    let_go(first, "guests");
    let_go(host, "hosts");
    for name in ["guests", "hosts"] {
        second.sh(&insert(name)).success();
    }
    let count = "for name in guests hosts; do sqlite3 $name 'select count(*) from t'; done";
    assert_eq!(host.sh(count).success(), "3\n2\n");
}
