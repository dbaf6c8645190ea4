//! Looks for secrets in all that the guest and the host can see.
//!
//! What must not be found is kept inverted, so that the search does not find itself.

use core::fmt::Write;
use core::mem::offset_of;
use core::ops::Range;

use nsgx_abi::address::Gpa;
use nsgx_abi::call::{self, Op, exit, leaf};
use nsgx_abi::evidence::{Evidence, QUOTING_MEASUREMENT};
use nsgx_abi::launch::{HEAP, SHARED};
use nsgx_abi::{PAGE, PAGE_SIZE};

use super::hosts::{get_key, key_getter};
use crate::enclave::{self, DATA, Enclave, OPEN, OUTSIDE, epc_pages};
use crate::host::{Console, ask, deed, peek, rights};
use crate::machine::{self, SECRETS, STACK_TOP, read, write};
use crate::monitor::{self, ARENA, encls, page};

const REPORT_SIZE: usize = size_of::<nsgx_abi::sgx::Report>();

/// Inverted 8-byte secrets, sorted. They have pages of their own, which are not searched.
struct Needles {
    list: Range<u64>,
}

impl Needles {
    const PAGES: u64 = 8;

    fn add(&mut self, inverted: u64) {
        // A 32-byte number may be stored in either byte order.
        for needle in [inverted, inverted.swap_bytes()] {
            assert!(self.list.end < self.list.start + Self::PAGES * PAGE);
            let mut at = self.list.end;
            while at > self.list.start && read::<u64>(at - 8) > needle {
                write(at, read::<u64>(at - 8));
                at -= 8;
            }
            write(at, needle);
            self.list.end += 8;
        }
    }

    fn has(&self, inverted: u64) -> bool {
        let mut range = self.list.start / 8..self.list.end / 8;
        while !range.is_empty() {
            let middle = range.start.midpoint(range.end);
            match read::<u64>(middle * 8) {
                found if found == inverted => return true,
                found if found < inverted => range.start = middle + 1,
                _ => range.end = middle,
            }
        }
        false
    }

    /// The first page that the guest or the host can read and that has a secret, at any alignment.
    fn search(&self) -> Option<u64> {
        let pages = |range: Range<u64>| range.step_by(PAGE_SIZE);
        let own = pages(SECRETS..STACK_TOP).chain(pages(ARENA..monitor::unused(0)));
        let readable = own.filter(|&page| rights(page)[1] != 0).chain([ask(deed::VMSA, 0, 1)]);
        readable.chain(pages(SHARED.0..SHARED.0 + 6 * PAGE)).find(|&page| {
            let words = peek(page);
            let has = |pair: &[u64]| {
                let both = u128::from(pair[1]) << 64 | u128::from(pair[0]);
                pair != [!0; 2] && (0..8).any(|byte| self.has((both >> (8 * byte)) as u64))
            };
            // The stack and the copy that `peek` makes hold inverted pages, which this inverts back.
            !(machine::BUFFERS + 4 * PAGE..STACK_TOP).contains(&page) && words.windows(2).any(has)
        })
    }
}

/// An enclave's report and its evidence, one after the other. Both are public.
pub fn quote() -> [u8; REPORT_SIZE + size_of::<Evidence>()] {
    let enclave = Enclave::new(code!(
        "lea rbx, [rsp - 0x1000]",
        "lea rdx, [rbx + 0x400]",
        "vmovdqu ymm0, [rdi]",
        "vmovdqu [rbx], ymm0",
        "lea rcx, [rbx + 0x200]",
        "xor eax, eax",
        "enclu",
        "mov rsi, rdx",
        "mov ecx, 54",
        "rep movsq",
    ));
    let report = page();
    write(report, QUOTING_MEASUREMENT);
    enclave.map(OUTSIDE, report | OPEN);
    assert_eq!(enclave.call(OUTSIDE, 0).exit.reason, exit::EEXIT);
    for target in super::addresses::targets() {
        assert_ne!(monitor::sgx(call::QUOTE, [report, target.page, 0]), 0, "{}", target.name);
        let receipt = [report, report + REPORT_SIZE as u64, target.page];
        assert_ne!(monitor::sgx(call::QUOTE, receipt), 0, "{}", target.name);
    }
    assert_eq!(monitor::sgx(call::QUOTE, [report, report + REPORT_SIZE as u64, 0]), 0);
    read(report)
}

/// The AIK, the sealing roots and the monitor's other keys lie around the AIK's public half.
fn add_monitor_keys(needles: &mut Needles, public: &[u8]) {
    let is_public = |word: u64| {
        public
            .windows(8)
            .any(|bytes| bytes == (!word).to_le_bytes() || bytes == (!word).to_be_bytes())
    };
    let aik = !u64::from_le_bytes(
        *public[REPORT_SIZE + offset_of!(Evidence, aik)..].first_chunk().expect("96 bytes"),
    );
    let mut heap = (HEAP.0..monitor::info().epc_base.0).step_by(PAGE_SIZE);
    let home = heap.find(|&page| peek(page).contains(&aik)).expect("the heap has the AIK");
    let before = needles.list.end;
    for word in [home - PAGE, home, home + PAGE].into_iter().flat_map(peek) {
        let is_random = word.to_le_bytes().iter().all(|byte| !matches!(byte, 0 | 0xff));
        if is_random && !is_public(word) {
            needles.add(word);
        }
    }
    assert!(needles.list.end - before > 2 * (48 + 32), "the monitor's keys were not found");
}

pub fn nothing_secret_is_visible() {
    const MARKER: u64 = !0x3c6e_f372_a54f_f53a;
    let start = 48 << 20;
    (0..Needles::PAGES).for_each(|index| assert_eq!(monitor::validate(start + index * PAGE), 0));
    let mut needles = Needles { list: start..start };
    needles.add(MARKER);
    ask(deed::VMPCK0, machine::BUFFERS + 4 * PAGE, 0);
    read::<[u64; 4]>(machine::BUFFERS + 4 * PAGE).into_iter().for_each(|word| needles.add(word));
    let getter = key_getter();
    assert_eq!(get_key(&getter, 1), 0);
    let epc = |op: Op| monitor::info().epc_base.0 + u64::from(op.page.0) * PAGE;
    peek(epc(getter.op(0, DATA)))[..2].iter().for_each(|&word| needles.add(word));
    add_monitor_keys(&mut needles, &quote());
    let vectors = page();
    let check = |when: &str| {
        machine::save_vectors(vectors);
        assert_eq!(needles.search(), None, "{when}");
    };
    check("after getting a key and evidence");

    // It inverts RSI into its data page and every register, and faults.
    let enclave = Enclave::new(code!(
        "mov rax, rsi",
        "not rax",
        "mov ecx, 512",
        "rep stosq",
        "movq xmm0, rax",
        "vpbroadcastq ymm0, xmm0",
        ".irp n, 1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
        "vmovdqa ymm\\n, ymm0",
        ".endr",
        ".irp n, 0,1,2,3,4,5,6,7",
        "movq mm\\n, rax",
        ".endr",
        ".irp name, rcx,rdx,rbx,rsp,rbp,rsi,rdi,r8,r9,r10,r11,r12,r13,r14,r15",
        "mov \\name, rax",
        ".endr",
        "ud2",
    ));
    assert_eq!(enclave.call(DATA, MARKER).exit.reason, exit::EXCEPTION);
    // Before another call overwrites what this one returned.
    check("after an AEX");
    assert!(peek(epc(enclave.op(0, DATA))) == [MARKER; 512]);

    let (va_page, lent) = (epc_pages(1), page());
    assert_eq!(monitor::on_page(leaf::EPA, va_page, 0), 0);
    assert_eq!(monitor::lend(0, lent), 0);
    for address in [enclave::SSA, DATA] {
        let (data, metadata) = (Gpa(page()), Gpa(page()));
        let op = |leaf| Op { va_page, data, metadata, ..enclave.op(leaf, address) };
        for leaf in [leaf::EBLOCK, leaf::ETRACK, leaf::EWB] {
            assert_eq!(encls(op(leaf)).status, 0);
        }
        check("after EWB");
        assert_eq!(encls(Op { page: monitor::slot(0), ..op(leaf::ELDU) }).status, 0);
        assert!(peek(lent).contains(&MARKER));
        assert_eq!(monitor::on_page(leaf::EREMOVE, monitor::slot(0), 0), 0);
    }
    assert_eq!(monitor::reclaim(0), 0);
    check("after EREMOVE and giving the page back");

    // The search works.
    let planted = page();
    write(planted + 77, !core::hint::black_box(MARKER));
    assert_eq!(needles.search(), Some(planted));
}

/// Prints the AIK, a report's MAC and an evicted page, for the test to compare with another boot's.
pub fn print_what_the_keys_make() {
    let public = quote();
    let enclave = key_getter();
    assert_eq!(get_key(&enclave, 1), 0);
    let (va_page, data, metadata) = (epc_pages(1), Gpa(page()), Gpa(page()));
    assert_eq!(monitor::on_page(leaf::EPA, va_page, 0), 0);
    for leaf in [leaf::EBLOCK, leaf::ETRACK, leaf::EWB] {
        assert_eq!(
            encls(Op { va_page, data, metadata, ..enclave.op(leaf, enclave::SSA) }).status,
            0
        );
    }
    let (aik, evicted) =
        (&public[REPORT_SIZE + offset_of!(Evidence, aik)..], read::<[u8; 16]>(data.0));
    for (name, bytes) in [("AIK", aik), ("MAC", &public[416..]), ("page", &evicted)] {
        assert!(writeln!(Console, "made {name} {:02x?}", &bytes[..16]).is_ok());
    }
}
