//! Reports and certificates as other tools save them. Each gets the verdict of the bare report.

use std::fs;

use nsgx_abi::snp::certificates::{ASK, VCEK};
use nsgx_abi::snp::report::Report;
use nsgx_attestation::{Error, Verifier, parse_time, to_json};
use serde_json::{Value, json};
use zerocopy::{FromBytes, IntoBytes};

use crate::support::forge::{Machine, NOW};
use crate::support::real::{case, cases, sample};
use crate::support::{assert_error, base64, failed, guid_table, hex, pem, policy};

/// The verdict under AMD's roots, which must be reached.
#[track_caller]
fn verdict(file: &[u8], certificates: &[&[u8]], at: &str) -> String {
    let mut verifier = Verifier::new();
    verifier.set_time(parse_time(at).unwrap());
    certificates.iter().for_each(|file| verifier.add_certificates(file).unwrap());
    let judged =
        verifier.verify_snp(file, &policy("allow-outdated-tcb = true\nallow-debug-vm = true"));
    assert!(judged.is_ok(), "{}", judged.unwrap_err());
    to_json(&judged)
}

#[test]
fn azures_wrapper_and_its_thim_answer_are_read() {
    let Some(folder) = sample("azure-hcl") else { return };
    let [hcl, chain] =
        ["hcl-report.bin", "vcek.pem"].map(|name| fs::read(folder.join(name)).unwrap());
    let expected = verdict(&hcl[32..1216], &[&chain], NOW);
    assert_eq!(verdict(&hcl, &[&chain], NOW), expected);

    let text = String::from_utf8(chain).unwrap();
    let (leaf, rest) = text.split_at(text[1..].find("-----BEGIN").unwrap() + 1);
    let thim =
        json!({"vcekCert": leaf, "tcbm": "7308000000000003", "certificateChain": rest}).to_string();
    let escaped = thim.replace('/', "\\/").replace('+', "\\u002B");
    for form in [&thim, &escaped, &base64(escaped.as_bytes())] {
        assert_eq!(verdict(&hcl, &[form.as_bytes()], NOW), expected);
    }
    // Trustee's evidence from Azure, in its first form and its later one.
    let url_safe = |bytes: &[u8]| base64(bytes).replace('+', "-").replace('/', "_");
    for evidence in [
        json!({"quote": {"signature": [1, 2]}, "report": hcl, "vcek": leaf}),
        json!({"version": 2, "hcl_report": url_safe(&hcl), "vcek": url_safe(leaf.as_bytes())}),
    ] {
        assert_eq!(verdict(evidence.to_string().as_bytes(), &[], NOW), expected);
    }

    let mut tdx = hcl;
    tdx[1216 + 8] = 4;
    assert_error!(Verifier::new().verify_snp(&tdx, &policy("")), Input, "Intel TDX");
}

#[test]
fn configfs_tsms_blobs_are_read_apart_joined_and_as_json() {
    let Some(folder) = sample("configfs-tsm") else { return };
    let [report, table] = ["outblob", "auxblob"].map(|name| fs::read(folder.join(name)).unwrap());
    let expected = verdict(&report, &[&table], NOW);
    let joined = [&report[..], &table].concat();
    let as_json = |table: &[u8]| {
        json!({"auxblob": base64(table), "outblob": base64(&report), "provider": "sev_guest\n"})
            .to_string()
    };
    for form in [
        &joined[..],
        &[&joined[..], &[0; 9000]].concat(),
        hex(&joined).as_bytes(),
        as_json(&table).as_bytes(),
    ] {
        assert_eq!(verdict(form, &[], NOW), expected);
    }
    assert_eq!(verdict(as_json(&[]).as_bytes(), &[&[], &table], NOW), expected);
    assert_eq!(verdict(&report, &[as_json(&table).as_bytes()], NOW), expected);
}

#[test]
fn trustees_evidence_is_read_and_no_changed_field_of_it_is_trusted() {
    let Some(folder) = sample("trustee-json") else { return };
    let file = fs::read(folder.join("evidence.json")).unwrap();
    let expected = verdict(&file, &[], NOW);
    let evidence: Value = serde_json::from_slice(&file).unwrap();
    for nested in
        [json!({"primary_evidence": evidence}), json!({"tee-evidence": evidence.to_string()})]
    {
        assert_eq!(verdict(nested.to_string().as_bytes(), &[], NOW), expected);
    }
    let claims = &serde_json::from_str::<Value>(&expected).unwrap()["claims"]["snp"];
    assert_eq!(claims["cpu"], json!({"family": 0x19, "model": 0xa0, "stepping": 2}));

    let changed = |path: &str, value: Value| {
        let mut evidence = evidence.clone();
        *evidence.pointer_mut(&format!("/attestation_report/{path}")).unwrap() = value;
        Verifier::new()
            .verify_snp(evidence.to_string().as_bytes(), &policy("allow-outdated-tcb = true"))
    };
    for path in ["measurement/0", "report_data/63", "launch_tcb/snp", "current/build", "vmpl"] {
        assert_eq!(failed(changed(path, json!(99))), ["report-signature"], "{path}");
    }
    assert_error!(changed("measurement", json!([1, 2])), Input, "field measurement");
    assert_error!(changed("current/build", json!(256 + 40)), Input, "field current.build");
    let two = json!([evidence, evidence]).to_string();
    assert_error!(
        Verifier::new().verify_snp(two.as_bytes(), &policy("")),
        Input,
        "a second report"
    );
}

/// go-sev-guest's fields, in the order of their numbers.
fn go_fields(report: &[u8]) -> Vec<(&'static str, Result<u64, Vec<u8>>)> {
    let r = Report::read_from_bytes(report).unwrap();
    let [family, model, stepping] = r.cpuid.map(u64::from);
    let eax = family
        .checked_sub(15)
        .map_or(0, |high| high << 20 | model >> 4 << 16 | 0xf00 | (model & 15) << 4 | stepping);
    let mut fields = vec![
        ("version", Ok(r.version.into())),
        ("guestSvn", Ok(r.guest_svn.into())),
        ("policy", Ok(r.policy)),
        ("familyId", Err(r.family_id.into())),
        ("imageId", Err(r.image_id.into())),
        ("vmpl", Ok(r.vmpl.into())),
        ("signatureAlgo", Ok(r.signature_algorithm.into())),
        ("currentTcb", Ok(r.current_tcb)),
        ("platformInfo", Ok(r.platform_info)),
        ("signerInfo", Ok(r.key_info.into())),
        ("reportData", Err(r.report_data.into())),
        ("measurement", Err(r.measurement.into())),
        ("hostData", Err(r.host_data.into())),
        ("idKeyDigest", Err(r.id_key_digest.into())),
        ("authorKeyDigest", Err(r.author_key_digest.into())),
        ("reportId", Err(r.report_id.into())),
        ("reportIdMa", Err(r.migration_agent_report_id.into())),
        ("reportedTcb", Ok(r.reported_tcb)),
        ("chipId", Err(r.chip_id.into())),
        ("committedTcb", Ok(r.committed_tcb)),
    ];
    let names = [
        "currentBuild",
        "currentMinor",
        "currentMajor",
        "committedBuild",
        "committedMinor",
        "committedMajor",
    ];
    let firmware = r.current_firmware[..3].iter().chain(&r.committed_firmware[..3]);
    fields.extend(names.into_iter().zip(firmware.map(|&number| Ok(number.into()))));
    fields.extend([
        ("launchTcb", Ok(r.launch_tcb)),
        ("signature", Err(r.signature.as_bytes().into())),
        ("cpuid1eaxFms", Ok(eax)),
        ("launchMitVector", Ok(r.launch_mitigations)),
        ("currentMitVector", Ok(r.current_mitigations)),
    ]);
    fields
}

fn field(tag: u32, value: &Result<u64, Vec<u8>>) -> Vec<u8> {
    let mut encoded = Vec::new();
    match value {
        Ok(0) => {}
        Ok(number) => prost::encoding::uint64::encode(tag, number, &mut encoded),
        Err(bytes) => prost::encoding::bytes::encode(tag, bytes, &mut encoded),
    }
    encoded
}

#[test]
fn go_sev_guests_protobuf_is_read_in_binary_and_as_json() {
    let Some(cases) = cases() else { return };
    for case in cases {
        let expected = verdict(&case.report, &[&case.leaf], case.at);
        let fields = go_fields(&case.report);
        let report: Vec<u8> =
            (1..).zip(&fields).flat_map(|(tag, (_, value))| field(tag, value)).collect();
        let (tag, name) =
            if case.name.ends_with("vlek") { (6, "vlekCert") } else { (1, "vcekCert") };
        let chain = field(tag, &Err(case.leaf.clone()));
        let product = field(3, &Err(field(1, &Ok(1))));
        let whole = [field(1, &Err(report.clone())), field(2, &Err(chain)), product].concat();
        assert_eq!(verdict(&whole, &[], case.at), expected);
        assert_eq!(verdict(&report, &[&case.leaf], case.at), expected);
        assert_error!(
            Verifier::new().verify_snp(&whole[..900], &policy("")),
            Input,
            "protobuf is damaged"
        );

        let members = fields.iter().filter(|(_, value)| *value != Ok(0)).map(|(name, value)| {
            (
                name.to_string(),
                json!(value.as_ref().map_or_else(|bytes| base64(bytes), u64::to_string)),
            )
        });
        let json = json!({"report": Value::from_iter(members), "certificateChain": {name: base64(&case.leaf)}});
        assert_eq!(verdict(json.to_string().as_bytes(), &[], case.at), expected);
    }
}

#[test]
fn the_sev_crates_json_of_a_turin_report_has_turins_tcb_layout() {
    let Some(turin) = case("turin-v5") else { return };
    let members = go_fields(&turin.report).into_iter().map(|(name, value)| {
        let value = match value {
            Ok(tcb) if name.ends_with("Tcb") => {
                let [fmc, bootloader, tee, snp, .., microcode] = tcb.to_le_bytes();
                json!({"fmc": fmc, "bootloader": bootloader, "tee": tee, "snp": snp, "microcode": microcode})
            }
            value => value.map_or_else(|bytes| json!(bytes), |number| json!(number)),
        };
        (name, value)
    });
    let json =
        json!({"attestation_report": Value::from_iter(members), "cert_chain": null}).to_string();
    let judge = |file: &[u8]| verdict(file, &[&turin.leaf], turin.at);
    assert_eq!(judge(json.as_bytes()), judge(&turin.report));
}

#[test]
fn a_folder_is_read_as_snpguest_lays_it_out() {
    let machine = Machine::new();
    let [leaf, intermediate, root] = machine.chain();
    let folder = tempfile::tempdir().unwrap();
    let write = |name, contents: &[u8]| fs::write(folder.path().join(name), contents).unwrap();
    let judge = || {
        let mut verifier = machine.trusting_verifier();
        verifier.add_certificate_folder(folder.path())?;
        verifier.verify_snp(&machine.signed_report(), &policy(""))
    };
    write("report.bin", &machine.signed_report());
    write("._ark.pem", b"\0\x05\x16\x07");
    assert_error!(judge(), Input, "no file whose name ends in .pem");
    write("ark.pem", pem("CERTIFICATE", &root).as_bytes());
    write("ASK.DER", &intermediate);
    assert!(matches!(judge(), Err(Error::Unavailable(_))));
    write("vcek.der", &leaf);
    judge().unwrap();
    write("auxblob", &guid_table(&[(VCEK, &leaf), (ASK, &intermediate)]));
    write("crl.pem", pem("X509 CRL", &machine.root.list(&[2], None)).as_bytes());
    assert_eq!(failed(judge()), ["revocation"]);
    write("\x1b[2J.pem", &leaf[..100]);
    assert_error!(judge(), Input, r"\u{1b}[2J.pem: the DER is damaged");
}
