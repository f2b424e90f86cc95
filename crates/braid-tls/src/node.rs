//! Loads and reloads a node's certificate, which its listeners and its peer connections present.
//!
//! Invariant: the certificate, key and CA file in use are consistent. Others are never installed.

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::pki_types::UnixTime;
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ServerConfig};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use crate::pem::PemFile;
use crate::{
    CaBundle, FileError, MaybeTlsStream, authority, create_crypto_provider, error_messages,
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const RELOAD_INTERVAL: Duration = Duration::from_secs(2);
/// The first byte that any TLS client sends.
const HANDSHAKE_RECORD_TYPE: u8 = 22;

#[derive(Clone)]
pub struct TlsFiles {
    /// The node's certificate, followed by any intermediate certificates.
    pub certificate: PathBuf,
    pub key: PathBuf,
    pub authority: PathBuf,
    /// Whether the certificate must also be valid for client authentication.
    pub has_peers: bool,
}

#[derive(Clone, Copy)]
pub enum Port {
    Resp,
    Http,
    /// Requires a client certificate signed by the CA.
    Peer,
}

impl Port {
    /// Returns the plaintext error for a client that connects without TLS.
    fn get_plaintext_error(self) -> &'static str {
        match self {
            Self::Resp => "-ERR this port needs TLS: use rediss://, --tls or --tls-ca-file\r\n",
            Self::Http | Self::Peer => {
                "HTTP/1.1 400 Bad Request\r\nconnection: close\r\n\r\n\
                 this port needs TLS: use https:// or --tls-ca-file\n"
            }
        }
    }
}

/// A handle to the current TLS configuration. All clones observe certificate reloads.
#[derive(Clone)]
pub struct Tls(watch::Receiver<LoadedConfig>);

struct LoadedConfig {
    /// Indexed by [`Port`].
    server_configs: [Arc<ServerConfig>; 3],
    client_config: Arc<ClientConfig>,
    source_files: [PemFile; 3],
}

impl Tls {
    /// Loads `files`, and spawns a task that reloads them whenever they change.
    pub fn start(files: TlsFiles) -> Result<Self, FileError> {
        let (sender, receiver) = watch::channel(files.load()?);
        tokio::spawn(reload_periodically(files, sender));
        Ok(Self(receiver))
    }

    /// Runs the server handshake within `HANDSHAKE_TIMEOUT`. Call it in the connection's own task.
    pub async fn accept(&self, port: Port, mut socket: TcpStream) -> io::Result<MaybeTlsStream> {
        let acceptor = TlsAcceptor::from(self.0.borrow().server_configs[port as usize].clone());
        let handshake = async {
            let mut first_byte = [HANDSHAKE_RECORD_TYPE];
            socket.peek(&mut first_byte).await?;
            if first_byte != [HANDSHAKE_RECORD_TYPE] {
                socket.write_all(port.get_plaintext_error().as_bytes()).await?;
                socket.shutdown().await?;
                // Closing with unread input could reset the connection and discard the error reply.
                while matches!(socket.read(&mut [0; 512]).await, Ok(1..)) {}
                return Err(io::Error::new(ErrorKind::InvalidData, "the peer does not use TLS"));
            }
            let tls_stream =
                acceptor.accept(socket).await.map_err(error_messages::translate_handshake_error)?;
            Ok(MaybeTlsStream::Tls(Box::new(tls_stream.into())))
        };
        // Boxed, so that the connection's future does not hold this state for its whole lifetime.
        Box::pin(timeout(HANDSHAKE_TIMEOUT, handshake)).await?
    }

    /// Starts mutual TLS with the peer at `address`, which is `HOST:PORT`.
    pub async fn connect(&self, address: &str, socket: TcpStream) -> io::Result<MaybeTlsStream> {
        let config = self.0.borrow().client_config.clone();
        authority::connect_tls(config, address, socket).await
    }
}

async fn reload_periodically(files: TlsFiles, sender: watch::Sender<LoadedConfig>) {
    let mut last_error_message = None;
    while !sender.is_closed() {
        sleep(RELOAD_INTERVAL).await;
        let files = files.clone();
        let Ok(result) = tokio::task::spawn_blocking(move || files.load()).await else { return };
        let error_message = result.as_ref().err().map(FileError::to_string);
        match result {
            Ok(new_config) if new_config.source_files != sender.borrow().source_files => {
                sender.send_replace(new_config);
                tracing::info!("new connections use the renewed TLS files");
            }
            Err(error) if error_message != last_error_message => {
                tracing::warn!("cannot reload; keeping the TLS files that are in use: {error}");
            }
            _ => {}
        }
        last_error_message = error_message;
    }
}

impl TlsFiles {
    fn load(&self) -> Result<LoadedConfig, FileError> {
        let certificate_file = PemFile::read("certificate", &self.certificate)?;
        let (key_file, authority) =
            (PemFile::read("key", &self.key)?, CaBundle::read(&self.authority)?);
        let (chain, provider, now) =
            (certificate_file.parse_certificates()?, create_crypto_provider(), UnixTime::now());
        let verifier_builder =
            WebPkiClientVerifier::builder_with_provider(authority.roots.clone(), provider.clone());
        let peer_verifier =
            verifier_builder.build().map_err(|cause| authority.file.create_error(cause))?;

        let to_file_error = |cause| {
            certificate_file.create_error(format!(
                "the certificate {}",
                error_messages::describe_certificate_error(&cause)
            ))
        };
        let (leaf, intermediates) =
            (ParsedCertificate::try_from(&chain[0]).map_err(to_file_error)?, &chain[1..]);
        let algorithms = provider.signature_verification_algorithms.all;
        verify_server_cert_signed_by_trust_anchor(
            &leaf,
            &authority.roots,
            intermediates,
            now,
            algorithms,
        )
        .map_err(to_file_error)?;
        if self.has_peers {
            peer_verifier
                .verify_client_cert(&chain[0], intermediates, now)
                .map_err(to_file_error)?;
        }
        let identity = CertifiedKey::from_der(chain, key_file.parse_private_key()?, &provider);
        let identity = Arc::new(SingleCertAndKey::from(identity.map_err(|cause| match cause {
            rustls::Error::InconsistentKeys(_) => {
                key_file.create_error("the key does not match the certificate")
            }
            _ => key_file.create_error(
                "the key is not Ed25519, P-256, P-384, or RSA with 2048 bits or more",
            ),
        })?));

        let build_server_config = |client_verifier, protocols: &[&str]| {
            let mut config = ServerConfig::builder_with_provider(provider.clone())
                .with_safe_default_protocol_versions()
                .expect("ring supports the default TLS versions")
                .with_client_cert_verifier(client_verifier)
                .with_cert_resolver(identity.clone());
            config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().into()).collect();
            Arc::new(config)
        };
        let no_client_auth = WebPkiClientVerifier::no_client_auth;
        // Live readers need HTTP/1.1, so it comes first. gRPC clients offer only h2.
        let http_config = build_server_config(no_client_auth(), &["http/1.1", "h2", "http/1.0"]);
        Ok(LoadedConfig {
            server_configs: [
                build_server_config(no_client_auth(), &[]),
                http_config,
                build_server_config(peer_verifier, &[]),
            ],
            client_config: authority
                .create_client_builder()
                .with_client_cert_resolver(identity)
                .into(),
            source_files: [certificate_file, key_file, authority.file],
        })
    }
}
