//! RA-TLS: trusts the peer of a TLS 1.3 handshake for its evidence, and not for its name.
//!
//! The peer's certificate carries evidence whose report data names the certificate's key, and the
//! handshake proves that the peer holds that key. Nothing else in it matters.

#[cfg(not(portable))]
mod connect;

use std::io;
use std::sync::Arc;

use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, CryptoProvider};
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{NoServerSessionStorage, ResolvesServerCert};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName};
use rustls::{OtherError, PeerIncompatible, ServerConfig, SignatureScheme};

use crate::error::{Error, Result};
use crate::platform::*;
use crate::x509::Certificate;
use crate::{Check, Policy, Verdict, Verifier, ra_tls};

/// Lets a handshake finish only with an enclave that meets a policy, be that the server or the
/// client. Build that end with [`Self::client_config`] or [`Self::server_config`].
#[derive(Debug)]
pub struct EnclaveVerifier {
    verifier: Arc<Verifier>,
    policy: Policy,
    provider: Arc<CryptoProvider>,
}

impl EnclaveVerifier {
    /// The policy must name a monitor and an enclave. It needs no report data.
    pub fn new(verifier: Arc<Verifier>, policy: Policy) -> Result<Arc<Self>> {
        verifier.check_policy(&policy)?;
        Ok(Arc::new(Self { verifier, policy, provider: provider() }))
    }

    /// A client of an enclave. It resumes no session, since that would skip the check.
    pub fn client_config(self: &Arc<Self>) -> ClientConfig {
        let mut config = ClientConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .expect("the provider has TLS 1.3")
            .dangerous()
            .with_custom_certificate_verifier(self.clone())
            .with_no_client_auth();
        config.resumption = Resumption::disabled();
        config
    }

    /// A server whose clients are enclaves, and which shows them `credentials`. It issues no ticket
    /// and keeps no session, so each connection brings its evidence.
    pub fn server_config(
        self: &Arc<Self>,
        credentials: Arc<dyn ResolvesServerCert>,
    ) -> ServerConfig {
        let mut config = ServerConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .expect("the provider has TLS 1.3")
            .with_client_cert_verifier(self.clone())
            .with_cert_resolver(credentials);
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        config
    }

    /// The verdict on a peer's certificate, for its claims once the handshake is done.
    pub fn verdict(&self, certificate: &CertificateDer<'_>) -> Result<Verdict> {
        let certificate = Certificate::from_der(certificate)?;
        self.verifier.dated(|| {
            let Some(evidence) = ra_tls::evidence(&certificate)? else {
                let found = format!("the certificate {} without evidence", certificate.name());
                return Err(Error::refused(Check::failed(
                    "tls-key",
                    found,
                    "an RA-TLS certificate",
                )));
            };
            self.verifier.judge_evidence(&evidence, &self.policy)
        })
    }

    fn check(&self, certificate: &CertificateDer<'_>) -> core::result::Result<(), rustls::Error> {
        self.verdict(certificate).map(drop).map_err(invalid)
    }

    /// Checks the signature with the very bytes that the evidence is bound to.
    fn handshake_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> core::result::Result<HandshakeSignatureValid, rustls::Error> {
        let key = Certificate::from_der(certificate).map_err(invalid)?.key_info;
        let key = SubjectPublicKeyInfoDer::from(key);
        let algorithms = &self.provider.signature_verification_algorithms;
        crypto::verify_tls13_signature_with_raw_key(message, &key, signature, algorithms).map_err(
            |_| {
                let found = "a handshake signature that does not fit";
                let check = Check::failed("tls-key", found, "that of the certificate's key");
                invalid(Error::refused(check.advise("The peer shows another's certificate")))
            },
        )
    }
}

/// Why an [`EnclaveVerifier`] ended a handshake, if that is what this error of rustls's is.
pub fn refusal(error: &io::Error) -> Option<&Error> {
    match error.get_ref()?.downcast_ref()? {
        rustls::Error::InvalidCertificate(CertificateError::Other(other)) => other.0.downcast_ref(),
        _ => None,
    }
}

pub(crate) fn provider() -> Arc<CryptoProvider> {
    cfg_select! {
        portable => nsgx_enclave_tls::provider().into(),
        _ => crypto::aws_lc_rs::default_provider().into(),
    }
}

fn invalid(error: Error) -> rustls::Error {
    CertificateError::Other(OtherError(Arc::new(error))).into()
}

/// The methods that rustls asks of both sides.
macro_rules! handshake_methods {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> core::result::Result<HandshakeSignatureValid, rustls::Error> {
            Err(PeerIncompatible::Tls12NotOfferedOrEnabled.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> core::result::Result<HandshakeSignatureValid, rustls::Error> {
            self.handshake_signature(message, certificate, signature)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.provider.signature_verification_algorithms.supported_schemes()
        }
    };
}

impl ServerCertVerifier for EnclaveVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> core::result::Result<ServerCertVerified, rustls::Error> {
        self.check(certificate).map(|()| ServerCertVerified::assertion())
    }

    handshake_methods!();
}

impl ClientCertVerifier for EnclaveVerifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        certificate: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> core::result::Result<ClientCertVerified, rustls::Error> {
        self.check(certificate).map(|()| ClientCertVerified::assertion())
    }

    handshake_methods!();
}
