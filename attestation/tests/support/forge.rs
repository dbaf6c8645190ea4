//! A made-up machine whose keys the tests hold, so that they can sign anything.

use nsgx_abi::evidence::{self, Evidence, Header};
use nsgx_abi::sgx::{ReportBody, attribute};
use nsgx_abi::snp::certificates::{ARK, ASK, VCEK};
use nsgx_abi::snp::report::{Report, SIGNED_SIZE};
use nsgx_attestation::{Policy, Verifier, parse_time};
use ring::digest::{SHA256, SHA512, digest};
use ring::rand::SystemRandom;
use ring::signature::{self, EcdsaKeyPair, EcdsaSigningAlgorithm, KeyPair, RsaKeyPair};
use x509_cert::Certificate;
use x509_cert::der::asn1::{Any, BitString, Ia5String, ObjectIdentifier, OctetString, UtcTime};
use x509_cert::der::{Decode, Encode, Tag, TagNumber};
use x509_cert::ext::Extension;
use x509_cert::ext::pkix::BasicConstraints;
use x509_cert::name::Name;
use zerocopy::{FromZeros, IntoBytes};

use super::{Judged, guid_table, hex, policy};

pub const NOW: &str = "2026-08-01";
pub const BASIC_CONSTRAINTS: &str = "2.5.29.19";
pub const PRODUCT_NAME: &str = "1.3.6.1.4.1.3704.1.2";
pub const HARDWARE_ID: &str = "1.3.6.1.4.1.3704.1.4";
pub const PROVIDER: &str = "1.3.6.1.4.1.3704.1.5";
const QUOTE: &str = "1.2.840.113741.1337.6";

pub fn der(value: impl Encode) -> Vec<u8> {
    value.to_der().unwrap()
}

pub fn text(value: &str) -> Vec<u8> {
    der(Ia5String::new(value).unwrap())
}

fn oid(id: &str) -> ObjectIdentifier {
    id.parse().unwrap()
}

pub fn sequence(parts: &[Vec<u8>]) -> Vec<u8> {
    der(Any::new(Tag::Sequence, parts.concat()).unwrap())
}

fn explicit(number: u32, inner: Vec<u8>) -> Vec<u8> {
    let tag = Tag::ContextSpecific { constructed: true, number: TagNumber(number) };
    der(Any::new(tag, inner).unwrap())
}

/// No text is what Go writes for a time that was not set.
fn time(text: &str) -> Vec<u8> {
    if text.is_empty() {
        return b"\x18\x0f00010101000000Z".into();
    }
    der(UtcTime::from_system_time(parse_time(text).unwrap()).unwrap())
}

/// A new P-384 key, or an authority's RSA key.
#[derive(Clone)]
pub struct Key {
    pub pkcs8: Vec<u8>,
    /// 4, X and Y; or the modulus and the exponent in DER.
    pub point: Vec<u8>,
}

impl Key {
    pub fn new() -> Self {
        let algorithm = &signature::ECDSA_P384_SHA384_FIXED_SIGNING;
        let pkcs8 = EcdsaKeyPair::generate_pkcs8(algorithm, &SystemRandom::new()).unwrap();
        let mut key = Self { pkcs8: pkcs8.as_ref().to_vec(), point: Vec::new() };
        key.point = key.pair(algorithm).public_key().as_ref().to_vec();
        key
    }

    /// Of the size that AMD's authorities have.
    pub fn rsa() -> Self {
        let script = "openssl genrsa 4096 | openssl pkcs8 -topk8 -nocrypt -outform DER";
        let pkcs8 = std::process::Command::new("sh").args(["-c", script]).output().unwrap().stdout;
        Self { point: RsaKeyPair::from_pkcs8(&pkcs8).unwrap().public().as_ref().into(), pkcs8 }
    }

    fn is_rsa(&self) -> bool {
        self.point[0] != 4
    }

    /// That of its signatures.
    fn algorithm(&self) -> Vec<u8> {
        let id = if self.is_rsa() { "1.2.840.113549.1.1.10" } else { "1.2.840.10045.4.3.3" };
        sequence(&[der(oid(id))])
    }

    fn pair(&self, algorithm: &'static EcdsaSigningAlgorithm) -> EcdsaKeyPair {
        EcdsaKeyPair::from_pkcs8(algorithm, &self.pkcs8, &SystemRandom::new()).unwrap()
    }

    /// Its SubjectPublicKeyInfo.
    pub fn info(&self) -> Vec<u8> {
        let algorithm = sequence(&match self.is_rsa() {
            true => [der(oid("1.2.840.113549.1.1.1")), der(())],
            false => [der(oid("1.2.840.10045.2.1")), der(oid("1.3.132.0.34"))],
        });
        sequence(&[algorithm, der(BitString::from_bytes(&self.point).unwrap())])
    }

    /// R and S, big-endian.
    pub fn sign(&self, message: &[u8]) -> [u8; 96] {
        let pair = self.pair(&signature::ECDSA_P384_SHA384_FIXED_SIGNING);
        pair.sign(&SystemRandom::new(), message).unwrap().as_ref().try_into().unwrap()
    }

    /// Makes a certificate or a list of its signed part.
    fn wrap(&self, contents: Vec<u8>) -> Vec<u8> {
        let (random, mut signature) = (SystemRandom::new(), vec![0; 512]);
        if self.is_rsa() {
            let pair = RsaKeyPair::from_pkcs8(&self.pkcs8).unwrap();
            pair.sign(&signature::RSA_PSS_SHA384, &random, &contents, &mut signature).unwrap();
        } else {
            let pair = self.pair(&signature::ECDSA_P384_SHA384_ASN1_SIGNING);
            signature = pair.sign(&random, &contents).unwrap().as_ref().into();
        }
        sequence(&[contents, self.algorithm(), der(BitString::from_bytes(&signature).unwrap())])
    }
}

/// A certificate before it is signed.
#[derive(Clone)]
pub struct Draft {
    pub key: Key,
    pub subject: Name,
    pub issuer: Name,
    pub serial: u8,
    pub validity: [&'static str; 2],
    pub extensions: Vec<Extension>,
}

impl Draft {
    pub fn new(subject: &str, issuer: &str, serial: u8) -> Self {
        let [subject, issuer] = [subject, issuer].map(|name| format!("CN={name}").parse().unwrap());
        let validity = ["2020-01-01", "2049-01-01"];
        Self { key: Key::new(), subject, issuer, serial, validity, extensions: Vec::new() }
    }

    fn authority(subject: &str, issuer: &str, serial: u8) -> Self {
        let mut draft = Self::new(subject, issuer, serial);
        draft.set(BASIC_CONSTRAINTS, der(BasicConstraints { ca: true, path_len_constraint: None }));
        draft
    }

    /// Takes the names and extensions of another certificate, byte for byte.
    pub fn imitate(&mut self, certificate: &[u8]) {
        let certificate = Certificate::from_der(certificate).unwrap();
        let contents = certificate.tbs_certificate();
        (self.subject, self.issuer) = (contents.subject().clone(), contents.issuer().clone());
        self.extensions = contents.extensions().unwrap().clone();
    }

    pub fn set(&mut self, id: &str, value: Vec<u8>) -> &mut Extension {
        self.remove(id);
        let extn_value = OctetString::new(value).unwrap();
        self.extensions.push(Extension { extn_id: oid(id), critical: false, extn_value });
        self.extensions.last_mut().unwrap()
    }

    pub fn remove(&mut self, id: &str) {
        self.extensions.retain(|extension| extension.extn_id != oid(id));
    }

    pub fn signed_by(&self, issuer: &Key) -> Vec<u8> {
        let mut fields = vec![
            explicit(0, der(2_u8)),
            der(self.serial),
            issuer.algorithm(),
            der(self.issuer.clone()),
            sequence(&self.validity.map(time)),
            der(self.subject.clone()),
            self.key.info(),
        ];
        if !self.extensions.is_empty() {
            fields.push(explicit(3, der(self.extensions.clone())));
        }
        issuer.wrap(sequence(&fields))
    }

    /// A revocation list in this authority's name.
    pub fn list(&self, revoked: &[u8], until: Option<&str>) -> Vec<u8> {
        self.list_from("2026-01-01", revoked, until)
    }

    pub fn list_from(&self, start: &str, revoked: &[u8], until: Option<&str>) -> Vec<u8> {
        let start = time(start);
        let mut fields =
            vec![der(1_u8), self.key.algorithm(), der(self.subject.clone()), start.clone()];
        fields.extend(until.map(time));
        let entries: Vec<_> =
            revoked.iter().map(|&serial| sequence(&[der(serial), start.clone()])).collect();
        fields.extend((!entries.is_empty()).then(|| sequence(&entries)));
        self.key.wrap(sequence(&fields))
    }
}

/// A Milan that runs a monitor with an enclave. Change any field, then ask for signed files.
#[derive(Clone)]
pub struct Machine {
    pub root: Draft,
    pub intermediate: Draft,
    pub leaf: Draft,
    pub report: Report,
    pub aik: Key,
    pub enclave: ReportBody,
}

impl Machine {
    pub fn new() -> Self {
        let aik = Key::new();
        let binding = [b"nsgx attestation identity key v1\0", &aik.point[1..]].concat();
        let mut machine = Self {
            root: Draft::authority("ARK-Milan", "ARK-Milan", 1),
            intermediate: Draft::authority("SEV-Milan", "ARK-Milan", 2),
            leaf: Draft::new("SEV-VCEK", "SEV-Milan", 0),
            report: Report {
                version: 3,
                policy: 0x3_0000,
                signature_algorithm: 1,
                report_data: digest(&SHA512, &binding).as_ref().try_into().unwrap(),
                measurement: [0x11; 48],
                cpuid: [0x19, 1, 1],
                chip_id: [0xc1; 64],
                ..Report::new_zeroed()
            },
            aik,
            enclave: ReportBody {
                mrenclave: [0xe1; 32],
                mrsigner: [0x51; 32],
                isv_prod_id: 7,
                isv_svn: 3,
                ..ReportBody::new_zeroed()
            },
        };
        machine.enclave.attributes.flags = attribute::INIT | attribute::MODE64BIT;
        machine.enclave.report_data[..2].copy_from_slice(&[0xab, 0xcd]);
        machine.leaf.set(PRODUCT_NAME, text("Milan-B0"));
        machine.leaf.set(HARDWARE_ID, vec![0xc1; 64]);
        machine.set_tcb([4, 1, 0, 0, 0, 0, 24, 219], [1, 2, 4, 5, 6, 7, 3, 8]);
        machine
    }

    /// Sets all four TCBs of the report, and the leaf's. `arcs` are the bytes' extensions.
    pub fn set_tcb(&mut self, tcb: [u8; 8], arcs: [u8; 8]) {
        let (report, raw) = (&mut self.report, u64::from_le_bytes(tcb));
        [report.reported_tcb, report.current_tcb, report.committed_tcb, report.launch_tcb] =
            [raw; 4];
        self.enclave.cpu_svn.tcb = tcb;
        for (arc, level) in arcs.into_iter().zip(tcb) {
            self.leaf.set(&format!("1.3.6.1.4.1.3704.1.3.{arc}"), der(level));
        }
    }

    /// Makes it this processor, with this SNP firmware and microcode, every mitigation and SMT on.
    pub fn become_cpu(&mut self, cpuid: [u8; 3], snp: u8, microcode: u8) {
        let report = &mut self.report;
        (report.version, report.cpuid, report.platform_info) = (5, cpuid, 0b10_0001);
        (report.launch_mitigations, report.current_mitigations) = (u64::MAX, u64::MAX);
        if cpuid[0] == 0x1a {
            report.chip_id[8..].fill(0);
            self.leaf.set(PRODUCT_NAME, text("Turin"));
            self.leaf.set(HARDWARE_ID, vec![0xc1; 8]);
            self.set_tcb([1, 2, 3, snp, 0, 0, 0, microcode], [9, 1, 2, 3, 5, 6, 7, 8]);
        } else {
            self.leaf.set(PRODUCT_NAME, text(if cpuid[1] < 0x10 { "Milan-B0" } else { "Genoa" }));
            self.set_tcb([4, 1, 0, 0, 0, 0, snp, microcode], [1, 2, 4, 5, 6, 7, 3, 8]);
        }
    }

    /// A file for `--advisories` that holds this machine to the table, with these lines more.
    pub fn advisories(&self, lines: &str) -> String {
        let root = hex(digest(&SHA256, &self.root.key.info()).as_ref());
        format!("version = 1\ndate = 2020-01-01\nalso-under = ['{root}']\n{lines}")
    }

    pub fn with(&self, change: impl FnOnce(&mut Self)) -> Self {
        let mut machine = self.clone();
        change(&mut machine);
        machine
    }

    /// From the leaf up.
    pub fn chain(&self) -> [Vec<u8>; 3] {
        let Self { root, intermediate, leaf, .. } = self;
        [(leaf, intermediate), (intermediate, root), (root, root)]
            .map(|(subject, issuer)| subject.signed_by(&issuer.key))
    }

    pub fn signed_report(&self) -> Vec<u8> {
        let mut report = self.report;
        let mut signature = self.leaf.key.sign(&report.as_bytes()[..SIGNED_SIZE]);
        signature.reverse();
        report.signature.r[..48].copy_from_slice(&signature[48..]);
        report.signature.s[..48].copy_from_slice(&signature[..48]);
        report.as_bytes().to_vec()
    }

    /// Evidence that carries its chain.
    pub fn evidence(&self) -> Vec<u8> {
        let [leaf, intermediate, root] = self.chain();
        self.evidence_with(&guid_table(&[(VCEK, &leaf), (ASK, &intermediate), (ARK, &root)]))
    }

    pub fn evidence_with(&self, table: &[u8]) -> Vec<u8> {
        let size = u32::try_from(table.len()).unwrap();
        let fixed = Evidence {
            header: Header::CURRENT,
            body: zerocopy::transmute!(self.enclave),
            signature_data_size: (evidence::BARE_SIGNATURE_DATA_SIZE + size).into(),
            signature: self
                .aik
                .sign(&[Header::CURRENT.as_bytes(), self.enclave.as_bytes()].concat()),
            aik: self.aik.point[1..].try_into().unwrap(),
            snp_report: self.signed_report().try_into().unwrap(),
            certificates_type: u16::from(size != 0).into(),
            certificates_size: size.into(),
        };
        [fixed.as_bytes(), table].concat()
    }

    /// An RA-TLS certificate for `key`, with evidence that the enclave made for `bound`.
    pub fn tls_certificate(&self, key: &Key, bound: &Key) -> Vec<u8> {
        let hash = digest(&SHA256, &bound.info());
        let machine = self.with(|m| m.enclave.report_data[..32].copy_from_slice(hash.as_ref()));
        let mut draft = Draft { key: key.clone(), ..Draft::new("enclave", "enclave", 1) };
        draft.set(QUOTE, machine.evidence());
        draft.signed_by(key)
    }

    /// A verifier that trusts this machine's root, and has no other certificate.
    pub fn trusting_verifier(&self) -> Verifier {
        let mut verifier = Verifier::new();
        verifier.set_time(parse_time(NOW).unwrap());
        verifier.add_trust_root(&self.root.signed_by(&self.root.key)).unwrap();
        verifier
    }

    pub fn verifier(&self) -> Verifier {
        let mut verifier = self.trusting_verifier();
        verifier.add_certificates(&self.chain()[..2].concat()).unwrap();
        verifier
    }

    /// Verifies its bare report under a policy of these lines.
    pub fn judge_report(&self, lines: &str) -> Judged {
        self.verifier().verify_snp(&self.signed_report(), &policy(lines))
    }

    /// Verifies its evidence under [`evidence_policy`].
    pub fn judge_evidence(&self, lines: &str) -> Judged {
        self.trusting_verifier().verify(&self.evidence(), &evidence_policy(lines))
    }
}

/// The lines that name the monitor and the enclave of an unchanged [`Machine`].
pub fn identity() -> String {
    format!("monitor = '{}'\nmrenclave = '{}'\n", hex(&[0x11; 48]), hex(&[0xe1; 32]))
}

/// The policy that an unchanged [`Machine`] meets, and these lines more.
pub fn evidence_policy(lines: &str) -> Policy {
    policy(&format!("{}report-data = 'abcd'\n{lines}", identity()))
}
