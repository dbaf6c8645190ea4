//! What the interface remembers, where there are threads of the standard library's.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::string::ToString;
use std::sync::LazyLock;

use nsgx_attestation::{Error, Verdict, Verifier, to_json};

use crate::Result;

/// What a thread's calls have left to be asked for.
#[derive(Default)]
pub struct Last {
    error: CString,
    pub verdict: Option<Result<Verdict>>,
    json: CString,
}

std::thread_local! {
    pub static LAST: RefCell<Last> = RefCell::default();
}

/// A thread that is ending has nowhere to keep anything.
fn keep(change: impl FnOnce(&mut Last)) {
    let _ = LAST.try_with(|last| change(&mut last.borrow_mut()));
}

pub fn keep_error(error: &Error) {
    keep(|last| last.error = CString::new(error.to_string()).unwrap_or_default());
}

pub fn keep_verdict(result: Result<Verdict>) {
    keep(|last| last.verdict = Some(result));
}

/// Clones share the signatures that they have checked, and the DCAP library makes one a call.
pub fn blank_verifier() -> Verifier {
    static BLANK: LazyLock<Verifier> = LazyLock::new(Verifier::new);
    BLANK.clone()
}

#[unsafe(no_mangle)]
pub extern "C" fn nsgx_error() -> *const c_char {
    LAST.try_with(|last| last.borrow().error.as_ptr()).unwrap_or(c"".as_ptr())
}

#[unsafe(no_mangle)]
pub extern "C" fn nsgx_verdict() -> *const c_char {
    let json = |last: &RefCell<Last>| {
        let mut last = last.borrow_mut();
        let json = last.verdict.as_ref().map(to_json).unwrap_or_default();
        // The same text keeps its address, as the header promises.
        if last.json.as_bytes() != json.as_bytes() {
            last.json = CString::new(json).unwrap_or_default();
        }
        last.json.as_ptr()
    };
    LAST.try_with(json).unwrap_or(c"".as_ptr())
}
