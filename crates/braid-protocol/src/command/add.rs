//! The options of `XADD`, including the trim options that it shares with `XTRIM`.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use crate::EntryId;

/// The options of `XADD`. The reply is [`crate::Reply::Added`], or `Nil` for `NOMKSTREAM`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AddOptions {
    /// `NOMKSTREAM`.
    pub no_create: bool,
    pub id: NewId,
    pub trim: Option<Trim>,
    /// `IDMP` or `IDMPAUTO`.
    pub idempotency: Option<Box<Idempotency>>,
}

impl AddOptions {
    /// Returns the options for the run after `previous_sequence` of `producer`, whose sequence
    /// [`super::StreamOp::OpenProducer`] started at 0.
    pub fn from_previous_sequence(producer: Bytes, previous_sequence: u64) -> Self {
        let idempotency = Idempotency::from_sequence(producer, previous_sequence.wrapping_add(1));
        Self {
            id: NewId::AfterSequence(previous_sequence),
            idempotency: Some(Box::new(idempotency)),
            ..Self::default()
        }
    }

    /// Returns whether multiple entries with these options can share one order record.
    pub fn can_coalesce(&self) -> bool {
        self.id == NewId::Auto && self.idempotency.is_none()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum NewId {
    /// `*`.
    #[default]
    Auto,
    /// `ms-*`.
    InMillisecond(u64),
    Exact(EntryId),
    /// `*`, but only if the stream still tracks the producer's run with this sequence number.
    /// Idempotency keys are evicted oldest first, so the next run's key cannot have been evicted.
    AfterSequence(u64),
}

/// The idempotency key of an entry or a run. A duplicate append only returns the original IDs.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Idempotency {
    pub producer: Bytes,
    pub key: Bytes,
}

impl Idempotency {
    pub fn from_sequence(producer: Bytes, sequence: u64) -> Self {
        Self { producer, key: sequence.to_string().into() }
    }

    /// `IDMPAUTO`: derives the key from an entry's field names and values, which alternate in
    /// `strings`. The key is independent of field order.
    pub fn from_content<'a>(producer: Bytes, mut strings: impl Iterator<Item = &'a [u8]>) -> Self {
        let (mut sum, mut hasher) = (0_u128, Xxh3::new());
        while let (Some(field), Some(value)) = (strings.next(), strings.next()) {
            hasher.reset();
            hasher.update(&(field.len() as u64).to_le_bytes());
            hasher.update(field);
            hasher.update(value);
            sum = sum.wrapping_add(hasher.digest128());
        }
        Self { producer, key: Bytes::copy_from_slice(&sum.to_le_bytes()) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Trim {
    pub threshold: Threshold,
    pub precision: Precision,
    pub references: References,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Threshold {
    MaxLen(u64),
    MinId(EntryId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Precision {
    /// `=`, or no modifier.
    Exact,
    /// `~`. `limit` is `LIMIT` as given: `None` for the default, and 0 for no limit.
    Blocks { limit: Option<u64> },
}

/// How removing an entry affects the consumer groups that still reference it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum References {
    /// `KEEPREF`: the entry stays in their pending lists.
    #[default]
    Keep,
    /// `DELREF`: the entry is removed from their pending lists.
    Delete,
    /// `ACKED`: the entry is removed only if every group has read and acknowledged it.
    Acked,
}
