//! Workers for the HTTP routes, server-sent events and the WebSocket API.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use braid_harness::http::{self, HttpConnection, HttpRequest};
use futures_util::{SinkExt, StreamExt};
use serde_json::json;
use tokio::net::TcpStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::{WebSocketStream, client_async};

use crate::bench::driver::{Target, Worker};
use crate::bench::ids::OrderChecker;
use crate::bench::pages::EntrySource;

pub struct HttpAppender {
    http: HttpConnection,
    request: HttpRequest,
    order_checker: OrderChecker,
}

impl HttpAppender {
    pub async fn connect(address: SocketAddr, target: &Target) -> Result<Self> {
        let request_line = format!("POST /v1/streams/{}/entries", target.key);
        let body = json!({ "fields": { "f": target.generate_value(0) } }).to_string();
        let request = http::build_request(
            address,
            &request_line,
            &["Content-Type: application/json"],
            &body,
        )?;
        Ok(Self {
            http: HttpConnection::connect(address).await?,
            request,
            order_checker: OrderChecker::default(),
        })
    }
}

impl Worker for HttpAppender {
    async fn run_iteration(&mut self) -> Result<u64> {
        let previous_count = self.order_checker.count;
        self.order_checker.record_json_ids(&self.http.fetch_body(self.request.clone()).await?)?;
        ensure!(
            self.order_checker.count == previous_count + 1,
            "append response does not contain exactly one ID"
        );
        Ok(1)
    }
}

pub struct RangeReader<'a> {
    http: HttpConnection,
    address: SocketAddr,
    key: &'a str,
}

impl<'a> RangeReader<'a> {
    pub async fn connect(address: SocketAddr, key: &'a str) -> Result<Self> {
        Ok(Self { http: HttpConnection::connect(address).await?, address, key })
    }
}

impl EntrySource for RangeReader<'_> {
    async fn read_entries(
        &mut self,
        order_checker: &mut OrderChecker,
        requested_count: u64,
    ) -> Result<()> {
        let (key, after) = (self.key, order_checker.format_last_id());
        let request_line =
            format!("GET /v1/streams/{key}/entries?after={after}&count={requested_count}");
        let request = http::build_request(self.address, &request_line, &[], "")?;
        order_checker.record_json_ids(&self.http.fetch_body(request).await?)
    }
}

/// A feed subscriber that opens a new connection for each pass over the stream.
pub struct FeedSubscriber<'a, C> {
    address: SocketAddr,
    key: &'a str,
    connection: Option<C>,
}

pub type SseSubscriber<'a> = FeedSubscriber<'a, HttpConnection>;
pub type WebSocketSubscriber<'a> = FeedSubscriber<'a, WebSocketStream<TcpStream>>;

impl<'a, C> FeedSubscriber<'a, C> {
    pub fn new(address: SocketAddr, key: &'a str) -> Self {
        Self { address, key, connection: None }
    }
}

impl EntrySource for SseSubscriber<'_> {
    async fn read_entries(
        &mut self,
        order_checker: &mut OrderChecker,
        requested_count: u64,
    ) -> Result<()> {
        let reader = match &mut self.connection {
            Some(reader) if order_checker.count > 0 => reader,
            slot => {
                let request = format!("GET /v1/streams/{}/events?from=0", self.key);
                let events = HttpConnection::send_request(self.address, &request, &[], "").await?;
                ensure!(events.status == 200, "the events route returned status {}", events.status);
                slot.insert(events)
            }
        };
        let (target_count, mut line) = (order_checker.count + requested_count, Vec::new());
        while order_checker.count < target_count {
            reader.read_line(&mut line).await?;
            ensure!(!line.starts_with(b"event:"), "unexpected event: {}", line.escape_ascii());
            line.strip_prefix(b"data: ")
                .map_or(Ok(()), |entry| order_checker.record_json_ids(entry))?;
        }
        Ok(())
    }
}

impl EntrySource for WebSocketSubscriber<'_> {
    async fn read_entries(
        &mut self,
        order_checker: &mut OrderChecker,
        requested_count: u64,
    ) -> Result<()> {
        let socket = match &mut self.connection {
            Some(socket) if order_checker.count > 0 => socket,
            slot => {
                let url = format!("ws://{}/v1/socket", self.address);
                let (socket, _) =
                    client_async(url, TcpStream::connect(self.address).await?).await?;
                let request = json!({ "type": "subscribe", "stream": self.key, "from": "0" });
                let socket = slot.insert(socket);
                socket.send(Message::text(request.to_string())).await?;
                socket
            }
        };
        let target_count = order_checker.count + requested_count;
        while order_checker.count < target_count {
            let message =
                socket.next().await.context("the WebSocket closed unexpectedly")??.into_data();
            if message.starts_with(br#"{"type":"entry""#) {
                order_checker.record_json_ids(&message)?;
            } else {
                let control_message: serde_json::Value = serde_json::from_slice(&message)?;
                let is_expected = control_message["type"] == "subscribed"
                    || control_message["type"] == "heartbeat";
                ensure!(is_expected, "unexpected WebSocket message: {control_message}");
            }
        }
        Ok(())
    }
}
