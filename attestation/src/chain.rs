//! The checks on one path from a leaf certificate to a root.

use core::time::Duration;

use crate::authorities::product_of_root;
use crate::platform::*;
use crate::report::Report;
use crate::x509::Certificate;
use crate::{Check, MinTcb, Product, SigningKey, Tcb, Verifier, hex, time};

/// AMD's server dates a VCEK by its own clock at the moment of the request.
pub(crate) const CLOCK_SKEW: Duration = Duration::from_secs(10 * 60);

/// Three certificates whose names fit together.
#[derive(Clone, Copy)]
pub(crate) struct Chain<'a> {
    pub leaf: &'a Certificate,
    pub intermediate: &'a Certificate,
    pub root: &'a Certificate,
}

impl<'a> Chain<'a> {
    pub fn certificates(&self) -> [&'a Certificate; 3] {
        [self.leaf, self.intermediate, self.root]
    }

    /// Each certificate but the root, with its issuer.
    pub fn links(&self) -> [(&'a Certificate, &'a Certificate); 2] {
        [(self.leaf, self.intermediate), (self.intermediate, self.root)]
    }

    pub fn checks(&self, verifier: &Verifier, report: &Report, now: SystemTime) -> Vec<Check> {
        let mut checks = vec![
            trust_root(verifier, self.root),
            self.signatures(verifier),
            self.validity(now),
            self.product(report),
        ];
        checks.extend(leaf_checks(self.leaf, report));
        checks
    }

    fn signatures(&self, verifier: &Verifier) -> Check {
        let name = "certificate-chain";
        // A root is known by its key, so only its signature protects its other fields, unless the
        // caller gave this very certificate.
        let is_given = |found: &Certificate| {
            verifier
                .roots
                .iter()
                .any(|root| root.signed.fingerprint() == found.signed.fingerprint())
        };
        let links = self.links().into_iter().chain([(self.root, self.root)]);
        for ((subject, issuer), below) in links.zip([0, 1, 0]) {
            if let Some(id) = subject.unknown_critical_extension() {
                let found = format!("the critical extension {id} in {}", subject.name());
                return Check::failed(name, found, "only known ones");
            }
            if !issuer.may_issue(below) {
                let found =
                    format!("{} issued by {}, which may not", subject.name(), issuer.name());
                return Check::failed(name, found, "a certificate authority");
            }
            if !is_given(subject) && !verifier.is_signed(&subject.signed, issuer) {
                let found = format!("a signature on {} that does not fit", subject.name());
                return Check::failed(name, found, format!("that of {}", issuer.name()));
            }
        }
        let names = self.certificates().map(Certificate::name).join(" from ");
        Check::new(name, true, names, "each signed by the next")
    }

    fn validity(&self, now: SystemTime) -> Check {
        let invalid = self.certificates().into_iter().find(|found| !is_valid(found, now));
        let shown = invalid.unwrap_or(self.leaf);
        let (start, end) = shown.validity;
        let found =
            format!("{} valid from {} to {}", shown.name(), time::show(start), time::show(end));
        let wanted = format!("valid at {}", time::show(now));
        Check::new("certificate-validity", invalid.is_none(), found, wanted)
            .advise("Get a current certificate, or pass --at to judge an old report")
    }

    /// The report, the leaf and AMD's root must be of one product, since it fixes the TCB's layout.
    fn product(&self, report: &Report) -> Check {
        let wanted = report.products();
        let pinned = product_of_root(self.root.key_digest);
        let holds = leaf_product(self.leaf).is_some_and(|found| {
            wanted.contains(&found) && pinned.is_none_or(|root| root == found)
        });
        let wanted: Vec<_> = wanted.iter().map(Product::to_string).collect();
        let found = self.leaf.product_name().unwrap_or("no product".into());
        let wanted = format!("the report's {}, under that product's root", wanted.join(" or "));
        Check::new("certificate-product", holds, found, wanted)
    }
}

pub(crate) fn is_valid(certificate: &Certificate, now: SystemTime) -> bool {
    let (start, end) = certificate.validity;
    start <= now + CLOCK_SKEW && now <= end
}

pub(crate) fn leaf_product(leaf: &Certificate) -> Option<Product> {
    Product::of_name(&leaf.product_name()?)
}

fn trust_root(verifier: &Verifier, root: &Certificate) -> Check {
    let name = "trust-root";
    let digest = root.key_digest;
    let found = format!("{} with key {digest}", root.name());
    if verifier.roots.is_empty() {
        let check = Check::new(name, product_of_root(digest).is_some(), found, "a root of AMD's");
        return check.advise(if root.is_the_emulators() {
            "This comes from the nsgx emulator, which protects nothing. To accept it for \
             development, pass that emulator's root with --trust-root"
        } else {
            "Names in a certificate prove nothing; a root that you do trust goes to --trust-root"
        });
    }
    let trusted: Vec<_> = verifier.roots.iter().map(|root| root.key_digest.to_string()).collect();
    let wanted = format!("the given root with key {}", trusted.join(" or "));
    Check::new(name, trusted.contains(&digest.to_string()), found, wanted).advise(
        if root.is_the_emulators() {
            "Each state folder of the emulator has a root of its own"
        } else {
            "--trust-root replaces AMD's roots"
        },
    )
}

/// Whether the leaf was issued for the key, chip and TCB that the report names.
pub(crate) fn leaf_checks(leaf: &Certificate, report: &Report) -> [Check; 3] {
    let key = |key: Option<SigningKey>| key.map_or("no AMD key".into(), |key| format!("a {key}"));
    let (found, wanted) = (leaf.signing_key(), report.signing_key());
    let kind = Check::new("certificate-key", found == wanted, key(found), key(wanted));

    let product = leaf_product(leaf).unwrap_or(Product::Milan);
    let chip = match (leaf.hardware_id(), report.chip_id()) {
        (Some(found), Some(chip)) => {
            let size = if found.len() == 64 { 64 } else { product.hardware_id_size() };
            let wanted = &chip.0[..size];
            Check::new("certificate-chip", found == wanted, hex::encode(found), hex::encode(wanted))
        }
        (Some(_), None) => Check::skipped("certificate-chip", "the host masks the chip id"),
        (None, _) => Check::skipped("certificate-chip", "a VLEK names no chip"),
    };

    let wanted = Tcb::decode(report.0.reported_tcb, product).as_minimum();
    let found = MinTcb { fmc: wanted.fmc.and(leaf.tcb().fmc), ..leaf.tcb() };
    [kind, chip, Check::new("certificate-tcb", found == wanted, found, wanted)]
}
