//! The production [`Network`]: length-delimited envelopes over TCP or TLS.
//!
//! ```text
//! each direction = PREFACE (length:u32 envelope)*        (big-endian; envelopes are protobuf)
//! ```

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use braid_tls::{MaybeTlsStream, Port, Tls};
use bytes::BufMut;
use futures_util::future::{BoxFuture, ready};
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::connect::connect_tcp;
use super::{AcceptHandler, Envelope, EnvelopeStream, Network, Resolver};

const PREFACE: [u8; 8] = *b"braid\0\r\n";
/// Covers the TLS handshake and the exchange of prefaces.
const OPEN_TIMEOUT: Duration = Duration::from_secs(2);
/// How long queued envelopes may still be written after the incoming stream was dropped.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// An envelope is closed at a quarter of this size, and its last frame adds at most as much again.
const MAX_ENCODED_ENVELOPE_BYTES: usize = 1 << 20;
const READ_BUFFER_BYTES: usize = 64 << 10;
/// Above this limit the oldest unopened connection is closed, so stalled clients cannot block peers.
const MAX_OPENING_CONNECTIONS: usize = 128;
/// Rate-limits warnings, because a rejected peer redials several times per second.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) struct TcpNetwork {
    listener: Mutex<Option<TcpListener>>,
    tls: Option<Tls>,
    resolver: Resolver,
}

impl TcpNetwork {
    pub fn new(listener: TcpListener, tls: Option<Tls>, resolver: Resolver) -> Self {
        Self { listener: Mutex::new(Some(listener)), tls, resolver }
    }
}

impl Network for TcpNetwork {
    fn dial(
        &self,
        address: &str,
        outgoing: EnvelopeStream,
    ) -> BoxFuture<'static, io::Result<EnvelopeStream>> {
        let (address, tls, resolver) =
            (address.to_owned(), self.tls.clone(), self.resolver.clone());
        Box::pin(async move {
            let socket = connect_tcp(&resolver, &address).await?;
            let open_future = async {
                socket.set_nodelay(true)?;
                exchange_prefaces(match tls {
                    Some(tls) => tls.connect(&address, socket).await?,
                    None => MaybeTlsStream::Plain(socket),
                })
                .await
            };
            let socket =
                open_with_timeout(open_future).await.map_err(|error| match error.kind() {
                    // `InvalidData` indicates a rejected certificate.
                    io::ErrorKind::InvalidData => error,
                    _ => io::Error::new(io::ErrorKind::ConnectionAborted, error),
                })?;
            let (incoming, writer) = split_socket(socket);
            writer.spawn(outgoing);
            Ok(incoming)
        })
    }

    fn listen(&self, accept: AcceptHandler) -> BoxFuture<'static, io::Error> {
        match self.listener.lock().take() {
            Some(listener) => accept_connections(listener, self.tls.clone(), accept).boxed(),
            None => ready(io::Error::other("the TCP listener is already in use")).boxed(),
        }
    }
}

async fn accept_connections(
    listener: TcpListener,
    tls: Option<Tls>,
    accept: AcceptHandler,
) -> io::Error {
    let (mut opening_tasks, last_warning_at) = (VecDeque::new(), Arc::new(Mutex::new(None)));
    loop {
        let (socket, address) = accept_socket(&listener).await;
        let (tls, accept, last_warning_at) = (tls.clone(), accept.clone(), last_warning_at.clone());
        let open_future = async move {
            exchange_prefaces(match tls {
                Some(tls) => tls.accept(Port::Peer, socket).await?,
                None => MaybeTlsStream::Plain(socket),
            })
            .await
        };
        opening_tasks.push_back(AbortOnDropHandle::new(tokio::spawn(async move {
            match open_with_timeout(open_future).await {
                Ok(socket) => {
                    let (incoming, writer) = split_socket(socket);
                    writer.spawn(accept(incoming));
                }
                Err(error) => log_rejection(&error, address, &mut last_warning_at.lock()),
            }
        })));
        if opening_tasks.len() > MAX_OPENING_CONNECTIONS {
            opening_tasks.pop_front();
        }
    }
}

async fn accept_socket(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok(accepted) if accepted.0.set_nodelay(true).is_ok() => return accepted,
            Ok(_) => {}
            // Most likely file descriptor exhaustion, which is transient.
            Err(_) => sleep(Duration::from_millis(50)).await,
        }
    }
}

/// Warns about an invalid certificate or preface, but not about a connection that just closes.
fn log_rejection(error: &io::Error, address: SocketAddr, last_warning_at: &mut Option<Instant>) {
    if matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::Unsupported)
        && last_warning_at.is_none_or(|warned_at| warned_at.elapsed() > WARNING_INTERVAL)
    {
        *last_warning_at = Some(Instant::now());
        tracing::warn!("rejected a peer at {}: {error}", address.ip());
    }
}

async fn open_with_timeout(
    open_future: impl Future<Output = io::Result<MaybeTlsStream>>,
) -> io::Result<MaybeTlsStream> {
    timeout(OPEN_TIMEOUT, open_future).await.unwrap_or_else(|_| {
        Err(io::Error::other(format!("the handshake timed out after {OPEN_TIMEOUT:?}")))
    })
}

async fn exchange_prefaces(mut socket: MaybeTlsStream) -> io::Result<MaybeTlsStream> {
    socket.write_all(&PREFACE).await?;
    socket.flush().await?;
    let mut preface = [0; PREFACE.len()];
    socket.read_exact(&mut preface).await?;
    let message = "the other side does not use the peer protocol of Braid 0.2.0 or later; check its \
                   release, its port, and that either both or neither use TLS";
    (preface == PREFACE)
        .then_some(socket)
        .ok_or_else(|| io::Error::new(io::ErrorKind::Unsupported, message))
}

/// The incoming stream ends at the first error.
fn split_socket(socket: MaybeTlsStream) -> (EnvelopeStream, EnvelopeWriter) {
    let (read_half, write_half): (ReadHalf<_>, _) = tokio::io::split(socket);
    let codec =
        LengthDelimitedCodec::builder().max_frame_length(MAX_ENCODED_ENVELOPE_BYTES).new_codec();
    let reader_token = CancellationToken::new();
    let incoming = FramedRead::with_capacity(read_half, codec, READ_BUFFER_BYTES)
        .scan(reader_token.clone().drop_guard(), |_, frame| {
            ready(frame.ok().and_then(|frame| Envelope::decode(frame.freeze()).ok()))
        });
    (incoming.boxed(), EnvelopeWriter { socket: write_half, reader_token })
}

struct EnvelopeWriter {
    socket: WriteHalf<MaybeTlsStream>,
    /// Cancelled when the connection's incoming stream is dropped.
    reader_token: CancellationToken,
}

impl EnvelopeWriter {
    fn spawn(self, outgoing: EnvelopeStream) {
        let Self { socket, reader_token } = self;
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = write_envelopes(socket, outgoing) => {}
                () = reader_token.cancelled().then(|()| sleep(CLOSE_TIMEOUT)) => {}
            }
        });
    }
}

async fn write_envelopes(
    mut socket: WriteHalf<MaybeTlsStream>,
    mut outgoing: EnvelopeStream,
) -> io::Result<()> {
    let mut buffer: Vec<u8> = Vec::new();
    while let Some(envelope) = outgoing.next().await {
        buffer.clear();
        buffer.put_u32(envelope.encoded_len() as u32);
        envelope.encode(&mut buffer)?;
        socket.write_all(&buffer).await?;
        socket.flush().await?;
    }
    socket.shutdown().await
}

#[cfg(test)]
mod tests {
    use futures_util::stream;

    use super::*;
    use crate::transport::create_system_resolver;

    #[tokio::test]
    async fn dialing_peer_with_another_protocol_names_the_cause() {
        let bind_listener = || TcpListener::bind("127.0.0.1:0");
        let (local, remote) = (bind_listener().await.unwrap(), bind_listener().await.unwrap());
        let network = TcpNetwork::new(local, None, create_system_resolver());
        let send_http2_settings = async {
            let (mut socket, _) = remote.accept().await.unwrap();
            socket.write_all(&[0, 0, 0, 4, 0, 0, 0, 0, 0]).await.unwrap();
            socket
        };
        let dial = network.dial(&remote.local_addr().unwrap().to_string(), stream::empty().boxed());
        let (result, _socket) = tokio::join!(dial, send_http2_settings);
        let error = result.err().unwrap();
        assert_eq!(error.kind(), io::ErrorKind::ConnectionAborted);
        assert!(error.to_string().contains("peer protocol of Braid 0.2.0"), "{error}");
    }
}
