//! Starts the other CPUs at VMPL0.

#![expect(unsafe_code, reason = "says where a CPU starts")]

use alloc::boxed::Box;
use core::sync::atomic::{AtomicU32, Ordering};

use nsgx_abi::snp::vmsa::{Segment, Vmsa};
use nsgx_abi::snp::{C_BIT, ghcb};
use nsgx_core::OwnPages;
use spin::Mutex;

use crate::Monitor;
use crate::cpu::{self, Cpu, Seat};
use crate::host::required;
use crate::layout::physical;
use crate::memory::rmp;

const EFER_LMA: u64 = 1 << 10;

static RUNNING: AtomicU32 = AtomicU32::new(1);

struct Ticket {
    monitor: &'static Monitor,
    own_pages: OwnPages,
    seat: Mutex<Option<Seat>>,
}

/// A second call is a panic, since each seat exists once.
pub fn start_all(monitor: &'static Monitor, cpu: &Cpu, cpus: u32) {
    let features = super::sev_status() >> 2;
    for number in 1..cpus {
        let seat = Seat::new(cpu.root(), number);
        // As after a call.
        let rsp = seat.stack_top() - 8;
        let ticket: &Ticket = Box::leak(Box::new(Ticket {
            monitor,
            own_pages: cpu.own_pages(),
            seat: Mutex::new(Some(seat)),
        }));
        let vmsa = Vmsa {
            cs: Segment::new(cpu::KERNEL_CODE, 0xa9b, u32::MAX),
            ss: Segment::new(cpu::KERNEL_DATA, 0xc93, u32::MAX),
            idtr: Segment::default(),
            cr0: cpu::CR0,
            cr3: physical(cpu.root()).0 | C_BIT,
            cr4: cpu::CR4,
            efer: cpu::EFER | EFER_LMA,
            rip: start as *const () as u64,
            rsp,
            rdi: core::ptr::from_ref(ticket) as u64,
            ..Vmsa::after_reset(0, features)
        };
        // SAFETY: it calls `start` as the ABI asks, in the state that the boot CPU is in.
        let vmsa = unsafe { rmp::new_vmsa(&vmsa) };
        log!("CPU {number} has its VMPL0 VMSA at {:#x}", vmsa.0);
        required(cpu.host.set_vmsa(ghcb::ap::CREATE, number, 0, vmsa, features));
        while RUNNING.load(Ordering::Acquire) <= number {
            core::hint::spin_loop();
        }
    }
}

/// # Safety
///
/// Only a VMSA of [`start_all`] may lead here.
unsafe extern "C" fn start(ticket: &'static Ticket) -> ! {
    let seat = ticket.seat.lock().take();
    let seat = seat.expect("a VMSA starts once");
    // SAFETY: the VMSA has the seat's page table, and the pages are the boot CPU's.
    let cpu = unsafe { Cpu::start(seat, ticket.own_pages) };
    RUNNING.fetch_add(1, Ordering::Release);
    crate::serve(ticket.monitor, &cpu)
}
