//! The per-connection loop: parse a pipeline, run it, and write its replies.
//!
//! Invariant: replies are sent in command order, and a pipeline that has started always gets them.

mod chunked_reply;
mod dispatch;
mod memory;
mod pipeline;
mod replies;
mod routing;
mod socket;

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use braid_router::Client;

use self::dispatch::{Dispatcher, HttpRequestError};
pub use self::memory::ClientMemory;
use self::pipeline::{MAX_PIPELINE_BYTES, Pipeline, ReplySource, TARGET_REPLY_BYTES};
use self::routing::RouterResults;
use self::socket::ReadStatus;
pub use self::socket::Socket;
use crate::client::{ClientContext, LOGIN_TIMEOUT, Session};
use crate::codec::{Limits, Parser, Writer};
use crate::commands::pubsub;
use crate::error::ErrorReply;
use crate::server::clients::ClientHandle;
use crate::server::{Server, slowlog};

/// The approximate memory overhead of one parsed argument, excluding its bytes.
const ARGUMENT_OVERHEAD_BYTES: usize = 72;

pub struct Connection {
    server: Arc<Server>,
    handle: Arc<ClientHandle>,
    router_client: Client,
    session: Session,
    dispatcher: Dispatcher,
    socket: Socket,
    parser: Parser,
    /// Set after a failed write. Input below this offset was sent before the client saw the error.
    tainted_until_offset: Option<u64>,
    /// Set after a command times out. Input below this offset was queued behind that command.
    timed_out_until_offset: Option<u64>,
    /// The expected size of the next reply of unknown size, estimated from earlier replies.
    expected_reply_bytes: usize,
}

impl Connection {
    pub fn new(server: Arc<Server>, handle: Arc<ClientHandle>, socket: Socket) -> Self {
        let (router_client, session) = (
            server.router.create_client().with_chunked_reads(),
            Session::new(&server.options, &handle),
        );
        let parser = Parser::default();
        Self {
            server,
            handle,
            router_client,
            session,
            dispatcher: Dispatcher::default(),
            socket,
            parser,
            tainted_until_offset: None,
            timed_out_until_offset: None,
            expected_reply_bytes: TARGET_REPLY_BYTES,
        }
    }

    pub async fn run(mut self: Box<Self>) {
        if let Err(error) = self.process_requests().await {
            tracing::debug!(%error, client = %self.handle.address, "connection failed");
        }
        self.handle.close();
        self.dispatcher.clear_transaction(&mut self.session);
        self.parser = Parser::default();
        self.socket.close().await;
    }

    fn borrow_context(&mut self) -> ClientContext<'_> {
        ClientContext {
            server: &self.server,
            handle: &self.handle,
            router_client: &mut self.router_client,
            session: &mut self.session,
            output: &mut self.socket.output,
            is_behind_timeout: self.timed_out_until_offset.is_some(),
        }
    }

    fn output(&mut self) -> &mut Writer {
        &mut self.socket.output
    }

    /// Encodes received pub/sub messages until the output buffer holds a full chunk.
    fn write_messages(&mut self) {
        while !self.socket.has_full_chunk()
            && let Some(delivery) =
                self.session.subscriber.as_ref().and_then(|it| it.pop_delivery())
        {
            pubsub::write_delivery(&mut self.socket.output, &delivery);
        }
    }

    async fn process_requests(&mut self) -> io::Result<()> {
        while !self.handle.is_closing() {
            let (is_under_pressure, memory_bytes) =
                (self.socket.reservation.memory.is_under_pressure(), self.memory_bytes());
            let mut pipeline = Pipeline::with_limits(
                self.session.db,
                is_under_pressure,
                self.expected_reply_bytes,
            );
            let Ok(size_bytes) = self.parse_pipeline(&mut pipeline) else {
                let client = self.handle.address;
                tracing::warn!(%client, "closing a connection that sent HTTP");
                return Ok(());
            };
            if pipeline.slots.is_empty() {
                self.socket.input.consume(size_bytes);
                self.receive_input().await;
                self.write_messages();
            } else {
                self.write_messages();
                // The input is copied twice: into requests, and again into the log proposal.
                self.socket
                    .reservation
                    .resize(memory_bytes + 2 * size_bytes + pipeline.overhead_bytes());
                self.run_pipeline(pipeline, size_bytes).await?;
                // If an open transaction has grown, `receive_input` reserves the additional memory.
                self.socket.reservation.resize(memory_bytes.min(self.memory_bytes()));
            }
            self.socket.flush().await?;
        }
        Ok(())
    }

    fn memory_bytes(&self) -> usize {
        self.transaction_bytes() + self.parser.pending_arg_count() * ARGUMENT_OVERHEAD_BYTES
    }

    /// The memory used by the open transaction and the watched keys.
    fn transaction_bytes(&self) -> usize {
        self.dispatcher.queued_bytes() + self.session.watched_bytes()
    }

    async fn receive_input(&mut self) {
        self.parser.shrink();
        let memory_bytes = self.memory_bytes();
        let subscriber = self.session.subscriber.as_ref();
        let read_status = tokio::select! {
            biased;
            read_status = self.socket.receive(memory_bytes, MAX_PIPELINE_BYTES) => read_status,
            () = poll_fn(|cx| subscriber.map_or(Poll::Pending, |it| it.poll_ready(cx))) => return,
        };
        match read_status {
            ReadStatus::Data => {}
            ReadStatus::Closed => {
                if !self.session.is_authenticated
                    && self.handle.opened_at.elapsed() >= LOGIN_TIMEOUT
                {
                    let message = format!("Authentication timed out after {LOGIN_TIMEOUT:?}.");
                    self.write_error(&ErrorReply::new("NOAUTH", message), 1);
                }
                self.handle.close();
            }
            ReadStatus::OutOfMemory => {
                let message = "this node has insufficient memory for the request or transaction; \
                               it was not run";
                self.write_error(&ErrorReply::from_message(message), 1);
                self.handle.close();
            }
        }
    }

    /// Parses buffered input into `pipeline`. Returns the number of input bytes parsed.
    fn parse_pipeline(&mut self, pipeline: &mut Pipeline) -> Result<usize, HttpRequestError> {
        self.socket.input.is_authenticated = self.session.is_authenticated;
        let limits = if self.session.is_authenticated { Limits::Full } else { Limits::BeforeAuth };
        let (input, offset) = (self.socket.input.as_bytes(), self.socket.input.offset());
        let mut parsed_bytes = 0;
        // Blank lines add no slot. Stopping among them would wait for input already received.
        while !pipeline.is_full()
            && (parsed_bytes < MAX_PIPELINE_BYTES || pipeline.slots.is_empty())
        {
            let is_past_tainted_input =
                self.tainted_until_offset.is_some_and(|end| offset + parsed_bytes as u64 >= end);
            if is_past_tainted_input && self.dispatcher.queued_count().is_none() {
                if !pipeline.slots.is_empty() {
                    break;
                }
                self.router_client.clear_failed_write();
                self.tainted_until_offset = None;
            }
            if self.timed_out_until_offset.is_some_and(|end| offset + parsed_bytes as u64 >= end) {
                if !pipeline.slots.is_empty() {
                    break;
                }
                self.timed_out_until_offset = None;
            }
            match self.parser.parse(&input[parsed_bytes..], limits) {
                Ok(Some(frame)) => {
                    parsed_bytes += frame.size_bytes;
                    self.dispatcher.dispatch_request(frame.args, &mut self.session, pipeline)?;
                }
                Ok(None) => break,
                Err(error) => {
                    pipeline.push_slot(
                        None,
                        ReplySource::ProtocolError(ErrorReply::from_message(
                            error.format_message(),
                        )),
                    );
                    break;
                }
            }
        }
        Ok(parsed_bytes)
    }

    async fn run_pipeline(&mut self, pipeline: Pipeline, size_bytes: usize) -> io::Result<()> {
        let reservation_bytes = pipeline.estimate_reply_bytes(self.expected_reply_bytes);
        let Pipeline {
            requests,
            slots,
            command_count,
            value_reply_count,
            large_read_count,
            defers_routing,
            ..
        } = pipeline;
        let started_at = Instant::now();
        {
            let mut info = self.handle.info.lock();
            info.last_active_at = started_at;
            info.last_command_name = slots.last().and_then(|slot| Some(slot.command?.name));
            info.command_count += command_count as u64;
        }
        // An oversized request has been copied, so free its input instead of storing it twice.
        let oversized_command =
            (size_bytes > 2 * MAX_PIPELINE_BYTES).then(|| Box::new(self.capture_first_command()));
        self.socket.input.consume(if oversized_command.is_some() { size_bytes } else { 0 });
        // A request that waited for input memory has used part of its timeout.
        let request_timeout = self.server.router.request_timeout().duration();
        let memory_wait = self.socket.take_memory_wait().min(request_timeout * 3 / 4);
        let deadline = (started_at + request_timeout - memory_wait).into();
        let mut results = RouterResults::new(requests, reservation_bytes, value_reply_count > 0);
        // An `EXEC` or a blocking read uses `deadline` if the pipeline has no other request.
        self.router_client.set_next_deadline(deadline);
        if results.needs_routing() && !defers_routing {
            // Boxed, so that this future does not increase the size of every idle connection.
            Box::pin(self.route_slice(&mut results, deadline)).await;
        }
        let elapsed = started_at.elapsed();
        let is_slow = self.server.slowlog.is_slow(elapsed);
        let slow_command = match oversized_command {
            Some(command) => command.filter(|_| is_slow),
            None => {
                let command = is_slow.then(|| self.capture_first_command()).flatten();
                self.socket.input.consume(size_bytes);
                command
            }
        };
        self.record_write_failure().await;
        let count_output_bytes =
            |socket: &Socket| socket.sent_bytes + socket.output.as_bytes().len() as u64;
        let start_offset = count_output_bytes(&self.socket);
        self.write_replies(slots, results, elapsed, command_count).await?;
        if let Some(average_reply_bytes) = ((count_output_bytes(&self.socket) - start_offset)
            as usize)
            .checked_div(value_reply_count + large_read_count)
        {
            self.expected_reply_bytes = average_reply_bytes.max(self.expected_reply_bytes / 16);
        }
        self.session.is_subscriber_mode =
            self.session.subscription_counts() != [0; 3] && !self.output().is_resp3();
        self.update_client_info();
        if let Some(command) = slow_command {
            self.server.slowlog.record(command, elapsed, &self.handle);
        }
        Ok(())
    }

    /// Reparses the first command from the input, so that only slow pipelines pay for the copy.
    fn capture_first_command(&self) -> Option<Vec<Vec<u8>>> {
        let (mut parser, mut input) = (Parser::default(), self.socket.input.as_bytes());
        while let Some(frame) = parser.parse(input, Limits::Full).ok()? {
            if !frame.args.is_empty() {
                return slowlog::sanitize_args(frame.args)
                    .filter(|_| self.session.is_authenticated);
            }
            input = &input[frame.size_bytes..];
        }
        None
    }

    /// Call after the router returns and before the replies are sent. Commands that the client sent
    /// before it saw a write's error must not acknowledge or remove anything.
    async fn record_write_failure(&mut self) {
        if self.router_client.take_new_failure() && self.router_client.has_failed_write() {
            self.tainted_until_offset = Some(self.socket.read_to_end_offset().await);
        }
    }

    /// Copies the session state into the client handle, where `CLIENT LIST` reads it.
    fn update_client_info(&self) {
        let mut info = self.handle.info.lock();
        info.db = self.session.db;
        info.user = self.session.caller.user_name().cloned();
        info.protocol = self.socket.output.protocol;
        info.queued_count = self.dispatcher.queued_count();
        info.subscription_counts = self.session.subscription_counts();
        info.watched_key_count = self.session.watched_key_count();
    }

    fn write_error(&mut self, error: &ErrorReply, count: u32) {
        self.server.stats.record_errors(error.code, count.into());
        for _ in 0..count {
            self.socket.output.write_error(error.code, &error.message);
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.server.clients.unregister(self.handle.id);
    }
}
