//! The host's certificate table, as the guest repacks it and as the verifier reads it.

#![no_main]

use libfuzzer_sys::fuzz_target;
use nsgx_attestation::Verifier;
use nsgx_quoting::certificates;

fuzz_target!(|file: &[u8]| {
    let mut verifier = Verifier::new();
    let _ =
        (verifier.add_certificates(file), verifier.add_crl(file), verifier.add_trust_root(file));
    for room in [0, 100, 2000, 6374] {
        let table = certificates::compact(file, room);
        assert!(table.len() <= room);
        assert_eq!(certificates::compact(&table, room), table);
    }
});
