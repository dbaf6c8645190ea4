//! The monitor's own code, on the host. The model panics when an invariant breaks.

mod calls;
mod cpu_svn;
mod cpuid;
mod ownership;
mod races;
mod residents;
mod threads;

use nsgx_abi::LARGE_PAGE;
use nsgx_abi::address::Gpa;

/// A page that nothing uses after a launch, at the start of a large one.
const SPARE: Gpa = Gpa(LARGE_PAGE);

#[test]
fn no_random_mix_of_calls_and_a_hostile_host_breaks_an_invariant() {
    for seed in 0..24 {
        let mut bytes = vec![0; 6000];
        fastrand::Rng::with_seed(seed).fill(&mut bytes);
        let [done, refused] = nsgx_monitor_model::mix::run(&bytes);
        assert!(done > 20 && refused > 20, "seed {seed}: {done} done, {refused} refused");
    }
}
