//! A vCPU: which of its VMSAs runs, and the loop that runs it.
//!
//! A VMSA's state is in the CPU only while it runs. When the vCPU halts or changes VMPL, it goes
//! back to the guest's page, and is read from there again.

use core::fmt;
use core::sync::atomic::Ordering;

use nsgx_abi::snp::vmsa::{EFER_SVME, EXIT_VMGEXIT, Segment, features};
use nsgx_snp_model::VMPLS;
use nsgx_snp_model::apic::Apic;

use crate::counters::Counter;
use crate::events::EVENT_VALID;
use crate::hardware;
use crate::instructions::Tlbs;
use crate::machine::{Cpu, Machine, VmsaPage};
use crate::meter::Meter;
use crate::msrs::HostMsrs;
use crate::physical::Physical;
use crate::svm::{Vmcb, exit};

pub const RFLAGS_IF: u64 = 1 << 9;
const KNOWN_FEATURES: u64 = features::SNP | features::RESTRICTED_INJECTION | features::DEBUG_SWAP;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Activity {
    Running,
    /// Until an interrupt for the current VMPL.
    Halted,
    /// Until an AP creation.
    Parked,
}

/// What the host keeps for one VMPL of a vCPU.
#[derive(Clone, Copy, Default)]
pub struct Plane {
    pub ghcb_msr: u64,
    pub registered_ghcb: Option<u64>,
    pub doorbell: Option<u64>,
    /// The address of the flag in `eoi`.
    pub eoi_flag: Option<u64>,
    pub nmi_masked: bool,
    pub has_run_kernel: bool,
    pub msrs: HostMsrs,
}

pub struct Vcpu {
    pub machine: &'static Machine,
    pub cpu: &'static Cpu,
    pub id: u8,
    pub vmcb: &'static mut Vmcb,
    pub vmpl: u8,
    pub activity: Activity,
    loaded: Option<VmsaPage>,
    pub planes: [Plane; VMPLS],
    /// The VMPL that device interrupts go to: the least privileged that has run.
    pub device_vmpl: u8,
    /// VMPL0 has been told of the interrupt that the guest has waiting.
    pub preempted: bool,
    pub tlbs: Tlbs,
    /// When QEMU's APIC timer will fire.
    pub alarm: Option<u64>,
    pub meter: Meter,
}

impl Vcpu {
    pub fn new(machine: &'static Machine, id: u8) -> Self {
        Self {
            machine,
            cpu: &machine.cpus[usize::from(id)],
            id,
            vmcb: Vmcb::new(machine.heap, machine.msr_map),
            vmpl: 0,
            activity: Activity::Parked,
            loaded: None,
            planes: [Plane::reset(); VMPLS],
            device_vmpl: 0,
            preempted: false,
            tlbs: Tlbs::default(),
            alarm: None,
            meter: Meter::default(),
        }
    }

    pub fn run(mut self) -> ! {
        if self.id == 0 {
            self.test_nested_paging();
            if crate::compacted::qemu_skips_xsavec() {
                self.machine.end(format_args!(
                    "stopped this QEMU skips the XSAVEC instruction, so programs would crash; \
                     install a later release, such as 10.0.13"
                ));
            }
        }
        for entries in 1u64.. {
            self.wait_until_runnable();
            let offered = self.offer_interrupts();
            let eoi_flag = self.offer_quiet_eoi(offered);
            let roots = self.machine.memory.roots[usize::from(self.vmpl)];
            self.vmcb.nested_root = if self.has_c_bit() { roots.paged.0 } else { roots.unpaged.0 };
            let in_firmware = self.is_in_firmware();
            self.vmcb.trap_cr4_and_cr8(!in_firmware);
            self.cpu.in_guest.store(entries << 8 | 1 << self.vmpl, Ordering::SeqCst);
            self.run_guest();
            self.cpu.in_guest.store(0, Ordering::Release);
            self.count(Counter::EmulatorExit);
            self.settle_interrupts(offered);
            if let Some(flag) = eoi_flag {
                self.settle_quiet_eoi(flag);
            }
            self.handle_exit();
        }
        unreachable!("the count of entries does not run out");
    }

    /// Whether this is 64-bit code that runs before any kernel. OVMF writes CR4 and CR8 back
    /// unchanged after each exception. Trapping that would take a third of the boot, and no count
    /// that matters depends on it.
    fn is_in_firmware(&mut self) -> bool {
        let in_upper_half = self.vmcb.state.rip >> 63 != 0;
        self.plane().has_run_kernel |= in_upper_half;
        self.vmpl != 0 && self.is_64_bit() && !self.plane().has_run_kernel
    }

    /// Runs an unpaged guest with nothing mapped. Old QEMUs let it reach a HLT in the ROM.
    fn test_nested_paging(&mut self) {
        let root = self.machine.heap.pages(1);
        let state = &mut self.vmcb.state;
        state.cs = Segment::new(8, 0xc9b, u32::MAX);
        (state.cr0, state.efer, state.rflags) = (0x11, EFER_SVME, 2);
        state.rip = crate::boot::HALT_IN_ROM;
        self.vmcb.nested_root = root.0;
        self.vmcb.io_map = self.machine.io_maps[0].0;
        // No instruction of the guest runs.
        self.meter.overhead = self.timed_run();
        if self.vmcb.exit_code != exit::NESTED_FAULT {
            self.machine.end(format_args!(
                "stopped this QEMU skips nested paging for a guest without paging; \
                 install QEMU 7.2.15 or later"
            ));
        }
    }

    pub fn plane(&mut self) -> &mut Plane {
        &mut self.planes[usize::from(self.vmpl)]
    }

    pub fn count(&self, counter: Counter) {
        self.cpu.counters.add(self.vmpl, counter, 1);
    }

    /// Ends the VM over something that the current VMPL did.
    pub fn stop(&self, deed: fmt::Arguments<'_>) -> ! {
        let (vmpl, id, rip) = (self.vmpl, self.id, self.vmcb.state.rip);
        self.machine.end(format_args!("stopped VMPL{vmpl} {deed} (vCPU {id}, RIP {rip:#x})"))
    }

    /// Moves past an instruction that the hypervisor has carried out.
    pub fn skip(&mut self, length: u64) {
        self.vmcb.state.rip = self.vmcb.state.rip.wrapping_add(length);
        self.vmcb.interrupt_shadow = 0;
        self.count_instructions(1);
    }

    pub fn has_restricted_injection(&self) -> bool {
        self.vmcb.state.sev_features & features::RESTRICTED_INJECTION != 0
    }

    /// Stops running the current VMSA, recording why in it.
    pub fn leave(&mut self, activity: Activity, exit_code: u64) {
        self.activity = activity;
        let Some(vmsa) = self.loaded.take() else { return };
        self.vmcb.state.guest_exit_code = exit_code;
        self.vmcb.store(vmsa.host);
        if let Some(page) = vmsa.page {
            self.machine.memory.tables.lock().rmp.release_vmsa(page);
        }
    }

    /// Honours a request to run another VMPL, unless that has no VMSA.
    pub fn switch_to(&mut self, vmpl: u64) -> bool {
        let known = self.cpu.mailbox.lock().vmsas.get(vmpl as usize).is_some_and(Option::is_some);
        if known {
            if let Some(gpa) = self.tlbs.stale {
                self.stop(format_args!(
                    "took away the right to write guest-physical address {gpa:#x}, and ran \
                     VMPL{vmpl} with no full INVLPGB and two TLBSYNCs since: a TLB may still hold \
                     that right"
                ));
            }
            self.leave(Activity::Running, EXIT_VMGEXIT);
            self.vmpl = vmpl as u8;
        }
        known
    }

    /// KVM takes the vCPU from the guest when VMPL0 has an interrupt. An event or an interrupt
    /// shadow would not survive the switch here, so that waits for the next exit.
    fn must_enter_vmpl0(&self, apic: &Apic) -> bool {
        self.vmpl != 0
            && self.planes[0].doorbell.is_some()
            && (apic.nmi || apic.deliverable().is_some())
            && self.vmcb.event & EVENT_VALID == 0
            && self.vmcb.interrupt_shadow == 0
    }

    fn wait_until_runnable(&mut self) {
        loop {
            let cpu = self.cpu;
            let mut mailbox = cpu.mailbox.lock();
            if mailbox.revoked != 0 {
                if mailbox.revoked & 1 << self.vmpl != 0 {
                    self.leave(Activity::Parked, exit::INTERRUPT);
                }
                mailbox.revoked = 0;
            }
            // As in KVM, an AP creation wakes whichever VMPL has the vCPU. If that is VMPL0, the new
            // VMSA waits until VMPL0 asks for it to run.
            if let Some(vmpl) = mailbox.start.take() {
                self.activity = Activity::Running;
                // The GHCB MSR outlives an AP creation, and OVMF relies on that.
                self.planes[usize::from(vmpl)].nmi_masked = false;
                if vmpl <= self.vmpl {
                    self.leave(Activity::Running, exit::INTERRUPT);
                    self.vmpl = vmpl;
                }
            }
            if self.must_enter_vmpl0(&mailbox.apics[0]) {
                self.count(Counter::ForcedEntry);
                self.leave(Activity::Running, exit::INTERRUPT);
                self.vmpl = 0;
            }
            let vmpl = usize::from(self.vmpl);
            if self.activity == Activity::Halted && self.would_wake(&mailbox.apics[vmpl]) {
                self.activity = Activity::Running;
            }
            self.set_alarm(&mailbox.apics);
            if self.activity == Activity::Running {
                match mailbox.vmsas[vmpl] {
                    _ if self.loaded.is_some() => return,
                    Some(vmsa) => return self.enter(vmsa),
                    None => self.activity = Activity::Parked,
                }
            }
            drop(mailbox);
            self.take_interrupts(hardware::take_interrupt(true));
        }
    }

    /// VMRUN's checks of a VMSA, and its loading.
    fn enter(&mut self, vmsa: VmsaPage) {
        let refuse = |vcpu: &Self, why: &dyn fmt::Display| -> ! {
            vcpu.stop(format_args!("can't run from its VMSA at {:#x}: {why}", vmsa.gpa))
        };
        self.vmcb.load(vmsa.host);
        if let Some(page) = vmsa.page {
            let claimed = self.machine.memory.tables.lock().rmp.claim_vmsa(page);
            claimed.unwrap_or_else(|rule| refuse(self, &rule));
        }
        let state = &self.vmcb.state;
        if state.efer & EFER_SVME == 0 {
            refuse(self, &"EFER.SVME is clear");
        }
        if state.vmpl != self.vmpl {
            refuse(self, &format_args!("it is for VMPL{}", state.vmpl));
        }
        let (found, told) = (state.sev_features, vmsa.features);
        if found != told {
            refuse(
                self,
                &format_args!("its SEV features are {found:#x}, not {told:#x} as requested"),
            );
        }
        if found & features::SNP == 0 || found & !KNOWN_FEATURES != 0 {
            let wanted = "the emulator has SNP (0x1, required), restricted injection (0x8) and \
                debug swap (0x20)";
            refuse(self, &format_args!("its SEV features are {found:#x}; {wanted}"));
        }
        if !matches!(state.xcr0 & !0x200, 1 | 3 | 7) {
            refuse(self, &format_args!("XCR0 {:#x} is not valid", state.xcr0));
        }
        self.vmcb.activate();
        let Physical(io_map) = self.machine.io_maps[usize::from(self.vmpl != 0)];
        self.vmcb.io_map = io_map;
        self.device_vmpl = self.device_vmpl.max(self.vmpl);
        self.loaded = Some(vmsa);
    }
}
