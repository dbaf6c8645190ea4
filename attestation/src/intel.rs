//! Holds a quote from an Intel machine to a policy. Only Intel's verifier can say that it is genuine.

use nsgx_abi::sgx::ReportBody;
use zerocopy::FromBytes;

use crate::error::{Result, unreadable};
use crate::platform::*;
use crate::policy::Subject;
use crate::{Check, EnclaveClaims, Hex, Policy, Verdict, appraise};

const HEADER_SIZE: usize = 48;
/// From version 5 the body has its type and size before it.
const DESCRIPTOR_SIZE: usize = 6;
const TEE_TDX: u8 = 0x81;
/// In a trust domain's body.
const TD_ATTRIBUTES: usize = 120;
const TD_REPORT_DATA: usize = 520;

impl Policy {
    /// Whether the policy allows Intel's quotes, and what this one claims meets its conditions on
    /// the enclave, the report data and debugging. **This checks no signature**: the quote must
    /// then pass Intel's verifier.
    pub fn admit_intel_quote(&self, quote: &[u8]) -> Result<()> {
        let found = "a quote that is not nsgx evidence";
        let allowed = Check::new("allow-intel-quotes", self.allow_intel_quotes, found, "evidence")
            .advise("To pass Intel's quotes on to Intel's library, put allow-intel-quotes = true in the policy");
        Verdict::of(vec![allowed]).conclude()?;
        self.validate(Subject::IntelQuote)?;
        let unknown = || unreadable!("found no whole SGX or TDX quote of version 3 to 5");
        let rest = quote.get(HEADER_SIZE..).ok_or_else(unknown)?;
        let checks = match (quote, rest) {
            ([3, 0, ..] | [4, 0, _, _, 0, 0, 0, 0, ..], body) => self.intel_enclave(body),
            ([4, 0, _, _, TEE_TDX, 0, 0, 0, ..], body) => self.trust_domain(body),
            ([5, 0, _, _, 0, 0, 0, 0, ..], [1, 0, _, _, _, _, ..]) => {
                self.intel_enclave(&rest[DESCRIPTOR_SIZE..])
            }
            ([5, 0, _, _, TEE_TDX, 0, 0, 0, ..], [2..=4, 0, _, _, _, _, ..]) => {
                self.trust_domain(&rest[DESCRIPTOR_SIZE..])
            }
            _ => None,
        };
        Verdict::of(checks.ok_or_else(unknown)?).conclude().map(drop)
    }

    fn intel_enclave(&self, body: &[u8]) -> Option<Vec<Check>> {
        let enclave = EnclaveClaims::new(&ReportBody::read_from_prefix(body).ok()?.0);
        Some(
            [
                appraise::enclave(self, &enclave),
                appraise::report_data(self, enclave.report_data, None),
            ]
            .concat(),
        )
    }

    /// A trust domain is a whole VM, so it meets no condition on an enclave.
    fn trust_domain(&self, body: &[u8]) -> Option<Vec<Check>> {
        let data = Hex(*body.get(TD_REPORT_DATA..)?.first_chunk()?);
        let advice = "The host can read this trust domain; allow-debug-vm accepts that";
        let debug = appraise::allowed(
            "debug-vm",
            body[TD_ATTRIBUTES] & 1 != 0,
            self.allow_debug_vm,
            advice,
        );
        let enclave =
            self.enclave_key().map(|key| Check::failed(key, "a TDX trust domain", "an enclave"));
        Some(
            [debug]
                .into_iter()
                .chain(enclave)
                .chain(appraise::report_data(self, data, None))
                .collect(),
        )
    }
}
