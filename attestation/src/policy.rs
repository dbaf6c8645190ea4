//! What a relying party trusts, and its TOML form.

use core::fmt;
use core::marker::PhantomData;

use serde::Deserialize;
use serde::de::value::{SeqAccessDeserializer, StrDeserializer};
use serde::de::{self, Deserializer, SeqAccess, Visitor};

use crate::error::{Error, Result};
use crate::platform::*;
use crate::time::Day;
use crate::{GuestPolicyFlag, Hex, MinTcb, PlatformFlag, Product, ReportData, SigningKey, input};

pub(crate) const VERSION: i64 = 1;

/// Conditions that must all hold. Each field is a key of the policy file, with hyphens for
/// underscores. A list allows any of its values; an empty one states nothing.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
#[non_exhaustive]
pub struct Policy {
    #[serde(rename = "version")]
    _version: de::IgnoredAny,

    /// The launch digest. A file may also call it `measurement`.
    #[serde(alias = "measurement", deserialize_with = "choices")]
    pub monitor: Vec<Hex<48>>,
    /// The key that signed the ID block. Zeros allow a VM without one.
    #[serde(deserialize_with = "choices")]
    pub id_key_digest: Vec<Hex<48>>,
    /// The key that signed the ID key, for a bare report. Evidence may have none.
    #[serde(deserialize_with = "choices")]
    pub author_key_digest: Vec<Hex<48>>,
    /// The lowest SVN in the ID block, and in an older CPUSVN.
    pub min_guest_svn: Option<u32>,
    /// The ID block's family.
    pub family_id: Option<Hex<16>>,
    /// The ID block's image.
    pub image_id: Option<Hex<16>>,
    /// What the host stated at launch. In a file it is padded with zeros.
    #[serde(deserialize_with = "padded")]
    pub host_data: Option<Hex<32>>,
    /// The VMPL of the report.
    pub vmpl: Option<u32>,
    /// Accepts a VM whose memory the host can read.
    pub allow_debug_vm: bool,
    /// Accepts a VM whose memory a migration agent can export.
    pub allow_migration_agent: bool,
    /// Accepts a VM that was booted as an older CPUSVN, whose monitor or firmware can unseal too.
    pub allow_older_cpusvn: bool,
    /// Bits of the guest policy that must be set.
    pub require_guest_policy: Vec<GuestPolicyFlag>,
    /// Bits of the guest policy that must be clear.
    pub forbid_guest_policy: Vec<GuestPolicyFlag>,

    /// The processor's generation.
    #[serde(deserialize_with = "choices")]
    pub product: Vec<Product>,
    /// The kind of key that signs reports.
    pub signing_key: Option<SigningKey>,
    /// To whom AMD gave the VLEK. A report that a VCEK signed has none.
    #[serde(deserialize_with = "choices")]
    pub cloud_provider: Vec<String>,
    /// The processor itself.
    #[serde(deserialize_with = "choices")]
    pub chip_id: Vec<Hex<64>>,
    /// The lowest reported, committed and launch TCB, and that of the enclave's CPUSVN.
    pub min_tcb: Option<MinTcb>,
    /// Bits of PLATFORM_INFO that must be set.
    pub require_platform: Vec<PlatformFlag>,
    /// Bits of PLATFORM_INFO that must be clear.
    pub forbid_platform: Vec<PlatformFlag>,
    /// Bits that the launch and the current mitigation vector must have.
    pub require_mitigations: Option<u64>,
    /// The advisories whose risk is accepted, like `AMD-SB-3059`.
    #[serde(deserialize_with = "choices")]
    pub accept_advisory: Vec<String>,
    /// Accepts the risk of every advisory, and a processor that the table of them does not know.
    pub allow_outdated_tcb: bool,
    /// Lets the DCAP library pass a quote from an Intel machine on to Intel's verifier.
    pub allow_intel_quotes: bool,
    /// Refuses a chain for which there is no revocation list.
    pub require_crl: bool,
    /// Certificates and lists are judged at this time if the clock shows an earlier one. A verifier
    /// in an enclave needs it, since the host sets its clock.
    #[serde(deserialize_with = "day")]
    pub not_before: Option<SystemTime>,

    /// The enclave's hash.
    #[serde(deserialize_with = "choices")]
    pub mrenclave: Vec<Hex<32>>,
    /// The enclave's author. It needs the next two.
    #[serde(deserialize_with = "choices")]
    pub mrsigner: Vec<Hex<32>>,
    /// The author's number for the product.
    pub isv_prod_id: Option<u16>,
    /// The lowest security version.
    pub min_isv_svn: Option<u16>,
    /// ISVEXTPRODID, of KSS.
    pub isv_ext_prod_id: Option<Hex<16>>,
    /// ISVFAMILYID, of KSS.
    pub isv_family_id: Option<Hex<16>>,
    /// CONFIGID, of KSS.
    pub config_id: Option<Hex<64>>,
    /// The lowest CONFIGSVN, of KSS.
    pub min_config_svn: Option<u16>,
    /// Accepts an enclave that the guest's kernel can read.
    pub allow_debug_enclave: bool,

    /// The enclave's report data, or a bare report's.
    pub report_data: Option<ReportData>,
    /// Accepts any report data, and so a replay.
    pub any_report_data: bool,
}

/// What a policy is to be applied to.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Subject {
    Report,
    Evidence,
    /// Evidence whose report data is not known yet, or is that of a TLS key.
    Enclave,
    /// Evidence whose enclave and report data the caller checks, as Intel's interface has it.
    Monitor,
    /// A quote from an Intel machine, on the same terms.
    IntelQuote,
}

impl Policy {
    /// Reads a policy file. An unknown key is an error.
    pub fn parse(file: &[u8]) -> Result<Self> {
        input::versioned_toml(file, "policy", VERSION)
            .map_err(|error| Error::Policy(error.to_string()))
    }

    /// Refuses a policy that would seem to check more than it does.
    pub(crate) fn validate(&self, subject: Subject) -> Result<()> {
        let rule = |holds: bool, text: &str| holds.then_some(()).ok_or(Error::Policy(text.into()));
        let has_signer =
            !self.id_key_digest.is_empty() && !self.id_key_digest.contains(&Hex([0; 48]));
        rule(
            !(self.report_data.is_some() && self.any_report_data),
            "report-data and any-report-data contradict each other; keep one",
        )?;
        rule(
            self.not_before.is_some() || !cfg!(any(target_os = "none", target_env = "sgx")),
            "the host sets an enclave's clock, so the policy needs a date such as not-before = \
             2027-01-02",
        )?;
        rule(
            self.min_tcb != Some(MinTcb::default()),
            "min-tcb names no component; give one, like snp = 24",
        )?;
        rule(
            has_signer
                || !self.author_key_digest.is_empty()
                || (self.min_guest_svn, self.family_id, self.image_id) == (None, None, None),
            "min-guest-svn, family-id and image-id need id-key-digest: without it the host can \
             sign an ID block with any values",
        )?;
        if subject == Subject::Report {
            return self.enclave_key().map_or(Ok(()), |key| {
                rule(false, &format!("{key} is about an enclave, and a bare SNP report has none"))
            });
        }
        let is_intels = subject == Subject::IntelQuote;
        let caller_checks = is_intels || subject == Subject::Monitor;
        rule(
            is_intels || self.author_key_digest.is_empty(),
            "author-key-digest is for bare reports: evidence with an author key is always refused",
        )?;
        rule(
            is_intels || has_signer || !self.monitor.is_empty(),
            "no monitor is named, so any VM could have made the evidence. Give --monitor (from \
             nsgx measure IMAGE) or --id-key-digest, or a policy that has one",
        )?;
        rule(
            caller_checks || !self.mrenclave.is_empty() || !self.mrsigner.is_empty(),
            "no enclave is named, so any enclave could have made the evidence. Give --mrenclave \
             (from nsgx measure ENCLAVE) or --mrsigner, or a policy that has one",
        )?;
        rule(
            self.mrsigner.is_empty() || (self.isv_prod_id.is_some() && self.min_isv_svn.is_some()),
            "mrsigner needs isv-prod-id and min-isv-svn: alone it allows every enclave that the \
             author ever signed",
        )?;
        rule(
            !self.mrsigner.is_empty()
                || (self.isv_prod_id, self.min_isv_svn) == (None, None)
                    && (self.isv_ext_prod_id, self.isv_family_id) == (None, None),
            "isv-prod-id, min-isv-svn, isv-ext-prod-id and isv-family-id need mrsigner: without \
             it anyone can sign the enclave with any values",
        )?;
        rule(
            subject != Subject::Evidence || self.report_data.is_some() || self.any_report_data,
            "no report data is given, so the evidence could be a replay. Give your nonce with \
             --report-data, or waive it with --any-report-data",
        )
    }

    /// A condition on the enclave, if any is stated.
    pub(crate) fn enclave_key(&self) -> Option<&'static str> {
        let keys = [
            ("mrenclave", !self.mrenclave.is_empty()),
            ("mrsigner", !self.mrsigner.is_empty()),
            ("isv-prod-id", self.isv_prod_id.is_some()),
            ("min-isv-svn", self.min_isv_svn.is_some()),
            ("isv-ext-prod-id", self.isv_ext_prod_id.is_some()),
            ("isv-family-id", self.isv_family_id.is_some()),
            ("config-id", self.config_id.is_some()),
            ("min-config-svn", self.min_config_svn.is_some()),
        ];
        keys.into_iter().find_map(|(key, stated)| stated.then_some(key))
    }
}

fn day<'de, D: Deserializer<'de>>(source: D) -> core::result::Result<Option<SystemTime>, D::Error> {
    Day::deserialize(source).map(|day| Some(day.0))
}

fn padded<'de, D: Deserializer<'de>>(source: D) -> core::result::Result<Option<Hex<32>>, D::Error> {
    Hex::padded(&String::deserialize(source)?).map(Some).map_err(de::Error::custom)
}

/// One string or a list. An empty list could mean "none" or "any", so it is an error.
fn choices<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    source: D,
) -> core::result::Result<Vec<T>, D::Error> {
    struct Choices<T>(PhantomData<T>);

    impl<'de, T: Deserialize<'de>> Visitor<'de> for Choices<T> {
        type Value = Vec<T>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a quoted value or a list of one or more")
        }

        fn visit_str<E: de::Error>(self, text: &str) -> core::result::Result<Vec<T>, E> {
            T::deserialize(StrDeserializer::new(text)).map(|value| vec![value])
        }

        fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> core::result::Result<Vec<T>, A::Error> {
            let values = Vec::deserialize(SeqAccessDeserializer::new(list))?;
            if values.is_empty() { Err(de::Error::invalid_length(0, &self)) } else { Ok(values) }
        }
    }

    source.deserialize_any(Choices(PhantomData))
}
