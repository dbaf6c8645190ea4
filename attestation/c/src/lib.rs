//! The functions of `include/nsgx_verify.h`, which documents them.
//!
//! # Safety
//! In every function a pointer must be null or valid for its size, and a verifier must come from
//! `nsgx_verifier_new` and not be in use while it is changed.
#![no_std]
#![allow(unsafe_code, reason = "a C interface")]
#![allow(clippy::missing_safety_doc, reason = "the crate's one contract is stated above")]

extern crate alloc;
#[cfg(not(target_os = "none"))]
extern crate std;

#[cfg(unix)]
mod dcap;
#[cfg(target_os = "none")]
mod enclave;
#[cfg(not(target_os = "none"))]
mod last;
#[cfg(target_family = "wasm")]
mod wasm;

use alloc::boxed::Box;
use alloc::format;
use core::time::Duration;

#[cfg(target_os = "none")]
use enclave::{blank_verifier, keep_error, keep_verdict};
#[cfg(not(target_os = "none"))]
use last::{blank_verifier, keep_error, keep_verdict};
use nsgx_attestation::{Error, Policy, ReportData, SystemTime, Verdict, is_evidence};

type Result<T> = core::result::Result<T, Error>;

#[repr(C)]
pub enum Status {
    Ok = 0,
    Refused = 1,
    Unreadable = 2,
    Unavailable = 3,
    BadPolicy = 4,
}

#[repr(C)]
pub struct Enclave {
    mrenclave: [u8; 32],
    mrsigner: [u8; 32],
    report_data: [u8; 64],
    attributes: u64,
    xfrm: u64,
    isv_prod_id: u16,
    isv_svn: u16,
    miscselect: u32,
}

pub struct Verifier {
    inner: nsgx_attestation::Verifier,
    policy: Option<Policy>,
}

impl Verifier {
    fn policy(&self) -> Result<&Policy> {
        let missing = || Error::Policy("there is no policy; call nsgx_set_policy".into());
        self.policy.as_ref().ok_or_else(missing)
    }

    /// The policy, with this report data unless it is null.
    unsafe fn policy_with(&self, report_data: *const u8, size: usize) -> Result<Policy> {
        let mut policy = self.policy()?.clone();
        if !report_data.is_null() || size != 0 {
            // SAFETY: the crate's contract.
            let data = ReportData::new(unsafe { bytes(report_data, size) }?)?;
            (policy.report_data, policy.any_report_data) = (Some(data), false);
        }
        Ok(policy)
    }
}

/// Runs a verification, keeps its verdict, and describes a trusted enclave.
unsafe fn judge(enclave: *mut Enclave, verify: impl FnOnce() -> Result<Verdict>) -> Status {
    let result = verify();
    let status = status(|| {
        // SAFETY: the crate's contract.
        unsafe { describe(result.as_ref().map_err(Error::clone)?, enclave) };
        Ok(())
    });
    keep_verdict(result);
    status
}

fn status(work: impl FnOnce() -> Result<()>) -> Status {
    let Err(error) = work() else { return Status::Ok };
    keep_error(&error);
    match error {
        Error::Input(_) => Status::Unreadable,
        Error::Policy(_) => Status::BadPolicy,
        Error::Unavailable(_) => Status::Unavailable,
        _ => Status::Refused,
    }
}

fn given<T>(pointer: Option<T>) -> Result<T> {
    pointer.ok_or_else(|| Error::Input("found NULL, wanted a verifier or data".into()))
}

unsafe fn bytes<'a>(data: *const u8, size: usize) -> Result<&'a [u8]> {
    // SAFETY: the crate's contract.
    given((!data.is_null()).then(|| unsafe { core::slice::from_raw_parts(data, size) }))
}

unsafe fn describe(verdict: &Verdict, to: *mut Enclave) {
    let Some(claims) = verdict.claims.as_ref().and_then(|claims| claims.enclave.as_ref()) else {
        return;
    };
    let enclave = Enclave {
        mrenclave: claims.mrenclave.0,
        mrsigner: claims.mrsigner.0,
        report_data: claims.report_data.0,
        attributes: claims.attributes,
        xfrm: claims.xfrm,
        isv_prod_id: claims.isv_prod_id,
        isv_svn: claims.isv_svn,
        miscselect: claims.miscselect,
    };
    if !to.is_null() {
        // SAFETY: the crate's contract.
        unsafe { to.write(enclave) };
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn nsgx_verifier_new() -> Box<Verifier> {
    Box::new(Verifier { inner: blank_verifier(), policy: None })
}

#[unsafe(no_mangle)]
pub extern "C" fn nsgx_verifier_free(_: Option<Box<Verifier>>) {}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nsgx_set_policy(
    verifier: Option<&mut Verifier>,
    file: *const u8,
    size: usize,
) -> Status {
    status(|| {
        let policy = &mut given(verifier)?.policy;
        *policy = None;
        // SAFETY: the crate's contract.
        *policy = Some(Policy::parse(unsafe { bytes(file, size) }?)?);
        Ok(())
    })
}

macro_rules! adder {
    ($name:ident, $method:ident) => {
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(
            verifier: Option<&mut Verifier>,
            file: *const u8,
            size: usize,
        ) -> Status {
            // SAFETY: the crate's contract.
            status(|| given(verifier)?.inner.$method(unsafe { bytes(file, size) }?))
        }
    };
}
adder!(nsgx_add_certificates, add_certificates);
adder!(nsgx_add_crl, add_crl);
adder!(nsgx_add_trust_root, add_trust_root);
adder!(nsgx_add_advisories, add_advisories);

#[cfg(unix)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nsgx_add_certificate_folder(
    verifier: Option<&mut Verifier>,
    path: *const core::ffi::c_char,
) -> Status {
    use std::ffi::{CStr, OsStr};
    use std::os::unix::ffi::OsStrExt;

    status(|| {
        // SAFETY: the crate's contract.
        let path = given((!path.is_null()).then(|| unsafe { CStr::from_ptr(path) }))?;
        let path = OsStr::from_bytes(path.to_bytes());
        given(verifier)?.inner.add_certificate_folder(path.as_ref())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nsgx_set_time(verifier: Option<&mut Verifier>, seconds: i64) -> Status {
    const END_OF_9999: i64 = 253_402_300_799;
    status(|| {
        if !(0..=END_OF_9999).contains(&seconds) {
            return Err(Error::Input(format!("found the time {seconds}, wanted 1970 to 9999")));
        }
        given(verifier)?
            .inner
            .set_time(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.unsigned_abs()));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nsgx_verify(
    verifier: Option<&Verifier>,
    evidence: *const u8,
    size: usize,
    report_data: *const u8,
    report_data_size: usize,
    enclave: *mut Enclave,
) -> Status {
    // SAFETY: the crate's contract.
    unsafe {
        judge(enclave, || {
            let verifier = given(verifier)?;
            let policy = verifier.policy_with(report_data, report_data_size)?;
            verifier.inner.verify(bytes(evidence, size)?, &policy)
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nsgx_verify_snp(
    verifier: Option<&Verifier>,
    report: *const u8,
    size: usize,
    report_data: *const u8,
    report_data_size: usize,
) -> Status {
    // SAFETY: the crate's contract.
    unsafe {
        judge(core::ptr::null_mut(), || {
            let verifier = given(verifier)?;
            let policy = verifier.policy_with(report_data, report_data_size)?;
            verifier.inner.verify_snp(bytes(report, size)?, &policy)
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nsgx_verify_monitor(
    verifier: Option<&Verifier>,
    evidence: *const u8,
    size: usize,
    enclave: *mut Enclave,
) -> Status {
    // SAFETY: the crate's contract.
    unsafe {
        judge(enclave, || {
            let verifier = given(verifier)?;
            verifier.inner.verify_monitor(bytes(evidence, size)?, verifier.policy()?)
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nsgx_is_evidence(quote: *const u8, size: usize) -> bool {
    // SAFETY: the crate's contract.
    unsafe { bytes(quote, size) }.is_ok_and(is_evidence)
}
