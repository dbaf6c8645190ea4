//! A vCPU: its VMCB, and which of its VMSAs is in that.
//!
//! A VMSA's state is in the CPU only while it runs. When the vCPU halts or changes VMPL, it goes
//! back to the guest's page, and is read from there again.

use core::fmt;

use nsgx_abi::snp::vmsa::{EXIT_VMGEXIT, Vmsa};
use nsgx_snp_model::apic::Apic;
use nsgx_snp_model::counters::{Counter, Tally};
use nsgx_snp_model::cpu::event::Event;
use nsgx_snp_model::cpu::linear::Linear;
use nsgx_snp_model::cpu::msr::{self, Outcome};
use nsgx_snp_model::cpu::state::State;
use nsgx_snp_model::cpu::vc::Handler;
use nsgx_snp_model::cpu::{event, tlb, vmrun};
use nsgx_snp_model::host::Quirks;
use nsgx_snp_model::{VMPLS, ghcb};
use spin::mutex::{SpinMutex, SpinMutexGuard};

use crate::machine::{Machine, Mailbox, Memory, VmsaPage};
use crate::qemu::control::{Control, Intercepts, exit};
use crate::qemu::svm::Vmcb;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Activity {
    Running,
    /// Until an interrupt for the current VMPL.
    Halted,
    /// Until an AP creation.
    Parked,
}

pub struct Vcpu {
    machine: &'static Machine,
    mailbox: &'static SpinMutex<Mailbox>,
    tally: &'static Tally,
    id: u8,
    vmcb: &'static mut Vmcb,
    intercepts: Intercepts,
    vmpl: u8,
    activity: Activity,
    loaded: Option<VmsaPage>,
    ghcb_msrs: [u64; VMPLS],
    has_run_kernel: [bool; VMPLS],
    tlbs: tlb::Debt,
}

impl Vcpu {
    pub fn new(
        machine: &'static Machine,
        id: u8,
        vmcb: &'static mut Vmcb,
        intercepts: Intercepts,
    ) -> Self {
        Self {
            machine,
            mailbox: &machine.mailboxes()[usize::from(id)],
            tally: machine.tally(id),
            id,
            vmcb,
            intercepts,
            vmpl: 0,
            activity: Activity::Parked,
            loaded: None,
            ghcb_msrs: [ghcb::msr::SEV_INFO; VMPLS],
            has_run_kernel: [false; VMPLS],
            tlbs: tlb::Debt::default(),
        }
    }

    pub fn machine(&self) -> &'static Machine {
        self.machine
    }

    pub fn memory(&self) -> &'static Memory {
        self.machine.memory()
    }

    pub fn id(&self) -> u8 {
        self.id
    }

    pub fn vmpl(&self) -> u8 {
        self.vmpl
    }

    pub fn activity(&self) -> Activity {
        self.activity
    }

    /// The registers of the VMSA that runs, or that last ran.
    pub fn state(&self) -> &Vmsa {
        self.vmcb.state()
    }

    pub fn state_mut(&mut self) -> &mut Vmsa {
        self.vmcb.state_mut()
    }

    pub fn control(&self) -> &Control {
        self.vmcb.control()
    }

    pub fn control_mut(&mut self) -> &mut Control {
        self.vmcb.control_mut()
    }

    pub fn linear(&self) -> Linear<'_, Memory> {
        Linear::new(self.state(), self.memory())
    }

    pub fn tlbs(&mut self) -> &mut tlb::Debt {
        &mut self.tlbs
    }

    pub fn ghcb_msr(&mut self, vmpl: u8) -> &mut u64 {
        &mut self.ghcb_msrs[usize::from(vmpl)]
    }

    /// RDMSR or WRMSR, as far as the processor serves them.
    pub fn access_msr(&mut self, is_write: bool) -> Result<Outcome, event::Fault> {
        let (state, handoff) = (self.vmcb.state_mut(), self.machine.handoff());
        let ghcb_msr = &mut self.ghcb_msrs[usize::from(self.vmpl)];
        match is_write {
            true => msr::write(state, ghcb_msr, &handoff.cpuid),
            false => Ok(msr::read(state, *ghcb_msr, handoff.quirks)),
        }
    }

    pub fn mailbox(&self) -> SpinMutexGuard<'static, Mailbox> {
        self.mailbox.lock()
    }

    pub fn with_apic<T>(&self, action: impl FnOnce(&mut Apic) -> T) -> T {
        action(self.mailbox().apic(self.vmpl))
    }

    pub fn count(&self, counter: Counter) {
        self.tally.add(self.vmpl, counter, 1);
    }

    pub fn count_instructions(&self, count: u64) {
        if self.machine.has(Quirks::METERS_INSTRUCTIONS) {
            self.tally.add(self.vmpl, Counter::Instructions, count);
        }
    }

    /// Ends the VM over something that the current VMPL did.
    pub fn stop(&self, deed: fmt::Arguments<'_>) -> ! {
        let (vmpl, id, rip) = (self.vmpl, self.id, self.state().rip);
        self.machine.end(format_args!("stopped VMPL{vmpl} {deed} (vCPU {id}, RIP {rip:#x})"))
    }

    /// Moves past an instruction that the hypervisor has carried out.
    pub fn skip(&mut self, length: usize) {
        let state = self.state_mut();
        state.rip = state.rip.wrapping_add(length as u64);
        self.control_mut().end_shadow();
        self.count_instructions(1);
    }

    pub fn raise(&mut self, vector: u8, error_code: Option<u32>) {
        self.control_mut().inject(Event::exception(vector, error_code));
    }

    /// What an SNP processor does in place of an exit that the host would need registers for.
    pub fn raise_vc(&mut self, exit_code: u64) {
        self.count(Counter::Vc);
        self.control_mut().inject(Event::NONE);
        self.control_mut().end_shadow();
        let memory = self.memory();
        let delivered = Handler::find(self.state(), memory).and_then(|handler| {
            if handler.needs_tss() {
                self.vmcb.save_segments();
            }
            handler.enter(self.state_mut(), memory, exit_code)
        });
        if let Err(why) = delivered {
            self.stop(format_args!("can't take a #VC with error code {exit_code:#x}: {why}"));
        }
    }

    /// Runs the loaded VMSA until its next exit. `enter` is [`Vmcb::run`], or wraps it.
    pub fn run<T>(&mut self, enter: impl FnOnce(&mut Vmcb) -> T) -> T {
        let (memory, in_firmware) = (self.memory(), self.is_in_firmware());
        self.vmcb.prepare(memory.root(self.vmpl, self.state().has_c_bit()), !in_firmware);
        let result = memory.presence().during(self.id, self.vmpl, || enter(self.vmcb));
        self.count(Counter::EmulatorExit);
        self.control_mut().repeat_interrupted_event();
        result
    }

    /// Whether this is 64-bit code that runs before any kernel. OVMF writes CR4 and CR8 back
    /// unchanged after each exception. Trapping that would take a third of the boot, and no count
    /// that matters depends on it.
    fn is_in_firmware(&mut self) -> bool {
        let (state, seen) = (self.vmcb.state(), &mut self.has_run_kernel[usize::from(self.vmpl)]);
        *seen |= state.rip >> 63 != 0;
        self.vmpl != 0 && state.is_64_bit() && !*seen
    }

    /// Stops running the current VMSA, recording why in it.
    pub fn leave(&mut self, activity: Activity, exit_code: u64) {
        self.activity = activity;
        let Some(vmsa) = self.loaded.take() else { return };
        self.state_mut().guest_exit_code = exit_code;
        self.vmcb.store(vmsa.host);
        if let Some(page) = vmsa.page {
            self.memory().release_vmsa(page);
        }
    }

    pub fn wake(&mut self) {
        self.activity = Activity::Running;
    }

    /// The host runs a VMPL that nobody asked for.
    pub fn force_switch(&mut self, vmpl: u8) {
        self.leave(Activity::Running, exit::INTERRUPT);
        self.vmpl = vmpl;
    }

    /// Honours a request to run another VMPL, unless that has no VMSA.
    pub fn switch_to(&mut self, vmpl: u64) -> bool {
        let known = u8::try_from(vmpl).ok().filter(|&vmpl| self.mailbox().vmsa(vmpl).is_some());
        let Some(vmpl) = known else { return false };
        if let Some(gpa) = self.tlbs.stale() {
            self.stop(format_args!(
                "took away the right to write guest-physical address {gpa:#x}, and ran \
                 VMPL{vmpl} with no full INVLPGB and two TLBSYNCs since: a TLB may still hold \
                 that right"
            ));
        }
        self.leave(Activity::Running, EXIT_VMGEXIT);
        self.vmpl = vmpl;
        true
    }

    /// Loads the current VMPL's VMSA if need be, and says whether the vCPU can run.
    pub fn resume(&mut self, mailbox: &Mailbox) -> bool {
        if self.activity == Activity::Running && self.loaded.is_none() {
            match mailbox.vmsa(self.vmpl) {
                Some(vmsa) => self.load(vmsa),
                None => self.activity = Activity::Parked,
            }
        }
        self.activity == Activity::Running
    }

    fn load(&mut self, vmsa: VmsaPage) {
        self.vmcb.load(vmsa.host, self.intercepts);
        let refuse = |why: &dyn fmt::Display| {
            self.stop(format_args!("can't run from its VMSA at {:#x}: {why}", vmsa.gpa))
        };
        if let Some(page) = vmsa.page {
            self.memory().claim_vmsa(page).unwrap_or_else(|rule| refuse(&rule));
        }
        vmrun::check(self.state(), self.vmpl, vmsa.features).unwrap_or_else(|why| refuse(&why));
        self.vmcb.activate();
        self.loaded = Some(vmsa);
    }
}
