//! The SGX machine on the monitor's own record and shadows, on the host.
//!
//! The conformance tests follow the Operation section of each leaf in Intel's manual (SDM volume
//! 3D, "SGX Instruction References"), one test for each check. `docs/sgx.md` names the checks that
//! have no counterpart here.

/// One test for each `name: expected, change;`. `$check` sets up a leaf that would succeed, applies
/// the change, and returns what the leaf then does.
macro_rules! rules {
    ($check:ident; $($name:ident: $expected:expr, $change:expr;)*) => {$(
        #[test]
        fn $name() {
            assert_eq!($check($change), $expected);
        }
    )*};
}

use nsgx_monitor_model::sgx as model;

mod aex;
mod build;
mod debug;
mod dynamic;
mod einit;
mod enter;
mod keys;
mod lend;
mod life_cycle;
mod locks;
mod measurement;
mod notify;
mod operands;
mod paging;
mod random;
mod report;
mod tracking;
mod traps;
mod walk;
