//! What the npm package needs besides the C interface.

use std::boxed::Box;
use std::ffi::{CString, c_char};
use std::string::ToString;

use nsgx_attestation::{Document, Error};

use crate::{bytes, status};

/// Memory for the caller to write an argument to.
#[unsafe(no_mangle)]
pub extern "C" fn nsgx_reserve(size: usize) -> *mut u8 {
    Box::into_raw(alloc::vec![0_u8; size].into_boxed_slice()).cast()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nsgx_release(memory: *mut u8, size: usize) {
    // SAFETY: it came from `nsgx_reserve`, or is a string of `nsgx_inspect` with its NUL.
    drop(unsafe { Box::from_raw(core::ptr::slice_from_raw_parts_mut(memory, size)) });
}

/// What `nsgx inspect --json` prints, or null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nsgx_inspect(file: *const u8, size: usize) -> *mut c_char {
    let mut json = core::ptr::null_mut();
    status(|| {
        // SAFETY: the crate's contract.
        let document = Document::read(unsafe { bytes(file, size) }?);
        let document = document.map_err(|error| Error::Input(error.to_string()))?;
        json = CString::new(document.to_json()).unwrap_or_default().into_raw();
        Ok(())
    });
    json
}
