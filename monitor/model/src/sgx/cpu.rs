//! A CPU that runs one application thread. Tests play the instructions that the enclave runs.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use nsgx_abi::call::{FIVE_LEVELS, Thread};
use nsgx_sgx::{Running, Trap};
use zerocopy::Immutable;

use super::witness::{Task, Vectors, Witness};
use super::*;

/// The application's registers at its ENCLU, but for RAX and RBX.
pub const APPLICATION: Registers = Registers {
    rax: 0,
    rcx: AEP,
    rdx: 0xa2,
    rbx: 0,
    rsp: 0x7ffc_0000_1000,
    rbp: 0x7ffc_0000_1040,
    rsi: 0xa6,
    rdi: 0xa7,
    r8: 0xa8,
    r9: 0xa9,
    r10: 0xaa,
    r11: 0xab,
    r12: 0xac,
    r13: 0xad,
    r14: 0xae,
    r15: 0xaf,
    rflags: 0x202,
    rip: AEP + 3,
    fs_base: 0x7f00_0000_f500,
    gs_base: 0x7f00_0000_6500,
};
pub const AEP: u64 = 0x40_1000;

pub mod flag {
    pub const ZF: u64 = 1 << 6;
    pub const TF: u64 = 1 << 8;
    pub const DF: u64 = 1 << 10;
    pub const RF: u64 = 1 << 16;
    /// CF, PF, AF, ZF, SF and OF.
    pub const STATUS: u64 = 0x8d5;
}

/// Accesses, as the error code of a user-mode fault on an absent page.
pub const READ: u64 = 0x04;
pub const WRITE: u64 = 0x06;
pub const FETCH: u64 = 0x14;

/// An AEX for an exception that has no error code.
pub const fn exception(vector: u32) -> Exit {
    Exit { reason: exit::EXCEPTION, vector, error_code: 0, address: Gva(0) }
}
pub const AEX_GP: Exit = exception(13);
pub const AEX_UD: Exit = exception(6);

/// The page fault for an address that the application's page table does not map.
pub const fn absent(access: u64, address: u64) -> Exit {
    Exit { error_code: access, address: Gva(address), ..exception(14) }
}

/// The page fault for an access that the application's page table forbids.
pub const fn forbidden(access: u64, address: u64) -> Exit {
    absent(access | 1, address)
}

/// The page fault for an access that SGX refuses.
pub const fn refused(access: u64, address: u64) -> Exit {
    forbidden(access | PAGE_FAULT_SGX, address)
}

/// The same exception, raised by EENTER or ERESUME itself.
pub const fn on_entry(exit: Exit) -> Exit {
    Exit { reason: exit::FAULT, ..exit }
}

pub fn initial_vectors() -> [u8; 2752] {
    let mut image = [0; _];
    image[24..26].copy_from_slice(&0x1f80u16.to_le_bytes());
    image
}

pub struct Cpu {
    pub world: Arc<World>,
    pub registers: Registers,
    pub vectors: Vectors,
    /// The operand of the next entry.
    pub thread: Thread,
    /// The EID that the next entry names.
    pub id: u64,
    number: u64,
    running: Option<Running>,
}

impl Cpu {
    pub fn new(space: &Space, secs: EpcPage) -> Self {
        let world = space.world.clone();
        let flags = if space.levels == 5 { FIVE_LEVELS } else { 0 };
        Self {
            registers: APPLICATION,
            vectors: Vectors { xcr0: Cell::new(0), image: RefCell::new([0xee; _]) },
            thread: Thread { page_table: space.root, secs, flags, ..Thread::default() },
            id: world.machine.enclave_id(secs).unwrap_or(0),
            number: world.tick(),
            running: None,
            world,
        }
    }

    pub fn is_inside(&self) -> bool {
        self.running.is_some()
    }

    fn with_platform<T>(&self, work: impl FnOnce(&Witness) -> T) -> T {
        let Thread { secs, page_table: root, .. } = self.thread;
        Witness::of(
            &self.world,
            Task::Thread { secs, id: self.id, root, vectors: &self.vectors },
            work,
        )
    }

    /// The application's ENCLU, with the registers as they are.
    pub fn enter(&mut self) -> Result<(), Exit> {
        assert!(!self.is_inside());
        let mut thread = Thread { registers: self.registers, ..self.thread };
        let entered = self.with_platform(|it| self.world.machine.enter(it, self.id, &mut thread));
        let registers = thread.registers;
        let faulted = matches!(entered, Err(Exit { reason: exit::FAULT, .. }));
        assert!(!faulted || registers == self.registers, "a fault changed registers");
        self.registers = registers;
        self.running = Some(entered?);
        Ok(())
    }

    pub fn eenter(&mut self, tcs: u64) -> Result<(), Exit> {
        self.registers = Registers { rax: enclu::EENTER.into(), rbx: tcs, ..APPLICATION };
        self.enter()
    }

    pub fn eresume(&mut self, tcs: u64) -> Result<(), Exit> {
        self.registers = Registers { rax: enclu::ERESUME.into(), rbx: tcs, ..APPLICATION };
        self.enter()
    }

    /// Takes a trap. The error is how the thread left the enclave.
    pub fn trap(&mut self, trap: Trap) -> Result<(), Exit> {
        let mut running = self.running.take().expect("the thread is outside");
        let mine = |&(cpu, _): &(u64, Place), _: &mut Translation| cpu == self.number;
        let tlb: Vec<_> = self.world.mmu.lock().unwrap().tlbs.extract_if(.., mine).collect();
        let mut registers = self.registers;
        let exit = self
            .with_platform(|it| self.world.machine.trap(it, &mut running, &mut registers, trap));
        self.registers = registers;
        exit.map_or(Ok(()), Err)?;
        self.running = Some(running);
        let is_epc = |(_, found): &(_, Translation)| matches!(found.target, Target::Epc(_));
        self.world.mmu.lock().unwrap().tlbs.extend(tlb.into_iter().filter(is_epc));
        Ok(())
    }

    /// Takes an exception. Like a real fault, it sets RF.
    pub fn raise(&mut self, vector: u8, error_code: u64, address: u64) -> Result<(), Exit> {
        self.registers.rflags |= flag::RF;
        self.trap(Trap::Exception { vector, error_code, address: Gva(address) })
    }

    pub fn interrupt(&mut self) {
        let left = self.trap(Trap::Interrupt);
        assert_eq!(left, Err(Exit { reason: exit::INTERRUPT, ..Exit::default() }));
    }

    /// What the TLB or else the shadow page table gives, if that allows `access`.
    fn lookup(&self, address: Gva, access: u64) -> Option<Target> {
        let place = (self.id, self.thread.page_table, address.page());
        let mmu = &mut *self.world.mmu.lock().unwrap();
        let cached = mmu.tlbs.remove(&(self.number, place));
        let found = cached.or_else(|| self.world.shadowed(mmu, &place))?;
        let allowed = match access {
            WRITE => found.rights.write,
            FETCH => found.rights.execute,
            _ => true,
        };
        allowed.then(|| mmu.tlbs.insert((self.number, place), found))?;
        Some(found.target)
    }

    /// Translates an address for an access, and faults as the hardware would until that works.
    pub fn access(&mut self, access: u64, address: u64) -> Result<Target, Exit> {
        assert!(self.is_inside());
        for _ in 0..1000 {
            let Some(target) = self.lookup(Gva(address), access) else {
                self.raise(14, access, address)?;
                continue;
            };
            if let Target::Epc(page) = target {
                let tenant = self.world.backing(page, |backing| backing.tenant);
                assert_eq!(tenant, Some((self.thread.secs, Gva(address).page())), "invariant 3");
            }
            return Ok(target);
        }
        panic!("the thread faults at {address:#x} forever")
    }

    fn memory<T>(&self, target: Target, address: u64, access: impl FnOnce(&mut [u8]) -> T) -> T {
        let offset = Gva(address).offset();
        match target {
            Target::Epc(page) => self.world.bytes(page, |it| access(&mut it[offset..])),
            Target::Guest(frame) => {
                self.world.guest(frame, |it| access(&mut it[offset..])).unwrap()
            }
        }
    }

    pub fn read<T: FromBytes>(&mut self, address: u64) -> Result<T, Exit> {
        let target = self.access(READ, address)?;
        Ok(self.memory(target, address, |bytes| T::read_from_prefix(bytes).unwrap().0))
    }

    pub fn write<T: IntoBytes + Immutable>(&mut self, address: u64, value: &T) -> Result<(), Exit> {
        let target = self.access(WRITE, address)?;
        self.memory(target, address, |bytes| value.write_to_prefix(bytes).unwrap());
        Ok(())
    }

    /// Runs the ENCLU at [`CODE`] with RAX to RDX as they are, and returns RAX.
    pub fn execute(&mut self) -> Result<u64, Exit> {
        self.registers.rip = CODE;
        self.access(FETCH, CODE)?;
        let Registers { rax, rcx, .. } = self.registers;
        let restricted = self.world.mmu.lock().unwrap().restricted.clone();
        self.raise(6, 0, 0)?;
        if rax == u64::from(enclu::EACCEPT) && self.registers.rax == 0 {
            for ((id, _, address), found) in self.world.translations() {
                let Target::Epc(page) = found.target else { continue };
                let is_stale = (id, address.0) == (self.id, rcx)
                    && restricted.get(&page).is_some_and(|&began| found.born < began);
                assert!(!is_stale, "invariant 4: EACCEPT succeeded under {found:x?}");
            }
        }
        Ok(self.registers.rax)
    }

    pub fn load(&mut self, leaf: u32, [rbx, rcx, rdx]: [u64; 3]) {
        self.registers = Registers { rax: leaf.into(), rbx, rcx, rdx, ..self.registers };
    }

    pub fn enclu(&mut self, leaf: u32, operands: [u64; 3]) -> Result<u64, Exit> {
        self.load(leaf, operands);
        self.execute()
    }

    /// A leaf that takes a SECINFO, which goes to [`DATA`].
    pub fn with_secinfo(&mut self, leaf: u32, flags: u64, rcx: u64, rdx: u64) -> Result<u64, Exit> {
        self.write(DATA, &SecInfo { flags, reserved: [0; _] })?;
        self.enclu(leaf, [DATA, rcx, rdx])
    }

    pub fn eaccept(&mut self, address: u64, flags: u64) -> Result<u64, Exit> {
        self.with_secinfo(enclu::EACCEPT, flags, address, 0)
    }

    #[track_caller]
    pub fn eexit(&mut self) {
        assert_eq!(self.enclu(enclu::EEXIT, [APPLICATION.rip, 0, 0]), Err(Exit::default()));
    }

    pub fn ereport(&mut self, target: &TargetInfo, data: [u8; 64]) -> Report {
        self.write(DATA, target).unwrap();
        self.write(DATA + 512, &data).unwrap();
        self.enclu(enclu::EREPORT, [DATA, DATA + 512, DATA + 1024]).unwrap();
        self.read(DATA + 1024).unwrap()
    }

    /// A key, or the code in RAX.
    pub fn egetkey(&mut self, request: &KeyRequest) -> Result<[u8; 16], u32> {
        self.write(DATA, request).unwrap();
        match self.enclu(enclu::EGETKEY, [DATA, DATA + 512, 0]).unwrap() {
            0 => Ok(self.read(DATA + 512).unwrap()),
            code => Err(code.try_into().unwrap()),
        }
    }
}
