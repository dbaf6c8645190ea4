//! The one record of who owns each guest-physical page, and the tokens that only it can make.
//!
//! An entry holds a state, a count of CPUs that are copying to or from the page, and a note that a
//! shadow page table may map it. A change of state first shuts out new users, then waits for those.

use alloc::boxed::Box;
use core::marker::PhantomData;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Release, SeqCst};
use core::sync::atomic::{AtomicU16, AtomicU64};

use nsgx_abi::address::{EpcPage, Gpa};
use nsgx_abi::launch::{BASE, Sizes, Span, Stop};
use nsgx_abi::{LARGE_PAGE, PAGE};

use crate::shadow::{APPLICATION, LENT, Shadows};
use crate::sync::{Shared, wait_while, zeroed};
use crate::{Hardware, OwnPages};

#[repr(u16)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    /// Not validated. Every page starts so.
    Invalid,
    /// Validated, and VMPL1 has all rights.
    Guest,
    /// One of the guest's VMSAs, which it can only read.
    Vmsa,
    /// Lent to the EPC.
    Epc,
    /// One CPU is changing the state. If the host spoils that, the page stays so for good.
    Changing,
}

const STATE: u16 = 7;
const SHADOWED: u16 = 8;
const USER: u16 = 16;
/// More users than there can be: the count must not wrap.
const CROWDED: u16 = 1 << 15;
/// Marks a slot of the EPC as backed, since a lent page may be at address zero.
const BACKED: u64 = 1;

type Entry<H> = Shared<H, AtomicU16>;

/// Leave to read and write one page: guest memory, or one of the [`OwnPages`].
pub struct Frame<'a, H>(Gpa, PhantomData<&'a Entry<H>>);

impl<H> Frame<'_, H> {
    fn at(page: Gpa) -> Self {
        Self(page, PhantomData)
    }

    /// It is aligned.
    #[inline(always)]
    pub fn address(&self) -> Gpa {
        self.0
    }
}

/// Keeps a page in its state.
pub struct Pin<'a, H: Hardware>(&'a Entry<H>, Gpa);

/// A page that ring 3 may be given. It is pinned, unless it never changes hands.
pub struct Mappable<'a, H: Hardware> {
    frame: Frame<'a, H>,
    kind: u64,
    _pin: Option<Pin<'a, H>>,
}

impl<H: Hardware> Mappable<'_, H> {
    #[inline(always)]
    pub fn frame(&self) -> &Frame<'_, H> {
        &self.frame
    }

    /// [`APPLICATION`], [`LENT`], or zero for the boot EPC.
    pub fn kind(&self) -> u64 {
        self.kind
    }
}

impl<H: Hardware> Pin<'_, H> {
    #[inline(always)]
    pub fn frame(&self) -> Frame<'_, H> {
        Frame::at(self.1)
    }
}

impl<H: Hardware> Drop for Pin<'_, H> {
    fn drop(&mut self) {
        self.0.fetch_sub(USER, SeqCst);
    }
}

/// A page of guest memory, small or large, that this CPU alone may touch. If it is dropped the page
/// is lost, which is always safe.
pub struct Claim<'a, H>(&'a [Entry<H>], Span);

impl<H: Hardware> Claim<'_, H> {
    /// It is aligned to its size.
    pub fn span(&self) -> Span {
        self.1
    }

    pub(super) fn frames(&self) -> impl Iterator<Item = Frame<'_, H>> {
        self.1.pages().map(Frame::at)
    }

    /// The first of those.
    pub(super) fn frame(&self) -> Frame<'_, H> {
        Frame::at(self.1.start)
    }

    pub(super) fn settle(self, state: State) {
        for entry in self.0 {
            entry.store(state as u16, SeqCst);
        }
    }
}

/// Leave to make shadows. A claim would not find any but the record's own.
pub struct ForRecord(());

pub struct Record<H: Hardware> {
    entries: Box<[Entry<H>]>,
    own: OwnPages,
    boot_pages: usize,
    /// The frames behind the EPC's page numbers past the boot pool.
    lent: Box<[AtomicU64]>,
    /// They are here, so that no claim can forget them.
    shadows: Shadows<H>,
}

impl<H: Hardware> Record<H> {
    /// A record of the pages below `end`. The monitor's own range can never be among them.
    pub fn new(cpu: &H, end: Gpa, cpus: u32, sizes: &Sizes) -> Self {
        let own = cpu.take_pages();
        let boot_pages = own.boot_epc.size / PAGE;
        Self {
            entries: zeroed::<H, _>(end.0.min(BASE) / PAGE),
            own,
            boot_pages: boot_pages.try_into().unwrap_or(0),
            lent: zeroed::<H, _>(u64::from(sizes.max_epc_pages).saturating_sub(boot_pages)),
            shadows: Shadows::new(cpu, cpus, sizes, ForRecord(())),
        }
    }

    pub fn own_pages(&self) -> OwnPages {
        self.own
    }

    #[inline(always)]
    pub fn shadows(&self) -> &Shadows<H> {
        &self.shadows
    }

    fn entries(&self, span: Span) -> Option<&[Entry<H>]> {
        let first = usize::try_from(span.start.0 / PAGE).ok()?;
        self.entries.get(first..)?.get(..usize::try_from(span.size / PAGE).ok()?)
    }

    /// How many pages of `span` are in `state` just now, unless the record does not cover it.
    pub fn count(&self, span: Span, state: State) -> Option<u64> {
        let entries = self.entries(span)?.iter();
        Some(entries.filter(|entry| entry.load(SeqCst) & STATE == state as u16).count() as u64)
    }

    /// Never waits, so it may be called with any lock held. A pin must not be kept for long.
    #[inline(always)]
    pub(super) fn pin(&self, address: Gpa, state: State) -> Option<Pin<'_, H>> {
        let entry = self.entries.get(usize::try_from(address.0 / PAGE).ok()?)?;
        let add_user =
            |old: u16| (old & (CROWDED | STATE) == state as u16).then(|| old.wrapping_add(USER));
        entry.fetch_update(SeqCst, SeqCst, add_user).ok()?;
        Some(Pin(entry, address.page()))
    }

    /// The VMSA that is not in guest memory, and so never changes hands.
    #[inline(always)]
    pub(super) fn boot_vmsa(&self) -> Frame<'_, H> {
        Frame::at(self.own.boot_vmsa)
    }

    /// A page of the guest's that is about to be put into a shadow.
    pub fn for_shadow(&self, page: Gpa) -> Option<Mappable<'_, H>> {
        let pin = self.pin(page, State::Guest)?;
        pin.0.fetch_or(SHADOWED, SeqCst);
        Some(Mappable { frame: Frame::at(pin.1), kind: APPLICATION, _pin: Some(pin) })
    }

    /// Claims a page, small or large, if all of it is in `state`. On return no CPU at VMPL0 can reach it.
    pub(super) fn claim(&self, cpu: &H, span: Span, state: State) -> Option<Claim<'_, H>> {
        let change = |entry: &Entry<H>, from: State, to: State| {
            let step = |old: u16| (old & STATE == from as u16).then_some(old & !STATE | to as u16);
            entry.fetch_update(SeqCst, SeqCst, step).is_ok()
        };
        let is_a_page = matches!(span.size, PAGE | LARGE_PAGE) && span.start.is_aligned(span.size);
        let entries = self.entries(span).filter(|_| is_a_page)?;
        if let Some(failed) =
            entries.iter().position(|entry| !change(entry, state, State::Changing))
        {
            for entry in entries.iter().take(failed) {
                change(entry, State::Changing, state);
            }
            return None;
        }
        let mut shadowed = false;
        for entry in entries {
            wait_while::<H>(|| entry.load(SeqCst) >= USER);
            shadowed |= entry.load(SeqCst) & SHADOWED != 0;
        }
        if shadowed {
            self.shadows.purge(cpu, APPLICATION);
        }
        Some(Claim(entries, span))
    }

    #[expect(clippy::indexing_slicing, reason = "the SGX machine has checked the number")]
    fn slot(&self, page: EpcPage) -> &AtomicU64 {
        &self.lent[page.index().wrapping_sub(self.boot_pages)]
    }

    /// A page of the EPC. The SGX machine knows which exist and are backed, and asking for another
    /// is a panic.
    #[inline(always)]
    pub fn epc(&self, page: EpcPage) -> Mappable<'_, H> {
        if page.index() >= self.boot_pages {
            let pin = self.pin_lent(page);
            return Mappable { frame: Frame::at(pin.1), kind: LENT, _pin: Some(pin) };
        }
        let address = self.own.boot_epc.start.0.wrapping_add(u64::from(page.0).wrapping_mul(PAGE));
        Mappable { frame: Frame::at(Gpa(address)), kind: 0, _pin: None }
    }

    #[cold]
    fn pin_lent(&self, page: EpcPage) -> Pin<'_, H> {
        let pin = self.pin(backing(self.slot(page).load(Acquire)), State::Epc);
        pin.unwrap_or_else(|| H::stop(Stop::Bug))
    }

    /// Makes a claimed page the EPC's, behind an empty slot.
    pub(super) fn back(&self, page: EpcPage, claim: Claim<'_, H>) {
        let frame = claim.1.start;
        claim.settle(State::Epc);
        self.slot(page).store(frame.0 | BACKED, Release);
    }

    /// Empties a slot, and returns the address of the page that was behind it.
    pub(super) fn unback(&self, page: EpcPage) -> Gpa {
        backing(self.slot(page).swap(0, AcqRel))
    }
}

#[inline(always)]
fn backing(slot: u64) -> Gpa {
    assert!(slot & BACKED != 0);
    Gpa(slot).page()
}
