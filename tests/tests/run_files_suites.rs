//! Outside suites and large trees in a shared folder. `scripts/test-files.sh` runs these.

use std::fs;

use nsgx_tests::{Sandbox, built, skip_test};

const PJDFSTEST: &str = r#"
[features]
posix_fallocate = {}
rename_ctime = {}
utime_now = {}
utimensat = {}
[settings]
naptime = 0.02
[dummy_auth]
entries = [["nobody", "nogroup"], ["daemon", "daemon"]]
"#;

/// Every operation that it has.
const FSX: &str = "
[weights]
close_open = 1
posix_fallocate = 1
punch_hole = 1
sendfile = 1
posix_fadvise = 1
copy_file_range = 1
";

fn judge(sandbox: &Sandbox) {
    let dir = sandbox.dir();
    for (name, settings) in [("pjdfstest", PJDFSTEST), ("fsx", FSX)] {
        fs::copy(built(&format!("judges/bin/{name}")), dir.join(name)).unwrap();
        fs::write(dir.join(format!("{name}.toml")), settings).unwrap();
    }
    sandbox.give_away();
    let mut vm = sandbox.run(&["--timeout", "3600"]).shell();

    // The paths of its sockets must be short.
    vm.sh("chmod 755 . && mkdir /tmp/j && mount --bind . /tmp/j").success();
    let end = vm.sh("./pjdfstest -c pjdfstest.toml -p /tmp/j -s /dev/shm");
    let lines: Vec<_> = end.stdout.lines().collect();
    let summary = lines.iter().find(|line| line.starts_with("Summary"));
    let summary = summary.unwrap_or_else(|| panic!("{end}"));
    println!("pjdfstest: {summary}");
    let passed = summary.split(", ").find_map(|part| part.strip_suffix(" passed")?.parse().ok());
    assert!(passed >= Some(290), "{summary}");
    let failures = lines.windows(2).filter(|pair| pair[0].ends_with("FAILED"));
    let unexplained: Vec<_> = failures.filter(|pair| !makes_a_device(pair[0], pair[1])).collect();

    for seed in 1..=3 {
        let end = vm.sh(&format!("./fsx -f fsx.toml -N 10000 -S {seed} -P /tmp file"));
        assert!(end.success().contains("All operations completed A-OK"), "{end}");
    }
    vm.finish();
    assert!(unexplained.is_empty(), "{unexplained:#?}");
}

/// The one kind of failure that stays: see docs/files.md.
fn makes_a_device(test: &str, cause: &str) -> bool {
    let is_about_devices = ["::block ", "::char "].iter().any(|kind| test.contains(kind));
    is_about_devices && (cause.contains("EPERM") || cause.contains("assertion failed: mknod("))
}

#[test]
#[ignore = "make test-files runs it"]
fn pjdfstest_and_fsx_pass_when_root_starts_nsgx() {
    if !Sandbox::is_root() {
        return skip_test("the tests do not run as root");
    }
    judge(&Sandbox::new());
}

#[test]
#[ignore = "make test-files runs it"]
fn pjdfstest_and_fsx_pass_when_an_ordinary_user_starts_nsgx() {
    judge(&Sandbox::unprivileged());
}

#[test]
#[ignore = "make test-files runs it"]
fn a_hundred_thousand_files_work_with_1024_descriptors() {
    let sandbox = Sandbox::new();
    let run = sandbox.run(&["--timeout", "3600", "--memory", "1G"]);
    let mut vm = run.under(&["sh", "-c", r#"ulimit -n 1024; exec "$@""#, "sh"]).shell();
    for part in 0..10 {
        let make = r#"for (1..10000) { open F, ">", $_ or die $!; print F $_; close F or die $! }"#;
        vm.sh(&format!("mkdir {part}; cd {part}; perl -e '{make}'")).success();
    }
    for part in 0..10 {
        let read = r#"for (<*>) { open F, $_ or die $!; $right += <F> == $_ } print $right"#;
        assert_eq!(vm.sh(&format!("cd {part}; perl -e '{read}'")).success(), "10000");
    }
    vm.finish();
}
