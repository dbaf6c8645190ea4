//! What a program sees of the host's files, and what it can leave there.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use nsgx_tests::{Output, Sandbox, Shell, nsgx, output, skip, text};

const READ_ONLY: &str = "Read-only file system";

fn host(folder: &Path, script: &str) -> Output {
    output(Command::new("sh").current_dir(folder).args(["-ec", script]))
}

fn mode(path: impl AsRef<Path>) -> u32 {
    path.as_ref().metadata().unwrap().mode() & 0o7777
}

#[test]
fn files_are_the_hosts_own_and_no_write_goes_astray() {
    let sandbox = Sandbox::on_any_platform();
    let (top, dir) = (sandbox.path(""), sandbox.dir());
    let setup = "mkdir -p home/src/out conf work/a work/b
        for file in conf/alone conf/writable conf/unshared home/alone work/inner work/plain; do
            echo old >$file
        done";
    host(&top, setup).success();
    let files = ["conf/alone", "home/alone", "work/inner", "conf/writable", "work/plain"];
    let files = files.map(|file| text(sandbox.path(file)));
    let mut options =
        files[..3].iter().map(|file| format!("--mount={file}:ro")).collect::<Vec<_>>();
    options.push(format!("--mount={}", files[3]));
    options.push(format!("--mount={}", text(sandbox.path("home/src/out"))));
    let run = sandbox.run(&options.iter().map(String::as_str).collect::<Vec<_>>());
    let run = run.host_env("HOME", sandbox.path("home"));
    let mut run = run.under(&["sh", "-c", r#"umask 077; ulimit -n 1024; exec "$@""#, "sh"]);
    // New filesystems of one kind number their files alike.
    let mounts = r#"for name in a b; do mount -t tmpfs none $name; echo $name >$name/file; done
        ln a/file a/link; [ $(stat -c %i a/file) = $(stat -c %i b/file) ]; exec "$@""#;
    let namespace = if Sandbox::is_root() { "-m" } else { "-rm" };
    let unshare = ["unshare", namespace, "sh", "-ec", mounts, "sh"];
    let mut probe = Command::new(unshare[0]);
    let can_mount = output(probe.current_dir(&dir).args(&unshare[1..]).arg("true")).status == 0;
    if can_mount {
        run = run.under(&unshare);
    }
    let mut vm = run.shell();

    if can_mount {
        vm.sh("cmp a/file b/file").failure(1, "");
        vm.sh("test a/file -ef a/link && ! test a -ef b").success();
        assert_eq!(vm.sh("tar c a b | tar xC /tmp && cat /tmp/[ab]/file").success(), "a\nb\n");
    } else {
        skip("files of two filesystems", "this machine allows no mount namespace");
    }
    check_stray_writes(&mut vm);
    check_system_folders(&mut vm);
    check_modes(&mut vm, &dir);
    for file in &files {
        check_changes_show_at_once(&mut vm, file);
    }
    vm.sh(&format!("echo guest >{}", files[3])).success();
    assert_eq!(fs::read_to_string(&files[3]).unwrap(), "guest\n");
    vm.sh(&format!("echo guest >{}", files[0])).failure(2, READ_ONLY);
    vm.sh("cat ../conf/unshared").failure(1, "No such file");
    check_swapped_folders(&mut vm, &dir);

    let empty_itself = r#"sysopen F, $^X, O_RDONLY | O_TRUNC or print "$!\n""#;
    let busy = vm.sh(&format!("cp /usr/bin/perl . && ./perl -MFcntl -e '{empty_itself}'"));
    assert_eq!(busy.success(), "Text file busy\n");
    host(&dir, "cmp perl /usr/bin/perl").success();

    let many = r#"mkdir many; cd many; seq 1500 | xargs touch; ls -l | grep -c ^-; rm -r "$PWD""#;
    assert_eq!(vm.sh(many).success(), "1500\n");
    vm.finish();
}

fn check_stray_writes(vm: &mut Shell) {
    for path in ["../out", "/out", "/var/out", "../conf/out", "~/src/file", "/etc/out"] {
        vm.sh(&format!("touch {path}")).failure(1, READ_ONLY);
    }
    vm.sh("mkdir /data").failure(1, READ_ONLY);
    vm.sh("touch /tmp/x /var/tmp/x /run/x /var/run/y /dev/shm/x ~/x ~/src/out/x").success();
}

fn check_system_folders(vm: &mut Shell) {
    vm.sh("cat /etc/shadow").failure(1, "Permission denied");
    vm.sh("grep -q ^root: /etc/passwd").success();
}

fn check_modes(vm: &mut Shell, dir: &Path) {
    vm.sh("touch private; mkdir closed; umask 002; touch open").success();
    assert_eq!(["private", "closed", "open"].map(|at| mode(dir.join(at))), [0o600, 0o700, 0o664]);
    assert_eq!(vm.sh("chmod 6755 open; stat -c %a open").success(), "6755\n");
    assert_eq!(mode(dir.join("open")), 0o755);
    vm.sh("mknod null c 1 3").failure(1, "not permitted");
    // What the guest's own set-up makes is for all its users.
    let closed = vm.sh("find /run/nsgx /run/aesmd ! -perm -o=r");
    assert_eq!(closed.success(), "");
}

/// The guest reads just before each change, so that its caches are fresh.
fn check_changes_show_at_once(vm: &mut Shell, file: &str) {
    let read = format!("cat {file}");
    assert_eq!(vm.sh(&read).success(), "old\n");
    let time = fs::metadata(file).unwrap().modified().unwrap();
    fs::write(file, "new\n").unwrap();
    File::open(file).unwrap().set_modified(time).unwrap();
    assert_eq!(vm.sh(&read).success(), "new\n", "{file}, of the same size and time");
    fs::write(file, "longer\n").unwrap();
    assert_eq!(vm.sh(&read).success(), "longer\n", "{file}");
    for content in ["replaced\n", "and once more\n"] {
        fs::write(format!("{file}.new"), content).unwrap();
        fs::rename(format!("{file}.new"), file).unwrap();
        assert_eq!(vm.sh(&read).success(), content, "{file}");
    }
}

fn check_swapped_folders(vm: &mut Shell, dir: &Path) {
    host(dir, "mkdir one two; echo 1 >one/file; echo 2 >two/file; ln -s one link").success();
    assert_eq!(vm.sh("cat link/file two/file").success(), "1\n2\n");
    fs::remove_file(dir.join("link")).unwrap();
    symlink("two", dir.join("link")).unwrap();
    assert_eq!(vm.sh("cat link/file one/file").success(), "2\n1\n");
    host(dir, "ln -s one/file name").success();
    assert_eq!(vm.sh("cat name").success(), "1\n");
    host(dir, "rm name; echo 3 >name").success();
    assert_eq!(vm.sh("cat name one/file").success(), "3\n1\n");
    fs::rename(dir.join("one"), dir.join("gone")).unwrap();
    fs::rename(dir.join("two"), dir.join("one")).unwrap();
    assert_eq!(vm.sh("cat one/file").success(), "2\n");
    fs::remove_file(dir.join("one/file")).unwrap();
    vm.sh("echo again >one/file").success();
    assert_eq!(fs::read_to_string(dir.join("one/file")).unwrap(), "again\n");
}

#[test]
fn everyday_tools_work_when_an_ordinary_user_starts_nsgx() {
    let sandbox = Sandbox::unprivileged();
    let dir = sandbox.dir();
    let setup = "mkdir -p tree/closed; echo text >tree/closed/file; ln -s closed tree/link
        chmod 444 tree/closed/file; chmod 555 tree/closed
        tar cf tree.tar --owner 4321 --group 4321 --numeric-owner tree
        chmod 755 tree/closed; rm -rf tree; git init -q .";
    host(&dir, setup).success();
    sandbox.give_away();
    let owner = dir.metadata().unwrap().uid();

    let mut vm = sandbox.run(&[]).shell();
    let unpacked = vm.sh("tar xf tree.tar && cp -a tree copy && stat -c '%u %a' copy/closed/file");
    assert_eq!(unpacked.success(), "4321 444\n");
    assert_eq!(vm.sh("git status --short").success(), "?? copy/\n?? tree.tar\n?? tree/\n");
    vm.sh("echo more >>copy/closed/file").success();
    let file = dir.join("copy/closed/file");
    assert_eq!(fs::read_to_string(&file).unwrap(), "text\nmore\n");
    assert_eq!((file.metadata().unwrap().uid(), mode(&file)), (owner, 0o444));
    assert_eq!(mode(dir.join("copy/closed")), 0o555);
    // As a server does that gives up root.
    let server = "mkdir -m 700 data && chown 77:77 data &&
        setpriv --reuid 77 --regid 77 --clear-groups sh -ec 'cd data; mkdir new; touch new/file'";
    vm.sh(server).success();
    vm.sh("rm -r tree copy").success();
    vm.finish();

    let script =
        "mkdir made && echo text >made/file && cp -a made again && git status >/dev/null &&
        stat -c %u:%g . again/file";
    let end = sandbox.run(&["--user", "1234:56"]).script(script);
    assert_eq!(end.success(), "1234:56\n1234:56\n");
    assert_eq!(dir.join("again/file").metadata().unwrap().uid(), owner);
}

#[test]
fn the_system_or_a_home_is_shared_only_when_named() {
    let sandbox = Sandbox::new();
    let home = sandbox.dir().join("home");
    fs::create_dir_all(home.join("project")).unwrap();
    symlink(&home, sandbox.path("link")).unwrap();
    let start = |folder: &Path, options: &[&str]| {
        let mut command = nsgx();
        command.current_dir(folder).env("HOME", sandbox.path("link"));
        command.args(["run", "--platform", "emulator", "--print-command", "--state"]);
        output(command.arg(sandbox.state()).args(options).args(["--", "true"]))
    };
    for folder in [Path::new("/"), Path::new("/etc"), &home, &sandbox.dir()] {
        start(folder, &[]).failure(125, "give `--dir .` if you mean it");
        start(folder, &["--dir", "."]).success();
        start(folder, &["--dir", &text(home.join("project"))]).success();
    }
    start(&home.join("project"), &[]).success();
    // As after `cd ~; sudo nsgx`.
    let others = fs::read_dir("/home").into_iter().flatten().map(|entry| entry.unwrap().path());
    let system = ["/etc/ssl", "/var", "/run", "/usr/local"].map(PathBuf::from);
    for folder in others.filter(|home| home.read_dir().is_ok()).chain(system) {
        start(&folder, &[]).failure(125, "give `--dir .` if you mean it");
    }
}
