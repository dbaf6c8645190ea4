//! What nsgx gives to SDKs, tried with programs of our own and Fortanix's tools.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nsgx_tests::{Output, Sandbox, bash, built, nsgx, output, root, skip, text};

/// Makes `sdk` and its runtime, `runtime`.
fn make_up_sdk(folder: &Path, version: &str) {
    let mut install = Command::new(root().join("tests/sdk/made-up/install.sh"));
    output(install.args([folder.join("sdk"), folder.join("runtime")]).arg(version)).success();
}

fn patch(folder: &Path, sdk: &str, to: &str) -> Output {
    output(nsgx().current_dir(folder).args(["sdk", "patch", sdk, "-o", to]))
}

/// Every name, link, mode and content under a folder.
fn snapshot(folder: &Path) -> String {
    let script = "find . -printf '%p %l %m\\n' | sort; find . -type f -exec cksum {} + | sort";
    bash(folder, script).success().into()
}

#[test]
fn a_patched_sdk_stands_alone_and_the_original_is_untouched() {
    let sandbox = Sandbox::new();
    let folder = sandbox.dir();
    make_up_sdk(&folder, "2.26.100.0");
    let before = snapshot(&folder.join("sdk"));
    assert!(patch(&folder, "sdk", "new/patched/").success().contains("2.26.100.0"));
    assert_eq!(snapshot(&folder.join("sdk")), before);

    let (original, patched) = (text(folder.join("sdk")), folder.join("new/patched"));
    let build_id = |sdk: &str| {
        let compile = "cc -g -shared -fPIC -Wl,--build-id -I$SGX_SDK/include -o id.so id.c";
        let source =
            "printf '#include <sgx_urts.h>\\nint f(void) { return made_up_enter(); }' >id.c";
        let script = format!("source {sdk}/environment; {source}; {compile} -O2; readelf -n id.so");
        bash(&folder, &script).success().to_owned()
    };
    assert_eq!(build_id("sdk"), build_id("new/patched"));

    fs::remove_dir_all(&original).unwrap();
    let leftovers = format!(
        "grep -rlF --exclude-dir=nsgx-compilers {original} . || true; find . -xtype l; ls -A .."
    );
    assert_eq!(bash(&patched, &leftovers).success(), "patched\n");
    assert_ne!(patched.join("bin/sgx-gdb").metadata().unwrap().permissions().mode() & 0o100, 0);
    let stub = "cmp lib64/libsgx_urts.so.2 lib64/libsgx_urts_stock.so";
    let build = "set -u; source environment; make -sC SampleCode EXTRA=-DQUOTE LIBS=-lsgx_dcap_ql";
    let found = bash(&patched, &format!("{stub}; {build}; ldd SampleCode/app"));
    assert!(found.success().contains("patched/sdk_libs/libsgx_dcap_ql.so.1"), "{found}");
}

#[test]
fn what_cannot_be_patched_is_refused_and_nothing_is_made() {
    let sandbox = Sandbox::new();
    let folder = sandbox.dir();
    make_up_sdk(&folder, "2.26.100.0");
    patch(&folder, "sdk", "patched").success();
    let refused = |sdk, to, why: &str| {
        let before = snapshot(&folder);
        patch(&folder, sdk, to).failure(1, why);
        assert_eq!(snapshot(&folder), before, "{why}");
    };
    refused("missing", "new", "cannot read missing");
    refused("runtime", "new", "not an installed Intel SGX SDK");
    refused("patched", "new", "patched already");
    refused("sdk", "patched", "not an empty folder");
    refused("sdk", "sdk", "inside the SDK");
    refused("sdk", "runtime/../sdk/lib64/new", "inside the SDK");
    refused("sdk", "a space", "without spaces");
    bash(&folder, "mkfifo sdk/include/pipe").success();
    refused("sdk", "new", "neither a file nor a folder");
    for version in ["2.9.101.2", "2.30.100.1", "3.26", "soon"] {
        fs::write(folder.join("sdk/pkgconfig/libsgx_urts.pc"), format!("Version: {version}\n"))
            .unwrap();
        refused("sdk", "new", &format!("is Intel SGX SDK {version}, and"));
    }
}

#[test]
fn programs_enter_by_ioctl_and_get_quotes_that_verify() {
    let sandbox = Sandbox::new();
    let folder = sandbox.dir();
    make_up_sdk(&folder, "2.26.100.0");
    patch(&folder, "sdk", "patched").success();
    bash(&folder, "source sdk/environment; make -sC sdk/SampleCode").success();
    let with_quote = "make -sBC patched/SampleCode EXTRA=-DQUOTE LIBS=-lsgx_dcap_ql";
    bash(&folder, &format!("source patched/environment; {with_quote}")).success();

    let runtime = format!("LD_LIBRARY_PATH={}/runtime", folder.display());
    let mut vm = sandbox.run(&["--env", &runtime]).shell();
    let mut ioctls = |command: &str, printed: &str| {
        let count = "cat /sys/kernel/nsgx/ioctl_entries";
        let script = format!("a=$({count}); {command} >&2; echo $(($({count}) - a))");
        let result = vm.sh(&script);
        assert_eq!(result.stderr, printed, "{command}");
        result.success().trim().parse::<u32>().unwrap()
    };
    assert_eq!(ioctls("sdk/SampleCode/app", "vector 13\n"), 0);
    assert_eq!(ioctls("patched/SampleCode/app", "vector 13\nquote library 0\n"), 1);
    assert_eq!(ioctls("LD_PRELOAD=libnsgx_entry.so sdk/SampleCode/app", "vector 13\n"), 1);

    let checks = text(built("tests/guest/checks"));
    print!("{}", vm.sh(&format!("'{checks}' sdk:: && cp /tmp/quote.bin .")).success());
    if vm.sh("grep -qw sha_ni /proc/cpuinfo").status == 0 {
        vm.sh(&format!("'{checks}' sha_ni::")).success();
    } else {
        skip("SHA-NI in an enclave", "this QEMU does not have it; version 10 does");
    }
    let monitor = vm.finish().stats["launch_digest"].as_str().unwrap().to_owned();

    let party = RelyingParty::new(&sandbox, &monitor);
    party.trusts_evidence_only_under_a_policy();
    party.passes_other_quotes_to_intel();
    party.uses_the_c_interface();
    party.works_on_musl_and_old_glibc();
}

const TRUSTED: &str = "error 0 result 0 expired 0 supplement 3\n";

/// `tests/sdk/verify.c` on the host, beside the guest's `quote.bin`.
struct RelyingParty {
    folder: PathBuf,
    /// The lines that name the monitor and its signer.
    policy: String,
    mrenclave: String,
}

impl RelyingParty {
    fn new(sandbox: &Sandbox, monitor: &str) -> Self {
        let folder = sandbox.dir();
        let (sdk, source) = (text(built("lib/nsgx/sdk")), text(root().join("tests/sdk/verify.c")));
        let cc = format!("cc -Wall -Wextra -Werror -I'{sdk}/include' '{source}'");
        let script = format!(
            "{cc} -o verify -L'{sdk}/lib' -Wl,-rpath,'{sdk}/lib' -lsgx_dcap_quoteverify -lnsgx_verify
             {cc} -o intel.so -DINTEL -shared -fPIC -Wl,-soname,libsgx_dcap_quoteverify.so.1"
        );
        bash(&folder, &script).success();
        fs::copy(sandbox.state().join("trust-root.pem"), folder.join("root.pem")).unwrap();
        let claims = output(nsgx().current_dir(&folder).args(["inspect", "--json", "quote.bin"]));
        let claims: serde_json::Value = serde_json::from_str(claims.success()).unwrap();
        let key = &claims["snp"]["id_key_digest"];
        let policy = format!("version = 1\nmonitor = \"{monitor}\"\nid-key-digest = {key}\n");
        let mrenclave = claims["enclave"]["mrenclave"].as_str().unwrap().into();
        Self { folder, policy, mrenclave }
    }

    fn run(&self, policy: &str, variables: &str, arguments: &str) -> Output {
        fs::write(self.folder.join("policy.toml"), policy).unwrap();
        let usual =
            "NSGX_POLICY=policy.toml NSGX_TRUST_ROOT=root.pem NSGX_INTEL_QUOTEVERIFY=./none";
        bash(&self.folder, &format!("{usual} {variables} ./verify {arguments}"))
    }

    #[track_caller]
    fn refuses(&self, policy: &str, variables: &str, arguments: &str, error: &str, why: &str) {
        let result = self.run(policy, variables, arguments);
        let wanted = format!("error {error} result a006 expired 1 supplement 0\n");
        assert!(result.success() == wanted && result.stderr.contains(why), "{result}");
    }

    fn trusts_evidence_only_under_a_policy(&self) {
        let (policy, zeros) = (&self.policy, "00".repeat(32));
        let named = format!("{policy}mrenclave = \"{}\"", self.mrenclave);
        for call in ["sgx quote.bin", "tee quote.bin"] {
            assert_eq!(self.run(policy, "", call).success(), TRUSTED);
            assert_eq!(self.run(&named, "", call).success(), TRUSTED);
            self.refuses(policy, "NSGX_POLICY=missing", call, "e067", "NSGX_POLICY");
            self.refuses("version = 1", "", call, "e067", "no monitor is named");
            self.refuses("", "", call, "e067", "is empty");
            self.refuses(policy, "NSGX_CERTS=root.pem:verify", call, "e067", "NSGX_CERTS");
            self.refuses(policy, "NSGX_TRUST_ROOT=", call, "e026", "trust-root");
            let other_monitor = format!("version = 1\nmonitor = \"{}\"", "5a".repeat(48));
            self.refuses(&other_monitor, "", call, "e026", "monitor: found");
            for key in ["mrenclave", "report-data"] {
                self.refuses(&format!("{policy}{key} = \"{zeros}\""), "", call, "e026", key);
            }
        }
        self.refuses(policy, "", "sgx quote.bin 1000", "e026", "certificate");
        self.refuses(policy, "", "qve quote.bin", "e03e", "");

        let quote = fs::read(self.folder.join("quote.bin")).unwrap();
        let mut changed = quote.clone();
        changed[112] ^= 1;
        fs::write(self.folder.join("changed.bin"), changed).unwrap();
        self.refuses(policy, "", "sgx changed.bin", "e026", "enclave-signature");
        fs::write(self.folder.join("short.bin"), &quote[..1000]).unwrap();
        self.refuses(policy, "", "sgx short.bin", "e01d", "cut short");
    }

    /// Images bring a C library of their own.
    fn works_on_musl_and_old_glibc(&self) {
        let (sdk, source) = (text(built("lib/nsgx/sdk")), text(root().join("tests/sdk/verify.c")));
        let old = root().join("target/tools/old-glibc/x86_64-conda-linux-gnu/sysroot");
        let mut kinds = vec![(
            "musl-gcc".to_owned(),
            String::new(),
            "/lib/ld-musl-x86_64.so.1 --list".to_owned(),
        )];
        if old.exists() {
            let (old, loader) = (text(&old), text(old.join("lib64/ld-linux-x86-64.so.2")));
            kinds.push((
                format!("cc --sysroot='{old}' -B'{old}/usr/lib64' -L'{old}/usr/lib64' -Wl,-I,'{loader}',--allow-shlib-undefined,--no-as-needed -ldl -lpthread"),
                format!("LD_LIBRARY_PATH='{old}/lib64'"),
                format!("LD_PRELOAD=libdl.so.2:libpthread.so.0 LD_BIND_NOW=1 LD_WARN=1 LD_TRACE_LOADED_OBJECTS=1 '{loader}'"),
            ));
        } else {
            skip("the libraries on glibc 2.17", "micromamba is not installed");
        }
        for (cc, path, list) in kinds {
            let script = format!(
                r#"{cc} -I'{sdk}/include' '{source}' -o verify -L'{sdk}/lib' -Wl,-rpath,'{sdk}/lib' -lsgx_dcap_quoteverify -lnsgx_verify
                for library in '{sdk}'/lib/{{*.so.1,libdcap_quoteprov.so}}; do {path} {list} "$library"; done"#
            );
            let built = bash(&self.folder, &script);
            assert!(built.status == 0 && built.stderr.is_empty(), "{built}");
            assert_eq!(self.run(&self.policy, &path, "sgx quote.bin").success(), TRUSTED, "{cc}");
            self.refuses(&self.policy, &path, "sgx short.bin", "e01d", "cut short");
        }
    }

    fn passes_other_quotes_to_intel(&self) {
        let (policy, intel) = (&self.policy, "NSGX_INTEL_QUOTEVERIFY=./intel.so");
        fs::write(self.folder.join("intel.bin"), [&[3, 0, 2][..], &[0; 997]].concat()).unwrap();
        let both = &format!("{policy}allow-intel-quotes = true");
        self.refuses(policy, intel, "sgx intel.bin", "e026", "allow-intel-quotes");
        self.refuses(both, "NSGX_POLICY=missing", "sgx intel.bin", "e067", "NSGX_POLICY");
        assert_eq!(
            self.run(both, intel, "sgx intel.bin 77").success(),
            "Intel got 1000 bytes of type 2 at 77\nerror 0 result a007 expired 0 supplement 9\n"
        );
        assert_eq!(self.run(both, intel, "sgx quote.bin").success(), TRUSTED);
        self.refuses("", intel, "sgx quote.bin", "e067", "is empty");
        self.refuses(both, "", "sgx intel.bin", "e00e", "needs Intel's");
        let ours = text(built("lib/nsgx/sdk/lib/libsgx_dcap_quoteverify.so.1"));
        let itself = format!("NSGX_INTEL_QUOTEVERIFY='{ours}'");
        self.refuses(both, &itself, "sgx intel.bin", "e00e", "needs Intel's");
    }

    fn uses_the_c_interface(&self) {
        let named = format!("{}mrenclave = \"{}\"", self.policy, self.mrenclave);
        let verify = |policy: &str, nonce: &str| {
            let arguments = format!("nsgx quote.bin policy.toml root.pem '{nonce}'");
            self.run(policy, "", &arguments).success().to_owned()
        };
        let trusted = format!("status 0 svn 2 xfrm 7 data 'a nonce' {} \n", self.mrenclave);
        assert_eq!(verify(&named, "a nonce"), trusted);
        let refused = verify(&named, "another");
        assert!(refused.starts_with("status 1 svn 0") && refused.contains("report-data: found"));
        assert!(verify(&self.policy, "a nonce").starts_with("status 4 svn 0"));
    }
}

/// Cargo, with nsgx as the runner.
fn cargo(sandbox: &Sandbox, arguments: &[&str]) -> Output {
    let (nsgx, state) = (text(nsgx().get_program()), text(sandbox.state()));
    let dir = text(sandbox.dir());
    let runner = [&nsgx, "sdk", "fortanix", "--timeout=900", "--state", &state, "--dir", &dir];
    let runner = format!("target.x86_64-fortanix-unknown-sgx.runner={runner:?}");
    let mut cargo = Command::new(root().join("tests/sdk/fortanix/cargo.sh"));
    output(cargo.args([arguments[0], "--config", &runner]).args(&arguments[1..]))
}

#[test]
fn cargo_run_shows_threads_tcp_and_a_backtrace() {
    let result = cargo(&Sandbox::new(), &["run", "--", "--cpus", "two words"]);
    assert_eq!(result.stdout, "arguments [\"--cpus\", \"two words\"]\nsum 10\n", "{result}");
    result.failure(255, "as planned");
    let frames = result.stderr.split("stack backtrace:").nth(1).unwrap_or_default();
    assert!(frames.matches(" 0x").count() > 3, "{result}");
}

#[test]
fn cargo_test_passes_in_an_enclave() {
    let result = cargo(&Sandbox::new(), &["test"]);
    assert!(result.success().contains("test result: ok. 2 passed"), "{result}");
    assert!(
        result.stdout.contains("aesm_client_gets_a_quote_and_a_report_of_it ... ok"),
        "{result}"
    );
}

#[test]
fn the_cargo_runner_says_what_is_missing() {
    let run = |program: &str| output(nsgx().env("PATH", "").args(["sdk", "fortanix", program]));
    run("/missing").failure(125, "cannot read /missing");
    run("/etc/passwd").failure(125, "is not a program built for x86_64-fortanix-unknown-sgx");
    run("/bin/true").failure(125, "cargo install fortanix-sgx-tools");
}
