//! EINIT.

use num_bigint::BigUint;

use crate::model::error::*;
use crate::model::*;

fn einit(change: impl FnOnce(&mut Enclave, &mut Op)) -> u32 {
    let mut enclave = Enclave::build();
    let mut op = enclave.einit(&enclave.sigstruct());
    change(&mut enclave, &mut op);
    enclave.world.attempt(op)
}

rules! { einit;
    einit_takes_a_valid_sigstruct: OK, |_, _| ();
    einit_refuses_unaligned_sigstruct: GP, |_, op| op.data.0 += 2048;
    einit_refuses_secs_outside_the_epc: PF, |_, op| op.secs = NOT_EPC;
    einit_refuses_sigstruct_outside_the_guest: PF, |_, op| op.data = NOT_GUEST;
    einit_refuses_invalid_secs: PF, |it, op| op.secs = it.world.free_page();
    einit_refuses_secs_of_another_type: PF, |it, op| op.secs = it.page(DATA);
    einit_refuses_initialized_enclave: GP, |it, _| it.init();
    einit_refuses_enclave_with_one_more_page: INVALID_MEASUREMENT, |it, _| it.add(HOLE, PT_REG, &(), 0);
    einit_refuses_enclave_with_one_more_chunk: INVALID_MEASUREMENT, |it, _| it.must(leaf::EEXTEND, HEAP, 0);
    einit_may_be_tried_again_after_a_refusal: OK, |it, _| {
        assert_eq!(it.world.run(it.einit(&SIGNERS[0].sign(it.plan.sig))), INVALID_MEASUREMENT);
    };
}

/// Changes the plan, which is then signed properly.
fn signed(change: impl FnOnce(&mut Plan)) -> u32 {
    let enclave = Enclave::build_in(&World::new(), change);
    enclave.world.attempt(enclave.einit(&enclave.sigstruct()))
}

rules! { signed;
    einit_refuses_wrong_header: INVALID_SIG_STRUCT, |plan| plan.sig.header[15] = 1;
    einit_refuses_unknown_vendor: INVALID_SIG_STRUCT, |plan| plan.sig.vendor = 0x1022;
    einit_takes_intel_as_vendor: OK, |plan| plan.sig.vendor = 0x8086;
    einit_refuses_wrong_header2: INVALID_SIG_STRUCT, |plan| plan.sig.header2[0] = 0;
    einit_refuses_other_exponent: INVALID_SIG_STRUCT, |plan| plan.sig.exponent = 65537;
    einit_refuses_first_reserved_field: INVALID_SIG_STRUCT, |plan| plan.sig.reserved1[83] = 1;
    einit_refuses_second_reserved_field: INVALID_SIG_STRUCT, |plan| plan.sig.reserved2[3] = 1;
    einit_refuses_third_reserved_field: INVALID_SIG_STRUCT, |plan| plan.sig.reserved3[0] = 1;
    einit_refuses_last_reserved_field: INVALID_SIG_STRUCT, |plan| plan.sig.reserved4[11] = 1;
    einit_refuses_isvfamilyid_without_kss: INVALID_SIG_STRUCT, |plan| plan.sig.isv_family_id[15] = 1;
    einit_takes_isvextprodid_without_kss: OK, |plan| plan.sig.isv_ext_prod_id[0] = 1;
    einit_takes_any_signer: OK, |plan| plan.signer = &SIGNERS[1];
    einit_lets_any_signer_have_the_token_key: OK, |plan| plan.set(attribute::EINITTOKEN_KEY);
    einit_ignores_attributes_outside_the_mask: OK, |plan| plan.sig.attributes.flags = u64::MAX;
    einit_refuses_attribute_that_the_signer_forbade: INVALID_ATTRIBUTE, |plan| {
        plan.set(attribute::DEBUG);
        plan.sig.attribute_mask.flags = attribute::DEBUG;
    };
    einit_refuses_missing_attribute: INVALID_ATTRIBUTE, |Plan { sig, .. }| {
        (sig.attributes.flags, sig.attribute_mask.flags) = (attribute::KSS, attribute::KSS);
    };
    einit_refuses_other_xfrm: INVALID_ATTRIBUTE, |plan| plan.sig.attribute_mask.xfrm = 2;
    einit_refuses_other_miscselect: INVALID_ATTRIBUTE, |plan| (plan.sig.miscselect, plan.sig.misc_mask) = (1, 1);
    einit_ignores_miscselect_outside_the_mask: OK, |plan| (plan.sig.miscselect, plan.sig.misc_mask) = (1, !1);
    einit_takes_exact_attributes_under_full_masks: OK, |Plan { sig, secs, .. }| {
        (sig.attributes, sig.misc_mask) = (secs.attributes, u32::MAX);
        sig.attribute_mask = Attributes { flags: u64::MAX, xfrm: u64::MAX };
    };
}

/// Changes a SIGSTRUCT after it was signed.
fn altered(change: impl FnOnce(&mut SigStruct)) -> u32 {
    einit(|enclave, op| enclave.world.edit(op.data, change))
}

fn with_padding(sig: &mut SigStruct, index: usize) {
    let mut message = padded(&signed_hash(sig));
    message[index] ^= 2;
    attach(sig, &SIGNERS[0].modulus, &SIGNERS[0].cube_root(&message));
}

rules! { altered;
    einit_refuses_changed_header_field: INVALID_SIGNATURE, |sig| sig.date ^= 1;
    einit_refuses_changed_start_of_body: INVALID_SIGNATURE, |sig| sig.miscselect ^= 1;
    einit_refuses_changed_end_of_body: INVALID_SIGNATURE, |sig| sig.isv_svn ^= 0x8000;
    einit_refuses_changed_signature: INVALID_SIGNATURE, |sig| sig.signature[0] ^= 1;
    einit_refuses_changed_modulus: INVALID_SIGNATURE, |sig| sig.modulus[0] ^= 2;
    einit_refuses_wrong_q1: INVALID_SIGNATURE, |sig| sig.q1[0] ^= 1;
    einit_refuses_wrong_q2: INVALID_SIGNATURE, |sig| sig.q2[0] ^= 1;
    einit_refuses_modulus_zero: INVALID_SIGNATURE, |sig| sig.modulus = [0; _];
    einit_refuses_largest_numbers: INVALID_SIGNATURE, |sig| [sig.signature, sig.q1, sig.q2] = [[0xff; _]; 3];
    einit_refuses_wrong_block_type: INVALID_SIGNATURE, |sig| with_padding(sig, 1);
    einit_refuses_wrong_padding: INVALID_SIGNATURE, |sig| with_padding(sig, 200);
    einit_refuses_wrong_digest_algorithm: INVALID_SIGNATURE, |sig| with_padding(sig, 347);
    einit_refuses_signature_of_another_key: INVALID_SIGNATURE, |sig| {
        let signature = BigUint::from_bytes_le(&SIGNERS[1].sign(*sig).signature);
        attach(sig, &SIGNERS[0].modulus, &signature);
    };
}

/// Signs under a modulus of 2^3060, and then changes the signature, Q1 or Q2. That leaves room for
/// numbers that are too large, and lets a wrong quotient change only the upper half of a product.
fn unreduced(change: impl FnOnce(&BigUint, &mut [BigUint; 3])) -> u32 {
    altered(|sig| {
        // Only an odd number is sure to have a cube root.
        while signed_hash(sig)[31] & 1 == 0 {
            sig.date += 1;
        }
        let message = BigUint::from_bytes_be(&padded(&signed_hash(sig)));
        let modulus = BigUint::from(1u8) << 3060;
        let root = message.modpow(&((2u8 * &modulus + 1u8) / 3u8), &modulus);
        attach(sig, &modulus, &root);
        let mut numbers = [sig.signature, sig.q1, sig.q2].map(|it| BigUint::from_bytes_le(&it));
        change(&modulus, &mut numbers);
        [sig.signature, sig.q1, sig.q2] = numbers.each_ref().map(little_endian);
    })
}

rules! { unreduced;
    einit_takes_an_even_modulus: OK, |_, _| ();
    einit_refuses_a_remainder_with_an_upper_half: INVALID_SIGNATURE, |_, [_, q1, _]| *q1 -= 1u32 << 12;
    einit_refuses_a_negative_remainder: INVALID_SIGNATURE, |_, [_, _, q2]| *q2 += 1u32 << 12;
    einit_refuses_a_remainder_above_the_modulus: INVALID_SIGNATURE, |_, [signature, q1, q2]| {
        *q1 -= 1u8;
        *q2 += &*signature;
    };
    einit_refuses_a_signature_above_the_modulus: INVALID_SIGNATURE, |modulus, [signature, q1, q2]| {
        *signature += modulus;
        *q1 = signature.pow(2) / modulus;
        *q2 = signature.pow(2) % modulus * &*signature / modulus;
    };
}

/// `openssl genrsa -3 3072` made the key, and `openssl dgst -sha256 -sign` the signature.
#[test]
fn einit_takes_a_signature_by_openssl() {
    const MODULUS: &[u8] = b"\
        af40d103decfde177dbba6de997cf1614bbdfcf14804ffbd6944e13ca1fd74a7a3e6f3cfefe19a0822fe2b\
        d89acf75bd4f1ed0b2d1f7eb70cc6e06584b8cdb8cf044ab4e29ea9720f7cfbcc4973854860bb48378ae23\
        7d2f914edce84c0430dddfc7e9970a29d45cd638040a565960ddc09c80d75a5ff6cfb5aea4b8409c561eff\
        e3630d8eb9e72fda500f0dfb1b9841c153ea52c1a2437c6454cfb1afb57f00f39205ddab84e94c267a0ce7\
        35401d89726993564eb17f8b2b58d6a15839cce2d932b9002df0bfc29e13861bd4c7b4d471ca924be88c23\
        51b34e2de81c83d9bd4b937280cf2874f985b9f20fdd772cf38c468bcc6de06bc33f89d041a27ada5c5fc8\
        1bd52d9596e19d7ece6bd1aafeb212e5305f0681dfbc9b32082738410339f1a2cdf80aab538f454ec5e8b9\
        208c2eff7003d0d91dcd550492d18da9a80eb32e238e5e37813a0bdc704058734fac4d9764843041b00494\
        64a324901ec4d3b72b3979a7b9f9f96173cccae9ca5a304226acd49d89b7bac6d0f00a4702a23c89";
    const SIGNATURE: &[u8] = b"\
        374c8c20ffca8053c62f9c72c0f916f6184e64ccbe95f6c9fa8750e1be432b32b456afce6356d04142a25a\
        c60d3922d2d7c88925fa023fdd361a9e896eef73c434bab1c427e67bfd3eb04a867639055578f7d7d09229\
        7f1970e91cbeda6d75f30477c3c92693e2e0b74aa185ce8614a6da7c6eb136860c5786ab34869116e7e9cb\
        3bc6cc48e21b68b44c13c8c3fa6a6de032b645bb60300612ab7c36a916863acf1fc1a47a0af061d43c9aec\
        c15feb3fddecaa437e99acd042fd2f88b5c736a3e13b015641f298900906a5da8932a6cdf01385573db2c3\
        33aff890b00d562e7082aee84f8dee6fe201a2a75d3a8781a46c96d13eb483cfc1fe6eea70e38f3c943d62\
        d83316d4b33df7c4901112ee4f3544a1056de0242a998cc24774d8e57a5ede779907c08ae9f73acc3f9624\
        e25e20ef6da2e8d10220efc0b3e158b922cdb382b4d809a336a1c6a170b63c280c4cf0869404cbdd8257d6\
        b0d43b53ad20e5e52bebfd34a23b8d0c758f1af58858b9e84f95a69b4b0257f839a2a201f85c1029";
    let enclave = Enclave::create(&World::new(), Plan::new(|_| ()));
    let mut sig = enclave.sigstruct();
    let [modulus, signature] =
        [MODULUS, SIGNATURE].map(|hex| BigUint::parse_bytes(hex, 16).unwrap());
    attach(&mut sig, &modulus, &signature);
    assert_eq!(enclave.world.run(enclave.einit(&sig)), OK);
}
