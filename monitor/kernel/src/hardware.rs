//! A CPU at VMPL0, as `nsgx-core` sees it.

#![expect(unsafe_code, reason = "takes the core's tokens at their word")]

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::SeqCst;

use nsgx_abi::address::Gpa;
use nsgx_abi::call::Registers;
use nsgx_abi::launch::Stop;
use nsgx_core::{Claim, Frame, Gone, Hardware, OwnPages, Table, UserRoot};
use nsgx_sgx::{Trap, XsaveArea};

use crate::cpu::{self, Cpu};
use crate::host::{Apic, SharedPage};
use crate::layout::physical;
use crate::memory::{Page, rmp};

#[inline(always)]
fn page(frame: &Frame<Cpu>) -> Page {
    // SAFETY: the core makes a frame only for guest memory or for one of this type's own pages.
    unsafe { Page::new(frame.address()) }
}

impl Hardware for Cpu {
    type Relax = spin::Spin;

    fn stop(reason: Stop) -> ! {
        crate::console::stop(reason)
    }

    #[inline(always)]
    fn number(&self) -> u32 {
        self.number()
    }

    fn take_pages(&self) -> OwnPages {
        static TAKEN: AtomicBool = AtomicBool::new(false);
        assert!(!TAKEN.swap(true, SeqCst));
        self.own_pages()
    }

    fn top_entries(&self) -> [u64; 2] {
        self.root().top_entries()
    }

    fn address_of(tables: &[Table]) -> Gpa {
        physical(tables)
    }

    fn random(&self) -> u64 {
        cpu::random()
    }

    #[inline(always)]
    fn read(&self, frame: &Frame<Self>, offset: usize, bytes: &mut [u8]) -> Result<(), Gone> {
        page(frame).read_bytes(offset, bytes)
    }

    #[inline(always)]
    fn write(&self, frame: &Frame<Self>, offset: usize, bytes: &[u8]) -> Result<(), Gone> {
        page(frame).write_bytes(offset, bytes)
    }

    #[inline(always)]
    fn load(&self, frame: &Frame<Self>, offset: usize) -> Result<u64, Gone> {
        page(frame).load(offset)
    }

    #[inline(always)]
    fn store(&self, frame: &Frame<Self>, offset: usize, value: u64) -> Result<(), Gone> {
        page(frame).store(offset, value)
    }

    fn swap(&self, frame: &Frame<Self>, offset: usize, old: u64, new: u64) -> Result<bool, Gone> {
        page(frame).swap(offset, old, new)
    }

    fn zero(&self, frame: &Frame<Self>) -> Result<(), Gone> {
        page(frame).zero()
    }

    #[inline(always)]
    fn read_epc(&self, frame: &Frame<Self>, offset: usize, bytes: &mut [u8]) {
        page(frame).read_or_stop(offset, bytes);
    }

    #[inline(always)]
    fn write_epc(&self, frame: &Frame<Self>, offset: usize, bytes: &[u8]) {
        page(frame).write_or_stop(offset, bytes);
    }

    fn pvalidate(&self, claim: &Claim<Self>, validate: bool) -> Result<u32, Gone> {
        // SAFETY: a claim is one page of guest memory.
        unsafe { rmp::pvalidate(claim.span(), validate) }
    }

    fn rmpadjust(&self, claim: &Claim<Self>, attributes: u64) -> Result<u32, Gone> {
        // SAFETY: as above. No claim leaves the core's `memory`, which makes a VMSA only of one
        // that it has found to be VMPL1's, and lets nothing change that.
        unsafe { rmp::rmpadjust(claim.span(), attributes) }
    }

    fn flush_tlbs(&self) {
        rmp::flush_tlbs();
    }

    #[inline(always)]
    fn run_user(&self, registers: &mut Registers, root: &UserRoot<Self>) -> Option<Trap> {
        self.run(registers, root)
    }

    #[inline(always)]
    fn switch_to(&self, enclave: u64) {
        self.predictor.switch_to(enclave);
    }

    #[inline(always)]
    fn load_vectors(&self, xfrm: u64, image: Option<&XsaveArea>) {
        self.vectors.load(xfrm, image);
    }

    fn save_vectors(&self, image: &mut XsaveArea) {
        self.vectors.save(image);
    }

    #[inline(always)]
    fn start_slice(&self, wanted: u64) {
        self.apic.ensure_slice(&self.host, wanted);
    }

    fn take_event(&self) {
        self.apic.poll_inside(&self.host);
    }

    #[inline(always)]
    fn slice_is_over(&self) -> bool {
        self.apic.slice_is_over()
    }

    fn undisturbed<T>(&self, work: impl FnOnce() -> T) -> T {
        self.apic.undisturbed(&self.host, work)
    }

    fn kick(&self, cpu: u32) {
        Apic::kick(&self.host, cpu);
    }

    fn send_to_psp(&self, request: [&[u8]; 2], response: [&mut [u8]; 2]) -> bool {
        for (offset, &byte) in request.into_iter().flatten().enumerate() {
            SharedPage::PSP_REQUEST.write(offset, byte);
        }
        let sent = self.host.send_to_psp();
        for (offset, byte) in response.into_iter().flatten().enumerate() {
            *byte = SharedPage::PSP_RESPONSE.read(offset);
        }
        sent.is_ok()
    }
}
