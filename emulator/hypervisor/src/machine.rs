//! What the vCPUs share, and how the VM ends.

use core::fmt::{self, Write};
use core::hint::spin_loop;
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use nsgx_psp::Guest;
use nsgx_snp_model::VMPLS;
use nsgx_snp_model::apic::Apic;
use nsgx_snp_model::handoff::Handoff;
use spin::mutex::SpinMutex;
use zerocopy::{FromBytes, IntoBytes};

use crate::attack::Attack;
use crate::clock::{Clock, Pace};
use crate::counters::{self, Counters};
use crate::devices::{self, Devices};
use crate::hardware::{self, Log};
use crate::memory::Memory;
use crate::physical::{Heap, Physical};
use crate::{boot, msrs};

pub struct Machine {
    pub handoff: &'static Handoff,
    pub heap: &'static Heap,
    pub clock: Clock,
    pub pace: Pace,
    pub cpus: &'static [Cpu],
    pub memory: Memory,
    pub devices: SpinMutex<Devices>,
    pub psp: SpinMutex<Guest>,
    pub attack: SpinMutex<Attack>,
    /// How many replies VMPL0 has had, if one is to be wrong.
    pub replies: AtomicU64,
    /// What a throttled or busy host remembers of guest requests.
    pub psp_gate: AtomicU64,
    /// The page that the guest named for its AP jump table.
    pub jump_table: AtomicU64,
    /// The SEV features of each VMPL, which its first VMSA fixes. Zero until then.
    pub features: SpinMutex<[u64; VMPLS]>,
    pub interrupt_table: Physical,
    pub page_tables: Physical,
    pub msr_map: Physical,
    /// The ports that exit, for VMPL0 and for the others.
    pub io_maps: [Physical; 2],
    /// For parallel vCPUs: QEMU's first CPU has set the machine up and given up its APIC id.
    pub first_has_retired: AtomicBool,
    ended: AtomicBool,
}

/// The part of a vCPU that the others reach.
pub struct Cpu {
    pub mailbox: SpinMutex<Mailbox>,
    /// 0 outside the guest. Inside, 1 << VMPL in the low byte, and a count of entries above it.
    pub in_guest: AtomicU64,
    pub counters: Counters,
}

pub struct Mailbox {
    pub apics: [Apic; VMPLS],
    pub vmsas: [Option<VmsaPage>; VMPLS],
    /// The VMPLs, as bits, whose VMSA has been replaced or destroyed and must not go on running.
    pub revoked: u8,
    /// The VMPL that an AP creation asked to run.
    pub start: Option<u8>,
}

#[derive(Clone, Copy)]
pub struct VmsaPage {
    pub gpa: u64,
    pub host: Physical,
    /// Its number in the RMP. A launch VMSA outside guest memory has none.
    pub page: Option<usize>,
    /// The SEV features that the host was told it has.
    pub features: u64,
}

impl Machine {
    pub fn new(handoff: &'static Handoff, heap: Heap, clock: Clock) -> &'static Self {
        let heap = heap.leak();
        let cpus = heap.filled(handoff.cpus as usize, |id| Cpu {
            mailbox: SpinMutex::new(Mailbox {
                apics: [Apic::new(id as u8); VMPLS],
                vmsas: [None; VMPLS],
                revoked: 0,
                start: None,
            }),
            in_guest: AtomicU64::new(0),
            counters: Counters::new(),
        });
        let host = heap.pages(1);
        host.write_bytes(&handoff.vmsa);
        let (gpa, features) = (nsgx_abi::snp::vmsa::LAUNCH_ADDRESS, handoff.vmsa.sev_features);
        let first = cpus[0].mailbox.get_mut();
        first.vmsas[0] = Some(VmsaPage { gpa, host, page: None, features });
        first.start = Some(0);
        let cpus = &*cpus;
        &heap.filled(1, |_| Self {
            handoff,
            heap,
            clock,
            pace: Pace::new(handoff.cpus),
            cpus,
            memory: Memory::new(&handoff.regions, heap),
            devices: SpinMutex::new(Devices::new(handoff)),
            psp: SpinMutex::new(Guest::read_from_bytes(handoff.guest.as_bytes()).expect("a Guest")),
            attack: SpinMutex::new(Attack::new(heap)),
            replies: AtomicU64::new(0),
            psp_gate: AtomicU64::new(0),
            jump_table: AtomicU64::new(0),
            features: SpinMutex::new([features, 0, 0, 0]),
            interrupt_table: boot::interrupt_table(heap),
            page_tables: boot::page_tables(heap),
            msr_map: msrs::intercept_map(heap),
            io_maps: devices::intercept_maps(heap),
            first_has_retired: AtomicBool::new(false),
            ended: AtomicBool::new(false),
        })[0]
    }

    /// Returns once no CPU holds translations from before now for the VMPLs in the mask. QEMU
    /// flushes its TLB at each VMRUN, so each CPU need only leave its guest.
    pub fn shoot_down(&self, vmpls: u8) {
        if vmpls == 0 {
            return;
        }
        core::sync::atomic::fence(Ordering::SeqCst);
        for (id, cpu) in (0..).zip(self.cpus) {
            let entry = cpu.in_guest.load(Ordering::SeqCst);
            if entry as u8 & vmpls != 0 {
                hardware::kick(id);
                while cpu.in_guest.load(Ordering::SeqCst) == entry {
                    spin_loop();
                }
            }
        }
    }

    /// Gives the host side the counters and `ending`, and ends QEMU.
    pub fn end(&self, ending: fmt::Arguments<'_>) -> ! {
        self.report(ending);
        hardware::end_qemu()
    }

    /// Gives the host side the counters and `ending`. Only the first caller returns.
    pub fn report(&self, ending: fmt::Arguments<'_>) {
        if self.ended.swap(true, Ordering::SeqCst) {
            hardware::park();
        }
        counters::report(self.cpus);
        let _ = writeln!(Log, "{ending}");
    }
}
