use igvm::IgvmDirectiveHeader;
use nsgx_abi::launch::BASE;
use nsgx_attestation::launch_digest;
use p384::ecdsa::signature::Signer;
use p384::ecdsa::{Signature, SigningKey};
use p384::pkcs8::{EncodePrivateKey, EncodePublicKey, LineEnding};
use zerocopy::IntoBytes;

use super::*;

const SECTIONS: [[u32; 3]; 4] = [
    [0x80_0000, 0x9000, 1],
    [0x80_d000, 0x1000, 2],
    [0x80_e000, 0x1000, 3],
    [0x80_f000, 0x1000, 4],
];

/// Two pages with nothing but SEV metadata.
fn made_up_firmware(sections: &[[u32; 3]]) -> Vec<u8> {
    let count = u32::try_from(sections.len()).unwrap();
    let mut file = [b"ASEV", [16 + 12 * count, 1, count].as_bytes(), sections.as_bytes()].concat();
    let table = [
        8192_u32.as_bytes(),
        22_u16.as_bytes(),
        &firmware::METADATA_GUID,
        40_u16.as_bytes(),
        &firmware::TABLE_GUID,
        &[0; 32],
    ]
    .concat();
    file.resize(8192 - table.len(), 0);
    [file, table].concat()
}

/// An ELF file with one page of code and a compiler's comment.
fn made_up_monitor(fill: u8) -> Vec<u8> {
    let strings = b"\0.comment\0rustc version 1.2.3\0";
    let mut file = [
        &b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x02\0\x3e\0\x01\0\0\0"[..],
        [0x10_0000_u64, 64, 120].as_bytes(),
        [0_u16, 0, 64, 56, 1, 64, 2, 1].as_bytes(),
        [1_u64, 4096, 0x10_0000, 0x10_0000, 4096, 4096, 4096].as_bytes(),
        &[0; 64],
        [3 << 32 | 1_u64, 0, 0, 248, strings.len() as u64, 0, 1, 0].as_bytes(),
        strings,
    ]
    .concat();
    file.resize(8192, fill);
    file
}

fn key() -> SigningKey {
    SigningKey::from_slice(&[7; 48]).unwrap()
}

fn with_recipe<T>(change: impl FnOnce(Recipe<'_>) -> T) -> T {
    let (monitor, firmware) = (&made_up_monitor(1), &made_up_firmware(&SECTIONS));
    change(Recipe {
        monitor,
        firmware,
        id_key: None,
        svn: 3,
        guest_policy: DEFAULT_GUEST_POLICY,
        allow_no_timer: false,
        debug_swap: false,
        show_avx512: false,
    })
}

fn directives(image: &[u8]) -> Vec<IgvmDirectiveHeader> {
    nsgx_igvm::parse(image).unwrap().directives().to_vec()
}

#[test]
fn digest_follows_monitor_and_firmware_but_not_the_signer() {
    let digest = |recipe: Recipe<'_>| launch_digest(&build(&recipe).unwrap()).unwrap();
    let mut firmware = made_up_firmware(&SECTIONS);
    firmware[1000] = 1;
    let plain = with_recipe(digest);
    assert_eq!(plain, with_recipe(|r| digest(Recipe { id_key: Some(&key()), svn: 9, ..r })));
    assert_ne!(plain, with_recipe(|r| digest(Recipe { monitor: &made_up_monitor(2), ..r })));
    assert_ne!(plain, with_recipe(|r| digest(Recipe { allow_no_timer: true, ..r })));
    assert_ne!(plain, with_recipe(|r| digest(Recipe { show_avx512: true, ..r })));
    assert_ne!(plain, with_recipe(|r| digest(Recipe { firmware: &firmware, ..r })));
}

#[test]
fn parameters_change_neither_digest_nor_id_block() {
    let image = with_recipe(|r| build(&Recipe { id_key: Some(&key()), ..r })).unwrap();
    let sizes = Sizes { cpus: 4, memory: 8 << 30, epc: 5 << 30, epc_max: 6 << 30 };
    let resized = with_parameters(&image, &sizes, Some(Default::default())).unwrap();
    assert_eq!(launch_digest(&image).unwrap(), launch_digest(&resized).unwrap());
    assert_eq!(directives(&image).last(), directives(&resized).last());

    let mut end = BASE;
    for directive in directives(&resized) {
        if let IgvmDirectiveHeader::RequiredMemory { gpa, number_of_bytes, .. } = directive {
            assert_eq!(gpa, end);
            end += u64::from(number_of_bytes);
        }
    }
    assert_eq!(end, sizes.parameters().unwrap().end().0);
}

#[test]
fn parameters_come_before_all_pages_and_the_vmsa_is_last_and_in_the_monitors_range() {
    let directives = directives(&with_recipe(|recipe| build(&recipe)).unwrap());
    let first_page =
        directives.iter().position(|found| matches!(found, IgvmDirectiveHeader::PageData { .. }));
    let (last, pages) = directives[first_page.unwrap()..].split_last().unwrap();
    assert!(pages.iter().all(|found| matches!(found, IgvmDirectiveHeader::PageData { .. })));
    assert!(matches!(last, IgvmDirectiveHeader::SnpVpContext { gpa, .. } if *gpa == BASE + 0x6000));
}

#[test]
fn sizes_that_the_monitor_would_refuse_are_refused() {
    for (sizes, cause) in [
        (Sizes { cpus: 0, ..Sizes::DEFAULT }, "vCPUs"),
        (Sizes { cpus: nsgx_abi::launch::MAX_CPUS + 1, ..Sizes::DEFAULT }, "vCPUs"),
        (Sizes { memory: u64::MAX, ..Sizes::DEFAULT }, "RAM"),
        (Sizes { epc: 0, ..Sizes::DEFAULT }, "empty"),
        (Sizes { epc_max: u64::MAX, ..Sizes::DEFAULT }, "at most 64 GiB"),
    ] {
        assert!(sizes.parameters().unwrap_err().to_string().contains(cause));
    }
}

#[test]
fn signing_in_two_steps_gives_the_image_of_one() {
    let key = key();
    let public = key.verifying_key().to_public_key_pem(LineEnding::CRLF).unwrap();
    with_recipe(|recipe| {
        let block = Unsigned::new(&recipe).unwrap().id_block().unwrap();
        let signature: Signature = key.sign(block.as_bytes());
        for form in [signature.to_der().as_bytes(), &signature.to_bytes()] {
            let attached = signing::attach(&block, form, public.as_bytes()).unwrap();
            let image = Unsigned::new(&recipe).unwrap().finish(Some(attached)).unwrap();
            assert_eq!(image, build(&Recipe { id_key: Some(&key), ..recipe }).unwrap());
        }
        let other = Unsigned::new(&Recipe { svn: 4, ..recipe }).unwrap().id_block().unwrap();
        let error = signing::attach(&other, &signature.to_bytes(), public.as_bytes()).unwrap_err();
        assert!(error.to_string().contains("same options"));
    });
}

#[test]
fn id_key_is_read_with_text_and_crlf_around_it() {
    let path = std::env::temp_dir().join(format!("nsgx-id-key-{}", std::process::id()));
    let secret = p384::SecretKey::from(key());
    for pem in [
        secret.to_pkcs8_pem(LineEnding::CRLF).unwrap(),
        secret.to_sec1_pem(LineEnding::LF).unwrap(),
    ] {
        fs::write(&path, format!("\u{feff}my key\r\n{}  \r\n", *pem)).unwrap();
        assert_eq!(read_id_key(&path).unwrap(), key());
    }
    fs::write(&path, "no key").unwrap();
    assert!(read_id_key(&path).unwrap_err().to_string().contains("openssl genpkey"));
    fs::remove_file(path).unwrap();
}

#[test]
fn unusable_firmware_is_refused_with_its_cause() {
    let with = |section| made_up_firmware(&[&SECTIONS[..], &[section]].concat());
    for (file, cause) in [
        (Vec::new(), "no SEV metadata"),
        (vec![0xff; 8192], "no SEV metadata"),
        (made_up_firmware(&SECTIONS)[4096..].to_vec(), "no SEV metadata"),
        (made_up_firmware(&SECTIONS[..3]), "no SVSM calling area"),
        (with([0x80_8000, 0x2000, 1]), "overlapping"),
        (with([0xffff_f000, 0x1000, 1]), "overlapping"),
        (with([0x90_0000, 0x1000, 9]), "unknown kind"),
    ] {
        let error = firmware::describe(&file).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
