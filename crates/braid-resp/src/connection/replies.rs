//! Writes a pipeline's replies in order, from the router's results and from local handlers.

use std::io;
use std::time::{Duration, Instant};

use braid_protocol::{CommandError, EntryId, Reply};
use braid_router::{Request, Response};

use super::pipeline::{BlockingRead, Pipeline, ReplySlot, ReplySource};
use super::routing::RouterResults;
use super::{Connection, chunked_reply};
use crate::codec::{OwnedArgs, reply};
use crate::commands::Call;
use crate::commands::table::{CommandSpec, LocalHandler};
use crate::error::ErrorReply;
use crate::server::clients::UnblockReason;

/// After this delay, buffered replies are sent before any command that starts a new timeout.
const MAX_REPLY_DELAY: Duration = Duration::from_millis(100);

/// The reason why a reply slot has no successful reply.
enum SlotError {
    /// The error reply, and how many of the slot's commands get it. `None` means all of them.
    Reply(ErrorReply, Option<u32>),
    Socket(io::Error),
}

impl<E: Into<ErrorReply>> From<E> for SlotError {
    fn from(error: E) -> Self {
        Self::Reply(error.into(), None)
    }
}

impl Connection {
    /// Writes the replies for `slots`. `elapsed` is the total time of all `command_count` commands.
    pub(super) async fn write_replies(
        &mut self,
        slots: Vec<ReplySlot>,
        mut results: RouterResults,
        elapsed: Duration,
        command_count: usize,
    ) -> io::Result<()> {
        let time_per_command = elapsed / command_count.max(1) as u32;
        self.socket.output.reserve_capacity();
        let mut slots = slots.into_iter();
        while let Some(ReplySlot { command, reply_count, source }) = slots.next() {
            match source {
                ReplySource::Router
                | ReplySource::Partitions(_)
                | ReplySource::Block(_)
                | ReplySource::PipelinedExec(_)
                    if results.needs_routing() =>
                {
                    Box::pin(self.route_next_slice(&mut results)).await?;
                }
                ReplySource::Exec(_) | ReplySource::Local(LocalHandler::Async(_), _)
                    if elapsed > MAX_REPLY_DELAY =>
                {
                    self.socket.send_chunk().await?;
                }
                _ => {}
            }
            let was_executed = !matches!(source, ReplySource::Queued | ReplySource::Rejected(_));
            let block_slot_count =
                if let ReplySource::PipelinedExec(counts) = source { counts.slot_count } else { 0 };
            let error_count =
                match self.write_slot_reply(command, reply_count, source, &mut results).await {
                    Ok(()) => 0,
                    Err(SlotError::Socket(error)) => return Err(error),
                    Err(SlotError::Reply(mut error, failed_count)) => {
                        slots.by_ref().take(block_slot_count).for_each(drop);
                        Box::pin(self.record_timeout(&error)).await;
                        // go-redis resends a whole pipeline if its first reply is retryable.
                        if std::mem::take(&mut results.is_partly_applied) && error.is_retryable() {
                            error.code = "ERR";
                        }
                        self.write_error(&error, failed_count.unwrap_or(reply_count));
                        failed_count.unwrap_or(reply_count)
                    }
                };
            if let Some(command) = command {
                let stats = &self.server.stats.commands[command.table_index()];
                if was_executed {
                    stats.record_calls(reply_count.into());
                    stats.time_ns.add(time_per_command.as_nanos() as u64 * u64::from(reply_count));
                }
                if error_count > 0 {
                    if was_executed { &stats.failed_count } else { &stats.rejected_count }
                        .add(error_count.into());
                }
            }
            if self.socket.has_full_chunk() {
                self.socket.send_chunk().await?;
            }
        }
        Ok(())
    }

    async fn write_slot_reply(
        &mut self,
        command: Option<&'static CommandSpec>,
        count: u32,
        source: ReplySource,
        results: &mut RouterResults,
    ) -> Result<(), SlotError> {
        let (result, key) = match source {
            ReplySource::Router => (results.next_result(), None),
            ReplySource::Merged => (results.next_merged_result(), None),
            ReplySource::Partitions(key) => (results.next_result(), Some(key)),
            ReplySource::Block(blocking) => {
                match self.run_blocking_read(blocking, results).await? {
                    Some(response) => (Some(Ok(response)), None),
                    None => return Ok(()),
                }
            }
            ReplySource::Local(handler, args) => {
                return self.run_local_handler(command, handler, &args).await;
            }
            ReplySource::Exec(pipeline) => return self.run_transaction(*pipeline).await,
            ReplySource::PipelinedExec(counts) => {
                results.begin_block(counts.request_count)?;
                self.output().begin_array(counts.command_count);
                return Ok(());
            }
            ReplySource::Rejected(error) | ReplySource::Failed(error) => return Err(error.into()),
            ReplySource::ProtocolError(error) => {
                self.handle.close();
                return Err(error.into());
            }
            ReplySource::Ok | ReplySource::Queued => {
                self.output().write_status(if matches!(source, ReplySource::Ok) {
                    "OK"
                } else {
                    "QUEUED"
                });
                return Ok(());
            }
        };
        let build_error =
            || ErrorReply::new("UNKNOWN", "the router returned no result for this command");
        let response = result.ok_or_else(build_error)??;
        if let Reply::Added { first, count: added_count } = response.reply {
            return self.write_added_ids(first, added_count, count);
        }
        if chunked_reply::is_chunked_reply(&response.reply) {
            let encoding =
                chunked_reply::write_chunked_reply(&mut self.socket, &self.server.router, response);
            return Box::pin(encoding).await.map_err(SlotError::Socket);
        }
        for _ in 0..count {
            reply::write_reply(
                &mut self.socket.output,
                &response.reply,
                &self.server.router,
                key.as_ref(),
            );
        }
        Ok(())
    }

    fn write_added_ids(
        &mut self,
        first: EntryId,
        added_count: u32,
        requested_count: u32,
    ) -> Result<(), SlotError> {
        for index in 0..added_count.min(requested_count) {
            self.socket.output.write_id(first.saturating_add(index.into()));
        }
        match requested_count.saturating_sub(added_count) {
            0 => Ok(()),
            failed_count => Err(SlotError::Reply(
                CommandError::from_partial_append(first, added_count).into(),
                Some(failed_count),
            )),
        }
    }

    /// Runs a blocking read. Returns `None` if it found nothing and the connection is closing.
    async fn run_blocking_read(
        &mut self,
        mut blocking: Box<BlockingRead>,
        results: &mut RouterResults,
    ) -> Result<Option<Response>, SlotError> {
        // A remaining result belongs to the read's first attempt, which ran with the pipeline.
        if let Some(response) = results.next_result().transpose()? {
            if !response.reply.is_empty_result() {
                return Ok(Some(response));
            }
            blocking.read.prepare_retry(&response.reply);
        }
        if let Err(error) = self.borrow_context().check_timeout([blocking.read.properties().access])
        {
            self.record_write_failure().await;
            return Err(error.into());
        }
        self.socket.flush().await.map_err(SlotError::Socket)?;
        self.parser.shrink();
        self.socket.reservation.resize(self.transaction_bytes());
        self.update_client_info();
        let BlockingRead { read, block } = *blocking;
        let on_blocked = || self.handle.begin_blocking();
        let result = self
            .router_client
            .run_blocking_read(read, block, on_blocked, self.socket.wait_for_interrupt())
            .await;
        let unblock_reason = self.handle.end_blocking();
        self.record_write_failure().await;
        self.socket.output.reserve_capacity();
        match result? {
            response if !response.reply.is_empty_result() => Ok(Some(response)),
            _ if self.handle.is_closing() => Ok(None),
            _ if unblock_reason == Some(UnblockReason::Error) => {
                Err(ErrorReply::new("UNBLOCKED", "client unblocked via CLIENT UNBLOCK").into())
            }
            // A blocking move that times out returns a null array, like a blocking pop.
            _ => Ok(Some(Reply::NilArray.into())),
        }
    }

    async fn run_local_handler(
        &mut self,
        command: Option<&'static CommandSpec>,
        handler: LocalHandler,
        args: &OwnedArgs,
    ) -> Result<(), SlotError> {
        let Some(command) = command else { return Ok(()) };
        let mut args = args.as_args();
        let call = Call { command, raw_name: args.take(), db: self.session.db, args };
        self.update_client_info();
        let result = match handler {
            LocalHandler::Sync(run) => run(&mut self.borrow_context(), call),
            LocalHandler::Async(run) => run(&mut self.borrow_context(), call).await,
        };
        self.record_write_failure().await;
        Ok(result?)
    }

    /// Runs `EXEC`. Boxed manually, because it is mutually recursive with [`Self::write_replies`].
    fn run_transaction(
        &mut self,
        pipeline: Pipeline,
    ) -> futures_util::future::BoxFuture<'_, Result<(), SlotError>> {
        Box::pin(async move {
            let started_at = Instant::now();
            let result = match self.session.take_watched_keys() {
                None => Ok(None),
                Some(watched_keys) if watched_keys.is_empty() && pipeline.requests.is_empty() => {
                    Ok(Some(vec![]))
                }
                Some(watched_keys) => match self
                    .borrow_context()
                    .check_timeout(pipeline.requests.iter().map(Request::access))
                {
                    Ok(()) => {
                        self.router_client.run_transaction(watched_keys, pipeline.requests).await
                    }
                    Err(error) => Err(error),
                },
            };
            self.record_write_failure().await;
            let elapsed = started_at.elapsed();
            if self.server.slowlog.is_slow(elapsed) {
                self.server.slowlog.record(vec![b"EXEC".to_vec()], elapsed, &self.handle);
            }

            let Some(results) = result? else {
                self.output().write_null_array();
                return Ok(());
            };
            self.output().begin_array(pipeline.command_count);
            self.write_replies(
                pipeline.slots,
                RouterResults::from_transaction(results),
                elapsed,
                pipeline.command_count,
            )
            .await
            .map_err(SlotError::Socket)
        })
    }
}
