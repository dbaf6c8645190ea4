//! Pages that change hands.

use nsgx_abi::call::exit;
use nsgx_abi::snp::rmp::{ALL, READ};
use nsgx_abi::snp::svsm::{self, entry, result};
use nsgx_abi::snp::vmsa::{EFER_SVME, Vmsa, features};
use nsgx_abi::vector::PF;
use nsgx_abi::{LARGE_PAGE, PAGE};

use crate::enclave::{Enclave, OPEN, OUTSIDE};
use crate::host::{self, peek, rights};
use crate::machine::{grant, read, write};
use crate::monitor::{self, invalidate, page, validate};
use crate::second;

const FULL: [u64; 512] = [0x5a5a_5a5a_5a5a_5a5a; 512];

fn is_zero(page: u64) -> bool {
    peek(page) == [!0; 512]
}

pub fn pages_are_zeroed_and_closed_as_they_change_hands() {
    let page = page();
    write(page, FULL);
    assert_eq!(validate(page), result::UNCHANGED);
    assert_eq!(monitor::pvalidate(page | entry::VALIDATE | entry::IGNORE_UNCHANGED), 0);
    assert!(read::<[u64; 512]>(page) == FULL);

    grant(page, 2);
    assert_eq!([invalidate(page), invalidate(page)], [0, result::UNCHANGED]);
    assert_eq!(rights(page), [0; 4]);
    assert!(!is_zero(page));
    assert_eq!(validate(page), 0);
    assert!(is_zero(page), "validation did not zero the page");
    assert_eq!(rights(page), [ALL, ALL, 0, 0]);

    write(page, FULL);
    grant(page, 2);
    grant(page, 3);
    assert_eq!(monitor::lend(0, page), 0);
    assert!(is_zero(page), "lending did not zero the page");
    assert_eq!(rights(page), [ALL, 0, 0, 0]);
    assert_ne!(monitor::lend(1, page), 0);

    // A large page that holds the lent one is neither validated nor invalidated as a whole.
    let large = page & !(LARGE_PAGE - 1) | entry::LARGE;
    assert_ne!(monitor::pvalidate(large), 0);
    assert_ne!(monitor::pvalidate(large | entry::VALIDATE | entry::IGNORE_UNCHANGED), 0);
    assert_eq!(rights(page), [ALL, 0, 0, 0]);
    assert_eq!(monitor::reclaim(0), 0);
    assert_eq!(rights(page), [ALL, ALL, 0, 0]);

    let large = 64 << 20;
    assert_eq!(validate(large | entry::LARGE), 0);
    write(large + LARGE_PAGE - PAGE, FULL);
    assert_eq!([invalidate(large | entry::LARGE), validate(large | entry::LARGE)], [0, 0]);
    assert!(is_zero(large + LARGE_PAGE - PAGE), "validation did not zero the large page");
}

pub fn only_a_plain_vmpl1_vmsa_is_taken() {
    let page = second::new_vmsa();
    let good: Vmsa = read(page);
    let with = |sev_features| Vmsa { sev_features, ..good };
    for bad in [
        Vmsa { vmpl: 0, ..good },
        Vmsa { vmpl: 2, ..good },
        Vmsa { efer: good.efer & !EFER_SVME, ..good },
        with(0),
        with(features::SNP | features::RESTRICTED_INJECTION),
        with(features::SNP | 1 << 1),
        with(features::SNP | 1 << 63),
    ] {
        write(page, bad);
        assert_eq!(second::create(page), result::INVALID_PARAMETER);
        assert_eq!(rights(page), [ALL, ALL, 0, 0]);
    }
    // With another VMSA's, it could run on that one's translations.
    write(page, Vmsa { tlb_id: 7, pcpu_id: 7, ..good });
    assert_ne!(monitor::core(svsm::CREATE_VCPU, [page, monitor::page(), 2]), 0);
    assert_ne!(monitor::core(svsm::CREATE_VCPU, [page, page, 1]), 0);
    grant(page, 2);
    assert_eq!(second::create(page), 0);
    assert_eq!(rights(page), [ALL, READ, 0, 0]);
    assert_eq!(monitor::core(svsm::DELETE_VCPU, [page, 0, 0]), 0);
    assert_eq!(rights(page), [ALL, ALL, 0, 0]);
    let Vmsa { tlb_id, pcpu_id, .. } = read(page);
    assert_eq!((tlb_id, pcpu_id), (0, 0));
}

/// The guest asks for no flush.
pub fn a_mapped_page_is_withdrawn_when_it_changes_hands() {
    let enclave = Enclave::new(code!("inc qword ptr [rdi]"));
    type Change = fn(u64) -> u32;
    let changes: [(&str, Change); 4] = [
        ("lent", |page| monitor::lend(0, page)),
        ("made a VMSA", second::create),
        ("shared", |page| {
            host::set_shared(page, true);
            0
        }),
        ("invalidated, validated and lent", |page| {
            invalidate(page) | validate(page) | monitor::lend(1, page)
        }),
    ];
    for ((name, change), address) in changes.into_iter().zip((OUTSIDE..).step_by(4096)) {
        let page = second::new_vmsa();
        enclave.map(address, page | OPEN);
        assert_eq!(enclave.call(address + 0xf00, 0).exit.reason, exit::EEXIT);
        assert_eq!(read::<u64>(page + 0xf00), 1);
        assert_eq!(change(page), 0);
        let before = peek(page);
        let faulted = crate::enclave::run(enclave.thread(1, address + 0xf00, 0));
        assert_eq!(
            (faulted.exit.reason, faulted.exit.vector),
            (exit::EXCEPTION, PF.into()),
            "{name}"
        );
        assert!(peek(page) == before, "the enclave wrote to a page that was {name}");
        enclave.map(address, monitor::page() | OPEN);
        let flush = [enclave.root, address, address + PAGE];
        assert_eq!(monitor::sgx(nsgx_abi::call::FLUSH, flush), 0);
        assert_eq!(crate::enclave::run(faulted).exit.reason, exit::EEXIT);
    }
}
