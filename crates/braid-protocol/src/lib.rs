//! The types that routers, shards and front ends exchange: IDs, keys, batches, commands, replies
//! and errors.

mod batch;
pub mod command;
mod compaction;
mod error;
mod extent;
mod extra;
mod glob;
mod id;
mod key;
mod layout;
mod leader_context;
mod permission;
mod proposal;
pub mod reply;
mod settings;
mod value_transfer;
mod version;

pub use batch::{Batch, BatchBuilder, CorruptBatch, Fields};
pub use command::{
    Command, CommandAccess, CommandKeys, CommandProperties, CrossShardPlan, DiskUsage, ReplySize,
};
pub use compaction::{Compaction, CompactionTask};
pub use error::{CommandError, ErrorCode};
pub use extent::{BatchSlice, EntryPlacement, Extent, KeyHashes};
pub use extra::Extra;
pub use glob::matches_glob;
pub use id::{
    BatchName, EntryId, IdSyntax, LogIndex, NodeId, ParseIdError, SessionId, ShardId,
    TransactionId, parse_redis_unsigned,
};
pub use key::{DATABASE_COUNT, Key, KeyDigest, SLOT_COUNT, compute_scan_position};
pub use layout::{Layout, Limits, MAX_PARTITIONS};
pub use leader_context::{LeaderContext, RuleVersion};
pub use permission::Permission;
pub use proposal::{
    Action, BatchRef, Fence, LockSet, OrderRecord, OrphanedTransaction, Proposal, ProposalOutcome,
    Query, QueryResult, RequestOutcome, SessionRequest, ShardRequest, Step, TransactionStatus,
    TransactionStep, WatchedKey,
};
pub use reply::{Output, Reply};
pub use version::ClusterVersion;
