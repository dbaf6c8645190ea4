//! One table of cases, through each interface as `make` built it. All must agree with Rust's.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};

use nsgx_abi::sgx::attribute;
use nsgx_attestation::{Document, Error, Policy, ReportData, Verifier, parse_time, to_json};
use nsgx_tests::{Output, built, nsgx, output, root, skip};
use rustls::{ServerConnection, StreamOwned};
use serde_json::{Value, json};

use crate::older_cpu_svn::as_version_2;
use crate::support::forge::{Key, Machine, NOW, identity};
use crate::support::ra_tls::FORMS;
use crate::support::servers::{any_client, credentials};
use crate::support::{Judged, base64, flipped, hex, pem, real};

/// Files, by the names that the runners know. A later one replaces its namesake.
type Files = Vec<(&'static str, Vec<u8>)>;

const DATED: &str = "version = 1\nnot-before = 2021-01-01\n";

fn seconds(time: &str) -> Vec<u8> {
    parse_time(time).unwrap().duration_since(UNIX_EPOCH).unwrap().as_secs().to_string().into()
}

/// Each case, with the status that `nsgx_verify.h` gives it.
fn cases() -> Vec<(u8, Files)> {
    let (machine, key) = (Machine::new(), Key::new());
    let rsa = Key::rsa();
    let amd_like = machine.with(|m| (m.root.key, m.intermediate.key) = (rsa.clone(), rsa));
    let policy = |lines: &str| ("policy", format!("{DATED}{}{lines}", identity()).into_bytes());
    let of = |machine: &Machine, more: Files| {
        let files = vec![("evidence", machine.evidence()), ("root", machine.chain()[2].clone())];
        [files, vec![policy("report-data = 'abcd'"), ("time", seconds(NOW))], more].concat()
    };
    let with = |more| of(&machine, more);
    let file = |bytes: Vec<u8>| with(vec![("evidence", bytes)]);
    let outdated = machine.with(|m| m.become_cpu([0x19, 0x11, 1], 29, 90));
    let advisories = || ("advisories", machine.advisories("").into_bytes());
    let mut forged = amd_like.chain();
    forged[0] = flipped(&forged[0], forged[0].len() * 8 - 9);
    let lapsing = machine.with(|m| m.leaf.validity[1] = "2026-09-01");
    let later =
        format!("version = 1\nnot-before = 2026-10-01\nany-report-data = true\n{}", identity());

    let mut cases = vec![
        (0, with(vec![])),
        (0, of(&amd_like, vec![("crl", amd_like.root.list(&[], Some("2026-09-01")))])),
        (1, of(&amd_like, vec![("crl", amd_like.root.list(&[2], Some("2026-09-01")))])),
        (
            1,
            of(
                &amd_like,
                vec![("evidence", amd_like.evidence_with(&[])), ("certs", forged.concat())],
            ),
        ),
        (0, with(vec![policy(""), ("nonce", vec![0xab, 0xcd])])),
        (1, with(vec![("nonce", vec![1])])),
        (4, with(vec![policy("")])),
        (4, with(vec![("policy", DATED.into())])),
        (0, file(base64(&machine.evidence()).into())),
        (0, file(format!("\u{feff}{}\r\n", hex(&machine.evidence())).into())),
        (2, file(machine.evidence()[..1000].into())),
        (2, file("{\"é\": 1".into())),
        (2, file(Vec::new())),
        (3, file(machine.evidence_with(&[]))),
        (1, file(as_version_2(&machine, machine.evidence()))),
        (1, with(vec![("root", Machine::new().chain()[2].clone())])),
        (1, with(vec![("time", seconds("2050-01-01"))])),
        (1, of(&lapsing, vec![("policy", later.into())])),
        (1, of(&machine.with(|m| m.enclave.attributes.flags |= attribute::DEBUG), vec![])),
        (1, of(&outdated, vec![advisories()])),
        (
            0,
            of(
                &outdated,
                vec![advisories(), policy("any-report-data = true\nallow-outdated-tcb = true")],
            ),
        ),
    ];
    // No evidence, but `inspect` checks its signature.
    let sigstruct = fs::read(built("examples/key-vault.sig")).unwrap();
    cases.extend([flipped(&sigstruct, 960 * 8), sigstruct].map(|bytes| (2, file(bytes))));
    // The header, the enclave's report, its signature, the AIK, the SNP report and its signature.
    cases.extend(
        [8, 112, 440, 540, 800, 1310].map(|at| (1, file(flipped(&machine.evidence(), at * 8 + 2)))),
    );
    for (form, (status, padding)) in FORMS.iter().flat_map(|form| [(form, (0, 0)), (form, (1, 9))])
    {
        let certificate = pem("CERTIFICATE", &form.certificate(&machine, &key, &key, padding));
        cases.push((
            status,
            with(vec![("evidence", certificate.into()), policy("any-report-data = true")]),
        ));
    }
    if !root().join("../shared/snp-reports").is_dir() {
        skip("AMD's reports in each interface", "../shared/snp-reports is absent");
        return cases;
    }
    for case in real::cases().unwrap() {
        for (status, lines) in [(1, ""), (0, "allow-outdated-tcb = true\nallow-debug-vm = true")] {
            let mut files = vec![("report", case.report.clone()), ("certs", case.leaf.clone())];
            files
                .extend([("policy", format!("{DATED}{lines}").into()), ("time", seconds(case.at))]);
            files.extend(fs::read(case.folder.join("crl.der")).map(|list| ("crl", list)));
            cases.push((status, files));
        }
    }
    cases
}

fn in_rust(folder: &Path) -> (Judged, Value) {
    let read = |name| fs::read(folder.join(name)).ok();
    let (mut verifier, mut policy) =
        (Verifier::new(), Policy::parse(&read("policy").unwrap()).unwrap());
    read("root").inspect(|file| verifier.add_trust_root(file).unwrap());
    read("certs").inspect(|file| verifier.add_certificates(file).unwrap());
    read("advisories").inspect(|file| verifier.add_advisories(file).unwrap());
    read("crl").inspect(|file| verifier.add_crl(file).unwrap());
    let time = String::from_utf8(read("time").unwrap()).unwrap().parse().unwrap();
    verifier.set_time(UNIX_EPOCH + Duration::from_secs(time));
    read("nonce").inspect(|nonce| policy.report_data = ReportData::new(nonce).ok());
    let (judged, file) = match (read("evidence"), read("report")) {
        (Some(file), _) => (verifier.verify(&file, &policy), file),
        (_, file) => (verifier.verify_snp(file.as_ref().unwrap(), &policy), file.unwrap()),
    };
    let document = Document::read(&file).map_or("null".into(), |document| document.to_json());
    (judged, serde_json::from_str(&document).unwrap())
}

struct Case {
    folder: PathBuf,
    status: u8,
    verdict: Value,
    document: Value,
}

/// The cases' folders, in one that is outside the checkout.
struct Table {
    folder: tempfile::TempDir,
    cases: Vec<Case>,
}

impl Table {
    fn new() -> Self {
        let parent = tempfile::tempdir().unwrap();
        let write = |(number, (status, files)): (usize, (u8, Files))| {
            let folder = parent.path().join(number.to_string());
            fs::create_dir(&folder).unwrap();
            files.iter().for_each(|(name, file)| fs::write(folder.join(name), file).unwrap());
            let (judged, document) = in_rust(&folder);
            let found = match &judged {
                Ok(_) => 0,
                Err(Error::Refused(_)) => 1,
                Err(Error::Input(_)) => 2,
                Err(Error::Unavailable(_)) => 3,
                Err(_) => 4,
            };
            assert_eq!(found, status, "case {number}: {judged:?}");
            Case {
                folder,
                status,
                verdict: serde_json::from_str(&to_json(&judged)).unwrap(),
                document,
            }
        };
        Self { cases: cases().into_iter().enumerate().map(write).collect(), folder: parent }
    }

    /// Runs a script that gets the cases as its arguments.
    fn run(&self, script: &str) -> Output {
        let mut command = Command::new("sh");
        command.current_dir(&self.folder).env("ROOT", root()).env_remove("LD_LIBRARY_PATH");
        output(command.args(["-ec", script, "sh"]).args(self.cases.iter().map(|case| &case.folder)))
    }

    /// `printed` must have a JSON value for each case.
    #[track_caller]
    fn compare(&self, printed: &Output, wanted: impl Fn(&Case) -> Value) {
        let values = serde_json::Deserializer::from_str(printed.success()).into_iter::<Value>();
        let values: Vec<_> =
            values.map(|value| value.unwrap_or_else(|_| panic!("{printed}"))).collect();
        assert_eq!(values.len(), self.cases.len(), "{printed}");
        for (found, case) in values.iter().zip(&self.cases) {
            assert_eq!(*found, wanted(case), "{}", case.folder.display());
        }
    }
}

#[test]
fn the_command_agrees() {
    let table = Table::new();
    for case in &table.cases {
        let has = |name: &&str| case.folder.join(name).exists();
        let (command, file) =
            if has(&"report") { ("verify-snp", "report") } else { ("verify", "evidence") };
        let mut line = vec![command.to_owned(), file.into(), "--json".into()];
        let flags = ["policy", "certs", "crl", "advisories"].into_iter().filter(has);
        line.extend(flags.map(|name| format!("--{name}={name}")));
        line.extend(has(&"root").then(|| "--trust-root=root".into()));
        line.extend(
            fs::read(case.folder.join("nonce"))
                .map(|nonce| format!("--report-data={}", hex(&nonce))),
        );
        let at = output(
            Command::new("sh").current_dir(&case.folder).args(["-c", "date -uIs -d @$(cat time)"]),
        );
        line.push(format!("--at={}", at.success().trim()));

        let found = output(nsgx().current_dir(&case.folder).args(&line));
        // It names the file that it can't read.
        let verdict: Value =
            serde_json::from_str(&found.stdout.replace("\"evidence: ", "\"")).unwrap();
        assert_eq!(
            (found.status, &verdict),
            ([0, 1, 2, 3, 2][usize::from(case.status)], &case.verdict)
        );
        let inspected = output(nsgx().current_dir(&case.folder).args(["inspect", "--json", file]));
        assert_eq!(serde_json::from_str(&inspected.stdout).unwrap_or(Value::Null), case.document);
    }
}

#[test]
fn the_c_library_and_the_one_for_enclaves_agree() {
    let (table, sdk) = (Table::new(), built("lib/nsgx/sdk").display().to_string());
    let cc = format!(
        "cc -Wall -Wextra -Werror -I'{sdk}/include' -L'{sdk}/lib' \"$ROOT/tests/sdk/cases.c\""
    );
    let shared = table.run(&format!("{cc} -lnsgx_verify -Wl,-rpath,'{sdk}/lib'; ./a.out \"$@\""));
    table.compare(&shared, |case| json!([case.verdict, case.status]));

    let trusted = table.run(&format!("{cc} -DIN_ENCLAVE -lnsgx_tverify; ./a.out \"$@\""));
    let line = |case: &Case| {
        format!("{} {:.511}\0", case.status, case.verdict["error"].as_str().unwrap_or(""))
    };
    assert_eq!(trusted.success(), table.cases.iter().map(line).collect::<String>());

    // It has no clock, so the policy's date is the time; and it can't do without one.
    assert_eq!(table.run("rm $1/time; ./a.out $1").success(), "0 \0");
    let undated = table.run("sed -i /not-before/d $2/policy; ./a.out $2");
    assert!(undated.success().starts_with("4 the host sets an enclave's clock"), "{undated}");
}

/// Into the folder `site`.
fn install_wheel() -> String {
    let (pip, wheels) = (built("tools/python/bin/pip"), built("bindings/python"));
    format!(
        "{pip:?} install -q --no-index --target site {wheels:?}/*.whl >&2; export PYTHONPATH=site"
    )
}

#[test]
fn the_python_package_agrees() {
    let table = Table::new();
    let script =
        r#"test -e site/nsgx/py.typed; python3 "$ROOT/attestation/python/tests/run.py" "$@""#;
    let printed = table.run(&format!("{}; {script}", install_wheel()));
    table.compare(&printed, |case| json!([case.verdict, case.document]));
    let stubs = format!(
        "PYTHONPATH=site {:?} --ignore-missing-stub nsgx._nsgx",
        built("tools/python/bin/stubtest")
    );
    table.run(&stubs).success();
}

#[test]
fn python_sends_nothing_but_to_the_right_enclave() {
    let (machine, key, folder) = (Machine::new(), Key::new(), tempfile::tempdir().unwrap());
    fs::write(folder.path().join("root"), &machine.chain()[2]).unwrap();
    fs::write(folder.path().join("policy"), format!("{DATED}{}", identity())).unwrap();
    let sh = |script: &str| {
        output(Command::new("sh").current_dir(&folder).env("ROOT", root()).args(["-ec", script]))
    };
    sh(&install_wheel()).success();

    let post = |bound: &Key| {
        let config = any_client()
            .with_cert_resolver(credentials(FORMS[0].certificate(&machine, &key, bound, 0), &key));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let server = std::thread::spawn(move || {
            let mut stream = StreamOwned::new(
                ServerConnection::new(config.into()).unwrap(),
                listener.accept().unwrap().0,
            );
            let (mut request, mut buffer) = (Vec::new(), [0; 4096]);
            while !request.ends_with(b"end")
                && let Ok(size @ 1..) = stream.read(&mut buffer)
            {
                request.extend(&buffer[..size]);
            }
            let _ = stream.write_all(b"HTTP/1.0 200 OK\r\n\r\nthanks");
            stream.conn.send_close_notify();
            let _ = stream.flush();
            request.len()
        });
        let client = sh(&format!(
            r#"PYTHONPATH=site python3 "$ROOT/attestation/python/tests/connect.py" {port}"#
        ));
        (
            client.clone(),
            (client.status == 0 || client.stderr.contains("refused"))
                .then(|| server.join().unwrap()),
        )
    };
    let (client, received) = post(&key);
    assert_eq!(client.success(), format!("{}\nthanks\n", "e1".repeat(32)));
    assert!(received > Some(100_000));
    let (client, received) = post(&Key::new());
    client.failure(1, "refused: tls-key");
    assert_eq!(received, Some(0));
}

#[test]
fn the_npm_package_agrees_in_node_and_in_a_browser() {
    let table = Table::new();
    let install = format!(
        r#"echo '{{"type": "module"}}' >package.json; cp "$ROOT"/attestation/npm/tests/*.js .
        npm install --silent --offline --no-audit --cache cache {:?}/*.tgz"#,
        built("bindings/npm")
    );
    table.run(&install).success();
    for place in ["node", "browser"] {
        let printed = table.run(&format!(r#"node run.js {place} "$@""#));
        table.compare(&printed, |case| json!([case.verdict, case.document]));
    }
}
