//! The execution context of a command.

mod dry_run;
mod generations;
mod notifications;
mod volatile;

use braid_protocol::{CommandError, Key, LeaderContext, Limits, LogIndex};

pub(crate) use dry_run::execute_dry_run;
pub(crate) use generations::Generations;
pub use notifications::ChangeNotifications;
pub(crate) use volatile::VolatileState;

use crate::StoreError;
use crate::store::DecodedStore;

pub(crate) struct Context<'a> {
    pub store: &'a mut dyn DecodedStore,
    /// A copy of the row in `store`.
    pub generations: Generations,
    pub leader_context: LeaderContext,
    /// The index of the log entry being applied or, in a query, of the last applied entry.
    pub index: LogIndex,
    /// The partition count for a stream that the command creates.
    pub default_partitions: Option<u16>,
    pub default_limits: Limits,
    pub notifications: &'a mut ChangeNotifications,
    /// Set only in a query, because this state is not replicated.
    pub volatile: Option<&'a mut VolatileState>,
}

impl Context<'_> {
    /// Records a change notification for the readers that are blocked on `key`.
    pub fn notify_readers(&mut self, key: &Key) {
        let digest = key.digest();
        if let ChangeNotifications::Keys(keys) = self.notifications
            && keys.last() != Some(&digest)
        {
            keys.push(digest);
        }
    }
}

/// An error that ends a command: a rejection or a store failure.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ExecutionError {
    #[error(transparent)]
    Rejected(#[from] CommandError),
    #[error(transparent)]
    Store(#[from] StoreError),
}
