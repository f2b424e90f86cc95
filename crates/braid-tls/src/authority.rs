//! Trusted CA certificates, and client connections that verify the server's name.

use std::io;
use std::path::Path;
use std::sync::Arc;

use rustls::client::WantsClientCert;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ConfigBuilder, RootCertStore};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::pem::PemFile;
use crate::{FileError, MaybeTlsStream, create_crypto_provider, error_messages};

/// The CA certificates from one PEM file.
pub struct CaBundle {
    pub(crate) file: PemFile,
    pub(crate) roots: Arc<RootCertStore>,
}

impl CaBundle {
    pub fn read(path: &Path) -> Result<Self, FileError> {
        let (file, mut roots) = (PemFile::read("authority", path)?, RootCertStore::empty());
        for certificate in file.parse_certificates()? {
            let result = roots.add(certificate);
            result.map_err(|cause| {
                file.create_error(format!(
                    "a certificate {}",
                    error_messages::describe_certificate_error(&cause)
                ))
            })?;
        }
        Ok(Self { file, roots: roots.into() })
    }

    /// Returns the PEM text, for libraries that configure TLS themselves.
    pub fn as_pem(&self) -> &str {
        &self.file.text
    }

    /// Starts TLS with the server at `address` (`HOST:PORT`), without a client certificate.
    pub async fn connect(&self, address: &str, socket: TcpStream) -> io::Result<MaybeTlsStream> {
        connect_tls(self.create_client_builder().with_no_client_auth().into(), address, socket)
            .await
    }

    pub(crate) fn create_client_builder(&self) -> ConfigBuilder<ClientConfig, WantsClientCert> {
        ClientConfig::builder_with_provider(create_crypto_provider())
            .with_safe_default_protocol_versions()
            .expect("ring supports the default TLS versions")
            .with_root_certificates(self.roots.clone())
    }
}

pub(crate) async fn connect_tls(
    config: Arc<ClientConfig>,
    address: &str,
    socket: TcpStream,
) -> io::Result<MaybeTlsStream> {
    let host = address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
    let server_name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
    let result = TlsConnector::from(config).connect(server_name, socket).await;
    Ok(MaybeTlsStream::Tls(Box::new(
        result.map_err(error_messages::translate_handshake_error)?.into(),
    )))
}
