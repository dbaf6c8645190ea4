//! INVLPGB and TLBSYNC (APM volume 3).

use super::event::Fault;
use crate::host::Quirks;

const ADDRESS_OR_PCID: u64 = 0b11;
const GLOBAL: u64 = 1 << 3;
const RESERVED: u64 = 0xfc0;

/// What a vCPU still owes the TLBs. RMPADJUST flushes none, so on hardware a lower VMPL keeps a
/// right that it has lost until the broadcast. Here it loses it at once, and the debt is checked.
#[derive(Default)]
pub struct Debt {
    stale: Option<u64>,
    /// INVLPGB has run, and TLBSYNC will wait for it.
    flushing: bool,
    /// After an INVLPGB of every translation, how many TLBSYNCs it still takes to be sure.
    syncs_left: u8,
}

impl Debt {
    /// VMPL0 has taken away the right to write this page. No flush so far covers that.
    pub fn incur(&mut self, gpa: u64) {
        *self = Self { stale: Some(gpa), ..Self::default() };
    }

    /// A page that a TLB may still hold a lost right to.
    pub fn stale(&self) -> Option<u64> {
        self.stale
    }

    /// Only a flush that names no address and no PCID, and takes global pages in, is sure to reach
    /// another VMPL's translation.
    pub fn invlpgb(&mut self, rax: u64, quirks: Quirks) -> Result<(), Fault> {
        if rax & RESERVED != 0 {
            return Err(Fault::GeneralProtection);
        }
        self.flushing = true;
        if rax & (ADDRESS_OR_PCID | GLOBAL) == GLOBAL {
            self.syncs_left = if quirks.has(Quirks::ONE_TLBSYNC) { 1 } else { 2 };
        }
        Ok(())
    }

    /// Says whether there is an INVLPGB to wait for.
    pub fn tlbsync(&mut self) -> bool {
        if self.syncs_left == 1 {
            self.stale = None;
        }
        self.syncs_left = self.syncs_left.saturating_sub(1);
        core::mem::take(&mut self.flushing)
    }
}
