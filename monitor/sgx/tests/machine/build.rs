//! ECREATE, EADD, EEXTEND and EREMOVE.

use std::collections::BTreeSet;

use crate::model::attribute::*;
use crate::model::*;

fn ecreate(change: impl FnOnce(&World, &mut Op)) -> u32 {
    let world = World::with(|config| config.xfrm = 0x6_02ff);
    let (page, data) = (world.free_page(), world.buffer(&Plan::new(|_| ()).secs));
    let mut op = Op { leaf: leaf::ECREATE, page, data, ..Op::default() };
    change(&world, &mut op);
    world.attempt(op)
}

rules! { ecreate;
    ecreate_takes_a_valid_secs: OK, |_, _| ();
    ecreate_refuses_page_outside_the_epc: PF, |_, op| op.page = NOT_EPC;
    ecreate_refuses_unbacked_page: PF, |_, op| op.page = UNBACKED;
    ecreate_refuses_unaligned_source: GP, |_, op| op.data.0 += 64;
    ecreate_refuses_valid_page: PF, |world, op| op.page = world.version_array();
    ecreate_refuses_source_outside_the_guest: PF, |_, op| op.data = NOT_GUEST;
    encls_refuses_an_unknown_leaf: GP, |_, op| op.leaf = 0x10;
}

fn secs(change: impl FnOnce(&mut Secs)) -> u32 {
    ecreate(|world, op| world.edit(op.data, change))
}

rules! { secs;
    ecreate_needs_x87: GP, |secs| secs.attributes.xfrm = 2;
    ecreate_needs_sse: GP, |secs| secs.attributes.xfrm = 1;
    ecreate_takes_avx_avx512_and_pkru: OK, |secs| secs.attributes.xfrm = 0x2e7;
    ecreate_refuses_part_of_avx512: GP, |secs| secs.attributes.xfrm = 0x67;
    ecreate_refuses_avx512_without_avx: GP, |secs| secs.attributes.xfrm = 0xe3;
    ecreate_refuses_mpx_even_if_the_cpu_has_it: GP, |secs| secs.attributes.xfrm = 0x1b;
    ecreate_refuses_amx_even_if_the_cpu_has_it: GP, |secs| secs.attributes.xfrm = 0x6_0003;
    ecreate_takes_exinfo: OK, |secs| secs.miscselect = miscselect::EXINFO;
    ecreate_refuses_unsupported_miscselect: GP, |secs| secs.miscselect = 2;
    ecreate_refuses_ssa_frame_too_small: GP, |secs| secs.ssa_frame_size = 0;
    ecreate_refuses_non_canonical_base: GP, |secs| secs.base = NON_CANONICAL;
    ecreate_refuses_base_in_the_upper_half: GP, |secs| secs.base = SIZE.wrapping_neg();
    ecreate_takes_the_top_of_the_lower_half: OK, |secs| secs.base = NON_CANONICAL - SIZE;
    ecreate_refuses_size_above_the_limit: GP, |secs| (secs.base, secs.size) = (0, 1 << 48);
    ecreate_refuses_size_of_one_page: GP, |secs| secs.size = PAGE;
    ecreate_refuses_size_zero: GP, |secs| (secs.base, secs.size) = (0, 0);
    ecreate_takes_size_of_two_pages: OK, |secs| secs.size = 2 * PAGE;
    ecreate_refuses_size_that_is_no_power_of_two: GP, |secs| (secs.base, secs.size) = (0, 3 * PAGE);
    ecreate_refuses_base_not_aligned_to_size: GP, |secs| secs.base += SIZE / 2;
    ecreate_refuses_32_bit_enclave: GP, |secs| secs.attributes.flags = 0;
    ecreate_refuses_first_reserved_field: GP, |secs| secs.reserved1[23] = 1;
    ecreate_refuses_second_reserved_field: GP, |secs| secs.reserved2[0] = 1;
    ecreate_refuses_third_reserved_field: GP, |secs| secs.reserved3[0] = 1;
    ecreate_refuses_last_reserved_field: GP, |secs| secs.reserved4[3833] = 1;
    ecreate_refuses_configid_without_kss: GP, |secs| secs.config_id[63] = 1;
    ecreate_refuses_configsvn_without_kss: GP, |secs| secs.config_svn = 1;
}

#[test]
fn ecreate_takes_only_the_supported_attributes() {
    let takes = |bit: &u64| secs(|secs| secs.attributes.flags |= bit) == OK;
    let taken: u64 = (0..64).map(|bit| 1 << bit).filter(takes).sum();
    assert_eq!(taken, DEBUG | MODE64BIT | PROVISIONKEY | EINITTOKEN_KEY | KSS | AEXNOTIFY);
    assert_eq!(taken, nsgx_sgx::ATTRIBUTES);
}

#[test]
fn ecreate_refuses_xfrm_that_the_cpu_lacks() {
    let world = World::with(|config| config.xfrm = 3);
    let data = world.buffer(&Plan::new(|plan| plan.secs.attributes.xfrm = 7).secs);
    assert_eq!(world.attempt(Op { leaf: leaf::ECREATE, data, ..Op::default() }), GP);
}

#[test]
fn ecreate_ignores_the_identity_in_its_operand() {
    let report = |enclave: Enclave| enclave.enter().ereport(&TargetInfo::new_zeroed(), [0; 64]);
    let claimed = Enclave::launch_with(|Plan { secs, .. }| {
        (secs.mrenclave, secs.mrsigner, secs.isv_prod_id, secs.isv_svn) = ([1; 32], [2; 32], 3, 4);
    });
    assert_eq!(report(claimed), report(Enclave::launch()));
}

#[test]
fn ecreate_never_reuses_an_eid() {
    let world = World::new();
    let (page, data) = (world.free_page(), world.buffer(&Plan::new(|_| ()).secs));
    let ids = [(); 2].map(|()| {
        world.must(Op { leaf: leaf::ECREATE, page, data, ..Op::default() });
        let id = world.machine.enclave_id(page).unwrap();
        world.must(Op { leaf: leaf::EREMOVE, page, ..Op::default() });
        id
    });
    assert!(0 < ids[0] && ids[0] < ids[1]);
    assert_eq!(world.machine.enclave_id(page), None);
}

#[test]
fn living_enclaves_differ_in_their_eids_low_bits_whichever_have_ended() {
    let world = World::new();
    let data = world.buffer(&Plan::new(|_| ()).secs);
    let create = |page| world.must(Op { leaf: leaf::ECREATE, page, data, ..Op::default() });
    let brief = world.free_page();
    let low_bits = [(); 8].map(|()| {
        for _ in 0..7 {
            create(brief);
            world.must(Op { leaf: leaf::EREMOVE, page: brief, ..Op::default() });
        }
        let page = world.free_page();
        create(page);
        world.machine.enclave_id(page).unwrap() % 8
    });
    assert_eq!(low_bits, [0, 1, 2, 3, 4, 5, 6, 7]);
}

fn eadd(change: impl FnOnce(&Enclave, &mut Op)) -> u32 {
    let enclave = Enclave::build();
    let mut op = enclave.eadd(HOLE, PT_REG | R, &());
    change(&enclave, &mut op);
    enclave.world.attempt(op)
}

rules! { eadd;
    eadd_takes_a_regular_page: OK, |_, _| ();
    eadd_takes_a_tcs_whatever_its_rights: OK, |_, op| op.flags = PT_TCS | W;
    eadd_refuses_page_outside_the_epc: PF, |_, op| op.page = NOT_EPC;
    eadd_refuses_unbacked_page: PF, |_, op| op.page = UNBACKED;
    eadd_refuses_unaligned_source: GP, |_, op| op.data.0 += 256;
    eadd_refuses_unaligned_address: GP, |_, op| op.address.0 += 256;
    eadd_refuses_secs_outside_the_epc: PF, |_, op| op.secs = NOT_EPC;
    eadd_refuses_low_reserved_secinfo_bit: GP, |_, op| op.flags |= 1 << 6;
    eadd_refuses_high_reserved_secinfo_bit: GP, |_, op| op.flags |= 1 << 16;
    eadd_refuses_type_secs: GP, |_, op| op.flags = PT_SECS;
    eadd_refuses_type_va: GP, |_, op| op.flags = PT_VA;
    eadd_refuses_type_trim: GP, |_, op| op.flags = PT_TRIM;
    eadd_refuses_valid_page: PF, |it, op| op.page = it.page(DATA);
    eadd_refuses_its_own_secs_as_the_page: PF, |_, op| op.page = op.secs;
    eadd_refuses_invalid_secs: PF, |it, op| op.secs = it.world.free_page();
    eadd_refuses_secs_of_another_type: PF, |it, op| op.secs = it.page(DATA);
    eadd_refuses_source_outside_the_guest: PF, |_, op| op.data = NOT_GUEST;
    eadd_refuses_tcs_with_first_reserved_byte: GP, |it, op| *op = it.eadd(HOLE, PT_TCS, &one_at(72));
    eadd_refuses_tcs_with_last_reserved_byte: GP, |it, op| *op = it.eadd(HOLE, PT_TCS, &one_at(4095));
    eadd_refuses_write_without_read: GP, |_, op| op.flags = PT_REG | W | X;
    eadd_refuses_page_below_elrange: GP, |_, op| op.address = Gva(BASE - PAGE);
    eadd_refuses_page_above_elrange: GP, |_, op| op.address = Gva(BASE + SIZE);
    eadd_takes_the_last_page_of_elrange: OK, |_, op| op.address = Gva(BASE + SIZE - PAGE);
    eadd_refuses_initialized_enclave: GP, |it, _| it.init();
    eadd_refuses_address_that_has_a_page: GP, |_, op| op.address = Gva(DATA);
}

fn one_at(offset: usize) -> [u8; PAGE_SIZE] {
    std::array::from_fn(|index| (index == offset).into())
}

#[test]
fn eadd_clears_and_measures_a_tcs_without_its_state_and_rights() {
    let clean = Tcs { flags: tcs_flag::AEXNOTIFY, ..tcs_with_frames_at(SSA) };
    let dirty = Tcs { state: 1, cssa: 1, aep: 1, flags: clean.flags | tcs_flag::DBGOPTIN, ..clean };
    let mut enclave = Enclave::build();
    let op = enclave.world.must(Op { measure: 1, ..enclave.eadd(HOLE, PT_TCS | RWX, &dirty) });
    enclave.record(Op { flags: PT_TCS, data: enclave.world.buffer(&clean), ..op });
    assert_eq!(enclave.peek::<Tcs>(HOLE), clean);
    enclave.init();
    assert_eq!(enclave.flags(HOLE), PT_TCS);
}

#[test]
fn eadd_measures_but_does_not_set_pending_modified_and_pr() {
    let mut enclave = Enclave::build();
    enclave.add(HOLE, PT_REG | R | PENDING | MODIFIED | PR, &(), 0);
    enclave.init();
    assert_eq!(enclave.flags(HOLE), PT_REG | R);
}

fn eextend(change: impl FnOnce(&Enclave, &mut Op)) -> u32 {
    let enclave = Enclave::build();
    let mut op = enclave.op(leaf::EEXTEND, HEAP + 0xf00, 0);
    change(&enclave, &mut op);
    enclave.world.attempt(op)
}

rules! { eextend;
    eextend_takes_a_regular_page: OK, |_, _| ();
    eextend_takes_a_tcs: OK, |it, op| op.page = it.page(TCS);
    eextend_refuses_secs_outside_the_epc: PF, |_, op| op.secs = NOT_EPC;
    eextend_refuses_unaligned_chunk: GP, |_, op| op.address = Gva(128);
    eextend_refuses_chunk_past_the_page: GP, |_, op| op.address = Gva(PAGE);
    eextend_refuses_page_outside_the_epc: PF, |_, op| op.page = NOT_EPC;
    eextend_refuses_invalid_page: PF, |it, op| op.page = it.world.free_page();
    eextend_refuses_a_secs: PF, |_, op| op.page = op.secs;
    eextend_refuses_a_version_array: PF, |it, op| op.page = it.world.version_array();
    eextend_refuses_secs_of_another_enclave: GP, |it, op| op.secs = it.neighbour().secs;
    eextend_refuses_initialized_enclave: GP, |it, _| it.init();
}

/// EREMOVE while a thread is inside.
fn eremove(page: impl FnOnce(&Enclave) -> EpcPage) -> u32 {
    let enclave = Enclave::launch();
    let _inside = enclave.enter();
    enclave.world.attempt(Op { leaf: leaf::EREMOVE, page: page(&enclave), ..Op::default() })
}

rules! { eremove;
    eremove_refuses_page_outside_the_epc: PF, |_| NOT_EPC;
    eremove_refuses_unbacked_page: PF, |_| UNBACKED;
    eremove_takes_an_unused_page: OK, |it| it.world.free_page();
    eremove_takes_a_version_array: OK, |it| it.world.version_array();
    eremove_refuses_secs_with_children: error::CHILD_PRESENT, |it| it.secs;
    eremove_refuses_regular_page_of_active_enclave: error::ENCLAVE_ACT, |it| it.page(HEAP);
    eremove_refuses_tcs_of_active_enclave: error::ENCLAVE_ACT, |it| it.page(TCS_2);
    eremove_refuses_unaccepted_trim_of_active_enclave: error::ENCLAVE_ACT, |it| it.page(TRIMMED_PAGE);
    eremove_takes_a_page_of_an_idle_enclave: OK, |it| it.neighbour().page(HEAP);
    eremove_takes_accepted_trim_of_active_enclave: OK, |it| {
        assert_eq!(it.enter_at(TCS_2).eaccept(TRIMMED_PAGE, PT_TRIM | MODIFIED), Ok(0));
        it.page(TRIMMED_PAGE)
    };
}

#[test]
fn eremove_takes_the_page_from_the_enclave() {
    let enclave = Enclave::launch();
    let mut cpu = enclave.enter();
    cpu.access(READ, HEAP).unwrap();
    cpu.interrupt();
    enclave.must(leaf::EREMOVE, HEAP, 0);
    cpu.eresume(TCS).unwrap();
    assert_eq!(cpu.access(READ, HEAP), Err(refused(READ, HEAP)));
}

/// The addresses share their low digits, which makes the EPCM's index as deep as it gets.
#[test]
fn a_vast_enclave_costs_only_its_pages_and_finds_each_after_any_removal() {
    let world = World::new();
    let plan = Plan::new(|Plan { secs, .. }| (secs.base, secs.size) = (0, 1 << 47));
    let enclave = Enclave::create(&world, plan);
    let mut addresses: BTreeSet<u64> =
        (12..47).flat_map(|bit| [1 << bit, (1 << 47) - (1 << bit)]).collect();
    let mut ops: Vec<Op> =
        addresses.iter().map(|&at| world.must(enclave.eadd(at, PT_REG, &()))).collect();
    assert_eq!(world.machine.valid_pages() as usize, ops.len() + 1);
    fastrand::Rng::with_seed(1).shuffle(&mut ops);
    for removed in &ops {
        world.must(Op { leaf: leaf::EREMOVE, ..*removed });
        addresses.remove(&removed.address.0);
        for &address in &addresses {
            assert_eq!(
                world.run(Op { address: Gva(address), ..*removed }),
                GP,
                "{address:#x} is lost"
            );
        }
    }
    world.must(Op { leaf: leaf::EREMOVE, page: enclave.secs, ..Op::default() });
}
