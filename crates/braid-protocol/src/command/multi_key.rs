//! Multi-key commands, in which the value of one key determines the write to another.
//!
//! Each decomposes into single-key reads followed by single-key effects. A home shard that owns all
//! the keys runs them consecutively; otherwise a router runs them under locks. Both use this code.

use bytes::Bytes;

use super::{
    AddIf, CrossShardPlan, End, GroupOp, GroupSetting, KeyOp, ListOp, Move, Selection, SortedOp,
    Transfer, ValueType,
};
use crate::{Command, CommandError, ErrorCode, Key, Reply};

/// The effects and the reply of a multi-key command, computed from its read results.
#[derive(Debug)]
pub struct MultiKeyAction {
    pub effects: Vec<Command>,
    /// If `None`, the reply is taken from the results of `effects`.
    pub reply: Option<Reply>,
}

impl MultiKeyAction {
    fn with_reply(effects: Vec<Command>, reply: Reply) -> Self {
        Self { effects, reply: Some(reply) }
    }
}

type ReadResult = Result<Reply, CommandError>;

/// The borrowed arguments of a multi-key command.
#[derive(Clone, Copy, Debug)]
pub enum MultiKeyCommand<'a> {
    Move(&'a Move),
    StoreRange { from: &'a Key, to: &'a Key, selection: &'a Selection },
    Policy { key: &'a Key, group: &'a Bytes, changes: &'a [GroupSetting] },
}

impl Command {
    /// Calls [`MultiKeyCommand::plan_reads`]. Returns `None` if this is not a multi-key command.
    pub fn plan_reads(&self) -> Option<Vec<Self>> {
        self.as_multi_key().map(MultiKeyCommand::plan_reads)
    }

    /// Calls [`MultiKeyCommand::plan_effects`]. Fails if this is not a multi-key command.
    pub fn plan_effects(
        &self,
        read_results: Vec<ReadResult>,
    ) -> Result<MultiKeyAction, CommandError> {
        self.as_multi_key().ok_or_else(CommandError::unexpected_reply)?.plan_effects(read_results)
    }

    fn as_multi_key(&self) -> Option<MultiKeyCommand<'_>> {
        match self.properties().cross_shard_plan {
            CrossShardPlan::MultiKey(command) => Some(command),
            CrossShardPlan::Concurrent
            | CrossShardPlan::FirstNonEmpty
            | CrossShardPlan::Transfer { .. } => None,
        }
    }
}

impl MultiKeyCommand<'_> {
    /// Returns the reads that [`Self::plan_effects`] needs.
    pub fn plan_reads(self) -> Vec<Command> {
        match self {
            Self::Move(list_move) => {
                let count = i64::from(list_move.count.unwrap_or(1));
                let (start, stop) =
                    if list_move.from_end == End::Front { (0, count - 1) } else { (-count, -1) };
                vec![
                    build_list_command(&list_move.from, ListOp::Range { start, stop }),
                    build_list_command(&list_move.to, ListOp::Len),
                ]
            }
            Self::StoreRange { from, selection, .. } => {
                let selection = Box::new(selection.clone());
                let ops = vec![SortedOp::Range { selection, with_scores: true }];
                vec![Command::Sorted { key: from.clone(), ops }]
            }
            Self::Policy { key, group, changes } => {
                let (key, group, op) = (key.clone(), group.clone(), GroupOp::Policy(Vec::new()));
                let type_reads = changes
                    .iter()
                    .filter_map(GroupSetting::get_dead_letter_key)
                    .map(|key| Command::Key { key: key.clone(), op: KeyOp::Type });
                std::iter::once(Command::Group { key, group, op }).chain(type_reads).collect()
            }
        }
    }

    /// Computes the effects and the reply from `read_results`, the results of [`Self::plan_reads`].
    pub fn plan_effects(
        self,
        read_results: Vec<ReadResult>,
    ) -> Result<MultiKeyAction, CommandError> {
        let mut read_results = read_results.into_iter();
        let first_result = read_results.next().unwrap_or(Ok(Reply::Nil));
        match self {
            Self::Move(list_move) => list_move.plan_effects(first_result, read_results.next()),
            Self::StoreRange { to, .. } => {
                let Reply::Scored(members) = first_result? else {
                    return Err(CommandError::unexpected_reply());
                };
                let reply = Reply::Integer(members.len() as i64);
                let add_op = SortedOp::Add { options: AddIf::default(), members: members.into() };
                let add_command = Command::Sorted { key: to.clone(), ops: vec![add_op] };
                Ok(MultiKeyAction::with_reply(
                    vec![Command::Delete(vec![to.clone()]), add_command],
                    reply,
                ))
            }
            Self::Policy { key, group, changes } => {
                first_result?;
                for read_result in read_results {
                    if let Reply::ValueType(Some(value_type)) = read_result?
                        && value_type != ValueType::Stream
                    {
                        let message = format!(
                            "DEAD-LETTER key must be a stream, but its type is {}",
                            value_type.as_str()
                        );
                        return Err(CommandError::new(ErrorCode::WrongType, message));
                    }
                }
                let (key, group) = (key.clone(), group.clone());
                let set_policy =
                    Command::Group { key, group, op: GroupOp::Policy(changes.to_vec()) };
                Ok(MultiKeyAction { effects: vec![set_policy], reply: None })
            }
        }
    }
}

impl Move {
    fn plan_effects(
        &self,
        source: ReadResult,
        target: Option<ReadResult>,
    ) -> Result<MultiKeyAction, CommandError> {
        let mut items = match source {
            Ok(Reply::Strings(items)) if !items.is_empty() => items,
            Err(error) if !(self.has_blocked && error.code == ErrorCode::WrongType) => {
                return Err(error);
            }
            _ => return Ok(MultiKeyAction::with_reply(Vec::new(), Reply::Nil)),
        };
        target.transpose()?;
        if self.from_end == End::Back {
            items.reverse();
        }
        // Push before trimming, so that rotating a single-item list preserves its expiry.
        let push = ListOp::Push { end: self.to_end, items: items.clone().into(), create: true };
        let item_count = items.len() as i64;
        let (start, stop) =
            if self.from_end == End::Front { (item_count, -1) } else { (0, -item_count - 1) };
        let effects = vec![
            build_list_command(&self.to, push),
            build_list_command(&self.from, ListOp::Trim { start, stop }),
        ];
        let reply = match self.count {
            None => Reply::Bytes(items.swap_remove(0)),
            Some(_) => Reply::Strings(items),
        };
        Ok(MultiKeyAction::with_reply(effects, reply))
    }
}

impl Transfer {
    /// Returns whether `RENAME` (if `is_rename`) or `COPY` writes the destination, and the reply.
    pub fn plan_transfer(
        &self,
        is_rename: bool,
        has_source: bool,
        has_target: bool,
    ) -> Result<(bool, Reply), CommandError> {
        if is_rename && !has_source {
            return Err(CommandError::no_such_key());
        }
        let should_transfer = has_source && self.from != self.to && (self.replace || !has_target);
        Ok((
            should_transfer,
            if is_rename && self.replace {
                Reply::Ok
            } else {
                Reply::Integer(should_transfer.into())
            },
        ))
    }
}

fn build_list_command(key: &Key, op: ListOp) -> Command {
    Command::List { key: key.clone(), ops: vec![op] }
}
