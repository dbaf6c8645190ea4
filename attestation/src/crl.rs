//! Revocation lists, and what they say of a chain.

use x509_cert::crl::CertificateList;
use x509_cert::der::oid::AssociatedOid;
use x509_cert::der::{self, Decode};
use x509_cert::ext::pkix::CrlNumber;
use x509_cert::name::Name;
use x509_cert::serial_number::SerialNumber;

use crate::chain::{CLOCK_SKEW, Chain};
use crate::error::{Result, escaped, unreadable};
use crate::platform::*;
use crate::x509::{Certificate, Signed, short_name};
use crate::{Check, Verifier, time};

pub(crate) const REVOCATION: &str = "revocation";

#[derive(Clone, Debug)]
pub(crate) struct Crl {
    pub signed: Signed,
    pub issuer: Name,
    pub number: Option<u32>,
    pub this_update: SystemTime,
    pub next_update: Option<SystemTime>,
    revoked: Vec<SerialNumber>,
}

impl Crl {
    pub fn from_der(file: &[u8]) -> Result<Self> {
        let wrong = |error: der::Error| {
            unreadable!("found no revocation list: {}", escaped(&error.to_string()))
        };
        let parsed: CertificateList = CertificateList::from_der(file).map_err(wrong)?;
        let list = parsed.tbs_cert_list;
        let algorithms = [&list.signature, &parsed.signature_algorithm];
        let signed = Signed::new(file, algorithms, &parsed.signature).map_err(wrong)?;
        let extensions = list.crl_extensions.unwrap_or_default();
        // Delta and partial lists are marked by such an extension, and would hide revocations.
        if let Some(found) = extensions.iter().find(|found| found.critical) {
            return Err(unreadable!(
                "the revocation list has the critical extension {}; wanted a full list",
                found.extn_id
            ));
        }
        let number = extensions.iter().find(|found| found.extn_id == CrlNumber::OID);
        let revoked = list.revoked_certificates.into_iter().flatten();
        Ok(Self {
            signed,
            issuer: list.issuer,
            number: number.and_then(|found| u32::from_der(found.extn_value.as_bytes()).ok()),
            this_update: time::of_x509(list.this_update),
            next_update: list.next_update.map(time::of_x509),
            revoked: revoked.map(|entry| entry.serial_number).collect(),
        })
    }

    /// A list that is built in. It is never current.
    pub fn known(issuer: &Certificate, revoked: &[u32]) -> Self {
        Self {
            signed: Signed::Known { by: issuer.key_digest },
            issuer: issuer.subject.clone(),
            number: None,
            this_update: issuer.validity.0,
            next_update: None,
            revoked: revoked.iter().copied().map(SerialNumber::from).collect(),
        }
    }

    pub fn is_current(&self, now: SystemTime) -> bool {
        self.this_update <= now + CLOCK_SKEW && self.next_update.is_some_and(|end| now <= end)
    }

    fn why_not_current(&self, now: SystemTime) -> Check {
        let wanted = format!("one that is current at {}", time::show(now));
        if self.this_update > now {
            let found =
                format!("a list that was not issued until {}", time::show(self.this_update));
            return Check::failed(REVOCATION, found, wanted)
                .advise("Pass with --crl the list of that time, or check the clock");
        }
        let end = self.next_update.map_or("no stated time".into(), time::show);
        Check::failed(REVOCATION, format!("a list that lapsed at {end}"), wanted)
            .advise("Get the current list, or pass --at to judge an old report")
    }
}

/// The failure, if one of `lists` revokes a certificate of the chain. Any list may do that, however
/// old it is and whoever brought it, since only the issuer could have signed it.
pub(crate) fn revoked<'a>(
    verifier: &Verifier,
    chain: &Chain,
    mut lists: impl Iterator<Item = &'a Crl>,
) -> Option<Check> {
    let (subject, issuer) = lists.find_map(|list| {
        chain.links().into_iter().find(|(subject, issuer)| {
            list.revoked.contains(&subject.serial)
                && list.issuer == issuer.subject
                && verifier.is_signed(&list.signed, issuer)
        })
    })?;
    let found = format!("{} revoked by {}", subject.name(), issuer.name());
    Some(Check::failed(REVOCATION, found, "no revoked certificate"))
}

/// Judges a chain by the lists that the relying party gave or fetched. With the check comes the
/// list that makes it pass.
///
/// AMD's lists come from the root and name intermediates; every leaf has the serial number 0.
pub(crate) fn judge<'a>(
    verifier: &Verifier,
    chain: &Chain,
    lists: &[&'a Crl],
    now: SystemTime,
) -> (Check, Option<&'a Crl>) {
    let Some(first) = lists.first() else {
        return (Check::skipped(REVOCATION, "no revocation list from --crl or --fetch"), None);
    };
    if let Some(failure) = revoked(verifier, chain, lists.iter().copied()) {
        return (failure, None);
    }
    let mut roots_list = None;
    for (_, issuer) in chain.links() {
        let own = || lists.iter().copied().filter(|list| list.issuer == issuer.subject);
        let Some(best) = own().max_by_key(|list| (list.is_current(now), list.next_update)) else {
            continue;
        };
        if !own().all(|list| verifier.is_signed(&list.signed, issuer)) {
            let wanted = format!("one signed by {}", issuer.name());
            return (
                Check::failed(REVOCATION, "a list whose signature does not fit", wanted),
                None,
            );
        }
        if !best.is_current(now) {
            return (best.why_not_current(now), None);
        }
        // An intermediate's own list does not say that the intermediate is good.
        roots_list = Some(best).filter(|_| issuer.is_self_issued());
    }
    let root = chain.root.name();
    let check = match roots_list.and_then(|list| list.next_update) {
        Some(end) => {
            let found = format!("not on the list of {root}, good until {}", time::show(end));
            Check::new(REVOCATION, true, found, "no revoked certificate")
        }
        None => {
            let found = format!("a list from {}", short_name(&first.issuer));
            Check::failed(REVOCATION, found, format!("one from {root}"))
        }
    };
    (check, roots_list)
}
