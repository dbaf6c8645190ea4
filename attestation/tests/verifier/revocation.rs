//! Revocation lists: the relying party's own, the host's, and those that are built in.

use std::fs;

use nsgx_abi::snp::certificates::{ASK, CRL, VCEK};
use nsgx_attestation::{KeyServer, Outcome, parse_time};

use crate::support::forge::{Draft, Key, Machine, evidence_policy};
use crate::support::real::{case, sample};
use crate::support::servers::MockKds;
use crate::support::{Judged, assert_error, base64, failed, guid_table, outcome, pem, policy};

const NONE: [&str; 0] = [];
const CURRENT: Option<&str> = Some("2027-01-01");

#[test]
fn revocation_lists_are_applied() {
    let machine = Machine::new();
    let judge = |lists: &[Vec<u8>], lines: &str| {
        let mut verifier = machine.verifier();
        lists.iter().for_each(|list| verifier.add_crl(list).unwrap());
        verifier.verify_snp(&machine.signed_report(), &policy(lines))
    };
    let (root, current, lapsed) = (&machine.root, Some("2026-09-01"), Some("2026-07-01"));
    // Serial 0 is the leaf's, but a root's list is about what the root issued.
    let passing = judge(&[root.list(&[0, 9], current)], "require-crl = true").unwrap();
    assert_eq!(outcome(&passing, "revocation"), Outcome::Passed);
    assert_eq!(failed(judge(&[root.list(&[], lapsed), root.list(&[], current)], "")), NONE);

    let impostor = Draft { key: Key::new(), ..root.clone() };
    let leaves = machine.intermediate.list(&[0], current);
    for (lists, cause) in [
        (vec![root.list(&[2], current)], "'SEV-Milan' revoked by 'ARK-Milan'"),
        (vec![root.list(&[2], lapsed), root.list(&[], current)], "'SEV-Milan' revoked"),
        (vec![leaves, root.list(&[], current)], "'SEV-VCEK' revoked by 'SEV-Milan'"),
        (vec![root.list(&[], lapsed)], "lapsed at 2026-07-01"),
        (vec![root.list(&[], None)], "lapsed at no stated time"),
        (vec![impostor.list(&[], current)], "signature does not fit"),
        // It says nothing about the intermediate itself.
        (vec![machine.intermediate.list(&[], current)], "one from 'ARK-Milan'"),
    ] {
        assert_error!(judge(&lists, ""), Refused, cause);
    }
    assert_eq!(failed(judge(&[], "require-crl = true")), ["revocation"]);
}

#[test]
fn a_list_is_not_current_before_it_was_issued() {
    let machine = Machine::new();
    let mut verifier = machine.verifier();
    verifier.add_crl(&machine.root.list_from("2026-08-02", &[], CURRENT)).unwrap();
    let judge = |verifier: &nsgx_attestation::Verifier| {
        verifier.verify_snp(&machine.signed_report(), &policy(""))
    };
    assert_error!(judge(&verifier), Refused, "not issued until 2026-08-02");
    // The list of that time serves beside the later one.
    verifier.add_crl(&machine.root.list(&[], Some("2026-08-02"))).unwrap();
    assert_eq!(outcome(&judge(&verifier).unwrap(), "revocation"), Outcome::Passed);
}

#[test]
fn amds_list_of_2026_says_nothing_about_2024() {
    let Some((old, new)) = case("milan-v2").zip(case("milan-v5-crl")) else { return };
    let mut verifier = old.verifier();
    verifier.add_crl(&new.file("crl.der")).unwrap();
    verifier.set_time(parse_time("2024-01-01").unwrap());
    assert_error!(old.judge(&verifier), Refused, "not issued until 2026-06-22");
}

/// The verdict for each way in which a host can hand over `list`.
fn with_hosts_list(
    machine: &Machine,
    list: &[u8],
    lines: &str,
    server: Option<&MockKds>,
) -> Vec<Judged> {
    let [leaf, intermediate, _] = machine.chain();
    let table = guid_table(&[(VCEK, &leaf), (CRL, list), (ASK, &intermediate)]);
    let report = machine.signed_report();
    let verifier = |files: &[&[u8]]| {
        let mut verifier = machine.verifier();
        files.iter().for_each(|file| verifier.add_certificates(file).unwrap());
        server.inspect(|mock| verifier.set_key_server(KeyServer::mirror(&mock.url).unwrap()));
        verifier
    };
    let bare = |file: &[u8], files: &[&[u8]]| verifier(files).verify_snp(file, &policy(lines));
    let entry = format!(r#"{{"cert_type": "CRL", "data": {list:?}}}"#);
    let json = format!(r#"{{"outblob": "{}", "cert_chain": [{entry}]}}"#, base64(&report));
    let mut verdicts = vec![
        verifier(&[]).verify(&machine.evidence_with(&table), &evidence_policy(lines)),
        bare(&report, &[&table]),
        bare(&[&report[..], &table].concat(), &[]),
        bare(json.as_bytes(), &[]),
    ];
    if list.starts_with(&[0x30]) {
        verdicts.push(bare(&report, &[pem("X509 CRL", list).as_bytes()]));
    }
    verdicts
}

#[test]
fn a_hosts_list_revokes_however_old_it_is() {
    let machine = Machine::new();
    for until in [CURRENT, Some("2026-02-01")] {
        for judged in with_hosts_list(&machine, &machine.root.list(&[2], until), "", None) {
            assert_error!(judged, Refused, "'SEV-Milan' revoked by 'ARK-Milan'");
        }
    }
}

#[test]
fn a_hosts_list_does_nothing_else() {
    let machine = Machine::new();
    let impostor = Draft { key: Key::new(), ..machine.root.clone() };
    let current = machine.root.list(&[], CURRENT);
    let lapsed = machine.root.list(&[], Some("2026-02-01"));
    for list in [&current[..], &lapsed, &impostor.list(&[2], CURRENT), b"damaged"] {
        for judged in with_hosts_list(&machine, list, "", None) {
            assert_eq!(outcome(&judged.unwrap(), "revocation"), Outcome::NotChecked);
        }
    }
    for judged in with_hosts_list(&machine, &current, "require-crl = true", None) {
        assert_eq!(failed(judged), ["revocation"]);
    }
    let server = MockKds::serving(machine.chain(), Some(machine.root.list(&[2], CURRENT)));
    for judged in with_hosts_list(&machine, &current, "", Some(&server)) {
        assert_error!(judged, Refused, "revoked by");
    }
    let table = guid_table(&[(CRL, &current)]);
    assert_error!(machine.verifier().add_crl(&table), Input, "the host's table");
}

#[test]
fn a_revoked_intermediate_blocks_neither_its_successor_nor_a_fetch() {
    let machine = Machine::new();
    let list = machine.root.list(&[9], CURRENT);
    // AMD's successor had a new key; another authority's may keep it.
    for key in [Key::new(), machine.intermediate.key.clone()] {
        let stale =
            Draft { key, serial: 9, ..machine.intermediate.clone() }.signed_by(&machine.root.key);
        let [leaf, successor, _] = machine.chain();
        let mut verifier = machine.trusting_verifier();
        verifier.add_certificates(&[stale, leaf].concat()).unwrap();
        let judge = |verifier: &nsgx_attestation::Verifier| {
            failed(verifier.verify_snp(&machine.signed_report(), &policy("require-crl = true")))
        };

        let mut fetching = verifier.clone();
        let server = MockKds::serving(machine.chain(), Some(list.clone()));
        fetching.set_key_server(KeyServer::mirror(&server.url).unwrap());
        assert_eq!(judge(&fetching), NONE);

        verifier.add_crl(&list).unwrap();
        assert!(judge(&verifier).contains(&"revocation"));
        verifier.add_certificates(&successor).unwrap();
        assert_eq!(judge(&verifier), NONE);
    }
}

#[test]
fn amds_revoked_ask_is_known_and_does_not_block_a_good_chain() {
    let Some((genoa, folder)) =
        case("genoa-v3").and_then(|case| Some((case, sample("revoked-ask")?)))
    else {
        return;
    };
    let [ask, list] = ["ask.der", "crl.der"].map(|name| fs::read(folder.join(name)).unwrap());
    let table = guid_table(&[(ASK, &ask), (CRL, &list), (VCEK, &genoa.leaf)]);
    assert_eq!(failed(genoa.judge(&genoa.verifier_with(&[&table]))), NONE);

    // Nothing that the revoked key signed is at hand, so this leaf fails its signature too.
    let mut forger = Machine::new().with(|m| m.become_cpu([0x19, 0x11, 1], 30, 91));
    let issuer = <x509_cert::Certificate as x509_cert::der::Decode>::from_der(&ask).unwrap();
    forger.leaf.issuer = issuer.tbs_certificate().subject().clone();
    let verifier = genoa.verifier_with(&[&ask, &forger.chain()[0]]);
    let judged = verifier.verify_snp(&forger.signed_report(), &policy(""));
    assert_error!(judged, Refused, "'SEV-Genoa' revoked by 'ARK-Genoa'");
}
