//! From the launch to the guest's first instruction.

#![expect(unsafe_code, reason = "takes over the boot CPU")]

mod address_space;
mod launch_pages;
mod smp;

use alloc::boxed::Box;
use core::arch::global_asm;

use nsgx_abi::launch::{self, Firmware, MONITOR_FEATURES, Span, Stop};
use nsgx_abi::snp::cpuid::CpuidPage;
use nsgx_abi::snp::vmsa::{Vmsa, features};
use nsgx_abi::snp::{C_BIT, MSR_SEV_STATUS, ghcb};
use nsgx_abi::{PAGE, paging};
use nsgx_core::launch::{Launch, Parameters, cpuid};
use nsgx_core::{GUEST_FEATURES, GUEST_VMPL, OwnPages};
use nsgx_sgx::Features;
use x86_64::registers::model_specific::Msr;

use self::launch_pages::read;
use crate::Monitor;
use crate::console::stop;
use crate::cpu::{self, Cpu, Seat};
use crate::host::{self, Host, SharedPage, required};
use crate::layout::physical;
use crate::memory::paging::{TABLE, Table};
use crate::memory::rmp;

/// SEV and SEV-ES, then the features.
const SEV_STATUS: u64 = 3 | MONITOR_FEATURES << 2;

global_asm!(
    include_str!("stub.s"),
    base = const launch::BASE,
    shared = const launch::SHARED.0,
    c_bit = const C_BIT,
    table = const TABLE, large = const TABLE & !C_BIT | paging::DIRTY | paging::LARGE,
    cr0 = const cpu::CR0,
    cr4 = const cpu::CR4,
    efer = const cpu::EFER,
    start = sym first_stage,
    second_stage = sym second_stage,
);

struct Handover {
    parameters: Parameters,
    root: &'static Table,
    seat: Seat,
}

#[expect(improper_ctypes, reason = "the assembly only passes the box on")]
unsafe extern "C" {
    fn leave_stub(handover: Box<Handover>, root: u64, stack: u64) -> !;
}

/// Runs on the stub's page table and stack, and leaves them for better ones.
///
/// # Safety
///
/// Only the stub may call it.
unsafe extern "C" fn first_stage() -> ! {
    let handover = prepare();
    let (root, stack) = (physical(handover.root).0 | C_BIT, handover.seat.stack_top());
    // SAFETY: the new table maps the program and the heap where they were, and the new stack.
    // `cpuid::missing` has seen the features that CR4 turns on. The old stack is never used again.
    unsafe { leave_stub(Box::new(handover), root, stack) }
}

fn sev_status() -> u64 {
    // SAFETY: reading the MSR has no effect, and the host can't intercept it.
    unsafe { Msr::new(MSR_SEV_STATUS).read() }
}

/// Checks the host and the launch, and makes the heap and the monitor's page table.
fn prepare() -> Handover {
    // Debug swap only keeps the debug registers in the VMSA, and some hosts always turn it on.
    if sev_status() & !(features::DEBUG_SWAP << 2) != SEV_STATUS {
        host::terminate(Stop::SevStatus);
    }
    host::check_version();
    let parameters =
        Parameters::check(read(launch::CPU_COUNT), read(launch::SIZES), &read(launch::MEMORY_MAP))
            .unwrap_or_else(|| host::terminate(Stop::Parameters));
    SharedPage::all(parameters.cpus).for_each(host::share);
    let host = Host::connect(0);
    log!("setting up");
    if let Some(name) = cpuid::missing(&read(launch::CPUID)) {
        log!("the processor must have {name}");
        stop(Stop::CpuFeatures);
    }

    rmp::claim_own(&host, &parameters.sizes);
    let root = address_space::build(&parameters);
    Handover { parameters, root, seat: Seat::new(root, 0) }
}

/// # Safety
///
/// Only `leave_stub` may call it.
unsafe extern "C" fn second_stage(handover: Box<Handover>) -> ! {
    let Handover { parameters, seat, .. } = *handover;
    let sizes = parameters.sizes;
    let boot_epc = Span { start: sizes.epc(), size: u64::from(sizes.boot_epc_pages) * PAGE };
    // SAFETY: the VMSA is not VMPL0's.
    let boot_vmsa = unsafe { rmp::new_vmsa(&Vmsa::after_reset(GUEST_VMPL, GUEST_FEATURES)) };
    // SAFETY: its page is leaked. The boot EPC is validated, and lies past the heap. The first
    // stage has loaded the seat's root.
    let cpu = unsafe { Cpu::start(seat, OwnPages { boot_epc, boot_vmsa }) };
    start_guest(&cpu, parameters)
}

fn start_guest(cpu: &Cpu, parameters: Parameters) -> ! {
    let monitor = Box::leak(Box::new(assemble(cpu, parameters)));
    let Parameters { cpus, sizes, .. } = parameters;
    smp::start_all(monitor, cpu, cpus);

    let (boot_pages, max_pages) = (sizes.boot_epc_pages, sizes.max_epc_pages);
    log!("{cpus} CPUs; {boot_pages} EPC pages at {:#x}, up to {max_pages}", sizes.epc().0);
    let vmsa = cpu.own_pages().boot_vmsa;
    log!("starting the guest, whose first VMSA is at {:#x}", vmsa.0);
    required(cpu.host.set_vmsa(ghcb::ap::CREATE_ON_INIT, 0, GUEST_VMPL, vmsa, GUEST_FEATURES));
    crate::serve(monitor, cpu)
}

/// Builds the monitor's state, and the guest's first pages.
#[inline(never)]
fn assemble(cpu: &Cpu, parameters: Parameters) -> Monitor {
    let firmware: &Firmware = &read(launch::FIRMWARE);
    let cpuid: &CpuidPage = &read(launch::CPUID);
    let offers_sgx = cpu.apic.has_timer() || firmware.options & launch::ALLOW_NO_TIMER != 0;
    match (cpu.apic.has_timer(), offers_sgx) {
        (true, _) => {}
        (false, true) => log!("the host gives VMPL0 no timer: an enclave can hang its vCPU"),
        (false, false) => log!(
            "the host gives VMPL0 no timer, so enclaves are off; see `nsgx image --allow-no-timer`"
        ),
    }
    // SAFETY: the PSP refuses a page that shows a feature which the CPU lacks, and `cpu::CR4` has
    // OSFXSR.
    let features =
        unsafe { Features::from_cpuid(cpuid::leaf(cpuid, 1).ecx, cpuid::leaf(cpuid, 7).ebx) };
    log!(
        "measuring with {}, paging with {}",
        if features.has_sha() { "SHA-NI" } else { "portable code" },
        if features.has_aes() { "AES-NI" } else { "portable code" }
    );
    firmware.validated.into_iter().for_each(|span| required(cpu.host.make_private(span)));
    let secrets = &mut launch_pages::take_secrets();
    let log = crate::console::line;
    Monitor::new(cpu, Launch { parameters, firmware, cpuid, secrets, features, offers_sgx, log })
}
