//! A borrowed view of a command's keys.

use std::{iter, slice};

use crate::Key;
use crate::command::{GroupSetting, Source};

/// The keys of a command, in argument order. It may contain duplicates.
#[derive(Clone, Copy, Debug)]
pub struct CommandKeys<'a> {
    leading: &'a [Key],
    trailing: TrailingKeys<'a>,
}

/// The keys that a command does not store in one slice with its first key.
#[derive(Clone, Copy, Debug)]
enum TrailingKeys<'a> {
    Destination(Option<&'a Key>),
    Sources(&'a [Source]),
    DeadLetters(&'a [GroupSetting]),
}

impl<'a> CommandKeys<'a> {
    pub(super) const NONE: Self = Self::from_slice(&[]);

    #[inline]
    pub(super) const fn from_slice(keys: &'a [Key]) -> Self {
        Self { leading: keys, trailing: TrailingKeys::Destination(None) }
    }

    #[inline]
    pub(super) fn from_key(key: &'a Key) -> Self {
        Self::from_slice(slice::from_ref(key))
    }

    #[inline]
    pub(super) fn from_pair(from: &'a Key, to: &'a Key) -> Self {
        Self { leading: slice::from_ref(from), trailing: TrailingKeys::Destination(Some(to)) }
    }

    #[inline]
    pub(super) fn from_sources(sources: &'a [Source]) -> Self {
        Self { leading: &[], trailing: TrailingKeys::Sources(sources) }
    }

    #[inline]
    pub(super) fn from_policy(key: &'a Key, changes: &'a [GroupSetting]) -> Self {
        Self { leading: slice::from_ref(key), trailing: TrailingKeys::DeadLetters(changes) }
    }

    #[inline]
    pub fn iter(self) -> impl Iterator<Item = &'a Key> + Clone {
        let mut trailing = self.trailing;
        self.leading.iter().chain(iter::from_fn(move || trailing.pop_first()))
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.iter().next().is_none()
    }
}

impl<'a> TrailingKeys<'a> {
    #[inline]
    fn pop_first(&mut self) -> Option<&'a Key> {
        match self {
            Self::Destination(key) => key.take(),
            Self::Sources(sources) => sources.split_off_first().map(|source| &source.key),
            Self::DeadLetters(changes) => iter::from_fn(|| changes.split_off_first())
                .find_map(GroupSetting::get_dead_letter_key),
        }
    }
}
