//! LEND and RECLAIM, which grow and shrink the EPC. Intel has neither.
//!
//! The platform may wait for other CPUs when a frame changes owner, and one of those may be
//! waiting for the slot's lock. So the slot is marked, not locked, meanwhile.

use core::sync::atomic::Ordering::Relaxed;

use nsgx_abi::PAGE;
use nsgx_abi::call::Op;

use super::{GP, Outcome, PF};
use crate::epcm::{Page, Vacancy};
use crate::{Machine, Platform, require};

impl Machine {
    /// How many slots have a page behind them.
    pub fn lent_pages(&self) -> u64 {
        self.lent_pages.load(Relaxed)
    }

    pub(super) fn lend(&self, platform: &impl Platform, op: &Op) -> Outcome {
        let page = self.operand(op.page)?;
        require(page.number.0 >= self.boot_pages && op.data.is_aligned(PAGE), GP)?;
        change(page, Vacancy::Unbacked, Vacancy::InTransit)?;

        let backed = platform.back_epc(page.number, op.data);
        self.lent_pages.fetch_add(backed.is_ok().into(), Relaxed);
        let state = if backed.is_ok() { Vacancy::Free } else { Vacancy::Unbacked };
        change(page, Vacancy::InTransit, state)?;
        Ok(backed?)
    }

    pub(super) fn reclaim(&self, platform: &impl Platform, op: &mut Op) -> Outcome {
        let page = self.operand(op.page)?;
        require(page.number.0 >= self.boot_pages, GP)?;
        change(page, Vacancy::Free, Vacancy::InTransit)?;

        op.data = platform.release_epc(page.number);
        self.lent_pages.fetch_sub(1, Relaxed);
        change(page, Vacancy::InTransit, Vacancy::Unbacked)
    }
}

fn change(page: Page, from: Vacancy, to: Vacancy) -> Outcome {
    let _lock = page.lock();
    require(page.is_vacant(from), PF)?;
    page.set_vacancy(to);
    Ok(())
}
