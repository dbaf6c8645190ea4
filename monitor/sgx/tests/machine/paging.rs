//! EPA, EBLOCK, ETRACK, EWB, ELDB and ELDU, and pages that come back changed, swapped or replayed.

use crate::model::error::*;
use crate::model::*;

fn on_page(leaf: u32, page: impl FnOnce(&Enclave) -> EpcPage) -> u32 {
    let enclave = Enclave::launch();
    let page = page(&enclave);
    enclave.world.attempt(Op { leaf, page, secs: page, ..Op::default() })
}

fn epa(page: impl FnOnce(&Enclave) -> EpcPage) -> u32 {
    on_page(leaf::EPA, page)
}

rules! { epa;
    epa_takes_a_free_page: OK, |it| it.world.free_page();
    epa_refuses_page_outside_the_epc: PF, |_| NOT_EPC;
    epa_refuses_unbacked_page: PF, |_| UNBACKED;
    epa_refuses_valid_page: PF, |it| it.page(HEAP);
}

#[test]
fn epa_empties_every_slot() {
    let world = World::new();
    assert_eq!(world.bytes(world.version_array(), |bytes| *bytes), [0; PAGE_SIZE]);
}

fn eblock(page: impl FnOnce(&Enclave) -> EpcPage) -> u32 {
    on_page(leaf::EBLOCK, page)
}

rules! { eblock;
    eblock_takes_a_regular_page: OK, |it| it.page(HEAP);
    eblock_takes_a_tcs: OK, |it| it.page(TCS);
    eblock_takes_a_trimmed_page: OK, |it| it.page(TRIMMED_PAGE);
    eblock_refuses_page_outside_the_epc: PF, |_| NOT_EPC;
    eblock_refuses_unbacked_page: PF, |_| UNBACKED;
    eblock_refuses_invalid_page: PG_INVLD, |it| it.world.free_page();
    eblock_refuses_a_secs: PG_IS_SECS, |it| it.secs;
    eblock_refuses_a_version_array: NOTBLOCKABLE, |it| it.world.version_array();
    eblock_reports_a_blocked_page: BLKSTATE, |it| it.page(BLOCKED_PAGE);
}

fn etrack(page: impl FnOnce(&Enclave) -> EpcPage) -> u32 {
    on_page(leaf::ETRACK, page)
}

rules! { etrack;
    etrack_takes_a_secs: OK, |it| it.secs;
    etrack_refuses_secs_outside_the_epc: PF, |_| NOT_EPC;
    etrack_refuses_invalid_secs: PF, |it| it.world.free_page();
    etrack_refuses_page_of_another_type: PF, |it| it.page(HEAP);
    etrack_refuses_while_the_previous_is_incomplete: PREV_TRK_INCMPL, |it| {
        let _inside = it.enter();
        it.track();
        it.secs
    };
}

fn ewb(change: impl FnOnce(&Enclave, &mut Op)) -> u32 {
    let enclave = Enclave::launch();
    let mut op = enclave.world.ewb(enclave.page(BLOCKED_PAGE));
    change(&enclave, &mut op);
    enclave.world.attempt(op)
}

rules! { ewb;
    ewb_takes_a_blocked_and_tracked_page: OK, |_, _| ();
    ewb_takes_the_last_slot: OK, |_, op| op.va_slot = 511;
    ewb_takes_a_version_array: OK, |it, op| op.page = it.world.version_array();
    ewb_refuses_page_outside_the_epc: PF, |_, op| op.page = NOT_EPC;
    ewb_refuses_slot_past_the_array: GP, |_, op| op.va_slot = 512;
    ewb_refuses_array_outside_the_epc: PF, |_, op| op.va_page = NOT_EPC;
    ewb_refuses_to_put_an_array_into_itself: GP, |_, op| op.page = op.va_page;
    ewb_refuses_unaligned_pcmd: GP, |_, op| op.metadata.0 += 64;
    ewb_refuses_unaligned_destination: GP, |_, op| op.data.0 += 128;
    ewb_refuses_invalid_page: PF, |it, op| op.page = it.world.free_page();
    ewb_refuses_invalid_array: PF, |it, op| op.va_page = it.world.free_page();
    ewb_refuses_array_of_another_type: PF, |it, op| op.va_page = it.page(HEAP);
    ewb_refuses_page_that_is_not_blocked: PAGE_NOT_BLOCKED, |it, op| op.page = it.page(HEAP);
    ewb_refuses_page_blocked_after_the_etrack: NOT_TRACKED, |it, op| {
        it.must(leaf::EBLOCK, HEAP, 0);
        op.page = it.page(HEAP);
    };
    ewb_refuses_secs_with_children: CHILD_PRESENT, |it, op| op.page = it.secs;
    ewb_takes_a_secs_without_children: OK, |it, op| {
        it.empty();
        op.page = it.secs;
    };
    ewb_keeps_the_page_if_the_destination_is_not_the_guests: PF, |_, op| op.data = NOT_GUEST;
    ewb_keeps_the_page_if_the_pcmd_is_not_the_guests: PF, |_, op| op.metadata = NOT_GUEST;
}

#[test]
fn ewb_frees_the_page_and_describes_it() {
    let mut enclave = Enclave::launch();
    let page = enclave.page(HEAP);
    let written = enclave.evict(HEAP);
    let pcmd: Pcmd = enclave.world.get(written.metadata);
    let secinfo = SecInfo { flags: PT_REG | R | W, reserved: [0; _] };
    let enclave_id = enclave.world.machine.enclave_id(enclave.secs).unwrap();
    assert_eq!(pcmd, Pcmd { secinfo, enclave_id, reserved: [0; _], ..pcmd });
    assert_eq!(written.address, Gva(HEAP));
    assert_eq!(enclave.world.run(Op { leaf: leaf::EBLOCK, page, ..written }), PG_INVLD);
}

#[test]
fn ewb_never_encrypts_the_same_page_alike() {
    let ciphertexts = |seed| {
        let world = World::with(|config| config.seed = seed);
        let mut enclave = Enclave::launch_in(&world, |_| ());
        [(); 2].map(|()| world.get::<[[u8; 16]; 256]>(world.must(enclave.evict(HEAP)).data))
    };
    let mut blocks = std::collections::BTreeSet::from([[HEAP_BYTE; 16]]);
    blocks.extend([ciphertexts([1; 32]), ciphertexts([2; 32])].into_iter().flatten().flatten());
    assert_eq!(blocks.len(), 1 + 4 * 256);
}

#[test]
fn ewb_writes_the_same_with_and_without_aes_ni() {
    let [fast, portable] = [0, 1].map(|seed| {
        let world = World::for_seed(seed);
        let written = Enclave::launch_in(&world, |_| ()).evict(HEAP);
        (world.get::<Pcmd>(written.metadata), world.get::<[u8; PAGE_SIZE]>(written.data))
    });
    assert_eq!(fast, portable);
}

#[test]
fn ewb_into_an_occupied_slot_warns_and_loses_the_older_page() {
    let mut enclave = Enclave::launch();
    let older = enclave.evict(HEAP);
    let world = &enclave.world;
    let newer = world.encls(Op { va_page: older.va_page, ..world.ewb(enclave.page(BLOCKED_PAGE)) });
    assert_eq!(newer.status, VA_SLOT_OCCUPIED);
    assert_eq!(world.run(older), MAC_COMPARE_FAIL);
    assert_eq!(world.run(Op { leaf: leaf::ELDU, secs: enclave.secs, ..newer }), OK);
}

/// Both leaves make the same checks.
fn eld(change: impl Fn(&mut Enclave, &mut Op)) -> u32 {
    let [eldu, eldb] = [leaf::ELDU, leaf::ELDB].map(|leaf| {
        let mut enclave = Enclave::launch();
        let mut op = Op { leaf, ..enclave.evict(HEAP) };
        change(&mut enclave, &mut op);
        enclave.world.attempt(op)
    });
    assert_eq!(eldu, eldb);
    eldu
}

fn edit_pcmd(enclave: &Enclave, op: &Op, change: impl FnOnce(&mut Pcmd)) {
    enclave.world.edit(op.metadata, change);
}

rules! { eld;
    eld_takes_what_ewb_wrote: OK, |_, _| ();
    eld_refuses_page_outside_the_epc: PF, |_, op| op.page = NOT_EPC;
    eld_refuses_unbacked_page: PF, |_, op| op.page = UNBACKED;
    eld_refuses_slot_past_the_array: GP, |_, op| op.va_slot = 512;
    eld_refuses_array_outside_the_epc: PF, |_, op| op.va_page = NOT_EPC;
    eld_refuses_unaligned_pcmd: GP, |_, op| op.metadata.0 += 64;
    eld_refuses_unaligned_source: GP, |_, op| op.data.0 += 128;
    eld_refuses_pcmd_outside_the_guest: PF, |_, op| op.metadata = NOT_GUEST;
    eld_refuses_source_outside_the_guest: PF, |_, op| op.data = NOT_GUEST;
    eld_refuses_valid_page: PF, |it, op| op.page = it.page(DATA);
    eld_refuses_invalid_array: PF, |it, op| op.va_page = it.world.free_page();
    eld_refuses_array_of_another_type: PF, |it, op| op.va_page = it.page(DATA);
    eld_refuses_secs_outside_the_epc: PF, |_, op| op.secs = NOT_EPC;
    eld_refuses_invalid_secs: PF, |it, op| op.secs = it.world.free_page();
    eld_refuses_secs_of_another_type: PF, |it, op| op.secs = it.page(DATA);
    eld_refuses_a_secs_for_a_type_that_has_none: GP, |it, op| edit_pcmd(it, op, |pcmd| pcmd.secinfo.flags = PT_VA);
    eld_refuses_unknown_type: GP, |it, op| {
        edit_pcmd(it, op, |pcmd| pcmd.secinfo.flags = 5 << 8);
        op.secs = EpcPage(0);
    };
    eld_refuses_address_that_has_a_page: GP, |it, _| it.augment(HEAP);

    eld_refuses_changed_first_byte: MAC_COMPARE_FAIL, |it, op| it.world.edit(op.data, |byte: &mut u8| *byte ^= 1);
    eld_refuses_changed_last_byte: MAC_COMPARE_FAIL, |it, op| {
        it.world.edit(Gpa(op.data.0 + PAGE - 1), |byte: &mut u8| *byte ^= 0x80);
    };
    eld_refuses_more_rights: MAC_COMPARE_FAIL, |it, op| edit_pcmd(it, op, |pcmd| pcmd.secinfo.flags |= X);
    eld_refuses_another_type: MAC_COMPARE_FAIL, |it, op| edit_pcmd(it, op, |pcmd| pcmd.secinfo.flags = PT_TCS);
    eld_refuses_regular_page_as_a_secs: MAC_COMPARE_FAIL, |it, op| {
        edit_pcmd(it, op, |pcmd| pcmd.secinfo.flags = PT_SECS);
        (op.secs, op.address) = (EpcPage(0), Gva(0));
    };
    eld_refuses_another_address: MAC_COMPARE_FAIL, |_, op| op.address = Gva(HOLE);
    eld_refuses_unaligned_address: MAC_COMPARE_FAIL, |_, op| op.address.0 += 8;
    eld_refuses_a_twin_enclave: MAC_COMPARE_FAIL, |it, op| op.secs = it.neighbour().secs;
    eld_refuses_empty_slot: MAC_COMPARE_FAIL, |_, op| op.va_slot += 1;
    eld_refuses_slot_of_another_page: MAC_COMPARE_FAIL, |it, op| op.va_page = it.evict(DATA).va_page;
    eld_refuses_contents_of_another_page: MAC_COMPARE_FAIL, |it, op| op.data = it.evict(DATA).data;
    eld_refuses_swapped_page: MAC_COMPARE_FAIL, |it, op| *op = Op { address: op.address, ..it.evict(DATA) };
    eld_refuses_to_load_a_page_twice: MAC_COMPARE_FAIL, |it, op| {
        it.world.must(*op);
        it.must(leaf::EREMOVE, HEAP, 0);
    };
    eld_refuses_replay_of_an_older_copy: MAC_COMPARE_FAIL, |it, op| {
        it.world.must(*op);
        op.va_page = it.evict(HEAP).va_page;
    };
    eld_refuses_page_whose_array_was_made_anew: MAC_COMPARE_FAIL, |it, op| {
        for leaf in [leaf::EREMOVE, leaf::EPA] {
            it.world.must(Op { leaf, page: op.va_page, ..*op });
        }
    };
    eld_refuses_new_enclave_in_the_old_secs_page: MAC_COMPARE_FAIL, |it, op| {
        it.empty();
        let data = it.world.buffer(&it.plan.secs);
        for leaf in [leaf::EREMOVE, leaf::ECREATE] {
            it.world.must(Op { leaf, page: op.secs, data, ..*op });
        }
    };
    eld_refuses_page_of_another_boot: MAC_COMPARE_FAIL, |it, op| {
        let other = World::with(|config| config.seed = [1; 32]);
        let written = Enclave::launch_in(&other, |_| ()).evict(HEAP);
        it.world.put(op.data, &other.get::<[u8; PAGE_SIZE]>(written.data));
        it.world.put(op.metadata, &other.get::<Pcmd>(written.metadata));
    };
}

#[test]
fn eld_refuses_a_change_to_any_byte_of_the_pcmd_and_loses_nothing() {
    let mut enclave = Enclave::launch();
    let op = enclave.evict(HEAP);
    for offset in 0..128 {
        let flip =
            || enclave.world.edit(Gpa(op.metadata.0 + offset), |byte: &mut u8| *byte ^= 0x40);
        flip();
        assert_eq!(enclave.world.run(op), if offset == 1 { GP } else { MAC_COMPARE_FAIL });
        flip();
    }
    enclave.world.must(op);
    assert_eq!(enclave.enter().read(HEAP), Ok([HEAP_BYTE; PAGE_SIZE]));
}

#[test]
fn eldb_loads_a_page_that_is_blocked_and_needs_no_etrack() {
    let mut enclave = Enclave::launch();
    let op = enclave.evict(HEAP);
    enclave.world.must(Op { leaf: leaf::ELDB, ..op });
    assert_eq!(enclave.enter().access(READ, HEAP), Err(refused(READ, HEAP)));
    assert_eq!(enclave.world.run(enclave.world.ewb(op.page)), OK);
}

#[test]
fn eldu_restores_type_rights_and_state() {
    let mut enclave = Enclave::launch();
    enclave.must(leaf::EMODPR, HEAP, R);
    for (address, flags) in [
        (CODE, PT_REG | R | X),
        (TCS, PT_TCS),
        (HEAP, PT_REG | R | PR),
        (PENDING_PAGE, PT_REG | R | W | PENDING),
        (TRIMMED_PAGE, PT_TRIM | MODIFIED),
    ] {
        assert_eq!([enclave.flags(address), enclave.flags(address)], [flags; 2]);
    }
}

#[test]
fn an_evicted_version_array_keeps_its_slots_and_is_not_replayed() {
    let mut enclave = Enclave::launch();
    let page = enclave.evict(HEAP);
    let world = &enclave.world;
    let array = Op { leaf: leaf::ELDB, ..world.must(world.ewb(page.va_page)) };
    assert_eq!(world.run(page), PF);
    world.must(array);
    world.must(page);
    assert_eq!(world.run(Op { page: world.free_page(), ..array }), MAC_COMPARE_FAIL);
}

#[test]
fn an_evicted_secs_is_not_replayed() {
    let world = World::new();
    let written = world.must(world.ewb(Enclave::create(&world, Plan::new(|_| ())).secs));
    let load = || world.run(Op { leaf: leaf::ELDU, page: world.free_page(), ..written });
    assert_eq!([load(), load()], [OK, MAC_COMPARE_FAIL]);
}
