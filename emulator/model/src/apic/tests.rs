use super::*;

const XAPIC: u64 = 0xfee0_0800;
const X2APIC: u64 = 0xfee0_0c00;
const LOGICAL: u64 = 1 << 11;
const NMI: u64 = 4 << 8;
const DIVIDE_BY_1: u64 = 0xb;
const MS: u64 = 1_000_000;

fn enabled(id: u8, base: u64) -> Apic {
    let mut apic = Apic::new(id);
    apic.set_base(base).unwrap();
    set(&mut apic, SPURIOUS, 0x1ff, 0);
    apic
}

fn set(apic: &mut Apic, register: u32, value: u64, now: u64) {
    assert_eq!(apic.write(register, value, now), Ok(Effect::None));
}

/// Takes an interrupt, as the CPU would.
fn take(apic: &mut Apic) -> Option<u8> {
    apic.deliverable().inspect(|&vector| apic.acknowledge(vector))
}

/// A timer on vector 0x40, started at time 0.
fn timer(flags: u32, divide: u64, count: u64) -> Apic {
    let mut apic = enabled(0, X2APIC);
    set(&mut apic, LVT_TIMER, u64::from(flags | 0x40), 0);
    set(&mut apic, DIVIDE, divide, 0);
    set(&mut apic, INITIAL_COUNT, count, 0);
    apic
}

/// Sends a command from the first of `apics`, and gives the ids of those that take it.
fn send(apics: &mut [Apic], command: u64, destination: u64) -> Vec<u8> {
    let sender = &mut apics[0];
    let effect = if sender.is_x2apic() {
        sender.write(ICR, destination << 32 | command, 0)
    } else {
        set(sender, ICR_HIGH, destination << 24, 0);
        sender.write(ICR, command, 0)
    };
    let Ok(Effect::Send(ipi)) = effect else { panic!("{effect:?}") };
    apics.iter_mut().filter_map(|apic| apic.receive(ipi).then_some(apic.id)).collect()
}

#[test]
fn registers_have_their_reset_values() {
    let apic = Apic::new(3);
    let values = [(ID, 3 << 24), (TPR, 0), (LDR, 0), (DFR, 0xffff_ffff), (SPURIOUS, 0xff)];
    for (register, value) in values.into_iter().chain((0x32..=0x37).map(|lvt| (lvt, 0x1_0000))) {
        assert_eq!(apic.read(register, 0), Ok(value), "register {register:#x}");
    }
    assert_eq!((Apic::new(0).base(), apic.base()), (XAPIC | 1 << 8, XAPIC));
}

#[test]
fn x2apic_mode_is_entered_from_xapic_and_left_by_disabling() {
    let mut apic = enabled(1, X2APIC);
    assert_eq!(apic.set_base(XAPIC), Err(Refused));
    assert_eq!(apic.set_base(MMIO_BASE | 1 << 10), Err(Refused));
    assert_eq!(apic.set_base(X2APIC + 0x1000), Err(Refused));
    assert_eq!(apic.base(), X2APIC);
    assert_eq!(apic.set_base(MMIO_BASE), Ok(()));
    assert_eq!(apic.set_base(X2APIC), Err(Refused));
    assert_eq!(apic.set_base(XAPIC), Ok(()));
    assert_eq!(apic.read(SPURIOUS, 0), Ok(0xff));
}

#[test]
fn init_resets_all_but_the_mode_and_id() {
    let mut apic = enabled(0x25, X2APIC);
    set(&mut apic, INITIAL_COUNT, 5, 0);
    apic.request(0x40, false);
    apic.init();
    assert_eq!((apic.deliverable(), apic.deadline()), (None, None));
    assert_eq!([ID, LDR].map(|register| apic.read(register, 0)), [Ok(0x25), Ok(0x2_0020)]);
}

#[test]
fn x2apic_refuses_missing_read_only_and_write_only_registers() {
    let mut apic = enabled(0, X2APIC);
    for register in [0, EOI, DFR, ICR_HIGH, SELF_IPI, 0xff] {
        assert_eq!(apic.read(register, 0), Err(Refused), "register {register:#x}");
    }
    for register in [ID, VERSION, APR, PPR, LDR, DFR, ISR, TMR, IRR, ICR_HIGH, CURRENT_COUNT] {
        assert_eq!(apic.write(register, 0, 0), Err(Refused), "register {register:#x}");
    }
    assert_eq!(enabled(0, XAPIC).write(SELF_IPI, 0x40, 0), Err(Refused));
}

#[test]
fn reserved_bits_are_refused_by_x2apic_and_dropped_by_xapic() {
    let writes = [
        (TPR, 1 << 8),
        (EOI, 1),
        (ESR, 1),
        (SPURIOUS, 1 << 10),
        (ICR, 1 << 20),
        (LVT_TIMER, 1 << 18),
        (LVT_ERROR, 1 << 17),
        (INITIAL_COUNT, 1 << 32),
        (DIVIDE, 4),
        (SELF_IPI, 1 << 8),
    ];
    for (register, value) in writes {
        assert_eq!(enabled(0, X2APIC).write(register, value, 0), Err(Refused), "{register:#x}");
    }
    let mut apic = enabled(0, XAPIC);
    set(&mut apic, TPR, 0x120, 0);
    assert_eq!(apic.read(TPR, 0), Ok(0x20));
}

#[test]
fn only_a_higher_priority_class_interrupts_a_handler() {
    let mut apic = enabled(0, X2APIC);
    apic.request(0x31, false);
    apic.request(0x41, false);
    assert_eq!(take(&mut apic), Some(0x41));
    apic.request(0x4f, false);
    assert_eq!(take(&mut apic), None);
    apic.request(0xe0, false);
    assert_eq!(take(&mut apic), Some(0xe0));
    for next in [None, Some(0x4f), Some(0x31), None, None] {
        set(&mut apic, EOI, 0, 0);
        assert_eq!(take(&mut apic), next);
    }
}

#[test]
fn the_tpr_holds_back_its_own_class_and_lower_ones() {
    let mut apic = enabled(0, X2APIC);
    let priorities = |apic: &Apic| [PPR, APR].map(|register| apic.read(register, 0).unwrap());
    set(&mut apic, TPR, 0x52, 0);
    apic.request(0x5f, false);
    assert_eq!((apic.deliverable(), priorities(&apic)), (None, [0x52, 0x52]));
    apic.set_tpr(0x4f);
    assert_eq!(priorities(&apic), [0x4f, 0x50]);
    assert_eq!((take(&mut apic), priorities(&apic)), (Some(0x5f), [0x50, 0x50]));
}

#[test]
fn a_vector_moves_from_the_irr_to_the_isr() {
    for vector in 16..=255 {
        let mut apic = enabled(0, X2APIC);
        let (index, bit) = (u32::from(vector / 32), 1 << (vector % 32));
        let state = |apic: &Apic| [IRR, ISR, TMR].map(|base| apic.read(base + index, 0).unwrap());
        apic.request(vector, true);
        assert_eq!(state(&apic), [bit, 0, bit]);
        assert_eq!((take(&mut apic), state(&apic)), (Some(vector), [0, bit, bit]));
    }
}

#[test]
fn each_level_triggered_interrupt_is_ended_at_the_io_apic() {
    let mut apic = enabled(0, X2APIC);
    apic.request(0x40, true);
    take(&mut apic);
    apic.request(0x40, true);
    assert_eq!(apic.write(EOI, 0, 0), Ok(Effect::EndOfLevel(0x40)));
    take(&mut apic);
    assert_eq!(apic.write(EOI, 0, 0), Ok(Effect::EndOfLevel(0x40)));
    apic.request(0x40, false);
    assert_eq!((take(&mut apic), apic.write(EOI, 0, 0)), (Some(0x40), Ok(Effect::None)));
}

#[test]
fn exception_vectors_below_16_are_dropped() {
    let mut apic = enabled(0, X2APIC);
    apic.request(15, false);
    assert_eq!(apic.read(IRR, 0), Ok(0));
}

#[test]
fn software_disabling_masks_the_lvt_and_lets_only_nmis_in() {
    let mut apics = [timer(0, DIVIDE_BY_1, 10)];
    set(&mut apics[0], SPURIOUS, 0xff, 0);
    set(&mut apics[0], LVT_ERROR, 0x41, 0);
    assert_eq!(
        [LVT_TIMER, LVT_ERROR].map(|lvt| apics[0].read(lvt, 0)),
        [Ok(0x1_0040), Ok(0x1_0041)]
    );
    send(&mut apics, 0x50, 0);
    send(&mut apics, NMI, 0);
    assert_eq!((apics[0].deliverable(), apics[0].nmi), (None, true));
}

#[test]
fn a_disabled_apic_takes_nothing() {
    let mut apics = [0, 1].map(|id| enabled(id, XAPIC));
    apics[1].set_base(MMIO_BASE).unwrap();
    assert_eq!(send(&mut apics, NMI, 0xff), [0]);
}

#[test]
fn a_one_shot_timer_counts_down_and_fires_once() {
    let mut apic = timer(0, DIVIDE_BY_1, 1000);
    let counts = [0, 400, 1000, 1400].map(|now| apic.read(CURRENT_COUNT, now).unwrap());
    assert_eq!(counts, [1000, 600, 0, 0]);
    apic.advance(999);
    assert_eq!((apic.deliverable(), apic.deadline()), (None, Some(1000)));
    apic.advance(1000);
    assert_eq!((take(&mut apic), apic.deadline()), (Some(0x40), None));
}

#[test]
fn each_divide_value_has_the_manuals_meaning() {
    for (value, by) in [(0, 2), (1, 4), (2, 8), (3, 16), (8, 32), (9, 64), (10, 128), (11, 1)] {
        assert_eq!(timer(0, value, 0xffff_ffff).deadline(), Some(0xffff_ffff * by));
    }
}

#[test]
fn a_new_divisor_applies_to_what_is_left_of_the_count() {
    let mut apic = timer(0, DIVIDE_BY_1, 1000);
    set(&mut apic, DIVIDE, 1, 400);
    assert_eq!((apic.read(CURRENT_COUNT, 400), apic.deadline()), (Ok(600), Some(400 + 4 * 600)));
}

#[test]
fn a_periodic_timer_keeps_its_phase_and_merges_missed_periods() {
    let mut apic = timer(PERIODIC, DIVIDE_BY_1, MS);
    assert_eq!(apic.read(CURRENT_COUNT, 3 * MS + 7), Ok(MS - 7));
    apic.advance(3 * MS + 7);
    assert_eq!((take(&mut apic), apic.deadline()), (Some(0x40), Some(4 * MS)));
    set(&mut apic, EOI, 0, 3 * MS + 8);
    assert_eq!(take(&mut apic), None);
}

#[test]
fn a_tiny_period_is_stretched() {
    let mut apic = timer(PERIODIC, DIVIDE_BY_1, 1);
    apic.advance(1);
    assert_eq!(apic.deadline(), Some(200_001));
}

#[test]
fn a_masked_timer_counts_but_does_not_fire() {
    let mut apic = timer(MASKED, DIVIDE_BY_1, 1000);
    assert_eq!(apic.read(CURRENT_COUNT, 1), Ok(999));
    set(&mut apic, LVT_TIMER, 0x40, 1001);
    apic.advance(1002);
    assert_eq!(apic.deliverable(), None);
}

#[test]
fn a_zero_count_stops_the_timer_unless_it_has_run_out() {
    for (now, fired) in [(999, None), (1000, Some(0x40))] {
        let mut apic = timer(0, DIVIDE_BY_1, 1000);
        set(&mut apic, INITIAL_COUNT, 0, now);
        apic.advance(MS);
        assert_eq!((apic.deliverable(), apic.deadline()), (fired, None));
    }
}

#[test]
fn ipis_follow_physical_destinations_and_shorthands() {
    for (base, broadcast) in [(XAPIC, 0xff), (X2APIC, 0xffff_ffff)] {
        let mut apics = [0, 1, 2].map(|id| enabled(id, base));
        assert_eq!(send(&mut apics, 0x40, 2), [2]);
        assert_eq!(apics.map(|apic| apic.deliverable()), [None, None, Some(0x40)]);
        assert_eq!(send(&mut apics, 0x40, 9), []);
        assert_eq!(send(&mut apics, 0x40, broadcast), [0, 1, 2]);
        assert_eq!(send(&mut apics, 1 << 18 | 0x40, 2), [0]);
        assert_eq!(send(&mut apics, 2 << 18 | 0x40, 2), [0, 1, 2]);
        assert_eq!(send(&mut apics, 3 << 18 | 0x40, 2), [1, 2]);
    }
}

#[test]
fn x2apic_logical_destinations_are_clusters_of_16() {
    let mut apics = [0, 1, 16, 17, 18].map(|id| enabled(id, X2APIC));
    assert_eq!(send(&mut apics, LOGICAL | 0x40, 0x1_0006), [17, 18]);
    assert_eq!(apics[0].read(ICR, 0), Ok(0x1_0006_0000_0840));
    assert_eq!(send(&mut apics, LOGICAL | 0x40, 0x0_0006), [1]);
}

#[test]
fn xapic_logical_destinations_are_flat_or_clustered() {
    for (format, wanted) in [(0xffff_ffff, &[0, 1, 2][..]), (0x0fff_ffff, &[1])] {
        let mut apics = [(0, 0x11), (1, 0x12), (2, 0x22), (3, 0x24)].map(|(id, logical)| {
            let mut apic = enabled(id, XAPIC);
            set(&mut apic, DFR, format, 0);
            set(&mut apic, LDR, logical << 24, 0);
            apic
        });
        assert_eq!(send(&mut apics, LOGICAL | 0x40, 0x12), wanted);
    }
}

#[test]
fn an_nmi_sets_no_vector_and_init_and_sipi_do_nothing() {
    let mut apics = [0, 1].map(|id| enabled(id, X2APIC));
    assert_eq!(send(&mut apics, 0x4500, 1), []);
    assert_eq!(send(&mut apics, 0x0640, 1), []);
    assert_eq!(send(&mut apics, NMI | 0x40, 1), [1]);
    assert_eq!(apics.map(|apic| (apic.nmi, apic.deliverable())), [(false, None), (true, None)]);
}

#[test]
fn the_self_ipi_register_raises_its_vector() {
    let mut apic = enabled(0, X2APIC);
    set(&mut apic, SELF_IPI, 0xf6, 0);
    assert_eq!(apic.deliverable(), Some(0xf6));
}

#[test]
fn an_eoi_may_go_unseen_only_if_no_other_interrupt_and_no_device_waits_for_it() {
    let mut apic = enabled(0, X2APIC);
    assert!(!apic.can_end_unseen(None));
    apic.request(0x40, false);
    assert!(!apic.can_end_unseen(None));
    apic.offer(0x40);
    assert!(apic.can_end_unseen(Some(0x40)));
    apic.settle(0x40, true);
    assert!(apic.can_end_unseen(None));
    for (next, offered) in [(0x30, None), (0x40, None), (0x50, Some(0x50))] {
        let mut apic = apic;
        apic.request(next, false);
        offered.into_iter().for_each(|vector| apic.offer(vector));
        assert!(!apic.can_end_unseen(offered), "{next:#x}");
    }
    set(&mut apic, EOI, 0, 0);
    apic.request(0x40, true);
    apic.offer(0x40);
    assert!(!apic.can_end_unseen(Some(0x40)));
}

#[test]
fn a_request_that_comes_while_the_last_is_on_offer_is_not_lost() {
    let mut apic = enabled(0, X2APIC);
    apic.request(0xfb, false);
    apic.offer(0xfb);
    apic.settle(0xfb, false);
    assert_eq!(apic.deliverable(), Some(0xfb));
    apic.offer(0xfb);
    apic.request(0xfb, false);
    apic.settle(0xfb, true);
    set(&mut apic, EOI, 0, 0);
    assert_eq!(apic.deliverable(), Some(0xfb));
}
