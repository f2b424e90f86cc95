//! The commands on one list.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::End;

/// A negative index counts from the back. Ranges include both ends.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ListOp {
    /// `LPUSH` and `RPUSH`, or their `X` forms if `create` is false: `Integer`.
    Push { end: End, items: SmallVec<Bytes, 1>, create: bool },
    /// `LPOP` and `RPOP`: `Bytes` or `Nil`, and with a count `Strings` or `NilArray`.
    Pop { end: End, count: Option<u64> },
    /// `LLEN`: `Integer`.
    Len,
    /// `LRANGE`: `Strings`.
    Range { start: i64, stop: i64 },
    /// `LINDEX`: `Bytes` or `Nil`.
    Index(i64),
    /// `LSET`: `Ok`.
    Set { index: i64, item: Bytes },
    /// `LINSERT`: `Integer`.
    Insert { pivot: Bytes, after: bool, item: Bytes },
    /// `LREM`: `Integer`. A `count` of 0 removes all matches; a negative one starts at the back.
    Remove { count: i64, item: Bytes },
    /// `LTRIM`: `Ok`.
    Trim { start: i64, stop: i64 },
    /// `LPOS`: `Integer` or `Nil`, and with a count `Integers`.
    Find(Box<Find>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Find {
    pub item: Bytes,
    /// The rank of the first match to return, counted from the back if negative. Never 0.
    pub rank: i64,
    /// The maximum number of matches to return. 0 means unlimited.
    pub count: Option<u64>,
    /// `MAXLEN`: the maximum number of items to compare. 0 means unlimited.
    pub max_len: u64,
}
