//! The requests that front ends send to the router.

use std::time::Duration;

use braid_protocol::command::AddOptions;
use braid_protocol::{BatchBuilder, Command, CommandAccess, Key};

/// One or more `XADD`s of one connection, with the same key and options.
#[derive(Clone, Debug)]
pub struct Append {
    pub key: Key,
    pub options: AddOptions,
    pub entries: BatchBuilder,
}

impl Append {
    /// Whether the connection's next `XADD` can be merged into this append.
    pub fn can_merge(&self, db: u8, name: &[u8], options: &AddOptions) -> bool {
        (self.key.db, &self.key.name[..], &self.options) == (db, name, options)
            && options.can_coalesce()
            && !self.entries.is_full()
    }
}

#[derive(Clone, Debug)]
pub enum Request {
    Append(Append),
    Command(Command),
}

impl Request {
    /// Returns no keys for a command that runs at every home shard.
    pub(crate) fn keys(&self) -> Vec<&Key> {
        match self {
            Self::Append(append) => vec![&append.key],
            Self::Command(command) => command.properties().keys.iter().collect(),
        }
    }

    pub(crate) fn into_command(self) -> Option<Command> {
        match self {
            Self::Append(_) => None,
            Self::Command(command) => Some(command),
        }
    }

    pub(crate) fn can_change_layout(&self) -> bool {
        matches!(self, Self::Command(command) if command.can_change_layout())
    }

    pub fn access(&self) -> CommandAccess {
        match self {
            Self::Append(_) => CommandAccess::Write,
            Self::Command(command) => command.properties().access,
        }
    }
}

/// How long a blocking read waits for data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockTimeout {
    For(Duration),
    Forever,
}
