//! The figures that runs print, and those that follow from them.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use nsgx_cost::{HAND_OVER_CYCLES, modelled_cycles};

use crate::Platform;

/// Each of these gets the worst ratio of its members.
const GROUPS: [&str; 9] = [
    "compute",
    "memory",
    "hashjoin",
    "sqlite",
    "tls",
    "spare.http",
    "spare.syscall",
    "busy",
    REDIS,
];
const REDIS: &str = "gramine.redis";
/// A name that has both of these endings gets the ratio of their costs.
const SIDES: [[&str; 2]; 4] =
    [[".enclave", ".native"], [".auto", ".off"], [".in_turn", ".alone"], [".paging", ".calm"]];

#[derive(Default)]
pub struct Results(BTreeMap<String, f64>);

impl Results {
    /// Takes all of a run's lines of `NAME NUMBER`, or none.
    pub fn add(&mut self, output: &str) -> Result<()> {
        let mut new = BTreeMap::new();
        for line in output.lines() {
            let (name, number) = parse(line)
                .with_context(|| format!("it printed {line:?}, not a name and a finite number"))?;
            let is_new = new.insert(name.to_owned(), number).is_none() && self.get(name).is_none();
            ensure!(is_new, "{name} was printed twice");
        }
        ensure!(!new.is_empty(), "it printed nothing");
        self.0.append(&mut new);
        Ok(())
    }

    pub fn derive(&mut self) {
        for (name, round_trips) in self.between("", ".round_trips") {
            let Some(exits) = self.get(&format!("{name}.other_exits")) else { continue };
            let (figure, instructions) = match self.get(&format!("{name}.instructions")) {
                Some(instructions) => ("modelled_cycles", instructions),
                None => ("modelled_exit_cycles", 0.0),
            };
            let hand_overs = self.get(&format!("{name}.hand_overs")).unwrap_or(0.0);
            let cycles =
                modelled_cycles(instructions, round_trips, exits) + HAND_OVER_CYCLES * hand_overs;
            self.0.insert(format!("{name}.{figure}"), cycles);
        }
        for (name, busy_cpus) in self.between("", ".busy_cpus") {
            for unit in ["cycles", "modelled_cycles"] {
                let cpu = self.get(&format!("{name}.{unit}")).map(|cycles| cycles * busy_cpus);
                self.0.extend(cpu.map(|cpu| (format!("{name}.cpu_{unit}"), cpu)));
            }
        }
        for [side, baseline] in SIDES {
            for (name, cost) in self.costs("", side) {
                let base = self.cost(&format!("{name}{baseline}")).filter(|base| *base > 0.0);
                self.0.extend(base.map(|base| (format!("{name}.ratio"), cost / base)));
            }
        }
        for group in GROUPS {
            let ratios = self.between(&format!("{group}."), ".ratio");
            let worst = ratios.into_iter().map(|(_, ratio)| ratio).reduce(f64::max);
            self.0.extend(worst.map(|worst| (format!("{group}.ratio"), worst)));
        }
        // Requests in a given time go as the inverse of their cost.
        let speedup = self.get(&format!("{REDIS}.ratio")).map(f64::recip);
        self.0.extend(speedup.map(|speedup| (format!("{REDIS}.speedup"), speedup)));
    }

    pub fn get(&self, name: &str) -> Option<f64> {
        self.0.get(name).copied()
    }

    /// Where the figures are from, whatever was asked for: only hardware gives real cycles.
    pub fn source(&self) -> Platform {
        let has = |end| !self.between("", end).is_empty();
        if has(".cycles") && !has(".other_exits") { Platform::Snp } else { Platform::Emulator }
    }

    /// Real cycles on hardware, and modelled ones on the emulator.
    pub fn cost(&self, name: &str) -> Option<f64> {
        self.get(&format!("{name}.cycles")).or(self.get(&format!("{name}.modelled_cycles")))
    }

    /// The figures whose names start and end so, by what is in between.
    pub fn between(&self, start: &str, end: &str) -> Vec<(String, f64)> {
        let middle = |name: &str| Some(name.strip_prefix(start)?.strip_suffix(end)?.to_owned());
        self.0.iter().filter_map(|(name, number)| Some((middle(name)?, *number))).collect()
    }

    /// The same for [`Self::cost`].
    pub fn costs(&self, start: &str, end: &str) -> Vec<(String, f64)> {
        ["cycles", "modelled_cycles"]
            .map(|unit| self.between(start, &format!("{end}.{unit}")))
            .concat()
    }

    pub fn json(&self) -> Result<String> {
        Ok(serde_json::to_string_pretty(&self.0)? + "\n")
    }
}

fn parse(line: &str) -> Option<(&str, f64)> {
    let (name, number) = line.split_once(' ')?;
    let is_allowed = |c| matches!(c, 'a'..='z' | '0'..='9' | '.' | '_' | '-');
    let number: f64 = number.parse().ok()?;
    (!name.is_empty() && name.chars().all(is_allowed) && number.is_finite())
        .then_some((name, number))
}

#[cfg(test)]
impl Results {
    /// Of lines that are joined by commas.
    pub fn of(lines: &str) -> Self {
        let mut results = Self::default();
        results.add(&lines.replace(", ", "\n")).unwrap();
        results.derive();
        results
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silent_or_garbled_run_adds_nothing() {
        let mut results = Results::of("b 1e3, a 0.5");
        for bad in ["", "c", "c nan", "c inf", "c 1 2", "C 1", " 1", "c 1\nc 1", "c 1\na 2"] {
            assert!(results.add(bad).is_err(), "{bad:?}");
        }
        assert_eq!(results.json().unwrap(), "{\n  \"a\": 0.5,\n  \"b\": 1000.0\n}\n");
    }

    #[test]
    fn the_model_charges_round_trips_and_other_exits() {
        let results = Results::of("a.instructions 600, a.round_trips 1, a.other_exits 0.5");
        assert_eq!(results.get("a.modelled_cycles"), Some(24_850.0));
    }

    #[test]
    fn a_hand_over_is_charged_and_cpu_time_has_the_spinning() {
        let results = Results::of(
            "a.instructions 2000, a.round_trips 0, a.other_exits 0, a.hand_overs 0.5, a.busy_cpus 2",
        );
        assert_eq!(results.cost("a"), Some(2650.0));
        assert_eq!(results.get("a.cpu_modelled_cycles"), Some(5300.0));
    }

    #[test]
    fn residents_and_many_enclaves_have_baselines_of_their_own() {
        let results = Results::of(
            "busy.a.auto.cycles 3, busy.a.off.cycles 2, busy.b.auto.cycles 5, busy.b.off.cycles 5, \
             call.many.in_turn.cycles 8, call.many.alone.cycles 2",
        );
        assert_eq!(results.get("busy.ratio"), Some(1.5));
        assert_eq!(results.get("call.many.ratio"), Some(4.0));
    }

    #[test]
    fn redis_has_the_speedup_of_the_command_that_gains_least() {
        let results = Results::of(
            "gramine.redis.get.auto.cycles 1, gramine.redis.get.off.cycles 8, \
             gramine.redis.set.auto.cycles 2, gramine.redis.set.off.cycles 8",
        );
        assert_eq!(results.get("gramine.redis.speedup"), Some(4.0));
    }

    #[test]
    fn only_real_cycles_are_taken_for_hardwares() {
        let is_measured = |lines| Results::of(lines).source() == Platform::Snp;
        assert!(is_measured("a.cycles 5, a.round_trips 1"));
        assert!(!is_measured("a.instructions 5, a.round_trips 1, a.other_exits 0"));
        assert!(!is_measured("a.cycles 5, b.other_exits 0") && !is_measured("crypto.a 1"));
    }

    #[test]
    fn exits_alone_make_no_cost() {
        let results = Results::of("a.round_trips 2, a.other_exits 1");
        assert_eq!(results.get("a.modelled_exit_cycles"), Some(48_500.0));
        assert_eq!(results.cost("a"), None);
    }

    #[test]
    fn a_ratio_is_of_modelled_cycles_not_instructions() {
        let results = Results::of(
            "a.enclave.instructions 9700, a.enclave.round_trips 1, a.enclave.other_exits 0, \
             a.native.instructions 9700, a.native.round_trips 0, a.native.other_exits 0",
        );
        assert_eq!(results.get("a.ratio"), Some(3.0));
    }

    #[test]
    fn a_group_has_its_worst_ratio_and_hardware_no_model() {
        let results = Results::of(
            "tls.a.enclave.cycles 3, tls.a.enclave.round_trips 1, tls.a.native.cycles 2, \
             tls.b.enclave.cycles 5, tls.b.native.cycles 4, \
             tlsx.a.enclave.cycles 9, tlsx.a.native.cycles 1, sqlite.a.enclave.cycles 1",
        );
        assert_eq!(results.get("tls.ratio"), Some(1.5));
        assert_eq!(results.get("sqlite.ratio"), None);
        assert!(!results.json().unwrap().contains("modelled"));
    }
}
