//! The commands on one sorted set.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::End;

/// An operation on a sorted set. Scores are never NaN.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SortedOp {
    /// `ZADD` and `ZINCRBY`: `Integer`, and for an increment `Score` or `Nil`.
    Add { options: AddIf, members: SmallVec<(Bytes, f64), 1> },
    /// `ZPOPMIN` and `ZPOPMAX`: `Array`, and with a count `Scored`.
    Pop { end: End, count: Option<u64> },
    /// `ZCARD`: `Integer`.
    Len,
    /// `ZSCORE`: `Score` or `Nil`.
    Score(Bytes),
    /// `ZMSCORE`: `Array`.
    Scores(Vec<Bytes>),
    /// `ZCOUNT` and `ZLEXCOUNT`: `Integer`.
    Count(Box<Interval>),
    /// `ZRANK` and `ZREVRANK`: `Integer` or `Nil`, and with the score `Array` or `NilArray`.
    Rank { member: Bytes, descending: bool, with_score: bool },
    /// The `ZRANGE` family: `Strings`, or with scores `Scored`.
    Range { selection: Box<Selection>, with_scores: bool },
    /// `ZREM`: `Integer`.
    Remove(Vec<Bytes>),
    /// The `ZREMRANGE` family: `Integer`.
    RemoveRange(Box<Interval>),
}

/// The options of `ZADD`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AddIf {
    /// `NX`.
    pub only_missing: bool,
    /// `XX`.
    pub only_existing: bool,
    /// `GT`.
    pub only_greater: bool,
    /// `LT`.
    pub only_less: bool,
    /// `CH`.
    pub counts_changes: bool,
    /// `INCR`.
    pub is_increment: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Interval {
    /// Both ranks are inclusive. A negative rank counts from the end.
    Ranks { start: i64, stop: i64 },
    /// The lower bound, then the upper bound.
    Between(SortedBound, SortedBound),
}

/// A boundary between members. Bounds by name require all scores in the set to be equal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SortedBound {
    Start,
    End,
    BeforeScore(f64),
    AfterScore(f64),
    BeforeName(Bytes),
    AfterName(Bytes),
}

/// Selects up to `limit` members of `interval`, after skipping the first `skip`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Selection {
    pub interval: Interval,
    pub descending: bool,
    pub skip: u64,
    pub limit: u64,
}
