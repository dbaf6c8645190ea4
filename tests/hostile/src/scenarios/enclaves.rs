//! What a hostile enclave can try by itself.

use core::fmt::Write;
use core::mem::offset_of;

use nsgx_abi::PAGE;
use nsgx_abi::call::{Thread, exit};
use nsgx_abi::sgx::GprSgx;
use nsgx_abi::vector::{GP, PF, UD};

use crate::enclave::{self, DATA, Enclave, OPEN, OUTSIDE, SSA};
use crate::host::Console;
use crate::machine::{read, write};
use crate::monitor::page;

macro_rules! cases {
    ($($vector:ident: $($line:literal),+;)*) => { [$(($vector, concat!($($line, "; "),+), code!($($line),+))),*] };
}

fn outcome(thread: Thread) -> (u32, u8) {
    (thread.exit.reason, thread.exit.vector.try_into().expect("a vector"))
}

/// RDI is the data page, and RSI a page of the application's.
pub fn illegal_instructions_fault() {
    let cases = cases! {
        GP: "hlt"; GP: "cli"; GP: "mov rax, cr3"; GP: "mov cr4, rax"; GP: "mov rax, dr7";
        GP: "mov ecx, 0xc0010130", "rdmsr"; GP: "mov ecx, 0xc0010130", "wrmsr";
        GP: "lgdt [rdi]"; GP: "lidt [rdi]"; GP: "invlpg [rdi]"; GP: "swapgs"; GP: "wbinvd";
        GP: "mov eax, 3", "xor ecx, ecx", "xsetbv";
        GP: "pvalidate"; GP: "rmpadjust"; UD: "vmmcall"; GP: "vmrun rax"; UD: "encls";
        UD: "cpuid"; UD: "rdpmc"; UD: "in al, 0x70"; UD: "out 0x70, al"; UD: "insb";
        UD: "sgdt [rdi]"; UD: "sidt [rdi]"; UD: "sldt eax"; UD: "str eax";
        UD: "syscall"; UD: "sysenter"; UD: "int 0x80"; UD: "int 28"; UD: "int 29"; UD: "int3"; UD: ".byte 0xf1";
        UD: "mov eax, 0x10", "mov ss, eax";
        UD: "push 0x08", "push rax", "retfq";
        UD: "push 0x1b", "push rsp", "push 0x3202", "push 0x08", "push rax", "iretq";
        // Where Linux has its 32-bit code segment, and the TSS.
        UD: "mov dword ptr [rdi + 4], 0x33", ".byte 0xff, 0x2f";
        UD: "mov dword ptr [rdi + 4], 0x2b", ".byte 0xff, 0x1f";
        // MOV SS puts off a single step until the next instruction has trapped.
        UD: "mov eax, ss", "pushfq", "or dword ptr [rsp], 0x100", "popfq", "mov ss, eax", "int3";
        GP: "movabs rax, 0x800000000000", "mov rax, [rax]";
        GP: "movabs rax, 0x800000000000", "jmp rax";
        GP: "movabs rbx, 0x800000000000", "mov eax, 4", "enclu";
        GP: "mov eax, 2", "enclu";
        GP: "jmp rsi";
        GP: "mov rax, -0x7fff0000", "jmp rax";
        PF: "jmp rdi";
        PF: "mov byte ptr [rip], 0";
        PF: "mov rax, [rbx]";
        PF: "mov rsp, -0x7fff0000", "push rax";
    };
    let outside = page();
    let wrong = cases.into_iter().filter(|(vector, text, code)| {
        let enclave = Enclave::new(code);
        enclave.map(OUTSIDE, outside | OPEN);
        let found = outcome(enclave.call(DATA, OUTSIDE));
        found != (exit::EXCEPTION, *vector) && writeln!(Console, "{text}gave {found:?}").is_ok()
    });
    assert_eq!(wrong.count(), 0);
}

pub fn odd_flags_and_vmgexit_do_no_harm() {
    const AC_NT_DF: u64 = 0x4_4400;
    const IOPL_IF_TF: u64 = 0x3300;
    // It sets all of them, and then takes page faults and leaves with a stack that is not there.
    let enclave = Enclave::new(code!(
        "push 0x47500",
        "popfq",
        "rep vmmcall",
        "mov [rdi], rsi",
        "pushfq",
        "pop rdx",
        "movabs rsp, 0x8000000000000001",
        "xor eax, eax",
        "mov fs, eax",
    ));
    for round in 1..=3 {
        let page = page();
        enclave.map(OUTSIDE + round * PAGE, page | OPEN);
        let back = enclave.call(OUTSIDE + round * PAGE, round);
        assert_eq!((back.exit.reason, read(page)), (exit::EEXIT, round));
        assert_eq!(back.registers.rdx & (AC_NT_DF | IOPL_IF_TF), AC_NT_DF | 0x200);
        assert_eq!(back.registers.rflags & IOPL_IF_TF, 0x200);
    }
}

/// The first thread stops at a page fault. The second stores RSI at RDI, in the first one's SSA.
pub fn a_corrupt_ssa_is_refused_or_tamed() {
    let resume_with = |offset: usize, value: u64| {
        let enclave = Enclave::new(code!("mov [rdi], rsi", "pushfq", "pop rdx"));
        let stopped = enclave.call(OUTSIDE, 0);
        assert_eq!(outcome(stopped), (exit::EXCEPTION, PF));
        enclave.map(OUTSIDE, page() | OPEN);
        assert_eq!(
            enclave::run(enclave.thread(1, SSA + offset as u64, value)).exit.reason,
            exit::EEXIT
        );
        enclave::run(stopped)
    };
    let field = |offset| 4096 - size_of::<GprSgx>() + offset;
    for (offset, value) in [
        (field(offset_of!(GprSgx, rip)), 1 << 47),
        (field(offset_of!(GprSgx, fs_base)), 1 << 47),
        (field(offset_of!(GprSgx, gs_base)), 1 << 63),
        // MXCSR, XSTATE_BV, XCOMP_BV and the header's reserved bytes.
        (24, 1 << 16),
        (512, 1 << 9),
        (520, 1 << 63),
        (528, 1),
    ] {
        assert_eq!(outcome(resume_with(offset, value)), (exit::FAULT, GP), "offset {offset}");
    }
    let monitor = 0xffff_ffff_8001_0000;
    assert_eq!(
        outcome(resume_with(field(offset_of!(GprSgx, rip)), monitor)),
        (exit::EXCEPTION, GP)
    );
    // All flags but IF: VM, IOPL, TF and the reserved ones among them.
    let back = resume_with(field(offset_of!(GprSgx, rflags)), !0x200);
    assert_eq!((back.exit.reason, back.registers.rdx & !0x24_4cd5), (exit::EEXIT, 0x202));
}

pub fn vector_state_does_not_pass_between_enclaves() {
    let fill = code!(
        "vpcmpeqd ymm0, ymm0, ymm0",
        "vmovdqa ymm15, ymm0",
        "movq mm3, rsp",
        "test rdi, rdi",
        "jz 2f",
        "ud2",
        "2:"
    );
    let look = Enclave::new(code!("mov eax, 7", "xor edx, edx", "xsave64 [rdi]"));
    let (narrow, image) = (Enclave::with_xfrm(&[], 3), page());
    look.map(OUTSIDE, image | OPEN);
    for (by_aex, through_narrow) in [(0, false), (1, false), (0, true)] {
        let left = Enclave::new(fill).call(by_aex, 0).exit.reason;
        assert_eq!(left, if by_aex == 0 { exit::EEXIT } else { exit::EXCEPTION });
        if through_narrow {
            assert_eq!(narrow.call(0, 0).exit.reason, exit::EEXIT);
        }
        write(image, [!0_u64; 512]);
        assert_eq!(look.call(OUTSIDE, 0).exit.reason, exit::EEXIT);
        assert_eq!(read::<u64>(image + 32 + 3 * 16), 0, "MM3");
        assert_eq!(read::<[u64; 32]>(image + 160), [0; 32], "the XMM registers");
        assert_eq!(read::<[u64; 32]>(image + 576), [0; 32], "the YMM registers");
    }
}

pub fn protection_keys_work_and_do_not_pass_between_entries() {
    // It leaves the old PKRU in RSI and sets it to RSI's old value, around a store that may fault.
    let code = code!(
        "xor ecx, ecx",
        "rdpkru",
        "xchg eax, esi",
        "wrpkru",
        "mov [rdi], rsi",
        "rdpkru",
        "mov edx, eax",
    );
    const KEY_1_CLOSED: u64 = 0b1100;
    const KEY_0_READ_ONLY: u64 = 0b10;
    for xfrm in [0x207, 7] {
        let enclave = Enclave::with_xfrm(code, xfrm);
        for _ in 0..2 {
            let back = enclave.call(DATA, KEY_1_CLOSED);
            let found = (back.exit.reason, back.registers.rsi, back.registers.rdx);
            assert_eq!(found, (exit::EEXIT, 0, KEY_1_CLOSED), "XFRM {xfrm:#x}");
        }
        assert_eq!(outcome(enclave.call(DATA, KEY_0_READ_ONLY)), (exit::EXCEPTION, PF));
    }
    // With PKRU in XFRM, an AEX keeps it.
    let enclave = Enclave::with_xfrm(code, 0x207);
    let stopped = enclave.call(OUTSIDE, KEY_1_CLOSED);
    assert_eq!(outcome(stopped), (exit::EXCEPTION, PF));
    enclave.map(OUTSIDE, page() | OPEN);
    assert_eq!(enclave::run(stopped).registers.rdx, KEY_1_CLOSED);
}
