//! Waits for keys that a transaction has locked.

use std::time::Duration;

use braid_protocol::{Command, Key, RequestOutcome, ShardId, Step};
use tokio::time::{Instant, sleep};

use super::ShardClients;
use super::preamble::RequestPreamble;
use crate::error::Error;

/// The polling interval for a locked key, before and after [`LONG_WAIT_THRESHOLD`].
const LOCK_POLL_INTERVALS: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(8)];
const LONG_WAIT_THRESHOLD: Duration = Duration::from_millis(100);

/// The state of a shard request's wait for locked keys.
#[derive(Default)]
pub(crate) struct LockWait {
    started_at: Option<Instant>,
    ticket: Option<u64>,
}

impl LockWait {
    /// The ticket step to append to the shard request on each retry.
    pub fn build_ticket_step(&self) -> Option<Step> {
        self.ticket.map(Step::Ticket)
    }

    /// A read that has waited this long goes through the log, to get a ticket in the lock queue.
    pub(super) fn is_long_wait(&self) -> bool {
        self.started_at.is_some_and(|started_at| started_at.elapsed() > LONG_WAIT_THRESHOLD)
    }

    /// Polls with read-only queries until the rejected shard request is worth retrying.
    pub async fn wait_until_unlocked(
        &mut self,
        shard_clients: &ShardClients,
        home: ShardId,
        preamble: &RequestPreamble,
        (key, ticket): (Option<Key>, Option<u64>),
        deadline: Instant,
    ) -> Result<(), Error> {
        self.ticket = ticket.or(self.ticket);
        self.started_at.get_or_insert_with(Instant::now);
        let probe_steps = std::iter::once(Step::Run(Command::Exists(key.into_iter().collect())));
        let probe_request = RequestPreamble {
            watched_keys: Vec::new(),
            initial_step: preamble.initial_step.clone(),
        }
        .into_shard_request(0, probe_steps.chain(self.build_ticket_step()));
        while Instant::now() < shard_clients.request_timeout().queue_deadline(deadline) {
            sleep(LOCK_POLL_INTERVALS[usize::from(self.is_long_wait())]).await;
            let outcome = shard_clients
                .get_or_start(home)
                .query_batcher
                .submit(probe_request.clone(), deadline)
                .await?
                .1;
            if !matches!(outcome, RequestOutcome::Locked(..))
                || (self.ticket.is_none() && self.is_long_wait())
            {
                return Ok(());
            }
        }
        Err(Error::Locked)
    }
}
