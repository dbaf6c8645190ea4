//! Files as people bring them.

use nsgx_abi::snp::certificates::{ARK, ASK, VCEK};
use nsgx_attestation::{Document, Hex, MAX_INPUT_SIZE, Policy, ReportData, Verifier};

use crate::support::forge::{Machine, evidence_policy};
use crate::support::real::cases;
use crate::support::{assert_error, base64, flipped, guid_table, hex, pem, policy, wrapped};

fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
}

fn encodings(bytes: &[u8]) -> Vec<Vec<u8>> {
    let (hex, base64) = (hex(bytes), base64(bytes));
    let texts = [
        hex.to_uppercase(),
        format!("0x{hex}\n"),
        format!("\u{feff}{}", wrapped(&hex, 60, "\r\n")),
        wrapped(&hex, 2, " "),
        wrapped(&hex, 2, ":").trim_end_matches(':').into(),
        format!("\u{feff}{base64}\r\n"),
        wrapped(&base64, 76, "\n"),
        base64.replace('+', "-").replace('/', "_").replace('=', ""),
        format!("\"{base64}\"\n"),
    ];
    let others = [bytes.into(), utf16(&base64), hex.into(), base64.into()];
    texts.into_iter().map(String::into_bytes).chain(others).collect()
}

/// MSG_REPORT_RSP, padded to `size`.
fn response(status: u8, report: &[u8], size: usize) -> Vec<u8> {
    let mut response = [&[status, 0, 0, 0, 0xa0, 4][..], &[0; 26], report].concat();
    response.resize(size, 0);
    response
}

#[test]
fn a_report_gives_the_same_verdict_in_every_form() {
    let Some(cases) = cases() else { return };
    for case in cases {
        let verifier = case.verifier();
        let verdict = |file: &[u8]| format!("{:?}", verifier.verify_snp(file, &case.policy()));
        for report in [case.report.clone(), flipped(&case.report, 0x50 * 8)] {
            let expected = verdict(&report);
            let mut forms = encodings(&report);
            forms.extend([response(0, &report, 1216), response(0, &report, 4000)]);
            forms.push(base64(&response(0, &report, 4000)).into());
            for padding in [&b"\n"[..], b"\r\n", &[0; 2912], &[0xff; 16]] {
                forms.push([&report, padding].concat());
            }
            for (index, form) in forms.iter().enumerate() {
                assert_eq!(verdict(form), expected, "{}, form {index}", case.name);
            }
        }
    }
}

#[test]
fn evidence_passes_in_every_form() {
    let machine = Machine::new();
    let verifier = machine.verifier();
    for form in [machine.evidence(), machine.evidence_with(&[])].iter().flat_map(|f| encodings(f)) {
        verifier.verify(&form, &evidence_policy("")).unwrap();
    }
}

#[test]
fn certificates_give_the_same_verdict_in_every_form() {
    let Some([case, ..]) = cases() else { return };
    let ders = [&case.leaf[..], &case.intermediate, &case.root];
    let [leaf, intermediate, root] = ders.map(|der| pem("CERTIFICATE", der));
    let bundle = format!("{leaf}{intermediate}{root}");
    let table = guid_table(&[(ARK, ders[2]), ([9; 16], b"other"), (VCEK, ders[0]), (ASK, ders[1])]);
    let mut padded = table.clone();
    padded.resize(16384, 0);
    let texts = [
        format!("{root}{leaf}{intermediate}"),
        format!("{intermediate}{root}{root}{leaf}"),
        format!("\u{feff}{}", bundle.replace('\n', "\r\n")),
        bundle.replace('\n', "\r"),
        bundle.replace('\n', ""),
        format!("Café, Überbringer:\n{leaf}\nsubject=CN = SEV\n{intermediate}{root}-- \nBye"),
        format!("{{\"chain\": \"{}\"}}", bundle.replace('\n', "\\n")),
        bundle.replace('\n', "\\r\\n").replace('/', "\\/").replace('+', "\\u002B"),
        bundle.replace('\n', "\\n\n"),
        format!(
            "{{\"report\": \"to follow!\", \"chain\": [{{\"cert_type\": \"VCEK\", \"pem\": {bundle:?}}}]}}"
        ),
        format!("# SNP certificates\n{bundle}"),
        format!("[root@host]# cat *.pem\n{bundle}"),
        bundle.replace('\n', "  \n    "),
        base64(bundle.as_bytes()),
        base64(&table),
    ];
    let binary = [
        ders.concat(),
        [&ders.concat()[..], b"\n"].concat(),
        utf16(&bundle),
        guid_table(&[(VCEK, leaf.as_bytes()), (ASK, intermediate.as_bytes()), (ARK, ders[2])]),
        table,
        padded,
    ];
    let verdict =
        |files: &[&[u8]]| format!("{:?}", case.judge(&case.verifier_with(files)).unwrap());
    let expected = verdict(&ders);
    for (index, form) in texts.map(String::into_bytes).iter().chain(&binary).enumerate() {
        assert_eq!(verdict(&[form]), expected, "form {index}");
    }
    for form in encodings(&case.leaf) {
        assert_eq!(verdict(&[&case.file("chain.pem"), &form]), expected);
    }
}

#[test]
fn a_revocation_list_is_read_as_der_or_pem() {
    let machine = Machine::new();
    let list = machine.root.list(&[2], Some("2027-01-01"));
    let json = format!("{{\"crl\": {:?}}}", pem("X509 CRL", &list));
    for form in [json.into_bytes(), pem("X509 CRL", &list).into_bytes(), base64(&list).into(), list]
    {
        let mut verifier = machine.verifier();
        verifier.add_crl(&form).unwrap();
        assert_error!(
            verifier.verify_snp(&machine.signed_report(), &policy("")),
            Refused,
            "revoked"
        );
    }
    assert_error!(Verifier::new().add_crl(&machine.chain()[0]), Input, "wanted a revocation list");
}

#[test]
fn what_is_no_report_is_named() {
    let machine = Machine::new();
    let (report, verifier) = (machine.signed_report(), machine.verifier());
    for (file, cause) in [
        (Vec::new(), "empty"),
        (b" \r\n".into(), "only white space"),
        (report[..1000].into(), "1000 bytes that start like an SNP report"),
        ([&report[..], b"\x01\xfe"].concat(), "after the 1184 bytes"),
        (report.repeat(2), "found an SNP report, wanted certificates or padding"),
        (br#"{"error": "throttled"}"#.into(), "JSON that holds no report"),
        (br#"{"report": "pending!"}"#.into(), "in the JSON's 'report'"),
        (br#"{"outblob": "AAAA"#.into(), "the JSON is damaged"),
        (b"report:{version:3 signature_algo:1}".into(), "attest -outform bin"),
        (hex(&report)[1..].into(), "an even number"),
        (format!("report: {}", hex(&report)).into(), "found ':' in line 1"),
        (b"<html>\x41 429</html>".into(), "found '<'"),
        (response(0x16, &[], 4000), "error status 0x16"),
        (machine.chain()[0].clone(), "certificates (for --certs)"),
        (machine.root.list(&[], None), "a revocation list (for --crl)"),
        (pem("PRIVATE KEY", &machine.aik.pkcs8).into(), "a private key"),
        ([&[3, 0, 2, 0][..], &[1; 4000]].concat(), "a quote from an Intel machine"),
        (b"\x1f\x8b\x08\0\x01".into(), "a compressed file"),
    ] {
        assert_error!(verifier.verify_snp(&file, &policy("")), Input, cause);
    }
}

#[test]
fn a_dump_is_named_with_its_cure() {
    let machine = Machine::new();
    for file in [machine.signed_report(), machine.evidence(), machine.chain().concat()] {
        let dump = |line: &dyn Fn(usize, &[u8]) -> String| {
            file.chunks(16)
                .enumerate()
                .map(|(at, row)| line(at * 16, row) + "\n")
                .collect::<String>()
        };
        for text in [
            dump(&|at, row| format!("{at:08x}: {} ....", wrapped(&hex(row), 4, " "))),
            dump(&|at, row| format!("{at:08x}  {} |....|", wrapped(&hex(row), 2, " "))),
            dump(&|at, row| format!("{at:07x} {}", wrapped(&hex(row), 4, " "))),
            dump(&|at, row| format!("{at:06x} {}", wrapped(&hex(row), 2, " "))),
            dump(&|at, row| format!("{at:07o} {}", wrapped(&hex(row), 2, " "))),
        ] {
            assert_error!(
                machine.verifier().verify_snp(text.as_bytes(), &policy("")),
                Input,
                "xxd -p"
            );
            assert_error!(
                Verifier::new().add_certificates(text.as_bytes()),
                Input,
                "a dump with offsets"
            );
        }
    }
}

#[test]
fn text_inside_a_binary_file_is_not_taken_for_the_file() {
    let machine = Machine::new()
        .with(|m| m.report.report_data[..21].copy_from_slice(b"\n-----BEGIN A-----\n{\""));
    machine.judge_report("").unwrap();
}

#[test]
fn an_empty_table_is_passed_over_and_explains_a_missing_certificate() {
    let machine = Machine::new();
    let unrelated = guid_table(&[([0xec; 16], &[1; 8])]);
    let joined = [&machine.signed_report()[..], &unrelated].concat();
    machine.verifier().verify_snp(&joined, &policy("")).unwrap();
    for empty in [&b""[..], &unrelated, b"\n", &[0; 4096], br#"{"auxblob": ""}"#] {
        let judge = |mut verifier: Verifier| {
            verifier.add_certificates(empty).unwrap();
            verifier.verify_snp(&machine.signed_report(), &policy(""))
        };
        judge(machine.verifier()).unwrap();
        assert_error!(judge(machine.trusting_verifier()), Unavailable, "the host has stored none");
        assert!(Verifier::new().add_crl(empty).is_err());
        assert!(Verifier::new().add_trust_root(empty).is_err());
    }
}

#[test]
fn what_is_no_certificate_is_named() {
    let machine = Machine::new();
    let [leaf, ..] = machine.chain();
    let mut uefi_order = VCEK;
    [0..4, 4..6, 6..8].into_iter().for_each(|field| uefi_order[field].reverse());
    for (file, cause) in [
        (guid_table(&[(uefi_order, &leaf)]), "UEFI's byte order"),
        (guid_table(&[(VCEK, &leaf)])[..200].into(), "does not fit"),
        (leaf[..200].into(), "damaged"),
        (pem("CERTIFICATE", &leaf)[..200].into(), "cut short"),
        (pem("CERTIFICATE", &leaf[..200]).into(), "damaged"),
        (pem("PUBLIC KEY", &machine.aik.info()).into(), "found a public key"),
        (b"<html>Too many requests</html>".into(), "text that is not PEM"),
        (machine.signed_report(), "found an SNP report, wanted certificates"),
        (b"{}".into(), "JSON that holds no report and no certificate"),
    ] {
        assert_error!(Verifier::new().add_certificates(&file), Input, cause);
    }
}

#[test]
fn input_above_one_mebibyte_is_refused() {
    let machine = Machine::new();
    let mut verifier = machine.verifier();
    let mut file = hex(&machine.signed_report()).into_bytes();
    file.resize(MAX_INPUT_SIZE, b' ');
    verifier.verify_snp(&file, &policy("")).unwrap();
    file.push(b' ');
    assert_error!(verifier.verify_snp(&file, &policy("")), Input, "1 MiB");
    assert_error!(verifier.verify(&file, &policy("")), Input, "1 MiB");
    assert_error!(verifier.add_certificates(&file), Input, "1 MiB");
    assert_error!(verifier.add_crl(&file), Input, "1 MiB");
    assert_error!(Document::read(&file), Input, "1 MiB");
    assert_error!(Policy::parse(&file), Policy, "1 MiB");
}

#[test]
fn hex_arguments_may_have_a_prefix_colons_or_capitals() {
    for text in ["ab01cd", "0xab01cd", "0XAB01CD", "AB:01:CD", " ab 01 cd\n", "0xab, 0x01, 0xcd"] {
        assert_eq!(text.parse::<Hex<3>>().unwrap().0, [0xab, 1, 0xcd], "{text}");
    }
    assert_error!("ab01".parse::<Hex<3>>(), Input, "found 4 hex digits, wanted 6");
    assert_error!("ab01cg".parse::<Hex<3>>(), Input, "found 'g'");
    assert_error!("".parse::<ReportData>(), Input, "wanted 1 to 64");
    assert_error!("00".repeat(65).parse::<ReportData>(), Input, "found 65 bytes");
    // Read as ab, 1c, d2 this would be another value than the one that was meant.
    assert_error!("ab:1:cd:2".parse::<ReportData>(), Input, "two digits");
}

#[test]
fn no_damage_to_a_file_makes_reading_it_panic_or_print_control_characters() {
    let machine = Machine::new();
    let key = &machine.aik;
    let list = machine.root.list(&[1], Some("2027-01-01"));
    for file in [machine.tls_certificate(key, key), machine.chain().concat(), list, key.info()] {
        for at in (0..file.len()).step_by(3) {
            for damaged in [&file[..at], &flipped(&file, at * 8 + at % 8)] {
                if let Err(error) = Document::read(damaged) {
                    assert!(!error.to_string().contains(char::is_control), "{error:?}");
                }
            }
        }
    }
}
