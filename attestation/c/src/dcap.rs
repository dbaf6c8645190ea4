//! What `libsgx_dcap_quoteverify.so.1` needs of a verdict, in Intel's terms. These functions are
//! declared in `sdk-patches/quote/verify.h`, and are no interface for others.

use std::string::String;
use std::time::{SystemTime, UNIX_EPOCH};

use nsgx_attestation::{Document, Error, Outcome, PlatformFlag, Verdict};
use zerocopy::{FromZeros, Immutable, IntoBytes};

use crate::last::LAST;
use crate::{Status, Verifier, bytes, given, status};

/// Version 3.3, with the major number in the low half.
const VERSION: u32 = 3 << 16 | 3;
/// Of `pck_cert_flag_enum_t`, after false and true.
const UNDEFINED: u32 = 2;
/// Intel's name for memory that is encrypted and has no integrity tree.
const SCALABLE: u8 = 1;

/// `sgx_ql_qv_supplemental_t`. What stays zero has no counterpart on AMD.
#[repr(C)]
#[derive(FromZeros, IntoBytes, Immutable)]
struct Supplement {
    version: u32,
    padding: u32,
    dates: Dates,
    pck_crl_num: u32,
    root_ca_crl_num: u32,
    tcb_eval_ref_num: u32,
    root_key_id: [u8; 48],
    pck_ppid: [u8; 16],
    tcb_cpusvn: [u8; 16],
    tcb_pce_isvsvn: u16,
    pce_id: u16,
    tee_type: u32,
    sgx_type: u8,
    platform_instance_id: [u8; 16],
    padding2: [u8; 3],
    dynamic_platform: u32,
    cached_keys: u32,
    smt_enabled: u32,
    sa_list: [u8; 320],
    padding3: u32,
    /// The monitor is the quoting enclave, and the same chain vouches for it.
    qe_iden_dates: Dates,
    qe_iden_tcb_eval_ref_num: u32,
    qe_iden_status: u32,
}
const _: () = assert!(size_of::<Supplement>() == 536);

#[repr(C)]
#[derive(Clone, Copy, FromZeros, IntoBytes, Immutable)]
struct Dates {
    earliest_issue: u64,
    latest_issue: u64,
    earliest_expiration: u64,
    tcb_level_tag: u64,
}

fn supplement(verdict: &Verdict) -> Option<Supplement> {
    let (claims, collateral) = (verdict.claims.as_ref()?, verdict.collateral.as_ref()?);
    let snp = &claims.snp;
    let seconds = |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let dates = Dates {
        earliest_issue: seconds(collateral.earliest_issue),
        latest_issue: seconds(collateral.latest_issue),
        earliest_expiration: seconds(collateral.earliest_expiry),
        tcb_level_tag: seconds(collateral.clear_until),
    };
    // Where nothing names the chip, the launch stands in: two chips never get the same id.
    let chip = snp.chip_id.map(|id| id.0.into()).or(collateral.hardware_id.clone());
    let id = padded(&chip.unwrap_or(snp.report_id.0.into()));

    let mut names = String::new();
    for name in verdict.advisories(Outcome::Failed).chain(verdict.advisories(Outcome::Waived)) {
        // With its comma and the NUL.
        if names.len() + name.len() + 2 <= 320 {
            names.extend([if names.is_empty() { "" } else { "," }, name]);
        }
    }
    Some(Supplement {
        version: VERSION,
        dates,
        root_ca_crl_num: collateral.list_number.unwrap_or(0),
        root_key_id: collateral.root_key_sha384.0,
        pck_ppid: id,
        tcb_cpusvn: claims.enclave.as_ref()?.cpu_svn.0,
        sgx_type: SCALABLE,
        platform_instance_id: id,
        dynamic_platform: UNDEFINED,
        cached_keys: UNDEFINED,
        smt_enabled: snp.platform_flags.contains(&PlatformFlag::Smt).into(),
        sa_list: padded(names.as_bytes()),
        qe_iden_dates: dates,
        ..Supplement::new_zeroed()
    })
}

fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nsgx_dcap_describe(to: *mut u8, size: usize) -> bool {
    let describe = |verdict: &Verdict| {
        let supplement = supplement(verdict).filter(|_| !to.is_null());
        if let Some(supplement) = supplement {
            // SAFETY: the crate's contract.
            unsafe {
                to.write_bytes(0, size);
                to.copy_from(supplement.as_bytes().as_ptr(), size.min(size_of::<Supplement>()));
            }
        }
        true
    };
    let described = LAST.try_with(|last| match &last.borrow().verdict {
        Some(Ok(verdict)) => describe(verdict),
        Some(Err(Error::Refused(verdict))) => verdict.is_only_outdated() && describe(verdict),
        _ => false,
    });
    described.unwrap_or(false)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nsgx_dcap_admit_intel(
    verifier: Option<&Verifier>,
    quote: *const u8,
    size: usize,
) -> Status {
    // SAFETY: the crate's contract.
    status(|| given(verifier)?.policy()?.admit_intel_quote(unsafe { bytes(quote, size) }?))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nsgx_dcap_fmspc(
    evidence: *const u8,
    size: usize,
    fmspc: Option<&mut [u8; 6]>,
) -> Status {
    status(|| {
        // SAFETY: the crate's contract.
        let Document::Evidence(claims) = Document::read(unsafe { bytes(evidence, size) }?)? else {
            return Err(Error::Input("found something else, wanted nsgx evidence".into()));
        };
        // Intel's starts with the digits of CPUID's signature too, where its family is 6.
        *given(fmspc)? = claims.snp.cpu.map_or([0; 6], |cpu| {
            [cpu.family - 15, cpu.model & 0xf0, 0xf0 | cpu.model, cpu.stepping << 4, 0, 0]
        });
        Ok(())
    })
}
