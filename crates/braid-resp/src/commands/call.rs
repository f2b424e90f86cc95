//! A command invocation, with the methods that consume its typed arguments.

use std::ops::{Deref, DerefMut, RangeInclusive};
use std::time::Duration;

use braid_protocol::command::{GroupOp, KeyOp, StreamOp};
use braid_protocol::{Command, CommandError, Key};
use bytes::Bytes;

use super::table::CommandSpec;
use super::{ANY_INTEGER, NON_NEGATIVE, ParseResult, require_integer};
use crate::clock::get_unix_ms;
use crate::codec::{self, Args, OwnedArgs};
use crate::error;

/// A command invocation with valid arity. Dereferences to the arguments after the command name.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub command: &'static CommandSpec,
    /// The command name, or the subcommand name if there is one, exactly as the client sent it.
    pub raw_name: &'a [u8],
    pub db: u8,
    pub args: Args<'a>,
}

impl<'a> Deref for Call<'a> {
    type Target = Args<'a>;

    #[inline]
    fn deref(&self) -> &Args<'a> {
        &self.args
    }
}

impl DerefMut for Call<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.args
    }
}

impl From<Call<'_>> for OwnedArgs {
    /// The first element is [`Call::raw_name`].
    fn from(call: Call<'_>) -> Self {
        Self::new(std::iter::once(call.raw_name).chain(call.iter()))
    }
}

impl<'a> Call<'a> {
    /// Consumes the next argument and copies it, so that no reference keeps the read buffer alive.
    pub(super) fn take_bytes(&mut self) -> Bytes {
        Bytes::copy_from_slice(self.take())
    }

    pub(super) fn take_key(&mut self) -> Key {
        Key::new(self.db, self.take_bytes())
    }

    pub fn build_key(&self, name: &[u8]) -> Key {
        Key::new(self.db, Bytes::copy_from_slice(name))
    }

    pub(super) fn collect_keys(&self) -> Vec<Key> {
        self.iter().map(|name| self.build_key(name)).collect()
    }

    /// Consumes `keyword` if it is next and at least `value_count` arguments follow it.
    #[inline]
    pub(super) fn take_option(&mut self, keyword: &str, value_count: usize) -> bool {
        self.len() > value_count && self.take_keyword(keyword)
    }

    pub(super) fn take_integer(&mut self) -> Result<i64, CommandError> {
        require_integer(self.take())
    }

    /// Consumes an integer. Fails with `message` if it is malformed or outside `range`.
    pub(super) fn take_integer_in(
        &mut self,
        range: RangeInclusive<i64>,
        message: &'static str,
    ) -> Result<i64, CommandError> {
        let value = codec::parse_integer(self.take()).filter(|value| range.contains(value));
        value.ok_or_else(|| CommandError::from_message(message))
    }

    /// Consumes an integer. Fails with `message` if it is negative.
    pub(super) fn take_unsigned(&mut self, message: &'static str) -> Result<u64, CommandError> {
        u64::try_from(self.take_integer()?).map_err(|_| CommandError::from_message(message))
    }

    pub(super) fn take_pop_count(&mut self) -> Result<Option<u64>, CommandError> {
        let count = (!self.is_empty())
            .then(|| self.take_integer_in(NON_NEGATIVE, "value is out of range, must be positive"));
        Ok(count.transpose()?.map(i64::cast_unsigned))
    }

    /// Consumes a timeout in milliseconds. Returns `None` for 0, which means no timeout.
    pub(super) fn take_timeout(&mut self) -> Result<Option<Duration>, CommandError> {
        match self.take_integer_in(ANY_INTEGER, "timeout is not an integer or out of range")? {
            ..0 => Err(CommandError::from_message("timeout is negative")),
            0 => Ok(None),
            ms if ms.checked_add(get_unix_ms()).is_none() => {
                Err(CommandError::from_message("timeout is out of range"))
            }
            ms => Ok(Some(Duration::from_millis(ms as u64))),
        }
    }

    /// Fails with a syntax error if any argument remains.
    pub(super) fn expect_end(&self) -> Result<(), CommandError> {
        if self.is_empty() { Ok(()) } else { Err(error::build_syntax_error()) }
    }

    /// Builds the error that a subcommand returns for an unknown option or a wrong argument count.
    pub(super) fn build_usage_error(&self) -> CommandError {
        let (parent, _) = self.command.split_name().unwrap_or_default();
        error::build_subcommand_error(
            "unknown subcommand or wrong number of arguments for",
            self.raw_name,
            parent,
        )
    }

    pub(super) fn build_key_command(&mut self, op: KeyOp) -> ParseResult {
        Ok(Command::Key { key: self.take_key(), op })
    }

    /// Consumes a key and a group name, and returns a closure that builds a command for that group.
    pub(super) fn take_group(&mut self) -> impl FnOnce(GroupOp) -> Command + use<> {
        let (key, group) = (self.take_key(), self.take_bytes());
        move |op| Command::Group { key, group, op }
    }

    /// Consumes a key, and returns a closure that builds a command for that stream.
    pub(super) fn take_stream(&mut self) -> impl FnOnce(StreamOp) -> Command + use<> {
        let key = self.take_key();
        move |op| Command::Stream { key, op }
    }
}
