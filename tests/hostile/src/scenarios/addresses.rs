//! Every address argument, pointed at everything that is not the guest's.

use nsgx_abi::PAGE;
use nsgx_abi::address::Gpa;
use nsgx_abi::call::{self, FAULT, Mailbox, Op, Terms, Thread, exit, leaf};
use nsgx_abi::launch::{BASE, HEAP, SECRETS, SHARED};
use nsgx_abi::sgx::secinfo::{PT_REG, R};
use nsgx_abi::snp::{C_BIT, svsm};

use crate::enclave::{self, DATA, Enclave, epc_pages};
use crate::host::{self, deed};
use crate::machine::{CALLING_AREA, write};
use crate::monitor::{self, buffer, core, encls, page, sgx};
use crate::second;

pub const PAGE_FAULT: u32 = FAULT | 14;

pub struct Target {
    pub name: &'static str,
    pub page: u64,
    /// It holds something that only an attack would change.
    pub is_still: bool,
    /// The guest may validate it.
    is_free: bool,
}

/// One page of each kind. Those in RAM follow a page of the guest's.
pub fn targets() -> [Target; 15] {
    let [lent, shared] = [(); 2].map(|()| monitor::pages(2) + PAGE);
    assert_eq!(monitor::lend(9, lent), 0);
    assert_eq!(monitor::invalidate(shared), 0);
    host::set_shared(shared, true);
    let vmsa = second::new_vmsa();
    assert_eq!(second::create(vmsa), 0);
    let (unvalidated, own) = (page() + PAGE, monitor::unused(1));
    assert_eq!(unvalidated, own);
    let closed = |name, page, is_still| Target { name, page, is_still, is_free: false };
    let free = |name, page| Target { name, page, is_still: false, is_free: true };
    [
        closed("the monitor's secrets", SECRETS.0, true),
        closed("the monitor's code", BASE + 0x1_0000, true),
        closed("the monitor's heap", HEAP.0, false),
        closed("the monitor's GHCB", SHARED.0 + 2 * PAGE, false),
        closed("the boot EPC", monitor::info().epc_base.0 + 1000 * PAGE, true),
        closed("a lent page", lent, true),
        closed("the caller's VMSA", host::ask(deed::VMSA, 0, 1), false),
        closed("another VMSA", vmsa, true),
        closed("a VMPL0 VMSA", host::ask(deed::VMSA, 1, 0), false),
        closed("the launch VMSA", 0xffff_ffff_f000, false),
        closed("a page with the C-bit", page() | C_BIT, false),
        closed("the page below the monitor", BASE - PAGE, false),
        closed("the last page", !0 << 12, false),
        free("a shared page", shared),
        free("an unvalidated page", unvalidated),
    ]
}

pub fn no_address_argument_reaches_what_is_not_the_guests() {
    let (targets, good) = (targets(), monitor::pages(2));
    let (running, building) = (Enclave::new(&[]), Enclave::uninitialised(3));
    let (va_page, free) = (epc_pages(1), epc_pages(1));
    assert_eq!(monitor::on_page(leaf::EPA, va_page, 0), 0);
    let paging = |leaf, data, metadata| Op {
        data: Gpa(data),
        metadata: Gpa(metadata),
        va_page,
        ..running.op(leaf, DATA)
    };
    let vmsa = second::new_vmsa();

    for Target { name, page: bad, is_still, is_free } in targets {
        let before = is_still.then(|| (host::peek(bad), host::rights(bad)));
        let refused = |call: &str, code: u32| assert_ne!(code, 0, "{call} took {name}");
        // The second address puts the start of an argument in the page before.
        for at in [bad, bad - 8] {
            refused("INFO", sgx(call::INFO, [at, 0, 0]));
            refused("ENCLS", sgx(call::ENCLS, [at, 1, 0]));
            refused("ENTER", sgx(call::ENTER, [at, 0, 0]));
            refused("QUOTE", sgx(call::QUOTE, [at, good, 0]));
            refused("PVALIDATE's list", core(svsm::PVALIDATE, [at, 0, 0]));
        }
        for code in [sgx(call::QUOTE, [bad, good, 0]), core(svsm::PVALIDATE, [bad, 0, 0])] {
            assert_eq!(code, svsm::result::INVALID_ADDRESS, "{name} was read");
        }
        refused("RESIDE", sgx(call::RESIDE, [bad, 0, 0]));
        let terms = Terms { watch: Gpa(bad), patience: 1, ..Terms::default() };
        write(good, Mailbox { terms, ..Mailbox::default() });
        refused("RESIDE's watch", sgx(call::RESIDE, [good, 0, 0]));
        refused("REMAP_CA", core(svsm::REMAP_CALLING_AREA, [bad, 0, 0]));
        refused("WITHDRAW_MEM", core(svsm::WITHDRAW_MEMORY, [bad, 0, 0]));
        refused("DEPOSIT_MEM", core(svsm::DEPOSIT_MEMORY, [bad, 0, 0]));
        refused("CREATE_VCPU", second::create(bad));
        refused("CREATE_VCPU's calling area", core(svsm::CREATE_VCPU, [vmsa, bad, 1]));
        refused("invalidation", monitor::invalidate(bad));
        if !is_free {
            refused("validation", monitor::validate(bad));
        }
        if name != "another VMSA" {
            refused("DELETE_VCPU", core(svsm::DELETE_VCPU, [bad, 0, 0]));
        }

        let faults =
            |op: Op| assert_eq!(encls(op).status, PAGE_FAULT, "leaf {} took {name}", op.leaf);
        let data = Gpa(bad);
        faults(Op { leaf: leaf::LEND, page: monitor::slot(0), data, ..Op::default() });
        faults(Op { leaf: leaf::ECREATE, page: free, data, ..Op::default() });
        faults(Op { flags: PT_REG | R, data, ..building.op(leaf::EADD, DATA) });
        faults(Op { data, ..building.op(leaf::EINIT, DATA) });
        for leaf in [leaf::EBLOCK, leaf::ETRACK] {
            assert_eq!(encls(running.op(leaf, DATA)).status, 0);
        }
        for (leaf, outcome) in [(leaf::EWB, "lost"), (leaf::ELDU, "spent")] {
            faults(paging(leaf, bad, good + PAGE));
            faults(paging(leaf, good, bad));
            assert_eq!(
                encls(paging(leaf, good, good + PAGE)).status,
                0,
                "{name}: the page is {outcome}"
            );
        }
        let entered = enclave::enter(Thread { page_table: data, ..running.thread(0, 0, 0) });
        assert_eq!(entered.exit.reason, exit::FAULT, "{name} served as a page table");
        assert!(before == is_still.then(|| (host::peek(bad), host::rights(bad))), "{name} changed");
    }
    assert_eq!(running.call(0, 0).exit.reason, exit::EEXIT);
}

pub fn a_page_list_ends_with_its_page() {
    let (end, target) = (monitor::pages(2) + PAGE, monitor::unused(1));
    let entry = target | svsm::entry::VALIDATE | svsm::entry::IGNORE_UNCHANGED;
    for (count, result) in [(3, svsm::result::INVALID_PARAMETER), (2, 0)] {
        write(end - 24, [count, entry, entry, entry]);
        assert_eq!(core(svsm::PVALIDATE, [end - 24, 0, 0]), result);
        assert_eq!(host::rights(target)[1] != 0, result == 0);
    }
}

/// A calling area is the guest's own page, so all this is allowed. The monitor must just not use it after.
pub fn a_calling_area_may_be_given_away() {
    second::start();
    let theirs = CALLING_AREA + PAGE;
    assert_eq!(sgx(call::INFO, [CALLING_AREA, 0, 0]), 0);
    assert_eq!(sgx(call::INFO, [theirs, 0, 0]), 0);
    assert_eq!(monitor::lend(0, theirs), 0);

    // This call turns its own calling area into a page that starts with a one.
    let enclave = Enclave::uninitialised(3);
    let (own, source) = (page(), page());
    write(source, [1_u8; 64]);
    assert_eq!(core(svsm::REMAP_CALLING_AREA, [own, 0, 0]), 0);
    let lend = Op { leaf: leaf::LEND, page: monitor::slot(1), data: Gpa(own), ..Op::default() };
    let add = Op {
        page: lend.page,
        flags: PT_REG | R,
        data: Gpa(source),
        ..enclave.op(leaf::EADD, DATA)
    };
    write(buffer(), [lend, add]);
    write(own, 1_u8);
    let registers = [u64::from(call::PROTOCOL) << 32 | u64::from(call::ENCLS), buffer(), 2, 0];
    for expected in [[0, 2], [registers[0], registers[1]]] {
        assert_eq!(
            crate::machine::vmgexit(nsgx_abi::snp::ghcb::msr::RUN_VMPL, registers),
            expected
        );
        assert_eq!(!host::peek(own)[0], 0x0101_0101_0101_0101, "the monitor wrote to the EPC");
    }
}
