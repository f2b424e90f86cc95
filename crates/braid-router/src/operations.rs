//! Typed stream and consumer group operations, for front ends other than RESP.
//!
//! Each method validates its arguments, builds the commands and checks the reply type, so a front
//! end only converts between its wire format and these types.

use braid_protocol::command::{
    GroupOp, GroupSetting, IdRun, IdSet, Nack, NackMode, NewId, PendingRange, Position, StreamOp,
    StreamSetting, Tail,
};
use braid_protocol::reply::{ConsumerInfo, Database, PendingRun, TailInfo};
use braid_protocol::{Command, EntryId, Fields, Key, MAX_PARTITIONS, Reply};
use bytes::Bytes;
use tokio::time::Instant;

use crate::{Append, Client, Entries, Error, Request, Response, Router, Start};

/// The maximum `count` of [`Router::read_range`].
pub const MAX_RANGE_COUNT: usize = 1000;
/// The maximum `count` of [`Start::from_last_count`].
const MAX_LAST_COUNT: u64 = 10_000;

type Result<T, E = OperationError> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum OperationError {
    #[error(transparent)]
    Request(#[from] Error),
    /// Nothing was applied.
    #[error("{0}")]
    InvalidArgument(String),
    #[error("partition must be below {partition_count}, the partition count")]
    PartitionOutOfRange { partition_count: usize },
    /// The operation may have been applied.
    #[error("unexpected reply type for the request")]
    UnexpectedReply,
    /// Only a prefix of the batch's entries was appended.
    #[error("stream IDs were exhausted within the batch")]
    PartialAppend,
    #[error("the change was applied, but reading it back failed")]
    ReadBackFailed,
}

/// Selects up to `count` entries with IDs strictly between `after` and `before`.
#[derive(Clone, Copy, Debug)]
pub struct RangeQuery {
    pub after: Option<EntryId>,
    pub before: Option<EntryId>,
    pub count: usize,
    pub is_descending: bool,
}

impl RangeQuery {
    fn to_inclusive_bounds(self) -> (EntryId, EntryId) {
        let low = self.after.map_or(Some(EntryId::MIN), EntryId::checked_next);
        let high = self.before.map_or(Some(EntryId::MAX), EntryId::checked_previous);
        low.zip(high).unwrap_or((EntryId::MAX, EntryId::MIN))
    }
}

/// The first entries of a range. If they are large, there are fewer than were requested.
#[derive(Debug)]
pub struct RangePage {
    entries: Entries,
    requested_count: usize,
    /// The number of entries in the range, counted up to `requested_count + 1`.
    found_count: u64,
}

impl RangePage {
    pub fn iter(&self) -> impl Iterator<Item = (EntryId, Fields<'_>)> {
        self.entries.iter().take(self.requested_count)
    }

    /// Whether the range continues after the first `entry_count` entries of this page.
    pub fn has_more_than(&self, entry_count: usize) -> bool {
        self.found_count > entry_count as u64
    }
}

impl Start {
    /// Returns [`Start::Last`], or fails if `count` exceeds the limit for a subscriber.
    pub fn from_last_count(count: u64) -> Result<Self> {
        match count <= MAX_LAST_COUNT {
            true => Ok(Self::Last(count)),
            false => Err(build_limit_error("last", MAX_LAST_COUNT)),
        }
    }
}

impl Append {
    /// Whether `later` may follow this batch in one call of [`Router::append_batches`]: it must be
    /// guaranteed to be rejected if this batch is rejected.
    pub fn can_precede(&self, later: &Self) -> bool {
        let [producer, later_producer] =
            [self, later].map(|it| it.options.idempotency.as_ref().map(|key| &key.producer));
        self.key == later.key
            && match (self.options.id, later.options.id) {
                (NewId::Auto, NewId::Auto) => true,
                (NewId::AfterSequence(number), NewId::AfterSequence(later_number)) => {
                    number.checked_add(1) == Some(later_number) && producer == later_producer
                }
                _ => false,
            }
    }
}

/// Operations on streams.
impl Router {
    /// Appends all entries of `batch` or none of them, and returns their IDs.
    pub async fn append(&self, batch: Append, deadline: Instant) -> Result<IdRun> {
        let mut client = self.create_client();
        client.set_next_deadline(deadline);
        let mut results = Box::pin(submit_batches(&mut client, vec![batch])).await?;
        results.pop().ok_or(OperationError::UnexpectedReply)?
    }

    /// Appends `batches` in one shard request; see [`Append::can_precede`]. Returns one result per
    /// batch, or an error that applies to all of them.
    pub async fn append_batches(&self, batches: Vec<Append>) -> Result<Vec<Result<IdRun>>> {
        submit_batches(&mut self.create_client(), batches).await
    }

    /// Starts the sequence of `producer`. Returns the TTL of its idempotency keys, in seconds.
    pub async fn open_producer(&self, key: Key, producer: Bytes) -> Result<u64> {
        let command = Command::Stream { key, op: StreamOp::OpenProducer(producer) };
        extract_integer(run_command(self, command).await?.reply)
    }

    pub async fn read_range(&self, key: Key, query: RangeQuery) -> Result<RangePage> {
        let RangeQuery { count, is_descending, .. } = query;
        if !(1..=MAX_RANGE_COUNT).contains(&count) {
            let message = format!("count must be between 1 and {MAX_RANGE_COUNT}, got {count}");
            return Err(OperationError::InvalidArgument(message));
        }
        read_range_page(self, key, query.to_inclusive_bounds(), count, is_descending).await
    }

    /// Reads the entries that have the IDs in `ids`, in ascending order.
    pub async fn read_id_run(&self, key: Key, ids: IdRun) -> Result<RangePage> {
        read_range_page(self, key, (ids.first, ids.last_id()), ids.count as usize, false).await
    }

    /// Reads the entries that `tail` selects, together with the stream's position.
    pub async fn read_stream_tail(&self, key: Key, tail: Tail) -> Result<(TailInfo, Entries)> {
        let command = Command::Stream { key, op: StreamOp::Tail(Box::new(tail)) };
        match run_command(self, command).await? {
            Response { reply: Reply::Tail(info), entries, .. } => Ok((*info, entries)),
            _ => Err(OperationError::UnexpectedReply),
        }
    }

    /// Returns `partition` for [`Self::read_partition`], or fails if the stream does not have it.
    pub async fn validate_partition(&self, key: &Key, partition: u32) -> Result<u16> {
        let partition_count = self.get_stream_summary(key).await?.partitions.len();
        u16::try_from(partition)
            .ok()
            .filter(|&it| usize::from(it) < partition_count)
            .ok_or(OperationError::PartitionOutOfRange { partition_count })
    }

    /// Applies `changes`, if there are any, and returns all of the stream's settings.
    pub async fn update_stream_settings(
        &self,
        key: Key,
        changes: Vec<StreamSetting>,
    ) -> Result<Vec<StreamSetting>> {
        changes.iter().try_for_each(validate_stream_setting)?;
        let build_command =
            |changes| Command::Stream { key: key.clone(), op: StreamOp::Settings(changes) };
        match apply_and_read_settings(self, build_command, changes).await? {
            Reply::StreamSettings(settings) => Ok(settings),
            _ => Err(OperationError::UnexpectedReply),
        }
    }

    /// Returns the statistics of each database, indexed by its number.
    pub async fn list_databases(&self) -> Result<Vec<Database>> {
        match run_command(self, Command::Databases).await?.reply {
            Reply::Databases(databases) => Ok(databases),
            _ => Err(OperationError::UnexpectedReply),
        }
    }
}

/// Operations on consumer groups.
impl Router {
    /// Creates `group`, and the stream if necessary. The group starts after the ID `after`, or
    /// else at the end of the stream.
    pub async fn create_group(&self, key: Key, group: Bytes, after: Option<EntryId>) -> Result<()> {
        let position = after.map_or(Position::End, Position::Id);
        let op = GroupOp::Create { position, entries_read: None, create_stream: true };
        run_group_op(self, key, group, op).await.map(drop)
    }

    /// Removes `ids` from the group's pending list. Returns how many of them were pending.
    pub async fn acknowledge(&self, key: Key, group: Bytes, ids: IdSet) -> Result<u64> {
        extract_integer(run_group_op(self, key, group, GroupOp::Ack(ids)).await?)
    }

    /// Releases the pending `ids` for redelivery, as `XNACK FAIL` does.
    pub async fn nack(&self, key: Key, group: Bytes, ids: Vec<EntryId>) -> Result<()> {
        let nack = Nack { mode: NackMode::Fail, ids, delivery_count: None, force: false };
        run_group_op(self, key, group, GroupOp::Nack(Box::new(nack))).await.map(drop)
    }

    /// Lists the oldest `count` pending entries of `consumer`, or else of the whole group.
    pub async fn list_pending(
        &self,
        key: Key,
        group: Bytes,
        consumer: Option<Bytes>,
        count: usize,
    ) -> Result<Vec<PendingRun>> {
        let (low, high) = (EntryId::MIN, EntryId::MAX);
        let range = PendingRange { low, high, count: count as u64, min_idle_ms: 0, consumer };
        match run_group_op(self, key, group, GroupOp::Pending(Box::new(range))).await? {
            Reply::Pending(runs) => Ok(runs),
            _ => Err(OperationError::UnexpectedReply),
        }
    }

    pub async fn list_consumers(&self, key: Key, group: Bytes) -> Result<Vec<ConsumerInfo>> {
        match run_group_op(self, key, group, GroupOp::Consumers).await? {
            Reply::Consumers(consumers) => Ok(consumers),
            _ => Err(OperationError::UnexpectedReply),
        }
    }

    /// Applies `changes`, if there are any, and returns all of the group's settings.
    pub async fn update_group_settings(
        &self,
        key: Key,
        group: Bytes,
        changes: Vec<GroupSetting>,
    ) -> Result<Vec<GroupSetting>> {
        changes.iter().try_for_each(validate_group_setting)?;
        let build_command =
            |changes| Command::Policy { key: key.clone(), group: group.clone(), changes };
        match apply_and_read_settings(self, build_command, changes).await? {
            Reply::Policy(settings) => Ok(settings),
            _ => Err(OperationError::UnexpectedReply),
        }
    }
}

async fn run_command(router: &Router, command: Command) -> Result<Response> {
    Ok(router.create_client().run_request(Request::Command(command)).await?)
}

async fn run_group_op(router: &Router, key: Key, group: Bytes, op: GroupOp) -> Result<Reply> {
    Ok(run_command(router, Command::Group { key, group, op }).await?.reply)
}

fn extract_integer(reply: Reply) -> Result<u64> {
    match reply {
        Reply::Integer(value) => Ok(value.cast_unsigned()),
        _ => Err(OperationError::UnexpectedReply),
    }
}

async fn submit_batches(client: &mut Client, batches: Vec<Append>) -> Result<Vec<Result<IdRun>>> {
    let entry_counts: Vec<u32> = batches.iter().map(|batch| batch.entries.entry_count()).collect();
    let requests = batches.into_iter().map(Request::Append).collect();
    // A transaction makes the append all-or-nothing if the stream is nearly full. A single entry
    // does not need one, and can share its order record with entries from other callers.
    let results = match entry_counts[..] {
        [1] => client.run_pipeline(requests).await,
        _ => (client.run_transaction(Vec::new(), requests).await?)
            .ok_or(OperationError::UnexpectedReply)?,
    };
    let id_runs =
        results.into_iter().zip(entry_counts).map(|(result, expected_count)| match result?.reply {
            Reply::Added { first, count } if count == expected_count => {
                Ok(IdRun { first, count: count.into() })
            }
            Reply::Added { .. } => Err(OperationError::PartialAppend),
            _ => Err(OperationError::UnexpectedReply),
        });
    Ok(id_runs.collect())
}

async fn read_range_page(
    router: &Router,
    key: Key,
    (low, high): (EntryId, EntryId),
    requested_count: usize,
    descending: bool,
) -> Result<RangePage> {
    // The extra entry shows whether the range continues after the page.
    let op = StreamOp::Range { low, high, count: Some(requested_count as u64 + 1), descending };
    let request = Request::Command(Command::Stream { key, op });
    match router.create_client().with_chunked_reads().run_request(request).await? {
        Response { reply: Reply::Entries { count, .. }, entries, .. } => {
            Ok(RangePage { entries, requested_count, found_count: count })
        }
        _ => Err(OperationError::UnexpectedReply),
    }
}

/// A settings command replies with the current settings only if it has no changes.
async fn apply_and_read_settings<S>(
    router: &Router,
    build_command: impl Fn(Vec<S>) -> Command,
    changes: Vec<S>,
) -> Result<Reply> {
    let has_changes = !changes.is_empty();
    if has_changes {
        run_command(router, build_command(changes)).await?;
    }
    match run_command(router, build_command(Vec::new())).await {
        Ok(response) => Ok(response.reply),
        Err(_) if has_changes => Err(OperationError::ReadBackFailed),
        Err(error) => Err(error),
    }
}

fn validate_stream_setting(setting: &StreamSetting) -> Result<()> {
    match *setting {
        StreamSetting::Partitions(Some(count)) if count > MAX_PARTITIONS => {
            Err(build_limit_error("partitions", MAX_PARTITIONS.into()))
        }
        StreamSetting::MaxAgeMs(value) | StreamSetting::MaxBytes(value) => check_i64_range(value),
        StreamSetting::Partitions(_)
        | StreamSetting::PartitionBy(_)
        | StreamSetting::KeepUnread(_) => Ok(()),
    }
}

fn validate_group_setting(setting: &GroupSetting) -> Result<()> {
    match *setting {
        GroupSetting::AckTimeoutMs(value)
        | GroupSetting::MaxDeliveries(value)
        | GroupSetting::ConsumerExpiryMs(value) => check_i64_range(value),
        GroupSetting::Ordered(_) | GroupSetting::DeadLetter(_) => Ok(()),
    }
}

/// Rejects a `value` above `i64::MAX`, because home shards use Redis's signed integer arithmetic.
fn check_i64_range(value: Option<u64>) -> Result<()> {
    match value.is_none_or(|value| i64::try_from(value).is_ok()) {
        true => Ok(()),
        false => Err(build_limit_error("a setting", i64::MAX.cast_unsigned())),
    }
}

fn build_limit_error(parameter: &str, limit: u64) -> OperationError {
    OperationError::InvalidArgument(format!("{parameter} must be at most {limit}"))
}
