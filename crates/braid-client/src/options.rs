//! Connection options: credentials, TLS and timeouts.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};

use crate::error::{Error, format_root_cause};

/// The HTTP/2 frame size limit. A node makes one system call per frame, and the default is 16 KiB.
const MAX_FRAME_BYTES: u32 = 64 << 10;

#[derive(Clone)]
pub struct Options {
    /// The user name. `None` selects the default user.
    pub user: Option<String>,
    /// The user's password. If `user` is `None`, this may also be a token.
    pub password: Option<String>,
    pub tls: Tls,
    /// The retry timeout: how long a call keeps trying the nodes in order. An attempt in progress
    /// is not cancelled, and can take 20 s. The default is 30 s.
    pub retry_timeout: Duration,
    /// The keep-alive timeout: the client fails over from a node that responds to nothing, not
    /// even pings, for this long. The default is 3 s.
    pub keep_alive_timeout: Duration,
}

#[derive(Clone, Debug, Default)]
pub enum Tls {
    #[default]
    Off,
    /// Trusts the operating system's root certificates.
    SystemRoots,
    /// Trusts only the certificate authorities in this PEM data.
    Authority(Vec<u8>),
}

impl Default for Options {
    fn default() -> Self {
        let (retry_timeout, keep_alive_timeout) = (Duration::from_secs(30), Duration::from_secs(3));
        Self { user: None, password: None, tls: Tls::Off, retry_timeout, keep_alive_timeout }
    }
}

impl Options {
    pub(crate) fn build_authorization_header(&self) -> Result<Option<AsciiMetadataValue>, Error> {
        let header = match (&self.user, &self.password) {
            (None, None) => return Ok(None),
            (None, Some(password)) => format!("Bearer {password}"),
            (Some(user), password) => {
                let password = password.as_deref().unwrap_or_default();
                format!("Basic {}", BASE64.encode(format!("{user}:{password}")))
            }
        };
        let mut header = AsciiMetadataValue::try_from(header.as_bytes())
            .map_err(|_| Error::Invalid("the password contains a control character".into()))?;
        header.set_sensitive(true);
        Ok(Some(header))
    }

    pub(crate) fn build_endpoint(&self, address: &str) -> Result<Endpoint, Error> {
        let tls = match &self.tls {
            Tls::Off => None,
            Tls::SystemRoots => Some(ClientTlsConfig::new().with_native_roots()),
            Tls::Authority(pem) => {
                Some(ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)))
            }
        };
        let scheme = if tls.is_some() { "https" } else { "http" };
        let endpoint = Endpoint::from_shared(format!("{scheme}://{address}")).ok();
        let endpoint = endpoint
            .filter(|it| it.uri().port().is_some() && !address.contains(['/', '@', '?', '#']))
            .ok_or_else(|| Error::Invalid(format!("the address {address:?} is not HOST:PORT")))?
            .max_frame_size(MAX_FRAME_BYTES)
            .connect_timeout(self.keep_alive_timeout)
            .http2_keep_alive_interval(self.keep_alive_timeout / 3)
            .keep_alive_timeout(self.keep_alive_timeout - self.keep_alive_timeout / 3);
        let Some(tls) = tls else { return Ok(endpoint) };
        (endpoint.tls_config(tls.timeout(self.keep_alive_timeout))).map_err(|error| {
            Error::Invalid(format!("cannot set up TLS: {}", format_root_cause(&error)))
        })
    }
}
