//! Copying to and from pages that no Rust reference points into: guest memory, VMSAs and the EPC.

#![expect(unsafe_code, reason = "raw access to physical memory")]

use core::arch::{asm, global_asm};

use nsgx_abi::address::Gpa;
use nsgx_abi::launch::Stop;
use nsgx_abi::{PAGE, PAGE_SIZE};
use nsgx_core::Gone;

use crate::console::stop;
use crate::layout::window;

global_asm!(include_str!("guarded.s"));

/// What a guarded function returns after a #VC.
const FAULTED: u32 = u32::MAX;

/// [`Page::read_or_stop`] and its twin move up to this many bytes without a call.
const INLINE: usize = 80;
/// The offsets of a page's aligned words.
const WORDS: usize = PAGE_SIZE - 8;

unsafe extern "C" {
    fn guarded_copy(to: *mut u8, from: *const u8, bytes: usize) -> u32;
    fn guarded_zero(to: u64, words: u64) -> u32;
    fn guarded_swap(at: u64, old: u64, new: u64) -> u32;
}

pub(super) fn outcome(code: u32) -> Result<u32, Gone> {
    if code == FAULTED { Err(Gone) } else { Ok(code) }
}

#[repr(C, packed)]
#[derive(Clone, Copy)]
struct Word(u64);

/// Leave to read and write one page, at this address in the window.
pub struct Page(u64);

impl Page {
    /// # Safety
    ///
    /// While the frame lives, `page` must be aligned, in the window, and hold no Rust object.
    #[inline(always)]
    pub unsafe fn new(page: Gpa) -> Self {
        Self(window(page))
    }

    #[inline(always)]
    fn at(&self, offset: usize, size: usize) -> u64 {
        assert!(offset.saturating_add(size) <= PAGE_SIZE);
        self.0.wrapping_add(offset as u64)
    }

    pub fn read_bytes(&self, offset: usize, bytes: &mut [u8]) -> Result<(), Gone> {
        let from = self.at(offset, bytes.len()) as *const u8;
        // SAFETY: one side is inside the frame, and the other is the slice.
        outcome(unsafe { guarded_copy(bytes.as_mut_ptr(), from, bytes.len()) }).map(drop)
    }

    pub fn write_bytes(&self, offset: usize, bytes: &[u8]) -> Result<(), Gone> {
        let to = self.at(offset, bytes.len()) as *mut u8;
        // SAFETY: one side is inside the frame, and the other is the slice.
        outcome(unsafe { guarded_copy(to, bytes.as_ptr(), bytes.len()) }).map(drop)
    }

    /// For the EPC, which the monitor can't do without. An unguarded #VC stops the VM too.
    #[inline(always)]
    pub fn read_or_stop(&self, offset: usize, bytes: &mut [u8]) {
        let from = self.at(offset, bytes.len()) as *const Word;
        match bytes.as_chunks_mut() {
            (words, []) if size_of_val(words) <= INLINE => {
                for (index, word) in words.iter_mut().enumerate() {
                    // SAFETY: the word is inside the frame.
                    *word = unsafe { from.add(index).read_volatile() }.0.to_ne_bytes();
                }
            }
            _ => self.read_bytes(offset, bytes).unwrap_or_else(|Gone| stop(Stop::Memory)),
        }
    }

    #[inline(always)]
    pub fn write_or_stop(&self, offset: usize, bytes: &[u8]) {
        let to = self.at(offset, bytes.len()) as *mut u64;
        match bytes.as_chunks() {
            (words, []) if size_of_val(words) <= INLINE && offset.is_multiple_of(8) => {
                for (index, word) in words.iter().enumerate() {
                    // SAFETY: the word is aligned and inside the frame.
                    unsafe { to.add(index).write_volatile(u64::from_ne_bytes(*word)) }
                }
            }
            _ => self.write_bytes(offset, bytes).unwrap_or_else(|Gone| stop(Stop::Memory)),
        }
    }

    /// Reads 8 aligned bytes in one access.
    #[inline]
    pub fn load(&self, offset: usize) -> Result<u64, Gone> {
        let (code, value);
        // SAFETY: the word is inside the frame, and the function changes only these registers.
        unsafe {
            asm!("call guarded_load", in("rdi") self.0, in("rax") offset & WORDS, lateout("eax") code, out("rsi") value);
        }
        outcome(code).map(|_| value)
    }

    /// Writes 8 aligned bytes in one access.
    #[inline]
    pub fn store(&self, offset: usize, value: u64) -> Result<(), Gone> {
        let code;
        // SAFETY: as in `load`.
        unsafe {
            asm!("call guarded_store", in("rdi") self.0, in("rax") offset & WORDS, lateout("eax") code, in("rsi") value);
        }
        outcome(code).map(drop)
    }

    /// Atomically replaces 8 aligned bytes if they are `old`, and says if they were.
    pub fn swap(&self, offset: usize, old: u64, new: u64) -> Result<bool, Gone> {
        // SAFETY: the word is inside the frame.
        Ok(outcome(unsafe { guarded_swap(self.at(offset & !7, 8), old, new) })? == 1)
    }

    pub fn zero(&self) -> Result<(), Gone> {
        // SAFETY: the words are the frame.
        outcome(unsafe { guarded_zero(self.0, PAGE / 8) }).map(drop)
    }
}
