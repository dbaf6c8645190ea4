//! What counted work would cost on SEV-SNP hardware. This is a model: it takes an instruction for a
//! cycle, and misses what caches and TLBs cost.

/// To VMPL0 and back, as the NestedSGX paper measured it on an EPYC 7543.
pub const ROUND_TRIP_CYCLES: f64 = 19_400.0;
/// A round trip is two exits to the host.
pub const OTHER_EXIT_CYCLES: f64 = ROUND_TRIP_CYCLES / 2.0;
/// To a resident on another vCPU and back: the cache lines of its mailbox change hands twice.
pub const HAND_OVER_CYCLES: f64 = 1_300.0;

/// The counts may be means.
pub fn modelled_cycles(instructions: f64, round_trips: f64, other_exits: f64) -> f64 {
    instructions + ROUND_TRIP_CYCLES * round_trips + OTHER_EXIT_CYCLES * other_exits
}
