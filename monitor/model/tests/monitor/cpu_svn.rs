//! Booting as an older CPUSVN, which the host chooses.

use std::panic::catch_unwind;

use nsgx_abi::launch::Sizes;
use nsgx_abi::sgx::CpuSvn;
use nsgx_monitor_model::{Machine, RAM};
use zerocopy::transmute;

const OWN: CpuSvn =
    CpuSvn { guest_svn: [0; 4], tcb: [4, 0, 0, 0, 0, 0, 24, 219], reserved: [0; 4] };

/// Why the monitor stopped, if it did.
fn boot_as(cpu_svn: CpuSvn) -> Option<String> {
    let sizes = Sizes { version: Sizes::WITH_CPU_SVN, cpu_svn, ..Sizes::new(3, RAM, 1, 1) };
    let outcome = catch_unwind(|| drop(Machine::launch_on(transmute!(OWN.tcb), RAM, sizes)));
    outcome.err().map(|panic| *panic.downcast().unwrap())
}

#[test]
fn the_monitor_boots_as_no_cpusvn_that_is_newer_in_any_component() {
    assert_eq!([OWN, CpuSvn::default()].map(boot_as), [None, None]);
    let own: [u8; 16] = transmute!(OWN);
    for index in 0..16 {
        // Older in all others, so that it is mostly lower as one number.
        let mut bytes = [0; 16];
        bytes[index] = own[index] + 1;
        assert_eq!(boot_as(transmute!(bytes)).unwrap(), "the monitor stopped: CpuSvn", "{index}");
    }
}
