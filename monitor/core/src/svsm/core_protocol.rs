//! The core protocol (SVSM specification, chapter 6), through which stock OVMF and Linux run.

use nsgx_abi::address::Gpa;
use nsgx_abi::launch::Span;
use nsgx_abi::snp::svsm::{self, PageList, entry, result};
use nsgx_abi::snp::vmsa::{EFER_SVME, Vmsa};
use nsgx_abi::{LARGE_PAGE, PAGE, call};

use super::{Arguments, Failure, GUEST_FEATURES, Vcpu, aligned, require};
use crate::memory::{Refusal, room};
use crate::{Hardware, Monitor};

#[inline(never)]
pub(super) fn call<H: Hardware>(
    monitor: &Monitor<H>,
    cpu: &H,
    number: u32,
    arguments: &mut Arguments,
) -> Result<(), Failure> {
    match number {
        svsm::REMAP_CALLING_AREA => remap_calling_area(monitor, cpu, aligned(arguments.rcx, PAGE)?),
        svsm::PVALIDATE => pvalidate(monitor, cpu, aligned(arguments.rcx, 8)?),
        svsm::CREATE_VCPU => create_vcpu(monitor, cpu, arguments),
        svsm::DELETE_VCPU => delete_vcpu(monitor, cpu, aligned(arguments.rcx, PAGE)?),
        // The monitor never asks for memory, so it takes none and has none to give back.
        svsm::DEPOSIT_MEMORY => Err(Failure(result::INVALID_REQUEST)),
        svsm::WITHDRAW_MEMORY => {
            Ok(monitor.memory.write(cpu, aligned(arguments.rcx, 8)?, &0_u16)?)
        }
        svsm::QUERY_PROTOCOL => {
            arguments.rcx = query_protocol(monitor, arguments.rcx);
            Ok(())
        }
        // Bit 0 asks whether vTOM can be configured. It can't.
        svsm::CONFIGURE_VTOM if arguments.rcx == 1 => {
            arguments.rcx = 0;
            Ok(())
        }
        svsm::CONFIGURE_VTOM => Err(Failure(result::INVALID_REQUEST)),
        _ => Err(Failure(result::UNSUPPORTED_CALL)),
    }
}

fn remap_calling_area<H: Hardware>(
    monitor: &Monitor<H>,
    cpu: &H,
    calling_area: Gpa,
) -> Result<(), Failure> {
    monitor.memory.write(cpu, calling_area, &0_u16)?;
    if let Some(vcpu) = monitor.vcpus.of(cpu).lock().as_mut() {
        vcpu.calling_area = calling_area;
    }
    Ok(())
}

fn pvalidate<H: Hardware>(monitor: &Monitor<H>, cpu: &H, address: Gpa) -> Result<(), Failure> {
    let mut list: PageList = monitor.memory.read(cpu, address)?;
    // The header takes the place of one entry, and the list may not leave its page.
    require(list.next < list.count && usize::from(list.count) < room(address) / 8)?;
    let entries = (address.0..=u64::MAX).step_by(8).skip(1).take(list.count.into());
    let outcome = entries.skip(list.next.into()).try_for_each(|entry| {
        pvalidate_one(monitor, cpu, monitor.memory.read(cpu, Gpa(entry))?)?;
        list.next = list.next.saturating_add(1);
        Ok(())
    });
    monitor.memory.write(cpu, address, &list)?;
    outcome
}

fn pvalidate_one<H: Hardware>(monitor: &Monitor<H>, cpu: &H, request: u64) -> Result<(), Failure> {
    require(request & entry::RESERVED == 0)?;
    let size = if request & entry::LARGE == 0 { PAGE } else { LARGE_PAGE };
    let page = Span { start: aligned(Gpa(request).page().0, size)?, size };
    let outcome = if request & entry::VALIDATE == 0 {
        monitor.memory.invalidate(cpu, page)
    } else {
        monitor.memory.validate(cpu, page)
    };
    match outcome {
        Err(Refusal::Unchanged) if request & entry::IGNORE_UNCHANGED != 0 => Ok(()),
        outcome => Ok(outcome?),
    }
}

/// The new vCPU replaces any that its CPU had: Linux never deletes those of the firmware.
fn create_vcpu<H: Hardware>(
    monitor: &Monitor<H>,
    cpu: &H,
    arguments: &Arguments,
) -> Result<(), Failure> {
    let (vmsa, calling_area) = (aligned(arguments.rcx, PAGE)?, aligned(arguments.rdx, PAGE)?);
    let seat = monitor.vcpus.0.get((arguments.r8 & 0xffff_ffff) as usize);
    let seat = seat.ok_or(Failure(result::INVALID_PARAMETER))?;
    if vmsa == calling_area {
        return Err(Failure(result::INVALID_ADDRESS));
    }
    monitor.memory.read::<u8>(cpu, calling_area)?;
    let acceptable =
        |vmsa: &Vmsa| vmsa.efer & EFER_SVME != 0 && vmsa.sev_features == GUEST_FEATURES;
    monitor.memory.create_vmsa(cpu, vmsa, acceptable)?;
    *seat.lock() = Some(Vcpu { vmsa, calling_area });
    Ok(())
}

fn delete_vcpu<H: Hardware>(monitor: &Monitor<H>, cpu: &H, vmsa: Gpa) -> Result<(), Failure> {
    let is_caller = monitor.vcpus.of(cpu).lock().is_some_and(|vcpu| vcpu.vmsa == vmsa);
    require(!is_caller)?;
    match monitor.memory.delete_vmsa(cpu, vmsa) {
        Err(Refusal::Address) => return Err(Failure(result::INVALID_PARAMETER)),
        outcome => outcome?,
    }
    for seat in &monitor.vcpus.0 {
        seat.lock().take_if(|vcpu| vcpu.vmsa == vmsa);
    }
    Ok(())
}

/// From a protocol and a version, to its highest and lowest versions, or zero.
fn query_protocol<H: Hardware>(monitor: &Monitor<H>, query: u64) -> u64 {
    let highest = match u32::try_from(query >> 32) {
        Ok(svsm::CORE_PROTOCOL) => u64::from(svsm::CORE_VERSION),
        Ok(call::PROTOCOL) if monitor.offers_sgx => u64::from(call::VERSION),
        _ => 0,
    };
    if (1..=highest).contains(&(query & 0xffff_ffff)) { highest << 32 | 1 } else { 0 }
}
