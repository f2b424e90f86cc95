//! Names the temporary keys of exports and imports. All of them have a TTL.
//!
//! Each is in the hash slot of its associated key, so that `COPY` and `RENAME` between the two take
//! one commit and move no entries.

use std::sync::LazyLock;
use std::time::Duration;

use braid_protocol::{Key, SLOT_COUNT};
use redis::{Cmd, Value};
use xxhash_rust::xxh3::xxh3_64;

use crate::server::{build_command, parse_reply};
use crate::{Blob, Error, Result};

const KEY_PREFIX: &str = "__braid-archive:";
/// The TTL of a staging key, which limits how long it outlives a crashed run.
pub const STAGING_KEY_TTL: Duration = Duration::from_mins(10);
/// The TTL of the state that lets an unfinished import resume.
pub const RESUME_STATE_TTL: Duration = Duration::from_hours(7 * 24);

/// For each hash slot, a number that maps to it when used as a hash tag.
static HASH_TAGS: LazyLock<Vec<Option<u32>>> = LazyLock::new(|| {
    let (mut tags, mut missing_count, mut tag) = (vec![None; SLOT_COUNT.into()], SLOT_COUNT, 0u32);
    while missing_count > 0 {
        let slot = usize::from(Key::new(0, tag.to_string()).hash_slot());
        missing_count -= u16::from(tags[slot].replace(tag).is_none());
        tag += 1;
    }
    tags
});

/// Generates the temporary key names of one run.
pub struct TemporaryKeys {
    /// A hash of the source, so it is equal for all runs with the same source.
    source_hash: u64,
    run_id: u64,
    staging_key_count: u64,
}

impl TemporaryKeys {
    pub fn new(source: &str) -> Self {
        Self {
            source_hash: xxh3_64(source.as_bytes()),
            run_id: rand::random(),
            staging_key_count: 0,
        }
    }

    /// Generates a staging key, which holds a copy of `key` or its value during an import.
    pub fn generate_staging_key(&mut self, key: &Blob) -> Blob {
        self.staging_key_count += 1;
        self.build_key(format!(
            "part:{}:{:x}:{}",
            format_hash_tag(key),
            self.run_id,
            self.staging_key_count
        ))
    }

    /// Returns a pattern that matches the staging keys of all runs with this source.
    pub fn build_staging_key_pattern(&self) -> Blob {
        self.build_key("part:*".into())
    }

    /// Returns the name of the sorted set that lists the imported keys in the slot of `key`.
    pub fn build_imported_set_key(&self, key: &Blob) -> Blob {
        self.build_key(format!("done:{}", format_hash_tag(key)))
    }

    /// Returns the name of the key that exists while a run may have staging keys in the database.
    pub fn build_run_marker_key(&self) -> Blob {
        self.build_key("running".into())
    }

    fn build_key(&self, suffix: String) -> Blob {
        format!("{KEY_PREFIX}{:016x}:{suffix}", self.source_hash).into_bytes().into()
    }
}

fn format_hash_tag(key: &Blob) -> String {
    format!(
        "{{{}}}",
        HASH_TAGS[usize::from(Key::new(0, key.0.clone()).hash_slot())].unwrap_or_default()
    )
}

pub fn is_temporary_key(key: &Blob) -> bool {
    key.0.starts_with(KEY_PREFIX.as_bytes())
}

pub fn build_expire_command(key: &Blob, ttl: Duration) -> Cmd {
    build_command("EXPIRE", (key, ttl.as_secs()))
}

/// Renews a staging key's TTL. Pass the reply to [`check_renewed`]. `XX` also detects a staging key
/// that was lost and then recreated by a later write, because that key has no TTL.
pub fn build_renew_command(staging_key: &Blob) -> Cmd {
    build_command("EXPIRE", (staging_key, STAGING_KEY_TTL.as_secs(), "XX"))
}

pub fn check_renewed(reply: Value) -> Result<()> {
    let build_expired_error =
        || Error::Rejected("its temporary copy expired or was deleted".into());
    parse_reply::<bool>(reply)?.then_some(()).ok_or_else(build_expired_error)
}
