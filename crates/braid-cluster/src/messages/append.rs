//! The wire format of an append request and its reply.

use bytes::Bytes;
use openraft::raft::{AppendEntriesRequest, AppendError, AppendResult, ConflictHint};
use serde::{Deserialize, Serialize};

use super::entry::{decode_entry, encode_entry, entry_has_added_data, parse_batches};
use super::raft_types::{LogId, TypeConfig, Vote};

/// The header of an append request. Each entry's head and batches follow as message parts.
#[derive(Serialize, Deserialize)]
pub(crate) struct AppendHeader {
    pub vote: Vote,
    prev_log_id: Option<LogId>,
    leader_commit: Option<LogId>,
    /// The number of batches in each entry.
    batch_counts: Vec<u32>,
    /// The shard rejects new batches, so the follower's backlog has stopped growing.
    pub is_shard_full: bool,
}

impl AppendHeader {
    /// Splits `request` into the header and the parts that follow it.
    pub fn new(
        request: AppendEntriesRequest<TypeConfig>,
        is_shard_full: bool,
    ) -> (Self, Vec<Bytes>) {
        let (mut batch_counts, mut parts) = (Vec::with_capacity(request.entries.len()), Vec::new());
        for entry in request.entries.into_iter().map(encode_entry) {
            batch_counts.push(entry.batches.len() as u32);
            parts.push(entry.data);
            parts.extend(entry.batches.into_iter().map(Bytes::from));
        }
        let (vote, prev_log_id, leader_commit) =
            (request.vote, request.prev_log_id, request.leader_commit);
        (Self { vote, prev_log_id, leader_commit, batch_counts, is_shard_full }, parts)
    }

    pub fn has_entries(&self) -> bool {
        !self.batch_counts.is_empty()
    }

    /// Valid only for a shard's group. If there are no batches, each of `parts` is an entry head.
    pub fn has_added_data(&self, parts: &[Bytes]) -> bool {
        self.batch_counts.iter().any(|&batch_count| batch_count > 0)
            || parts.iter().any(entry_has_added_data)
    }

    pub fn into_request(
        self,
        mut parts: impl Iterator<Item = Bytes>,
    ) -> Option<AppendEntriesRequest<TypeConfig>> {
        let entries = self.batch_counts.iter().map(|&batch_count| {
            let head = parts.next()?;
            let batches = parse_batches(parts.by_ref().take(batch_count as usize))?;
            (batches.len() == batch_count as usize).then(|| decode_entry(head, batches).ok())?
        });
        Some(AppendEntriesRequest {
            entries: entries.collect::<Option<_>>()?,
            vote: self.vote,
            prev_log_id: self.prev_log_id,
            leader_commit: self.leader_commit,
        })
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) enum AppendReply {
    Matched(Option<LogId>),
    Conflict(LogId, Option<Vec<LogId>>),
    HigherVote(Vote),
}

impl From<AppendResult<TypeConfig>> for AppendReply {
    fn from(result: AppendResult<TypeConfig>) -> Self {
        match result {
            Ok(last_log_id) => Self::Matched(last_log_id),
            Err(AppendError::Conflict { log_id, hint }) => {
                Self::Conflict(log_id, hint.map(|hint| hint.log_ids))
            }
            Err(AppendError::HigherVote(vote)) => Self::HigherVote(vote),
        }
    }
}

impl From<AppendReply> for AppendResult<TypeConfig> {
    fn from(reply: AppendReply) -> Self {
        match reply {
            AppendReply::Matched(last_log_id) => Ok(last_log_id),
            AppendReply::Conflict(log_id, hint) => {
                Err(AppendError::Conflict { log_id, hint: hint.map(ConflictHint::new) })
            }
            AppendReply::HigherVote(vote) => Err(AppendError::HigherVote(vote)),
        }
    }
}
