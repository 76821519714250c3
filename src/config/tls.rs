//! `service.tls`: the certificate and key that the TCP port presents.

use std::path::Path;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::{Error, InconsistentKeys, ServerConfig};

use super::error::Fault;
use super::machine::{Machine, secret_file};
use super::secret::Secret;

/// The seconds by which this machine's clock may be behind that of a certificate's issuer.
const CLOCK_SKEW: u64 = 60;

/// The cryptography of every TLS connection that the daemon makes or takes.
pub(crate) fn provider() -> Arc<CryptoProvider> {
    #[expect(deprecated, reason = "ring lacks only post-quantum key exchange")]
    rustls::crypto::ring::default_provider().into()
}

/// Reads both files as one secret, with a NUL between them. They are one lookup, so that a pair of
/// which only one half has been replaced leaves the whole of the earlier pair in effect.
pub(super) fn read(cert_file: &Path, key_file: &Path, machine: &Machine) -> Result<Secret, Fault> {
    let found = machine.look("tls", (cert_file, key_file), || {
        let read = |path| secret_file(path).map(|text| text.replace(['\u{feff}', '\0'], ""));
        let pair = format!("{}\0{}", read(cert_file)?, read(key_file)?);
        server_config(&pair)?;
        if let Some(fault) = fault_in_dates(&pair) {
            let cause = format!("has a cert_file whose certificate {fault}");
            // Refusing to start would stop the backlog and the Unix socket too.
            match machine.lookups.is_reload() {
                true => return Err(cause),
                false => machine.warn("tls", &cause),
            }
        }
        Ok(pair)
    })?;
    Ok(found.map(|pair| Secret::new(pair.to_string_lossy())).unwrap_or_default())
}

/// Serves a pair that [`read`] gave. The error continues a sentence about the key `tls`.
pub(crate) fn server_config(pair: &str) -> Result<ServerConfig, String> {
    let (chain, key) = pair.split_once('\0').unwrap_or_default();
    // The parser's own words could quote a part of the key.
    let unusable = |file, what, error| match error {
        pem::Error::NoItemsFound => format!("has a {file} that holds no {what} in PEM"),
        _ => format!("has a {file} whose PEM is damaged or cut short"),
    };
    let chain = CertificateDer::pem_slice_iter(chain.as_bytes()).collect::<Result<Vec<_>, _>>();
    let chain = chain
        .and_then(|chain| if chain.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(chain) })
        .map_err(|error| unusable("cert_file", "certificate", error))?;
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes())
        .map_err(|error| unusable("key_file", "unencrypted private key", error))?;
    let builder = ServerConfig::builder_with_provider(provider());
    let config = builder
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key));
    config.map_err(|error| match error {
        Error::InconsistentKeys(InconsistentKeys::KeyMismatch) => {
            "has a key_file that does not match the first certificate in cert_file".into()
        }
        error => format!("has a certificate or a key that cannot be used: {error}"),
    })
}

/// webpki checks a certificate's dates before it looks for an issuer, so none is needed here.
fn fault_in_dates(pair: &str) -> Option<&'static str> {
    let der = CertificateDer::from_pem_slice(pair.as_bytes()).ok()?;
    let certificate = webpki::EndEntityCert::try_from(&der).ok()?;
    let (now, usage) = (UnixTime::now(), webpki::KeyUsage::server_auth());
    match certificate.verify_for_usage(&[], &[], &[], now, usage, None, None).err()? {
        webpki::Error::CertExpired { .. } => Some("has expired"),
        webpki::Error::InvalidCertValidity => Some("ends before it begins"),
        webpki::Error::CertNotValidYet { not_before, .. } => {
            (not_before.as_secs() > now.as_secs() + CLOCK_SKEW).then_some("is not valid yet")
        }
        _ => None,
    }
}
