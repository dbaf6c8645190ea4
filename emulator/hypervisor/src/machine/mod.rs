//! What the vCPUs share, and how the VM ends.

mod baton;
mod mailbox;
mod memory;
mod nested;
mod presence;
mod regions;

use core::fmt::{self, Write};
use core::hint::spin_loop;
use core::sync::atomic::{AtomicBool, Ordering};

use nsgx_abi::snp::vmsa::LAUNCH_ADDRESS;
use nsgx_snp_model::counters::{Tally, Totals};
use nsgx_snp_model::handoff::{Handoff, LaunchPage};
use nsgx_snp_model::host::Quirks;
use spin::mutex::SpinMutex;

pub use self::baton::{Baton, Why};
pub use self::mailbox::{Mailbox, VmsaPage};
pub use self::memory::Memory;
pub use self::regions::Place;
use crate::qemu::clock::Clock;
use crate::qemu::hardware::{self, Log};
use crate::qemu::physical::Heap;

pub struct Machine {
    handoff: &'static Handoff,
    heap: &'static Heap,
    clock: Clock,
    memory: Memory,
    mailboxes: &'static [SpinMutex<Mailbox>],
    tallies: &'static [Tally],
    baton: Option<Baton>,
    ended: AtomicBool,
}

impl Machine {
    pub fn new(handoff: &'static Handoff, heap: &'static Heap, clock: Clock) -> Self {
        let (cpus, host) = (handoff.cpus as usize, heap.pages(1));
        host.write_bytes(&handoff.vmsa);
        let features = handoff.vmsa.sev_features;
        let first = VmsaPage { gpa: LAUNCH_ADDRESS, host, page: None, features };
        let mailbox = |id| SpinMutex::new(Mailbox::new(id as u8, (id == 0).then_some(first)));
        let takes_turns = cpus > 1 && handoff.quirks.has(Quirks::METERS_INSTRUCTIONS);
        Self {
            handoff,
            heap,
            clock,
            memory: Memory::new(handoff, heap),
            mailboxes: heap.filled(cpus, mailbox),
            tallies: heap.filled(cpus, |_| Tally::default()),
            baton: takes_turns.then(|| Baton::new(heap, clock, cpus)),
            ended: AtomicBool::new(false),
        }
    }

    /// Puts a page of the image in place, before the first vCPU runs.
    pub fn launch(&self, page: &LaunchPage) {
        let place = self.memory.launch(page, &self.handoff.cpuid);
        if page.kind == LaunchPage::VMSA {
            let vmsa = VmsaPage::at(place, self.handoff.vmsa.sev_features);
            self.mailboxes[0].lock().set_vmsa(0, Some(vmsa));
        }
    }

    pub fn handoff(&self) -> &'static Handoff {
        self.handoff
    }

    pub fn has(&self, quirk: Quirks) -> bool {
        self.handoff.quirks.has(quirk)
    }

    pub fn heap(&self) -> &'static Heap {
        self.heap
    }

    pub fn clock(&self) -> Clock {
        self.clock
    }

    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// By the vCPU's id. A mailbox's lock comes before the memory's.
    pub fn mailboxes(&self) -> &'static [SpinMutex<Mailbox>] {
        self.mailboxes
    }

    /// There is one only while instructions are metered on several vCPUs.
    pub fn baton(&self) -> Option<&Baton> {
        self.baton.as_ref()
    }

    /// Has another vCPU look at its mailbox.
    pub fn kick(&self, id: u8) {
        hardware::kick(id);
        if let Some(baton) = &self.baton {
            baton.want_for(id);
        }
    }

    /// One turn of a loop in which vCPU `id` waits for another. It must hold no lock.
    pub fn relax(&self, id: u8) {
        if !self.baton().is_some_and(|baton| baton.pass(id, Why::Spins)) {
            spin_loop();
        }
    }

    pub fn tally(&self, id: u8) -> &'static Tally {
        &self.tallies[usize::from(id)]
    }

    pub fn totals(&self) -> Totals<'static> {
        Totals(self.tallies)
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
        let _ = writeln!(Log, "{}{ending}", self.totals());
    }
}
