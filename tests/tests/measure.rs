//! What a relying party can compute by itself from real builds. No guest boots here.

use std::fs;
use std::path::Path;
use std::process::Command;

use nsgx_tests::{Output, Sandbox, built, nsgx, output, root};

/// Runs a script in which `nsgx` is the command under test.
fn sh(folder: &Path, script: &str) -> Output {
    let mut command = Command::new("sh");
    command.current_dir(folder).env("UNDER_TEST", nsgx().get_program());
    command.env("CHECKOUT", root()).env("TARGET", built(""));
    output(command.args(["-ec", &format!("nsgx() {{ \"$UNDER_TEST\" \"$@\"; }}\n{script}")]))
}

#[test]
fn a_clean_build_in_another_folder_gives_the_same_image() {
    // Outside the checkout, whose cargo configuration would otherwise apply twice.
    let folder = tempfile::tempdir().unwrap();
    let sh = |script| sh(folder.path(), script).success().to_owned();
    sh(r#"mkdir copy
          tar -C "$CHECKOUT" --exclude=./target --exclude=./.git -cf source.tar .
          tar -C copy -mxf source.tar
          ln -s "${CARGO_HOME:-$HOME/.cargo}" another-cargo-home
          CARGO_HOME=$PWD/another-cargo-home TZ=Asia/Tokyo copy/scripts/build.sh monitor
          NSGX_LIB=copy/target/lib/nsgx nsgx image --firmware "$TARGET/lib/nsgx/OVMF.fd" -o there
          nsgx image -o here"#);
    assert_eq!(sh("nsgx measure there"), sh("nsgx measure here"));
    sh("cmp there here");

    let inspected: serde_json::Value = sh("nsgx inspect --json here").parse().unwrap();
    let inputs = &inspected["build_inputs"];
    assert_eq!(inputs["rustc"], sh("cd copy; rustc --version")["rustc ".len()..].trim_end());
    assert_eq!(inputs["firmware-sha256"], sh(r#"sha256sum <"$TARGET/lib/nsgx/OVMF.fd""#)[..64]);
}

#[test]
fn an_image_is_written_whole_or_not_at_all() {
    let sandbox = Sandbox::new();
    let sh = |script| sh(&sandbox.dir(), script);
    sh("echo old >image; chmod 640 image; ln -s image link").success();
    // The limit on a file's size stands in for a full disk.
    sh("trap '' XFSZ; ulimit -f 8; nsgx image -o link").failure(2, "can't write link");
    assert_eq!(sh("cat image; ls -A").success(), "old\nimage\nlink\n");
    let written = sh("nsgx image -o link; nsgx image -o - | cmp - image; stat -c '%a %F' *");
    assert_eq!(written.success(), "640 regular file\n777 symbolic link\n");
}

#[test]
fn openssl_can_sign_an_image_in_the_place_of_an_hsm() {
    let sandbox = Sandbox::new();
    let sh = |script| sh(&sandbox.dir(), script);
    sh("openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-384 -out key.pem
        openssl pkey -pubout -in key.pem -out public.pem
        nsgx image --svn 3 --emit-id-block -o block
        openssl dgst -sha384 -sign key.pem -out signature block
        nsgx image --svn 3 --id-signature signature --id-public-key public.pem -o signed
        nsgx image -o unsigned")
    .success();
    let digest = sh("nsgx measure unsigned").success().trim_end().to_owned();
    let inspected: serde_json::Value = sh("nsgx inspect --json signed").success().parse().unwrap();
    let block = &inspected["id_block"];
    assert_eq!([&inspected["launch_digest"], &block["signed_digest"]], [&*digest; 2]);
    assert_eq!(block["guest_svn"], 3);
    let key = sh("nsgx measure public.pem");
    assert_eq!(sh("nsgx measure --field id-key-digest signed").success(), key.success());

    sh("nsgx measure --field id-key-digest unsigned").failure(2, "not signed");
    sh("nsgx measure key.pem").failure(2, "openssl pkey -pubout");
    sh("nsgx image --svn 4 --id-signature signature --id-public-key public.pem -o signed")
        .failure(2, "same options");
    assert_eq!(sh("nsgx measure signed").success().trim_end(), digest, "it is left as it was");
}

#[test]
fn the_digest_of_a_launch_with_debug_swap_is_predicted_and_can_be_signed() {
    let sandbox = Sandbox::new();
    let sh = |script| sh(&sandbox.dir(), script).success().trim_end().to_owned();
    sh(r#"cp "$CHECKOUT/tests/fixtures/state/id-key.pem" key; nsgx image -o plain
        nsgx image --id-key key -o signed; nsgx image --id-key key --debug-swap -o swapping"#);
    let predicted = sh("nsgx measure --field debug-swap-digest plain");
    assert_ne!(predicted, sh("nsgx measure plain"));
    assert_eq!(predicted, sh("nsgx measure swapping"));

    // The PSP has measured the launch by the time that the monitor misses this feature.
    let launch = |image| {
        let host = ["--emulator", "sev-status=debug-swap", "--emulator", "hide=nx"];
        sandbox.run(&[&host[..], &["--image", image]].concat()).output(&["true"])
    };
    for image in ["plain", "swapping"] {
        let ended = launch(image);
        ended.failure(125, "lacks a feature");
        assert_eq!(ended.stats["launch_digest"], predicted);
    }
    launch("signed").failure(125, "digest");
}

#[test]
fn an_image_is_never_written_over_its_id_key() {
    let sandbox = Sandbox::new();
    let sh = |script| sh(&sandbox.dir(), script);
    sh(r#"cp "$CHECKOUT/tests/fixtures/state/id-key.pem" key; ln -s key link"#).success();
    sh("nsgx image --id-key key -o ./key").failure(2, "would destroy the input key");
    sh("nsgx image --id-key key -o link").failure(2, "would destroy the input key");
    sh(r#"cmp "$CHECKOUT/tests/fixtures/state/id-key.pem" key"#).success();
    sh("nsgx image --id-key key -o image; nsgx image --id-key key -o image").success();
}

#[test]
fn an_enclave_measures_the_same_in_each_of_its_forms() {
    let sandbox = Sandbox::new();
    let sh = |script: &str| sh(&sandbox.dir(), script);
    // The signing tool prints what the `sgxs` crate computes.
    let signed = sh(r#"cp "$TARGET/tests/sealer.sgxs" "$CHECKOUT/tests/fixtures/enclave-key.pem" .
        openssl pkey -pubout -in enclave-key.pem -out public.pem
        "$TARGET/examples/sign-enclave" enclave-key.pem sealer.sgxs sealer.sig"#);

    // The note that Intel's sgx_sign fills: its name, then metadata with the SIGSTRUCT at byte 64.
    let mut sigstruct = fs::read(sandbox.dir().join("sealer.sig")).unwrap();
    let header = [13_u32, 0x5000, 1].map(u32::to_le_bytes).concat();
    let magic = 0x86a8_0294_635d_0e4c_u64.to_le_bytes();
    let note = [&header, &b"sgx_metadata\0"[..], &magic, &[0; 56], &sigstruct].concat();
    fs::write(sandbox.dir().join("note"), note).unwrap();
    sh("objcopy --add-section .note.sgxmeta=note /bin/true enclave.signed.so").success();

    fs::write(sandbox.dir().join("info"), [&[0; 152][..], &sigstruct, &[0xec; 8]].concat())
        .unwrap();
    sh("objcopy --add-section .oeinfo=info /bin/true oe.signed").success();

    for file in ["sealer.sgxs", "sealer.sig", "enclave.signed.so", "oe.signed", "- <sealer.sgxs"] {
        assert_eq!(sh(&format!("nsgx measure {file}")).success(), signed.success(), "{file}");
    }
    // The key that signed the enclave in the fixtures' evidence, as the monitor hashed it.
    let evidence = sh(r#"nsgx inspect --json "$CHECKOUT/tests/fixtures/0.1.0/evidence.bin""#);
    let evidence: serde_json::Value = evidence.success().parse().unwrap();
    for file in ["public.pem", "sealer.sig", "enclave.signed.so"] {
        let mrsigner = sh(&format!("nsgx measure --field mrsigner {file}"));
        assert_eq!(evidence["enclave"]["mrsigner"], mrsigner.success().trim_end(), "{file}");
    }

    sigstruct[960] ^= 1;
    fs::write(sandbox.dir().join("damaged.sig"), sigstruct).unwrap();
    sh("nsgx measure damaged.sig").failure(2, "signature does not fit");
    sh("nsgx measure --field mrsigner sealer.sgxs").failure(2, "its .sig file");
    sh("nsgx measure /bin/true").failure(2, "without Intel's SGX metadata");
}
