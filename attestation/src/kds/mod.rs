//! AMD's key distribution service (VCEK specification, 57230, chapter 4).

#[cfg(feature = "fetch")]
pub(crate) mod client;

use crate::platform::*;
use crate::{Hex, Product, SigningKey, Tcb, hex};

pub(crate) const AMD_URL: &str = "https://kdsintf.amd.com";

/// Something that a key server has.
pub(crate) struct Request {
    /// What follows the server's address.
    pub path: String,
    /// Whether the server replaces it before it lapses.
    #[cfg_attr(not(feature = "fetch"), expect(dead_code))]
    pub changes: bool,
}

impl Request {
    pub fn vcek(product: Product, chip: &Hex<64>, reported_tcb: u64) -> Self {
        let Tcb { fmc, bootloader, tee, snp, microcode } = Tcb::decode(reported_tcb, product);
        let chip = hex::encode(&chip.0[..product.hardware_id_size()]);
        let fmc = fmc.map(|fmc| format!("fmcSPL={fmc:02}&")).unwrap_or_default();
        let path = format!(
            "/vcek/v1/{product}/{chip}?{fmc}blSPL={bootloader:02}&teeSPL={tee:02}&snpSPL={snp:02}\
             &ucodeSPL={microcode:02}"
        );
        Self { path, changes: false }
    }

    pub fn chain(key: SigningKey, product: Product) -> Self {
        Self { path: format!("/{}/v1/{product}/cert_chain", folder(key)), changes: false }
    }

    pub fn list(key: SigningKey, product: Product) -> Self {
        Self { path: format!("/{}/v1/{product}/crl", folder(key)), changes: true }
    }
}

fn folder(key: SigningKey) -> String {
    key.to_string().to_lowercase()
}
