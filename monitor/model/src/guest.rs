//! A launch, and a guest that makes SVSM calls.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use nsgx_abi::address::{EpcPage, Gpa};
use nsgx_abi::call::{self, Op, Thread, leaf};
use nsgx_abi::launch::{Firmware, HEAP, Sizes, Span};
use nsgx_abi::snp::secrets::SecretsPage;
use nsgx_abi::snp::svsm::{self, PageList, entry};
use nsgx_abi::snp::vmsa::{EFER_SVME, EXIT_VMGEXIT, Vmsa};
use nsgx_abi::{PAGE, PAGE_SIZE};
use nsgx_core::launch::{Launch, Parameters, STUB};
use nsgx_core::{GUEST_FEATURES, GUEST_VMPL, Hardware, Memory, Monitor, OwnPages};
use nsgx_psp::{Chip, PageType};
use nsgx_snp_model::rmp::Access;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{Cpu, World};

pub const CPUS: usize = 3;
pub const BOOT_PAGES: u32 = 32;
pub const MAX_PAGES: u32 = 40;
/// What the firmware finds validated: the launch's pages, and then four for each vCPU.
const FIRMWARE: Span = Span { start: Gpa(0), size: 16 * PAGE };
/// From here on, no page is validated or in use after a launch, apart from the firmware's code.
pub const FREE: Gpa = Gpa(STUB.start.0 + STUB.size + PAGE);

pub struct Machine {
    pub monitor: Monitor<Cpu>,
    world: Arc<Mutex<World>>,
    own: OwnPages,
}

/// A vCPU of the guest's, and the CPU under it.
pub struct Vcpu {
    pub machine: Arc<Machine>,
    pub cpu: Cpu,
    pub vmsa: Gpa,
    pub calling_area: Gpa,
    /// A page for the arguments of its calls.
    pub scratch: Gpa,
}

/// With the secrets page.
fn power_on(tcb: u64, ram: u64, sizes: &Sizes) -> (World, OwnPages, [u8; PAGE_SIZE]) {
    let (chip, mut secrets) = (Chip::new([7; 32], tcb), [0; PAGE_SIZE]);
    let mut psp = nsgx_psp::Launch::start(chip, 0x3_0000, &[9; 32]).unwrap();
    psp.update(0, PageType::Secrets, &mut secrets);
    let mut world = World::new(psp.finish(None, [0; 32]).unwrap(), ram);
    let boot_epc = Span { start: sizes.epc(), size: u64::from(sizes.boot_epc_pages) * PAGE };
    boot_epc.pages().for_each(|page| world.launch(page).is_epc = true);
    (world, OwnPages { boot_epc, boot_vmsa: Gpa(HEAP.0 - PAGE) }, secrets)
}

/// The record and the shadows alone, on two CPUs, with two pages of boot EPC and one slot. That
/// takes no signature, which Miri could not make.
pub fn bare_memory() -> (Memory<Cpu>, [Cpu; 2]) {
    let (ram, sizes) = (nsgx_abi::LARGE_PAGE, Sizes::new(2, 0, 2, 3));
    let (world, own, _) = power_on(0, ram, &sizes);
    let world = Arc::new(Mutex::new(world));
    let cpus = [0, 1].map(|number| Cpu::new(number, world.clone(), own));
    (Memory::new(&cpus[0], Gpa(ram), 2, &sizes), cpus)
}

impl Machine {
    /// Where the guest finds its copy.
    pub const SECRETS: Gpa = Gpa(0);
    pub const CPUID: Gpa = Gpa(PAGE);

    /// Boots the monitor, and starts every vCPU.
    pub fn launch() -> [Vcpu; CPUS] {
        Self::launch_with(crate::RAM, BOOT_PAGES, MAX_PAGES)
    }

    pub(crate) fn cpu(&self, number: u32) -> Cpu {
        Cpu::new(number, self.world.clone(), self.own)
    }

    pub(crate) fn memory(&self) -> MutexGuard<'_, World> {
        self.world.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn launch_with(ram: u64, boot_pages: u32, max_pages: u32) -> [Vcpu; CPUS] {
        Self::launch_on(0, ram, Sizes::new(CPUS.try_into().unwrap(), ram, boot_pages, max_pages))
    }

    /// The same on firmware of this TCB, with these parameters.
    pub fn launch_on(tcb: u64, ram: u64, sizes: Sizes) -> [Vcpu; CPUS] {
        let (mut world, own, secrets) = power_on(tcb, ram, &sizes);
        let cpus = CPUS.try_into().unwrap();
        let code = Span { start: Gpa(FREE.0 - PAGE), size: PAGE };
        STUB.pages().chain(code.pages()).for_each(|page| _ = world.launch(page));
        let vmsa = world.launch(own.boot_vmsa);
        vmsa.is_vmsa = true;
        vmsa.bytes.copy_from_slice(Vmsa::after_reset(GUEST_VMPL, GUEST_FEATURES).as_bytes());

        let page = |cpu: u32, index: u64| Gpa((4 + 4 * u64::from(cpu) + index) * PAGE);
        let (secrets_page, cpuid) = (Self::SECRETS, Self::CPUID);
        let mut firmware = Firmware {
            code,
            secrets: secrets_page,
            cpuid,
            calling_area: page(0, 0),
            ..Firmware::default()
        };
        firmware.validated[0] = FIRMWARE;
        let world = Arc::new(Mutex::new(world));
        let launch = Launch {
            parameters: Parameters { cpus, sizes, memory_end: Gpa(ram) },
            firmware: &firmware,
            cpuid: &nsgx_snp_model::cpuid::page(cpus),
            secrets: &mut SecretsPage::read_from_bytes(&secrets).unwrap(),
            features: nsgx_sgx::Features::detect(),
            offers_sgx: true,
            log: |_| (),
        };
        let monitor = Monitor::new(&Cpu::new(0, world.clone(), own), launch);
        let machine = Arc::new(Self { monitor, world, own });

        let vcpus = [0, 1, 2].map(|number| Vcpu {
            cpu: machine.cpu(number),
            machine: machine.clone(),
            vmsa: if number == 0 { own.boot_vmsa } else { page(number, 2) },
            calling_area: page(number, 0),
            scratch: page(number, 1),
        });
        for other in &vcpus[1..] {
            vcpus[0].put(other.vmsa, &Vmsa::after_reset(GUEST_VMPL, GUEST_FEATURES));
            let arguments = [other.vmsa.0, other.calling_area.0, other.cpu.number.into()];
            assert_eq!(vcpus[0].core(svsm::CREATE_VCPU, arguments), 0);
        }
        vcpus
    }
}

impl Vcpu {
    /// Writes to the guest's memory, and says whether VMPL1 may.
    pub fn put<T: IntoBytes + Immutable + ?Sized>(&self, address: Gpa, value: &T) -> bool {
        let mut world = self.cpu.world();
        world
            .for_guest(address, Access::Write)
            .is_some_and(|page| value.write_to_prefix(page).is_ok())
    }

    /// Reads it, if VMPL1 may.
    pub fn get<T: FromBytes>(&self, address: Gpa) -> Option<T> {
        Some(T::read_from_prefix(self.cpu.world().for_guest(address, Access::Read)?).ok()?.0)
    }

    /// Atomically replaces a word of it if that is `old`, and says if it was.
    pub fn swap(&self, address: Gpa, old: u64, new: u64) -> bool {
        Cpu::interleave();
        let mut world = self.cpu.world();
        let word = &mut world.for_guest(address, Access::Write).unwrap()[..8];
        (*word == old.to_le_bytes()).then(|| word.copy_from_slice(&new.to_le_bytes())).is_some()
    }

    /// Changes the vCPU's state, as running it does.
    pub fn state<T>(&self, change: impl FnOnce(&mut Vmsa) -> T) -> T {
        let mut world = self.cpu.world();
        let bytes = &mut world.page(self.vmsa).bytes[..];
        let mut vmsa = Vmsa::read_from_bytes(bytes).unwrap();
        let result = change(&mut vmsa);
        bytes.copy_from_slice(vmsa.as_bytes());
        result
    }

    /// The host enters VMPL0.
    pub fn enter_monitor(&self) {
        self.machine.monitor.serve(&self.cpu, &mut Thread::default());
        let world = self.cpu.world();
        let stale = world.stale.iter().find(|(cpu, _)| *cpu == self.cpu.number);
        assert!(stale.is_none(), "invariant 4: a call ends with {stale:x?} in a lower VMPL's TLB");
    }

    /// Makes a call, and returns RAX and RCX.
    pub fn call(&self, protocol: u32, number: u32, [rcx, rdx, r8]: [u64; 3]) -> (u32, u64) {
        self.state(|vmsa| {
            vmsa.rax = u64::from(protocol) << 32 | u64::from(number);
            (vmsa.rcx, vmsa.rdx, vmsa.r8, vmsa.guest_exit_code) = (rcx, rdx, r8, EXIT_VMGEXIT);
        });
        self.put(self.calling_area, &1_u8);
        self.enter_monitor();
        assert_eq!(self.get(self.calling_area), Some(0_u8), "the call is still pending");
        self.state(|vmsa| {
            assert!(vmsa.efer & EFER_SVME != 0, "the vCPU can't run");
            (vmsa.rax.try_into().unwrap(), vmsa.rcx)
        })
    }

    /// A call of the core protocol, and its result code.
    pub fn core(&self, number: u32, arguments: [u64; 3]) -> u32 {
        self.call(svsm::CORE_PROTOCOL, number, arguments).0
    }

    /// SVSM_CORE_PVALIDATE for one page, with these bits of [`entry`].
    pub fn pvalidate(&self, page: Gpa, bits: u64) -> u32 {
        self.put(self.scratch, &PageList { count: 1, next: 0, reserved: 0 });
        self.put(Gpa(self.scratch.0 + 8), &(page.0 | bits));
        self.core(svsm::PVALIDATE, [self.scratch.0, 0, 0])
    }

    /// Validates a page that is free.
    #[track_caller]
    pub fn validate(&self, page: Gpa) -> Gpa {
        assert_eq!(self.pvalidate(page, entry::VALIDATE), 0, "{page:x?}");
        page
    }

    /// One privileged leaf, with its outputs.
    pub fn encls(&self, op: Op) -> Op {
        self.put(self.scratch, &op);
        assert_eq!(self.call(call::PROTOCOL, call::ENCLS, [self.scratch.0, 1, 0]).0, 0);
        self.get(self.scratch).unwrap()
    }

    /// Lends a page to a slot of the EPC, and returns the leaf's status.
    pub fn lend(&self, slot: u32, data: Gpa) -> u32 {
        self.encls(Op { leaf: leaf::LEND, page: EpcPage(BOOT_PAGES + slot), data, ..Op::default() })
            .status
    }

    pub fn reclaim(&self, slot: u32) -> u32 {
        self.encls(Op { leaf: leaf::RECLAIM, page: EpcPage(BOOT_PAGES + slot), ..Op::default() })
            .status
    }

    /// Offers a page as the VMSA of the last CPU, after `change`.
    pub fn create_vcpu(&self, page: Gpa, change: impl FnOnce(&mut Vmsa)) -> u32 {
        let mut vmsa = Vmsa::after_reset(GUEST_VMPL, GUEST_FEATURES);
        change(&mut vmsa);
        self.put(page, &vmsa);
        self.core(svsm::CREATE_VCPU, [page.0, self.scratch.0, CPUS as u64 - 1])
    }
}
