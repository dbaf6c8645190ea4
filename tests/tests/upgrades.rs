//! Who can open what a monitor sealed: across SVNs, firmware, signers and versions of nsgx.

use std::fs;
use std::path::{Path, PathBuf};

use igvm::{IgvmDirectiveHeader, IgvmFile, IgvmRevision};
use igvm_defs::{IGVM_VHS_SNP_ID_BLOCK_PUBLIC_KEY, IGVM_VHS_SNP_ID_BLOCK_SIGNATURE};
use nsgx_abi::snp::id_block::{ALGORITHM_P384, CURVE_P384, PublicKey};
use nsgx_abi::snp::number::from_big_endian;
use nsgx_tests::{Output, Run, Sandbox, Shell, built, nsgx, output, root, text};
use p384::ecdsa::signature::Signer;
use p384::ecdsa::{Signature, SigningKey};
use p384::pkcs8::EncodePrivateKey;
use zerocopy::IntoBytes;

/// The fixtures were made with this TCB and an SVN of 1.
const OLD_TCB: &str = "tcb=4.0.24.219";
const NEW_TCB: &str = "tcb=4.0.25.220";
const TOO_NEW: &str = "failed: InvalidCpusvn";
const ANOTHER_KEY: &str = "failed: another key";

fn fixtures() -> PathBuf {
    root().join("tests/fixtures")
}

/// The folders of fixtures that have this file.
fn versions(file: &str) -> Vec<PathBuf> {
    let folders = fs::read_dir(fixtures()).unwrap().map(|entry| entry.unwrap().path());
    let versions: Vec<_> = folders.filter(|path| path.join(file).exists()).collect();
    assert!(versions.contains(&fixtures().join("0.1.0")));
    versions
}

fn first_blob() -> String {
    fs::read_to_string(fixtures().join("0.1.0/sealed.hex")).unwrap()
}

fn cpu_svn(svn: u8, snp: u8, microcode: u8) -> String {
    format!("{svn:02x}000000040000000000{snp:02x}{microcode:02x}00000000")
}

fn measure(image: &Path, field: &str) -> String {
    output(nsgx().args(["measure", "--field", field]).arg(image)).success().trim_end().into()
}

/// The fixtures' chip, with the sealer signed by the fixtures' author.
struct Host(Sandbox);

impl Host {
    fn new() -> Self {
        let sandbox = Sandbox::new();
        fs::create_dir(sandbox.state()).unwrap();
        for file in fs::read_dir(fixtures().join("state")).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), sandbox.state().join(file.file_name())).unwrap();
        }
        fs::copy(built("tests/sealer.sgxs"), sandbox.dir().join("sealer.sgxs")).unwrap();
        let mut sign = std::process::Command::new(built("examples/sign-enclave"));
        sign.current_dir(sandbox.dir()).arg(fixtures().join("enclave-key.pem"));
        output(sign.args(["sealer.sgxs", "sealer.sig"])).success();
        Self(sandbox)
    }

    fn genuine_key(&self) -> PathBuf {
        self.0.state().join("id-key.pem")
    }

    fn own_key(&self) -> PathBuf {
        let key = SigningKey::from_slice(&[1; 48]).unwrap().to_pkcs8_der().unwrap();
        fs::write(self.0.path("own-key"), key.as_bytes()).unwrap();
        self.0.path("own-key")
    }

    /// Signs the monitor in this folder of `target/`.
    fn image(&self, name: &str, monitor: &str, key: &Path, svn: u32) -> PathBuf {
        let mut command = nsgx();
        command.env("NSGX_LIB", built(monitor)).args(["image", "--svn", &svn.to_string()]);
        command.arg("--firmware").arg(built("lib/nsgx/OVMF.fd")).arg("--id-key").arg(key);
        output(command.arg("-o").arg(self.0.path(name))).success();
        self.0.path(name)
    }

    fn boot(&self, image: &Path, tcb: &str) -> Vm {
        Vm(self.0.run(&["--image", &text(image), "--emulator", tcb]).shell())
    }

    fn run_as(&self, image: &Path, cpu_svn: &str) -> Run {
        self.0.run(&["--image", &text(image), "--emulator", NEW_TCB, "--cpusvn", cpu_svn])
    }

    /// Verifies evidence, trusting the sealer and whatever the genuine ID key has signed.
    fn verify(&self, evidence: &str, genuine: &Path, flags: &[&str]) -> Output {
        fs::write(self.0.path("evidence"), evidence).unwrap();
        let mut command = nsgx();
        command.arg("verify").arg(self.0.path("evidence")).args(flags);
        command.args(["--id-key-digest", &measure(genuine, "id-key-digest")]);
        command.args(["--mrenclave", &measure(&built("tests/sealer.sgxs"), "mrenclave")]);
        command.args(["--report-data", &"5e".repeat(64), "--trust-root"]);
        output(command.arg(self.0.state().join("trust-root.pem")))
    }
}

struct Vm(Shell);

impl Vm {
    /// Runs the sealer, which prints a line for each command.
    #[track_caller]
    fn sealer<const N: usize>(&mut self, commands: [&str; N]) -> [String; N] {
        let runner = text(built("fortanix/bin/ftxsgx-runner"));
        let commands = commands.map(|command| format!("'{}'", command.trim_end())).join(" ");
        let output = self.0.sh(&format!("{runner} --signature coresident sealer.sgxs {commands}"));
        let lines: Vec<_> = output.success().lines().map(String::from).collect();
        lines.try_into().unwrap_or_else(|_| panic!("wanted {N} lines: {output}"))
    }

    #[track_caller]
    fn open<const N: usize>(&mut self, blobs: [&str; N]) -> [String; N] {
        let commands = blobs.map(|blob| format!("open:{blob}"));
        self.sealer(commands.each_ref().map(String::as_str))
    }
}

#[test]
fn evidence_and_policies_of_every_version_still_verify() {
    let versions = versions("evidence.bin");
    assert!(versions.contains(&fixtures().join("evidence-2")));
    for version in versions {
        let mut command = nsgx();
        command.current_dir(&version).args(["verify", "evidence.bin", "--policy", "policy.toml"]);
        output(&mut command).failure(1, "This comes from the nsgx emulator");
        output(command.args(["--trust-root", "../state/trust-root.pem"])).success();
    }
}

#[test]
fn an_upgrade_opens_all_that_was_sealed_before_and_nothing_opens_downwards() {
    let host = Host::new();
    let old = host.image("old", "lib/nsgx", &host.genuine_key(), 1);
    let new = host.image("new", "tests/rebuilt", &host.genuine_key(), 2);
    assert_ne!(measure(&old, "launch-digest"), measure(&new, "launch-digest"));

    let mut vm = host.boot(&new, NEW_TCB);
    for version in versions("sealed.hex") {
        let blob = fs::read_to_string(version.join("sealed.hex")).unwrap();
        let name = version.file_name().unwrap().display();
        assert_eq!(vm.open([&blob]), [format!("sealed by {name}")]);
    }
    let [current, only_svn, only_snp, only_microcode, for_the_old, beyond, evidence] = vm.sealer([
        "seal:current",
        &format!("seal:svn:{}", cpu_svn(2, 24, 219)),
        &format!("seal:snp:{}", cpu_svn(1, 25, 200)),
        &format!("seal:microcode:{}", cpu_svn(1, 24, 220)),
        &format!("seal:for the old:{}", cpu_svn(1, 24, 219)),
        &format!("seal:beyond:{}", cpu_svn(3, 24, 219)),
        "evidence",
    ]);
    assert!(current.starts_with(&cpu_svn(2, 25, 220)), "{current}");
    assert_eq!(beyond, TOO_NEW);
    let higher = [&*current, &only_svn, &only_snp, &only_microcode];
    assert_eq!(vm.open(higher), ["current", "svn", "snp", "microcode"]);
    let minimum = ["--min-guest-svn", "2", "--min-tcb", "snp=25,microcode=220"];
    host.verify(&evidence, &old, &minimum).success();
    // Gramine keeps no CPUSVN with its data, and asks for the current one.
    assert_eq!(vm.open([&(cpu_svn(2, 25, 220) + &first_blob()[32..])]), [ANOTHER_KEY]);
    let log = vm.0.finish().boot_log;
    assert!(log.contains(&format!("this VM's CPUSVN is {}", cpu_svn(2, 25, 220))), "{log}");
    let rescued = recover(&host, &new, &current);

    let mut vm = host.boot(&old, OLD_TCB);
    assert_eq!(vm.open([&first_blob(), &for_the_old]), ["sealed by 0.1.0", "for the old"]);
    assert_eq!(vm.open(higher), [TOO_NEW; 4]);
    // This is why verifiers refuse a VM that was booted as an older CPUSVN.
    assert_eq!(vm.open([&rescued]), ["while older"]);
    // Asking for a CPUSVN that it may have gives it another key.
    let relabelled = higher.map(|blob| cpu_svn(1, 24, 219) + &blob[32..]);
    assert_eq!(vm.open(relabelled.each_ref().map(String::as_str)), [ANOTHER_KEY; 4]);
    let [evidence] = vm.sealer(["evidence"]);
    let refused = host.verify(&evidence, &old, &minimum);
    refused.failure(1, "min-guest-svn: found 1");
    refused.failure(1, "min-tcb: found reported TCB bootloader=4,tee=0,snp=24");
    vm.0.finish();
}

/// Boots the `new` image and firmware as the first release's CPUSVN. Returns what it sealed then.
fn recover(host: &Host, new: &Path, sealed_by_new: &str) -> String {
    let old_evidence = text(fixtures().join("0.1.0/evidence.bin"));
    let mut vm = Vm(host.run_as(new, &old_evidence).shell());
    let [sealed, evidence] = vm.sealer(["seal:while older", "evidence"]);
    let as_gramine_asks = sealed[..32].to_owned() + &first_blob()[32..];
    assert_eq!(vm.open([&as_gramine_asks, sealed_by_new]), ["sealed by 0.1.0", TOO_NEW]);
    vm.0.finish();

    assert_eq!(&evidence[16..20], "0200", "the format version");
    let refused = host.verify(&evidence, new, &[]);
    refused.failure(
        1,
        &format!("older-cpusvn: found a VM booted as the older CPUSVN {}", &sealed[..32]),
    );
    let allowing = |evidence: &str, svn: &str, tcb: &str| {
        host.verify(
            evidence,
            new,
            &["--allow-older-cpusvn", "--min-guest-svn", svn, "--min-tcb", tcb],
        )
    };
    allowing(&evidence, "1", "snp=24").success();
    allowing(&evidence, "2", "snp=24").failure(1, "min-guest-svn: found 1 in the CPUSVN");
    allowing(&evidence, "1", "snp=25").failure(1, "min-tcb: found CPUSVN's TCB");
    let relabelled = format!("{}01{}", &evidence[..16], &evidence[18..]);
    host.verify(&relabelled, new, &[]).failure(1, "enclave-signature");
    sealed
}

#[test]
fn a_newer_or_malformed_cpusvn_is_refused() {
    let host = Host::new();
    let image = host.image("image", "lib/nsgx", &host.genuine_key(), 2);
    let run = |cpu_svn: &str| host.run_as(&image, cpu_svn).output(&["true"]);
    let refused = run(&cpu_svn(3, 24, 219));
    refused.failure(125, "--cpusvn has the SVN 3, where the image has 2");
    refused.failure(125, &format!("this VM's CPUSVN is {}", cpu_svn(2, 25, 220)));
    run("12").failure(125, "found 2 hex digits, wanted 32");
}

#[test]
fn the_genuine_image_under_the_hosts_id_key_is_refused_and_opens_nothing() {
    let host = Host::new();
    let genuine = host.image("genuine", "lib/nsgx", &host.genuine_key(), 1);
    let resigned = host.image("resigned", "lib/nsgx", &host.own_key(), 1);
    let mut vm = host.boot(&resigned, OLD_TCB);
    assert_eq!(vm.open([&first_blob()]), [ANOTHER_KEY]);
    let [evidence] = vm.sealer(["evidence"]);
    let refused =
        host.verify(&evidence, &genuine, &["--monitor", &measure(&genuine, "launch-digest")]);
    refused.failure(1, "refused: id-key-digest");
    assert_eq!(refused.stderr.lines().count(), 1, "{refused}");
    vm.0.finish();
}

/// Does what any host can: signs the image's ID key, which is public, with an author key.
fn add_author_key(image: &Path) {
    let author = SigningKey::from_slice(&[2; 48]).unwrap();
    let point = author.verifying_key().to_sec1_point(false);
    let (x, y) = point.as_bytes()[1..].split_at(48);
    let file = IgvmFile::new_from_binary(&fs::read(image).unwrap(), None).unwrap();
    let mut directives = file.directives().to_vec();
    let Some(IgvmDirectiveHeader::SnpIdBlock {
        id_public_key: id,
        author_key_enabled,
        author_key_algorithm,
        author_key_signature,
        author_public_key,
        ..
    }) = directives.last_mut()
    else {
        panic!("a signed image ends with its ID block")
    };
    let id_key = PublicKey { curve: id.curve, x: id.qx, y: id.qy, reserved: [0; 880] };
    let signature: Signature = author.sign(id_key.as_bytes());
    let (r, s) = signature.split_bytes();
    (*author_key_enabled, *author_key_algorithm) = (1, ALGORITHM_P384);
    **author_key_signature = IGVM_VHS_SNP_ID_BLOCK_SIGNATURE {
        r_comp: from_big_endian(&r),
        s_comp: from_big_endian(&s),
    };
    **author_public_key = IGVM_VHS_SNP_ID_BLOCK_PUBLIC_KEY {
        curve: CURVE_P384,
        reserved: 0,
        qx: from_big_endian(x),
        qy: from_big_endian(y),
    };
    let (platforms, initializations) = (file.platforms().into(), file.initializations().into());
    let file = IgvmFile::new(IgvmRevision::V1, platforms, initializations, directives).unwrap();
    let mut bytes = Vec::new();
    file.serialize(&mut bytes).unwrap();
    fs::write(image, bytes).unwrap();
}

#[test]
fn under_the_hosts_author_key_evidence_is_refused_and_no_other_image_gets_the_root() {
    let host = Host::new();
    let genuine = host.image("genuine", "lib/nsgx", &host.genuine_key(), 1);
    let other = host.image("other", "tests/rebuilt", &host.own_key(), 1);
    add_author_key(&genuine);
    add_author_key(&other);

    let mut vm = host.boot(&genuine, OLD_TCB);
    let [blob, evidence] = vm.sealer(["seal:under the author", "evidence"]);
    assert_eq!(vm.open([&blob, &first_blob()]), ["under the author", ANOTHER_KEY]);
    let refused =
        host.verify(&evidence, &genuine, &["--monitor", &measure(&genuine, "launch-digest")]);
    refused.failure(1, "refused: author-key-digest");
    assert_eq!(refused.stderr.lines().count(), 1, "{refused}");
    vm.0.finish();

    let mut vm = host.boot(&other, OLD_TCB);
    assert_eq!(vm.open([&blob]), [ANOTHER_KEY]);
    vm.0.finish();
}
