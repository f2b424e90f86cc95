//! Keys, their value types, and the hash slot that determines a key's home shard.

use bytes::Bytes;
use crc::{CRC_16_XMODEM, Crc};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The number of databases available to `SELECT`.
pub const DATABASE_COUNT: u8 = 16;
/// The number of hash slots, as in Redis Cluster.
pub const SLOT_COUNT: u16 = 16384;

static SLOT_CRC: Crc<u16> = Crc::<u16>::new(&CRC_16_XMODEM);

/// A key in one of the databases.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key {
    pub db: u8,
    pub name: Bytes,
}

/// A 64-bit hash of a key, for uses that tolerate a rare collision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct KeyDigest(pub u64);

impl Key {
    pub fn new(db: u8, name: impl Into<Bytes>) -> Self {
        Self { db, name: name.into() }
    }

    /// Returns the Redis Cluster hash slot. Names with the same `{tag}` have the same slot.
    pub fn hash_slot(&self) -> u16 {
        SLOT_CRC.checksum(self.find_hash_tag().unwrap_or(&self.name)) % SLOT_COUNT
    }

    pub fn digest(&self) -> KeyDigest {
        KeyDigest(xxh3_64_with_seed(&self.name, self.db.into()))
    }

    fn find_hash_tag(&self) -> Option<&[u8]> {
        let after_brace = &self.name[self.name.iter().position(|&byte| byte == b'{')? + 1..];
        let tag = &after_brace[..after_brace.iter().position(|&byte| byte == b'}')?];
        (!tag.is_empty()).then_some(tag)
    }
}

/// The type of a key's value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ValueType {
    String,
    Stream,
    List,
    SortedSet,
}

impl ValueType {
    /// Returns the type name that `TYPE` reports.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::String => "string",
            Self::Stream => "stream",
            Self::List => "list",
            Self::SortedSet => "zset",
        }
    }
}

/// Returns the position of `name` in `SCAN` order. It has 48 bits, so a cursor fits in a double.
pub fn compute_scan_position(name: &[u8]) -> u64 {
    xxh3_64_with_seed(name, 0) >> 16
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hash_slots_match_redis_cluster() {
        let compute_slot = |name: &'static str| Key::new(0, name).hash_slot();
        assert_eq!(compute_slot("123456789"), 0x31c3);
        assert_eq!(compute_slot("a{123456789}b{c}"), 0x31c3);
        assert_ne!(compute_slot("{}{123456789}"), 0x31c3);
    }
}
