//! A TCP connection with optional TLS. The plaintext case costs one branch and no extra memory.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::TlsStream;

/// Written data may be buffered until the stream is flushed.
pub enum MaybeTlsStream {
    Plain(TcpStream),
    Tls(Box<TlsStream<TcpStream>>),
}

impl MaybeTlsStream {
    #[inline]
    pub fn as_tcp_stream(&self) -> &TcpStream {
        match self {
            Self::Plain(socket) => socket,
            Self::Tls(tls_stream) => tls_stream.get_ref().0,
        }
    }

    /// Whether TLS has buffered input, so that a read would be ready even if the socket is empty.
    #[inline]
    pub fn has_decrypted_input(&self) -> bool {
        matches!(self, Self::Tls(tls_stream) if !tls_stream.get_ref().1.wants_read())
    }

    /// Polls for read readiness, so that a caller needs no buffer while it waits.
    #[inline]
    pub fn poll_read_ready(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.has_decrypted_input() {
            Poll::Ready(Ok(()))
        } else {
            self.as_tcp_stream().poll_read_ready(cx)
        }
    }
}

macro_rules! on_either {
    ($stream:ident.$method:ident($($argument:expr),*)) => {
        match $stream.get_mut() {
            MaybeTlsStream::Plain(socket) => Pin::new(socket).$method($($argument),*),
            MaybeTlsStream::Tls(secured) => Pin::new(secured).$method($($argument),*),
        }
    };
}

impl AsyncRead for MaybeTlsStream {
    #[inline]
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        on_either!(self.poll_read(cx, buffer))
    }
}

impl AsyncWrite for MaybeTlsStream {
    #[inline]
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        on_either!(self.poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffers: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        on_either!(self.poll_write_vectored(cx, buffers))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    #[inline]
    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        on_either!(self.poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        on_either!(self.poll_shutdown(cx))
    }
}

impl tonic::transport::server::Connected for MaybeTlsStream {
    type ConnectInfo = ();

    fn connect_info(&self) {}
}
