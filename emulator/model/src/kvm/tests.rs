use super::msrs::PlainMsrs;
use super::ports::{self, Ending};
use super::time::{self, Pace, PspGate};
use crate::apic::Refused;
use crate::host::Quirks;

const MILLISECOND: u64 = 1_000_000;

#[test]
fn each_mtrr_keeps_its_own_value_and_an_unknown_msr_is_refused() {
    let mtrrs = || (0x200..0x210).chain([0x250, 0x258, 0x259, 0x2ff]).chain(0x268..0x270);
    let mut msrs = PlainMsrs::default();
    mtrrs().for_each(|msr| msrs.write(msr, msr.into()).unwrap());
    mtrrs().for_each(|msr| assert_eq!(msrs.read(msr), Ok(msr.into())));
    assert_eq!((msrs.write(0xc001_0010, 1), msrs.read(0xc001_0010)), (Ok(()), Ok(0)));
    assert_eq!((msrs.write(0x210, 1), msrs.read(0x210)), (Err(Refused), Err(Refused)));
    assert_eq!(msrs.write(0xfe, 0), Err(Refused), "the capabilities");
}

#[test]
fn each_way_to_reset_ends_the_vm_and_other_writes_do_not() {
    assert_eq!(ports::ending(0x604, 0x2000), Some(Ending::PowerOff));
    for (port, resets, other) in
        [(0x604, 0x2400, 1), (0xcf9, 6, 2), (0x64, 0xfe, 0xd1), (0x92, 3, 2)]
    {
        assert_eq!(
            [resets, other].map(|value| ports::ending(port, value)),
            [Some(Ending::Reset), None]
        );
    }
}

#[test]
fn kvmclock_gives_a_second_for_a_second_of_cycles() {
    for hertz in [500_000_000_u64, 1_000_000_000, 3_700_000_000] {
        let [.., factor, flags] = time::system_time((1_000_000_000 << 32) / hertz);
        let nanoseconds = (u128::from(hertz << (flags & 0xff)) * u128::from(factor)) >> 32;
        assert!(nanoseconds.abs_diff(1_000_000_000) <= 1, "{nanoseconds}");
    }
    assert_eq!(time::wall_clock(7_000_000_009), [2, 7, 9]);
}

#[test]
fn only_a_large_vm_has_its_ticks_paced_and_only_after_a_burst() {
    let next = |cpus, ticks| {
        let pace = Pace::new(cpus);
        (0..ticks).for_each(|_| pace.count_tick(100 * MILLISECOND));
        pace.next_tick() / MILLISECOND
    };
    assert_eq!([next(4, 50), next(5, 8), next(5, 9), next(5, 58)], [0, 100, 102, 200]);
}

#[test]
fn the_psp_is_busy_twice_or_throttled_for_half_a_second_for_each_request() {
    let passed = |quirks| {
        let gate = PspGate::default();
        (0..12).filter(|tenth| !gate.is_shut(quirks, tenth * 100 * MILLISECOND)).collect::<Vec<_>>()
    };
    assert_eq!(passed(Quirks::NONE).len(), 12);
    assert_eq!(passed(Quirks::BUSY_PSP), [2, 5, 8, 11]);
    assert_eq!(passed(Quirks::THROTTLED_PSP), [5, 11]);
}
