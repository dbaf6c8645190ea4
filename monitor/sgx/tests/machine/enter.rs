//! EENTER, ERESUME and EEXIT.

use crate::model::*;

const FAULT_GP: Result<(), Exit> = Err(on_entry(AEX_GP));

fn bad_page(address: u64) -> Result<(), Exit> {
    Err(on_entry(refused(WRITE, address)))
}

fn edit_tcs(enclave: &Enclave, change: impl FnOnce(&mut Tcs)) {
    let mut tcs = enclave.peek(TCS);
    change(&mut tcs);
    enclave.poke(TCS, &tcs);
}

fn frames_at(enclave: &Enclave, address: u64) {
    edit_tcs(enclave, |tcs| tcs.ossa = address.wrapping_sub(BASE));
}

/// Runs a leaf that uses the first frame of [`TCS`]. A fault must leave the EPC as it was.
fn entry(
    leaf: u32,
    plan: fn(&mut Plan),
    change: impl FnOnce(&Enclave, &mut Cpu),
) -> Result<(), Exit> {
    let enclave = Enclave::launch_with(plan);
    if leaf == enclu::ERESUME {
        enclave.enter().interrupt();
    }
    let mut cpu = enclave.cpu();
    cpu.load(leaf, [TCS, AEP, 0]);
    change(&enclave, &mut cpu);
    let state = || [TCS, SSA].map(|address| enclave.peek::<[u8; PAGE_SIZE]>(address));
    let before = state();
    cpu.enter().inspect_err(|_| assert!(state() == before, "a fault had effects"))
}

/// The checks that both leaves make.
macro_rules! shared_rules {
    ($leaf:expr) => {
        fn check(change: impl FnOnce(&Enclave, &mut Cpu)) -> Result<(), Exit> {
            entry($leaf, |_| (), change)
        }

        rules! { check;
            takes_a_valid_tcs: Ok(()), |_, _| ();
            ignores_the_upper_half_of_rax: Ok(()), |_, cpu| cpu.registers.rax |= 1 << 32;
            refuses_unaligned_tcs: FAULT_GP, |_, cpu| cpu.registers.rbx += 8;
            refuses_non_canonical_tcs: FAULT_GP, |_, cpu| cpu.registers.rbx = NON_CANONICAL;
            refuses_secs_outside_the_epc: FAULT_GP, |_, cpu| cpu.thread.secs = NOT_EPC;
            refuses_secs_of_another_type: FAULT_GP, |it, cpu| cpu.thread.secs = it.page(TCS);
            refuses_eid_of_another_enclave: FAULT_GP, |it, cpu| cpu.id = it.neighbour().cpu().id;
            refuses_unmapped_tcs: Err(on_entry(absent(WRITE, TCS))), |it, _| it.space.set(TCS, 1, 0);
            refuses_tcs_mapped_read_only: Err(on_entry(forbidden(WRITE, TCS))), |it, _| {
                it.space.flip(TCS, 1, pte::WRITABLE);
            };
            refuses_tcs_outside_the_epc: bad_page(OUTSIDE), |_, cpu| cpu.registers.rbx = OUTSIDE;
            refuses_non_canonical_aep: FAULT_GP, |_, cpu| cpu.registers.rcx = NON_CANONICAL;
            refuses_invalid_tcs: bad_page(TCS), |it, _| it.must(leaf::EREMOVE, TCS, 0);
            refuses_blocked_tcs: bad_page(TCS), |it, _| it.must(leaf::EBLOCK, TCS, 0);
            refuses_regular_page_as_tcs: bad_page(DATA), |_, cpu| cpu.registers.rbx = DATA;
            refuses_pending_page_as_tcs: bad_page(PENDING_PAGE), |_, cpu| cpu.registers.rbx = PENDING_PAGE;
            refuses_modified_tcs: bad_page(DATA), |it, cpu| {
                it.poke(DATA, &it.peek::<Tcs>(TCS));
                it.must(leaf::EMODT, DATA, PT_TCS);
                cpu.registers.rbx = DATA;
            };
            refuses_unaligned_ossa: FAULT_GP, |it, _| edit_tcs(it, |tcs| tcs.ossa += 64);
            refuses_unaligned_ofsbase: FAULT_GP, |it, _| edit_tcs(it, |tcs| tcs.ofs_base += 64);
            refuses_unaligned_ogsbase: FAULT_GP, |it, _| edit_tcs(it, |tcs| tcs.ogs_base += 64);
            refuses_reserved_tcs_flag: FAULT_GP, |it, _| edit_tcs(it, |tcs| tcs.flags = 4);
            refuses_aexnotify_that_the_enclave_lacks: FAULT_GP, |it, _| {
                edit_tcs(it, |tcs| tcs.flags = tcs_flag::AEXNOTIFY);
            };
            refuses_uninitialized_enclave: FAULT_GP, |it, cpu| {
                let other = Enclave::build_in(&it.world, |_| ());
                other.poke(TCS, &it.peek::<Tcs>(TCS));
                (cpu.thread.secs, cpu.id) = (other.secs, other.cpu().id);
            };
            refuses_unmapped_frame: Err(on_entry(absent(WRITE, SSA))), |it, _| it.space.set(SSA, 1, 0);
            refuses_frame_mapped_read_only: Err(on_entry(forbidden(WRITE, SSA))), |it, _| {
                it.space.flip(SSA, 1, pte::WRITABLE);
            };
            refuses_non_canonical_frame: FAULT_GP, |it, _| frames_at(it, NON_CANONICAL);
            refuses_frame_outside_the_epc: bad_page(OUTSIDE), |it, _| frames_at(it, OUTSIDE);
            refuses_invalid_frame: bad_page(HOLE), |it, _| frames_at(it, HOLE);
            refuses_blocked_frame: bad_page(SSA), |it, _| it.must(leaf::EBLOCK, SSA, 0);
            refuses_pending_frame: bad_page(PENDING_PAGE), |it, _| frames_at(it, PENDING_PAGE);
            refuses_modified_frame: bad_page(SSA), |it, _| it.must(leaf::EMODT, SSA, PT_TRIM);
            refuses_a_tcs_as_frame: bad_page(TCS), |it, _| frames_at(it, TCS);
            refuses_read_only_frame: bad_page(READ_ONLY), |it, _| frames_at(it, READ_ONLY);
            refuses_active_tcs: FAULT_GP, |it, _| drop(it.enter());
        }

        /// With frames of two pages, of which the second holds GPRSGX.
        fn gprsgx(change: impl FnOnce(&Enclave)) -> Result<(), Exit> {
            entry($leaf, |plan| plan.secs.ssa_frame_size = 2, |enclave, _| change(enclave))
        }

        rules! { gprsgx;
            takes_a_frame_of_two_pages: Ok(()), |_| ();
            refuses_unmapped_gprsgx: Err(on_entry(absent(WRITE, GPRSGX + PAGE))), |it| {
                it.space.set(SSA + PAGE, 1, 0);
            };
            refuses_invalid_gprsgx: bad_page(GPRSGX + PAGE), |it| it.must(leaf::EREMOVE, SSA + PAGE, 0);
            refuses_blocked_gprsgx: bad_page(GPRSGX + PAGE), |it| it.must(leaf::EBLOCK, SSA + PAGE, 0);
            refuses_modified_gprsgx: bad_page(GPRSGX + PAGE), |it| it.must(leaf::EMODT, SSA + PAGE, PT_TCS);
            refuses_read_only_gprsgx: bad_page(GPRSGX + PAGE), |it| it.must(leaf::EMODPR, SSA + PAGE, R);
        }
    };
}

mod eenter {
    use super::*;
    shared_rules!(enclu::EENTER);

    const TOO_FAR: u64 = NON_CANONICAL - BASE;

    rules! { check;
        refuses_no_free_frame: FAULT_GP, |it, _| edit_tcs(it, |tcs| tcs.nssa = 0);
        refuses_non_canonical_entry_point: FAULT_GP, |it, _| edit_tcs(it, |tcs| tcs.oentry = TOO_FAR);
        refuses_non_canonical_fs_base: FAULT_GP, |it, _| edit_tcs(it, |tcs| tcs.ofs_base = TOO_FAR);
        refuses_non_canonical_gs_base: FAULT_GP, |it, _| edit_tcs(it, |tcs| tcs.ogs_base = TOO_FAR);
        takes_fs_base_in_the_upper_half: Ok(()), |it, _| edit_tcs(it, |tcs| tcs.ofs_base = (BASE + PAGE).wrapping_neg());
    }

    #[test]
    fn passes_the_registers_that_it_does_not_set() {
        let (rip, fs_base, gs_base) = (ENTRY, DATA, HEAP);
        let expected =
            Registers { rbx: TCS, rcx: APPLICATION.rip, rip, fs_base, gs_base, ..APPLICATION };
        assert_eq!(Enclave::launch().enter().registers, expected);
    }

    #[test]
    fn saves_the_outside_stack_and_the_aep() {
        let enclave = Enclave::launch();
        let _inside = enclave.enter();
        let GprSgx { ursp, urbp, .. } = enclave.peek(GPRSGX);
        assert_eq!(
            (ursp, urbp, enclave.peek::<Tcs>(TCS).aep),
            (APPLICATION.rsp, APPLICATION.rbp, AEP)
        );
    }

    #[test]
    fn passes_no_privileged_flag() {
        let mut cpu = Enclave::launch().cpu();
        cpu.registers.rflags = !0x202;
        cpu.load(enclu::EENTER, [TCS, AEP, 0]);
        cpu.enter().unwrap();
        assert_eq!(cpu.registers.rflags, 0x24_4ed7);
    }

    #[test]
    fn sets_xcr0_and_shows_no_earlier_vector_state() {
        let mut cpu = Enclave::launch_with(|plan| plan.secs.attributes.xfrm = 7).enter();
        assert_eq!((cpu.vectors.xcr0.get(), *cpu.vectors.image.get_mut()), (7, initial_vectors()));
    }

    #[test]
    fn nests_until_the_frames_run_out() {
        let mut cpu = Enclave::launch().cpu();
        for cssa in 0..2 {
            cpu.eenter(TCS).unwrap();
            assert_eq!(cpu.registers.rax, cssa);
            cpu.interrupt();
        }
        assert_eq!(cpu.eenter(TCS), FAULT_GP);
    }
}

mod eresume {
    use super::*;
    shared_rules!(enclu::ERESUME);

    const UPPER_HALF: u64 = NON_CANONICAL.wrapping_neg();

    fn edit_frame(enclave: &Enclave, change: impl FnOnce(&mut GprSgx)) {
        let mut saved = enclave.peek(GPRSGX);
        change(&mut saved);
        enclave.poke(GPRSGX, &saved);
    }

    rules! { check;
        refuses_no_saved_frame: FAULT_GP, |_, cpu| cpu.registers.rbx = TCS_2;
        refuses_non_canonical_rip: FAULT_GP, |it, _| edit_frame(it, |saved| saved.rip = NON_CANONICAL);
        refuses_non_canonical_fs_base: FAULT_GP, |it, _| edit_frame(it, |saved| saved.fs_base = NON_CANONICAL);
        refuses_non_canonical_gs_base: FAULT_GP, |it, _| edit_frame(it, |saved| saved.gs_base = UPPER_HALF - 1);
        takes_bases_in_the_upper_half: Ok(()), |it, _| {
            edit_frame(it, |saved| (saved.fs_base, saved.gs_base) = (UPPER_HALF, u64::MAX));
        };
        refuses_xstate_bv_outside_xfrm: FAULT_GP, |it, _| it.poke(SSA + 512, &7u64);
        refuses_compacted_xsave_image: FAULT_GP, |it, _| it.poke(SSA + 520, &(1u64 << 63));
        refuses_reserved_xsave_header_byte: FAULT_GP, |it, _| it.poke(SSA + 535, &1u8);
        ignores_the_rest_of_the_xsave_header: Ok(()), |it, _| it.poke(SSA + 536, &[0xffu8; 40]);
        refuses_reserved_mxcsr_bit: FAULT_GP, |it, _| it.poke(SSA + 24, &0x1_1f80u32);
    }

    #[test]
    fn takes_no_privileged_flag_and_no_tf_from_the_frame() {
        let enclave = Enclave::launch();
        let mut cpu = enclave.enter();
        cpu.interrupt();
        edit_frame(&enclave, |saved| saved.rflags = !0x202);
        cpu.eresume(TCS).unwrap();
        assert_eq!(cpu.registers.rflags, 0x25_4ed7);
    }

    #[test]
    fn goes_on_where_a_handler_has_told_it_to() {
        let enclave = Enclave::launch();
        let mut cpu = enclave.enter();
        assert_eq!(cpu.raise(0, 0, 0), Err(exception(0)));
        cpu.eenter(TCS).unwrap();
        cpu.write(GPRSGX + 136, &(ENTRY + 2)).unwrap();
        cpu.eexit();
        cpu.eresume(TCS).unwrap();
        assert_eq!((cpu.registers.rip, enclave.peek::<Tcs>(TCS).cssa), (ENTRY + 2, 0));
    }

    #[test]
    fn takes_a_new_aep() {
        let mut cpu = Enclave::launch().enter();
        cpu.interrupt();
        cpu.registers.rcx = AEP + 0x100;
        cpu.enter().unwrap();
        cpu.interrupt();
        assert_eq!(cpu.registers.rip, AEP + 0x100);
    }
}

#[test]
fn outside_an_enclave_every_other_leaf_faults() {
    let mut cpu = Enclave::launch().cpu();
    for leaf in [0, 1, 4, 5, 6, 7, 8, 9, 10, u32::MAX] {
        cpu.load(leaf, [TCS, AEP, 0]);
        assert_eq!(cpu.enter(), FAULT_GP, "leaf {leaf}");
    }
}

#[test]
fn eexit_refuses_non_canonical_target() {
    assert_eq!(Enclave::launch().enter().enclu(enclu::EEXIT, [NON_CANONICAL, 0, 0]), Err(AEX_GP));
}

#[test]
fn eexit_passes_registers_gives_the_aep_and_restores_fs_and_gs() {
    let mut cpu = Enclave::launch().enter();
    (cpu.registers.rsp, cpu.registers.r15, cpu.registers.rflags) = (HEAP, 15, 0x202 | flag::STATUS);
    assert_eq!(cpu.enclu(enclu::EEXIT, [0x1234, 0, 2]), Err(Exit::default()));
    let set = Registers { rax: 4, rbx: 0x1234, rcx: AEP, rdx: 2, rip: 0x1234, ..APPLICATION };
    assert_eq!(
        cpu.registers,
        Registers { rsp: HEAP, r15: 15, rflags: 0x202 | flag::STATUS, ..set }
    );
}

#[test]
fn eexit_frees_the_tcs_and_keeps_cssa() {
    let enclave = Enclave::launch();
    enclave.enter().eexit();
    assert_eq!(enclave.enter().registers.rax, 0);
}

/// An enclave whose TCS, SSA frame and code the platform remembers.
fn called_before() -> Enclave {
    let enclave = Enclave::launch();
    enclave.enter().eexit();
    enclave
}

#[test]
fn a_second_call_walks_no_page_table() {
    let enclave = called_before();
    let mut cpu = enclave.cpu();
    enclave.world.invalidate(enclave.space.root);
    cpu.eenter(TCS).unwrap();
    cpu.eexit();
}

#[test]
fn a_remembered_page_that_another_enclave_now_has_is_not_used() {
    for address in [TCS, SSA] {
        let mut enclave = called_before();
        let page = enclave.page(address);
        enclave.evict(address);
        let mut other = enclave.neighbour();
        let load = other.evict(address);
        enclave.world.must(Op { page, ..load });
        assert_eq!(enclave.cpu().eenter(TCS), bad_page(address));
    }
}

#[test]
fn a_remembered_page_that_now_has_another_address_is_not_used() {
    let mut enclave = called_before();
    let page = enclave.page(SSA);
    enclave.evict(SSA);
    let load = enclave.evict(HEAP);
    enclave.world.must(Op { page, ..load });
    assert_eq!(enclave.cpu().eenter(TCS), bad_page(SSA));
}

#[test]
fn a_page_remembered_as_code_is_not_taken_for_writable() {
    let enclave = Enclave::launch();
    enclave.space.flip(CODE, 1, pte::WRITABLE);
    enclave.enter().eexit();
    frames_at(&enclave, CODE);
    assert_eq!(enclave.cpu().eenter(TCS), Err(on_entry(forbidden(WRITE, CODE))));
}
