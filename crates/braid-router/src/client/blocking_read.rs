//! Blocking reads: served from feeds where possible, and otherwise through a wait queue.

use std::future::poll_fn;
use std::pin::{Pin, pin};

use braid_protocol::{Command, CommandAccess};
use futures_util::FutureExt;
use futures_util::future::maybe_done;
use tokio::time::{Instant, sleep, timeout_at};

use super::Client;
use crate::error::Error;
use crate::fanout::FeedRead;
use crate::request::{BlockTimeout, Request};
use crate::response::Response;
use crate::timeout::{RETRY_DELAY, sleep_until_optional_deadline};

impl Client {
    /// Runs `read`, and retries it whenever it may return data. If `block_timeout` expires or
    /// `interrupt` resolves first, returns the empty reply. `interrupt` is polled before each
    /// retry, and never cancels an attempt in progress. `on_blocked` is called, possibly more than
    /// once, after the read has returned no data and is registered as a waiter.
    pub async fn run_blocking_read(
        &mut self,
        mut read: Command,
        block_timeout: BlockTimeout,
        on_blocked: impl Fn(),
        interrupt: impl Future<Output = ()>,
    ) -> Result<Response, Error> {
        let request_deadline = self.start_deadline();
        // Feeds serve the read without a request from this client, so admit it here.
        if let Err(admission_error) = self.admit_command(&read.properties()) {
            self.record_failure(read.properties().access != CommandAccess::Read);
            return Err(admission_error);
        }
        let block_deadline = match block_timeout {
            BlockTimeout::For(duration) => Instant::now().checked_add(duration),
            BlockTimeout::Forever => None,
        };
        // A client's read timeout is only slightly longer than `block_timeout`, so an attempt that
        // starts just before `block_deadline` gets less than the full request timeout.
        let grace_period = self.shard_clients().request_timeout().duration() / 2;
        let final_deadline = block_deadline
            .and_then(|block_deadline| block_deadline.checked_add(grace_period))
            .map(|it| it.max(request_deadline));
        let mut stop_signal = pin!(maybe_done(async {
            tokio::select! {
                biased;
                () = interrupt => {}
                () = sleep_until_optional_deadline(block_deadline) => {}
            }
        }));
        // A blocked reader stays blocked while its home shard is unavailable.
        let mut empty_response: Option<Response> = None;
        if let Command::Read(stream_read) = &mut read
            && let Some(mut feed_read) = FeedRead::from_open_feeds(&self.context.feeds, stream_read)
        {
            match read_from_feeds(&mut feed_read, &on_blocked, stop_signal.as_mut()).await {
                Some(response) => return Ok(response),
                None => {
                    empty_response =
                        feed_read.is_blocked().then(|| feed_read.build_empty_response())
                }
            }
        }
        let response = loop {
            let saved_failure_flags = (self.has_failed_write, self.has_new_failure);
            let deadline = self.compute_attempt_deadline(final_deadline);
            match (Box::pin(self.run_first_attempt(&read, deadline)).await, empty_response.take()) {
                (Ok(attempt_response), _) if !attempt_response.reply.is_empty_result() => {
                    return Ok(attempt_response);
                }
                (Err(Error::Unavailable(_) | Error::Locked), Some(empty_response)) => {
                    self.observed_indexes.clear();
                    break empty_response;
                }
                // A reader that arrives during an outage also waits, up to `block_timeout`.
                (Err(Error::Unavailable(_) | Error::Locked), None)
                    if stop_signal.as_mut().now_or_never().is_none() =>
                {
                    (self.has_failed_write, self.has_new_failure) = saved_failure_flags;
                    Box::pin(sleep(RETRY_DELAY)).await;
                }
                (result, _) => break result?,
            }
        };
        read.prepare_retry(&response.reply);
        if let Command::Read(stream_read) = &mut read
            && let Some(mut feed_read) = FeedRead::open_feeds(&self.context.feeds, stream_read)
            && let Some(response) =
                read_from_feeds(&mut feed_read, &on_blocked, stop_signal.as_mut()).await
        {
            return Ok(response);
        }
        Box::pin(self.retry_from_wait_queue(
            &read,
            response,
            final_deadline,
            &on_blocked,
            stop_signal,
        ))
        .await
    }

    async fn attempt_read(&mut self, read: &Command) -> Result<Response, Error> {
        self.run_request(Request::Command(read.clone())).await
    }

    fn compute_attempt_deadline(&self, final_deadline: Option<Instant>) -> Instant {
        let deadline = self.shard_clients().new_deadline();
        final_deadline.map_or(deadline, |final_deadline| deadline.min(final_deadline))
    }

    /// A command that pops first yields to the waiters that were queued before it arrived.
    async fn run_first_attempt(
        &mut self,
        read: &Command,
        deadline: Instant,
    ) -> Result<Response, Error> {
        if let Some(probe) =
            read.build_probe().filter(|_| self.context.waiters.has_wait_queue(read))
        {
            self.set_next_deadline(deadline);
            match self.attempt_read(&probe).await {
                Ok(empty_response) if empty_response.reply.is_empty_result() => {
                    return Ok(empty_response);
                }
                Ok(_) => {
                    let queue_deadline =
                        self.shard_clients().request_timeout().queue_deadline(deadline);
                    let earlier_waiters =
                        self.context.waiters.wait_for_earlier_waiters(read, &self.observed_indexes);
                    let _ = timeout_at(queue_deadline, earlier_waiters).await;
                }
                Err(error) if error.is_outage() => return Err(error),
                Err(_) => {}
            }
        }
        self.set_next_deadline(deadline);
        self.attempt_read(read).await
    }

    async fn retry_from_wait_queue(
        &mut self,
        read: &Command,
        mut response: Response,
        final_deadline: Option<Instant>,
        on_blocked: impl Fn(),
        mut stop_signal: Pin<&mut impl Future<Output = ()>>,
    ) -> Result<Response, Error> {
        let waiter = self.context.waiters.register_read(read, &self.observed_indexes);
        on_blocked();
        let mut retry_at = get_retry_time(&response);
        loop {
            tokio::select! {
                biased;
                () = &mut stop_signal => return Ok(response),
                () = waiter.wait_until_ready() => {}
                () = sleep_until_optional_deadline(retry_at) => {}
            }
            let saved_failure_flags = (self.has_failed_write, self.has_new_failure);
            self.next_deadline = Some(self.compute_attempt_deadline(final_deadline));
            match self.attempt_read(read).await {
                Ok(attempt_response) if !attempt_response.reply.is_empty_result() => {
                    return Ok(attempt_response);
                }
                Ok(empty_response) => {
                    waiter.record_empty_result(&self.observed_indexes);
                    retry_at = get_retry_time(&empty_response);
                    response = empty_response;
                }
                Err(Error::Unavailable(_) | Error::Locked) => {
                    (self.has_failed_write, self.has_new_failure) = saved_failure_flags;
                    retry_at = Some(Instant::now());
                }
                Err(error) => return Err(error),
            }
        }
    }
}

/// Resolves to `None` if the read must be sent to the home shard.
fn read_from_feeds(
    feed_read: &mut FeedRead<'_>,
    on_blocked: impl Fn(),
    mut stop_signal: Pin<&mut impl Future<Output = ()>>,
) -> impl Future<Output = Option<Response>> {
    poll_fn(move |cx| {
        let poll_result = feed_read.poll(cx);
        if poll_result.is_ready() {
            return poll_result;
        }
        if feed_read.is_blocked() {
            on_blocked();
        }
        stop_signal
            .as_mut()
            .poll(cx)
            .map(|()| feed_read.is_blocked().then(|| feed_read.build_empty_response()))
    })
}

fn get_retry_time(empty_response: &Response) -> Option<Instant> {
    Instant::now().checked_add(empty_response.reply.retry_delay()?)
}
