//! Reads the monitor's own page tables, which only the emulator can show.

use core::mem::offset_of;

use nsgx_abi::launch::{BASE, HEAP};
use nsgx_abi::paging::{ADDRESS, LARGE, NO_EXECUTE, USER, WRITABLE};
use nsgx_abi::snp::vmsa::Vmsa;
use nsgx_abi::{PAGE, PAGE_SIZE};

use crate::enclave::{DATA, Enclave};
use crate::host::{ask, deed, peek};
use crate::monitor;

/// Slots of the root: the CPUs' stacks, and the first of those that enclaves run with.
const STACKS: usize = 288;
const ENTRY_AREAS: usize = 510;

fn words(page: u64) -> [u64; 512] {
    peek(page).map(|word| !word)
}

/// Visits the offset, entry and size of each page that an entry at `level` leads to.
fn leaves(entry: u64, level: u32, offset: u64, visit: &mut impl FnMut(u64, u64, u64)) {
    if entry == 0 {
        return;
    }
    if level == 0 || entry & LARGE != 0 {
        return visit(offset, entry, PAGE << (9 * level));
    }
    for (index, child) in (0..).zip(words(entry & ADDRESS)) {
        leaves(child, level - 1, offset + index * (PAGE << (9 * (level - 1))), visit);
    }
}

/// The monitor's root, after a look at the registers that make its rights count.
fn root() -> [u64; 512] {
    const WP: u64 = 1 << 16;
    const UMIP_SMEP_SMAP: u64 = 1 << 11 | 3 << 20;
    const NXE: u64 = 1 << 11;
    let vmsa = words(ask(deed::VMSA, 1, 0));
    let bits = [(offset_of!(Vmsa, cr0), WP), (offset_of!(Vmsa, cr4), UMIP_SMEP_SMAP)];
    for (register, wanted) in bits.into_iter().chain([(offset_of!(Vmsa, efer), NXE)]) {
        assert_eq!(vmsa[register / 8] & wanted, wanted);
    }
    words(vmsa[offset_of!(Vmsa, cr3) / 8] & ADDRESS)
}

pub fn no_code_is_writable_and_each_stack_has_a_guard() {
    let root = root();
    let mut code = (u64::MAX, 0);
    let each = |visit: &mut dyn FnMut(u64, u64)| {
        root.iter().for_each(|&top| leaves(top, 3, 0, &mut |_, entry, size| visit(entry, size)));
    };
    each(&mut |entry, size| {
        assert_eq!(entry & USER, 0);
        if entry & NO_EXECUTE == 0 {
            code = (code.0.min(entry & ADDRESS), code.1.max((entry & ADDRESS) + size));
        }
    });
    assert!(BASE < code.0 && code.0 < code.1 && code.1 < HEAP.0);
    each(&mut |entry, size| {
        let is_code = entry & ADDRESS < code.1 && code.0 < (entry & ADDRESS) + size;
        assert!(!is_code || entry & WRITABLE == 0, "{entry:#x} maps code");
    });

    // For each of the 2 CPUs: its stack; then its entry stack with two more pages, and its #DF stack.
    for (slot, runs) in [(STACKS, 2), (ENTRY_AREAS, 4)] {
        let (mut next, mut guards) = (0, 0);
        leaves(root[slot], 3, 0, &mut |offset, _, size| {
            guards += u32::from(offset != next);
            next = offset + size;
        });
        assert_eq!(guards, runs);
    }
}

pub fn an_enclave_runs_with_no_secret_mapped() {
    const MARKER: u64 = 0x1234_5678_9abc;
    let enclave = Enclave::new(code!("mov rdi, rsi", "mov rsp, rsi", "ud2"));
    enclave.call(DATA, MARKER);

    let root = root();
    let is_shadow =
        |table: &[u64; 512]| table[ENTRY_AREAS..] == root[ENTRY_AREAS..] && *table != root;
    let heap = (HEAP.0..monitor::info().epc_base.0).step_by(PAGE_SIZE);
    let mut used = 0;
    for shadow in heap.map(words).filter(is_shadow) {
        assert!(shadow[256..ENTRY_AREAS].iter().all(|&entry| entry == 0));
        used += u32::from(shadow[..256].iter().any(|&entry| entry != 0));
    }
    assert_eq!(used, 1);

    // Of the heap, where the keys and the EPCM are, that leaves 4 pages for each CPU's traps.
    let mut of_the_heap = 0;
    for &top in &root[ENTRY_AREAS..] {
        leaves(top, 3, 0, &mut |_, entry, size| {
            assert!(size == PAGE && entry & ADDRESS > BASE + 6 * PAGE);
            of_the_heap += u32::from(entry & ADDRESS >= HEAP.0);
            assert!(
                !words(entry & ADDRESS).contains(&MARKER),
                "{entry:#x} has an enclave's register"
            );
        });
    }
    assert_eq!(of_the_heap, 2 * 4);
}
