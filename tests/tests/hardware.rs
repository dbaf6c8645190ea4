//! `nsgx run --platform snp`, with a script in QEMU's place, and the first test for a real host.

use std::fs;
use std::process::Command;

use nsgx_tests::{Output, Sandbox, built, nsgx, on_hardware, output, root, text, write_script};
use serde_json::Value;

/// Runs `nsgx run --platform snp` with this script as QEMU. It starts in the run's folder.
fn launch(sandbox: &Sandbox, script: &str, options: &[&str]) -> Output {
    let qemu = text(sandbox.path("it's qemu"));
    write_script(&qemu, &format!("#!/bin/sh\nKEEP='{}'\n{script}\n", sandbox.dir().display()));
    sandbox.run(&[&["--platform", "snp", "--qemu", &qemu], options].concat()).output(&["true"])
}

const RECORD: &str = r#"printf '%s\n' "$@" >"$KEEP/arguments"; cp image.igvm "$KEEP" || true"#;

fn arguments(sandbox: &Sandbox) -> String {
    fs::read_to_string(sandbox.dir().join("arguments")).unwrap()
}

fn inspect(sandbox: &Sandbox, image: &str) -> Value {
    let path = sandbox.dir().join(image);
    output(nsgx().args(["inspect", "--json"]).arg(path)).success().parse().unwrap()
}

#[test]
fn qemu_gets_what_a_host_with_planes_needs_and_an_unsigned_image() {
    let sandbox = Sandbox::new();
    let ended = launch(&sandbox, RECORD, &["--cpus", "3", "--memory", "1G", "--host-data", "fbff"]);
    ended.failure(125, "crashed or powered off");
    let arguments = arguments(&sandbox);
    for wanted in [
        ",confidential-guest-support=snp,igvm-cfg=igvm,memory-backend=ram,",
        ",kernel-irqchip=split,device-plane=1\n",
        "-accel\nkvm\n-cpu\nEPYC-v4,umip=on,invtsc=on\n-smp\n3,sockets=1,cores=3,threads=1\n-m\n1024M\n",
        "memory-backend-memfd,id=ram,size=1024M,share=on",
        "sev-snp-guest,id=snp,cbitpos=51,reduced-phys-bits=1,policy=0x30000,",
        ",host-data=+/8AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=\n",
        "igvm-cfg,id=igvm,file=image.igvm\n-d\nguest_errors\n-no-reboot\n",
        "-kernel\n",
    ] {
        assert!(arguments.contains(wanted), "{wanted} is not in {arguments}");
    }
    assert!(!arguments.contains("-bios") && !ended.stderr.contains("emulator"), "{ended}");
    let image = inspect(&sandbox, "image.igvm");
    assert_eq!(image["id_block"], Value::Null);
    assert_eq!(ended.stats["platform"], "snp");
    assert_eq!(ended.stats["launch_digest"], image["launch_digest"]);
}

#[test]
fn an_image_that_was_signed_elsewhere_keeps_its_signature_and_sets_the_policy() {
    let sandbox = Sandbox::new();
    let signed = text(sandbox.dir().join("signed"));
    let mut image = nsgx();
    image.args(["image", "--guest-policy", "130000", "--svn", "4", "-o", &signed, "--id-key"]);
    output(image.arg(root().join("tests/fixtures/state/id-key.pem"))).success();
    launch(&sandbox, RECORD, &["--image", &signed]);
    assert!(arguments(&sandbox).contains(",policy=0x130000,"));
    let launched = inspect(&sandbox, "image.igvm");
    assert_eq!(launched["id_block"]["guest_svn"], 4);
    assert_eq!(launched["id_block"], inspect(&sandbox, "signed")["id_block"]);
}

#[test]
fn the_printed_command_is_the_one_that_would_run() {
    let sandbox = Sandbox::new();
    let printed = launch(&sandbox, RECORD, &["--net", "--print-command"]);
    assert!(!sandbox.dir().join("arguments").exists(), "it started QEMU");
    output(Command::new("sh").args(["-c", printed.success()])).success();
    let by_hand = arguments(&sandbox);
    fs::remove_file(sandbox.dir().join("arguments")).unwrap();
    launch(&sandbox, RECORD, &["--net"]);
    assert_eq!(by_hand, arguments(&sandbox));
}

#[test]
fn a_failed_launch_is_explained_and_qemus_words_are_in_the_boot_log() {
    let sandbox = Sandbox::new();
    let terminated = |set, code| {
        let words = format!("Guest crashedSEV termination (reason set: {set} code: {code})");
        launch(&sandbox, &format!("printf '{words}' >&2"), &[])
    };
    terminated(5, 3)
        .failure(125, "lacks a feature that the monitor needs (reason set 5, code 0x3)");
    terminated(1, 3).failure(125, "asked the host to end the VM (reason set 1, code 0x3)");
    let failed = launch(&sandbox, "echo first >&2; echo SNP_LAUNCH_START ret=-5 >&2; exit 1", &[]);
    failed.failure(125, "QEMU failed (exit status: 1): SNP_LAUNCH_START ret=-5");
    failed.failure(125, "never falls back");
    assert!(failed.boot_log.contains("first"), "{failed}");

    launch(&sandbox, "", &["--emulator", "psp=busy"]).failure(125, "does not go with");
    launch(&sandbox, "", &["--host-data", "xy"]).failure(125, "wanted a hex digit");
    launch(&sandbox, "", &["--image", "/bin/true"]).failure(125, "not an IGVM file");
    sandbox.run(&["--qemu", "/etc/passwd"]).output(&["true"]).failure(125, "not an executable");
}

/// On hardware this checks the predicted digest and the PSP's keys, and asks AMD for certificates.
#[test]
fn an_unsigned_image_attests_and_seals_for_any_vcpu_count_but_only_one_host_data() {
    let sandbox = Sandbox::on_any_platform();
    let here = |command: &mut Command| output(command.current_dir(sandbox.dir()));
    fs::copy(built("tests/sealer.sgxs"), sandbox.dir().join("sealer.sgxs")).unwrap();
    let mut sign = Command::new(built("examples/sign-enclave"));
    sign.arg(root().join("tests/fixtures/enclave-key.pem"));
    here(sign.args(["sealer.sgxs", "sealer.sig"])).success();
    here(nsgx().args(["image", "-o", "image"])).success();
    let measure = |file| here(nsgx().args(["measure", file])).success().trim_end().to_owned();

    let runner = text(built("fortanix/bin/ftxsgx-runner"));
    let boot = |cpus: &str, host_data: &str, command: &str| {
        let run = sandbox.run(&["--image", "image", "--cpus", cpus, "--host-data", host_data]);
        let ended =
            run.output(&[&runner, "--signature", "coresident", "sealer.sgxs", "evidence", command]);
        // The slice timer outlives the enclave, and then takes the vCPU from Linux.
        let forced = ended.stats["emulator"]["vmpl1.forced_entries"].as_u64();
        assert!(on_hardware() || forced > Some(0), "{ended}");
        let (evidence, answer) = ended.success().split_once('\n').unwrap();
        fs::write(sandbox.dir().join("evidence"), evidence).unwrap();
        let mut verify = nsgx();
        verify.args(["verify", "evidence", "--any-report-data", "--host-data", host_data]);
        verify.args(["--monitor", &measure("image"), "--mrenclave", &measure("sealer.sgxs")]);
        match on_hardware() {
            true => verify.arg("--fetch"),
            false => verify.arg("--trust-root").arg(sandbox.state().join("trust-root.pem")),
        };
        here(&mut verify).success();
        answer.trim_end().to_owned()
    };
    let (ours, theirs) = ("a1".repeat(32), "b2".repeat(32));
    let open = format!("open:{}", boot("1", &ours, "seal:the secret"));
    assert_eq!(boot("2", &ours, &open), "the secret");
    assert_eq!(boot("1", &theirs, &open), "failed: another key");
}
