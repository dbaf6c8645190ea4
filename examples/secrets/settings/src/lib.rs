//! Settings that are part of an enclave's MRENCLAVE. `include_str!` would do as well; this way one
//! build serves any deployment, since `configure.sh` writes them into the program before it is signed.

use std::sync::atomic::{AtomicU8, Ordering};

use serde::de::DeserializeOwned;

/// Atomic and `used`, so that the compiler does not take it for zeros.
#[used]
#[unsafe(link_section = ".settings")]
static ROOM: [AtomicU8; 16384] = [const { AtomicU8::new(0) }; _];

/// Reads them as TOML.
pub fn read<T: DeserializeOwned>() -> Result<T, String> {
    let bytes = ROOM.iter().map(|byte| byte.load(Ordering::Relaxed)).take_while(|&byte| byte != 0);
    toml::from_slice(&Vec::from_iter(bytes))
        .map_err(|error| format!("the settings that configure.sh wrote are wrong: {error}"))
}
