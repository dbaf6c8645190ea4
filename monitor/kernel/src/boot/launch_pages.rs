//! The launch pages. All but the firmware's description come from the host or the PSP.

#![expect(unsafe_code, reason = "says which frames are launch pages")]

use nsgx_abi::PAGE;
use nsgx_abi::address::Gpa;
use nsgx_abi::launch::{self, Span, Stop};
use nsgx_abi::snp::secrets::SecretsPage;
use zerocopy::{FromBytes, IntoBytes};

use crate::console::stop;
use crate::memory::Page;

pub const LAUNCH_PAGES: Span = Span { start: launch::FIRMWARE, size: 6 * PAGE };

fn frame(page: Gpa) -> Page {
    assert!(LAUNCH_PAGES.pages().any(|launch_page| launch_page == page));
    // SAFETY: the launch pages are in the window, before the program.
    unsafe { Page::new(page) }
}

/// Copies from the start of a launch page.
pub fn read<T: FromBytes + IntoBytes>(page: Gpa) -> T {
    let mut value = T::new_zeroed();
    frame(page).read_or_stop(0, value.as_mut_bytes());
    value
}

/// Reads the secrets page and wipes it.
pub fn take_secrets() -> SecretsPage {
    let secrets = read(launch::SECRETS);
    frame(launch::SECRETS).zero().unwrap_or_else(|_| stop(Stop::Memory));
    secrets
}
