//! Sends a pipeline's requests to the router, within the request timeout.
//!
//! The timeout starts at a command's arrival, or at the connection's previous replies if those are
//! later, so a long pipeline on a healthy node never times out. After a command times out, the
//! commands queued behind it fail immediately, instead of each waiting for its own timeout.

use std::collections::VecDeque;
use std::io;
use std::pin::pin;
use std::time::Duration;

use braid_memory::Reservation;
use braid_protocol::{CommandAccess, CommandError, Reply};
use braid_router::{Error, Request, Response};
use tokio::time::{Instant, timeout, timeout_at};

use super::Connection;
use crate::error::ErrorReply;

/// If the router has not replied within this timeout, the pipeline's memory reservation is
/// released, so that reads of other shards can proceed.
const RESERVATION_TIMEOUT: Duration = Duration::from_millis(500);

type RouterResult = Result<Response, Error>;

/// The router's results, which the reply slots consume in order.
pub(super) struct RouterResults {
    completed: std::vec::IntoIter<RouterResult>,
    /// For commands merged into the last request: their replies, or the error that they share.
    merged: Result<std::vec::IntoIter<Result<Reply, CommandError>>, Error>,
    /// The requests that the router has not run yet.
    pending: VecDeque<Request>,
    /// The memory to reserve for replies of unknown size.
    reservation_bytes: u64,
    /// Whether to keep `reservation` after routing. The router itself reserves for stream entries.
    keeps_reservation: bool,
    reservation: Option<Reservation>,
    /// The first request failed, and a later write may have been applied.
    pub is_partly_applied: bool,
}

impl RouterResults {
    pub fn new(requests: Vec<Request>, reservation_bytes: u64, keeps_reservation: bool) -> Self {
        Self {
            completed: Default::default(),
            merged: Ok(Default::default()),
            pending: requests.into(),
            reservation_bytes,
            keeps_reservation,
            reservation: None,
            is_partly_applied: false,
        }
    }

    pub fn from_transaction(results: Vec<RouterResult>) -> Self {
        Self { completed: results.into_iter(), ..Self::new(Vec::new(), 0, false) }
    }

    /// Whether the next result belongs to a request that has not run yet.
    #[inline]
    pub fn needs_routing(&self) -> bool {
        self.completed.len() == 0 && !self.pending.is_empty()
    }

    pub fn next_result(&mut self) -> Option<RouterResult> {
        match self.completed.next()? {
            Ok(Response { reply: Reply::PerCommand(replies), .. }) => {
                self.merged = Ok(replies.into_iter());
                self.next_merged_result()
            }
            Err(error) => {
                self.merged = Err(error);
                self.next_merged_result()
            }
            result => Some(result),
        }
    }

    /// Takes the result of a `MULTI` block. If it failed, also takes its `request_count` results.
    pub fn begin_block(&mut self, request_count: usize) -> Result<(), Error> {
        let Some(Err(error)) = self.completed.next() else { return Ok(()) };
        // A client may retry after other errors, and so acknowledge despite the failed write.
        let is_after_failed_write =
            |result: &RouterResult| matches!(result, Err(Error::EarlierWriteFailed));
        match self.completed.by_ref().take(request_count).filter(is_after_failed_write).count() {
            0 => Err(error),
            _ => Err(Error::EarlierWriteFailed),
        }
    }

    pub fn next_merged_result(&mut self) -> Option<RouterResult> {
        match &mut self.merged {
            Ok(replies) => Some(replies.next()?.map(Response::from).map_err(Error::from)),
            Err(error) => Some(Err(error.clone())),
        }
    }
}

impl Connection {
    /// Runs at least one of the pending requests.
    pub(super) async fn route_slice(&mut self, results: &mut RouterResults, deadline: Instant) {
        results.reservation = None;
        let has_later_write =
            results.pending.iter().skip(1).any(|it| it.access() != CommandAccess::Read);
        let slice = match self.try_route_slice(results, deadline).await {
            Ok(slice) => slice,
            Err(cause) => (results.pending.drain(..))
                .map(|request| {
                    Err(self.router_client.reject_requests([request.access()], cause.clone()))
                })
                .collect(),
        };
        let may_be_applied = |result: &RouterResult| {
            matches!(result, Ok(_) | Err(Error::Unknown(_) | Error::PartlyLocked))
        };
        results.is_partly_applied = has_later_write
            && matches!(&slice[..], [Err(_), later @ ..] if later.iter().any(may_be_applied));
        results.completed = slice.into_iter();
    }

    /// Flushes the buffered replies, which restarts the timeout, and runs the next slice.
    pub(super) async fn route_next_slice(&mut self, results: &mut RouterResults) -> io::Result<()> {
        self.socket.flush().await?;
        self.route_slice(results, self.server.router.request_timeout().new_deadline()).await;
        self.record_write_failure().await;
        self.socket.output.reserve_capacity();
        Ok(())
    }

    /// Reserves memory for replies of unknown size, then calls the router. `Err` means nothing ran.
    async fn try_route_slice(
        &mut self,
        results: &mut RouterResults,
        deadline: Instant,
    ) -> Result<Vec<RouterResult>, Error> {
        if self.timed_out_until_offset.is_some() {
            return Err(Error::EarlierCommandTimedOut);
        }
        self.router_client.set_next_deadline(deadline);
        let memory = &self.socket.reservation.memory;
        let mut reservation = None;
        if results.reservation_bytes > 0 {
            let queue_deadline = self.server.router.request_timeout().queue_deadline(deadline);
            let reserve_future = memory.reply_pool.reserve(results.reservation_bytes);
            reservation =
                timeout_at(queue_deadline, reserve_future).await.map_err(|_| Error::Busy)?;
        }
        let mut run_future = pin!(self.router_client.run_slice(&mut results.pending));
        while reservation.is_some() {
            if let Ok(slice) = timeout(RESERVATION_TIMEOUT, &mut run_future).await {
                results.reservation = reservation.filter(|_| results.keeps_reservation);
                return Ok(slice);
            }
            reservation = reservation.filter(|_| memory.fetched_entry_pool.has_waiters());
        }
        Ok(run_future.await)
    }

    /// Call before `error` is sent. Input that arrives later gets a new timeout.
    pub(super) async fn record_timeout(&mut self, error: &ErrorReply) {
        if error.is_timeout() && self.timed_out_until_offset.is_none() {
            self.timed_out_until_offset = Some(self.socket.read_to_end_offset().await);
        }
    }
}
