//! Defines a history: the clients' calls and replies, and the cluster's state after recovery.

use std::time::Duration;

use braid_protocol::{EntryId, NodeId, ShardId};

use crate::queues::QueueCall;
use crate::{Failure, Outcome, Tag};

/// Times are relative to the start of the run, on one clock that is independent of the nodes.
#[derive(Clone, Debug, Default)]
pub struct History {
    /// The calls of each connection are in send order. Other calls may be in any order.
    pub calls: Vec<Call>,
    /// Indexed by stream. Every stream starts empty, with one consumer group at ID 0.
    pub final_states: Vec<FinalState>,
    /// The calls of the queue workload, if it ran, in any order. It uses separate keys.
    pub queue_calls: Vec<QueueCall>,
    pub allowed_outages: Vec<AllowedOutage>,
    pub replicas: Vec<Replica>,
}

/// One command and its reply.
#[derive(Clone, Debug)]
pub struct Call {
    /// A client gets a new ID when it reconnects.
    pub connection_id: u32,
    pub node: NodeId,
    pub stream_index: usize,
    pub sent_at: Duration,
    /// When the reply arrived, or the connection closed.
    pub completed_at: Duration,
    pub action: Action,
}

#[derive(Clone, Debug)]
pub enum Action {
    /// `XADD *`. A tag may be resent only with `IDMP`, or after a rejection.
    Add { tag: Tag, outcome: Outcome<EntryId> },
    /// `XREAD` or `XRANGE`: at most `count` entries above `after`.
    Read { after: EntryId, count: usize, outcome: Outcome<Vec<Entry>> },
    /// `XLEN`.
    Length { outcome: Outcome<u64> },
    /// `XTRIM MINID`, without `~`.
    Trim { min_id: EntryId, outcome: Outcome<()> },
    /// `XREADGROUP` with `>`.
    Deliver { consumer: u32, count: usize, outcome: Outcome<Vec<Entry>> },
    /// `XCLAIM` or `XAUTOCLAIM`.
    Claim { consumer: u32, outcome: Outcome<Vec<Entry>> },
    /// `XACK`, pipelined after `preceding_writes`, which may be to any stream.
    Ack { ids: Vec<EntryId>, preceding_writes: Vec<Tag>, outcome: Outcome<u64> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub id: EntryId,
    /// `None` if the payload is not a valid tagged payload.
    pub tag: Option<Tag>,
}

/// The state of a stream and its group after recovery, when no call can still take effect.
#[derive(Clone, Debug, Default)]
pub struct FinalState {
    pub entries: Vec<Entry>,
    pub last_delivered: EntryId,
    /// Each pending entry, with its consumer.
    pub pending: Vec<(EntryId, u32)>,
}

/// An interval in which calls may fail: a node was down or partitioned, or a shard had no majority.
#[derive(Clone, Debug)]
pub struct AllowedOutage {
    /// The node whose clients may fail. `None` means all nodes.
    pub node: Option<NodeId>,
    pub start: Duration,
    pub end: Duration,
}

/// One replica's state after recovery.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Replica {
    pub shard: ShardId,
    pub node: NodeId,
    pub applied_index: u64,
    pub digest: String,
}

impl Action {
    pub fn failure(&self) -> Option<&Failure> {
        match self {
            Self::Add { outcome, .. } => outcome.as_ref().err(),
            Self::Trim { outcome, .. } => outcome.as_ref().err(),
            Self::Length { outcome } | Self::Ack { outcome, .. } => outcome.as_ref().err(),
            Self::Read { outcome, .. }
            | Self::Deliver { outcome, .. }
            | Self::Claim { outcome, .. } => outcome.as_ref().err(),
        }
    }

    pub fn is_rejected(&self) -> bool {
        matches!(self.failure(), Some(Failure::Rejected(_)))
    }

    /// The entries in the reply.
    pub fn entries(&self) -> &[Entry] {
        match self {
            Self::Read { outcome: Ok(entries), .. }
            | Self::Deliver { outcome: Ok(entries), .. }
            | Self::Claim { outcome: Ok(entries), .. } => entries,
            _ => &[],
        }
    }

    pub fn command_name(&self) -> &'static str {
        match self {
            Self::Add { .. } => "XADD",
            Self::Read { .. } => "XREAD",
            Self::Length { .. } => "XLEN",
            Self::Trim { .. } => "XTRIM",
            Self::Deliver { .. } => "XREADGROUP",
            Self::Claim { .. } => "XAUTOCLAIM",
            Self::Ack { .. } => "XACK",
        }
    }
}

impl Failure {
    pub fn message(&self) -> &str {
        let (Self::Rejected(message) | Self::Unknown(message)) = self;
        message
    }
}

impl std::fmt::Display for Call {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { stream_index, node, sent_at, completed_at, .. } = self;
        let (name, start_seconds, end_seconds) =
            (self.action.command_name(), sent_at.as_secs_f64(), completed_at.as_secs_f64());
        write!(
            f,
            "{name} on stream {stream_index} through node {node} ({start_seconds:.4} to {end_seconds:.4} s)"
        )
    }
}
