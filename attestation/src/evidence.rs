//! Reads nsgx evidence and checks the links inside it. `docs/evidence.md` specifies both.

use alloc::sync::Arc;

use nsgx_abi::evidence::{self as abi, Header};
use nsgx_abi::sgx::{ReportBody, attribute};
use serde::Serialize;
use sha2::Sha512;
use zerocopy::{FromBytes, IntoBytes};

use crate::bundle::Bundle;
use crate::error::{Error, Result, unreadable};
use crate::platform::*;
use crate::report::Report;
use crate::{Check, Hex, TlsClaims, hex, signature};

pub(crate) struct Evidence {
    fixed: abi::Evidence,
    pub report: Report,
    /// What the host added.
    pub carried: Arc<Bundle>,
    /// For evidence out of an RA-TLS certificate.
    pub tls: Option<TlsClaims>,
}

/// Whether a quote claims to be raw nsgx evidence and not Intel's. This verifies nothing.
pub fn is_evidence(quote: &[u8]) -> bool {
    // One mark is enough, so that a damaged header is refused and not merely unknown.
    Header::read_from_prefix(quote).is_ok_and(|(header, _)| {
        header.vendor_id == abi::VENDOR_ID
            || (header.version, header.key_type)
                == (Header::CURRENT.version, Header::CURRENT.key_type)
    })
}

impl Evidence {
    pub fn new(bytes: &[u8]) -> Result<Self> {
        Self::with_table(bytes, None)
    }

    /// `read` is what the bytes of its table have been read as before.
    pub fn with_table(bytes: &[u8], read: Option<Arc<Bundle>>) -> Result<Self> {
        let short = |wanted: usize| {
            unreadable!("the evidence is cut short: found {} bytes, wanted {wanted}", bytes.len())
        };
        let refuse = |found: String, wanted: String| {
            Err(Error::refused(Check::failed("evidence-format", found, wanted)))
        };
        let fixed_size = size_of::<abi::Evidence>();
        let (header, _) = Header::read_from_prefix(bytes).map_err(|_| short(fixed_size))?;
        let known = [Header::CURRENT, Header::OLDER_CPU_SVN];
        let wanted = known.into_iter().find(|known| known.format_version == header.format_version);
        if header.vendor_id == abi::VENDOR_ID && wanted.is_none() {
            let found = format!("evidence format version {}", header.format_version);
            let check = Check::failed("evidence-format", found, "1 or 2");
            return Err(Error::refused(check.advise("A newer format needs a newer nsgx")));
        }
        let wanted = wanted.unwrap_or(Header::CURRENT);
        if header != wanted {
            let found = format!("the header {}", hex::encode(header.as_bytes()));
            return refuse(found, hex::encode(wanted.as_bytes()));
        }
        let (fixed, table) =
            abi::Evidence::read_from_prefix(bytes).map_err(|_| short(fixed_size))?;
        let (outer, inner) = (fixed.signature_data_size.get(), fixed.certificates_size.get());
        if outer.checked_sub(abi::BARE_SIGNATURE_DATA_SIZE) != Some(inner) {
            let found = format!("{outer} bytes of signature data with {inner} of certificates");
            return refuse(found, format!("a difference of {}", abi::BARE_SIGNATURE_DATA_SIZE));
        }
        match table.len().checked_sub(inner as usize) {
            None => return Err(short(fixed_size.saturating_add(inner as usize))),
            Some(0) => {}
            Some(extra) => return refuse(format!("{extra} bytes left over"), "none".into()),
        }
        if bytes.len() > abi::MAX_SIZE {
            return refuse(format!("{} bytes", bytes.len()), format!("at most {}", abi::MAX_SIZE));
        }
        let carried = match (fixed.certificates_type.get(), table) {
            (abi::CERTIFICATES_NONE, []) => Arc::default(),
            (abi::CERTIFICATES_GUID_TABLE, [_, ..]) => {
                read.map_or_else(|| Bundle::table(table).map(Arc::new), Ok)?
            }
            (kind, _) => {
                let found = format!("{inner} bytes of certificates of type {kind}");
                return refuse(found, "none of type 0, or a table of type 1".into());
            }
        };
        Ok(Self { fixed, report: Report::new(&fixed.snp_report)?, carried, tls: None })
    }

    pub fn format_version(&self) -> u16 {
        self.fixed.header.format_version.get()
    }

    pub fn aik(&self) -> Hex<96> {
        Hex(self.fixed.aik)
    }

    /// The links from the SNP report to the enclave's: only the monitor holds the key that signed.
    pub fn links(&self) -> [Check; 3] {
        let report = &self.report.0;
        let bound = Hex::<64>::digest::<Sha512>(&[abi::AIK_DOMAIN, &self.fixed.aik]);
        let point = [&[4], &self.fixed.aik[..]].concat();
        let message = &self.fixed.as_bytes()[..abi::SIGNED_SIZE];
        let signed = signature::p384(&point, message, &self.fixed.signature);
        let signature =
            if signed { "the AIK's signature" } else { "a signature that does not fit" };
        [
            Check::new("monitor-vmpl", report.vmpl == 0, format!("VMPL {}", report.vmpl), "VMPL 0")
                .advise("The guest's own kernel can get such a report"),
            Check::new(
                "aik-binding",
                report.report_data == bound.0,
                Hex(report.report_data),
                bound,
            )
            .advise("The SNP report does not vouch for the key that signed the enclave's"),
            Check::new("enclave-signature", signed, signature, "the AIK's signature"),
        ]
    }

    pub fn claims(&self) -> EnclaveClaims {
        EnclaveClaims::new(&zerocopy::transmute!(self.fixed.body))
    }
}

impl EnclaveClaims {
    pub(crate) fn new(body: &ReportBody) -> Self {
        Self {
            mrenclave: Hex(body.mrenclave),
            mrsigner: Hex(body.mrsigner),
            isv_prod_id: body.isv_prod_id,
            isv_svn: body.isv_svn,
            report_data: Hex(body.report_data),
            debug: body.attributes.flags & attribute::DEBUG != 0,
            attributes: body.attributes.flags,
            xfrm: body.attributes.xfrm,
            miscselect: body.miscselect,
            cpu_svn: Hex(zerocopy::transmute!(body.cpu_svn)),
            isv_ext_prod_id: Hex(body.isv_ext_prod_id),
            isv_family_id: Hex(body.isv_family_id),
            config_id: Hex(body.config_id),
            config_svn: body.config_svn,
        }
    }
}

/// What an enclave's SGX report says.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct EnclaveClaims {
    /// The hash of the enclave's pages.
    pub mrenclave: Hex<32>,
    /// The hash of its author's key.
    pub mrsigner: Hex<32>,
    /// The author's number for the product.
    pub isv_prod_id: u16,
    /// The author's security version.
    pub isv_svn: u16,
    /// The enclave's choice.
    pub report_data: Hex<64>,
    /// Whether the guest's kernel can read and write the enclave.
    pub debug: bool,
    /// The flags of ATTRIBUTES.
    pub attributes: u64,
    /// The processor state that the enclave uses.
    pub xfrm: u64,
    /// What its SSA frames hold besides.
    pub miscselect: u32,
    /// The guest SVN, the reported TCB and zeros; in evidence of version 2, older ones.
    pub cpu_svn: Hex<16>,
    /// The author's choice, with KSS.
    pub isv_ext_prod_id: Hex<16>,
    /// The author's choice, with KSS.
    pub isv_family_id: Hex<16>,
    /// The loader's choice, with KSS.
    pub config_id: Hex<64>,
    /// The loader's choice, with KSS.
    pub config_svn: u16,
}
