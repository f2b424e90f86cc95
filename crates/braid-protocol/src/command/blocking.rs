//! The metadata that a router needs for a blocking command: its keys and its wait queue.

use bytes::Bytes;

use super::{Command, Move, Pop, Read, ReadFrom, ValueType};
use crate::reply::StreamReadResult;
use crate::{Key, Reply};

/// Identifies a FIFO queue of blocked commands that compete for the same items.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WaitQueueKey {
    Group(Bytes),
    List,
    SortedSet,
}

/// The wait queue of a blocked command, and how the command waits in it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WaitPosition {
    pub queue_key: WaitQueueKey,
    /// The command may return entries even if the preceding waiter's read was empty.
    pub can_claim: bool,
}

/// A command that can wait for data.
#[derive(Clone, Copy, Debug)]
pub enum BlockingCommand<'a> {
    Read(&'a Read),
    Pop(&'a Pop),
    Move(&'a Move),
}

impl Command {
    /// Returns the keys whose modification wakes this command while it is blocked.
    pub fn get_awaited_keys(&self) -> Vec<&Key> {
        let properties = self.properties();
        match properties.blocking {
            Some(BlockingCommand::Move(list_move)) => vec![&list_move.from],
            Some(BlockingCommand::Read(_) | BlockingCommand::Pop(_)) | None => {
                properties.keys.iter().collect()
            }
        }
    }

    /// Prepares a command that got `empty_reply` for its retry on wakeup: resolves `$` to an ID.
    pub fn prepare_retry(&mut self, empty_reply: &Reply) {
        match self {
            Self::Pop(pop) => pop.has_blocked = true,
            Self::Move(list_move) => list_move.has_blocked = true,
            Self::Read(read) => {
                let Reply::Streams(streams) = empty_reply else { return };
                read.has_blocked = true;
                for (source, stream) in read.sources.iter_mut().zip(streams) {
                    if let (ReadFrom::End, StreamReadResult::Empty { after, .. }) =
                        (source.from, &stream.result)
                    {
                        source.from = ReadFrom::After(*after);
                    }
                }
            }
            Self::Partitions { .. }
            | Self::Stream { .. }
            | Self::Group { .. }
            | Self::Key { .. }
            | Self::Delete(_)
            | Self::Exists(_)
            | Self::Rename(_)
            | Self::Copy(_)
            | Self::Scan(_)
            | Self::Keys { .. }
            | Self::DbSize { .. }
            | Self::Databases
            | Self::Flush { .. }
            | Self::ConfigGet(_)
            | Self::ConfigSet(_)
            | Self::Check { .. }
            | Self::List { .. }
            | Self::Sorted { .. }
            | Self::StoreRange { .. }
            | Self::Policy { .. }
            | Self::PopDeadLetters { .. }
            | Self::Export { .. }
            | Self::Install { .. }
            | Self::Multi { .. } => {}
            #[cfg(feature = "next-version")]
            Self::Touch { .. } => {}
        }
    }

    pub fn get_wait_position(&self) -> Option<WaitPosition> {
        let (queue_key, can_claim) = match self.properties().blocking? {
            BlockingCommand::Read(read) => {
                let reader = read.reader.as_ref()?;
                (WaitQueueKey::Group(reader.group.clone()), reader.claim_idle_ms.is_some())
            }
            BlockingCommand::Pop(pop) if pop.value_type == ValueType::SortedSet => {
                (WaitQueueKey::SortedSet, false)
            }
            BlockingCommand::Pop(_) | BlockingCommand::Move(_) => (WaitQueueKey::List, false),
        };
        Some(WaitPosition { queue_key, can_claim })
    }

    /// For a pop or a move, builds a read that returns [`Reply::Ok`] if there is an item to pop.
    pub fn build_probe(&self) -> Option<Self> {
        let pop = match self.properties().blocking? {
            BlockingCommand::Pop(pop) => pop.clone(),
            BlockingCommand::Move(list_move) => Pop {
                keys: vec![list_move.from.clone()],
                value_type: ValueType::List,
                end: list_move.from_end,
                count: None,
                has_blocked: list_move.has_blocked,
            },
            BlockingCommand::Read(_) => return None,
        };
        Some(Self::Check { command: Box::new(Self::Pop(Box::new(pop))), deferred_error: None })
    }
}
