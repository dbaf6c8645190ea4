//! Fetching, from a mock on loopback.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use nsgx_abi::snp::certificates::{ASK, VCEK};
use nsgx_attestation::{KeyServer, Outcome, parse_time};

use crate::support::forge::{Machine, PRODUCT_NAME, evidence_policy, text};
use crate::support::real::cases;
use crate::support::servers::{MockKds, NOT_FOUND, Reply, files};
use crate::support::{Judged, assert_error, failed, guid_table, outcome, policy};

const GOOD_UNTIL: Option<&str> = Some("2027-01-01");

fn client(mock: &MockKds) -> KeyServer {
    KeyServer::mirror(&mock.url).unwrap().with_timeout(Duration::from_secs(120))
}

/// Verifies the machine's report with nothing but its root and the server.
fn judge(machine: &Machine, server: KeyServer) -> Judged {
    let mut verifier = machine.trusting_verifier();
    verifier.set_key_server(server);
    verifier.verify_snp(&machine.signed_report(), &policy(""))
}

fn cached(cache: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(cache.join("v1")).unwrap().map(|file| file.unwrap().path())
}

fn age(cache: &Path) {
    let two_days_ago = SystemTime::now() - Duration::from_secs(48 * 60 * 60);
    cached(cache)
        .for_each(|path| fs::File::open(path).unwrap().set_modified(two_days_ago).unwrap());
}

fn empty_list(machine: &Machine) -> Vec<u8> {
    machine.root.list(&[], GOOD_UNTIL)
}

#[test]
fn a_cached_list_serves_while_the_server_is_down_until_it_lapses() {
    let machine = Machine::new();
    let (chain, list) = (machine.chain(), empty_list(&machine));
    let trouble = Arc::new(Mutex::new(None::<fn() -> Reply>));
    let mock = MockKds::start({
        let trouble = trouble.clone();
        move |path| {
            trouble
                .lock()
                .unwrap()
                .map_or_else(|| files(path, &chain, Some(&list)), |reply| reply())
        }
    });
    let cache = tempfile::tempdir().unwrap();
    let server = || client(&mock).with_cache(cache.path());
    judge(&machine, server()).unwrap();
    age(cache.path());
    let replies: [fn() -> Reply; 4] = [
        || Reply::File(b"<html>Back soon</html>".into()),
        || Reply::Status("429 Too Many"),
        || Reply::Status("500 Broken"),
        || Reply::Status("no HTTP"),
    ];
    for reply in replies {
        *trouble.lock().unwrap() = Some(reply);
        mock.take_requests();
        let server = server();
        for _ in 0..2 {
            let verdict = judge(&machine, server.clone()).unwrap();
            assert_eq!(outcome(&verdict, "revocation"), Outcome::Passed);
        }
        assert_eq!(mock.take_requests(), ["/vcek/v1/Milan/crl"], "it is asked once");
    }
    let mut later = machine.trusting_verifier();
    later.set_time(parse_time("2027-01-02").unwrap());
    later.set_key_server(server());
    assert_error!(later.verify_snp(&machine.signed_report(), &policy("")), Unavailable, "/crl");
    *trouble.lock().unwrap() = Some(|| NOT_FOUND);
    assert_error!(judge(&machine, server()), Unavailable, "/crl: the server does not have it");
}

#[test]
fn a_real_chain_and_list_are_fetched_once_and_then_come_from_the_cache() {
    let Some([.., case, _]) = cases() else { return };
    let chain = [case.leaf.clone(), case.intermediate.clone(), case.root.clone()];
    let mock = MockKds::serving(chain, Some(case.file("crl.der")));
    let cache = tempfile::tempdir().unwrap();
    let requests = || {
        let mut verifier = case.verifier_with(&[]);
        verifier.set_key_server(client(&mock).with_cache(cache.path()));
        assert_eq!(outcome(&case.judge(&verifier).unwrap(), "revocation"), Outcome::Passed);
        mock.take_requests()
    };
    let chip = crate::support::hex(&case.report[0x1a0..0x1e0]);
    let leaf = format!("/vcek/v1/Milan/{chip}?blSPL=04&teeSPL=00&snpSPL=29&ucodeSPL=222");
    let all = [&leaf, "/vcek/v1/Milan/crl"];
    assert_eq!(requests(), all);
    assert_eq!(requests(), [""; 0]);

    age(cache.path());
    assert_eq!(requests(), all[1..], "only the list changes");
    cached(cache.path()).for_each(|path| fs::write(path, "damaged").unwrap());
    assert_eq!(requests(), all);
}

#[test]
fn certificates_that_are_at_hand_are_not_fetched() {
    let machine = Machine::new();
    let mock = MockKds::serving(machine.chain(), Some(empty_list(&machine)));
    let mut verifier = machine.trusting_verifier();
    verifier.set_key_server(client(&mock));
    let verdict = verifier.verify(&machine.evidence(), &evidence_policy("")).unwrap();
    assert_eq!(outcome(&verdict, "revocation"), Outcome::Passed);
    assert_eq!(mock.take_requests(), ["/vcek/v1/Milan/crl"]);
}

#[test]
fn a_version_2_report_is_looked_up_under_each_product_that_it_may_be() {
    let machine = Machine::new().with(|machine| {
        machine.report.version = 2;
        machine.leaf.set(PRODUCT_NAME, text("Genoa"));
    });
    let (chain, list) = (machine.chain(), empty_list(&machine));
    let mock = MockKds::start(move |path| match path.contains("Genoa") {
        true => files(path, &chain, Some(&list)),
        false => NOT_FOUND,
    });
    let cache = tempfile::tempdir().unwrap();
    judge(&machine, client(&mock).with_cache(cache.path())).unwrap();
    assert!(mock.take_requests()[0].starts_with("/vcek/v1/Milan/c1"));
    // AMD's rate limit counts requests that find nothing, too.
    judge(&machine, client(&mock).with_cache(cache.path())).unwrap();
    assert_eq!(mock.take_requests(), [""; 0]);
}

#[test]
fn a_rate_limit_is_waited_out() {
    let machine = Machine::new();
    let (chain, list) = (machine.chain(), empty_list(&machine));
    let mut limits =
        ["429 Too Many Requests\r\nRetry-After: 1", "429 Too Many Requests"].into_iter();
    let mock = MockKds::start(move |path| {
        limits.next().map_or_else(|| files(path, &chain, Some(&list)), Reply::Status)
    });
    let start = Instant::now();
    judge(&machine, client(&mock)).unwrap();
    // What the server asked for, and then twice the first pause.
    assert!(start.elapsed() >= Duration::from_secs(2));
    assert_eq!(mock.take_requests().len(), 5);
}

#[test]
fn a_server_that_fails_makes_the_certificate_unavailable() {
    let machine = Machine::new();
    let replies: [(fn() -> Reply, _); 5] = [
        (|| NOT_FOUND, "the server does not have it"),
        (|| Reply::Status("500 Broken"), "the server answered 500"),
        (|| Reply::Status("429 Too Many\r\nRetry-After: 3600"), "try again in 3600s"),
        (|| Reply::File(b"<html>Log in</html>".into()), "wanted certificates"),
        (|| Reply::File(vec![b'a'; 2 << 20]), "larger than"),
    ];
    for (reply, cause) in replies {
        let mock = MockKds::start(move |_| reply());
        let judged = judge(&machine, client(&mock));
        assert_error!(judged.clone(), Unavailable, format!("{}/vcek/v1/Milan/c1", mock.url));
        assert_error!(judged, Unavailable, cause);
        assert_eq!(mock.take_requests().len(), 1);
    }
    let silent = MockKds::start(|_| Reply::Silence);
    let impatient = client(&silent).with_timeout(Duration::from_millis(300));
    assert_error!(judge(&machine, impatient), Unavailable, "no answer within 300ms");
}

#[test]
fn a_list_that_is_revoking_lapsed_or_blocked_is_no_pass() {
    let machine = Machine::new();
    for list in [machine.root.list(&[2], GOOD_UNTIL), machine.root.list(&[], Some("2026-02-01"))] {
        let mock = MockKds::serving(machine.chain(), Some(list));
        assert_eq!(failed(judge(&machine, client(&mock))), ["revocation"]);
    }
    let chain = machine.chain();
    let mock = MockKds::start(move |path| {
        if path.ends_with("crl") { Reply::Status("403 No") } else { files(path, &chain, None) }
    });
    assert_error!(judge(&machine, client(&mock)), Unavailable, "/crl: the server answered 403");
    let mock = MockKds::serving(machine.chain(), None);
    assert_error!(judge(&machine, client(&mock)), Unavailable, "/crl: the server does not have it");
}

/// Nothing signs the evidence's table, and anybody can put the VCEK's key in a certificate.
#[test]
fn a_made_up_leaf_before_the_genuine_one_does_not_choose_the_list() {
    let machine = Machine::new();
    let [leaf, intermediate, _] = machine.chain();
    let mock = MockKds::serving(machine.chain(), Some(machine.root.list(&[2], GOOD_UNTIL)));
    let mut verifier = machine.trusting_verifier();
    verifier.set_key_server(client(&mock));
    for decoy in [
        machine.with(|m| m.leaf.remove(PRODUCT_NAME)),
        machine.with(|m| _ = m.leaf.set(PRODUCT_NAME, text("Genoa"))),
    ] {
        let decoy = decoy.leaf.signed_by(&machine.aik);
        let table = guid_table(&[(VCEK, &decoy), (VCEK, &leaf), (ASK, &intermediate)]);
        let judged = verifier.verify(&machine.evidence_with(&table), &evidence_policy(""));
        assert_eq!(failed(judged), ["revocation"]);
        let lists: Vec<_> =
            mock.take_requests().into_iter().filter(|path| path.ends_with("crl")).collect();
        assert_eq!(lists, ["/vcek/v1/Milan/crl"]);
    }
}

#[test]
fn a_mirror_is_not_trusted_and_cannot_spoil_the_cache() {
    let (machine, forger) = (Machine::new(), Machine::new());
    let mock = MockKds::serving(forger.chain(), Some(forger.root.list(&[], GOOD_UNTIL)));
    let cache = tempfile::tempdir().unwrap();
    let mut verifier = machine.trusting_verifier();
    verifier.set_key_server(client(&mock).with_cache(cache.path()));
    assert_eq!(
        failed(verifier.verify_snp(&machine.signed_report(), &policy(""))),
        ["report-signature"]
    );
    assert_eq!(fs::read_dir(cache.path()).unwrap().count(), 0);
    assert!(!failed(verifier.verify_snp(&forger.signed_report(), &policy(""))).is_empty());
}

#[test]
fn a_cache_that_cannot_be_written_costs_only_time() {
    let machine = Machine::new();
    let mock = MockKds::serving(machine.chain(), Some(empty_list(&machine)));
    let not_a_folder = tempfile::NamedTempFile::new().unwrap();
    judge(&machine, client(&mock).with_cache(not_a_folder.path())).unwrap();
}

#[test]
fn a_mirrors_address_must_be_a_url() {
    for url in ["", "mirror.invalid", "ftp://mirror.invalid", "http://mirror.invalid/?a"] {
        assert_error!(KeyServer::mirror(url), Input, "wanted a URL");
    }
}
