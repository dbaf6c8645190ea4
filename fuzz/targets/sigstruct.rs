//! EINIT and the verifier's reader, on a valid SIGSTRUCT with some bytes changed.

#![no_main]

use libfuzzer_sys::fuzz_target;
use nsgx_attestation::Document;
use nsgx_monitor_model::sgx::*;

fuzz_target!(|input: (bool, Vec<(u16, u8)>)| {
    let (sign_again, changes) = input;
    let enclave = Enclave::build();
    let valid = enclave.sigstruct();
    let mut sig = valid;
    for (at, bits) in changes {
        sig.as_mut_bytes()[usize::from(at) % size_of::<SigStruct>()] ^= bits;
    }
    if sign_again {
        sig = enclave.plan.signer.sign(sig);
    }
    let accepted = enclave.world.run(enclave.einit(&sig)) == OK;
    let read = Document::read(sig.as_bytes());
    if sign_again {
        assert!(!accepted || sig.enclave_hash == enclave.mrenclave());
    } else {
        assert_eq!(accepted, sig.as_bytes() == valid.as_bytes());
    }
    assert!(!accepted || matches!(read, Ok(Document::Sigstruct(_))));
});
