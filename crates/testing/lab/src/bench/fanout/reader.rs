//! One fan-out reader. It fails unless it receives every entry exactly once, in order.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use braid_harness::{Client, HttpConnection};

use super::{ReadMethod, STREAM_KEY};

pub const VALUE_BYTES: usize = 100;

/// Encodes the value of entry `sequence`, which was scheduled at `send_offset` after the epoch.
pub fn encode_value(sequence: u32, send_offset: Duration) -> String {
    format!("{:x<VALUE_BYTES$}", format!("@{sequence}:{};", send_offset.as_micros()))
}

enum Connection {
    Events(HttpConnection),
    Resp(Client),
}

pub struct Reader {
    connection: Connection,
    /// The sequence number of the last entry received.
    last_sequence: u32,
    pub latencies_us: Vec<u32>,
}

impl Reader {
    pub async fn connect(
        method: ReadMethod,
        address: SocketAddr,
        last_sequence: u32,
    ) -> Result<Self> {
        let connection = match method {
            ReadMethod::Events => {
                let (request, resume_header) = (
                    format!("GET /v1/streams/{STREAM_KEY}/events"),
                    format!("Last-Event-ID: {last_sequence}-0"),
                );
                let events =
                    HttpConnection::send_request(address, &request, &[&resume_header], "").await?;
                ensure!(events.status == 200, "the events route returned status {}", events.status);
                Connection::Events(events)
            }
            ReadMethod::Xread | ReadMethod::Redis => {
                Connection::Resp(Client::connect(address).await?)
            }
        };
        let mut reader = Self { connection, last_sequence, latencies_us: Vec::new() };
        reader.send_read_request().await?;
        Ok(reader)
    }

    /// Reads through entry `end_sequence`. On a connection error, reconnects once to `fallback`.
    pub async fn read_entries(
        mut self,
        end_sequence: u32,
        epoch: Instant,
        mut fallback: Option<(ReadMethod, SocketAddr)>,
    ) -> Result<Self> {
        while self.last_sequence < end_sequence {
            let read_result = match &mut self.connection {
                Connection::Events(events) => events.read_event().await.map(|it| it.data.into()),
                Connection::Resp(client) => client.read_raw_reply().await,
            };
            let request_result = match read_result {
                Ok(bytes) => {
                    self.record_entries(&bytes, epoch.elapsed())?;
                    self.send_read_request().await
                }
                Err(error) => Err(error),
            };
            if let Err(error) = request_result {
                let (method, address) = fallback.take().ok_or(error)?;
                drop(self.connection);
                self.connection =
                    Box::pin(Self::connect(method, address, self.last_sequence)).await?.connection;
            }
        }
        Ok(self)
    }

    async fn send_read_request(&mut self) -> Result<()> {
        let Connection::Resp(client) = &mut self.connection else { return Ok(()) };
        let mut command = Vec::with_capacity(96);
        let after_id = itoa::Buffer::new().format(self.last_sequence).to_owned();
        braid_harness::wire::encode_command(
            &mut command,
            &["XREAD", "BLOCK", "0", "STREAMS", STREAM_KEY, &after_id],
        );
        client.send_encoded_commands(&command).await
    }

    fn record_entries(&mut self, bytes: &[u8], now: Duration) -> Result<()> {
        ensure!(!bytes.starts_with(b"-"), "the server replied {}", bytes.escape_ascii());
        for offset in memchr::memchr_iter(b'@', bytes) {
            let header = bytes[offset + 1..].split(|&byte| byte == b';').next().unwrap_or_default();
            let (sequence, send_offset_us) =
                str::from_utf8(header)?.split_once(':').context("malformed entry value")?;
            self.last_sequence += 1;
            ensure!(
                sequence.parse() == Ok(self.last_sequence),
                "received entry {sequence}, expected {}",
                self.last_sequence
            );
            self.latencies_us
                .push((now.as_micros() as u64).saturating_sub(send_offset_us.parse()?) as u32);
        }
        Ok(())
    }
}
