//! The monitor's own code under any mix of SVSM calls, SGX leaves, threads and a hostile host. The
//! model panics when an invariant breaks.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    nsgx_monitor_model::mix::run(bytes);
});
