//! The commands that pop from a list or a sorted set, and can block while it is empty.

use serde::{Deserialize, Serialize};

use super::ValueType;
use crate::Key;

/// `Front` is the left of a list or the lowest score. `Back` is the right or the highest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum End {
    Front,
    Back,
}

/// Pops from the first key that exists. The reply is an `Array` that starts with that key's name,
/// or `NilArray`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pop {
    pub keys: Vec<Key>,
    pub value_type: ValueType,
    pub end: End,
    /// Set for the `MPOP` commands, which return the popped items as a nested array.
    pub count: Option<u64>,
    /// The command is a retry after blocking, so it skips keys of another type.
    pub has_blocked: bool,
}

/// `LMOVE`: `Bytes`, or `Nil` if there is no item.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Move {
    pub from: Key,
    pub to: Key,
    pub from_end: End,
    pub to_end: End,
    /// The number of coalesced moves between two distinct keys. If set, the reply is `Strings`.
    pub count: Option<u32>,
    /// See [`Pop::has_blocked`].
    pub has_blocked: bool,
}
