//! The right to run, which the vCPUs pass round while instructions are metered on several.
//!
//! QEMU counts the instructions of all its CPUs on one clock, and changes between them when it
//! likes. So all but the baton's holder sleep, with every interrupt masked but the one that passes
//! it. Whatever the clock shows between an entry and an exit is then that guest's own.

use core::hint::spin_loop;
use core::ops::Range;
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use crate::qemu::clock::{Clock, scattered};
use crate::qemu::hardware;
use crate::qemu::physical::Heap;

/// In nanoseconds, which are instructions: how long a vCPU may keep the baton from one that wants it.
const TURN: Range<u64> = 10_000..30_000;
/// A vCPU without the baton can't hear its devices, so even an idle one wants it this often.
const POLL: u64 = 1_000_000;

/// Why its holder passes the baton.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Why {
    TurnIsOver,
    Spins,
    Idles { until: Option<u64> },
}

#[derive(Default)]
struct Place {
    /// From when its vCPU wants the baton.
    wanted_from: AtomicU64,
    /// It gave the baton up in a spin loop.
    spins: AtomicBool,
}

pub struct Baton {
    clock: Clock,
    places: &'static [Place],
    /// Until when the holder may keep it.
    until: AtomicU64,
}

impl Baton {
    /// vCPU 0 has it.
    pub fn new(heap: &Heap, clock: Clock, cpus: usize) -> Self {
        Self { clock, places: heap.filled(cpus, |_| Place::default()), until: AtomicU64::default() }
    }

    /// Sleeps until this CPU is given the baton.
    pub fn take(&self) {
        hardware::mask_all_but_baton(true);
        self.sleep();
    }

    fn sleep(&self) {
        hardware::await_baton();
        // QEMU may have left the last holder just short of its HLT. This lets it get there.
        spin_loop();
        hardware::mask_all_but_baton(false);
    }

    /// The vCPU has been sent an interrupt.
    pub fn want_for(&self, id: u8) {
        self.places[usize::from(id)].wanted_from.fetch_min(self.clock.now(), SeqCst);
    }

    /// Of the others that suit, the one that wants the baton first: from when, and its id.
    fn first(&self, holder: u8, suits: impl Fn(&Place) -> bool) -> Option<(u64, u8)> {
        let others =
            self.places.iter().zip(0..).filter(|&(place, id)| id != holder && suits(place));
        others.map(|(place, id)| (place.wanted_from.load(SeqCst), id)).min()
    }

    /// When the first of the others wants it.
    pub fn next_wanted(&self, holder: u8) -> u64 {
        self.first(holder, |_| true).map_or(u64::MAX, |(from, _)| from)
    }

    /// When a holder that has work must pass it on.
    pub fn end_of_turn(&self, holder: u8) -> u64 {
        self.next_wanted(holder).max(self.until.load(SeqCst))
    }

    /// Lets the vCPU that has waited longest have a turn. Returns once the baton is back, and says
    /// whether any wanted it. The holder must hold no lock.
    pub fn pass(&self, holder: u8, why: Why) -> bool {
        let now = self.clock.now();
        let Some((_, longest)) = self.first(holder, |_| true).filter(|&(from, _)| from <= now)
        else {
            return false;
        };
        // Two that spin for each other share a turn. Or a third's whole turn would fall into each
        // hand-over but into few round trips, and the driver would find that hand-overs don't pay.
        let shares = why == Why::Spins && now < self.until.load(SeqCst);
        let partner = self.first(holder, |place| shares && place.spins.load(SeqCst));
        let next = partner.map_or(longest, |(_, id)| id);
        if next == longest {
            self.until.store(scattered(now, TURN), SeqCst);
        }
        let wanted_from = match why {
            Why::Idles { until } => until.unwrap_or(u64::MAX).min(now + POLL),
            Why::Spins | Why::TurnIsOver => now,
        };
        let place = &self.places[usize::from(holder)];
        place.wanted_from.store(wanted_from, SeqCst);
        place.spins.store(why == Why::Spins, SeqCst);
        hardware::mask_all_but_baton(true);
        hardware::send_baton(next);
        self.sleep();
        true
    }
}
