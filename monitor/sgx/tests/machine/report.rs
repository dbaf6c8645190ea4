//! EREPORT: local attestation, and reports for the quoting identity.

use aes::Aes128;
use cmac::{Cmac, KeyInit, Mac};
use nsgx_abi::evidence::QUOTING_MEASUREMENT;

use crate::keys::with_every_field;
use crate::model::*;

fn target_of(cpu: &mut Cpu) -> TargetInfo {
    let body = cpu.ereport(&TargetInfo::new_zeroed(), [0; 64]).body;
    let ReportBody {
        mrenclave: measurement, attributes, config_svn, miscselect, config_id, ..
    } = body;
    TargetInfo {
        measurement,
        attributes,
        config_svn,
        miscselect,
        config_id,
        ..TargetInfo::new_zeroed()
    }
}

/// Checks a report as an enclave does.
fn verifies(cpu: &mut Cpu, report: &Report) -> bool {
    let request = KeyRequest {
        key_name: key_name::REPORT,
        key_id: report.key_id,
        ..KeyRequest::new_zeroed()
    };
    let mac = Cmac::<Aes128>::new(&cpu.egetkey(&request).unwrap().into());
    mac.chain_update(report.body.as_bytes()).verify(&report.mac.into()).is_ok()
}

/// Whether an enclave accepts the report that another has aimed at a changed TARGETINFO.
fn aimed(change: impl FnOnce(&mut TargetInfo)) -> bool {
    let verifier = Enclave::launch_with(with_every_field);
    let mut cpu = verifier.enter();
    let mut target = target_of(&mut cpu);
    change(&mut target);
    verifies(&mut cpu, &verifier.neighbour().enter().ereport(&target, [1; 64]))
}

rules! { aimed;
    the_target_verifies_a_report: true, |_| ();
    ereport_ignores_reserved_fields_of_the_target: true, |target| target.reserved3[0] = 1;
    a_report_is_bound_to_the_targets_measurement: false, |target| target.measurement[31] ^= 1;
    a_report_is_bound_to_the_targets_attributes: false, |target| target.attributes.flags ^= attribute::DEBUG;
    a_report_is_bound_to_the_targets_xfrm: false, |target| target.attributes.xfrm ^= 4;
    a_report_is_bound_to_the_targets_miscselect: false, |target| target.miscselect ^= 1;
    a_report_is_bound_to_the_targets_configid: false, |target| target.config_id[63] ^= 1;
    a_report_is_bound_to_the_targets_configsvn: false, |target| target.config_svn ^= 1;
}

#[test]
fn ereport_gives_the_whole_identity_and_nothing_else() {
    let enclave = Enclave::launch_with(with_every_field);
    let Plan { secs, sig, signer, .. } = &enclave.plan;
    let expected = ReportBody {
        cpu_svn: CPU_SVN,
        miscselect: secs.miscselect,
        isv_ext_prod_id: sig.isv_ext_prod_id,
        attributes: Attributes {
            flags: secs.attributes.flags | attribute::INIT,
            ..secs.attributes
        },
        mrenclave: enclave.mrenclave(),
        mrsigner: signer.mrsigner(),
        config_id: secs.config_id,
        isv_prod_id: sig.isv_prod_id,
        isv_svn: sig.isv_svn,
        config_svn: secs.config_svn,
        isv_family_id: sig.isv_family_id,
        report_data: [0xda; 64],
        ..ReportBody::new_zeroed()
    };
    assert_eq!(enclave.enter().ereport(&TargetInfo::new_zeroed(), [0xda; 64]).body, expected);
}

#[test]
fn ereport_changes_no_register_and_only_432_bytes() {
    let mut cpu = Enclave::launch().enter();
    cpu.load(enclu::EREPORT, [DATA, DATA, HEAP]);
    cpu.registers.rflags |= flag::STATUS;
    let before = cpu.registers;
    cpu.execute().unwrap();
    assert_eq!(cpu.registers, Registers { rip: CODE + 3, ..before });
    assert_eq!(cpu.read(HEAP + 432), Ok([HEAP_BYTE; 80]));
}

#[test]
fn a_report_does_not_verify_after_a_reboot() {
    let mut cpu = Enclave::launch().enter();
    let target = target_of(&mut cpu);
    let report = cpu.ereport(&target, [0; 64]);
    let mut later = Enclave::launch_in(&World::with(|config| config.seed[0] ^= 1), |_| ()).enter();
    assert!(verifies(&mut cpu, &report) && !verifies(&mut later, &report));
    assert_ne!(later.ereport(&target, [0; 64]).key_id, report.key_id);
}

#[test]
fn only_an_unchanged_report_for_the_quoting_identity_is_quoted() {
    let enclave = Enclave::launch();
    let quoted = |report: [u8; 432]| enclave.world.machine.verify_quoting_report(&report);
    let mut cpu = enclave.enter();
    let quoting = TargetInfo { measurement: QUOTING_MEASUREMENT, ..TargetInfo::new_zeroed() };
    let report = zerocopy::transmute!(cpu.ereport(&quoting, [3; 64]));
    assert!(quoted(report));
    for index in 0..432 {
        let mut changed: [u8; 432] = report;
        changed[index] ^= 1;
        assert!(!quoted(changed), "byte {index}");
    }
    let own = target_of(&mut cpu);
    assert!(!quoted(zerocopy::transmute!(cpu.ereport(&own, [3; 64]))));
}

#[test]
fn the_quoting_identity_reports_to_any_enclave_and_never_to_itself() {
    let enclave = Enclave::launch();
    let (machine, mut cpu) = (&enclave.world.machine, enclave.enter());
    let report = machine.report_as_quoting(&target_of(&mut cpu), [7; 32]).unwrap();
    assert!(verifies(&mut cpu, &report));
    assert_eq!(report.body.report_data, *[[7; 32], [0; 32]].as_flattened());
    assert_eq!((report.body.mrenclave, report.body.attributes.flags), (QUOTING_MEASUREMENT, 0));
    assert!(!machine.verify_quoting_report(&zerocopy::transmute!(report)));

    // A reserved field is no part of the report key, so it can't disguise the target.
    let mut quoting = TargetInfo { measurement: QUOTING_MEASUREMENT, ..TargetInfo::new_zeroed() };
    assert_eq!(machine.report_as_quoting(&quoting, [7; 32]), None);
    quoting.reserved3[0] = 1;
    assert_eq!(machine.report_as_quoting(&quoting, [7; 32]), None);
}
