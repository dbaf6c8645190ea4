//! What the CPUs share: the SGX machine, the monitor around it, and the TLBs.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex};

use nsgx_abi::call;
use nsgx_abi::launch::HEAP as TABLES;
use nsgx_abi::paging::{ADDRESS, NO_EXECUTE, WRITABLE};
use nsgx_core::Call;
use nsgx_sgx::{Config, Features, Machine, NotGuestMemory, Rights};
use nsgx_snp_model::rmp::Access;
use zerocopy::Immutable;

use super::witness::{Task, Witness};
use super::*;
use crate::{FREE, Vcpu};

pub const BOOT_PAGES: u32 = 96;
pub const MAX_PAGES: u32 = 104;
/// A slot that nothing is lent to.
pub const UNBACKED: EpcPage = EpcPage(MAX_PAGES - 1);
/// The first number that is no EPC page.
pub const NOT_EPC: EpcPage = EpcPage(MAX_PAGES);
/// Memory that the guest does not own.
pub const NOT_GUEST: Gpa = Gpa(512 << 30);

pub const GUEST_SVN: u32 = 0x0102;
pub const TCB: [u8; 8] = [3, 1, 0, 0, 0, 0, 20, 209];
pub const CPU_SVN: CpuSvn =
    CpuSvn { guest_svn: GUEST_SVN.to_le_bytes(), tcb: TCB, reserved: [0; 4] };

/// What free EPC holds at boot, so that a leaf that fails to clear a page shows.
const JUNK: u8 = 0xa5;

/// A backed EPC page.
pub struct Backing {
    pub frame: Gpa,
    /// The SECS and the address that the page was last filled for, if it is inside an enclave.
    pub tenant: Option<(EpcPage, Gva)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Epc(EpcPage),
    Guest(Gpa),
}

#[derive(Clone, Copy, Debug)]
pub struct Translation {
    pub target: Target,
    pub rights: Rights,
    /// When it was made, by [`World::tick`].
    pub born: u64,
}

/// An EID, the root of an application's page table, and a page's address.
pub type Place = (u64, Gpa, Gva);

#[derive(Default)]
pub struct Mmu {
    /// What the machine last asked to have mapped: the shadow's number, the page, its frame, and when.
    pub(super) asked: BTreeMap<Place, (u16, Target, Gpa, u64)>,
    /// By CPU. As on Intel's hardware, an entry stays until the thread leaves the enclave.
    pub tlbs: BTreeMap<(u64, Place), Translation>,
    /// For each page, when the latest EMODPR or EMODT that succeeded began.
    pub restricted: BTreeMap<EpcPage, u64>,
}

pub struct World {
    pub machine: Machine,
    pub epc: Vec<Mutex<Option<Backing>>>,
    pub(super) host: Arc<crate::Machine>,
    /// Makes the guest's other calls.
    vcpu: Mutex<Vcpu>,
    pub mmu: Mutex<Mmu>,
    /// The EIDs that the machine asked to interrupt.
    pub interrupts: Mutex<Vec<u64>>,
    /// The chip's secret, or nothing if the PSP refuses. Holding the lock stalls the PSP.
    pub psp: Mutex<Option<[u8; 32]>>,
    pub psp_requests: AtomicU32,
    /// How often a privileged leaf has begun to fill a page.
    pub fills: AtomicU32,
    /// Breaks `unmap`, to show that the model notices.
    pub ignores_unmap: AtomicBool,
    /// Makes every page table entry change between its read and its update.
    pub entries_race: AtomicBool,
    clock: AtomicU64,
    next_page: AtomicU32,
    next_buffer: AtomicU64,
}

impl World {
    pub fn new() -> Arc<Self> {
        Self::with(|_| ())
    }

    /// With the portable ciphers if `seed` is odd. Other worlds use this CPU's instructions.
    pub fn for_seed(seed: u64) -> Arc<Self> {
        let features = if seed % 2 == 1 { Features::NONE } else { Features::detect() };
        Self::with(|config| config.features = features)
    }

    pub fn with(change: impl FnOnce(&mut Config)) -> Arc<Self> {
        Self::with_ram(32 << 20, change)
    }

    pub fn with_ram(ram: u64, change: impl FnOnce(&mut Config)) -> Arc<Self> {
        let mut config = Config {
            boot_pages: BOOT_PAGES,
            max_pages: MAX_PAGES,
            xfrm: 0x2e7,
            cpu_svn: CPU_SVN,
            seed: [0x5e; 32],
            features: Features::detect(),
        };
        change(&mut config);
        let [vcpu, ..] = crate::Machine::launch_with(ram, config.boot_pages, config.max_pages);
        let mut frames = vcpu.cpu.own.boot_epc.pages();
        let backing = |frame| {
            vcpu.cpu.world().page(frame).bytes.fill(JUNK);
            Backing { frame, tenant: None }
        };
        let epc = (0..config.max_pages).map(|_| Mutex::new(frames.next().map(backing)));
        Arc::new(Self {
            epc: epc.collect(),
            machine: Machine::new(config),
            host: vcpu.machine.clone(),
            vcpu: Mutex::new(vcpu),
            mmu: Mutex::default(),
            interrupts: Mutex::default(),
            psp: Mutex::new(Some([0xc4; 32])),
            psp_requests: AtomicU32::new(0),
            fills: AtomicU32::new(0),
            ignores_unmap: AtomicBool::new(false),
            entries_race: AtomicBool::new(false),
            clock: AtomicU64::new(1),
            next_page: AtomicU32::new(1),
            next_buffer: AtomicU64::new(FREE.0),
        })
    }

    /// A number above all earlier ones.
    pub fn tick(&self) -> u64 {
        self.clock.fetch_add(1, SeqCst)
    }

    /// An EPC page that has not been handed out yet. Page zero never is.
    pub fn free_page(&self) -> EpcPage {
        EpcPage(self.next_page.fetch_add(1, SeqCst))
    }

    /// A new page of guest memory that starts with `value`.
    pub fn buffer<T: IntoBytes + Immutable + ?Sized>(&self, value: &T) -> Gpa {
        let address = self.validate(Gpa(self.next_buffer.fetch_add(PAGE, SeqCst)));
        self.put(address, value);
        address
    }

    pub fn validate(&self, page: Gpa) -> Gpa {
        self.vcpu.lock().unwrap().validate(page)
    }

    pub fn invalidate(&self, page: Gpa) {
        assert_eq!(self.vcpu.lock().unwrap().pvalidate(page, 0), 0);
    }

    /// FLUSH, for all of the address space with this root.
    pub fn flush(&self, root: Gpa) {
        let everything = [root.0, 0, u64::MAX];
        assert_eq!(self.vcpu.lock().unwrap().call(call::PROTOCOL, call::FLUSH, everything).0, 0);
        // It has waited for the threads to leave ring 3, which they are played as never doing.
        self.mmu.lock().unwrap().tlbs.retain(|&(_, (_, other, _)), _| other != root);
    }

    /// What the MMU finds in the monitor's shadow, which must be what the machine asked for.
    pub(super) fn shadowed(&self, mmu: &Mmu, place: &Place) -> Option<Translation> {
        let &(shadow, target, frame, born) = mmu.asked.get(place)?;
        let cpu = self.host.cpu(0);
        let call = Call::new(&self.host.monitor, &cpu);
        let table = |at: Gpa| &call.tables()[usize::try_from((at.0 - TABLES.0) / PAGE).unwrap()];
        let entry = crate::cpu::walk(Gpa(TABLES.0 + u64::from(shadow) * PAGE), place.2, table)?;
        let rights = Rights { write: entry & WRITABLE != 0, execute: entry & NO_EXECUTE == 0 };
        (entry & ADDRESS == frame.0).then_some(Translation { target, rights, born })
    }

    /// All that the shadows and the TLBs hold.
    pub fn translations(&self) -> Vec<(Place, Translation)> {
        let mmu = self.mmu.lock().unwrap();
        let shadows = mmu.asked.keys().filter_map(|at| Some((*at, self.shadowed(&mmu, at)?)));
        shadows.chain(mmu.tlbs.iter().map(|(&(_, place), &found)| (place, found))).collect()
    }

    /// Uses guest memory, from `address` to the end of its page.
    pub fn guest<T>(
        &self,
        address: Gpa,
        access: impl FnOnce(&mut [u8]) -> T,
    ) -> Result<T, NotGuestMemory> {
        self.host.memory().for_guest(address, Access::Write).map(access).ok_or(NotGuestMemory)
    }

    pub fn get<T: FromBytes>(&self, address: Gpa) -> T {
        self.guest(address, |bytes| T::read_from_prefix(bytes).unwrap().0).unwrap()
    }

    pub fn put<T: IntoBytes + Immutable + ?Sized>(&self, address: Gpa, value: &T) {
        self.guest(address, |bytes| value.write_to_prefix(bytes).unwrap()).unwrap();
    }

    /// Changes a value in guest memory.
    pub fn edit<T: FromBytes + IntoBytes + Immutable>(&self, at: Gpa, change: impl FnOnce(&mut T)) {
        let mut value = self.get(at);
        change(&mut value);
        self.put(at, &value);
    }

    pub fn backing<T>(&self, page: EpcPage, access: impl FnOnce(&mut Backing) -> T) -> T {
        access(self.epc[page.index()].lock().unwrap().as_mut().expect("the page is not backed"))
    }

    /// Uses the contents of an EPC page, behind the monitor's back.
    pub fn bytes<T>(&self, page: EpcPage, access: impl FnOnce(&mut [u8; PAGE_SIZE]) -> T) -> T {
        self.backing(page, |it| access(&mut self.host.memory().page(it.frame).bytes))
    }

    /// Carries out a privileged leaf, and returns it with its outputs.
    pub fn encls(&self, mut op: Op) -> Op {
        let began = self.tick();
        Witness::of(self, Task::Leaf(op), |platform| self.machine.encls(platform, &mut op));
        if op.status == OK && matches!(op.leaf, leaf::EMODPR | leaf::EMODT) {
            self.mmu.lock().unwrap().restricted.insert(op.page, began);
        }
        op
    }

    /// The status of a privileged leaf.
    pub fn run(&self, op: Op) -> u32 {
        self.encls(op).status
    }

    #[track_caller]
    pub fn must(&self, op: Op) -> Op {
        let done = self.encls(op);
        assert_eq!(done.status, OK, "{op:x?}");
        done
    }

    /// The status of a leaf, which must have changed no EPC page if it failed.
    pub fn attempt(&self, op: Op) -> u32 {
        let state = || {
            let bytes = |page: &Mutex<Option<Backing>>| {
                page.lock()
                    .unwrap()
                    .as_ref()
                    .map(|it| self.host.memory().page(it.frame).bytes.clone())
            };
            (self.machine.valid_pages(), self.epc.iter().map(bytes).collect::<Vec<_>>())
        };
        let before = state();
        let status = self.run(op);
        assert!(
            status == OK || state() == before,
            "a leaf failed with {status:#x}, and had effects"
        );
        status
    }

    /// A new version array.
    pub fn version_array(&self) -> EpcPage {
        self.must(Op { leaf: leaf::EPA, page: self.free_page(), ..Op::default() }).page
    }

    /// An EWB of `page`, with buffers and a version array of its own.
    pub fn ewb(&self, page: EpcPage) -> Op {
        let (data, metadata) = (self.buffer(&()), self.buffer(&()));
        let va_page = self.version_array();
        Op { leaf: leaf::EWB, page, data, metadata, va_page, va_slot: 5, ..Op::default() }
    }
}
