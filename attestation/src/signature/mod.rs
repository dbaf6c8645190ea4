//! Every signature that the verifier checks goes through these four functions. They are all that
//! differs between targets.

#[cfg_attr(portable, path = "rust_crypto.rs")]
#[cfg_attr(not(portable), path = "aws_lc.rs")]
mod back_end;

pub(crate) use back_end::{p384, p384_der, rsa_pkcs1, rsa_pss};
