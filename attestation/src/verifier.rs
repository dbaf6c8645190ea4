//! The verifier: what it has been given, and the two questions that it answers.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::sync::Arc;

use crate::advisories::Advisories;
use crate::bundle::Bundle;
use crate::crl::Crl;
use crate::endorse::endorse;
use crate::error::{Error, Result, unreadable};
use crate::evidence::Evidence;
use crate::forms::Content;
use crate::kds::{AMD_URL, Request};
use crate::platform::*;
use crate::policy::Subject;
use crate::report::Report;
use crate::x509::{Certificate, Signed};
use crate::{Hex, MAX_INPUT_SIZE, Policy, Verdict, appraise, is_evidence};

/// The most good signatures that a verifier remembers.
const REMEMBERED: usize = 16384;
/// The most certificate tables, at about 25 KiB each for AMD's chain.
const TABLES: usize = 4096;
const ATTESTATION: &str = "nsgx evidence or an SNP report";

/// Checks evidence and SNP reports against AMD's roots, or against others that it is given.
///
/// Keep one and share it between threads: it checks the signature on each certificate, and on each
/// monitor's SNP report, only once, and its clones remember those too. It uses no network unless it
/// is given a key server.
#[derive(Clone, Debug, Default)]
pub struct Verifier {
    pub(crate) certificates: Vec<Certificate>,
    /// Their fingerprints.
    pub(crate) offered: BTreeSet<Option<Hex<32>>>,
    /// Whether a file of certificates had none, as the host's often does.
    pub(crate) has_empty_file: bool,
    /// The relying party's own revocation lists.
    pub(crate) lists: Vec<Crl>,
    /// Those that came among certificates. They can only revoke.
    pub(crate) offered_lists: Vec<Crl>,
    /// If there are any, they replace AMD's.
    pub(crate) roots: Vec<Certificate>,
    pub(crate) advisories: Advisories,
    time: Option<SystemTime>,
    #[cfg(feature = "fetch")]
    key_server: Option<crate::KeyServer>,
    /// The fingerprint of what was signed, and the digest of the key that did.
    good_signatures: Arc<Mutex<BTreeSet<[Hex<32>; 2]>>>,
    /// Those of evidence that was trusted, by their digest. Reading one costs half a signature.
    tables: Arc<Mutex<BTreeMap<Hex<32>, Arc<Bundle>>>>,
}

impl Verifier {
    /// A verifier that trusts AMD's roots for Milan, Genoa and Turin. It knows those and their
    /// intermediates, so it needs only a report's VCEK or VLEK.
    pub fn new() -> Self {
        Self::default()
    }

    /// Offers the certificates in a file: DER, PEM in any order, JSON, or the host's GUID table,
    /// which may be empty. This trusts none of them. A revocation list among them can revoke, and
    /// does nothing else.
    pub fn add_certificates(&mut self, file: &[u8]) -> Result<()> {
        let bundle = Bundle::read_offer(file)?;
        self.has_empty_file |= bundle.is_empty();
        self.offer(bundle);
        Ok(())
    }

    /// The same for each file of a folder that is named like a certificate or a list, as snpguest
    /// saves them.
    #[cfg(not(portable))]
    pub fn add_certificate_folder(&mut self, path: &std::path::Path) -> Result<()> {
        crate::forms::folder::read(path)?.into_iter().for_each(|bundle| self.offer(bundle));
        Ok(())
    }

    /// Adds a revocation list. From then on a chain needs a current list from its own root.
    pub fn add_crl(&mut self, file: &[u8]) -> Result<()> {
        let mut bundle = Bundle::read(file)?;
        if !bundle.hosts_lists.is_empty() {
            return Err(unreadable!(
                "found the host's table, which goes to --certs; wanted a revocation list from AMD"
            ));
        } else if bundle.lists.is_empty() {
            return Err(unreadable!("found certificates, wanted a revocation list"));
        }
        self.lists.append(&mut bundle.lists);
        self.offer(bundle);
        Ok(())
    }

    /// Trusts the self-signed certificates in a file, and no longer AMD's roots.
    pub fn add_trust_root(&mut self, file: &[u8]) -> Result<()> {
        let mut bundle = Bundle::read(file)?;
        let roots = bundle.certificates.iter().filter(|found| found.is_self_issued());
        let roots: Vec<_> = roots.cloned().collect();
        if roots.is_empty() {
            return Err(unreadable!("found no self-signed certificate, wanted a root"));
        }
        self.roots.extend(roots);
        self.lists.append(&mut bundle.lists);
        self.offer(bundle);
        Ok(())
    }

    /// Adds the entries of a TOML file to the table of advisories. They lower no level.
    pub fn add_advisories(&mut self, file: &[u8]) -> Result<()> {
        self.advisories.add(file)
    }

    fn offer(&mut self, bundle: Bundle) {
        let is_new = |found: &Certificate| self.offered.insert(found.signed.fingerprint());
        self.certificates.extend(bundle.certificates.into_iter().filter(is_new));
        self.offered_lists.extend(bundle.lists.into_iter().chain(bundle.hosts_lists));
    }

    /// Judges certificates and revocation lists at `time`, and not by the clock. A policy's
    /// `not-before` still holds.
    pub fn set_time(&mut self, time: SystemTime) {
        self.time = Some(time);
    }

    /// Fetches missing certificates, and revocation lists, from `server`.
    #[cfg(feature = "fetch")]
    pub fn set_key_server(&mut self, server: crate::KeyServer) {
        self.key_server = Some(server);
    }

    /// Refuses now a policy that [`Self::verify`] would refuse even once it has report data.
    pub fn check_policy(&self, policy: &Policy) -> Result<()> {
        policy.validate(Subject::Enclave)?;
        self.advisories.knows_what_is_accepted(policy)
    }

    /// Verifies nsgx evidence, or an RA-TLS certificate that carries some. `Ok` means trusted.
    ///
    /// The policy must name a monitor and an enclave, and give report data or waive it.
    pub fn verify(&self, evidence: &[u8], policy: &Policy) -> Result<Verdict> {
        if is_evidence(evidence) && evidence.len() <= MAX_INPUT_SIZE {
            return self.raw(evidence, policy, Subject::Evidence);
        }
        self.dated(|| match Content::read(evidence)?.or_its_evidence()? {
            Content::Evidence(evidence) => {
                policy.validate(Subject::Evidence)?;
                self.judge_evidence(&evidence, policy)
            }
            Content::Report(..) => Err(unreadable!(
                "found a bare SNP report, wanted nsgx evidence; use nsgx verify-snp"
            )),
            other => Err(other.instead_of(ATTESTATION)),
        })
    }

    /// The same for evidence that must be raw. Nothing is decoded or unwrapped, so what is trusted
    /// stands at its usual offsets in these very bytes.
    pub fn verify_raw(&self, evidence: &[u8], policy: &Policy) -> Result<Verdict> {
        self.raw(evidence, policy, Subject::Evidence)
    }

    /// Like [`Self::verify_raw`], with a policy that need not name an enclave or report data. All
    /// that it does state must hold. As with Intel's verifier, **the caller must then check** the
    /// enclave's identity and report data.
    pub fn verify_monitor(&self, evidence: &[u8], policy: &Policy) -> Result<Verdict> {
        self.raw(evidence, policy, Subject::Monitor)
    }

    fn raw(&self, evidence: &[u8], policy: &Policy, subject: Subject) -> Result<Verdict> {
        if !is_evidence(evidence) {
            return Err(unreadable!("found something else, wanted raw nsgx evidence"));
        }
        let table = evidence.get(size_of::<nsgx_abi::evidence::Evidence>()..).unwrap_or_default();
        let digest = Hex::digest::<sha2::Sha256>(&[table]);
        let known = locked(&self.tables).get(&digest).cloned();
        self.dated(|| {
            let evidence = Evidence::with_table(evidence, known)?;
            policy.validate(subject)?;
            let verdict = self.judge_evidence(&evidence, policy)?;
            let mut tables = locked(&self.tables);
            if tables.insert(digest, evidence.carried).is_none() && tables.len() > TABLES {
                tables.pop_first();
            }
            Ok(verdict)
        })
    }

    /// Verifies a bare SNP report from any VM. `Ok` means that it is genuine and meets the policy;
    /// the verdict lists what the policy left open.
    pub fn verify_snp(&self, report: &[u8], policy: &Policy) -> Result<Verdict> {
        self.dated(|| match Content::read(report)?.or_its_evidence()? {
            Content::Report(report, carried) => {
                policy.validate(Subject::Report)?;
                self.judge(&report, &carried, None, policy)
            }
            Content::Evidence(_) => {
                Err(unreadable!("found nsgx evidence, wanted a bare SNP report; use nsgx verify"))
            }
            other => Err(other.instead_of(ATTESTATION)),
        })
    }

    /// Gives a verdict the date of the advisories, however early it was reached.
    pub(crate) fn dated(&self, judge: impl FnOnce() -> Result<Verdict>) -> Result<Verdict> {
        let mut result = judge();
        match &mut result {
            Ok(verdict) => verdict.advisories_date = self.advisories.date(),
            Err(Error::Refused(verdict)) => verdict.advisories_date = self.advisories.date(),
            Err(_) => {}
        }
        result
    }

    pub(crate) fn judge_evidence(&self, evidence: &Evidence, policy: &Policy) -> Result<Verdict> {
        self.judge(&evidence.report, &evidence.carried, Some(evidence), policy)
    }

    fn judge(
        &self,
        report: &Report,
        carried: &Bundle,
        evidence: Option<&Evidence>,
        policy: &Policy,
    ) -> Result<Verdict> {
        self.advisories.knows_what_is_accepted(policy)?;
        let endorsement = endorse(self, report, carried, evidence, self.now(policy)?)?;
        let (mut checks, claims) = (endorsement.checks, endorsement.claims);
        appraise::require_crl(policy, &mut checks);
        let mut collateral = endorsement.collateral;
        if let Some(collateral) = &mut collateral {
            let findings = self.advisories.judge(&claims, policy);
            checks.extend(findings.checks);
            collateral.clear_until = findings.clear_until;
        }
        checks.extend(appraise::vm(policy, &claims));
        checks.extend(evidence.into_iter().flat_map(Evidence::links));
        checks.extend(claims.enclave.iter().flat_map(|found| appraise::enclave(policy, found)));
        checks.extend(appraise::report_data(policy, claims.report_data(), claims.tls.as_ref()));
        Verdict { claims: Some(claims), collateral, ..Verdict::of(checks) }.conclude()
    }

    fn now(&self, policy: &Policy) -> Result<SystemTime> {
        let missing = || Error::Policy("there is no clock here; set the time".into());
        self.time.or_else(clock).max(policy.not_before).ok_or_else(missing)
    }

    pub(crate) fn is_signed(&self, signed: &Signed, issuer: &Certificate) -> bool {
        match signed.fingerprint() {
            Some(fingerprint) => self.check_once(fingerprint, issuer, || signed.is_by(issuer)),
            None => signed.is_by(issuer),
        }
    }

    /// Runs `is_good`, unless it has already held for what has this fingerprint and this issuer's key.
    pub(crate) fn check_once(
        &self,
        fingerprint: Hex<32>,
        issuer: &Certificate,
        is_good: impl FnOnce() -> bool,
    ) -> bool {
        let pair = [fingerprint, issuer.key_digest];
        let known = || locked(&self.good_signatures);
        if known().contains(&pair) {
            return true;
        }
        if !is_good() {
            return false;
        }
        let mut known = known();
        if known.len() >= REMEMBERED {
            known.clear();
        }
        known.insert(pair);
        true
    }

    pub(crate) fn url(&self, request: &Request) -> String {
        format!("{}{}", self.key_server_url().unwrap_or(AMD_URL), request.path)
    }

    pub(crate) fn can_fetch(&self) -> bool {
        self.key_server_url().is_some()
    }

    pub(crate) fn not_found(&self, request: &Request) -> Error {
        Error::Unavailable(format!(
            "can't fetch {}: the server does not have it",
            self.url(request)
        ))
    }

    fn key_server_url(&self) -> Option<&str> {
        #[cfg(feature = "fetch")]
        if let Some(server) = &self.key_server {
            return Some(&server.url);
        }
        None
    }

    #[cfg_attr(not(feature = "fetch"), expect(unused_variables))]
    pub(crate) fn has_cached(&self, request: &Request) -> bool {
        #[cfg(feature = "fetch")]
        if let Some(server) = &self.key_server {
            return server.cache_path(request).is_some_and(|path| path.exists());
        }
        false
    }

    #[cfg_attr(not(feature = "fetch"), expect(unused_variables))]
    pub(crate) fn fetch(
        &self,
        request: &Request,
        good: &dyn Fn(&Bundle) -> bool,
    ) -> Result<Option<Bundle>> {
        #[cfg(feature = "fetch")]
        if let Some(server) = &self.key_server {
            return server.get(request, good);
        }
        Ok(None)
    }
}
