//! The storage and wire format of a log entry: a head, and batches that are shared without copying.
//!
//! ```text
//! head = postcard(log ID, kind)  action
//! ```
//!
//! The action stays encoded from the router that created it until it is applied.

use std::{fmt, io};

use braid_protocol::{Action, Batch, LeaderContext};
use bytes::Bytes;
use openraft::EntryPayload;
use openraft::type_config::alias;
use serde::{Deserialize, Serialize};

use super::raft_types::{Entry, LogId, TypeConfig};
use crate::encoding::{decode_value, encode_value, encode_with_capacity};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct EntryData {
    pub leader_context: LeaderContext,
    pub action: Bytes,
    pub batches: Vec<Batch>,
    /// The encoded head that this was decoded from. Avoids re-encoding it for each follower.
    encoded_head: Option<Bytes>,
}

impl EntryData {
    pub fn new(leader_context: LeaderContext, action: Bytes, batches: Vec<Batch>) -> Self {
        Self { leader_context, action, batches, encoded_head: None }
    }

    /// Strips the data that a full shard rejects, so that it is not written to the log.
    pub fn drop_added_data(&mut self) {
        self.batches.clear();
        if let Ok(mut action) = decode_value::<Action>(&self.action) {
            braid_state_machine::drop_added_data(&mut action);
            self.action = encode_value(&action);
        }
    }
}

impl fmt::Display for EntryData {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "an action with {} batches", self.batches.len())
    }
}

#[derive(Serialize, Deserialize)]
enum EntryKind {
    Blank,
    Action(LeaderContext),
    Membership(alias::MembershipOf<TypeConfig>),
}

pub(crate) fn encode_entry(entry: Entry) -> braid_storage::Entry {
    let index = entry.log_id.index;
    let (kind, action, batches) = match entry.payload {
        EntryPayload::Normal(EntryData { encoded_head: Some(data), batches, .. }) => {
            return braid_storage::Entry { index, data, batches };
        }
        EntryPayload::Normal(data) => {
            (EntryKind::Action(data.leader_context), data.action, data.batches)
        }
        EntryPayload::Blank => (EntryKind::Blank, Bytes::new(), Vec::new()),
        EntryPayload::Membership(membership) => {
            (EntryKind::Membership(membership), Bytes::new(), Vec::new())
        }
    };
    let mut head = encode_with_capacity(&(entry.log_id, kind), action.len());
    head.extend_from_slice(&action);
    braid_storage::Entry { index, data: head.into(), batches }
}

pub(crate) fn decode_entry(head: Bytes, batches: Vec<Batch>) -> io::Result<Entry> {
    let ((log_id, kind), action): ((LogId, EntryKind), _) =
        postcard::take_from_bytes(&head).map_err(io::Error::other)?;
    let payload = match kind {
        EntryKind::Blank => EntryPayload::Blank,
        EntryKind::Membership(membership) => EntryPayload::Membership(membership),
        EntryKind::Action(leader_context) => {
            let action = head.slice_ref(action);
            EntryPayload::Normal(EntryData {
                leader_context,
                action,
                batches,
                encoded_head: Some(head),
            })
        }
    };
    Ok(Entry { log_id, payload })
}

/// Whether applying the shard log entry encoded in `head` adds data.
pub(super) fn entry_has_added_data(head: &Bytes) -> bool {
    let Ok(((_, EntryKind::Action(leader_context)), action)) =
        postcard::take_from_bytes::<(LogId, EntryKind)>(head)
    else {
        return false;
    };
    !leader_context.is_disk_full
        && decode_value::<Action>(action)
            .is_ok_and(|action| braid_state_machine::has_data_adding_request(&action))
}

/// Parses batches received from the network. Returns `None` if a checksum is invalid.
pub(crate) fn parse_batches(parts: impl Iterator<Item = Bytes>) -> Option<Vec<Batch>> {
    parts.map(|part| Batch::try_from(part).ok()).collect()
}
