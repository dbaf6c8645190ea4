//! Finds the chain that vouches for a report, among the certificates at hand or from a key server.

use sha2::Sha384;

use crate::authorities::AMD;
use crate::bundle::Bundle;
use crate::chain::{Chain, is_valid, leaf_checks, leaf_product};
use crate::crl::{self, Crl};
use crate::error::{Error, Result};
use crate::evidence::Evidence;
use crate::kds::Request;
use crate::platform::*;
use crate::report::Report;
use crate::x509::{Certificate, short_name};
use crate::{Check, Claims, Collateral, Hex, Product, SigningKey, Verifier};

/// What the certificates say about a report.
pub(crate) struct Endorsement {
    pub checks: Vec<Check>,
    pub claims: Claims,
    /// `None` without a chain.
    pub collateral: Option<Collateral>,
}

const SIGNATURE: &str = "report-signature";

/// `carried` is what came with the report, from the host.
pub(crate) fn endorse(
    verifier: &Verifier,
    report: &Report,
    carried: &Bundle,
    evidence: Option<&Evidence>,
    now: SystemTime,
) -> Result<Endorsement> {
    let refusal = |checks| Endorsement {
        checks,
        claims: Claims::new(report, evidence, None, &[]),
        collateral: None,
    };
    let Some(key) = report.signing_key() else {
        let check = Check::failed(SIGNATURE, "an unsigned report", "one signed by a VCEK or VLEK");
        return Ok(refusal(vec![check.advise("The host has masked the chip's key")]));
    };
    let mut search = Search { verifier, report, key, carried, now, fetched_lists: Vec::new() };
    let is_new = |found: &&Certificate| !verifier.offered.contains(&found.signed.fingerprint());
    let new = carried.certificates.iter().filter(is_new);
    let mut pool: Vec<_> = verifier.certificates.iter().chain(new).collect();

    let fetched_leaves = search.fetch_leaves(&pool)?;
    pool.extend(&fetched_leaves);
    let leaves = search.likely_leaves(&pool);
    let has_signed = |leaf: &&Certificate| {
        let is_good = || report.is_signed_by(&leaf.key);
        // All evidence of one boot has the same report, whereas a bare report comes once.
        match evidence {
            Some(_) => verifier.check_once(report.fingerprint(), leaf, is_good),
            None => is_good(),
        }
    };
    let signers: Vec<_> = leaves.iter().copied().filter(has_signed).collect();
    let Some(&signer) = signers.first() else { return search.no_signer(&leaves).map(refusal) };

    let mut pool = with_built_in(verifier, &signers, pool);
    let mut best = search.best_chain(&signers, &pool)?;
    // What is at hand may be stale: AMD has revoked and replaced an intermediate before.
    let fetched_authorities = match (&best, leaf_product(signer)) {
        (None, Some(product)) => search.fetch_authorities(product, signer)?,
        (Some(judged), Some(product)) if judged.may_be_stale() => {
            search.fetch_authorities(product, signer).unwrap_or_default()
        }
        _ => Vec::new(),
    };
    if !fetched_authorities.is_empty() {
        pool = with_built_in(verifier, &signers, fetched_authorities.iter().chain(pool).collect());
        best = search.best_chain(&signers, &pool)?;
    }
    let Some(Judged { chain, mut checks, collateral }) = best else {
        return search.no_chain(signer, &pool).map(refusal);
    };
    checks.push(Check::new(SIGNATURE, true, format!("the {key}'s signature"), "the same"));
    let claims = Claims::new(report, evidence, Some(chain.leaf), &chain.certificates());
    Ok(Endorsement { checks, claims, collateral: Some(collateral) })
}

/// Puts first in the pool those of AMD's authorities that have signed one of `leaves`, or another
/// certificate of it. Names alone would offer them for any look-alike's chain.
fn with_built_in<'a>(
    verifier: &Verifier,
    leaves: &[&'a Certificate],
    pool: Vec<&'a Certificate>,
) -> Vec<&'a Certificate> {
    let has_signed = |authority: &Certificate, subjects: &[&Certificate]| {
        let mut issued = subjects.iter().filter(|found| found.issuer == authority.subject);
        issued.any(|found| verifier.is_signed(&found.signed, authority))
    };
    let intermediates = AMD.iter().flat_map(|known| &known.intermediates);
    // A fleet's leaves are many, and have no further part in the search.
    let others = pool.into_iter().filter(|found| found.hardware_id().is_none());
    let pool: Vec<_> =
        intermediates.filter(|known| has_signed(known, leaves)).chain(others).collect();
    let roots = AMD.iter().map(|known| &known.root).filter(|known| has_signed(known, &pool));
    roots.chain(pool.iter().copied()).collect()
}

struct Judged<'a> {
    chain: Chain<'a>,
    checks: Vec<Check>,
    collateral: Collateral,
}

impl Judged<'_> {
    /// Whether other authorities could mend what fails.
    fn may_be_stale(&self) -> bool {
        let about_them = ["certificate-chain", "certificate-validity", crl::REVOCATION];
        self.checks.iter().any(|check| check.is_failure() && about_them.contains(&check.name))
    }
}

fn collateral(chain: &Chain, list: Option<&Crl>) -> Collateral {
    let listed = list.and_then(|list| Some((list.this_update, list.next_update?)));
    let (start, end) = chain.leaf.validity;
    let mut collateral = Collateral {
        earliest_issue: start,
        latest_issue: start,
        earliest_expiry: end,
        list_number: list.and_then(|list| list.number),
        root_key_sha384: Hex::digest::<Sha384>(&[&chain.root.key]),
        hardware_id: chain.leaf.hardware_id().map(Vec::from),
        clear_until: SystemTime::UNIX_EPOCH,
    };
    for (start, end) in [chain.intermediate.validity, chain.root.validity].into_iter().chain(listed)
    {
        collateral.earliest_issue = collateral.earliest_issue.min(start);
        collateral.latest_issue = collateral.latest_issue.max(start);
        collateral.earliest_expiry = collateral.earliest_expiry.min(end);
    }
    collateral
}

fn failures(checks: &[Check]) -> usize {
    checks.iter().filter(|check| check.is_failure()).count()
}

fn issuers<'a>(
    subject: &'a Certificate,
    pool: &[&'a Certificate],
) -> impl Iterator<Item = &'a Certificate> {
    pool.iter().copied().filter(|found| found.subject == subject.issuer)
}

fn chains<'a>(leaves: &[&'a Certificate], pool: &[&'a Certificate]) -> Vec<Chain<'a>> {
    // A file can be made to hold cubically many, whole or not.
    const MOST: usize = 64;
    const EACH: usize = 16;
    let mut chains = Vec::new();
    for &leaf in leaves.iter().take(EACH) {
        for intermediate in issuers(leaf, pool).filter(|found| !found.is_self_issued()).take(EACH) {
            let roots = issuers(intermediate, pool).filter(|found| found.is_self_issued());
            let room = MOST - chains.len();
            chains.extend(roots.take(room).map(|root| Chain { leaf, intermediate, root }));
        }
    }
    chains
}

struct Search<'a> {
    verifier: &'a Verifier,
    report: &'a Report,
    key: SigningKey,
    carried: &'a Bundle,
    now: SystemTime,
    /// By the digest of their root's key.
    fetched_lists: Vec<(Hex<32>, Vec<Crl>)>,
}

impl Search<'_> {
    /// The first chain that passes, or else the nearest. Certificates are reissued, and the host
    /// adds what it likes: any one good chain will do.
    fn best_chain<'a>(
        &mut self,
        leaves: &[&'a Certificate],
        pool: &[&'a Certificate],
    ) -> Result<Option<Judged<'a>>> {
        let mut nearest: Option<(_, Judged)> = None;
        for chain in chains(leaves, pool) {
            let mut checks = chain.checks(self.verifier, self.report, self.now);
            let unsound = failures(&checks);
            let (revocation, collateral) = self.revocation(&chain, unsound == 0)?;
            let rank = (unsound, revocation.is_failure());
            checks.push(revocation);
            if nearest.as_ref().is_none_or(|(best, _)| rank < *best) {
                nearest = Some((rank, Judged { chain, checks, collateral }));
            }
            if rank == (0, false) {
                break;
            }
        }
        Ok(nearest.map(|(_, judged)| judged))
    }

    /// Only a sound chain chooses what is fetched: anybody can put the signer's key in a
    /// certificate that names another product.
    fn revocation(&mut self, chain: &Chain, is_sound: bool) -> Result<(Check, Collateral)> {
        let (verifier, root) = (self.verifier, chain.root.key_digest);
        let offered = verifier.offered_lists.iter().chain(self.carried.all_lists());
        let offered = offered.chain(AMD.iter().map(|known| &known.revoked));
        if let Some(failure) = crl::revoked(verifier, chain, offered) {
            return Ok((failure, collateral(chain, None)));
        }
        if let (true, Some(product)) = (is_sound, leaf_product(chain.leaf))
            && self.fetched_lists.iter().all(|(known, _)| *known != root)
        {
            self.fetched_lists.push((root, self.fetch_lists(product, chain)?));
        }
        let fetched = self.fetched_lists.iter().filter(|(known, _)| *known == root);
        let lists: Vec<_> =
            verifier.lists.iter().chain(fetched.flat_map(|(_, lists)| lists)).collect();
        let (check, list) = crl::judge(verifier, chain, &lists, self.now);
        Ok((check, collateral(chain, list)))
    }

    /// A quick test, which spares a fleet's other leaves the full one.
    fn may_be_this_chips(&self, leaf: &Certificate) -> bool {
        let (found, chip) = (leaf.hardware_id(), self.report.chip_id());
        leaf.is_leaf && found.zip(chip).is_none_or(|(found, chip)| chip.0.starts_with(found))
    }

    fn is_for_the_report(&self, leaf: &Certificate) -> bool {
        self.may_be_this_chips(leaf) && self.mismatch(leaf).is_none()
    }

    fn mismatch(&self, leaf: &Certificate) -> Option<Check> {
        leaf_checks(leaf, self.report).into_iter().find(Check::is_failure)
    }

    /// The leaves that were issued for this report, or else the few nearest, to explain a refusal.
    /// A verifier may hold a whole fleet's, and each that is tried costs a signature check.
    fn likely_leaves<'a>(&self, pool: &[&'a Certificate]) -> Vec<&'a Certificate> {
        const NEAREST: usize = 4;
        let leaves = pool.iter().copied().filter(|found| found.is_leaf);
        let mut fitting: Vec<_> =
            leaves.clone().filter(|leaf| self.is_for_the_report(leaf)).collect();
        if !fitting.is_empty() {
            fitting.sort_by_cached_key(|leaf| !is_valid(leaf, self.now));
            return fitting;
        }
        let mut nearest: Vec<_> = leaves.collect();
        nearest.sort_by_cached_key(|leaf| failures(&leaf_checks(leaf, self.report)));
        nearest.truncate(NEAREST);
        nearest
    }

    /// One request for each product that the chip may be. None if no server has this leaf.
    fn leaf_requests(&self) -> Vec<Request> {
        let chip = self.report.chip_id().filter(|_| self.key == SigningKey::Vcek);
        let products = self.report.products().into_iter();
        let tcb = self.report.0.reported_tcb;
        products.filter_map(|product| Some(Request::vcek(product, &chip?, tcb))).collect()
    }

    fn fetch_leaves(&self, pool: &[&Certificate]) -> Result<Vec<Certificate>> {
        let fits = |leaf: &Certificate| self.is_for_the_report(leaf) && is_valid(leaf, self.now);
        if !self.verifier.can_fetch() || pool.iter().any(|found| fits(found)) {
            return Ok(Vec::new());
        }
        let signed = |bundle: &Bundle| {
            bundle.certificates.iter().any(|leaf| fits(leaf) && self.report.is_signed_by(&leaf.key))
        };
        let (mut others, mut errors) = (Vec::new(), Vec::new());
        // A wrong guess at the product counts against AMD's rate limit.
        let mut requests = self.leaf_requests();
        requests.sort_by_key(|request| !self.verifier.has_cached(request));
        for request in requests {
            match self.verifier.fetch(&request, &signed) {
                Ok(Some(bundle)) if signed(&bundle) => return Ok(bundle.certificates),
                Ok(Some(bundle)) => others.extend(bundle.certificates),
                Ok(None) => errors.push(self.verifier.not_found(&request).to_string()),
                Err(error) => errors.push(error.to_string()),
            }
        }
        if errors.is_empty() { Ok(others) } else { Err(Error::Unavailable(errors.join("\n"))) }
    }

    fn fetch_authorities(&self, product: Product, leaf: &Certificate) -> Result<Vec<Certificate>> {
        if !self.verifier.can_fetch() || leaf.is_the_emulators() {
            return Ok(Vec::new());
        }
        let completes = |bundle: &Bundle| {
            let pool: Vec<_> = bundle.certificates.iter().collect();
            let lists = || self.fetched_lists.iter().flat_map(|(_, lists)| lists);
            chains(&[leaf], &pool).iter().any(|chain| {
                failures(&chain.checks(self.verifier, self.report, self.now)) == 0
                    && crl::revoked(self.verifier, chain, lists()).is_none()
            })
        };
        let request = Request::chain(self.key, product);
        let bundle = self.verifier.fetch(&request, &completes)?;
        Ok(bundle.ok_or_else(|| self.verifier.not_found(&request))?.certificates)
    }

    /// Any failure is an error, or whoever controls the network could withhold the list.
    fn fetch_lists(&self, product: Product, chain: &Chain) -> Result<Vec<Crl>> {
        let usable = |list: &Crl| {
            list.is_current(self.now) && self.verifier.is_signed(&list.signed, chain.root)
        };
        if !self.verifier.can_fetch()
            || chain.root.is_the_emulators()
            || self.verifier.lists.iter().any(usable)
        {
            return Ok(Vec::new());
        }
        let request = Request::list(self.key, product);
        let bundle = self.verifier.fetch(&request, &|bundle| bundle.lists.iter().any(usable))?;
        let lists = bundle.map(|bundle| bundle.lists).filter(|lists| !lists.is_empty());
        lists.ok_or_else(|| self.verifier.not_found(&request))
    }

    fn where_to_get_the_leaf(&self) -> String {
        let urls: Vec<_> = self.leaf_requests().iter().map(|at| self.verifier.url(at)).collect();
        match (self.key, &urls[..]) {
            (SigningKey::Vlek, _) => "Only the cloud provider has a VLEK's certificate: take it \
                from the host's certificate table and pass it with --certs"
                .into(),
            (_, []) => "The host masks the chip id, so only it can name the VCEK: take that from \
                its certificate table and pass it with --certs"
                .into(),
            _ => format!("Pass --fetch, or pass with --certs the file at {}", urls.join(" or ")),
        }
    }

    fn no_signer(&self, leaves: &[&Certificate]) -> Result<Vec<Check>> {
        let key = self.key;
        let Some(nearest) = leaves.first() else {
            let advice = self.where_to_get_the_leaf();
            let why = match self.verifier.has_empty_file {
                true => ", and a file of certificates is empty: the host has stored none",
                false => "",
            };
            return Err(Error::Unavailable(format!(
                "the {key}'s certificate is missing{why}. {advice}"
            )));
        };
        let check =
            Check::failed(SIGNATURE, "a signature that does not fit", format!("the {key}'s"));
        Ok(match self.mismatch(nearest) {
            None => vec![check.advise("The report was changed after it was signed")],
            Some(mismatch) => {
                let advice = self.where_to_get_the_leaf();
                let mismatch = mismatch.advise(format!("This is not the report's. {advice}"));
                vec![mismatch, check]
            }
        })
    }

    fn no_chain(&self, leaf: &Certificate, pool: &[&Certificate]) -> Result<Vec<Check>> {
        let intermediate = issuers(leaf, pool).next();
        let product = leaf_product(leaf);
        let (Some(product), false) =
            (product, intermediate.is_some_and(Certificate::is_self_issued))
        else {
            let found = format!("{} from {}", leaf.name(), short_name(&leaf.issuer));
            let wanted = "the leaf of a known product, an intermediate and a root";
            return Ok(vec![Check::failed("certificate-chain", found, wanted)]);
        };
        let missing = short_name(&intermediate.unwrap_or(leaf).issuer);
        let advice = if leaf.is_the_emulators() {
            "Pass the emulator's root with --trust-root and its intermediate with --certs".into()
        } else {
            let url = self.verifier.url(&Request::chain(self.key, product));
            format!("Pass --fetch, or pass with --certs the file at {url}")
        };
        Err(Error::Unavailable(format!(
            "the certificate {missing} is missing, and none that is built in signed {}. {advice}",
            intermediate.unwrap_or(leaf).name()
        )))
    }
}
