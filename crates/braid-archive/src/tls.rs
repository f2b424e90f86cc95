//! Configures TLS connections to servers and object stores.

use std::io;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, ClientConnection, RootCertStore};

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but aws-lc is slow to build")]
fn create_crypto_provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Installs the default crypto provider. Call it before creating an object store client.
pub fn install_crypto_provider() {
    // This fails only if a provider is already installed.
    let _ = create_crypto_provider().install_default();
}

/// Creates a session that verifies `host` against the PEM `root_certificates`, or the system's.
pub fn create_session(
    host: &str,
    root_certificates: Option<&[u8]>,
) -> io::Result<ClientConnection> {
    let mut roots = RootCertStore::empty();
    if let Some(pem) = root_certificates {
        for certificate in CertificateDer::pem_slice_iter(pem) {
            roots.add(certificate.map_err(io::Error::other)?).map_err(io::Error::other)?;
        }
    } else {
        let mut system = rustls_native_certs::load_native_certs();
        roots.add_parsable_certificates(system.certs);
        if let Some(error) = system.errors.pop().filter(|_| roots.is_empty()) {
            return Err(io::Error::other(error));
        }
    }
    let config = ClientConfig::builder_with_provider(Arc::new(create_crypto_provider()))
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let server_name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
    ClientConnection::new(Arc::new(config), server_name).map_err(io::Error::other)
}
