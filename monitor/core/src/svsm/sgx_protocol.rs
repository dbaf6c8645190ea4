//! The monitor's own protocol. [`nsgx_abi::call`] describes each call.

use core::mem::offset_of;

use nsgx_abi::address::{EpcPage, Gpa};
use nsgx_abi::call::{self, Info, Mailbox, Op, Terms, Thread, exit, mail};
use nsgx_abi::evidence::{Evidence, Receipt};
use nsgx_abi::snp::svsm::result;
use nsgx_sgx::NotGuestMemory;
use sha2::{Digest, Sha256};
use spin::RelaxStrategy;
use zerocopy::IntoBytes;

use super::{Arguments, Failure, aligned, require};
use crate::enclave::Call;
use crate::{Hardware, Monitor};

/// Of a mailbox, which thus lies in one page.
const ALIGNMENT: u64 = 512;
const STATE: usize = offset_of!(Mailbox, state);

pub(super) fn call<H: Hardware>(
    monitor: &Monitor<H>,
    cpu: &H,
    number: u32,
    arguments: &mut Arguments,
    thread: &mut Thread,
) -> Result<(), Failure> {
    match number {
        call::INFO => info(monitor, cpu, aligned(arguments.rcx, 8)?),
        call::ENCLS => encls(monitor, cpu, arguments),
        call::ENTER => enter(monitor, cpu, [aligned(arguments.rcx, 8)?; 2], thread),
        call::FLUSH => {
            monitor.memory.shadows().flush(cpu, arguments.rcx, arguments.rdx..arguments.r8);
            Ok(())
        }
        call::QUOTE => quote(monitor, cpu, arguments),
        call::RESIDE => {
            let mailbox = aligned(arguments.rcx, ALIGNMENT)?;
            arguments.rcx = reside(monitor, cpu, mailbox, thread)?.into();
            Ok(())
        }
        call::INTERRUPT => {
            let secs = arguments.rcx.try_into().ok().map(EpcPage);
            let enclave = secs.and_then(|secs| monitor.sgx.enclave_id(secs));
            let enclave = enclave.ok_or(Failure(result::INVALID_PARAMETER))?;
            monitor.memory.shadows().presences().interrupt(cpu, enclave);
            Ok(())
        }
        _ => Err(Failure(result::UNSUPPORTED_CALL)),
    }
}

#[inline(never)]
fn info<H: Hardware>(monitor: &Monitor<H>, cpu: &H, address: Gpa) -> Result<(), Failure> {
    let info = Info {
        valid_pages: monitor.sgx.valid_pages(),
        shadow_faults: monitor.memory.shadows().presences().faults(),
        lent_pages: monitor.sgx.lent_pages(),
        ..monitor.info
    };
    Ok(monitor.memory.write(cpu, address, &info)?)
}

#[inline(never)]
fn encls<H: Hardware>(
    monitor: &Monitor<H>,
    cpu: &H,
    arguments: &mut Arguments,
) -> Result<(), Failure> {
    let first = aligned(core::mem::take(&mut arguments.rcx), 8)?;
    let call = Call::new(monitor, cpu);
    let addresses = (first.0..=u64::MAX).step_by(size_of::<Op>()).map(Gpa);
    for (done, address) in (1..=arguments.rdx.min(call::MAX_OPS)).zip(addresses) {
        let mut op: Op = monitor.memory.read(cpu, address)?;
        monitor.sgx.encls(&call, &mut op);
        monitor.memory.write(cpu, address, &op)?;
        if op.status != 0 {
            break;
        }
        arguments.rcx = done;
    }
    Ok(())
}

/// Runs the thread at `address` with the registers at `desk`, where its results go.
#[inline(never)]
fn enter<H: Hardware>(
    monitor: &Monitor<H>,
    cpu: &H,
    [address, desk]: [Gpa; 2],
    thread: &mut Thread,
) -> Result<(), Failure> {
    monitor.memory.read_bytes(cpu, address, thread.as_mut_bytes())?;
    if desk != address {
        monitor.memory.read_bytes(cpu, desk, thread.registers.as_mut_bytes())?;
    }
    let unknown = u64::from(thread.flags & !call::FIVE_LEVELS);
    require(thread.reserved.iter().fold(unknown, |all, word| all | word) == 0)?;
    thread.exit = Call::new(monitor, cpu).run(thread);
    // Only these are results.
    let results = thread.as_bytes().first_chunk::<{ offset_of!(Thread, page_table) }>();
    Ok(monitor.memory.write_bytes(cpu, desk, results.ok_or(NotGuestMemory)?)?)
}

/// Returns whether it ran out of patience. No page stays pinned while it waits.
#[inline(never)]
fn reside<H: Hardware>(
    monitor: &Monitor<H>,
    cpu: &H,
    mailbox: Gpa,
    thread: &mut Thread,
) -> Result<bool, Failure> {
    /// Bounds the call on a host that gives the monitor no timer.
    const TURNS: u32 = 1 << 20;
    let (memory, field) = (&monitor.memory, |offset| mailbox.offset() | offset);
    let terms: Terms = memory.read(cpu, Gpa(mailbox.0 | offset_of!(Mailbox, terms) as u64))?;
    let (state, mut patience) = (field(STATE), terms.patience);
    cpu.start_slice(terms.slice);
    for _ in 0..TURNS {
        cpu.take_event();
        let watched = memory.with_page(terms.watch, |page| cpu.load(page, terms.watch.offset()))?;
        if cpu.slice_is_over() || watched & terms.mask != 0 || patience == 0 {
            break;
        }
        let (found, recalled, mut claimed) = memory.with_page(mailbox, |page| {
            let found = cpu.load(page, state)?;
            let recalled = cpu.load(page, field(offset_of!(Mailbox, recalled)))? != 0;
            let claimed = found == mail::POSTED && cpu.swap(page, state, found, mail::CLAIMED)?;
            Ok((found, recalled, claimed))
        })?;
        if claimed {
            enter(monitor, cpu, [mailbox; 2], thread)?;
            memory.with_page(mailbox, |page| cpu.store(page, state, mail::DONE))?;
        } else if found % ALIGNMENT == mail::BOUND {
            claimed = serve_desk(monitor, cpu, mailbox, found, thread)?;
        }
        patience = if claimed { terms.patience } else { patience.saturating_sub(1) };
        // The thread's AEX may have taken the end of the slice.
        if recalled || (claimed && thread.exit.reason == exit::INTERRUPT) {
            break;
        }
        H::Relax::relax();
    }
    Ok(patience == 0)
}

/// Returns whether a thread ran. `bound` is the mailbox's state.
fn serve_desk<H: Hardware>(
    monitor: &Monitor<H>,
    cpu: &H,
    mailbox: Gpa,
    bound: u64,
    thread: &mut Thread,
) -> Result<bool, Failure> {
    let (memory, desk) = (&monitor.memory, Gpa(bound ^ mail::BOUND));
    let [state, answered] = [STATE, offset_of!(Mailbox, answered)].map(|at| mailbox.offset() | at);
    let posted = || memory.with_page(desk, |page| cpu.load(page, desk.offset() | STATE)).ok();
    let claim = || memory.with_page(mailbox, |page| cpu.swap(page, state, bound, mail::CLAIMED));
    if posted() != Some(mail::POSTED) || !claim()? {
        return Ok(false);
    }
    // Until now the guest could take the desk back, and bind it anew.
    let is_posted = posted() == Some(mail::POSTED);
    if is_posted {
        enter(monitor, cpu, [mailbox, desk], thread)?;
        let eexits = (thread.exit.reason == exit::EEXIT).into();
        memory.with_page(mailbox, |page| {
            cpu.store(page, answered, cpu.load(page, answered)?.wrapping_add(eexits))
        })?;
        memory.with_page(desk, |page| cpu.store(page, desk.offset() | STATE, mail::DONE))?;
    }
    memory.with_page(mailbox, |page| cpu.store(page, state, bound))?;
    Ok(is_posted)
}

#[inline(never)]
fn quote<H: Hardware>(monitor: &Monitor<H>, cpu: &H, arguments: &Arguments) -> Result<(), Failure> {
    let (report, to) = (aligned(arguments.rcx, 8)?, aligned(arguments.rdx, 8)?);
    let report: [u8; _] = monitor.memory.read(cpu, report)?;
    require(monitor.sgx.verify_quoting_report(&report))?;
    let signed = report.first_chunk().and_then(|body| monitor.keys.quote(cpu, body));
    let mut evidence = signed.ok_or(Failure(result::INVALID_REQUEST))?;
    if arguments.r8 != 0 {
        receipt(monitor, cpu, &mut evidence, aligned(arguments.r8, 8)?)?;
    }
    Ok(monitor.memory.write(cpu, to, &evidence)?)
}

/// The digest is of our own copy of the evidence, so no caller chooses what the report says.
#[inline(never)]
fn receipt<H: Hardware>(
    monitor: &Monitor<H>,
    cpu: &H,
    evidence: &mut Evidence,
    address: Gpa,
) -> Result<(), Failure> {
    const REFUSED: Failure = Failure(result::INVALID_PARAMETER);
    let asked: Receipt = monitor.memory.read(cpu, address)?;
    let table = asked.certificates.get(..asked.certificates_size.into()).ok_or(REFUSED)?;
    evidence.announce_certificates(asked.certificates_size);
    let hash = Sha256::new().chain_update(asked.nonce).chain_update(evidence.as_bytes());
    let digest = hash.chain_update(table).finalize().into();
    let report = monitor.sgx.report_as_quoting(&asked.target, digest).ok_or(REFUSED)?;
    let to = address.checked_add(offset_of!(Receipt, report) as u64).ok_or(NotGuestMemory)?;
    Ok(monitor.memory.write(cpu, to, &report)?)
}
