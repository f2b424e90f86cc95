//! The commands on keys of any type, and on strings.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::Key;

/// Each variant's comment gives its Redis commands and its [`crate::Reply`] variant.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum KeyOp {
    /// `TYPE`: `ValueType`.
    Type,
    /// `EXPIRE`, `PEXPIRE`, `EXPIREAT` and `PEXPIREAT`: `Integer`.
    Expire { expiry: Expiry, only_if: ExpireIf },
    /// `PERSIST`: `Integer`.
    Persist,
    /// `TTL` and `PTTL`: `Integer`.
    TimeToLive(TimeUnit),
    /// `EXPIRETIME` and `PEXPIRETIME`: `Integer`.
    ExpireTime(TimeUnit),
    /// `MEMORY USAGE`: `Integer` or `Nil`.
    MemoryUsage,
    /// `GET`, or `GETEX` if `ttl` is not [`Ttl::Keep`]: `Bytes` or `Nil`.
    Get { ttl: Ttl },
    /// `GETDEL`: `Bytes` or `Nil`.
    GetDelete,
    /// `SET`, `SETNX`, `SETEX`, `PSETEX` and `GETSET`: see [`SetReplyFormat`].
    Set(Box<Set>),
    /// `INCR`, `INCRBY`, `DECR` and `DECRBY`: `Integer`.
    Increment(i64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TimeUnit {
    Seconds,
    Milliseconds,
}

/// A key's expiry time. A time in the past deletes the key. The parser rejects a value that
/// overflows, because that error message contains the command name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Expiry {
    InMs(i64),
    AtUnixMs(i64),
}

/// The conditions of `EXPIRE`. All that are set must hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExpireIf {
    /// `NX`.
    pub is_persistent: bool,
    /// `XX`.
    pub has_expiry: bool,
    /// `GT`.
    pub is_later: bool,
    /// `LT`.
    pub is_earlier: bool,
}

/// How a command changes a string's expiry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ttl {
    #[default]
    Clear,
    Keep,
    Set(Expiry),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Set {
    pub value: Bytes,
    /// Conditions, evaluated in order until one fails.
    pub only_if: Vec<SetIf>,
    pub ttl: Ttl,
    pub reply_format: SetReplyFormat,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SetIf {
    /// `NX`.
    Missing,
    /// `XX`.
    Present,
    /// `IFEQ`.
    Equal(Bytes),
    /// `IFNE`.
    NotEqual(Bytes),
    /// `IFDEQ`, with the unparsed digest argument.
    DigestEqual(Bytes),
    /// `IFDNE`, with the unparsed digest argument.
    DigestNotEqual(Bytes),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum SetReplyFormat {
    /// `Ok`, or `Nil` if the condition failed.
    #[default]
    Status,
    /// For the `GET` option: the old value as `Bytes`, or `Nil`.
    Previous,
    /// For `SETNX`: `Integer` 1 or 0.
    Flag,
}

/// The keys of `RENAME` or `COPY`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transfer {
    pub from: Key,
    pub to: Key,
    pub replace: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scan {
    pub db: u8,
    pub cursor: u64,
    pub pattern: Option<Bytes>,
    /// The number of keys that each home shard examines. Defaults to 10.
    pub count: u64,
    /// The unparsed `TYPE` argument. An unknown type name matches no key.
    pub type_name: Option<Bytes>,
}
