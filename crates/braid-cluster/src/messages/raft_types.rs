//! The openraft type configuration, and aliases for the types that derive from it.

use std::collections::BTreeSet;

use braid_protocol::ProposalOutcome;
use openraft::raft::responder::Responder;
use openraft::type_config::alias;

use super::entry::EntryData;
use crate::identity::RaftId;

openraft::declare_raft_types!(
    pub(crate) TypeConfig:
        D = EntryData,
        R = ProposalOutcome,
        NodeId = RaftId,
        Node = openraft::EmptyNode,
        Responder<T> = Callback<T>,
);

pub(crate) type Vote = alias::VoteOf<TypeConfig>;
pub(crate) type LeaderId = alias::LeaderIdOf<TypeConfig>;
pub(crate) type Voters = BTreeSet<RaftId>;
pub(crate) type LogId = alias::LogIdOf<TypeConfig>;
pub(crate) type Entry = alias::EntryOf<TypeConfig>;
pub(crate) type SnapshotMeta = alias::SnapshotMetaOf<TypeConfig>;

/// Receives a proposal's result on the apply path, so that no task has to wait for it.
pub(crate) struct Callback<T>(pub Box<dyn FnOnce(T) + Send>);

impl<T: Send + 'static> Responder<TypeConfig, T> for Callback<T> {
    fn on_complete(self, result: T) {
        (self.0)(result);
    }
}
