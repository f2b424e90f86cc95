//! The transport between nodes, from the lowest layer up: envelopes, messages, authenticated links
//! and the peer table.

mod address;
mod connect;
mod dial;
mod foreign_peers;
mod framing;
mod proto {
    include!(concat!(env!("OUT_DIR"), "/braid.peer.rs"));
}
pub(crate) mod handshake;
mod link;
pub(crate) mod status;
mod table;
mod tcp;
mod versions;

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use serde::de::DeserializeOwned;

use crate::encoding::decode_value;
pub use connect::Resolver;
pub(crate) use connect::create_system_resolver;
pub(crate) use dial::{MAX_REDIAL_DELAY, PeerService};
pub(crate) use framing::Connection;
pub(crate) use handshake::{ChannelKind, DialError, NodeIdentity};
pub(crate) use link::{Link, PendingReply, ReplySender};
pub use proto::Envelope;
pub(crate) use status::DiskLatency;
pub(crate) use table::{LeaderClaim, Peers};
pub(crate) use tcp::TcpNetwork;

/// One direction of a connection. Delivery is reliable and ordered until the stream ends.
pub type EnvelopeStream = BoxStream<'static, Envelope>;

/// Takes a new connection's incoming stream, and returns its outgoing stream.
pub type AcceptHandler = Arc<dyn Fn(EnvelopeStream) -> EnvelopeStream + Send + Sync>;

pub trait Network: Send + Sync + 'static {
    /// Resolves `address` (uncached), connects, sends `outgoing` and returns the incoming stream.
    ///
    /// Each step must have a timeout. `ConnectionAborted` means that the connection was accepted.
    fn dial(
        &self,
        address: &str,
        outgoing: EnvelopeStream,
    ) -> BoxFuture<'static, io::Result<EnvelopeStream>>;

    /// Accepts connections until the future is dropped. Completes only if the listener fails.
    fn listen(&self, accept: AcceptHandler) -> BoxFuture<'static, io::Error>;
}

/// A message: an encoded header, followed by opaque payload buffers.
pub(crate) type MessageParts = Vec<Bytes>;

pub(crate) fn decode_header<T: DeserializeOwned>(parts: &[Bytes]) -> Option<T> {
    decode_value(parts.first()?).ok()
}
