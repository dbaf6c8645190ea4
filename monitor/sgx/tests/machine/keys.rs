//! EGETKEY: its checks, what each key depends on, and known answers.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use sha2::{Digest, Sha256};

use crate::model::error::*;
use crate::model::key_name::*;
use crate::model::key_policy::{
    CONFIGID, ISVEXTPRODID, ISVFAMILYID, MRENCLAVE, MRSIGNER, NOISVPRODID,
};
use crate::model::*;

/// An enclave that may have every key, and whose identity has no field at zero.
pub fn with_every_field(plan: &mut Plan) {
    plan.set(attribute::KSS | attribute::PROVISIONKEY | attribute::EINITTOKEN_KEY);
    let Plan { secs, sig, .. } = plan;
    (secs.attributes.xfrm, secs.miscselect) = (7, miscselect::EXINFO);
    (secs.config_id, secs.config_svn) = ([0xc0; 64], 5);
    (sig.isv_family_id, sig.isv_ext_prod_id) = ([0xfa; 16], [0xe7; 16]);
}

/// A request for older versions than those of [`with_every_field`].
fn request(key_name: u16, key_policy: u16) -> KeyRequest {
    KeyRequest {
        key_name,
        key_policy,
        isv_svn: 6,
        cpu_svn: CpuSvn {
            guest_svn: [1, 1, 0, 0],
            tcb: [2, 1, 0, 0, 0, 0, 8, 115],
            reserved: [0; 4],
        },
        attribute_mask: Attributes { flags: attribute::KSS | attribute::MODE64BIT, xfrm: 6 },
        key_id: [0x1d; 32],
        misc_mask: 0xf000_0001,
        config_svn: 4,
        ..KeyRequest::new_zeroed()
    }
}

/// Sealed data depends on these answers: no later version may change one. They were computed from
/// the definition in `docs/evidence.md` with Python's `hmac`, not by the code under test.
#[test]
fn keys_of_version_1_never_change() {
    let enclave = Enclave::launch_with(with_every_field);
    assert_eq!(
        hex::encode(enclave.mrenclave()),
        "fc254036e7851eff9fa6db5b46f6d7f9cbd1bf9624f9d3202fe8470ebf08bacb"
    );
    assert_eq!(
        hex::encode(enclave.plan.signer.mrsigner()),
        "c4d2d90099f85573b0e19b8c85dfb6d0b35ee8f3a4feb7088bf8ecc954b37b8e"
    );
    let mut cpu = enclave.enter();
    let mut key = |name, policy| hex::encode(cpu.egetkey(&request(name, policy)).unwrap());
    for (name, policy, expected) in [
        (SEAL, 0, "099f5e385fd6d45825809a47e39852e7"),
        (SEAL, MRENCLAVE, "5249838a651b091faee31e2d26b3b51f"),
        (SEAL, MRSIGNER, "edb28341aede0807ae3633f2f3ec1c69"),
        (SEAL, MRSIGNER | NOISVPRODID, "9a1de8abf2a5178ef298cda1fbec6ee7"),
        (SEAL, MRSIGNER | CONFIGID, "88914a01c62f4e40261f6533e8d1e7d1"),
        (SEAL, MRSIGNER | ISVFAMILYID, "b46f0d3d2bfce15a9118f204a096df73"),
        (SEAL, MRSIGNER | ISVEXTPRODID, "3880e47ee93f5361c584500ade5c2757"),
        (PROVISION_SEAL, 0, "66949cc7a9de2e91a5690de7b60f1580"),
        (PROVISION, 0, "0409adee391891eafc8a600e5f4a42af"),
        (EINITTOKEN, 0, "4b30c0c7dd36f9669f3869bda147ceee"),
    ] {
        assert_eq!(key(name, policy), expected, "key {name}, policy {policy:#x}");
    }

    // Every policy of every key that outlives a boot.
    let names = [EINITTOKEN, PROVISION, PROVISION_SEAL, SEAL];
    let all: String = (0..4 * 64u16).map(|n| key(names[usize::from(n / 64)], n % 64)).collect();
    assert_eq!(
        hex::encode(Sha256::digest(all)),
        "8c08ea6a60b03f126f72f3bfe09c072b4baf9233b46e8c9c6eb68146d37d8e0f"
    );
}

#[test]
fn keys_of_a_plain_debug_enclave_never_change() {
    let mut cpu = Enclave::launch_with(|plan| plan.set(attribute::DEBUG)).enter();
    let request = KeyRequest { key_name: SEAL, key_policy: MRSIGNER, ..KeyRequest::new_zeroed() };
    assert_eq!(cpu.egetkey(&request).map(hex::encode).unwrap(), "10d20b38692244828c81e0d46958e1b4");
}

/// The keys that the manual derives differently, with each policy bit of the two that take one.
const KEYS: [(&str, u16, u16); 17] = [
    ("token", EINITTOKEN, 0x3f),
    ("provision", PROVISION, 0x3f),
    ("report", REPORT, 0x3f),
    ("pseal", PROVISION_SEAL, 0),
    ("pseal+enclave", PROVISION_SEAL, MRENCLAVE),
    ("pseal+signer", PROVISION_SEAL, MRSIGNER),
    ("pseal+noprod", PROVISION_SEAL, NOISVPRODID),
    ("pseal+config", PROVISION_SEAL, CONFIGID),
    ("pseal+family", PROVISION_SEAL, ISVFAMILYID),
    ("pseal+extprod", PROVISION_SEAL, ISVEXTPRODID),
    ("seal", SEAL, 0),
    ("seal+enclave", SEAL, MRENCLAVE),
    ("seal+signer", SEAL, MRSIGNER),
    ("seal+noprod", SEAL, NOISVPRODID),
    ("seal+config", SEAL, CONFIGID),
    ("seal+family", SEAL, ISVFAMILYID),
    ("seal+extprod", SEAL, ISVEXTPRODID),
];

fn keys(enclave: &Enclave, change: impl Fn(&mut KeyRequest)) -> [[u8; 16]; 17] {
    let mut cpu = enclave.enter();
    KEYS.map(|(_, name, policy)| {
        let mut request = request(name, policy);
        change(&mut request);
        cpu.egetkey(&request).unwrap()
    })
}

/// The names in [`KEYS`] of those that differ from the usual ones. `seal*` is all that start so.
fn changed(other: [[u8; 16]; 17]) -> String {
    let usual = keys(&Enclave::launch_with(with_every_field), |_| ());
    let names = |keep: &dyn Fn(usize) -> bool| {
        (0..KEYS.len())
            .filter(|&index| keep(index))
            .map(|index| KEYS[index].0)
            .collect::<Vec<_>>()
            .join(" ")
    };
    let group = |name| names(&|index| KEYS[index].1 == name);
    let changed = names(&|index| usual[index] != other[index]);
    changed.replace(&group(PROVISION_SEAL), "pseal*").replace(&group(SEAL), "seal*")
}

const EVERY_KEY: &str = "token provision report pseal* seal*";
const ALL_BUT_REPORT: &str = "token provision pseal* seal*";

fn of_enclave(change: impl FnOnce(&mut Plan)) -> String {
    let enclave = Enclave::launch_with(|plan| {
        with_every_field(plan);
        change(plan);
    });
    changed(keys(&enclave, |_| ()))
}

rules! { of_enclave;
    keys_that_depend_on_mrenclave: "report seal+enclave", |plan| plan.code.push(0x90);
    keys_that_depend_on_mrsigner: "token provision pseal* seal+signer", |plan| plan.signer = &SIGNERS[1];
    keys_that_depend_on_isvfamilyid: "pseal+family seal+family", |plan| plan.sig.isv_family_id[15] ^= 1;
    keys_that_depend_on_isvextprodid: "pseal+extprod seal+extprod", |plan| plan.sig.isv_ext_prod_id[15] ^= 1;
    keys_that_depend_on_configid: "report pseal+config seal+config", |plan| plan.secs.config_id[63] ^= 1;
    all_keys_but_report_and_noisvprodid_depend_on_isvprodid:
        "token provision pseal pseal+enclave pseal+signer pseal+config pseal+family pseal+extprod \
         seal seal+enclave seal+signer seal+config seal+family seal+extprod",
        |plan| plan.sig.isv_prod_id ^= 0x100;
    every_key_depends_on_debug_whatever_the_mask: EVERY_KEY, |plan| plan.set(attribute::DEBUG);
    every_key_depends_on_xfrm_in_the_mask: EVERY_KEY, |plan| plan.secs.attributes.xfrm = 3;
    every_key_depends_on_miscselect_in_the_mask: EVERY_KEY, |plan| plan.secs.miscselect = 0;
    only_the_report_key_depends_on_xfrm_outside_the_mask: "report", |plan| plan.secs.attributes.xfrm |= 0x200;
    a_newer_enclave_gets_the_older_keys: "", |plan| plan.sig.isv_svn += 1;
    a_newer_configuration_gets_the_older_keys: "report", |plan| plan.secs.config_svn += 1;
    no_key_depends_on_the_date_of_signing: "", |plan| plan.sig.date = 0x2030_0101;
}

fn of_request(change: impl Fn(&mut KeyRequest)) -> String {
    changed(keys(&Enclave::launch_with(with_every_field), change))
}

rules! { of_request;
    keys_that_depend_on_keyid: "token report seal*", |request| request.key_id[31] ^= 1;
    keys_that_depend_on_isvsvn: ALL_BUT_REPORT, |request| request.isv_svn -= 1;
    keys_that_depend_on_configsvn: "pseal+config seal+config", |request| request.config_svn -= 1;
    keys_that_depend_on_the_guest_svn: ALL_BUT_REPORT, |request| request.cpu_svn.guest_svn[0] -= 1;
    keys_that_depend_on_the_tcb: ALL_BUT_REPORT, |request| request.cpu_svn.tcb[7] -= 1;
    keys_that_depend_on_the_attribute_mask: "provision pseal* seal*", |request| request.attribute_mask.flags ^= 1 << 63;
    keys_that_depend_on_the_misc_mask: "provision pseal* seal*", |request| request.misc_mask ^= 2;
    keys_that_depend_on_the_policy: "pseal* seal*", |request| request.key_policy ^= MRSIGNER;
}

fn of_machine(change: impl FnOnce(&mut nsgx_sgx::Config)) -> String {
    changed(keys(&Enclave::launch_in(&World::with(change), with_every_field), |_| ()))
}

rules! { of_machine;
    only_the_report_key_changes_at_a_reboot: "report", |config| config.seed[31] ^= 1;
    a_newer_monitor_gets_the_older_keys: "report", |config| config.cpu_svn.guest_svn[0] += 1;
    newer_firmware_gets_the_older_keys: "report", |config| config.cpu_svn.tcb[0] += 1;
    no_key_depends_on_the_size_of_the_epc: "", |config| config.max_pages += 1;
}

#[test]
fn keys_that_depend_on_the_chip() {
    let enclave = Enclave::launch_with(with_every_field);
    *enclave.world.psp.lock().unwrap() = Some([1; 32]);
    assert_eq!(changed(keys(&enclave, |_| ())), ALL_BUT_REPORT);
}

/// RAX for the token, provisioning, provisioning seal, report and seal keys. A refusal must set ZF
/// and write no key.
fn codes(enclave: &Enclave, change: impl Fn(&mut KeyRequest)) -> [u32; 5] {
    let mut cpu = enclave.enter();
    [EINITTOKEN, PROVISION, PROVISION_SEAL, REPORT, SEAL].map(|name| {
        let mut request = KeyRequest { config_svn: 0, ..request(name, 0) };
        change(&mut request);
        cpu.write(DATA + 512, &[0u8; 32]).unwrap();
        cpu.registers.rflags |= flag::STATUS;
        let code = cpu.egetkey(&request).err().unwrap_or(OK);
        let [key, next]: [[u8; 16]; 2] = cpu.read(DATA + 512).unwrap();
        assert_eq!((key == [0; 16], next), (code != OK, [0; 16]));
        assert_eq!(cpu.registers.rflags & flag::STATUS, if code == OK { 0 } else { flag::ZF });
        code
    })
}

fn asking(change: impl Fn(&mut KeyRequest)) -> [u32; 5] {
    codes(&Enclave::launch_with(with_every_field), change)
}

const fn unless_report(code: u32) -> [u32; 5] {
    [code, code, code, OK, code]
}

rules! { asking;
    egetkey_takes_the_current_versions: [OK; 5], |it| (it.cpu_svn, it.isv_svn, it.config_svn) = (CPU_SVN, 7, 5);
    egetkey_takes_versions_zero: [OK; 5], |it| (it.cpu_svn, it.isv_svn) = (CpuSvn::default(), 0);
    egetkey_compares_the_guest_svn_as_one_number: [OK; 5], |it| it.cpu_svn.guest_svn = [0xff, 0, 0, 0];
    egetkey_refuses_higher_guest_svn: unless_report(INVALID_CPUSVN), |it| it.cpu_svn.guest_svn = (GUEST_SVN + 1).to_le_bytes();
    egetkey_refuses_reserved_cpusvn_byte: unless_report(INVALID_CPUSVN), |it| it.cpu_svn.reserved[3] = 1;
    egetkey_refuses_higher_isvsvn: unless_report(INVALID_ISVSVN), |it| it.isv_svn = 8;
    egetkey_refuses_higher_configsvn: [OK, OK, INVALID_ISVSVN, OK, INVALID_ISVSVN], |it| it.config_svn = 6;
    egetkey_checks_cpusvn_before_isvsvn: unless_report(INVALID_CPUSVN), |it| (it.cpu_svn.tcb[0], it.isv_svn) = (4, 8);
    egetkey_refuses_unknown_key_names: [INVALID_KEYNAME; 5], |it| it.key_name += 5;
}

#[test]
fn egetkey_refuses_a_tcb_with_any_component_higher() {
    for (index, current) in TCB.into_iter().enumerate() {
        let codes = asking(|request| {
            request.cpu_svn.tcb = [0; 8];
            request.cpu_svn.tcb[index] = current + 1;
        });
        assert_eq!(codes, unless_report(INVALID_CPUSVN), "byte {index}");
    }
}

fn having(attributes: u64) -> [u32; 5] {
    codes(&Enclave::launch_with(|plan| plan.set(attributes)), |_| ())
}

rules! { having;
    a_plain_enclave_gets_only_report_and_seal_keys: [INVALID_ATTRIBUTE, INVALID_ATTRIBUTE, INVALID_ATTRIBUTE, OK, OK], 0;
    provisionkey_opens_both_provisioning_keys: [INVALID_ATTRIBUTE, OK, OK, OK, OK], attribute::PROVISIONKEY;
    einittoken_key_opens_the_token_key: [OK, INVALID_ATTRIBUTE, INVALID_ATTRIBUTE, OK, OK], attribute::EINITTOKEN_KEY;
}

#[test]
fn without_the_psp_only_report_keys_are_given() {
    let enclave = Enclave::launch_with(with_every_field);
    *enclave.world.psp.lock().unwrap() = None;
    assert_eq!(codes(&enclave, |_| ()), unless_report(INVALID_CPUSVN));
}

/// A request of an enclave without KSS.
fn malformed(change: impl FnOnce(&mut KeyRequest)) -> Result<u64, Exit> {
    let mut request = KeyRequest { key_name: SEAL, ..KeyRequest::new_zeroed() };
    change(&mut request);
    let mut cpu = Enclave::launch().enter();
    cpu.write(DATA, &request)?;
    cpu.enclu(enclu::EGETKEY, [DATA, HEAP, 0])
}

rules! { malformed;
    egetkey_takes_both_old_policies_without_kss: Ok(0), |it| it.key_policy = MRENCLAVE | MRSIGNER;
    egetkey_refuses_first_reserved_field: Err(AEX_GP), |it| it.reserved1[1] = 1;
    egetkey_refuses_last_reserved_field: Err(AEX_GP), |it| it.reserved2[433] = 1;
    egetkey_refuses_reserved_policy_bit: Err(AEX_GP), |it| it.key_policy = 0x40;
    egetkey_refuses_noisvprodid_without_kss: Err(AEX_GP), |it| it.key_policy = NOISVPRODID;
    egetkey_refuses_configid_without_kss: Err(AEX_GP), |it| it.key_policy = CONFIGID;
    egetkey_refuses_isvfamilyid_without_kss: Err(AEX_GP), |it| it.key_policy = ISVFAMILYID;
    egetkey_refuses_isvextprodid_without_kss: Err(AEX_GP), |it| it.key_policy = ISVEXTPRODID;
    egetkey_refuses_configsvn_without_kss: Err(AEX_GP), |it| it.config_svn = 1;
}

#[test]
fn a_slow_psp_stalls_no_other_thread_and_the_keys_page_stays() {
    let enclave = Enclave::launch_with(with_every_field);
    let (world, mut cpu) = (enclave.world.clone(), enclave.enter());
    let stalled = world.psp.lock().unwrap();
    let waiting = thread::spawn(move || cpu.egetkey(&request(SEAL, 0)));
    while world.psp_requests.load(SeqCst) == 0 && !waiting.is_finished() {
        thread::yield_now();
    }
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        enclave.enter_at(TCS_2).eexit();
        enclave.must(leaf::EBLOCK, DATA, 0);
        enclave.track();
        sender.send(enclave.world.run(enclave.world.ewb(enclave.page(DATA))))
    });
    let status = receiver.recv_timeout(Duration::from_secs(120));
    drop(stalled);
    assert_eq!(status, Ok(NOT_TRACKED));
    assert!(waiting.join().unwrap().is_ok());
}
