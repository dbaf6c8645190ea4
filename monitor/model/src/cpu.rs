//! One CPU at VMPL0.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::mem::offset_of;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use nsgx_abi::address::{Gpa, Gva};
use nsgx_abi::call::Registers;
use nsgx_abi::launch::{HEAP, Stop};
use nsgx_abi::paging::{ADDRESS, NO_EXECUTE, PRESENT, USER, WRITABLE};
use nsgx_abi::sgx::enclu::EEXIT;
use nsgx_abi::snp::message::Header;
use nsgx_abi::snp::rmp::ALL;
use nsgx_abi::snp::vmsa::{EFER_SVME, Vmsa};
use nsgx_abi::{PAGE_SIZE, vector};
use nsgx_core::{Claim, Frame, Gone, Hardware, OwnPages, Table, UserRoot};
use nsgx_sgx::{Trap, XsaveArea};
use zerocopy::FromBytes;

use crate::ELRANGE;
use crate::memory::{Page, Spoil, World};

thread_local! {
    static SCHEDULER: Cell<[fn(); 2]> = const { Cell::new([|| (), std::thread::yield_now]) };
}

/// Runs `work`, during which this thread's CPUs call `switch` wherever another may run first, and
/// `wait` whenever they spin.
pub fn with_scheduler(switch: fn(), wait: fn(), work: impl FnOnce()) {
    let before = SCHEDULER.replace([switch, wait]);
    work();
    SCHEDULER.set(before);
}

pub struct Wait;

impl spin::RelaxStrategy for Wait {
    fn relax() {
        SCHEDULER.get()[1]();
    }
}

/// What a thread does next inside its enclave. After the last it runs EEXIT.
#[derive(Clone, Copy, Debug)]
pub enum Step {
    /// The byte goes to [`Cpu::seen`].
    Read(u64),
    Write(u64, u8),
    /// ENCLU, with RAX, RBX and RCX.
    Leaf(u32, u64, u64),
    /// The host injects a #HV.
    Signal,
    /// The slice ends.
    Tick,
    /// The CPU raises this vector and error code at this RIP.
    Raise(u8, u64, u64),
}

pub struct Cpu {
    pub(crate) number: u32,
    pub(crate) world: Arc<Mutex<World>>,
    pub own: OwnPages,
    pub steps: RefCell<VecDeque<Step>>,
    pub seen: RefCell<Vec<u8>>,
    /// What the host does after so many more of the monitor's accesses to memory.
    #[expect(clippy::type_complexity, reason = "a countdown and a closure")]
    pub ambush: RefCell<Option<(u32, Box<dyn FnOnce(&mut World) + Send>)>>,
    slice_is_over: Cell<bool>,
    random: Cell<u64>,
}

impl Cpu {
    pub(crate) fn new(number: u32, world: Arc<Mutex<World>>, own: OwnPages) -> Self {
        Self {
            number,
            world,
            own,
            steps: RefCell::default(),
            seen: RefCell::default(),
            ambush: RefCell::default(),
            slice_is_over: Cell::default(),
            random: Cell::new(1),
        }
    }

    pub fn world(&self) -> MutexGuard<'_, World> {
        self.world.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Other CPUs and the host get their turn before each access.
    fn act(&self) -> MutexGuard<'_, World> {
        Self::interleave();
        let (mut world, mut ambush) = (self.world(), self.ambush.borrow_mut());
        match ambush.take() {
            Some((0, deed)) => deed(&mut world),
            Some((left, deed)) => *ambush = Some((left - 1, deed)),
            None => {}
        }
        world
    }

    /// An access on the guest's behalf.
    fn guarded<T>(
        &self,
        frame: &Frame<Self>,
        access: impl FnOnce(&mut Page) -> T,
    ) -> Result<T, Gone> {
        let mut world = self.act();
        let page = world.for_monitor(self.number, frame.address())?;
        assert!(!page.is_epc, "invariant 2: the guest has the monitor touch the EPC");
        Ok(access(page))
    }

    fn epc(&self, frame: &Frame<Self>, access: impl FnOnce(&mut Page)) {
        let mut world = self.world();
        let page = world.for_monitor(self.number, frame.address());
        let page = page.unwrap_or_else(|Gone| Self::stop(Stop::Memory));
        assert!(page.is_epc, "invariant 2: {:x?} is used as EPC, and is none", frame.address());
        page.is_tainted = true;
        access(page);
    }

    /// One access by ring 3, through a TLB that keeps its entries until the CPU leaves.
    fn access(
        &self,
        tlb: &mut BTreeMap<Gva, u64>,
        root: &UserRoot<Self>,
        address: Gva,
        write: Option<u8>,
    ) -> Result<(), Trap> {
        let fault = |vector, error_code| Trap::Exception { vector, error_code, address };
        let entry = tlb.get(&address.page()).copied();
        let entry = entry.or_else(|| walk(root.address(), address, |table| root.table(table)));
        let entry = entry.filter(|entry| write.is_none() || entry & WRITABLE != 0);
        let entry = entry.ok_or(fault(vector::PF, if write.is_some() { 6 } else { 4 }))?;
        let frame = Gpa(entry & ADDRESS);
        tlb.insert(address.page(), entry);
        self.world().cached.insert((self.number, frame));

        let mut world = self.act();
        if world.rights(frame, 0) == 0 {
            return Err(fault(vector::VC, nsgx_abi::snp::VC_NOT_VALIDATED));
        }
        let guests_rights = world.rights(frame, 1);
        let page = world.page(frame);
        if ELRANGE.contains(&address.0) {
            assert!(page.is_epc && guests_rights == 0, "invariant 3: {address:x?} is not EPC");
        } else {
            assert_eq!(guests_rights, ALL, "invariant 3: {address:x?} is not the guest's");
            assert!(entry & NO_EXECUTE != 0, "invariant 3: the guest's page is executable");
        }
        match write {
            Some(byte) => page.bytes[address.offset()] = byte,
            None => self.seen.borrow_mut().push(page.bytes[address.offset()]),
        }
        Ok(())
    }

    fn run_steps(&self, registers: &mut Registers, root: &UserRoot<Self>) -> Option<Trap> {
        let mut tlb = BTreeMap::new();
        let raise =
            |vector, error_code| Some(Trap::Exception { vector, error_code, address: Gva(0) });
        loop {
            if self.act().kicked.remove(&self.number) {
                return None;
            }
            let step = self.steps.borrow_mut().pop_front().unwrap_or(Step::Leaf(EEXIT, 0, 0));
            let done = match step {
                Step::Read(address) => self.access(&mut tlb, root, Gva(address), None),
                Step::Write(address, byte) => self.access(&mut tlb, root, Gva(address), Some(byte)),
                Step::Leaf(leaf, rbx, rcx) => {
                    *registers =
                        Registers { rax: leaf.into(), rbx, rcx, rip: ELRANGE.start, ..*registers };
                    return raise(vector::UD, 0);
                }
                Step::Signal | Step::Tick => {
                    self.slice_is_over.set(matches!(step, Step::Tick));
                    return None;
                }
                Step::Raise(vector, error_code, rip) => {
                    registers.rip = rip;
                    return raise(vector, error_code);
                }
            };
            if let Err(trap) = done {
                self.steps.borrow_mut().push_front(step);
                return Some(trap);
            }
        }
    }
}

/// The entry that the MMU finds from a root, if every level lets ring 3 through.
pub(crate) fn walk<'a>(root: Gpa, address: Gva, table: impl Fn(Gpa) -> &'a Table) -> Option<u64> {
    let step = |entry: u64, level| {
        let found = table(Gpa(entry & ADDRESS)).read(address, level);
        Some(found).filter(|found| found & (PRESENT | USER) == PRESENT | USER)
    };
    [3, 2, 1, 0].into_iter().try_fold(root.0, step)
}

fn word(page: &mut Page, offset: usize) -> &mut [u8; 8] {
    page.bytes[offset & !7..].first_chunk_mut().unwrap()
}

impl Hardware for Cpu {
    /// Few, so that enclaves take each other's shadows.
    const MOST_SHADOWS: u16 = 8;
    type Relax = Wait;

    fn interleave() {
        SCHEDULER.get()[0]();
    }

    fn stop(reason: Stop) -> ! {
        panic!("the monitor stopped: {reason:?}")
    }

    fn number(&self) -> u32 {
        self.number
    }

    fn take_pages(&self) -> OwnPages {
        self.own
    }

    fn top_entries(&self) -> [u64; 2] {
        [0; 2]
    }

    fn address_of(_: &[Table]) -> Gpa {
        HEAP
    }

    fn random(&self) -> u64 {
        self.random.replace(self.random.get().wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }

    fn read(&self, frame: &Frame<Self>, offset: usize, bytes: &mut [u8]) -> Result<(), Gone> {
        self.guarded(frame, |page| bytes.copy_from_slice(&page.bytes[offset..][..bytes.len()]))
    }

    fn write(&self, frame: &Frame<Self>, offset: usize, bytes: &[u8]) -> Result<(), Gone> {
        self.guarded(frame, |page| {
            assert!(!page.is_vmsa, "invariant 2: the guest has the monitor write to a VMSA");
            page.bytes[offset..][..bytes.len()].copy_from_slice(bytes);
        })
    }

    fn load(&self, frame: &Frame<Self>, offset: usize) -> Result<u64, Gone> {
        const EFER: usize = offset_of!(Vmsa, efer);
        self.guarded(frame, |page| {
            let can_run = page.is_vmsa && u64::from_le_bytes(*word(page, EFER)) & EFER_SVME != 0;
            assert!(
                offset == EFER || !can_run,
                "invariant 5: a call is read while its vCPU can run"
            );
            page.uncached[0] &= offset >= 64;
            page.uncached[1] &= offset < PAGE_SIZE - 64;
            u64::from_le_bytes(*word(page, offset))
        })
    }

    fn store(&self, frame: &Frame<Self>, offset: usize, value: u64) -> Result<(), Gone> {
        self.guarded(frame, |page| *word(page, offset) = value.to_le_bytes())
    }

    fn swap(&self, frame: &Frame<Self>, offset: usize, old: u64, new: u64) -> Result<bool, Gone> {
        self.guarded(frame, |page| {
            let word = word(page, offset);
            (*word == old.to_le_bytes()).then(|| *word = new.to_le_bytes()).is_some()
        })
    }

    fn zero(&self, frame: &Frame<Self>) -> Result<(), Gone> {
        let mut world = self.act();
        let is_closed = world.rights(frame.address(), 1) == 0;
        let page = world.for_monitor(self.number, frame.address())?;
        assert_eq!(page.uncached, [false; 2], "a page is used with the host's cache lines");
        page.bytes.fill(0);
        (page.is_tainted, page.is_epc) = (false, is_closed);
        Ok(())
    }

    fn read_epc(&self, frame: &Frame<Self>, offset: usize, bytes: &mut [u8]) {
        self.epc(frame, |page| bytes.copy_from_slice(&page.bytes[offset..][..bytes.len()]));
    }

    fn write_epc(&self, frame: &Frame<Self>, offset: usize, bytes: &[u8]) {
        self.epc(frame, |page| page.bytes[offset..][..bytes.len()].copy_from_slice(bytes));
    }

    fn pvalidate(&self, page: &Claim<Self>, validate: bool) -> Result<u32, Gone> {
        self.act().pvalidate(page.span(), validate)
    }

    fn rmpadjust(&self, page: &Claim<Self>, attributes: u64) -> Result<u32, Gone> {
        self.act().rmpadjust(self.number, page.span(), attributes)
    }

    fn flush_tlbs(&self) {
        self.act().stale.clear();
    }

    fn run_user(&self, registers: &mut Registers, root: &UserRoot<Self>) -> Option<Trap> {
        let trap = self.run_steps(registers, root);
        self.world().cached.retain(|&(cpu, _)| cpu != self.number);
        trap
    }

    fn switch_to(&self, _: u64) {}

    fn load_vectors(&self, _: u64, _: Option<&XsaveArea>) {}

    fn save_vectors(&self, _: &mut XsaveArea) {}

    fn start_slice(&self, _: u64) {}

    fn take_event(&self) {}

    fn slice_is_over(&self) -> bool {
        self.slice_is_over.take()
    }

    fn undisturbed<T>(&self, work: impl FnOnce() -> T) -> T {
        work()
    }

    fn kick(&self, cpu: u32) {
        let mut world = self.act();
        if !world.withholds_ipis {
            world.kicked.insert(cpu);
        }
    }

    fn send_to_psp(&self, request: [&[u8]; 2], response: [&mut [u8]; 2]) -> bool {
        let (mut world, mut page) = (self.world(), [0; PAGE_SIZE]);
        let message = request.concat();
        page[..message.len()].copy_from_slice(&message);
        let sequence = Header::read_from_prefix(&page).unwrap().0.sequence;
        assert!(
            !world.sequences.contains(&sequence),
            "invariant 8: message {sequence} is sent twice"
        );
        world.sequences.push(sequence);
        let spoil = world.spoil.take();
        if !matches!(spoil, Some(Spoil::Replay)) {
            let Ok(answer) = world.psp.request(page) else { return false };
            world.last_response = answer;
        }
        let mut answer = world.last_response;
        answer[size_of::<Header>() + 40] ^= u8::from(matches!(spoil, Some(Spoil::Corrupt)));
        response.into_iter().flatten().zip(answer).for_each(|(to, byte)| *to = byte);
        true
    }
}
