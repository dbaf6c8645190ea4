//! Reports and chains of which no real sample is at hand, signed by a made-up machine.

use nsgx_attestation::{Outcome, Product, Verifier, parse_time};
use x509_cert::der::asn1::OctetString;
use x509_cert::ext::pkix::{BasicConstraints, KeyUsage, KeyUsages};

use crate::support::forge::{BASIC_CONSTRAINTS, HARDWARE_ID, NOW, PRODUCT_NAME, PROVIDER};
use crate::support::forge::{Draft, Key, Machine, der, text};
use crate::support::{assert_error, failed, flipped, outcome, policy};

const NONE: [&str; 0] = [];

#[track_caller]
fn failures(change: impl FnOnce(&mut Machine)) -> Vec<&'static str> {
    failed(Machine::new().with(change).judge_report(""))
}

fn make_turin(machine: &mut Machine) {
    machine.become_cpu([0x1a, 0x11, 0], 4, 200);
}

#[test]
fn a_made_up_chain_passes_only_under_its_own_root() {
    let machine = Machine::new();
    assert_eq!(failed(machine.judge_report("")), NONE);
    for mut verifier in [Verifier::new(), Machine::new().trusting_verifier()] {
        verifier.set_time(parse_time(NOW).unwrap());
        verifier.add_certificates(&machine.chain().concat()).unwrap();
        assert_eq!(failed(verifier.verify_snp(&machine.signed_report(), &policy(""))).len(), 1);
    }
}

#[test]
fn versions_2_to_6_are_read_and_have_mitigations_from_5() {
    for version in 2..=6 {
        let machine = Machine::new().with(|machine| {
            machine.report.version = version;
            // Version 6 has extended TCBs here.
            machine.report.reserved3[24..120].fill(if version == 6 { 7 } else { 0 });
            (machine.report.launch_mitigations, machine.report.current_mitigations) = (1, 3);
        });
        let snp = machine.judge_report("").unwrap().claims.unwrap().snp;
        assert_eq!(snp.cpu.is_some(), version > 2);
        let mitigations = snp.launch_mitigations.zip(snp.current_mitigations);
        assert_eq!(mitigations, (version >= 5).then_some((1, 3)));
    }
}

#[test]
fn another_report_version_is_refused_by_name() {
    for version in [0, 1, 7, 0x103] {
        let judged = Machine::new().with(|m| m.report.version = version).judge_report("");
        assert_error!(judged, Refused, format!("SNP report version {version}, wanted 2 to 6"));
    }
}

#[test]
fn turin_has_its_own_tcb_layout_an_fmc_and_a_short_hardware_id() {
    let turin = Machine::new().with(make_turin);
    let tcb = turin.judge_report("").unwrap().claims.unwrap().snp.reported_tcb;
    assert_eq!(tcb.to_string(), "fmc=1,bootloader=2,tee=3,snp=4,microcode=200");
    assert_eq!(failed(turin.judge_report("min-tcb = { fmc = 2 }")), ["min-tcb"]);
    let judge = |change: fn(&mut Machine)| failed(turin.with(change).judge_report(""));
    assert_eq!(judge(|m| m.report.reported_tcb ^= 2), ["certificate-tcb"]);
    assert_eq!(judge(|m| m.leaf.remove("1.3.6.1.4.1.3704.1.3.9")), ["certificate-tcb"]);
    assert_eq!(judge(|m| m.report.chip_id[7] = 0), ["certificate-chip"]);
    assert_eq!(judge(|m| m.report.version = 2), NONE);
}

#[test]
fn a_version_2_report_takes_its_product_from_the_certificate() {
    for (name, product) in [("Milan-B0", Product::Milan), ("Genoa", Product::Genoa)] {
        let machine = Machine::new().with(|machine| {
            (machine.report.version, machine.report.cpuid) = (2, [0; 3]);
            machine.leaf.set(PRODUCT_NAME, text(name));
        });
        assert_eq!(machine.judge_report("").unwrap().claims.unwrap().snp.product, Some(product));
    }
}

#[test]
fn bergamo_and_siena_are_genoa() {
    for name in ["Genoa", "Genoa-B1", "Bergamo", "Siena-A2"] {
        let machine = Machine::new().with(|machine| {
            machine.report.cpuid = [0x19, 0xa0, 2];
            machine.leaf.set(PRODUCT_NAME, text(name));
        });
        assert_eq!(failed(machine.judge_report("product = 'Genoa'")), NONE, "{name}");
        let bare = machine.trusting_verifier().verify_snp(&machine.signed_report(), &policy(""));
        assert_error!(bare, Unavailable, "/vcek/v1/Genoa/c1c1");
    }
}

#[test]
fn the_report_and_the_leaf_must_be_of_one_known_product() {
    assert_eq!(failures(|m| m.report.cpuid = [0x19, 0x11, 1]), ["certificate-product"]);
    assert_eq!(failures(|m| m.report.cpuid = [0x1b, 1, 0]), ["certificate-product"]);
    assert_eq!(failures(|m| m.leaf.remove(PRODUCT_NAME)), ["certificate-product"]);
}

#[test]
fn the_leaf_must_name_the_reports_chip_and_each_component_of_its_tcb() {
    assert_eq!(failures(|m| m.report.chip_id[63] = 0), ["certificate-chip"]);
    assert_eq!(failures(|m| _ = m.leaf.set(HARDWARE_ID, vec![0xc1; 8])), ["certificate-chip"]);
    for byte in [0, 1, 6, 7] {
        assert_eq!(failures(|m| m.report.reported_tcb ^= 1 << (8 * byte)), ["certificate-tcb"]);
    }
    let octets = der(OctetString::new([0xc1; 64]).unwrap());
    assert_eq!(failures(|m| _ = m.leaf.set(HARDWARE_ID, octets)), NONE);
}

#[test]
fn tcb_values_above_127_are_not_negative() {
    let high =
        |m: &mut Machine| m.set_tcb([128, 255, 0, 0, 0, 0, 129, 254], [1, 2, 4, 5, 6, 7, 3, 8]);
    let machine = Machine::new().with(high);
    assert_eq!(failed(machine.judge_report("min-tcb = { bootloader = 127, tee = 255 }")), NONE);
    assert_eq!(failed(machine.judge_report("min-tcb = { microcode = 255 }")), ["min-tcb"]);
}

#[test]
fn a_masked_chip_id_is_accepted_and_shown_as_unchecked() {
    let machine = Machine::new().with(|m| m.report.chip_id = [0; 64]);
    let verdict = machine.judge_report("").unwrap();
    assert_eq!(outcome(&verdict, "certificate-chip"), Outcome::NotChecked);
    let named = format!("chip-id = '{}'", "00".repeat(64));
    assert_eq!(failed(machine.judge_report(&named)), ["chip-id"]);
    let bare = machine.trusting_verifier().verify_snp(&machine.signed_report(), &policy(""));
    assert_error!(bare, Unavailable, "masks the chip id");
}

#[test]
fn a_vlek_and_a_vcek_do_not_stand_in_for_each_other() {
    let vlek = |machine: &mut Machine| {
        machine.leaf.remove(HARDWARE_ID);
        machine.leaf.set(PROVIDER, text("a cloud"));
    };
    assert_eq!(failures(vlek), ["certificate-key"]);
    assert_eq!(failures(|m| m.report.key_info = 4), ["certificate-key"]);
    let both = Machine::new().with(vlek).with(|m| m.report.key_info = 4);
    assert_eq!(failed(both.judge_report("")), NONE);
    assert_eq!(failed(both.judge_report("signing-key = 'VCEK'")), ["signing-key"]);
}

#[test]
fn a_vleks_cloud_provider_is_a_claim_that_a_policy_can_name() {
    let vlek = Machine::new().with(|machine| {
        machine.report.key_info = 4;
        machine.leaf.remove(HARDWARE_ID);
        machine.leaf.set(PROVIDER, text("CN=a \"cloud\""));
    });
    let open = vlek.judge_report("").unwrap();
    assert_eq!(outcome(&open, "cloud-provider"), Outcome::NotChecked);
    let claims = open.claims.unwrap();
    assert_eq!(claims.snp.cloud_provider.as_deref(), Some("CN=a \"cloud\""));
    let named = "cloud-provider = ['other', 'CN=a \"cloud\"']";
    assert_eq!(failed(vlek.judge_report(named)), NONE);
    assert_eq!(failed(vlek.judge_report("cloud-provider = 'CN=a'")), ["cloud-provider"]);
    assert_eq!(failed(Machine::new().judge_report(named)), ["cloud-provider"]);
    let emitted = nsgx_attestation::Policy::parse(claims.starting_policy().as_bytes()).unwrap();
    assert_eq!(emitted.cloud_provider, ["CN=a \"cloud\""]);
}

#[test]
fn a_report_that_the_host_asked_for_is_refused_whatever_the_policy() {
    let machine = Machine::new().with(|m| m.report.vmpl = u32::MAX);
    assert_error!(machine.judge_report(""), Refused, "the host asked for (VMPL 0xffffffff)");
    assert_eq!(failed(machine.judge_report("vmpl = 0xffffffff")), ["report-requester"]);
}

#[test]
fn an_unknown_product_or_kind_of_key_is_refused_by_its_name() {
    let judge = |cpuid, key: u32| {
        let change = |m: &mut Machine| {
            (m.report.version, m.report.cpuid, m.report.key_info) = (6, cpuid, key << 2)
        };
        Machine::new().with(change).judge_report("")
    };
    assert_error!(judge([0x1a, 0x50, 0], 2), Refused, "found Venice (family 0x1a model 0x50");
    assert_error!(judge([0x1b, 1, 0], 0), Refused, "found an unknown product (family 0x1b");
    assert_error!(judge([0x19, 1, 1], 2), Refused, "signing-key: found a chip-secret VCEK");
    assert_error!(judge([0x19, 1, 1], 5), Refused, "a reserved kind of key (SIGNING_KEY 5)");
}

#[test]
fn an_unsigned_report_or_another_algorithm_is_refused() {
    assert_eq!(failures(|m| m.report.key_info = 7 << 2), ["report-signature"]);
    assert_eq!(failures(|m| m.report.key_info = 2), ["report-signature"]);
    assert_eq!(failures(|m| m.report.signature_algorithm = 2), ["report-signature"]);
}

#[test]
fn a_certificate_from_a_few_minutes_ahead_is_accepted() {
    assert_eq!(failures(|m| m.leaf.validity[0] = "2026-08-01T00:05:00Z"), NONE);
    assert_eq!(failures(|m| m.leaf.validity[0] = "2026-08-01T01:00:00Z"), ["certificate-validity"]);
}

#[test]
fn every_certificate_of_the_chain_must_be_valid() {
    let past = "2026-07-31T23:59:59Z";
    assert_eq!(failures(|m| m.leaf.validity[1] = past), ["certificate-validity"]);
    assert_eq!(failures(|m| m.intermediate.validity[1] = past), ["certificate-validity"]);
    assert_eq!(failures(|m| m.root.validity[1] = past), ["certificate-validity"]);
}

#[test]
fn a_changed_authority_is_refused_the_second_time_too() {
    let machine = Machine::new();
    let [leaf, intermediate, root] = machine.chain();
    // The root that is given has lapsed, so the chain depends on one that is only offered.
    let lapsed = machine.with(|m| m.root.validity[1] = "2021-01-01");
    let changed = |der: &[u8]| flipped(der, der.len() * 8 - 1);
    for (files, expected) in [
        ([&leaf, &intermediate, &root], 0),
        ([&leaf, &changed(&intermediate), &root], 1),
        ([&leaf, &intermediate, &changed(&root)], 1),
    ] {
        let mut verifier = lapsed.trusting_verifier();
        files.into_iter().for_each(|file| verifier.add_certificates(file).unwrap());
        for _ in 0..2 {
            let judged = verifier.verify_snp(&machine.signed_report(), &policy(""));
            assert_eq!(failed(judged).len(), expected);
        }
    }
}

#[test]
fn only_an_authority_may_issue() {
    let no_depth = der(BasicConstraints { ca: true, path_len_constraint: Some(0) });
    let lists_only = der(KeyUsage(KeyUsages::CRLSign.into()));
    for found in [
        failures(|m| m.intermediate.remove(BASIC_CONSTRAINTS)),
        failures(|m| _ = m.root.set(BASIC_CONSTRAINTS, no_depth)),
        failures(|m| _ = m.intermediate.set("2.5.29.15", lists_only)),
        failures(|m| m.leaf.set("1.2.3.4", der(0_u8)).critical = true),
    ] {
        assert_eq!(found, ["certificate-chain"]);
    }
}

#[test]
fn a_reissued_leaf_serves_beside_a_lapsed_one_and_a_fleets() {
    let machine = Machine::new();
    let mut verifier = machine.trusting_verifier();
    let lapsed = machine.with(|m| m.leaf.validity[1] = "2021-01-01");
    verifier.add_certificates(&lapsed.chain().concat()).unwrap();
    for chip in 0..20 {
        let mut other = Draft { key: Key::new(), ..machine.leaf.clone() };
        other.set(HARDWARE_ID, vec![chip; 64]);
        verifier.add_certificates(&other.signed_by(&machine.intermediate.key)).unwrap();
    }
    let judge =
        |verifier: &Verifier| failed(verifier.verify_snp(&machine.signed_report(), &policy("")));
    assert_eq!(judge(&verifier), ["certificate-validity"]);
    verifier.add_certificates(&machine.chain()[0]).unwrap();
    assert_eq!(judge(&verifier), NONE);
}

/// Without a bound on the search, this takes minutes.
#[test]
fn a_file_full_of_chains_that_never_end_is_searched_only_in_part() {
    let machine = Machine::new();
    let (leaf, intermediate) = (&machine.leaf, &machine.intermediate);
    let leaves = (0..300).map(|_| leaf.signed_by(&intermediate.key));
    // A signature is not looked at until a chain is whole, so its end may be anything.
    let signed = intermediate.signed_by(&machine.root.key);
    let others = (0..2000_u16).map(|n| [&signed[..signed.len() - 2], &n.to_le_bytes()].concat());
    let file: Vec<u8> =
        [machine.signed_report()].into_iter().chain(leaves).chain(others).flatten().collect();
    assert_error!(
        Verifier::new().verify_snp(&file, &policy("")),
        Unavailable,
        "'ARK-Milan' is missing"
    );
}

#[test]
fn text_from_a_certificate_is_escaped() {
    let machine = Machine::new().with(|machine| {
        machine.leaf.subject = Draft::new("\u{202e}ok\\1b[2J\\0atrusted", "a", 0).subject;
        machine.leaf.validity[1] = "2021-01-01";
        machine.leaf.set(PRODUCT_NAME, text("Milan-\x1b[2J\r"));
    });
    let Err(nsgx_attestation::Error::Refused(verdict)) = machine.judge_report("") else { panic!() };
    let leaf = &verdict.claims.as_ref().unwrap().certificates[0];
    let mut shown: String = verdict.checks.iter().map(ToString::to_string).collect();
    shown.extend([&leaf.subject[..], leaf.product_name.as_ref().unwrap()]);
    assert!(shown.contains(r"'\u{202e}ok\u{1b}[2J\ntrusted'"), "{shown}");
    assert!(shown.bytes().all(|byte| (b' '..=b'~').contains(&byte)), "{shown}");
}
