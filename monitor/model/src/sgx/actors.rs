//! CPUs that run random leaves. The model checks invariants 3 and 4 at each step, and
//! [`Scene::audit`] checks the EPCM at the end. The fuzz target `calls` uses them too.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use fastrand::Rng;

use super::error::*;
use super::*;

pub const CPUS: usize = 4;
/// Leaves mostly aim at these, so that the enclaves stay able to run.
const PLAYGROUND: [u64; 6] = [HEAP, READ_ONLY, BLOCKED_PAGE, TRIMMED_PAGE, PENDING_PAGE, HOLE];
/// The pages that leaves name: two enclaves, two version arrays and some that are free.
pub const POOL: u32 = 44;
const SLOTS: Range<u32> = BOOT_PAGES..BOOT_PAGES + 3;
/// Where in a page a thread leaves its EID.
const MARK: u64 = 2048;

pub struct Scene {
    pub world: Arc<World>,
    enclaves: [Enclave; 2],
    arrays: [EpcPage; 2],
    /// The page that was last put at an address of an enclave. Races make it only a hint.
    placed: Mutex<BTreeMap<(EpcPage, u64), EpcPage>>,
    /// The ELDU for each page that was evicted, and whether it has succeeded.
    evicted: Mutex<Vec<(Op, Arc<AtomicBool>)>>,
    /// Each leaf of ENCLS with each status that it gave, and the same for ENCLU.
    pub seen: Mutex<BTreeSet<(&'static str, u32, u32)>>,
}

pub struct Actor {
    scene: Arc<Scene>,
    pub rng: Rng,
    cpu: Cpu,
    /// The enclave and the address that this CPU keeps to for a while.
    focus: (usize, u64),
    /// The leaves that a driver would run next, the first at the end.
    sequel: Vec<u32>,
    /// For how many steps the thread just stays where it is, with its TLB.
    rest: u32,
}

impl Actor {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    pub fn one_in(&mut self, n: u32) -> bool {
        self.rng.u32(..n) == 0
    }

    fn any_page(&mut self) -> EpcPage {
        let choices = [0..POOL, POOL - 14..POOL, POOL - 14..POOL, SLOTS];
        let range = self.rng.choice(choices).unwrap();
        EpcPage(self.rng.u32(range))
    }

    fn address(&mut self) -> u64 {
        if self.one_in(40) { BASE + self.rng.u64(..15) * PAGE } else { self.pick(&PLAYGROUND) }
    }

    fn flags(&mut self) -> u64 {
        let rights = self.pick(&[0, R, R, R | W, R | W, R | X, RWX, W]);
        let (added, trimmed) = (PT_REG | R | W | PENDING, PT_TRIM | MODIFIED);
        self.pick(&[PT_REG | rights | PR, PT_REG | rights, added, trimmed, PT_TCS | MODIFIED])
    }

    pub fn step(&mut self) {
        if self.sequel.is_empty() && self.one_in(6) {
            self.focus = (self.rng.usize(..2), self.address());
        }
        self.rest = self.rest.saturating_sub(1);
        if self.rest > 0 || self.one_in(3) {
            self.privileged();
        } else if !self.cpu.is_inside() {
            self.enter();
        } else if self.run_inside().is_ok() && self.one_in(3) {
            self.rest = self.rng.u32(..8);
        }
    }

    fn enter(&mut self) {
        let tcs = self.pick(&[TCS, TCS_2]);
        let enclave = &self.scene.enclaves[self.focus.0];
        self.cpu = enclave.cpu();
        _ = self.cpu.eresume(tcs).or_else(|_| self.cpu.eenter(tcs));
    }

    fn run_inside(&mut self) -> Result<(), Exit> {
        let (address, flags) = (self.focus.1, self.flags());
        let leaf = match self.rng.u32(..20) {
            0 => return self.cpu.trap(nsgx_sgx::Trap::Interrupt),
            1..5 => return self.cpu.write(address + MARK, &{ self.cpu.id }),
            5..9 => {
                let mark: u64 = self.cpu.read(address + MARK)?;
                let own = [0, u64::from_le_bytes([HEAP_BYTE; 8]), self.cpu.id];
                assert!(own.contains(&mark), "{address:#x} holds {mark:#x}, which is not its own");
                return Ok(());
            }
            9 => self.pick(&[enclu::EEXIT, enclu::EEXIT, enclu::EDECCSSA]),
            10..12 => enclu::EMODPE,
            12..14 => enclu::EACCEPTCOPY,
            _ => enclu::EACCEPT,
        };
        // Threads seldom pick the same place, and then one changes the operand of another.
        let secinfo = DATA + 64 * self.rng.u64(..16);
        self.cpu.write(secinfo, &SecInfo { flags, reserved: [0; _] })?;
        let rax = self.cpu.enclu(leaf, [secinfo, address, CODE])?;
        self.scene.seen.lock().unwrap().insert(("ENCLU", leaf, rax.try_into().unwrap()));
        Ok(())
    }

    fn privileged(&mut self) {
        use leaf::*;
        let scene = self.scene.clone();
        let (world, enclave) = (&scene.world, &scene.enclaves[self.focus.0]);
        let (secs, address) = (enclave.secs, self.focus.1);
        let rare = self.pick(&[ECREATE, EADD, EEXTEND, EINIT, EPA, EDBGRD, EDBGWR, EMODT, EMODT]);
        let elastic = self.pick(&[LEND, RECLAIM]);
        let removal = self.pick(&[EREMOVE, EREMOVE, DISCARD]);
        let load = self.pick(&[ELDU, ELDU, ELDB]);
        let leaf = self.pick(&[
            rare, elastic, load, load, EAUG, EBLOCK, ETRACK, ETRACK, EWB, EWB, EMODPR, removal,
        ]);
        let leaf = self.sequel.pop().unwrap_or(leaf);
        match leaf {
            EBLOCK if self.rng.bool() => self.sequel = vec![ELDU, EWB, ETRACK],
            EMODPR | EMODT if self.rng.bool() => self.sequel = vec![ETRACK],
            _ => (),
        }
        let (va_page, va_slot) = (self.pick(&scene.arrays), self.rng.u16(..64));
        let (page, flags) = (self.any_page(), self.flags());
        let mut op = Op { leaf, page, secs, flags, va_page, va_slot, ..Op::default() };
        let placed = scene.placed.lock().unwrap().get(&(secs, address)).copied();
        let mut loaded = None;
        match leaf {
            ECREATE => op.data = world.buffer(&enclave.plan.secs),
            EINIT => op.data = world.buffer(&enclave.sigstruct()),
            LEND => op.data = world.buffer(&()),
            EADD | EAUG => (op.address, op.data) = (Gva(address), world.buffer(&())),
            ELDU | ELDB => {
                let evicted = scene.evicted.lock().unwrap();
                let newest_first = evicted.iter().rev().take(self.pick(&[1, 4, usize::MAX]));
                let Some((load, done)) = self.rng.choice(newest_first) else { return };
                (op, loaded) = (Op { leaf, page, ..*load }, Some(done.clone()));
            }
            EPA | RECLAIM => (),
            _ => op.page = placed.filter(|_| !self.one_in(12)).unwrap_or(page),
        }
        if leaf == EWB {
            (op.data, op.metadata) = (world.buffer(&()), world.buffer(&()));
        }
        if self.one_in(12) {
            let field = self.rng.choice([&mut op.page, &mut op.secs, &mut op.va_page]).unwrap();
            *field =
                if self.one_in(4) { EpcPage(self.rng.u32(MAX_PAGES..)) } else { self.any_page() };
        }
        scene.note(world.encls(op), loaded);
    }

    pub fn finish(mut self) {
        if self.cpu.is_inside() {
            self.cpu.interrupt();
        }
    }
}

impl Scene {
    pub fn new(seed: u64) -> (Arc<Self>, [Actor; CPUS]) {
        let world = World::for_seed(seed);
        let enclaves = [(); 2].map(|()| Enclave::launch_in(&world, |_| ()));
        let placed = enclaves
            .iter()
            .flat_map(|it| it.pages.iter().map(|(&address, &page)| ((it.secs, address), page)));
        let scene = Arc::new(Self {
            placed: Mutex::new(placed.collect()),
            arrays: [(); 2].map(|()| world.version_array()),
            evicted: Mutex::default(),
            seen: Mutex::default(),
            enclaves,
            world,
        });
        let mut rng = Rng::with_seed(seed);
        let actor = |()| Actor {
            scene: scene.clone(),
            rng: rng.fork(),
            cpu: scene.enclaves[0].cpu(),
            focus: (0, HEAP),
            sequel: Vec::new(),
            rest: 0,
        };
        (scene.clone(), [(); CPUS].map(actor))
    }

    /// Checks the outcome of a privileged leaf, and remembers what later ones need.
    pub fn note(&self, op: Op, loaded: Option<Arc<AtomicBool>>) {
        self.seen.lock().unwrap().insert(("ENCLS", op.leaf, op.status));
        match (op.leaf, op.status) {
            (leaf::EDBGWR, OK) => panic!("a production enclave was changed"),
            (leaf::EDBGRD, OK) => assert!(matches!(op.value, 0 | u64::MAX), "{op:x?}"),
            (leaf::EADD | leaf::EAUG | leaf::ELDU | leaf::ELDB, OK) => {
                assert!(!loaded.is_some_and(|done| done.swap(true, SeqCst)), "replayed: {op:x?}");
                self.placed.lock().unwrap().insert((op.secs, op.address.0), op.page);
            }
            (leaf::EWB, OK | VA_SLOT_OCCUPIED) => {
                let secs = if op.address == Gva(0) { EpcPage(0) } else { op.secs };
                self.evicted.lock().unwrap().push((Op { secs, ..op }, Arc::default()));
            }
            _ => (),
        }
    }

    /// Takes the idle machine apart. EWB shows each entry, which must agree with the model.
    pub fn audit(&self) {
        let world = &self.world;
        let on = |leaf, page| Op { leaf, page, secs: page, ..Op::default() };
        let mut kinds = BTreeMap::<u32, Vec<EpcPage>>::new();
        for page in (0..MAX_PAGES).map(EpcPage) {
            let status = world.run(on(leaf::EBLOCK, page));
            assert_eq!(status == PF, world.epc[page.index()].lock().unwrap().is_none());
            kinds.entry(if status == BLKSTATE { OK } else { status }).or_default().push(page);
        }
        let [children, secses, arrays] =
            [OK, PG_IS_SECS, NOTBLOCKABLE].map(|kind| kinds.remove(&kind).unwrap_or_default());
        assert_eq!(
            children.len() + secses.len() + arrays.len(),
            world.machine.valid_pages() as usize
        );
        // The second fails if a thread is still counted as inside.
        for &secs in secses.iter().chain(&secses) {
            world.must(on(leaf::ETRACK, secs));
        }

        let (va_page, spare) = (world.must(on(leaf::EPA, EpcPage(POOL))).page, EpcPage(POOL + 1));
        let (data, metadata, zeros) = (world.buffer(&()), world.buffer(&()), world.buffer(&()));
        let mut places = BTreeSet::new();
        for (page, va_slot) in children.into_iter().zip(0..) {
            let (secs, address) = world.backing(page, |it| it.tenant).expect("a page has no owner");
            assert!(places.insert((secs, address)), "two pages are at {address:x?}");
            assert_eq!(world.run(on(leaf::EREMOVE, secs)), CHILD_PRESENT);
            for leaf in [leaf::EADD, leaf::EAUG] {
                let op = Op { secs, address, flags: PT_REG, data: zeros, ..on(leaf, spare) };
                assert_eq!(world.run(op), GP, "the index has lost {address:x?}");
            }
            let written =
                world.must(Op { data, metadata, va_page, va_slot, ..on(leaf::EWB, page) });
            let Pcmd { secinfo: SecInfo { flags, .. }, enclave_id, .. } = world.get(metadata);
            assert_eq!(
                (written.address, Some(enclave_id)),
                (address, world.machine.enclave_id(secs))
            );
            assert!(is_possible(flags), "{page:?} has the flags {flags:#x}");
        }
        for page in secses.into_iter().chain(arrays).chain([va_page]) {
            world.must(on(leaf::EREMOVE, page));
        }
        assert_eq!(world.machine.valid_pages(), 0);
        assert!(
            world.translations().iter().all(|(_, found)| matches!(found.target, Target::Guest(_)))
        );
    }
}

/// Whether the manual's leaves can give a page of an enclave these flags.
fn is_possible(flags: u64) -> bool {
    match flags & PAGE_TYPE {
        PT_REG if flags & PENDING != 0 => flags == PT_REG | R | W | PENDING,
        PT_REG => flags & !(RWX | PR) == PT_REG && flags & (R | W) != W,
        PT_TCS | PT_TRIM => flags & !(PAGE_TYPE | MODIFIED) == 0,
        _ => false,
    }
}
