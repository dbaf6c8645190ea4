//! From the launch to the guest's first instruction.

#![expect(unsafe_code, reason = "takes over the boot CPU")]

mod address_space;
mod launch_pages;
mod smp;

use alloc::boxed::Box;
use core::arch::{asm, global_asm};

use nsgx_abi::PAGE;
use nsgx_abi::launch::{self, Firmware, HEAP, MONITOR_FEATURES, Span, Stop};
use nsgx_abi::snp::cpuid::CpuidPage;
use nsgx_abi::snp::vmsa::{Vmsa, features};
use nsgx_abi::snp::{C_BIT, MSR_SEV_STATUS, ghcb};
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
use crate::memory::paging::Table;
use crate::memory::{heap, rmp};

/// SEV and SEV-ES, then the features.
const SEV_STATUS: u64 = 3 | MONITOR_FEATURES << 2;

global_asm!(
    include_str!("stub.s"),
    base = const launch::BASE,
    shared = const launch::SHARED.0,
    c_bit = const C_BIT,
    cr0 = const cpu::CR0,
    efer = const cpu::EFER,
    start = sym first_stage,
);

struct Handover {
    parameters: Parameters,
    root: &'static Table,
    seat: Seat,
    sev_features: u64,
}

/// Runs on the stub's page table and stack, and makes better ones.
///
/// # Safety
///
/// Only the stub may call it.
unsafe extern "C" fn first_stage() -> ! {
    // SAFETY: reading the MSR has no effect, and the host can't intercept it.
    let status = unsafe { Msr::new(MSR_SEV_STATUS).read() };
    // Debug swap only keeps the debug registers in the VMSA, and some hosts always turn it on.
    if status & !(features::DEBUG_SWAP << 2) != SEV_STATUS {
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

    let own = Span { start: HEAP, size: parameters.sizes.end().0 - HEAP.0 };
    required(host.make_private(own));
    // SAFETY: this runs once, and nothing else uses the monitor's range past the shared pages.
    unsafe {
        rmp::validate_own(own);
        heap::init(Span { start: HEAP, size: parameters.sizes.epc().0 - HEAP.0 });
    }

    let root = address_space::build(&parameters);
    // SAFETY: this is the boot CPU, and it loads the root next.
    let seat = unsafe { Seat::new(root, 0) };
    let handover = Handover { parameters, root, sev_features: status >> 2, seat };
    // SAFETY: the new table maps the program and the heap where they were, and the new stack.
    // `cpuid::missing` has seen the features that CR4 turns on. The old stack is never used again.
    unsafe {
        asm!(
            "mov cr3, {root}",
            "mov cr4, {cr4}",
            "mov rsp, {stack}",
            "call {second_stage}",
            root = in(reg) physical(root).0 | C_BIT,
            cr4 = in(reg) cpu::CR4,
            stack = in(reg) handover.seat.stack_top,
            second_stage = sym second_stage,
            in("rdi") Box::into_raw(Box::new(handover)),
            options(noreturn),
        )
    }
}

/// # Safety
///
/// Only the first stage may call it.
unsafe extern "C" fn second_stage(handover: Box<Handover>) -> ! {
    let Handover { parameters, root, seat, sev_features } = *handover;
    let Parameters { cpus, sizes, .. } = parameters;
    let boot_epc = Span { start: sizes.epc(), size: u64::from(sizes.boot_epc_pages) * PAGE };
    // SAFETY: the VMSA is not VMPL0's, and its page is leaked. The boot EPC is validated, and lies
    // past the heap. The first stage has loaded the root, which maps the seat.
    let cpu = unsafe {
        let boot_vmsa = rmp::new_vmsa(&Vmsa::after_reset(GUEST_VMPL, GUEST_FEATURES));
        Cpu::start(seat, OwnPages { boot_epc, boot_vmsa, top_entries: root.top_entries() })
    };
    let monitor = Box::leak(Box::new(assemble(&cpu, parameters)));
    // SAFETY: this is the boot CPU.
    unsafe { smp::start_all(monitor, &cpu, root, cpus, sev_features) };

    let (boot_pages, max_pages) = (sizes.boot_epc_pages, sizes.max_epc_pages);
    log!("{cpus} CPUs; {boot_pages} EPC pages at {:#x}, up to {max_pages}", boot_epc.start.0);
    let vmsa = cpu.own_pages().boot_vmsa;
    log!("starting the guest, whose first VMSA is at {:#x}", vmsa.0);
    required(cpu.host.set_vmsa(ghcb::ap::CREATE_ON_INIT, 0, GUEST_VMPL, vmsa, GUEST_FEATURES));
    crate::serve(monitor, &cpu)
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
    // OSFXSR. The XMM registers are free during ENCLS: a thread is inside only during its ENTER
    // call, which starts with an XRSTOR, and the guest's registers are in its own VMSA.
    let features =
        unsafe { Features::from_cpuid(cpuid::leaf(cpuid, 1).ecx, cpuid::leaf(cpuid, 7).ebx) };
    log!(
        "measuring with {}, paging with {}",
        if features.has_sha() { "SHA-NI" } else { "portable code" },
        if features.has_aes() { "AES-NI" } else { "portable code" }
    );
    firmware.validated.into_iter().for_each(|span| required(cpu.host.make_private(span)));
    let secrets = &mut launch_pages::take_secrets();
    Monitor::new(cpu, Launch { parameters, firmware, cpuid, secrets, features, offers_sgx })
}
