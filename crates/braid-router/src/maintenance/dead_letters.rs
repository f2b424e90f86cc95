//! Moves entries that have exhausted their deliveries to their dead-letter streams, for the home
//! shards that this node leads. Each move is a transaction, so concurrent movers apply it once.

use std::sync::{Arc, Weak};
use std::time::Duration;

use braid_protocol::command::{AddOptions, DeadLetterRoute, IdRun};
use braid_protocol::{BatchBuilder, Command, CommandError, ErrorCode, Query, QueryResult, ShardId};
use futures_util::future::join_all;
use quick_cache::sync::Cache;
use tokio::time::Instant;

use crate::error::Error;
use crate::pipeline::PipelineExecutor;
use crate::request::{Append, Request};
use crate::response::{Entries, ReplyAccessors, Response, take_last_result};
use crate::transaction::{Transaction, TransactionError};

const MAX_DEAD_LETTERS_PER_MOVE: u64 = 512;
const MAX_CONCURRENT_ROUTES: usize = 16;
const MAX_REJECTED_ROUTES: usize = 4096;
/// How long a dead-letter route is skipped after its target stream rejects entries.
const REJECTION_RETRY_DELAY: Duration = Duration::from_secs(5);

pub(super) struct DeadLetterMover {
    executor: Weak<PipelineExecutor>,
    /// The time of the last rejection for each dead-letter route.
    rejection_times: Cache<DeadLetterRoute, Instant>,
}

impl DeadLetterMover {
    pub fn new(executor: &Arc<PipelineExecutor>) -> Self {
        Self {
            executor: Arc::downgrade(executor),
            rejection_times: Cache::new(MAX_REJECTED_ROUTES),
        }
    }

    /// Returns whether any entry was moved.
    pub async fn move_dead_letters(self: Arc<Self>, shard: ShardId) -> bool {
        let Some(executor) = self.executor.upgrade() else { return false };
        let Some(QueryResult::DeadLetterRoutes(mut routes)) =
            executor.shard_clients().shards().query_local_replica(shard, &Query::DeadLetterRoutes)
        else {
            return false;
        };
        routes.retain(|it| {
            self.rejection_times
                .get(it)
                .is_none_or(|rejected_at| rejected_at.elapsed() > REJECTION_RETRY_DELAY)
        });
        let mut has_moved = false;
        for route_chunk in routes.chunks(MAX_CONCURRENT_ROUTES) {
            has_moved |=
                join_all(route_chunk.iter().map(|route| self.move_route_entries(&executor, route)))
                    .await
                    .contains(&true);
        }
        has_moved
    }

    async fn move_route_entries(
        &self,
        executor: &PipelineExecutor,
        route: &DeadLetterRoute,
    ) -> bool {
        let mut count = MAX_DEAD_LETTERS_PER_MOVE;
        loop {
            let keys = Some(vec![&route.key, &route.target]);
            let mut transaction =
                Transaction::new(executor, keys, &[], executor.shard_clients().new_deadline());
            let move_result = prepare_dead_letter_move(&mut transaction, route, count).await;
            let error = match transaction.commit_or_abort(move_result).await {
                Ok(has_moved) => return has_moved,
                Err(TransactionError::Failed(Error::Rejected(command_error)))
                    if command_error.code == ErrorCode::Full && count > 1 =>
                {
                    count /= 8;
                    continue;
                }
                Err(TransactionError::Failed(error)) => error,
                Err(TransactionError::WatchedKeyChanged | TransactionError::LocksLost) => {
                    return false;
                }
            };
            if matches!(error, Error::Rejected(_) | Error::DiskFull(_)) {
                let [stream, group, dead_letter] =
                    [&route.key.name, &route.group, &route.target.name]
                        .map(|name| name.escape_ascii());
                tracing::warn!(
                    %stream, %group, %dead_letter, %error,
                    "dead-letter stream rejected the entries; they remain pending"
                );
                self.rejection_times.insert(route.clone(), Instant::now());
            }
            return false;
        }
    }
}

async fn prepare_dead_letter_move(
    transaction: &mut Transaction<'_>,
    route: &DeadLetterRoute,
    count: u64,
) -> Result<bool, TransactionError> {
    let output = transaction
        .prepare_command(Command::PopDeadLetters { route: Box::new(route.clone()), count })
        .await??;
    let Response { reply, entries: dead_letters, .. } = transaction.fetch_entries(output).await?;
    let runs = reply.try_into_dead_letters()?;
    if runs.is_empty() {
        return Ok(false);
    }
    let (key, entries) =
        (route.target.clone(), build_dead_letter_batch(route, &runs, &dead_letters));
    let append = Request::Append(Append { key, options: AddOptions::default(), entries });
    let output = take_last_result(transaction.prepare_requests([append]).await?)??;
    let (first_id, added_count) = output.reply.try_into_added()?;
    match added_count as usize == dead_letters.iter().count() {
        true => Ok(true),
        false => Err(CommandError::from_partial_append(first_id, added_count).into()),
    }
}

/// Copies each entry's fields, and appends its source stream, group, ID and delivery count.
fn build_dead_letter_batch(
    route: &DeadLetterRoute,
    runs: &[(IdRun, u64)],
    entries: &Entries,
) -> BatchBuilder {
    let deliveries =
        runs.iter().flat_map(|&(ids, deliveries)| ids.iter_ids().map(move |_| deliveries));
    let mut dead_letters = BatchBuilder::default();
    for ((id, fields), deliveries) in entries.iter().zip(deliveries) {
        let (id, deliveries) = (id.to_string(), deliveries.to_string());
        let origin_fields: [[&[u8]; 2]; 4] = [
            [b"braid-stream", &route.key.name],
            [b"braid-group", &route.group],
            [b"braid-id", id.as_bytes()],
            [b"braid-deliveries", deliveries.as_bytes()],
        ];
        let strings: Vec<&[u8]> = fields.chain(origin_fields.into_iter().flatten()).collect();
        dead_letters.push(strings.into_iter());
    }
    dead_letters
}
