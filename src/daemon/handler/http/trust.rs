//! Which servers a TLS client trusts.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context as _, ensure};
use hyper::Uri;
use hyper_rustls::ConfigBuilderExt;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};

/// Trusts the certificates in `ca_file` if there is one, and otherwise the system's.
pub fn tls(uri: &Uri, ca_file: Option<&Path>) -> anyhow::Result<ClientConfig> {
    let provider = crate::config::tls::provider();
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?;
    let builder = match ca_file {
        Some(path) => {
            let verifier = Arc::new(CaFile::read(path, provider)?);
            builder.dangerous().with_custom_certificate_verifier(verifier)
        }
        None if uri.scheme_str() == Some("https") => builder.with_native_roots().context(
            "the system has no trusted certificates; install ca-certificates or set ca_file",
        )?,
        None => builder.with_root_certificates(RootCertStore::empty()),
    };
    Ok(builder.with_no_client_auth())
}

/// Trusts what the file's certificates have signed, and a server that presents one of them.
/// `openssl req -x509` marks a self-signed certificate as an authority's, which webpki refuses from
/// a server and curl accepts.
#[derive(Debug)]
struct CaFile {
    certificates: Vec<CertificateDer<'static>>,
    webpki: Arc<WebPkiServerVerifier>,
}

impl CaFile {
    fn read(path: &Path, provider: Arc<CryptoProvider>) -> anyhow::Result<Self> {
        let cannot = || format!("cannot read certificates from {}", path.display());
        let certificates = CertificateDer::pem_file_iter(path).with_context(cannot)?;
        let certificates: Vec<_> = certificates.collect::<Result<_, _>>().with_context(cannot)?;
        ensure!(!certificates.is_empty(), "{} holds no PEM certificate", path.display());
        let mut roots = RootCertStore::empty();
        for certificate in &certificates {
            roots.add(certificate.clone()).with_context(cannot)?;
        }
        let webpki = WebPkiServerVerifier::builder_with_provider(roots.into(), provider).build()?;
        Ok(Self { certificates, webpki })
    }
}

impl ServerCertVerifier for CaFile {
    fn verify_server_cert(
        &self,
        server: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let verified = self.webpki.verify_server_cert(server, intermediates, name, ocsp, now);
        // webpki checks the dates before it comes to this error.
        let is_authority = matches!(
            &verified,
            Err(Error::InvalidCertificate(CertificateError::Other(other)))
                if other.0.downcast_ref() == Some(&webpki::Error::CaUsedAsEndEntity)
        );
        if !is_authority {
            return verified;
        }
        if !self.certificates.contains(server) {
            return Err(CertificateError::UnknownIssuer.into());
        }
        match verify_server_name(&ParsedCertificate::try_from(server)?, name) {
            Err(Error::InvalidCertificate(CertificateError::NotValidForNameContext {
                presented,
                ..
            })) if presented.is_empty() && has_common_name(server, &name.to_str()) => {}
            named => named?,
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.webpki.verify_tls12_signature(message, certificate, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.webpki.verify_tls13_signature(message, certificate, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.webpki.supported_verify_schemes()
    }
}

/// Whether the subject's common name is `host`. It stands in where a certificate lists no names.
fn has_common_name(certificate: &CertificateDer<'_>, host: &str) -> bool {
    /// In DER, the identifier of a common name. A string's tag, length and text follow it.
    const COMMON_NAME: &[u8] = &[0x06, 0x03, 0x55, 0x04, 0x03];
    webpki::EndEntityCert::try_from(certificate).is_ok_and(|certificate| {
        certificate.subject().windows(COMMON_NAME.len() + 2 + host.len()).any(|field| {
            matches!(field.strip_prefix(COMMON_NAME), Some([_, length, text @ ..])
                if usize::from(*length) == host.len() && text.eq_ignore_ascii_case(host.as_bytes()))
        })
    })
}
