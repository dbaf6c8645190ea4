//! Each library's RA-TLS certificate, in a handshake and as a file.

use std::fs;

use nsgx_attestation::tls::refusal;
use nsgx_attestation::{Document, Verifier, parse_time};
use ring::digest::SHA256;

use crate::support::forge::{Key, Machine, NOW, identity};
use crate::support::ra_tls::{FORMS, Form, TCG, key_claim};
use crate::support::real::sample;
use crate::support::servers::{any_client, credentials};
use crate::support::{Judged, assert_error, failed, hex, pem, policy};
use crate::tls::{exchange, verifier};

fn saved(machine: &Machine, certificate: &[u8], lines: &str) -> Judged {
    let file = pem("CERTIFICATE", certificate);
    machine.trusting_verifier().verify(file.as_bytes(), &policy(&(identity() + lines)))
}

const WAIVER: &str = "any-report-data = true";

#[test]
fn each_form_binds_its_key_with_all_64_bytes() {
    let (machine, key, other) = (Machine::new(), Key::new(), Key::new());
    for form in FORMS {
        // The last is what the key vault's challenge gives: a chosen half, and then its own key.
        for (bound, padding, is_bound) in [(&key, 0, true), (&other, 0, false), (&key, 9, false)] {
            let certificate = form.certificate(&machine, &key, bound, padding);
            let wanted = if is_bound { vec![] } else { vec!["tls-key"] };
            assert_eq!(failed(saved(&machine, &certificate, WAIVER)), wanted, "{}", form.id);
            assert_error!(saved(&machine, &certificate, ""), Policy, "replay");

            let Ok(Document::Evidence(claims)) = Document::read(&certificate) else { panic!() };
            let tls = claims.tls.unwrap();
            assert_eq!((tls.form, tls.key_is_bound), (form.name, is_bound));

            let server = any_client().with_cert_resolver(credentials(certificate, &key));
            let (sent, received) = exchange(verifier(&machine).client_config(), server);
            assert_eq!(received.is_ok(), is_bound, "{}", form.id);
            let result = sent.map_err(|error| refusal(&error).unwrap().clone());
            assert!(result.is_ok() == is_bound, "{result:?}");
        }
    }
}

#[test]
fn a_saved_certificate_is_held_to_the_report_data_that_is_given() {
    let (machine, key) = (Machine::new(), Key::new());
    let certificate = FORMS[0].certificate(&machine, &key, &key, 0);
    let Ok(Document::Evidence(claims)) = Document::read(&certificate) else { panic!() };
    let data = claims.enclave.unwrap().report_data;
    saved(&machine, &certificate, &format!("report-data = '{data}'")).unwrap();
    assert_eq!(failed(saved(&machine, &certificate, "report-data = 'abcd'")), ["report-data"]);
}

#[test]
fn claims_that_the_evidence_does_not_cover_bind_nothing() {
    let (machine, key, relay) = (Machine::new(), Key::new(), Key::new());
    for form in FORMS.iter().filter(|form| ["tcg", "oe-evidence"].contains(&form.name)) {
        let hash = ring::digest::digest(&SHA256, &(form.hashed)(&key.info()));
        let genuine = machine.with(|m| m.enclave.report_data[..32].copy_from_slice(hash.as_ref()));
        let mut draft = form.draft(&machine, &relay, &relay, 0);
        draft.set(form.id, (form.value)(&genuine.evidence(), &(form.hashed)(&relay.info())));
        assert_eq!(failed(saved(&machine, &draft.signed_by(&relay), WAIVER)), ["tls-key"]);
    }
}

#[test]
fn the_tcgs_claims_name_one_key_by_a_known_hash() {
    let (machine, key) = (Machine::new(), Key::new());
    let judge = |hashed| {
        let certificate = Form { hashed, ..FORMS[0] }.certificate(&machine, &key, &key, 0);
        saved(&machine, &certificate, WAIVER)
    };
    let twice =
        |key: &[u8]| [vec![0xa2], key_claim(1, &SHA256, b""), key_claim(1, &SHA256, key)].concat();
    assert_error!(judge(twice), Input, "one claim named pubkey-hash");
    assert_error!(judge(|_| vec![0xa0]), Input, "one claim named pubkey-hash");
    assert_error!(judge(|key| [vec![0xa1], key_claim(2, &SHA256, key)].concat()), Input, "SHA-256");
}

#[test]
fn intels_old_extension_is_passed_over_beside_the_tcgs() {
    let (machine, key) = (Machine::new(), Key::new());
    let mut draft = FORMS[0].draft(&machine, &key, &key, 0);
    draft.set("1.2.840.113741.1.13.1", machine.evidence());
    draft.extensions.reverse();
    saved(&machine, &draft.signed_by(&key), WAIVER).unwrap();
}

#[test]
fn an_extension_that_is_cut_short_or_is_intels_is_refused_by_name() {
    let (machine, key) = (Machine::new(), Key::new());
    for form in FORMS {
        let mut draft = form.draft(&machine, &key, &key, 0);
        let value = draft.extensions[0].extn_value.as_bytes().to_vec();
        for size in (0..40).chain([470, value.len() - 1]) {
            draft.set(form.id, value[..size].into());
            assert_error!(saved(&machine, &draft.signed_by(&key), WAIVER), Input, "");
        }
        let quote = [&[3, 0, 2, 0][..], &[0; 432]].concat();
        draft.set(form.id, (form.value)(&quote, &(form.hashed)(&key.info())));
        assert_error!(saved(&machine, &draft.signed_by(&key), WAIVER), Refused, "an Intel machine");
    }
    let mut draft = FORMS[0].draft(&machine, &key, &key, 0);
    draft.set(TCG, vec![0xd9, 0xea, 0x62, 0x82, 0x40, 0x40]);
    assert_error!(saved(&machine, &draft.signed_by(&key), WAIVER), Input, "the tag 60000");
}

#[test]
fn open_enclaves_report_and_evidence_verify_as_they_are_returned() {
    let hash = ring::digest::digest(&SHA256, b"claims");
    let machine =
        Machine::new().with(|m| m.enclave.report_data[..32].copy_from_slice(hash.as_ref()));
    let verify = |name: &str, claims: &[u8]| {
        let form = FORMS.iter().find(|form| form.name == name).unwrap();
        let lines = format!("{}report-data = '{}'", identity(), hex(hash.as_ref()));
        machine
            .trusting_verifier()
            .verify(&(form.value)(&machine.evidence(), claims), &policy(&lines))
    };
    verify("oe-report", b"").unwrap();
    verify("oe-evidence", b"claims").unwrap();
    assert_error!(verify("oe-evidence", b"others"), Refused, "claims that were changed");
}

#[test]
fn gramines_certificate_verifies() {
    let Some(folder) = sample("ra-tls") else { return };
    let mut verifier = Verifier::new();
    verifier.set_time(parse_time(NOW).unwrap());
    verifier.add_trust_root(&fs::read(folder.join("root.pem")).unwrap()).unwrap();
    let lines =
        format!("monitor = '{}'\nmrenclave = '{}'\n{WAIVER}", "1".repeat(96), "2".repeat(64));
    let verdict = verifier.verify(&fs::read(folder.join("gramine.pem")).unwrap(), &policy(&lines));
    assert_eq!(verdict.unwrap().claims.unwrap().tls.unwrap().form, "tcg");
}
