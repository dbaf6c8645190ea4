//! Installing nsgx, and its Debian packages. `make test-packages` runs the ignored tests.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nsgx_tests::{
    Output, Running, Sandbox, Shell, Signal, built, free_port, nsgx, output, root, skip, skip_test,
    text,
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const NOBODY: &str = "65534";

fn bash(folder: &Path, script: &str) -> Output {
    output(Command::new("bash").current_dir(folder).args(["-eo", "pipefail", "-c", script]))
}

/// A folder outside the checkout with `demo`: the demo's script, its enclave and its runner, which
/// stand for a user's own files.
fn users_folder() -> tempfile::TempDir {
    nsgx_tests::require_fresh();
    let folder = tempfile::tempdir().unwrap();
    let files = "scripts/{demo,lib}.sh target/examples/{key-vault.{sgxs,sig},vault-client} \
                 target/fortanix/bin/ftxsgx-runner target/tests/guest/probe.ko";
    let (path, demo) = (folder.path(), folder.path().join("demo"));
    let script = format!("mkdir {demo:?}; cp --parents {files} {demo:?}; chmod -R a+rwX {path:?}");
    bash(root(), &script).success();
    folder
}

/// Bash, in `folder`, as a user who is not root and for whom the checkout is empty.
fn stranger(folder: &Path, script: &str) -> Command {
    let is_root = fs::metadata("/proc/self").unwrap().uid() == 0;
    let (namespace, leave_root) = match is_root {
        true => ("-m", format!("setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups")),
        false => ("-rm", format!("unshare --map-user {NOBODY} --map-group {NOBODY}")),
    };
    let hide = format!(r#"mount -t tmpfs none "$0" && exec {leave_root} bash -ec "$1""#);
    let mut command = Command::new("unshare");
    command.args([namespace, "sh", "-c", &hide]).arg(root()).arg(script).current_dir(folder);
    let path = format!("{}/prefix/bin:/usr/bin:/bin", folder.display());
    command.env_clear().env("HOME", folder.join("home")).env("PATH", path);
    command
}

/// Runs the demo with `prefix/bin/nsgx`, which keeps its state in `out/state`.
fn strangers_demo(folder: &Path) {
    let demo = output(&mut stranger(folder, "NSGX=$(command -v nsgx) demo/scripts/demo.sh out"));
    assert!(demo.success().contains("unsealed"), "{demo}");
}

#[test]
fn two_installed_runs_share_a_state_without_root_or_the_checkout() {
    let temporary = users_folder();
    let folder = temporary.path();
    let probe = output(&mut stranger(folder, &format!("id -u; ls -A {:?}", root())));
    if probe.stderr.contains("not permitted") {
        return skip_test("this machine allows no mount namespace, in which to hide the checkout");
    }
    assert_eq!(probe.success(), format!("{NOBODY}\n"));
    output(Command::new(root().join("scripts/install.sh")).arg(folder.join("prefix"))).success();

    // It starts with the demo, so that both find no state, and outlasts the demo's two VMs.
    let script = "exec nsgx run --platform emulator --state out/state --timeout 900 -- \
                  sh -c 'read -r port; exec demo/target/fortanix/bin/ftxsgx-runner \
                  --signature coresident demo/target/examples/key-vault.sgxs 127.0.0.1:$port'";
    let port = free_port();
    let script = script.replace(" -- ", &format!(" --publish {port}:{port} -- "));
    let mut other = Running::start(&mut stranger(folder, &script));
    other.send(format!("{port}\n"));
    strangers_demo(folder);
    other.expect("listening");

    let nonce = "22".repeat(32);
    let verify = format!(
        "key=$(demo/target/examples/vault-client 127.0.0.1:{port} challenge {nonce} other.bin)
        nsgx verify other.bin --trust-root out/trust-root.pem --report-data {nonce}$key \
            --id-key-digest $(nsgx image --id-key out/state/id-key.pem -o other.igvm >&2
                nsgx measure --field id-key-digest other.igvm) \
            --mrenclave $(nsgx measure demo/target/examples/key-vault.sgxs)"
    );
    output(&mut stranger(folder, &verify)).success();
    other.signal(Signal::SIGTERM);
    assert_eq!(other.wait().status, 143);
}

#[test]
fn an_install_has_a_version_and_completions_that_work() {
    let sandbox = Sandbox::new();
    let prefix = sandbox.dir();
    output(Command::new(root().join("scripts/install.sh")).arg(&prefix)).success();
    assert_eq!(bash(&prefix, "bin/nsgx --version").success(), format!("nsgx {VERSION}\n"));
    let complete = |line: &str| {
        let script = format!(
            r#". share/bash-completion/completions/nsgx; COMP_WORDS=({line})
            COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _nsgx nsgx "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[*]}}""#
        );
        bash(&prefix, &script).success().trim_end().to_owned()
    };
    assert_eq!(complete("nsgx ver"), "verify verify-snp");
    assert_eq!(complete("nsgx run --dis"), "--disk");
    assert_eq!(complete("nsgx run --platform e"), "emulator");
    for file in ["zsh/site-functions/_nsgx", "fish/vendor_completions.d/nsgx.fish"] {
        assert!(fs::read_to_string(prefix.join("share").join(file)).unwrap().contains("epc-max"));
    }
    output(nsgx().args(["completions", "cmd"])).failure(2, "bash");
}

#[test]
fn the_packages_have_their_parts_and_leave_the_hosts_boot_alone() {
    let sandbox = Sandbox::new();
    let folder = sandbox.dir();
    output(Command::new(root().join("packaging/deb.sh")).arg(&folder)).success();
    let unpack = format!(
        "dpkg-deb -R nsgx_{VERSION}_amd64.deb host; dpkg-deb -R nsgx-guest_{VERSION}_amd64.deb guest
        for package in host guest; do (cd $package; md5sum --quiet -c DEBIAN/md5sums); done
        apt-get -qq --simulate install ./nsgx_{VERSION}_amd64.deb >&2
        ! grep -rI '@[A-Z]*@' */DEBIAN guest/usr/src || exit 1
        cd host; echo * DEBIAN/* usr/lib/*"
    );
    let listing = bash(&folder, &unpack);
    assert_eq!(listing.success(), "DEBIAN usr DEBIAN/control DEBIAN/md5sums usr/lib/nsgx\n");
    bash(&folder, "host/usr/bin/nsgx image -o nsgx.igvm").success();
    let driver = root().join("guest-driver");
    let compare = format!("diff -r -x Kbuild -x Makefile -x dkms.conf guest/usr/src/* {driver:?}");
    bash(&folder, &compare).success();
    bash(&folder, "guest/usr/libexec/nsgx-guest serve-quotes").failure(1, "no /dev/nsgx");
    the_guests_package_sets_the_kernels_option(&folder);
}

/// Runs the maintainer scripts in a root of their own, where no command but the shell is real.
fn the_guests_package_sets_the_kernels_option(folder: &Path) {
    let probe = bash(folder, "unshare -r true");
    if probe.status != 0 {
        return skip("the guest package's scripts", "this machine allows no user namespace");
    }
    let prepare = r#"cd guest; grep -qx /etc/default/grub.d/nsgx-guest.cfg DEBIAN/conffiles
        cp -L --parents /bin/sh $(ldd /bin/sh | grep -o '/[^ ]*') .; mkdir -p dev boot/grub
        for name in dkms ldconfig systemd-sysusers; do echo >bin/$name; done
        echo 'exit 1' >bin/systemd-detect-virt
        echo 'GRUB_CMDLINE_LINUX=ro; . /etc/default/grub.d/nsgx-guest.cfg; echo $GRUB_CMDLINE_LINUX' \
            >bin/update-grub
        chmod +x bin/*"#;
    bash(folder, prepare).success();
    let run = |script: &str| {
        let script = format!("PATH=/bin:/usr/bin unshare -r --root guest /DEBIAN/{script}");
        bash(folder, &script).success().to_owned()
    };
    assert_eq!(run("postinst configure"), "", "this system does not boot by GRUB");
    fs::write(folder.join("guest/boot/grub/grub.cfg"), "").unwrap();
    assert_eq!(run("postinst configure"), "ro initcall_blacklist=sgx_init\n");
    assert_eq!(run("postrm upgrade"), "");
    fs::remove_file(folder.join("guest/usr/libexec/nsgx-guest")).unwrap();
    assert_eq!(run("postrm remove"), "ro\n");
    fs::write(folder.join("guest/bin/update-grub"), "exit 1").unwrap();
    run("postinst configure");
}

#[test]
fn the_driver_declines_in_one_line_on_an_ordinary_vm() {
    let sandbox = Sandbox::new();
    let (source, kernel) = (root().join("tests/packages/insmod.c"), built("lib/nsgx/vmlinuz"));
    let module = built("guest-driver/nsgx.ko");
    let script = format!(
        "cc -static -Wall -Wextra -Werror -o init {source:?}; strip -go nsgx.ko {module:?}
        printf 'init\\nnsgx.ko\\n' | cpio --quiet -o -H newc >initrd
        exec timeout 500 qemu-system-x86_64 -accel tcg -cpu max -m 256M -nodefaults -no-reboot \
            -display none -serial stdio -kernel {kernel:?} -initrd initrd \
            -append 'console=ttyS0 loglevel=4 printk.time=0 panic=-1'"
    );
    let console = bash(&sandbox.dir(), &script);
    let lines: Vec<_> = console.success().lines().filter(|line| line.contains("nsgx")).collect();
    let line = "nsgx: not loading: this is not an SEV-SNP guest; boot the VM from an nsgx image";
    assert_eq!(lines, [line], "{console}");
    assert!(console.stdout.contains("insmod: No such device"), "{console}");
}

#[test]
#[ignore = "make test-packages runs it"]
fn a_clone_installs_an_nsgx_that_outlives_it() {
    let temporary = users_folder();
    let folder = temporary.path();
    // What cargo has compiled is copied, to spare the dependencies. Our own crates are newer.
    let script = format!(
        "git clone -q file://{root:?} clone; mkdir clone/target
        cp -a {root:?}/target/{{release,firmware,x86_64-unknown-none}} clone/target
        rm clone/target/release/nsgx
        make -C clone install PREFIX={folder:?}/prefix >&2; rm -rf clone",
        root = root()
    );
    let mut build = Command::new("bash");
    assert!(build.current_dir(folder).args(["-ec", &script]).status().unwrap().success());
    strangers_demo(folder);
}

#[test]
#[ignore = "make test-packages runs it"]
fn the_hosts_package_installs_and_runs_the_demo() {
    let folder = users_folder();
    // Not in a process group of its own, from which sudo could ask for no password.
    let mut script = Command::new(root().join("tests/packages/in-chroot.sh"));
    assert!(script.arg(folder.path().join("demo")).status().unwrap().success());
}

/// The Debian disk, running.
struct Guest {
    console: Running,
    ssh_port: String,
    known_hosts: PathBuf,
}

impl Guest {
    /// Waits for GRUB, the console's shell and SSH, and logs in.
    fn boot(&mut self, user: &str) -> Shell {
        self.console.expect("Loading Linux");
        self.console.expect("root@debian:~# ");
        self.on_console("systemctl is-system-running --wait");
        let mut ssh = Command::new("ssh");
        ssh.args(["-F", "none", "-p", &self.ssh_port, "-i"]).arg(built("packages/key"));
        let known_hosts = format!("UserKnownHostsFile={:?}", self.known_hosts);
        let options = ["BatchMode=yes", "IdentityAgent=none", "StrictHostKeyChecking=accept-new"];
        ssh.args(options.into_iter().chain([&*known_hosts]).flat_map(|option| ["-o", option]));
        Shell::new(Running::start(ssh.arg(format!("{user}@127.0.0.1")).arg("cd /srv && sh")))
    }

    /// Runs a line as root, which must succeed. Returns what the console showed.
    fn on_console(&mut self, line: &str) -> String {
        self.console.send(format!("{line}; echo status$((0))=$?\n"));
        let shown = self.console.expect("status0=");
        println!("{shown}");
        assert_eq!(self.console.expect("\r"), "0", "{shown}");
        shown
    }

    fn reboot(&mut self, user: &str) -> Shell {
        self.console.send("reboot\n");
        self.boot(user)
    }
}

#[track_caller]
fn selftests(shell: &mut Shell, command: &str, count: usize) {
    let output = shell.sh(command);
    let totals = format!("Totals: pass:{count} fail:0 xfail:0 xpass:0 skip:0 error:0");
    assert!(output.success().contains(&totals), "{output}");
}

/// The command that runs an enclave in a container, which these options give the device.
fn container(options: &str) -> String {
    format!(
        "podman --cgroup-manager cgroupfs run --rm --network none --cap-drop all {options} \
        --rootfs /srv/container:O /busybox sh -c 'test ! -e /dev/nsgx && /test_sgx -t unclobbered_vdso'"
    )
}

/// A user runs the key vault, and the host verifies its evidence by the certificates that it has.
fn attest(user: &mut Shell, sandbox: &Sandbox, port: u16) {
    let start = "mkfifo ~/out
        ./ftxsgx-runner --signature coresident key-vault.sgxs 0.0.0.0:7000 >~/out 2>&1 &
        echo $! >~/pid; head -n 1 ~/out; rm ~/out";
    let started = user.sh(start);
    assert!(started.success().contains("listening"), "{started}");
    let (nonce, evidence) = ("33".repeat(32), text(sandbox.path("evidence.bin")));
    let mut client = Command::new(built("examples/vault-client"));
    client.args([&format!("127.0.0.1:{port}"), "challenge", &nonce, &evidence]);
    let data = nonce + output(&mut client).success().trim_end();
    let script = format!(
        "nsgx={:?}; $nsgx image --id-key id-key.pem -o ../nsgx.igvm
        $nsgx verify {evidence:?} --trust-root trust-root.pem --report-data {data} \
            --id-key-digest $($nsgx measure --field id-key-digest ../nsgx.igvm) \
            --mrenclave $($nsgx measure {:?})",
        nsgx().get_program(),
        built("examples/key-vault.sgxs")
    );
    bash(&sandbox.state(), &script).success();
    user.sh("kill $(cat ~/pid)").success();
}

#[test]
#[ignore = "make test-packages runs it"]
fn a_debian_guest_gets_sgx_from_its_package_and_keeps_it() {
    let sandbox = Sandbox::new();
    bash(&sandbox.dir(), &format!("cp {:?} disk", built("packages/debian.img"))).success();
    let port = free_port();
    let mut run = nsgx();
    run.current_dir(sandbox.dir()).args(["run", "--disk", "disk", "--timeout", "5400"]);
    run.args(["--platform", "emulator"]);
    run.args(["--memory", "1G", "--epc", "4M", "--publish", &format!("{port}:7000"), "--state"]);
    let mut console = Running::start(run.arg(sandbox.state()));
    console.expect_stderr("SSH port is at 127.0.0.1:");
    let ssh_port = console.expect_stderr("\n");
    let mut guest = Guest { console, ssh_port, known_hosts: sandbox.path("known_hosts") };
    let is_stable = |shell: &mut Shell| shell.sh("uname -r").success().starts_with("6.12.");

    let mut root = guest.boot("root");
    assert!(is_stable(&mut root));
    root.sh("dmesg | grep 'SNP running at VMPL1' && test ! -e /dev/sgx_enclave").success();
    root.sh("dpkg -i nsgx-guest.deb && systemctl is-active nsgx-quote").success();
    let rights = root.sh("stat -Lc '%G %a' /dev/sgx_enclave /dev/sgx/provision");
    assert_eq!(rights.success(), "sgx 660\nsgx_prv 660\n");

    let mut user = guest.reboot("tester");
    assert!(is_stable(&mut user));
    attest(&mut user, &sandbox, port);
    let outsider = "setpriv --reuid 65534 --regid 65534 --clear-groups cat /dev/sgx_enclave";
    assert!(guest.on_console(&format!("! {outsider}")).contains("Permission denied"));
    guest.on_console("systemctl restart nsgx-quote && /srv/checks sdk::anyone");

    guest.on_console("mv /vmlinuz{.backports,} && mv /initrd.img{.backports,}");
    let mut user = guest.reboot("tester");
    assert!(!is_stable(&mut user));
    selftests(&mut user, "./test_sgx", 16);
    attest(&mut user, &sandbox, port);
    // Without root, podman's --device would mount it noexec.
    let device = "--volume /dev/sgx_enclave:/dev/sgx_enclave:dev,exec --group-add keep-groups";
    selftests(&mut user, &container(device), 1);
    guest.on_console(&container("--device /dev/sgx_enclave"));
    guest.on_console("! dmesg | grep -E 'cut here|BUG:|Oops'");

    // The power button, to which systemd answers by unmounting the disk.
    guest.console.signal(Signal::SIGTERM);
    let end = guest.console.wait();
    assert!(end.status == 143 && end.stdout.contains("reboot: Power down"), "{end}");
}
