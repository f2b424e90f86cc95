//! One connection's socket, with its input and output buffers.
//!
//! An idle socket holds no buffer, unless it has a partial request. A socket whose write is blocked
//! keeps reading, within the memory budget, because the client may send everything before it reads.

mod input;

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use braid_tls::MaybeTlsStream;
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, Interval, interval, timeout};

use self::input::InputBuffer;
use super::memory::{ClientMemory, ClientReservation, ReservationPurpose};
use crate::codec::Writer;
use crate::server::clients::ClientHandle;

/// Replies are sent in chunks of about this size, or `SMALL_CHUNK_BYTES` under memory pressure.
const CHUNK_BYTES: u32 = 128 << 10;
const SMALL_CHUNK_BYTES: u32 = 8 << 10;
/// A client that reads no replies must send this many more bytes to reset its idle time.
const MIN_PROGRESS_BYTES: u64 = 64 << 10;
/// How long a request waits for memory. Exceeds the time needed to evict idle clients.
const MEMORY_WAIT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a closing connection waits for its client to read the last replies.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// The outcome of a read attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadStatus {
    Data,
    /// The client has closed its side, or the connection has been signaled to close.
    Closed,
    OutOfMemory,
}

/// A timer that starts on the first call to `poll_elapsed`, then wakes its task every tick.
#[derive(Default)]
struct Stopwatch(Option<Box<(Instant, Interval)>>);

impl Stopwatch {
    const TICK_INTERVAL: Duration = Duration::from_millis(200);

    fn poll_elapsed(&mut self, cx: &mut Context<'_>) -> Duration {
        let start = || Box::new((Instant::now(), interval(Self::TICK_INTERVAL)));
        let (started_at, ticks) = &mut **self.0.get_or_insert_with(start);
        while ticks.poll_tick(cx).is_ready() {}
        started_at.elapsed()
    }
}

pub struct Socket {
    stream: MaybeTlsStream,
    handle: Arc<ClientHandle>,
    is_read_closed: bool,
    /// The longest wait for input memory since [`Self::take_memory_wait`].
    memory_wait: Duration,
    chunk_bytes: u32,
    /// The total number of bytes sent since the connection opened.
    pub sent_bytes: u64,
    /// The connection's memory reservation, excluding its input and output buffers.
    pub reservation: ClientReservation,
    pub input: InputBuffer,
    pub output: Writer,
}

impl Socket {
    pub fn new(
        stream: MaybeTlsStream,
        handle: Arc<ClientHandle>,
        memory: Arc<ClientMemory>,
    ) -> Self {
        let (reservation, input, output) =
            (ClientReservation::new(memory.clone()), InputBuffer::new(memory), Writer::default());
        Self {
            stream,
            handle,
            is_read_closed: false,
            memory_wait: Duration::ZERO,
            chunk_bytes: SMALL_CHUNK_BYTES,
            sent_bytes: 0,
            reservation,
            input,
            output,
        }
    }

    /// Waits to reserve `memory_bytes`, then waits for input. Reads up to about `max_read_bytes`.
    pub async fn receive(&mut self, memory_bytes: usize, max_read_bytes: usize) -> ReadStatus {
        let (mut wait_timer, mut waiter_token) = (Stopwatch::default(), None);
        poll_fn(|cx| {
            if self.handle.poll_closing(cx).is_ready() {
                return Poll::Ready(ReadStatus::Closed);
            }
            let read_status =
                match self.reservation.try_resize(memory_bytes, ReservationPurpose::Request) {
                    true => self.poll_read(cx, ReservationPurpose::Request),
                    false => Poll::Ready(ReadStatus::OutOfMemory),
                };
            let has_timed_out = match read_status {
                Poll::Ready(ReadStatus::Data) => {
                    while self.input.is_full()
                        && self.input.as_bytes().len() < max_read_bytes
                        && self.poll_read(cx, ReservationPurpose::ReadAhead)
                            == Poll::Ready(ReadStatus::Data)
                    {}
                    return read_status;
                }
                Poll::Ready(ReadStatus::OutOfMemory) if self.input.is_authenticated => {
                    waiter_token.get_or_insert_with(|| self.reservation.memory.waiters.clone());
                    let elapsed = wait_timer.poll_elapsed(cx);
                    self.memory_wait = self.memory_wait.max(elapsed);
                    elapsed >= MEMORY_WAIT_TIMEOUT
                }
                Poll::Pending
                    if !(self.reservation.is_empty() && self.input.reservation.is_empty()) =>
                {
                    if waiter_token.take().is_some() {
                        wait_timer = Stopwatch::default();
                    }
                    self.reservation.memory.should_evict(wait_timer.poll_elapsed(cx), false)
                }
                _ => return read_status,
            };
            if has_timed_out { Poll::Ready(ReadStatus::OutOfMemory) } else { Poll::Pending }
        })
        .await
    }

    pub fn take_memory_wait(&mut self) -> Duration {
        std::mem::take(&mut self.memory_wait)
    }

    /// Reads all input that the kernel has received, and returns the offset of its end.
    pub async fn read_to_end_offset(&mut self) -> u64 {
        let read_future = async {
            while (self.count_unread_bytes() > 0 || self.stream.has_decrypted_input())
                && poll_fn(|cx| self.poll_read(cx, ReservationPurpose::ReadAhead)).await
                    == ReadStatus::Data
            {}
        };
        // Use a timeout, because the unread bytes may be a TLS record with no application data.
        let _ = Box::pin(timeout(CLOSE_TIMEOUT, read_future)).await;
        self.input.end_offset() + self.count_unread_bytes()
    }

    /// Queries the kernel directly, because the runtime's readiness events lag behind it.
    fn count_unread_bytes(&self) -> u64 {
        rustix::io::ioctl_fionread(self.stream.as_tcp_stream()).unwrap_or(0)
    }

    /// Resolves when a blocking command should stop waiting.
    pub async fn wait_for_interrupt(&mut self) {
        poll_fn(|cx| {
            if self.handle.poll_closing(cx).is_ready() || self.handle.is_unblocked() {
                return Poll::Ready(());
            }
            // Also close if memory is exhausted, because a disconnect could not be detected.
            ready!(self.poll_read_ahead(cx));
            self.handle.close();
            Poll::Ready(())
        })
        .await;
    }

    /// Whether the output buffer holds at least one full chunk.
    #[inline]
    pub fn has_full_chunk(&self) -> bool {
        self.output.as_bytes().len() >= self.chunk_bytes as usize
    }

    /// Sends the buffered output, and keeps the buffer's allocation for the next chunk.
    pub async fn send_chunk(&mut self) -> io::Result<()> {
        let written_bytes = match &self.stream {
            MaybeTlsStream::Plain(socket) if !self.output.as_bytes().is_empty() => {
                // On error, `send_remaining_output` retries the write and reports it.
                socket.try_write(self.output.as_bytes()).unwrap_or(0)
            }
            _ => 0,
        };
        if written_bytes < self.output.as_bytes().len() {
            Box::pin(self.send_remaining_output(written_bytes)).await?;
        }
        self.sent_bytes += self.output.as_bytes().len() as u64;
        self.chunk_bytes = if self.reservation.memory.is_under_pressure() {
            SMALL_CHUNK_BYTES
        } else {
            CHUNK_BYTES
        };
        self.output.clear(self.chunk_bytes as usize * 2);
        tokio::task::coop::consume_budget().await;
        Ok(())
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        self.send_chunk().await?;
        self.output.release_buffer();
        Ok(())
    }

    /// Closes gracefully. Closing with unread input would reset the connection, and the client
    /// could lose the last replies.
    pub async fn close(&mut self) {
        let has_unread_input = self.count_unread_bytes() > 0 || !self.input.as_bytes().is_empty();
        self.input.consume(self.input.as_bytes().len());
        self.reservation.resize(0);
        self.output.release_buffer();
        let shutdown_future = async {
            self.stream.shutdown().await?;
            if has_unread_input {
                tokio::io::copy(&mut self.stream, &mut tokio::io::sink()).await?;
            }
            io::Result::Ok(())
        };
        let _ = Box::pin(timeout(CLOSE_TIMEOUT, shutdown_future)).await;
    }

    async fn send_remaining_output(&mut self, mut written_bytes: usize) -> io::Result<()> {
        let (mut idle_timer, mut close_timer, mut progress_offset) =
            (Stopwatch::default(), Stopwatch::default(), self.input.end_offset());
        let mut output_reservation = ClientReservation::new(self.reservation.memory.clone());
        poll_fn(|cx| {
            loop {
                let stream = Pin::new(&mut self.stream);
                let rest = &self.output.as_bytes()[written_bytes..];
                if rest.is_empty() {
                    match stream.poll_flush(cx) {
                        Poll::Pending => break,
                        result => return result,
                    }
                }
                let Poll::Ready(byte_count) = stream.poll_write(cx, rest)? else { break };
                written_bytes += byte_count;
                (idle_timer, close_timer) = (Stopwatch::default(), Stopwatch::default());
            }
            output_reservation.resize(self.output.capacity());
            let is_out_of_memory = self.poll_read_ahead(cx) == Poll::Ready(ReadStatus::OutOfMemory);
            if self.input.end_offset() >= progress_offset + MIN_PROGRESS_BYTES {
                (idle_timer, progress_offset) = (Stopwatch::default(), self.input.end_offset());
            }
            let is_closing = self.handle.poll_closing(cx).is_ready();
            let idle_time = idle_timer.poll_elapsed(cx);
            if output_reservation.memory.should_evict(idle_time, is_out_of_memory) {
                tracing::warn!(
                    client = %self.handle.address,
                    "evicting a client that is not reading its replies, to free memory"
                );
            } else if !(is_closing && close_timer.poll_elapsed(cx) >= CLOSE_TIMEOUT) {
                return Poll::Pending;
            }
            Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
        })
        .await
    }

    /// Reads all available input. Returns `Ready` when the input is closed or memory is exhausted.
    fn poll_read_ahead(&mut self, cx: &mut Context<'_>) -> Poll<ReadStatus> {
        loop {
            match ready!(self.poll_read(cx, ReservationPurpose::ReadAhead)) {
                ReadStatus::Data => {}
                read_status => return Poll::Ready(read_status),
            }
        }
    }

    fn poll_read(&mut self, cx: &mut Context<'_>, purpose: ReservationPurpose) -> Poll<ReadStatus> {
        if self.is_read_closed || ready!(self.stream.poll_read_ready(cx)).is_err() {
            return Poll::Ready(ReadStatus::Closed);
        }
        if self.input.is_full() && !self.input.try_grow(purpose) {
            return Poll::Ready(ReadStatus::OutOfMemory);
        }
        // Unlike `try_read`, `read_buf` infers from a short read that the socket is empty, which
        // saves one system call per pipeline.
        let read = pin!(self.stream.read_buf(&mut self.input.buffer)).poll(cx);
        self.input.release_if_empty();
        self.is_read_closed = !matches!(ready!(read), Ok(1..));
        Poll::Ready(if self.is_read_closed { ReadStatus::Closed } else { ReadStatus::Data })
    }
}
