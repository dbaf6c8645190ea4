//! Restricted injection, as KVM does it: one vector at a time in the doorbell page, an #HV whatever
//! IF says unless one is outstanding, and always an explicit EOI.

use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

use nsgx_abi::snp::ghcb::Doorbell;

use crate::apic::Apic;

/// Moves an NMI and the vector `next` from `apic` to the doorbell's first word, as far as there is
/// room. With `flags` it rings even if there is neither. Says whether to raise #HV.
pub fn ring(pending: &AtomicU64, apic: &mut Apic, next: Option<u8>, flags: u16) -> bool {
    let mut news = flags | if core::mem::take(&mut apic.nmi) { Doorbell::NMI } else { 0 };
    if let Some(vector) = next
        && pending.load(SeqCst) as u16 & Doorbell::VECTOR == 0
    {
        apic.acknowledge(vector);
        news |= u16::from(vector);
    }
    let signal = u64::from(Doorbell::NO_FURTHER_SIGNAL);
    news != 0 && pending.fetch_or(u64::from(news) | signal, SeqCst) & signal == 0
}
