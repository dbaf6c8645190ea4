use super::*;

fn tallies() -> [Tally; 2] {
    let tallies = [Tally::default(), Tally::default()];
    for (tally, vmpl) in tallies.iter().flat_map(|tally| [(tally, 0), (tally, 1)]) {
        tally.add(vmpl, Counter::Switch, 1);
        tally.add(vmpl, Counter::Io, 10);
        tally.add(vmpl, Counter::WriteCr8, 100);
        tally.add(vmpl, Counter::Vc, 1000);
        tally.add(vmpl, Counter::Instructions, 5 + u64::from(vmpl));
    }
    tallies
}

#[test]
fn the_meter_reads_round_trips_other_exits_and_instructions() {
    assert_eq!(Totals(&tallies()).reading(), [2, 440, 22, 10]);
    for (index, name) in NAMES.iter().enumerate() {
        assert_eq!(name.starts_with("exits."), index <= Counter::WriteCr8 as usize, "{name}");
    }
}

#[test]
fn each_counter_is_read_with_its_whole_name() {
    let tallies = tallies();
    for (index, name) in NAMES.iter().enumerate() {
        let (_, words) = Totals(&tallies).counter(index).unwrap();
        assert_eq!(words.as_bytes().split(|&byte| byte == 0).next(), Some(name.as_bytes()));
    }
    assert_eq!(Totals(&tallies).counter(Counter::Vc as usize).unwrap().0, 4000);
    assert_eq!(Totals(&tallies).counter(NAMES.len()), None);
}

#[test]
fn the_report_has_only_the_lower_vmpls_that_ran() {
    let tallies = tallies();
    tallies[1].add(3, Counter::EmulatorExit, 7);
    let report = Totals(&tallies).to_string();
    assert!(
        report.contains("counter vmpl1.vc 2000\n") && report.contains("vmpl3.emulator_exits 7\n")
    );
    assert!(!report.contains("vmpl2"));
}
