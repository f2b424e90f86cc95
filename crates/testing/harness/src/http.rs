//! One HTTP/1.1 connection, for sequential requests or server-sent events.
//!
//! No background task drives the connection. The socket is read only while a method is awaited, so
//! a caller that stops reading applies backpressure, and a drop closes the socket immediately.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::{Pin, pin};

use anyhow::{Context, Result, ensure};
use bytes::{Buf, Bytes};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, Connection, SendRequest};
use hyper::header::{CONTENT_LENGTH, HOST, HeaderMap};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::DEFAULT_TIMEOUT;

pub type HttpRequest = hyper::Request<Full<Bytes>>;

/// An HTTP connection, with the status and headers of its last response.
pub struct HttpConnection {
    pub status: u16,
    headers: HeaderMap,
    /// `None` before the first response.
    body: Option<Incoming>,
    /// The part of the body that was received, but not yet returned.
    unread_bytes: Bytes,
    sender: SendRequest<Full<Bytes>>,
    driver: ConnectionDriver,
}

/// Performs the socket I/O. `None` once the connection has closed.
struct ConnectionDriver(Option<Box<Connection<TokioIo<TcpStream>, Full<Bytes>>>>);

impl ConnectionDriver {
    /// Performs I/O until `operation` completes. hyper reports a connection error to `operation`.
    async fn run_until<T>(&mut self, operation: impl Future<Output = T>) -> T {
        let mut operation = pin!(operation);
        poll_fn(|context| {
            self.0.take_if(|connection| Pin::new(connection).poll(context).is_ready());
            operation.as_mut().poll(context)
        })
        .await
    }
}

/// One server-sent event. Absent fields are empty strings.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Event {
    pub id: String,
    pub kind: String,
    pub data: String,
    pub comment: String,
}

/// Builds a request. `request` is a method and a path. `headers` are complete header lines, and
/// may override `Host`.
pub fn build_request(
    address: SocketAddr,
    request: &str,
    headers: &[&str],
    body: &str,
) -> Result<HttpRequest> {
    let (method, path) =
        request.split_once(' ').with_context(|| format!("request {request:?} has no path"))?;
    let mut builder =
        hyper::Request::builder().method(method).uri(path).header(CONTENT_LENGTH, body.len());
    for line in headers {
        let (name, value) =
            line.split_once(':').with_context(|| format!("header {line:?} has no colon"))?;
        builder = builder.header(name, value.trim());
    }
    if builder.headers_ref().is_some_and(|headers| !headers.contains_key(HOST)) {
        builder = builder.header(HOST, address.to_string());
    }
    Ok(builder.body(Full::from(body.to_owned()))?)
}

impl HttpConnection {
    /// Sends one request on a new connection. The parameters are those of [`build_request`].
    pub async fn send_request(
        address: SocketAddr,
        request: &str,
        headers: &[&str],
        body: &str,
    ) -> Result<Self> {
        let request =
            build_request(address, request, &[headers, &["Connection: close"]].concat(), body)?;
        let exchange_future = async {
            let mut connection = Self::connect(address).await?;
            connection.exchange_headers(request).await.map(|()| connection)
        };
        timeout(DEFAULT_TIMEOUT, Box::pin(exchange_future))
            .await
            .context("timed out waiting for the HTTP response")?
    }

    pub async fn connect(address: SocketAddr) -> Result<Self> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let (sender, connection) = http1::handshake(TokioIo::new(socket)).await?;
        Ok(Self {
            status: 0,
            headers: HeaderMap::new(),
            body: None,
            unread_bytes: Bytes::new(),
            sender,
            driver: ConnectionDriver(Some(Box::new(connection))),
        })
    }

    /// Sends `request` and returns the body of a success response. Keeps the connection.
    pub async fn fetch_body(&mut self, request: HttpRequest) -> Result<Vec<u8>> {
        let response_future = async {
            self.driver.run_until(self.sender.ready()).await?;
            self.exchange_headers(request).await?;
            let body = self.read_to_end().await?;
            ensure!(
                self.status < 300,
                "the server returned status {}: {}",
                self.status,
                body.escape_ascii()
            );
            Ok(body)
        };
        timeout(DEFAULT_TIMEOUT, response_future)
            .await
            .context("timed out waiting for the HTTP response")?
    }

    /// Sends `request`, and receives the response's status and headers.
    async fn exchange_headers(&mut self, request: HttpRequest) -> Result<()> {
        let (head, body) =
            self.driver.run_until(self.sender.send_request(request)).await?.into_parts();
        (self.status, self.headers, self.body) = (head.status.as_u16(), head.headers, Some(body));
        Ok(())
    }

    pub fn get_header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// Waits until `unread_bytes` is not empty. Returns false at the end of the body.
    async fn fill_buffer(&mut self) -> Result<bool> {
        let body = self.body.as_mut().context("no HTTP response was received")?;
        while self.unread_bytes.is_empty() {
            // Releases hyper's read buffer, so that hyper can reuse it.
            self.unread_bytes = Bytes::new();
            let Some(frame) = self.driver.run_until(body.frame()).await else { return Ok(false) };
            self.unread_bytes = frame?.into_data().unwrap_or_default();
        }
        Ok(true)
    }

    async fn read_to_end(&mut self) -> Result<Vec<u8>> {
        let mut body = Vec::new();
        while self.fill_buffer().await? {
            body.extend_from_slice(&std::mem::take(&mut self.unread_bytes));
        }
        Ok(body)
    }

    /// Reads the remaining response body. An event stream ends when the server closes it.
    pub async fn read_body(mut self) -> Result<String> {
        let body = timeout(DEFAULT_TIMEOUT, self.read_to_end())
            .await
            .context("timed out waiting for the end of the response body")??;
        Ok(String::from_utf8(body)?)
    }

    /// Replaces `line` with the body's next line, without its line feed. Has no timeout.
    pub async fn read_line(&mut self, line: &mut Vec<u8>) -> Result<()> {
        line.clear();
        loop {
            if let Some(end) = memchr::memchr(b'\n', &self.unread_bytes) {
                line.extend_from_slice(&self.unread_bytes[..end]);
                self.unread_bytes.advance(end + 1);
                return Ok(());
            }
            line.extend_from_slice(&std::mem::take(&mut self.unread_bytes));
            ensure!(self.fill_buffer().await?, "the server closed the connection");
        }
    }

    pub async fn read_event(&mut self) -> Result<Event> {
        let read_future = async {
            let (mut event, mut line) = (Event::default(), Vec::with_capacity(256));
            loop {
                self.read_line(&mut line).await?;
                let Some((name, value)) = str::from_utf8(&line)?.trim_end().split_once(": ") else {
                    return Ok(event);
                };
                match name {
                    "id" => event.id.push_str(value),
                    "event" => event.kind.push_str(value),
                    "data" => event.data.push_str(value),
                    "" => event.comment.push_str(value),
                    _ => {}
                }
            }
        };
        timeout(DEFAULT_TIMEOUT, read_future).await.context("timed out waiting for an event")?
    }
}

/// Sends a GET request for `path` and returns the response's status code.
pub async fn get_http_status(address: SocketAddr, path: &str) -> Result<u16> {
    Ok(HttpConnection::send_request(address, &format!("GET {path}"), &[], "").await?.status)
}
