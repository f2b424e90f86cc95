//! The watched keys and the initial step of a shard request.

use braid_protocol::{CommandAccess, ShardRequest, Step, TransactionStep, WatchedKey};

/// The parts of a shard request that precede its commands.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct RequestPreamble {
    pub watched_keys: Vec<WatchedKey>,
    /// A step that runs before the commands, and has no result.
    pub initial_step: Option<Step>,
}

impl From<TransactionStep> for RequestPreamble {
    fn from(step: TransactionStep) -> Self {
        Self { watched_keys: Vec::new(), initial_step: Some(Step::Transaction(step)) }
    }
}

impl RequestPreamble {
    pub fn into_shard_request(
        self,
        batch_count: u32,
        steps: impl Iterator<Item = Step>,
    ) -> ShardRequest {
        ShardRequest {
            batch_count,
            watched_keys: self.watched_keys,
            steps: self.initial_step.into_iter().chain(steps).collect(),
        }
    }

    pub(super) fn access(&self) -> CommandAccess {
        match self.initial_step {
            None | Some(Step::Multi | Step::Transaction(TransactionStep::Prepare(_))) => {
                CommandAccess::Read
            }
            Some(_) => CommandAccess::Write,
        }
    }
}
