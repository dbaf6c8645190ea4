//! The privileged leaves, and what they share.

mod build;
mod debug;
mod dynamic;
mod lend;
mod paging;

use nsgx_abi::address::EpcPage;
use nsgx_abi::call::{FAULT, Op, leaf};
use nsgx_abi::{PAGE_SIZE, vector};

use crate::epcm::{self, BLOCKED, Enclave, Lock, Page, VALID, Vacancy};
use crate::{Machine, NotGuestMemory, Platform, require};

/// Why a leaf did not succeed, as [`Op::status`] has it.
#[derive(Clone, Copy)]
struct Status(u32);

const GP: Status = Status(FAULT | vector::GP as u32);
const PF: Status = Status(FAULT | vector::PF as u32);

impl From<NotGuestMemory> for Status {
    fn from(_: NotGuestMemory) -> Self {
        PF
    }
}

type Outcome<T = ()> = Result<T, Status>;
type Contents = [u8; PAGE_SIZE];
type Locks<'a> = [Option<Lock<'a>>; 3];

impl Machine {
    /// Carries out one privileged leaf, and sets its status and outputs.
    pub fn encls(&self, platform: &impl Platform, op: &mut Op) {
        let outcome = match op.leaf {
            leaf::ECREATE => self.ecreate(platform, op),
            leaf::EADD => self.eadd(platform, op),
            leaf::EINIT => self.einit(platform, op),
            leaf::EREMOVE => self.eremove(platform, op),
            leaf::EDBGRD => self.edbgrd(platform, op),
            leaf::EDBGWR => self.edbgwr(platform, op),
            leaf::EEXTEND => self.eextend(platform, op),
            leaf::ELDB => self.eld(platform, op, BLOCKED),
            leaf::ELDU => self.eld(platform, op, 0),
            leaf::EBLOCK => self.eblock(platform, op),
            leaf::EPA => self.epa(platform, op),
            leaf::EWB => self.ewb(platform, op),
            leaf::ETRACK => self.etrack(platform, op),
            leaf::EAUG => self.eaug(platform, op),
            leaf::EMODPR => self.emodpr(platform, op),
            leaf::EMODT => self.emodt(platform, op),
            leaf::LEND => self.lend(platform, op),
            leaf::RECLAIM => self.reclaim(platform, op),
            leaf::DISCARD => self.discard(op),
            _ => Err(GP),
        };
        op.status = outcome.err().map_or(0, |status| status.0);
    }

    /// An operand that must "resolve within an EPC". Whether a slot is backed shows under its lock.
    fn operand(&self, number: EpcPage) -> Outcome<Page<'_>> {
        self.epcm.page(number).ok_or(PF)
    }

    /// Locks `page`, `other`, and the enclave that `page` is in, if any. Should `page` change
    /// hands meanwhile, two leaves are using it at once, which is a #GP in the manual too.
    fn lock_with_owner<'a>(
        &'a self,
        page: Page<'a>,
        other: Page<'a>,
    ) -> Outcome<(Locks<'a>, Option<Enclave<'a>>)> {
        let owner = self.epcm.owner(page);
        let locks = epcm::lock_all([page, other, owner.unwrap_or(page)]);
        let number = |secs: Page| secs.number;
        require(self.epcm.owner(page).map(number) == owner.map(number), GP)?;
        Ok((locks, owner.and_then(Page::as_enclave)))
    }
}

fn is_backed(page: Page) -> bool {
    page.has(VALID) || page.is_vacant(Vacancy::Free)
}

/// Gives a page flags that allow less. Threads that are inside may keep the old rights until the
/// page is tracked.
fn restrict(platform: &impl Platform, enclave: Enclave, page: Page, flags: u64) {
    // Nothing has mapped a blocked page since its last stamp.
    if !page.has(BLOCKED) {
        platform.unmap(enclave.id(), page.address());
        enclave.stamp(page);
    }
    page.set_flags(flags);
}
