//! Any mix of SVSM calls, SGX leaves, threads and a hostile host, on a few pages that they all fight
//! over. The fuzz target `monitor` and the tests feed it bytes.

use arbitrary::{Result, Unstructured};
use nsgx_abi::address::{EpcPage, Gpa, Gva};
use nsgx_abi::call::{self, Mailbox, Op, Terms, leaf, mail};
use nsgx_abi::launch::BASE;
use nsgx_abi::sgx::enclu;
use nsgx_abi::snp::svsm::{self, entry};
use nsgx_abi::{LARGE_PAGE, PAGE};

use crate::{BOOT_PAGES, DATA, Enclave, MAX_PAGES, Machine, OUTSIDE, RAM, Step, Vcpu, World};

const PAGES: u64 = 4;
/// In the second large page, so that calls for it meet those for its small ones.
const ARENA: u64 = LARGE_PAGE;
/// The address of an enclave at which pages are added.
const ADDED: u64 = DATA + PAGE;

struct Mix {
    vcpus: [Vcpu; 2],
    enclaves: [Enclave; 2],
    /// Whether the host swaps pages. It could stop the VM by swapping one that is in use as EPC, so
    /// then none is used.
    is_hostile: bool,
}

/// Returns how many steps succeeded, and how many were refused.
pub fn run(bytes: &[u8]) -> [usize; 2] {
    let mut input = Unstructured::new(bytes);
    // The last CPU's VMSA is fought over too.
    let [first, second, _] = Machine::launch();
    let enclaves = [0, 1].map(|index| Enclave::build(&first, index, &[]));
    let mix =
        Mix { vcpus: [first, second], enclaves, is_hostile: input.arbitrary().unwrap_or(false) };
    let mut counts = [0; 2];
    while let (false, Ok(code)) = (input.is_empty(), mix.step(&mut input)) {
        counts[usize::from(code != 0)] += 1;
    }
    counts
}

fn in_arena(input: &mut Unstructured) -> Result<Gpa> {
    Ok(Gpa(ARENA + input.int_in_range(0..=PAGES - 1)? * PAGE))
}

impl Mix {
    /// Mostly a page of the arena, and now and then one that is not the guest's.
    fn page(&self, input: &mut Unstructured) -> Result<Gpa> {
        let own = self.vcpus[0].cpu.own;
        let others = [own.boot_epc.start, own.boot_vmsa, Gpa(RAM), Gpa(BASE), Gpa(!0).page()];
        if input.ratio(1, 12)? { input.choose(&others).copied() } else { in_arena(input) }
    }

    fn thread(input: &mut Unstructured) -> Result<Vec<Step>> {
        let step = |input: &mut Unstructured| {
            let address = *input.choose(&[OUTSIDE, OUTSIDE + PAGE, DATA, ADDED])?;
            let all = [
                Step::Read(address),
                Step::Read(address),
                Step::Write(address, 1),
                Step::Signal,
                Step::Tick,
            ];
            input.choose(&all).copied()
        };
        (0..input.int_in_range(1..=3)?).map(|_| step(input)).collect()
    }

    fn leaf(&self, input: &mut Unstructured, enclave: &Enclave) -> Result<Op> {
        let leaves = [
            leaf::EAUG,
            leaf::EREMOVE,
            leaf::EPA,
            leaf::EBLOCK,
            leaf::ETRACK,
            leaf::EWB,
            leaf::ELDU,
            leaf::ECREATE,
        ];
        let first = if self.is_hostile { 2 * Enclave::PAGES } else { BOOT_PAGES };
        let mut page = || input.int_in_range(first..=first + 2).map(EpcPage);
        Ok(Op {
            page: page()?,
            va_page: page()?,
            leaf: *input.choose(&leaves)?,
            secs: enclave.secs,
            address: Gva(ADDED),
            data: self.page(input)?,
            metadata: self.page(input)?,
            ..Op::default()
        })
    }

    fn step(&self, input: &mut Unstructured) -> Result<u32> {
        let (vcpu, enclave) = (input.choose(&self.vcpus)?, input.choose(&self.enclaves)?);
        let (page, slot) = (self.page(input)?, input.int_in_range(0..=2)?);
        vcpu.cpu.ambush.take();
        if self.is_hostile && input.ratio(1, 6)? {
            let (delay, target) = (input.int_in_range(0..=24)?, in_arena(input)?);
            let swap = move |world: &mut World| world.swap(target);
            vcpu.cpu.ambush.replace(Some((delay, Box::new(swap))));
        }
        Ok(match input.int_in_range(0..=15)? {
            0..=2 => vcpu.pvalidate(page, entry::VALIDATE),
            3 => vcpu.pvalidate(page, 0),
            4 if input.ratio(1, 8)? => {
                vcpu.pvalidate(Gpa(ARENA), entry::LARGE | input.arbitrary::<u64>()? & 0xc)
            }
            4 => vcpu.pvalidate(page, input.arbitrary::<u64>()? & 0xfff),
            5 => {
                let vmpl = input.int_in_range(0..=1)?;
                vcpu.create_vcpu(page, |vmsa| vmsa.vmpl = vmpl)
            }
            6 => vcpu.core(svsm::DELETE_VCPU, [page.0, 0, 0]),
            7 => vcpu.lend(slot, page),
            8 => vcpu.reclaim(*input.choose(&[slot, slot, MAX_PAGES])?),
            9 | 10 => {
                enclave.map(vcpu, *input.choose(&[OUTSIDE, OUTSIDE + PAGE, ADDED])?, page);
                input.ratio(1, 4)?.then(|| enclave.flush(vcpu));
                enclave.run(vcpu, &Self::thread(input)?).reason
            }
            11 => {
                enclave
                    .enter(
                        vcpu,
                        *input.choose(&[enclu::EENTER, enclu::ERESUME])?,
                        &Self::thread(input)?,
                    )
                    .reason
            }
            12 if input.ratio(1, 3)? => {
                let terms = Terms { watch: self.page(input)?, patience: 2, ..Terms::default() };
                let (thread, desk) = (enclave.thread(enclu::EENTER), self.page(input)?);
                let state = *input.choose(&[0, mail::POSTED, mail::DONE, desk.0 | mail::BOUND])?;
                let posted = Mailbox { thread, state: mail::POSTED, terms, ..Mailbox::default() };
                vcpu.put(desk, &posted);
                vcpu.put(page, &Mailbox { state, ..posted });
                vcpu.cpu.steps.replace(Self::thread(input)?.into());
                vcpu.call(call::PROTOCOL, call::RESIDE, [page.0, 0, 0]).0
            }
            12 | 13 => vcpu.encls(self.leaf(input, enclave)?).status,
            14 => {
                vcpu.call(
                    call::PROTOCOL,
                    *input.choose(&[0, 1, 2, 3, 4, call::INTERRUPT, 99])?,
                    [page.0, self.page(input)?.0, 0],
                )
                .0
            }
            _ => vcpu.core(
                *input.choose(&[
                    svsm::PVALIDATE,
                    svsm::WITHDRAW_MEMORY,
                    svsm::QUERY_PROTOCOL,
                    99,
                ])?,
                [page.0, 0, 0],
            ),
        })
    }
}
