//! SDKs that no registry has. Each test takes an installed copy from a variable, or is skipped:
//!
//! - `SGX_SDK`: Intel's SDK. `SGX_RUNTIME` is the folder of `libsgx_urts.so.2`,
//!   `libsgx_epid.so.1` and `libsgx_quote_ex.so.1`, if that is not where the loader looks.
//! - `GRAMINE`: the prefix of Gramine, such as `/usr`.
//! - `OCCLUM`: the prefix of Occlum, such as `/opt/occlum`. `OCCLUM_HELLO` is a built instance with
//!   its `hello_world`.

use std::env::var;
use std::fs;
use std::path::Path;

use nsgx_tests::{Sandbox, bash, built, nsgx, output, root, skip, skip_test, text};

/// Each sample, how to run it, and what it prints at its end.
const SAMPLES: [(&str, &str, &str); 7] = [
    ("SampleEnclave", "./app", "SampleEnclave successfully returned"),
    ("SealUnseal", "./app", "Unseal succeeded"),
    ("LocalAttestation", "cd bin && ./app", "Succeed to close Session"),
    ("Switchless", "./app", "**switchless** ECall"),
    ("Cxx11SGXDemo", "./app", "Cxx11DemoEnclave successfully returned"),
    ("SampleAEXNotify", "./app", "SampleAEXNotify successfully returned"),
    // Its second round is with EPID, which fails as on an Intel machine that has only DCAP.
    (
        "RemoteAttestation",
        "LD_LIBRARY_PATH=.:sample_libcrypto:$LD_LIBRARY_PATH ./app || true",
        "Remote attestation success!",
    ),
];
/// Two samples are benchmarks that run for minutes. This changes only their applications' counts.
const SHORTEN: &str = "sed -i 's/REPEATS 500000/REPEATS 2000/' Switchless/App/App.cpp
    sed -i 's/(t2 - t1) < 60/(t2 - t1) < 2/' SampleAEXNotify/App/App.cpp";
const FEATURES: &str =
    "exception_handlers cpp_exceptions threads edmm protected_files verifier aes_ni";

/// Verifies a quote from this sandbox's emulated chip, for an enclave's file and this report data.
#[track_caller]
fn verify(sandbox: &Sandbox, monitor: &str, quote: &str, enclave: &str, report_data: &str) {
    let run = |arguments: &[&str]| output(nsgx().current_dir(sandbox.dir()).args(arguments));
    let claims = run(&["inspect", "--json", quote]);
    let claims: serde_json::Value = serde_json::from_str(claims.success()).unwrap();
    let options = [
        format!("--monitor={monitor}"),
        format!("--id-key-digest={}", claims["snp"]["id_key_digest"].as_str().unwrap()),
        format!("--mrenclave={}", run(&["measure", enclave]).success().trim()),
        format!("--report-data={report_data}"),
        format!("--trust-root={}", text(sandbox.state().join("trust-root.pem"))),
    ];
    run(&[&["verify", quote][..], &options.each_ref().map(String::as_str)].concat()).success();
}

#[test]
fn intels_sdk_runs_stock_and_patched() {
    let Ok(sdk) = var("SGX_SDK") else { return skip_test("SGX_SDK is not set") };
    let sandbox = Sandbox::new();
    let folder = sandbox.dir();
    output(nsgx().args(["sdk", "patch", &sdk, "-o"]).arg(folder.join("sdk"))).success();

    // Both builds are made in one folder, since debugging information can hold its path.
    let (checkout, quote) = (text(root()), text(built("lib/nsgx/sdk")));
    let samples = SAMPLES.map(|(name, ..)| name).join(" ");
    for (kind, sdk, options) in
        [("stock", &*sdk, format!("QUOTE_DIR='{quote}'")), ("patched", "sdk", String::new())]
    {
        let script = format!(
            "source '{sdk}/environment'; mkdir build; cd build
            for sample in {samples}; do cp -r \"$SGX_SDK/SampleCode/$sample\" .; done
            {SHORTEN}
            cp -r '{checkout}/examples/c-identity' '{checkout}/tests/sdk/intel' .
            ls | xargs -P2 -n1 make {options} CHECKOUT='{checkout}' -sC
            cd ..; mv build {kind}"
        );
        bash(&folder, &script).success();
    }
    let enclaves = bash(&folder.join("stock"), "find . -name '*.signed.so'");
    assert!(enclaves.success().lines().count() > SAMPLES.len());
    for enclave in enclaves.success().lines() {
        let measure = |kind| output(nsgx().arg("measure").arg(folder.join(kind).join(enclave)));
        assert_eq!(measure("stock").success(), measure("patched").success(), "{enclave}");
    }

    let mut options =
        vec!["--cpus=2".to_owned(), "--timeout".into(), "3000".into(), format!("--mount={sdk}:ro")];
    if let Ok(runtime) = var("SGX_RUNTIME") {
        options
            .extend([format!("--mount={runtime}:ro"), format!("--env=LD_LIBRARY_PATH={runtime}")]);
    }
    let mut vm = sandbox.run(&options.iter().map(String::as_str).collect::<Vec<_>>()).shell();
    let nonce = "5a".repeat(32);
    let (identity, features) =
        (format!("./app {nonce} && ./app {nonce}"), format!("./app {FEATURES}"));
    let ours = [("c-identity", &*identity, "wrote public.key"), ("intel", &features, "ok aes_ni")];
    for (project, command, last_words) in SAMPLES.into_iter().chain(ours) {
        for kind in ["stock", "patched"] {
            let count = "cat /sys/kernel/nsgx/ioctl_entries";
            let before = vm.sh(count).stdout;
            let result = vm.sh(&format!("cd {kind}/{project} && {command}"));
            assert!(result.success().contains(last_words), "{kind} {project}: {result}");
            assert_eq!(vm.sh(count).stdout != before, kind == "patched", "{kind} {project}");
        }
    }
    vm.sh("(cd stock/intel; ./app threads) & cd patched/intel; ./app threads && wait $!").success();
    let debugged = vm.sh(
        "cd patched/intel && ../../sdk/bin/sgx-gdb -batch -ex 'set breakpoint pending on' \
         -ex 'break debugged' -ex run -ex bt -ex 'set var answer = 42' -ex continue --args ./app debugger",
    );
    for seen in ["debugged (answer=41)", " in main ", "ok debugger"] {
        assert!(debugged.success().contains(seen), "{seen}: {debugged}");
    }

    let monitor = vm.finish().stats["launch_digest"].as_str().unwrap().to_owned();
    for at in ["stock/c-identity", "patched/c-identity"] {
        let key = bash(&folder.join(at), "sha256sum public.key");
        let (quote, enclave) = (format!("{at}/quote.bin"), format!("{at}/enclave.signed.so"));
        verify(&sandbox, &monitor, &quote, &enclave, &format!("{}{nonce}", &key.success()[..64]));
    }
}

#[test]
fn gramine_runs_python_and_redis_with_and_without_edmm() {
    let Ok(prefix) = var("GRAMINE") else { return skip_test("GRAMINE is not set") };
    let sandbox = Sandbox::new();
    let folder = sandbox.dir();
    let has_redis = Path::new("/usr/bin/redis-server").exists();
    if !has_redis {
        skip("Redis in Gramine", "redis-server is not installed");
    }
    let (ours, programs) = (
        text(root().join("tests/sdk/gramine")),
        if has_redis { "python3 redis-server" } else { "python3" },
    );
    let script = format!(
        "source '{ours}/environment.sh'
        cp '{ours}'/* .; openssl genrsa -3 -out key.pem 3072
        for program in {programs}; do for edmm in false true; do
            name=$program-$edmm.manifest
            gramine-manifest -Dprogram=/usr/bin/$program -Dedmm=$edmm program.manifest.template $name
            gramine-sgx-sign --key key.pem --manifest $name --output $name.sgx
        done; done"
    );
    bash(&folder, &script).success();

    let mount = format!("--mount={prefix}:ro");
    // Its CPUID page has AVX-512 with AMD's offsets.
    let options = ["--cpus=2", "--emulator=cpu=turin", "--epc=272M", "--timeout", "3000", &mount];
    let mut vm = sandbox.run(&options).shell();
    for edmm in [false, true] {
        let gramine = |program: &str| format!("'{prefix}/bin/gramine-sgx' {program}-{edmm}");
        let python = vm.sh(&format!("{} -I -S attest.py", gramine("python3")));
        assert!(python.stderr.contains("warning: "), "Gramine's warnings are off: {python}");
        assert!(!python.stderr.contains("Invariant TSC"), "{python}");
        let quote = python.success().strip_prefix("a thread ran\n").unwrap();
        fs::write(folder.join(format!("{edmm}.hex")), quote).unwrap();
        if has_redis {
            let redis = vm.sh(&format!(
                "{} --save '' --bind 127.0.0.1 >/tmp/log-{edmm} &
                until grep -q 'Ready to accept' /tmp/log-{edmm}; do kill -0 $! || exit; sleep 2; done
                redis-cli set key value; redis-cli get key; redis-cli shutdown; wait $!",
                gramine("redis-server")
            ));
            assert_eq!(redis.success(), "OK\nvalue\n");
        }
        let augmented = vm.sh("cat /sys/kernel/nsgx/pages_augmented");
        assert_eq!(augmented.success() != "0\n", edmm);
    }
    let monitor = vm.finish().stats["launch_digest"].as_str().unwrap().to_owned();
    for edmm in [false, true] {
        verify(&sandbox, &monitor, &format!("{edmm}.hex"), &format!("python3-{edmm}.sig"), "5a");
    }
}

#[test]
fn occlum_runs_its_hello_world() {
    let (Ok(prefix), Ok(instance)) = (var("OCCLUM"), var("OCCLUM_HELLO")) else {
        return skip_test("OCCLUM and OCCLUM_HELLO are not both set");
    };
    let sandbox = Sandbox::new();
    // What an earlier run left in `run` is sealed to another chip.
    bash(&sandbox.dir(), &format!("cp -a '{instance}/.' .; find run -type f -delete")).success();
    let run = sandbox.run(&["--cpus=2", &format!("--mount={prefix}:ro")]);
    let ended = run.output(&[&format!("{prefix}/build/bin/occlum"), "run", "/bin/hello_world"]);
    assert_eq!(ended.success(), "Hello World\n");
    assert!(ended.stats["driver"]["eexits"].as_u64().unwrap() > 0, "it ran in simulation");
}
