//! AMD's roots and intermediates, built in. A report and its VCEK or VLEK need nothing else.

use serde::Deserialize;
use x509_cert::der::asn1::{Any, BitString, UintRef};
use x509_cert::der::oid::ObjectIdentifier;
use x509_cert::der::{self, Encode};
use x509_cert::name::Name;
use x509_cert::spki::{AlgorithmIdentifierOwned, SubjectPublicKeyInfoOwned};

use crate::crl::Crl;
use crate::platform::*;
use crate::x509::Certificate;
use crate::{Hex, Product, input, parse_time};

const RSA: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.113549.1.1.1");
/// What follows the common name in each of AMD's names.
const ORGANISATION: &str = "O=Advanced Micro Devices,ST=CA,L=Santa Clara,C=US,OU=Engineering";

/// One product's authorities.
pub(crate) struct Hierarchy {
    pub product: Product,
    pub root: Certificate,
    /// The ASK and the ASVK.
    pub intermediates: Vec<Certificate>,
    /// What the root is known to have revoked. It does not stand in for a current list.
    pub revoked: Crl,
}

#[derive(Deserialize)]
struct File {
    hierarchy: Vec<Entry>,
}

#[derive(Deserialize)]
struct Entry {
    product: Product,
    #[serde(default)]
    revoked: Vec<u32>,
    root: Authority,
    intermediate: Vec<Authority>,
}

#[derive(Deserialize)]
struct Authority {
    name: String,
    serial: u32,
    valid: [String; 2],
    modulus: String,
}

pub(crate) static AMD: LazyLock<Vec<Hierarchy>> = LazyLock::new(|| {
    let file: File = toml::from_str(include_str!("../data/authorities.toml")).expect(TESTED);
    let hierarchy = |entry: Entry| {
        let root = entry.root.certificate(None);
        Hierarchy {
            product: entry.product,
            intermediates: entry
                .intermediate
                .iter()
                .map(|at| at.certificate(Some(&root)))
                .collect(),
            revoked: Crl::known(&root, &entry.revoked),
            root,
        }
    };
    file.hierarchy.into_iter().map(hierarchy).collect()
});

const TESTED: &str = "the tests read the built-in authorities";

/// The product whose root has this key, if it is AMD's.
pub(crate) fn product_of_root(key_digest: Hex<32>) -> Option<Product> {
    AMD.iter().find(|known| known.root.key_digest == key_digest).map(|known| known.product)
}

impl Authority {
    fn certificate(&self, issuer: Option<&Certificate>) -> Certificate {
        let name: Name = format!("CN={},{ORGANISATION}", self.name).parse().expect(TESTED);
        let validity = self.valid.each_ref().map(|time| parse_time(time).expect(TESTED));
        let key = rsa_key(&input::base64(&self.modulus).expect(TESTED)).expect(TESTED);
        Certificate::known(name, self.serial, validity.into(), &key, issuer).expect(TESTED)
    }
}

fn rsa_key(modulus: &[u8]) -> der::Result<SubjectPublicKeyInfoOwned> {
    let numbers = [UintRef::new(modulus)?, UintRef::new(&[1, 0, 1])?].to_der()?;
    Ok(SubjectPublicKeyInfoOwned {
        algorithm: AlgorithmIdentifierOwned { oid: RSA, parameters: Some(Any::null()) },
        subject_public_key: BitString::from_bytes(&numbers)?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Written apart from the table, so that a slip in a key shows.
    #[test]
    fn each_key_has_the_digest_of_amds_certificate() {
        let digests =
            AMD.iter().flat_map(|known| [&known.root].into_iter().chain(&known.intermediates));
        let digests: Vec<_> = digests.map(|found| found.key_digest.to_string()).collect();
        assert_eq!(
            digests,
            [
                "9f056bee44377e29308cb5ffa895bdfb62d18881fa6bed8d6f075b0204089cb9",
                "42491669ccb851d627ea9846cd24eccbeb7de7c2a62740120fff88001d38ebb6",
                "66450a123ea5876206df67f2514a4fea224c0f63b18313423078b0edc4535e33",
                "429a69c9422aa258ee4d8db5fcda9c6470ef15f8cd5a9cebd6cbc7d90b863831",
                "0324d55bcd48ba877a8fd87c0e1b4934dec8448e3807a24384a34dc6a6c9ebb8",
                "7d1633252ebbadaa75f96e9b4e6f7d43a90ceb3f843937482630f8da2459264e",
                "4f125410563a2ab9a50356f9243f6fe0b6f73de98603f53f90339c70e9d7ad08",
                "0000ead352025f208bf55297c4192c34cd1b878002107366d8f2065a9ae7d3a9",
                "bfc441408b2f806c5dbf180bd8920e6e60dd404d82141780d85dbf962954d386",
            ]
        );
    }
}
