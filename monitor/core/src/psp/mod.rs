//! What the monitor gets from the PSP: one report that vouches for its AIK, and sealing roots.
//!
//! These are the only two requests, and no caller chooses REPORT_DATA or the VMPL of either.

mod channel;

use nsgx_abi::evidence::{self, AIK_DOMAIN, Evidence, Header, SIGNED_SIZE};
use nsgx_abi::launch::Stop;
use nsgx_abi::sgx::CpuSvn;
use nsgx_abi::snp::message::{self, KeyRequest, KeyResponse, ReportRequest, ReportResponse, mix};
use nsgx_abi::snp::report::{AUTHOR_KEY_ENABLED, Report};
use nsgx_crypto::{HmacKey, Secret};
use sha2::{Digest, Sha512};
use zerocopy::{FromZeros, IntoBytes, transmute};

use self::channel::Channel;
use crate::Hardware;
use crate::sync::{Lock, lock};

/// A sealing root, by guest SVN and TCB.
type Root = ((u32, u64), HmacKey);

pub struct Keys<H: Hardware> {
    aik: Secret,
    aik_public: [u8; 96],
    report: Report,
    channel: Lock<H, Channel>,
    /// The newest first. Hosts throttle requests to the PSP, and a cached root never waits for that.
    roots: Lock<H, [Option<Root>; 4]>,
}

impl<H: Hardware> Keys<H> {
    /// Makes the AIK and has the PSP vouch for it.
    pub fn new(cpu: &H, vmpck0: &[u8; 32]) -> Self {
        let aik = Secret::new(&|| cpu.random());
        let point = cpu
            .undisturbed(|| aik.public(&|| cpu.random()))
            .unwrap_or_else(|| H::stop(Stop::Random));
        let aik_public: [u8; 96] = transmute!(point);

        let binding = Sha512::new().chain_update(AIK_DOMAIN).chain_update(aik_public).finalize();
        let request = ReportRequest { report_data: binding.into(), ..ReportRequest::new_zeroed() };
        let mut channel = Channel::new(vmpck0);
        let Some(ReportResponse { status: 0, report, .. }) =
            channel.exchange(cpu, message::REPORT_REQUEST, request)
        else {
            H::stop(Stop::Psp)
        };
        Self { aik, aik_public, report, channel: lock(channel), roots: lock([None; 4]) }
    }

    /// The CPUSVN that the report of this boot shows.
    pub fn cpu_svn(&self) -> CpuSvn {
        let Report { guest_svn, reported_tcb, .. } = self.report;
        CpuSvn { guest_svn: transmute!(guest_svn), tcb: transmute!(reported_tcb), reserved: [0; 4] }
    }

    /// Signs the body of an SGX REPORT whose MAC has been checked.
    pub fn quote(&self, cpu: &H, body: &[u8; 384]) -> Option<Evidence> {
        // A verifier of version 1 takes the SNP report's word for the CPUSVN, which starts the body.
        let is_current = body.starts_with(self.cpu_svn().as_bytes());
        let mut evidence = Evidence {
            header: if is_current { Header::CURRENT } else { Header::OLDER_CPU_SVN },
            body: *body,
            signature_data_size: evidence::BARE_SIGNATURE_DATA_SIZE.into(),
            signature: [0; 96],
            aik: self.aik_public,
            snp_report: transmute!(self.report),
            certificates_type: evidence::CERTIFICATES_NONE.into(),
            certificates_size: 0.into(),
        };
        let signed = evidence.as_bytes().get(..SIGNED_SIZE)?;
        let signature = cpu.undisturbed(|| self.aik.sign(signed, &|| cpu.random()))?;
        evidence.signature = transmute!(signature);
        Some(evidence)
    }

    /// The root of sealing keys. The PSP refuses an SVN or a TCB above this VM's.
    pub fn sealing_root(&self, cpu: &H, guest_svn: u32, tcb: u64) -> Option<HmacKey> {
        if let Some((_, key)) =
            self.roots.lock().iter().flatten().find(|root| root.0 == (guest_svn, tcb))
        {
            return Some(*key);
        }
        // The PSP always mixes in the ID key, which lets keys outlive an upgrade by its holder.
        // But an author key replaces it, and the host can put any ID key under one of its own.
        let signed =
            self.report.id_key_digest != [0; 48] && self.report.key_info & AUTHOR_KEY_ENABLED == 0;
        let identity = if signed { 0 } else { mix::MEASUREMENT };
        let fields = mix::POLICY | mix::GUEST_SVN | mix::TCB | identity;
        let request = KeyRequest {
            select: message::SELECT_VCEK,
            reserved: 0,
            fields,
            vmpl: 0,
            guest_svn,
            tcb,
        };
        let response: KeyResponse =
            self.channel.lock().exchange(cpu, message::KEY_REQUEST, request)?;
        if response.status != 0 {
            return None;
        }
        let (key, roots) = (HmacKey::new(&response.key), &mut *self.roots.lock());
        roots.rotate_right(1);
        roots[0] = Some(((guest_svn, tcb), key));
        Some(key)
    }
}
