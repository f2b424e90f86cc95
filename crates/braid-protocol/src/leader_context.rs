//! The context that the leader attaches to a log entry, so that replicas apply it identically.

use serde::{Deserialize, Serialize};

/// The leader's clocks, disk state and rule version when it proposed a log entry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "EncodedLeaderContext", into = "EncodedLeaderContext")]
pub struct LeaderContext {
    /// Unix time, used to generate IDs and convert absolute times. It can jump in either direction.
    pub wall_ms: u64,
    /// The shard's elapsed time, used for idle times and expiry. It is initialized from Unix time,
    /// and is monotonic.
    pub elapsed_ms: u64,
    /// The shard is out of disk space. The proposal's batches were dropped, and requests that add
    /// data are rejected.
    pub is_disk_full: bool,
    pub rule_version: RuleVersion,
}

/// The version of the state machine's rules under which a log entry is applied.
///
/// After an upgrade each replica replays the log from its own checkpoint. If an old entry had
/// another effect under the new rules, the replicas would diverge and acknowledged writes could be
/// undone. So a change to the effect of a logged command needs a new version.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum RuleVersion {
    /// Braid 0.1.0.
    V1 = 0,
    /// A full shard rejects every command that adds data. A stream cannot be renamed or copied to
    /// its dead-letter key. An `ORDERED` group does not redeliver a released entry before a replay.
    #[default]
    V2 = 1,
}

/// Bit 0 of `flags` is `is_disk_full`, and the other bits are the rule version. Braid 0.1.0 stored
/// a `bool` in that byte, which therefore decodes as [`RuleVersion::V1`].
#[derive(Serialize, Deserialize)]
struct EncodedLeaderContext {
    wall_ms: u64,
    elapsed_ms: u64,
    flags: u8,
}

impl From<LeaderContext> for EncodedLeaderContext {
    fn from(
        LeaderContext { wall_ms, elapsed_ms, is_disk_full, rule_version }: LeaderContext,
    ) -> Self {
        Self { wall_ms, elapsed_ms, flags: (rule_version as u8) << 1 | u8::from(is_disk_full) }
    }
}

impl TryFrom<EncodedLeaderContext> for LeaderContext {
    type Error = String;

    fn try_from(
        EncodedLeaderContext { wall_ms, elapsed_ms, flags }: EncodedLeaderContext,
    ) -> Result<Self, String> {
        let rule_version = match flags >> 1 {
            0 => RuleVersion::V1,
            1 => RuleVersion::V2,
            unknown_version => {
                return Err(format!(
                    "rule version {} requires a newer Braid release",
                    unknown_version + 1
                ));
            }
        };
        Ok(Self { wall_ms, elapsed_ms, is_disk_full: flags & 1 == 1, rule_version })
    }
}
