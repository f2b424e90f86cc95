//! The proposals and queries that a router sends to a shard, and their results.

use serde::{Deserialize, Serialize};

use crate::command::{AddOptions, DeadLetterRoute, TransferRow};
use crate::{
    Batch, BatchName, Command, CommandError, Compaction, CompactionTask, EntryPlacement, Extra,
    Key, KeyDigest, Layout, Limits, LogIndex, Output, SessionId, ShardId, TransactionId,
};

/// One entry of a shard's log.
#[derive(Clone, Debug, PartialEq)]
pub struct Proposal {
    pub action: Action,
    /// Stored separately from `action`, so that they are never copied or re-encoded.
    pub batches: Vec<Batch>,
}

impl From<Action> for Proposal {
    fn from(action: Action) -> Self {
        Self { action, batches: Vec::new() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Action {
    OpenSession,
    SessionRequest(SessionRequest),
    /// At a home shard: advances a shard's fence, and returns the unreferenced batches below it.
    Fence(Fence),
    /// At the batches' shard: deletes the `garbage` that `home` returned for the fence `below`.
    Free {
        home: ShardId,
        below: LogIndex,
        garbage: Vec<BatchName>,
    },
    /// At a home shard: `Free` is committed, so removes the rows of these batches.
    Freed(Vec<BatchName>),
    /// Runs time-driven work: expires sessions, leases and keys, and enforces stream limits and
    /// group policies.
    Tick,
    /// Has no effect. Each replica hashes the range of its state that starts at this cursor.
    Digest(bytes::Bytes),
    /// Replaces references to shared batches with references to the proposal's batches.
    Compact(Vec<Compaction>),
    /// Deletes a bounded number of the rows that deletions, trims and flushes made unreachable.
    Reclaim,
}

/// The requests that one router sends to one shard in a single proposal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SessionRequest {
    pub session: SessionId,
    /// The sequence number, from 0. Proposals are applied in sequence order, exactly once.
    pub seq: u64,
    /// The router has received the results of all sequence numbers below this.
    pub received_below: u64,
    /// The partition count of streams that these requests create, if the router configures one.
    pub default_partitions: Option<u16>,
    pub requests: Vec<ShardRequest>,
    /// The limits of streams that these requests create. No field may be encoded after this one.
    pub default_limits: Extra<Limits>,
}

/// Steps that run atomically: in order and without interleaving, or not at all.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ShardRequest {
    /// The number of the proposal's batches that it owns. They follow those of earlier requests.
    pub batch_count: u32,
    pub watched_keys: Vec<WatchedKey>,
    pub steps: Vec<Step>,
}

impl ShardRequest {
    pub fn lock_ticket(&self) -> Option<u64> {
        if let Some(Step::Ticket(ticket)) = self.steps.last() { Some(*ticket) } else { None }
    }

    /// Returns the encoded size in the log, excluding batches.
    pub fn size_bytes(&self) -> usize {
        postcard::serialized_size(self).unwrap_or(0)
    }
}

/// Implements `WATCH`: the request is rejected if `key` was modified after `since`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WatchedKey {
    pub key: Key,
    pub since: LogIndex,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Step {
    /// Phase 1 of an append: stores the request's batches for `home`, invisible to readers.
    Stage {
        home: ShardId,
    },
    /// Phase 2 of an append: assigns IDs to the entries, which makes them visible.
    Order(OrderRecord),
    Run(Command),
    /// Starts a `MULTI` block, and has no result. If a stream is full, none of the block runs.
    Multi,
    /// The first step of a request. It determines how the other steps run, and has no result.
    Transaction(TransactionStep),
    /// The last step of a request that is retried after a lock conflict. It has no result.
    Ticket(u64),
}

/// The keys that a transaction locks at one home shard. `None` locks the whole shard.
pub type LockSet = Option<Vec<Key>>;

/// A transaction locks its shards in ascending order, prepares its steps, and commits at the first
/// shard, its coordinator.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum TransactionStep {
    /// At the coordinator: locks `keys`, prepares, and returns [`RequestOutcome::Begun`].
    Begin { keys: LockSet, participants: Vec<ShardId> },
    /// At a participant: locks `keys` and prepares.
    Join { id: TransactionId, keys: LockSet },
    /// Stores the request's steps until commit, and returns the results that they will have.
    Prepare(TransactionId),
    /// Adds `rows` to an object that no key references yet, and returns that object's number.
    Import { id: TransactionId, object_number: Option<u64>, rows: Vec<TransferRow<BatchRef>> },
    /// At the coordinator: renews the lock lease.
    Renew(TransactionId),
    /// At the coordinator: commits. Runs the steps prepared there, then the request's steps.
    Commit(TransactionId),
    /// Applies or discards the prepared steps, and releases the locks. It is idempotent.
    Finish { id: TransactionId, commit: bool },
    /// At the coordinator: deletes the commit record, after every participant has finished.
    Forget(TransactionId),
}

/// A transaction that its router appears to have abandoned.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum OrphanedTransaction {
    /// It holds locks at this shard. Its coordinator has its [`TransactionStatus`].
    Locks(TransactionId),
    /// It was committed at this shard, and these participants may not have finished.
    Decision(TransactionId, Vec<ShardId>),
    /// This shard coordinates it, and its router has not renewed the lock lease in time.
    ExpiredLease(TransactionId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TransactionStatus {
    Open,
    Committed,
    /// Also returned after every shard has finished and the commit record was deleted.
    Aborted,
}

/// Appends the entries at `placement` to the stream at `key`, which fixes their order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OrderRecord {
    pub key: Key,
    pub options: AddOptions,
    /// The layout that the router used to partition the entries.
    pub layout: Layout,
    pub placement: EntryPlacement<BatchRef>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BatchRef {
    /// An index into the request's own batches, so that both append phases share one proposal.
    Inline(u32),
    Staged(BatchName),
    /// Like `Inline`, for a batch that holds entries of several streams.
    Shared(u32),
}

/// Makes the home shard reject order records that reference batches of `shard` below `below`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fence {
    pub shard: ShardId,
    pub below: LogIndex,
    /// The batches staged for this home shard that no earlier fence covered.
    pub staged: Vec<BatchName>,
}

/// The result of a proposal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ProposalOutcome {
    Done,
    Opened(SessionId),
    /// The log index at which the requests ran, and one outcome per request.
    Executed(LogIndex, Vec<RequestOutcome>),
    /// An earlier sequence number has not been applied. No request ran.
    OutOfSequence,
    /// No request ran in this attempt. The outcome of any earlier attempt is unknown.
    SessionExpired,
    Garbage(Vec<BatchName>),
}

/// The outcome of one [`ShardRequest`]. Only `Executed`, `Staged` and `Begun` have any effect.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum RequestOutcome {
    /// One result for each step that is an order record or a command.
    Executed(Vec<Result<Output, CommandError>>),
    /// The name of the request's first batch. The others have consecutive ordinals.
    Staged(BatchName),
    WatchedKeyModified,
    /// A batch is below its shard's fence, and must be staged again.
    Fenced,
    /// The entries were partitioned by stale layouts. These are the streams' current layouts.
    StaleLayouts(Vec<(KeyDigest, Layout)>),
    DiskFull,
    /// For a query: the request would write, so it must be proposed to the log.
    NeedsLog,
    /// A transaction has locked this key or, if `None`, the conflict is shard-wide. The ticket
    /// preserves the request's position in the lock queue when it is retried.
    Locked(Option<Key>, Option<u64>),
    /// Like `Executed`, for the request that began this transaction.
    Begun(TransactionId, Vec<Result<Output, CommandError>>),
    /// The request's transaction no longer holds its locks.
    Aborted,
    /// Atomic steps were rejected because a stream is at `MAX-BYTES`.
    Full(CommandError),
}

/// A read-only request to a shard's leader.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Query {
    Requests(Vec<ShardRequest>),
    /// At the batches' shard: the fence that `home` should commit next.
    NextFence {
        home: ShardId,
    },
    /// At a home shard: whether the given shard has garbage whose grace period has elapsed.
    HasGarbage(ShardId),
    /// Whether an [`Action::Tick`] would write.
    NeedsTick,
    OrphanedTransactions,
    /// At a transaction's coordinator: the status of that transaction.
    TransactionStatus(TransactionId),
    /// The consumer groups that have dead letters to move.
    DeadLetterRoutes,
    /// The streams whose entries in shared batches are due to be copied.
    CompactionTasks,
    /// The number of queued reclamation tasks, which saturates. It is 0 if an [`Action::Reclaim`]
    /// would not write.
    ReclamationBacklog,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum QueryResult {
    /// One outcome per request, as of this log index.
    Requests(LogIndex, Vec<RequestOutcome>),
    Fence(Fence),
    Flag(bool),
    OrphanedTransactions(Vec<OrphanedTransaction>),
    TransactionStatus(TransactionStatus),
    DeadLetterRoutes(Vec<DeadLetterRoute>),
    CompactionTasks(Vec<CompactionTask>),
    ReclamationBacklog(u32),
}
