//! The enclave that most tests use, with a page in each state, built as a driver would build it.

use std::collections::BTreeMap;
use std::sync::Arc;

use sgxs::sgxs::{Meas, MeasEAdd, MeasECreate, MeasEExtend, SecinfoTruncated, SgxsWrite};
use sha2::{Digest, Sha256};
use zerocopy::Immutable;

use super::*;

pub const BASE: u64 = 0x7f12_3450_0000;
pub const SIZE: u64 = 32 * PAGE;

/// Starts with an ENCLU.
pub const CODE: u64 = BASE;
pub const TCS: u64 = BASE + PAGE;
/// Two frames.
pub const SSA: u64 = BASE + 2 * PAGE;
pub const TCS_2: u64 = BASE + 4 * PAGE;
pub const SSA_2: u64 = BASE + 5 * PAGE;
/// Where a [`Cpu`] keeps the operands of leaves.
pub const DATA: u64 = BASE + 7 * PAGE;
/// Readable, writable and full of [`HEAP_BYTE`].
pub const HEAP: u64 = BASE + 8 * PAGE;
pub const READ_ONLY: u64 = BASE + 9 * PAGE;
pub const NO_RIGHTS: u64 = BASE + 10 * PAGE;
/// Blocked and tracked after EINIT.
pub const BLOCKED_PAGE: u64 = BASE + 11 * PAGE;
/// Trimmed and tracked after EINIT, and not accepted.
pub const TRIMMED_PAGE: u64 = BASE + 12 * PAGE;
/// Added after EINIT, and not accepted.
pub const PENDING_PAGE: u64 = BASE + 13 * PAGE;
/// In the application's page table, and not in the EPC.
pub const HOLE: u64 = BASE + 14 * PAGE;
/// In neither.
pub const UNMAPPED: u64 = BASE + 15 * PAGE;
/// A page of the application, just past ELRANGE.
pub const OUTSIDE: u64 = BASE + SIZE;

pub const HEAP_BYTE: u8 = 0x48;
pub const ENTRY: u64 = CODE + 0x40;
/// GPRSGX of the first frame of [`TCS`].
pub const GPRSGX: u64 = SSA + PAGE - 184;
pub const NON_CANONICAL: u64 = 1 << 47;

/// What an enclave is made from.
pub struct Plan {
    pub secs: Secs,
    /// That at [`TCS`].
    pub tcs: Tcs,
    pub code: Vec<u8>,
    /// All but the measurement, the key and the signature.
    pub sig: SigStruct,
    pub signer: &'static Signer,
}

impl Plan {
    pub fn new(change: impl FnOnce(&mut Self)) -> Self {
        let attributes = Attributes { flags: attribute::MODE64BIT, xfrm: 3 };
        let mut plan = Self {
            secs: Secs {
                size: SIZE,
                base: BASE,
                ssa_frame_size: 1,
                attributes,
                ..Secs::new_zeroed()
            },
            tcs: tcs_with_frames_at(SSA),
            code: enclu::OPCODE.to_vec(),
            sig: SigStruct {
                header: SigStruct::HEADER,
                header2: SigStruct::HEADER2,
                exponent: 3,
                isv_prod_id: 0x1234,
                isv_svn: 7,
                ..SigStruct::new_zeroed()
            },
            signer: &SIGNERS[0],
        };
        change(&mut plan);
        plan
    }

    pub fn set(&mut self, attributes: u64) {
        self.secs.attributes.flags |= attributes;
    }
}

pub fn tcs_with_frames_at(ssa: u64) -> Tcs {
    Tcs {
        ossa: ssa - BASE,
        nssa: 2,
        oentry: ENTRY - BASE,
        ofs_base: DATA - BASE,
        ogs_base: HEAP - BASE,
        ..Tcs::default()
    }
}

pub struct Enclave {
    pub world: Arc<World>,
    pub space: Space,
    pub secs: EpcPage,
    pub plan: Plan,
    pub pages: BTreeMap<u64, EpcPage>,
    /// What has been measured, as the `sgxs` crate encodes it.
    stream: Vec<u8>,
}

impl Enclave {
    /// After ECREATE.
    pub fn create(world: &Arc<World>, plan: Plan) -> Self {
        let (page, data) = (world.free_page(), world.buffer(&plan.secs));
        world.must(Op { leaf: leaf::ECREATE, page, data, ..Op::default() });
        let mut stream = Vec::new();
        let ecreate = MeasECreate { ssaframesize: plan.secs.ssa_frame_size, size: plan.secs.size };
        stream.write_meas(&Meas::ECreate(ecreate)).unwrap();
        let (world, space) = (world.clone(), Space::new(world, 4));
        Self { world, space, secs: page, plan, pages: BTreeMap::new(), stream }
    }

    /// With its pages, before EINIT.
    pub fn build_in(world: &Arc<World>, change: impl FnOnce(&mut Plan)) -> Self {
        let mut enclave = Self::create(world, Plan::new(change));
        let (code, tcs) = (enclave.plan.code.clone(), enclave.plan.tcs);
        enclave.add(CODE, PT_REG | R | X, &code[..], 1);
        enclave.add(TCS, PT_TCS, &tcs, 1);
        enclave.add(TCS_2, PT_TCS, &tcs_with_frames_at(SSA_2), 1);
        for address in [SSA, SSA + PAGE, SSA_2, SSA_2 + PAGE, DATA, BLOCKED_PAGE, TRIMMED_PAGE] {
            enclave.add(address, PT_REG | R | W, &(), 0);
        }
        enclave.add(HEAP, PT_REG | R | W, &[HEAP_BYTE; PAGE_SIZE], 0);
        enclave.add(READ_ONLY, PT_REG | R, &(), 0);
        enclave.add(NO_RIGHTS, PT_REG, &(), 0);
        for address in [PENDING_PAGE, HOLE, OUTSIDE] {
            enclave.space.map(address);
        }
        enclave
    }

    pub fn build() -> Self {
        Self::build_in(&World::new(), |_| ())
    }

    pub fn launch_in(world: &Arc<World>, change: impl FnOnce(&mut Plan)) -> Self {
        let mut enclave = Self::build_in(world, change);
        enclave.init();
        enclave.augment(PENDING_PAGE);
        enclave.must(leaf::EBLOCK, BLOCKED_PAGE, 0);
        enclave.must(leaf::EMODT, TRIMMED_PAGE, PT_TRIM);
        enclave.track();
        enclave
    }

    pub fn launch_with(change: impl FnOnce(&mut Plan)) -> Self {
        Self::launch_in(&World::new(), change)
    }

    pub fn launch() -> Self {
        Self::launch_with(|_| ())
    }

    /// An EADD into a free page.
    pub fn eadd<T: IntoBytes + Immutable + ?Sized>(
        &self,
        address: u64,
        flags: u64,
        data: &T,
    ) -> Op {
        let (page, data) = (self.world.free_page(), self.world.buffer(data));
        let address = Gva(address);
        Op { leaf: leaf::EADD, page, secs: self.secs, address, flags, data, ..Op::default() }
    }

    /// Adds and maps a page, and measures the chunks that `measure` names.
    pub fn add<T>(&mut self, address: u64, flags: u64, data: &T, measure: u16)
    where
        T: IntoBytes + Immutable + ?Sized,
    {
        let op = self.world.must(Op { measure, ..self.eadd(address, flags, data) });
        self.record(op);
    }

    /// Notes an EADD as it must be measured.
    pub fn record(&mut self, op: Op) {
        self.pages.insert(op.address.0, op.page);
        self.space.map(op.address.0);
        let offset = op.address.0 - self.plan.secs.base;
        let secinfo =
            SecinfoTruncated { flags: sgx_isa::SecinfoFlags::from_bits_truncate(op.flags) };
        self.stream.write_meas(&Meas::EAdd(MeasEAdd { offset, secinfo })).unwrap();
        for chunk in (0..16).filter(|chunk| (op.measure >> chunk) & 1 == 1) {
            self.record_chunk(offset + chunk * 256, self.world.get(Gpa(op.data.0 + chunk * 256)));
        }
    }

    pub fn record_chunk(&mut self, offset: u64, data: [u8; 256]) {
        self.stream.write_meas(&Meas::EExtend { header: MeasEExtend { offset }, data }).unwrap();
    }

    pub fn mrenclave(&self) -> [u8; 32] {
        Sha256::digest(&self.stream).into()
    }

    pub fn sigstruct(&self) -> SigStruct {
        self.plan.signer.sign(SigStruct { enclave_hash: self.mrenclave(), ..self.plan.sig })
    }

    pub fn einit(&self, sig: &SigStruct) -> Op {
        Op { leaf: leaf::EINIT, secs: self.secs, data: self.world.buffer(sig), ..Op::default() }
    }

    #[track_caller]
    pub fn init(&self) {
        self.world.must(self.einit(&self.sigstruct()));
    }

    pub fn eaug(&self, address: u64) -> Op {
        let (page, address) = (self.world.free_page(), Gva(address));
        Op { leaf: leaf::EAUG, page, secs: self.secs, address, ..Op::default() }
    }

    pub fn augment(&mut self, address: u64) {
        self.pages.insert(address, self.world.must(self.eaug(address)).page);
    }

    pub fn page(&self, address: u64) -> EpcPage {
        self.pages[&Gva(address).page().0]
    }

    /// A leaf for the page that holds `address`, and for that offset in it.
    pub fn op(&self, leaf: u32, address: u64, flags: u64) -> Op {
        let (page, address) = (self.page(address), Gva(address % PAGE));
        Op { leaf, page, secs: self.secs, address, flags, ..Op::default() }
    }

    #[track_caller]
    pub fn must(&self, leaf: u32, address: u64, flags: u64) {
        self.world.must(self.op(leaf, address, flags));
    }

    pub fn etrack(&self) -> Op {
        Op { leaf: leaf::ETRACK, secs: self.secs, ..Op::default() }
    }

    #[track_caller]
    pub fn track(&self) {
        self.world.must(self.etrack());
    }

    /// Evicts a page, and returns the ELDU that brings it back into another.
    pub fn evict(&mut self, address: u64) -> Op {
        assert!(matches!(self.world.run(self.op(leaf::EBLOCK, address, 0)), OK | error::BLKSTATE));
        self.track();
        let written = self.world.must(self.world.ewb(self.page(address)));
        let page = self.world.free_page();
        self.pages.insert(address, page);
        Op { leaf: leaf::ELDU, page, secs: self.secs, ..written }
    }

    /// A page's SECINFO flags, which only EWB shows. The page comes back unblocked.
    pub fn flags(&mut self, address: u64) -> u64 {
        let op = self.evict(address);
        self.world.get(self.world.must(op).metadata)
    }

    /// A production enclave at the same address, in another application on the same machine.
    pub fn neighbour(&self) -> Self {
        Self::launch_in(&self.world, |_| ())
    }

    /// Another application that maps the enclave.
    pub fn new_space(&self, levels: u32) -> Space {
        let space = Space::new(&self.world, levels);
        self.pages.keys().for_each(|&address| _ = space.map(address));
        space
    }

    /// Removes every page but the SECS.
    pub fn empty(&self) {
        self.pages.keys().for_each(|&address| self.must(leaf::EREMOVE, address, 0));
    }

    /// Sets DBGOPTIN in [`TCS`], as a debugger does.
    pub fn opt_in(&self) {
        let value = self.peek::<Tcs>(TCS).flags | tcs_flag::DBGOPTIN;
        self.world.must(Op { value, ..self.op(leaf::EDBGWR, TCS + 8, 0) });
    }

    /// Reads the EPC behind the machine's back.
    pub fn peek<T: FromBytes>(&self, address: u64) -> T {
        let offset = Gva(address).offset();
        self.world.bytes(self.page(address), |it| T::read_from_prefix(&it[offset..]).unwrap().0)
    }

    /// Writes to the EPC, as another thread of the enclave might.
    pub fn poke<T: IntoBytes + Immutable + ?Sized>(&self, address: u64, value: &T) {
        let offset = Gva(address).offset();
        self.world
            .bytes(self.page(address), |it| value.write_to_prefix(&mut it[offset..]).unwrap());
    }

    pub fn cpu(&self) -> Cpu {
        Cpu::new(&self.space, self.secs)
    }

    /// A CPU that has entered through a TCS.
    #[track_caller]
    pub fn enter_at(&self, tcs: u64) -> Cpu {
        let mut cpu = self.cpu();
        cpu.eenter(tcs).unwrap();
        cpu
    }

    #[track_caller]
    pub fn enter(&self) -> Cpu {
        self.enter_at(TCS)
    }
}
