//! Brings up QEMU's CPUs and builds the machine from what the host side handed over.

#![allow(unsafe_code, reason = "start-up")]

use core::arch::{asm, global_asm};
use core::hint::spin_loop;
use core::sync::atomic::{AtomicBool, Ordering};

use nsgx_abi::PAGE;
use nsgx_abi::snp::vmsa::{EFER_SVME, Segment};
use nsgx_snp_model::apic::{MASKED, SOFTWARE_ENABLE, register};
use nsgx_snp_model::cpu::state::{CR0_ET, CR0_PE};
use nsgx_snp_model::cpuid;
use nsgx_snp_model::handoff::{self, Handoff, LaunchPage, MAILBOX, STACK_SIZE};
use nsgx_snp_model::host::Quirks;

use crate::host::{Common, Host};
use crate::machine::Machine;
use crate::meter::Meter;
use crate::qemu::clock::Clock;
use crate::qemu::control::{Intercepts, exit};
use crate::qemu::hardware::{self, TIMER_VECTOR, apic_write, port_write};
use crate::qemu::physical::{Heap, Physical};
use crate::qemu::space::{self, AddressSpace};
use crate::qemu::svm::Vmcb;
use crate::qemu::vectors;
use crate::run::run;
use crate::vcpu::Vcpu;

global_asm!(
    include_str!("boot.s"),
    mailbox = const MAILBOX,
    stack_size = const STACK_SIZE,
    table = const space::TABLE,
    gigabyte = const space::GIGABYTE,
    start = sym start,
    exception = sym exception,
    options(att_syntax),
);

unsafe extern "C" {
    safe static interrupt_entries: [[u8; 16]; 256];
}

/// Where the first CPU leaves the [`World`]'s address for the others, and where they answer.
const WORLD: Physical = Physical(MAILBOX + 8);
const STARTED: Physical = Physical(MAILBOX + 16);
const CODE_SELECTOR: u64 = 0x18;
const HALT_IN_ROM: u64 = 0xffff_ffe0;

/// What the first CPU builds for all.
struct World {
    machine: &'static Machine,
    host: Common,
    meter: Meter,
    intercepts: Intercepts,
    interrupt_table: Physical,
    space: AddressSpace,
    /// For parallel vCPUs: QEMU's first CPU has set the machine up and given up its APIC id.
    first_has_retired: AtomicBool,
}

extern "C" fn exception(vector: u32, frame: &[u64; 2]) -> ! {
    panic!("exception {vector} with {frame:#x?} on the stack");
}

extern "C" fn start(id: u8, handoff: *mut Handoff) -> ! {
    apic_write(register::SPURIOUS, SOFTWARE_ENABLE | 0xff);
    apic_write(register::DIVIDE, 0xb);
    let world = if id == 0 {
        // SAFETY: QEMU loaded the handoff there, and only this CPU looks at it.
        build(unsafe { &mut *handoff })
    } else {
        // SAFETY: the first CPU stored the finished world's address before starting this one.
        let world = unsafe { &*(WORLD.read::<u64>() as *const World) };
        STARTED.atomic().fetch_add(1, Ordering::SeqCst);
        world
    };
    load_tables(world);
    let machine = world.machine;
    let id = if machine.has(Quirks::PARALLEL) { retire_first(world, id) } else { id };
    apic_write(register::LVT_TIMER, TIMER_VECTOR.into());
    let vmcb = Vmcb::new(machine.heap(), world.intercepts);
    if id == 0 {
        world.meter.calibrate(test_qemu(machine, vmcb));
    } else if let Some(baton) = machine.baton() {
        baton.take();
    }
    let vcpu = Vcpu::new(machine, id, vmcb, world.intercepts);
    run(vcpu, Host::new(&world.host), &world.meter)
}

/// Ends the VM on a QEMU that can't run it. Returns how long a run of no guest instruction takes.
fn test_qemu(machine: &Machine, vmcb: &mut Vmcb) -> u64 {
    // An unpaged guest with nothing mapped. Old QEMUs let it reach a HLT in the ROM.
    let state = vmcb.state_mut();
    state.cs = Segment::new(8, 0xc9b, u32::MAX);
    (state.cr0, state.efer, state.rflags, state.rip) = (CR0_PE | CR0_ET, EFER_SVME, 2, HALT_IN_ROM);
    vmcb.prepare(machine.heap().pages(1), false);
    let overhead = vmcb.timed_run();
    if vmcb.control().exit_code() != exit::NESTED_FAULT {
        machine.end(format_args!(
            "stopped this QEMU skips nested paging for a guest without paging; \
             install QEMU 7.2.15 or later"
        ));
    }
    if vectors::qemu_skips_xsavec() {
        machine.end(format_args!(
            "stopped this QEMU skips the XSAVEC instruction, so programs would crash; \
             install a later release, such as 10.0.13"
        ));
    }
    overhead
}

/// Has the first CPU and the spare change APIC ids, and stops the first. Returns this CPU's id.
fn retire_first(world: &World, id: u8) -> u8 {
    let spare = world.machine.handoff().cpus;
    if id == 0 {
        apic_write(register::ID, spare << 24);
        world.first_has_retired.store(true, Ordering::SeqCst);
        hardware::park();
    }
    if u32::from(id) != spare {
        return id;
    }
    while !world.first_has_retired.load(Ordering::SeqCst) {
        spin_loop();
    }
    apic_write(register::ID, 0);
    0
}

fn build(handoff: &'static mut Handoff) -> &'static World {
    assert!(handoff.version == handoff::VERSION, "emulator.bin is from another version; run make");
    cpuid::restrict(&mut handoff.cpuid, hardware::cpuid);
    apic_write(register::LVT_TIMER, MASKED);
    let clock = Clock::calibrate();
    cpuid::set_tsc_frequency(&mut handoff.cpuid, clock.tsc_kilohertz());
    let handoff = &*handoff;
    let size = handoff::heap_size(&handoff.regions, handoff.cpus);
    // SAFETY: the host side set this part of QEMU's fresh RAM aside for the heap.
    let heap = unsafe { Heap::new(handoff.heap, size) }.leak();
    let machine = &*heap.keep(Machine::new(handoff, heap, clock));
    let space = AddressSpace::new(heap);
    let world = &*heap.keep(World {
        machine,
        host: Common::new(handoff, heap, space),
        meter: Meter::default(),
        intercepts: Intercepts::new(heap),
        interrupt_table: interrupt_table(heap),
        space,
        first_has_retired: AtomicBool::new(false),
    });

    WORLD.write(&raw const *world as u64);
    // INIT, then start at the ROM's last page, to all other CPUs.
    apic_write(register::ICR, 0xc_4500);
    apic_write(register::ICR, 0xc_46ff);
    let others = handoff.cpus - 1 + u32::from(handoff.quirks.has(Quirks::PARALLEL));
    while STARTED.atomic().load(Ordering::SeqCst) < u64::from(others) {
        spin_loop();
    }
    Physical(MAILBOX).zero(PAGE);
    expose_legacy_ram();

    let first = (&raw const *handoff).wrapping_add(1).cast::<LaunchPage>();
    // SAFETY: that many pages follow the handoff, and nothing writes to them.
    for page in unsafe { core::slice::from_raw_parts(first, handoff.pages as usize) } {
        machine.launch(page);
    }
    world
}

/// Makes 640 KiB to 1 MiB plain RAM, as it is in an SNP VM, by the host bridge's PAM and SMRAM.
fn expose_legacy_ram() {
    for (offset, value) in [(0x90, 0x3333_3330), (0x94, 0x0033_3333), (0x9c, 0x0000_4a00)] {
        port_write(0xcf8, 4, 0x8000_0000 | offset);
        port_write(0xcfc, 4, value);
    }
}

fn interrupt_table(heap: &Heap) -> Physical {
    let table = heap.pages(1);
    for (vector, entry) in (0..).zip(&interrupt_entries) {
        let address = entry.as_ptr() as u64;
        let gate = address & 0xffff | CODE_SELECTOR << 16 | 0x8e << 40 | (address >> 16) << 48;
        table.add(vector * 16).write_bytes(&[gate, address >> 32]);
    }
    table
}

fn load_tables(world: &World) {
    let pointer = u128::from(world.interrupt_table.0) << 16 | 0xfff;
    // SAFETY: both tables are complete, and the page tables map what the ROM's do.
    unsafe {
        asm!("lidt [{}]", "mov cr3, {}", in(reg) &raw const pointer, in(reg) world.space.root().0);
    }
}
