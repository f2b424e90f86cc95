//! TLS for a node's listeners, for peer connections, and for the command-line tools.

mod authority;
mod error_messages;
mod node;
mod pem;
mod stream;

use std::sync::Arc;

pub use authority::CaBundle;
pub use node::{Port, Tls, TlsFiles};
pub use pem::FileError;
use rustls::crypto::CryptoProvider;
pub use stream::MaybeTlsStream;

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but aws-lc is slow to build")]
fn create_crypto_provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}
