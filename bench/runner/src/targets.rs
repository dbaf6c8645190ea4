//! What the figures should be.

use Bound::{AtLeast, AtMost, One};

use crate::numbers::full;
use crate::results::Results;
use crate::{Platform, io};

#[derive(Clone, Copy)]
enum Bound {
    /// A mean of 1.00, since now and then a time slice ends inside a call.
    One,
    AtMost(f64),
    AtLeast(f64),
}

const TARGETS: [(&str, Bound); 39] = [
    ("call.fast.round_trips", One),
    ("call.trap.round_trips", One),
    ("call.fast.other_exits", AtMost(0.01)),
    ("call.fast.instructions", AtMost(2400.0)),
    ("call.trap.instructions", AtMost(2400.0)),
    ("spare.call.round_trips", AtMost(0.05)),
    ("spare.call.modelled_cycles", AtMost(4000.0)),
    ("spare.sdk.stock.ecall.modelled_cycles", AtMost(7200.0)),
    ("spare.sdk.stock.ocall.modelled_cycles", AtMost(7200.0)),
    ("spare.sdk.patched.ecall.modelled_cycles", AtMost(6000.0)),
    ("spare.sdk.patched.ocall.modelled_cycles", AtMost(6000.0)),
    ("spare.http.ratio", AtMost(1.20)),
    ("spare.syscall.ratio", AtMost(10.0)),
    ("gramine.redis.speedup", AtLeast(2.0)),
    ("busy.ratio", AtMost(1.03)),
    ("idle.resident_share", AtMost(0.01)),
    ("call.many.ratio", AtMost(1.5)),
    ("wake.ratio", AtMost(2.0)),
    ("munmap.ratio", AtMost(2.0)),
    ("neighbour.ratio", AtMost(1.05)),
    ("call.switchless.round_trips", AtMost(0.01)),
    ("touch.round_trips_per_page", AtMost(0.01)),
    ("load.round_trips_per_mib", AtMost(2.0)),
    ("evict.round_trips_per_page", AtMost(0.1)),
    ("compute.ratio", AtMost(1.02)),
    ("memory.ratio", AtMost(1.02)),
    ("hashjoin.ratio", AtMost(1.02)),
    ("sqlite.ratio", AtMost(1.05)),
    ("tls.ratio", AtMost(1.10)),
    ("first_touch.unmapped_random.ratio", AtMost(3.0)),
    ("epc.elastic.utilisation", AtLeast(0.90)),
    ("run.true.ratio", AtMost(1.5)),
    ("start.image.ratio", AtMost(1.2)),
    ("start.exec.ratio", AtMost(0.1)),
    ("verifier.full.speedup", AtLeast(2.0)),
    ("verifier.cached.speedup", AtLeast(2.0)),
    ("python.ratio", AtMost(1.1)),
    ("serve.tokens_per_core_second", AtLeast(2000.0)),
    ("serve.memory.growth", AtMost(1.1)),
];

/// The most modelled cycles for a leaf: without SHA-NI, and with it.
const LEAVES: [(&str, [f64; 2]); 5] = [
    ("leaf.ereport", [30_000.0, 15_000.0]),
    ("leaf.egetkey", [24_000.0, 8_000.0]),
    ("leaf.einit", [130_000.0, 100_000.0]),
    ("edmm.grow", [26_000.0; 2]),
    ("edmm.trim", [5_000.0; 2]),
];

impl Bound {
    fn holds(self, result: f64) -> bool {
        match self {
            One => (result - 1.0).abs() < 0.005,
            AtMost(limit) => result <= limit,
            AtLeast(limit) => result >= limit,
        }
    }

    fn text(self) -> String {
        match self {
            One => "1.00".into(),
            AtMost(limit) => format!("≤ {}", full(limit)),
            AtLeast(limit) => format!("≥ {}", full(limit)),
        }
    }
}

/// For each piece of I/O, against a plain QEMU.
const IO_RATIO: Bound = AtMost(1.25);

fn all(results: &Results) -> impl Iterator<Item = (String, Bound)> {
    let sha_ni = usize::from(results.get("leaf.has_sha_ni") == Some(1.0));
    let leaves =
        LEAVES.map(|(name, most)| (format!("{name}.modelled_cycles"), AtMost(most[sha_ni])));
    let ratios = io::WORKS.map(|work| (format!("io.{}.ratio", work.name), IO_RATIO));
    TARGETS.into_iter().map(|(name, bound)| (name.into(), bound)).chain(leaves).chain(ratios)
}

fn can_be_read(name: &str, platform: Platform) -> bool {
    let ends = [".other_exits", ".instructions", ".modelled_cycles", "run.true.ratio"];
    let needs_emulator = ["io.", "start."].iter().any(|start| name.starts_with(start))
        || ends.iter().any(|end| name.ends_with(end));
    platform == Platform::Emulator || !needs_emulator
}

/// Those that a whole run should have given, and did not. The names of those that this machine
/// can't measure start with one of `excused`.
pub fn unread(
    results: &Results,
    platform: Platform,
    excused: Vec<&str>,
) -> impl Iterator<Item = String> {
    let names = all(results).map(|(name, _)| name);
    let names = names.filter(move |name| !excused.iter().any(|group| name.starts_with(group)));
    names.filter(move |name| can_be_read(name, platform) && results.get(name).is_none())
}

/// Each target's name, result, bound and verdict.
pub fn rows(results: &Results, platform: Platform) -> Vec<[String; 4]> {
    let row = |(name, bound): (String, Bound)| {
        let result = results.get(&name);
        let verdict = match result {
            Some(result) if bound.holds(result) => "met",
            Some(_) => "**missed**",
            None if can_be_read(&name, platform) => "not run",
            None => "can't be read on hardware",
        };
        [format!("`{name}`"), result.map(full).unwrap_or_default(), bound.text(), verdict.into()]
    };
    all(results).map(row).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(line: &str, name: &str, platform: Platform) -> String {
        let rows = rows(&Results::of(line), platform);
        rows.iter().find(|row| row[0].trim_matches('`') == name).unwrap()[3].clone()
    }

    #[test]
    fn each_kind_of_bound_is_met_and_missed() {
        for (name, met, missed) in [
            ("call.fast.round_trips", 1.001, 1.01),
            ("call.trap.round_trips", 1.0, 0.0),
            ("call.fast.instructions", 2400.0, 2400.5),
            ("epc.elastic.utilisation", 0.9, 0.899),
            ("io.ports.large.read.ratio", 1.25, 1.26),
        ] {
            let of = |result| verdict(&format!("{name} {result}"), name, Platform::Emulator);
            assert_eq!([met, missed].map(of), ["met", "**missed**"], "{name}");
        }
    }

    #[test]
    fn a_leaf_must_be_cheaper_with_sha_ni() {
        let name = "leaf.egetkey.modelled_cycles";
        let of =
            |has| verdict(&format!("{name} 9000, leaf.has_sha_ni {has}"), name, Platform::Emulator);
        assert_eq!([0, 1].map(of), ["met", "**missed**"]);
    }

    #[test]
    fn an_absent_figure_is_never_met() {
        assert_eq!(verdict("a 1", "call.fast.instructions", Platform::Emulator), "not run");
        assert_eq!(verdict("a 1", "tls.ratio", Platform::Snp), "not run");
        assert!(verdict("a 1", "call.fast.instructions", Platform::Snp).contains("hardware"));
        let results = Results::of("tls.ratio 9");
        assert_eq!(unread(&results, Platform::Emulator, vec![]).count(), all(&results).count() - 1);
        assert_eq!(unread(&results, Platform::Snp, vec![]).count(), 27);
    }

    #[test]
    fn the_verifiers_speedups_are_owed_only_where_there_are_reports() {
        let results = Results::of("verifier.evidence.full.nsgx.microseconds 900");
        let owed = |excused| {
            let names = unread(&results, Platform::Emulator, excused);
            names.filter(|name| name.starts_with("verifier.")).count()
        };
        assert_eq!([vec!["io."], vec!["verifier."]].map(owed), [2, 0]);
    }
}
