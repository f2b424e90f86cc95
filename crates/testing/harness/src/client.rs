//! A RESP client on one connection. Each read or write times out after [`DEFAULT_TIMEOUT`].

use std::net::SocketAddr;

use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::wire::{self, Scanner, Token};
use crate::{DEFAULT_TIMEOUT, Value};

const READ_BUFFER_BYTES: usize = 16 * 1024;
const SCAN_BUFFER_BYTES: usize = 256 * 1024;

#[derive(Debug)]
pub struct Client {
    socket: TcpStream,
    output: Vec<u8>,
    input: BytesMut,
    scanner: Scanner,
    /// The number of bytes of `input` that `scanner` has consumed.
    scanned_bytes: usize,
}

impl Client {
    pub async fn connect(address: SocketAddr) -> Result<Self> {
        let socket = TcpStream::connect(address).await;
        let socket = socket.with_context(|| format!("cannot connect to {address}"))?;
        socket.set_nodelay(true)?;
        let scanner = Scanner::default();
        Ok(Self { socket, output: Vec::new(), input: BytesMut::new(), scanner, scanned_bytes: 0 })
    }

    /// Sends a command and reads its reply. An error reply is returned as an `Ok` [`Value`].
    pub async fn send_command<A: AsRef<[u8]>>(&mut self, args: &[A]) -> Result<Value> {
        self.queue_command(args);
        self.flush().await?;
        self.read_reply().await
    }

    /// Splits `line` at whitespace and sends it as a command. An error reply is an `Err`.
    pub async fn run_command(&mut self, line: &str) -> Result<Value> {
        let reply = self.send_command(&line.split_whitespace().collect::<Vec<_>>()).await;
        reply.and_then(Value::into_result).with_context(|| format!("{line:.200}"))
    }

    /// Sends `commands` as one pipeline, then reads one reply per command.
    pub async fn send_pipeline<A: AsRef<[u8]>>(
        &mut self,
        commands: &[Vec<A>],
    ) -> Result<Vec<Value>> {
        commands.iter().for_each(|args| self.queue_command(args));
        self.flush().await?;
        let mut reply_count = Vec::with_capacity(commands.len());
        for _ in commands {
            reply_count.push(self.read_reply().await?);
        }
        Ok(reply_count)
    }

    /// Buffers a command until the next [`Self::flush`].
    pub fn queue_command<A: AsRef<[u8]>>(&mut self, args: &[A]) {
        wire::encode_command(&mut self.output, args);
    }

    /// Buffers `bytes` without encoding them, for inline commands and malformed frames.
    pub fn queue_bytes(&mut self, bytes: &[u8]) {
        self.output.extend_from_slice(bytes);
    }

    /// Sends the buffered commands. Reads replies concurrently, because a server may stop reading
    /// until its output is consumed.
    pub async fn flush(&mut self) -> Result<()> {
        let (mut reader, mut writer) = self.socket.split();
        let mut unsent = &self.output[..];
        let write_future = async {
            while !unsent.is_empty() {
                self.input.reserve(READ_BUFFER_BYTES);
                tokio::select! {
                    biased;
                    write_result = writer.write_buf(&mut unsent) => drop(write_result?),
                    read_result = reader.read_buf(&mut self.input) => {
                        ensure!(read_result? > 0, "the server closed the connection");
                    }
                }
            }
            Ok(())
        };
        let write_result =
            timeout(DEFAULT_TIMEOUT, write_future).await.context("timed out writing to the server");
        self.output.clear();
        write_result?
    }

    /// Reads and parses the next reply. Cancellation safe.
    pub async fn read_reply(&mut self) -> Result<Value> {
        Ok(Value::parse(&self.read_raw_reply().await?)?)
    }

    /// Reads the next reply as raw RESP bytes. Cancellation safe.
    pub async fn read_raw_reply(&mut self) -> Result<Bytes> {
        loop {
            let (consumed_bytes, is_complete) =
                self.scanner.scan(&self.input[self.scanned_bytes..], |_| ())?;
            self.scanned_bytes += consumed_bytes;
            if is_complete {
                return Ok(self.input.split_to(std::mem::take(&mut self.scanned_bytes)).freeze());
            }
            self.fill_buffer(READ_BUFFER_BYTES).await?;
        }
    }

    /// Sends pre-encoded `commands`, whose replies must fit in the socket buffer.
    pub async fn send_encoded_commands(&mut self, commands: &[u8]) -> Result<()> {
        let write_result = timeout(DEFAULT_TIMEOUT, self.socket.write_all(commands)).await;
        Ok(write_result.context("timed out writing to the server")??)
    }

    /// Passes the tokens of the next `reply_count` replies to `visit`, without building values. An
    /// error reply is an `Err`.
    pub async fn scan_replies(
        &mut self,
        mut reply_count: usize,
        mut visit: impl FnMut(Token),
    ) -> Result<()> {
        while reply_count > 0 {
            let mut error = None;
            let (consumed_bytes, is_complete) =
                self.scanner.scan(&self.input, |token| match token {
                    Token::Line(b'-', text) | Token::Blob(b'!', text) => error = Some(text),
                    _ => visit(token),
                })?;
            if let Some(text) = error {
                bail!("the server replied -{}", text.escape_ascii());
            }
            self.input.advance(consumed_bytes);
            reply_count -= usize::from(is_complete);
            if reply_count > 0 && (!is_complete || self.input.is_empty()) {
                self.fill_buffer(SCAN_BUFFER_BYTES).await?;
            }
        }
        Ok(())
    }

    async fn fill_buffer(&mut self, buffer_bytes: usize) -> Result<()> {
        self.input.reserve(buffer_bytes);
        let read_result = timeout(DEFAULT_TIMEOUT, self.socket.read_buf(&mut self.input)).await;
        let read_bytes =
            read_result.with_context(|| format!("no reply within {DEFAULT_TIMEOUT:?}"))??;
        ensure!(read_bytes > 0, "the server closed the connection");
        Ok(())
    }
}
