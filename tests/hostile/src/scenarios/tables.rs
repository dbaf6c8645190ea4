//! The application's page table, as a hostile kernel would write it.

use nsgx_abi::PAGE;
use nsgx_abi::call::{Thread, exit};
use nsgx_abi::paging::{LARGE, USER, WRITABLE};
use nsgx_abi::snp::C_BIT;
use nsgx_abi::vector::PF;

use super::addresses::{Target, targets};
use crate::enclave::{self, BASE, DATA, Enclave, OPEN, OUTSIDE};
use crate::machine::{read, write};
use crate::monitor::{self, page};

const VALUE: u64 = 0x0123_4567_89ab_cdef;

/// An enclave that reads RDI, and writes it too if RSI is set. One TCS is left at a fault, and is
/// taken back to its EEXIT by the other.
struct Prober {
    enclave: Enclave,
    space: u64,
}

impl Prober {
    /// The value read, or nothing after a page fault. Each probe has a new shadow.
    fn probe(&mut self, address: u64, writes: bool) -> Option<u64> {
        self.space += 1;
        let thread = Thread { space: self.space, ..self.enclave.thread(0, address, writes.into()) };
        let back = enclave::run(thread);
        if back.exit.reason == exit::EEXIT {
            return Some(back.registers.rdx);
        }
        assert_eq!((back.exit.reason, back.exit.vector), (exit::EXCEPTION, PF.into()));
        assert_eq!(enclave::run(self.enclave.thread(1, 0, 0)).exit.reason, exit::EEXIT);
        assert_eq!(enclave::run(back).exit.reason, exit::EEXIT);
        None
    }
}

pub fn forged_page_tables_open_nothing() {
    // With RDI clear, it points the first SSA's RIP at the end.
    let enclave = Enclave::new(code!(
        "test rdi, rdi",
        "jz 2f",
        "mov rdx, [rdi]",
        "test rsi, rsi",
        "jz 3f",
        "mov [rdi], rdx",
        "jmp 3f",
        "2: lea rax, [rip + 3f]",
        "mov [rbx + 0x2000 - 48], rax",
        "3:",
    ));
    let (own, slots) = (page(), [0, 1, 2, 3].map(|level| enclave.slot(OUTSIDE, level)));
    write(own, VALUE);
    write(slots[0], own | OPEN);
    let other = Enclave::new(&[]);
    let root = enclave.root;
    let mut prober = Prober { enclave, space: 0 };
    let mut with = |slot: u64, entry: u64, address: u64, writes: bool| {
        let old: u64 = read(slot);
        write(slot, entry);
        let found = prober.probe(address, writes);
        write(slot, old);
        found
    };
    assert_eq!(with(slots[0], own | OPEN, OUTSIDE, true), Some(VALUE));

    let others = monitor::info().epc_base.0 + u64::from(other.op(0, DATA).page.0) * PAGE;
    let pages = targets().map(|Target { name, page, .. }| (name, page));
    for (name, bad) in pages.into_iter().chain([("another enclave", others)]) {
        for (slot, level) in slots.into_iter().zip(0..).filter(|_| bad & C_BIT == 0) {
            assert_eq!(with(slot, bad | OPEN, OUTSIDE, false), None, "{name} at level {level}");
            if let size @ (0x20_0000 | 0x4000_0000) = PAGE << (9 * level) {
                let found =
                    with(slot, bad & !(size - 1) | LARGE | OPEN, OUTSIDE + bad % size, false);
                assert_eq!(found, None, "{name} in a large page of level {level}");
            }
        }
    }

    for slot in slots {
        let entry: u64 = read(slot);
        assert_eq!(with(slot, entry & !USER, OUTSIDE, false), None, "the kernel's page was read");
        assert_eq!(with(slot, entry & !WRITABLE, OUTSIDE, false), Some(VALUE));
        assert_eq!(
            with(slot, entry & !WRITABLE, OUTSIDE, true),
            None,
            "a read-only page was written"
        );
    }
    assert_eq!(
        with(slots[0], own | OPEN & !C_BIT, OUTSIDE, false),
        None,
        "a shared mapping was used"
    );
    // A page that only another process maps is not there.
    other.map(OUTSIDE + PAGE, own | OPEN);
    assert_eq!(with(slots[0], own | OPEN, OUTSIDE + PAGE, false), None);

    // A root that names itself at every level ends in itself, which is the guest's to show.
    let looped = with(root, root | OPEN, 8 * (BASE >> 39), false);
    assert_eq!(looped, Some(read(root + 8 * (BASE >> 39))));

    // Inside ELRANGE the guest's entry gives rights, and never the page.
    let data = Enclave { root, ..other }.slot(DATA, 0);
    assert_eq!(with(data, own | OPEN, DATA, true), Some(0));
    assert_eq!(with(data, own | OPEN & !WRITABLE, DATA, true), None);
    assert_eq!(with(data + 8, own | OPEN, DATA + PAGE, false), None);

    for monitor in [0xffff_ffff_8001_0000, 0xffff_ff00_0000_2000, 0xffff_8080_0000_1000] {
        assert_eq!(with(slots[0], own | OPEN, monitor, false), None, "the monitor was read");
    }
}
