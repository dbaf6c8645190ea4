//! Which CPUs are in a guest, and so may hold its translations.

use core::hint::spin_loop;
use core::sync::atomic::{AtomicU64, Ordering, fence};

use crate::qemu::hardware;
use crate::qemu::physical::Heap;

/// A count of entries, above a byte that is 1 << VMPL in the guest and 0 outside.
#[repr(align(64))]
#[derive(Default)]
struct Stay(AtomicU64);

pub struct Presence(&'static [Stay]);

impl Presence {
    pub fn new(heap: &Heap, cpus: usize) -> Self {
        Self(heap.filled(cpus, |_| Stay::default()))
    }

    /// Only the CPU `id` may call this, and `run` is its one stay in the guest.
    pub fn during<T>(&self, id: u8, vmpl: u8, run: impl FnOnce() -> T) -> T {
        let Stay(stay) = &self.0[usize::from(id)];
        let outside = stay.load(Ordering::Relaxed) + (1 << 8);
        stay.store(outside | 1 << vmpl, Ordering::SeqCst);
        let result = run();
        stay.store(outside, Ordering::Release);
        result
    }

    /// Returns once no CPU holds translations from before now for the VMPLs in the mask. QEMU
    /// flushes its TLB at each VMRUN, so each CPU need only leave its guest.
    pub fn shoot_down(&self, vmpls: u8) {
        if vmpls == 0 {
            return;
        }
        fence(Ordering::SeqCst);
        for (id, Stay(stay)) in (0..).zip(self.0) {
            let entry = stay.load(Ordering::SeqCst);
            if entry as u8 & vmpls != 0 {
                hardware::kick(id);
                while stay.load(Ordering::SeqCst) == entry {
                    spin_loop();
                }
            }
        }
    }
}
