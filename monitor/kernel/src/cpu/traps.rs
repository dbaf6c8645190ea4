//! A CPU's descriptor tables, and running ring 3 until it traps.

#![expect(unsafe_code, reason = "descriptor tables and the switch to ring 3")]

use alloc::boxed::Box;
use core::arch::{asm, global_asm};
use core::mem::offset_of;

use nsgx_abi::address::{Gpa, Gva};
use nsgx_abi::call::Registers;
use nsgx_abi::launch::Stop;
use nsgx_abi::snp::C_BIT;
use nsgx_abi::{PAGE, vector};
use nsgx_sgx::Trap;
use x86_64::VirtAddr;
use x86_64::instructions::tables::{lgdt, lidt, load_tss};
use x86_64::registers::control::Cr2;
use x86_64::structures::DescriptorTablePointer;
use x86_64::structures::gdt::{DescriptorFlags, SegmentSelector};
use x86_64::structures::tss::TaskStateSegment;

use crate::console::stop;
use crate::host::SharedPage;
use crate::layout::{ENTRY_AREAS, physical};
use crate::memory::paging::{DATA, SHARED, Table};

pub const KERNEL_CODE: u16 = 0x08;
pub const KERNEL_DATA: u16 = 0x10;
const USER_DATA: u16 = 0x1b;
/// The only code segment that ring 3 can load, so it can't reach 32-bit mode.
const USER_CODE: u16 = 0x23;
const TSS: u16 = 0x28;

/// In a page fault's error code.
const USER_ACCESS: u64 = 1 << 2;

/// The flags that ring 3 may have: status, TF, DF, NT, RF, AC and ID. IOPL is always 0.
const USER_FLAGS: u64 = 0x25_4dd5;
/// IF, and the bit that is always set.
const FIXED_FLAGS: u64 = 0x202;

/// For VERW, which clears buffers only with an operand in memory.
static SELECTOR: u16 = KERNEL_DATA;

/// Clears what the next code on this core could sample of the last (TSA, AMD-SB-7029). The host
/// picks the family that CPUID shows, so this is done on all.
#[inline(always)]
pub fn clear_buffers() {
    // SAFETY: VERW changes only ZF.
    unsafe { asm!("verw word ptr [{}]", sym SELECTOR, options(nostack, readonly)) }
}

global_asm!(
    include_str!("entry.s"),
    kernel_root = const offset_of!(EntryPage, kernel_root),
    kernel_stack = const offset_of!(EntryPage, kernel_stack),
    user_code = const USER_CODE,
    user_data = const USER_DATA,
    df = const vector::DF, mc = const vector::MC, hv = const vector::HV, vc = const vector::VC,
    selector = sym SELECTOR,
    fatal = sym fatal,
);

#[repr(C)]
pub struct RawTrap {
    vector: u64,
    error_code: u64,
}

impl RawTrap {
    /// Nothing, if it was only the doorbell.
    #[inline(always)]
    pub fn decode(mut self) -> Option<Trap> {
        // No shadow entry can cure a fault in a supervisor access that ring 3 has caused.
        if self.vector == vector::PF.into() && self.error_code & USER_ACCESS == 0 {
            core::hint::cold_path();
            self = Self { vector: vector::GP.into(), error_code: 0 };
        }
        (self.vector != vector::HV.into()).then(|| Trap::Exception {
            vector: self.vector.to_le_bytes()[0],
            error_code: self.error_code,
            address: Gva(Cr2::read_raw()),
        })
    }
}

unsafe extern "C" {
    fn run_user(registers: &mut Registers, root: u64, entry_page: u64) -> RawTrap;
    safe static trap_handlers: u8;
}

extern "C" fn fatal(vector: u64, error_code: u64, rip: u64) -> ! {
    log!("exception {vector}, error code {error_code:#x}, at {rip:#x}");
    stop(Stop::Exception)
}

/// What the processor and `entry.s` read on a trap.
#[repr(C, align(4096))]
struct EntryPage {
    kernel_root: u64,
    kernel_stack: u64,
    gdt: [u64; 7],
    idt: [[u64; 2]; 32],
    tss: TaskStateSegment,
}

/// A CPU's entry stack, [`EntryPage`], doorbell and #DF stack, named by the address of the second.
#[derive(Clone, Copy)]
pub struct EntryArea(u64);

impl EntryArea {
    /// Builds and maps the area of one CPU. Both stacks have an unmapped page below them.
    #[expect(clippy::arithmetic_side_effects, reason = "only at boot")]
    pub fn new(root: &'static Table, cpu: u32) -> Self {
        let address = ENTRY_AREAS + (u64::from(cpu) * 16 + 2) * PAGE;
        let mut tss = TaskStateSegment::new();
        tss.privilege_stack_table[0] = VirtAddr::new(address);
        tss.interrupt_stack_table[0] = VirtAddr::new(address + 7 * PAGE);

        let [tss_low, tss_high] = tss_descriptor(address + offset_of!(EntryPage, tss) as u64);
        let page = Box::leak(Box::new(EntryPage {
            kernel_root: physical(root).0 | C_BIT,
            kernel_stack: 0,
            gdt: [
                0,
                DescriptorFlags::KERNEL_CODE64.bits(),
                DescriptorFlags::KERNEL_DATA.bits(),
                DescriptorFlags::USER_DATA.bits(),
                DescriptorFlags::USER_CODE64.bits(),
                tss_low,
                tss_high,
            ],
            idt: core::array::from_fn(|vector| gate(vector as u64)),
            tss,
        }));
        root.map_stack(address, 1);
        root.map_stack(address + 7 * PAGE, 2);
        // SAFETY: both pages are this area's alone, and this is the layout that `entry.s` expects.
        unsafe {
            root.map(0, address, physical(page), DATA);
            root.map(0, address + PAGE, SharedPage::doorbell(cpu).address(), SHARED);
        }
        Self(address)
    }

    /// Makes this CPU use the area.
    ///
    /// # Safety
    ///
    /// No other CPU may use it, and the page table that maps it must be loaded.
    pub unsafe fn load(self) {
        let table = |offset: usize, limit| DescriptorTablePointer {
            base: VirtAddr::new(self.0.wrapping_add(offset as u64)),
            limit,
        };
        // SAFETY: the tables are as `new` built them, and agree with the selectors in use.
        unsafe {
            lgdt(&table(offset_of!(EntryPage, gdt), 7 * 8 - 1));
            load_tss(SegmentSelector(TSS));
            lidt(&table(offset_of!(EntryPage, idt), 32 * 16 - 1));
        }
    }

    /// Runs ring 3 under the page table `root`.
    ///
    /// # Safety
    ///
    /// The area must be this CPU's. `root` must map the monitor's two top slots, and give ring 3
    /// nothing that Rust code relies on.
    pub unsafe fn run(self, registers: &mut Registers, root: Gpa) -> RawTrap {
        registers.rflags = registers.rflags & USER_FLAGS | FIXED_FLAGS;
        // SAFETY: by the caller's promises, the next trap returns here with all state restored.
        unsafe { run_user(registers, root.0 | C_BIT, self.0) }
    }
}

/// An interrupt gate of DPL 0, so that every INT instruction in an enclave faults.
#[expect(clippy::arithmetic_side_effects, reason = "only at boot")]
fn gate(vector: u64) -> [u64; 2] {
    const INTERRUPT_GATE: u64 = 0x8e << 40;
    let handler = (&raw const trap_handlers) as u64 + 16 * vector;
    let stack = u64::from([vector::DF, vector::MC].map(u64::from).contains(&vector)) << 32;
    let offset = handler & 0xffff | (handler >> 16 & 0xffff) << 48;
    [offset | u64::from(KERNEL_CODE) << 16 | stack | INTERRUPT_GATE, handler >> 32]
}

/// The limit leaves out the I/O permission map, so ring 3 has no port.
fn tss_descriptor(base: u64) -> [u64; 2] {
    const AVAILABLE_TSS: u64 = 0x89 << 40;
    let limit = const { size_of::<TaskStateSegment>() as u64 - 1 };
    [limit | (base & 0xff_ffff) << 16 | AVAILABLE_TSS | (base >> 24 & 0xff) << 56, base >> 32]
}
