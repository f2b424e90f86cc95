//! Defines the line types of an archive, as specified in docs/operations/archives.md.

use std::fmt;

use braid_protocol::{EntryId, ParseIdError};
use redis::{FromRedisValue, ParsingError, RedisWrite, ToRedisArgs, Value};
use serde::{Deserialize, Serialize};

use crate::Blob;

/// The format version that is written, and the newest that can be read.
pub const FORMAT_VERSION: u32 = 2;

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Line {
    Archive {
        version: u32,
        id: String,
    },
    /// Opens a key. Its contents follow, and then `Close`.
    Key(KeyHeader),
    Stream(Box<StreamMetadata>),
    Group(Box<ConsumerGroup>),
    Pending(PendingEntry),
    Consumer(Consumer),
    Entry {
        id: Id,
        fields: Vec<Blob>,
    },
    /// A string, or a list's next item.
    Value {
        value: Blob,
    },
    /// A sorted set member. `score` is text, because JSON can't represent infinity.
    Member {
        member: Blob,
        score: String,
    },
    /// Closes a key. `lines` counts the lines since its `Key`. The writer sets `index` and
    /// `checksum`, and the reader verifies them.
    Close {
        lines: u64,
        /// The key's zero-based index in the archive.
        index: Option<u64>,
        checksum: Option<String>,
    },
    /// Discards the open key, which changed while it was read from a live server. Never serialized.
    #[serde(skip)]
    Abort,
    End {
        id: String,
        keys: u64,
    },
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KeyHeader {
    pub db: u16,
    pub name: Blob,
    pub kind: ValueType,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ValueType {
    Stream,
    String,
    List,
    Zset,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StreamMetadata {
    pub last_id: Id,
    pub entries_added: u64,
    pub max_deleted_id: Id,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idempotency: Option<Idempotency>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub settings: Option<StreamSettings>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Idempotency {
    pub duration_s: u64,
    pub max_size: u64,
    pub added: u64,
    pub duplicates: u64,
}

/// The settings of `BRAID.STREAM`. The default retains every entry.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StreamSettings {
    /// The partition count, or `None` for `AUTO`.
    pub partitions: Option<u64>,
    pub partition_by: Option<Blob>,
    pub max_age_ms: Option<u64>,
    pub max_bytes: Option<u64>,
    pub keep_unread: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ConsumerGroup {
    pub name: Blob,
    pub last_delivered_id: Id,
    pub entries_read: Option<u64>,
    #[serde(default, skip_serializing_if = "GroupPolicy::is_default")]
    pub policy: GroupPolicy,
}

/// The settings of `BRAID.GROUP`. The default is no policy.
#[derive(Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GroupPolicy {
    pub ordered: bool,
    pub ack_timeout_ms: Option<u64>,
    pub max_deliveries: Option<u64>,
    pub dead_letter: Option<Blob>,
    pub consumer_expiry_ms: Option<u64>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PendingEntry {
    pub id: Id,
    pub deliveries: u64,
    /// `None` if the entry was released and has no owner.
    pub owner: Option<Owner>,
}

#[derive(PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Owner {
    pub consumer: Blob,
    pub delivered_at: i64,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Consumer {
    pub name: Blob,
    pub seen_at: u64,
    pub active_at: Option<u64>,
}

/// An explicit entry ID, so that `*` in an archive can't make the server generate one.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Id(pub EntryId);

impl Line {
    pub fn entry_id(&self) -> Option<Id> {
        match self {
            Self::Entry { id, .. } | Self::Pending(PendingEntry { id, .. }) => Some(*id),
            _ => None,
        }
    }

    /// The approximate size of this line in memory.
    pub fn size_bytes(&self) -> usize {
        let get_blob_size = |blob: &Blob| blob.0.len() + size_of::<Blob>();
        size_of::<Self>()
            + match self {
                Self::Entry { fields, .. } => fields.iter().map(get_blob_size).sum(),
                Self::Value { value: blob } | Self::Member { member: blob, .. } => {
                    get_blob_size(blob)
                }
                _ => 0,
            }
    }
}

impl ValueType {
    /// Parses the reply to `TYPE`. Returns `None` for an unsupported type.
    pub fn from_type_name(name: &str) -> Option<Self> {
        Some(match name {
            "stream" => Self::Stream,
            "string" => Self::String,
            "list" => Self::List,
            "zset" => Self::Zset,
            _ => return None,
        })
    }
}

impl StreamSettings {
    /// Builds the command that applies these retention limits to the stream `key`.
    pub fn build_retention_command(&self, key: &Blob) -> redis::Cmd {
        let mut command = redis::cmd("BRAID.STREAM");
        command.arg((key, "KEEP-UNREAD", format_yes_no(self.keep_unread)));
        command.arg(("MAX-AGE", self.max_age_ms.unwrap_or(0)));
        command.arg(("MAX-BYTES", self.max_bytes.unwrap_or(0)));
        command
    }
}

impl GroupPolicy {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    /// Builds the command that applies this policy to `group` of the stream `key`.
    pub fn build_command(&self, key: &Blob, group: &Blob) -> redis::Cmd {
        let mut command = redis::cmd("BRAID.GROUP");
        command.arg((key, group, "ORDERED", format_yes_no(self.ordered)));
        command.arg(("ACK-TIMEOUT", self.ack_timeout_ms.unwrap_or(0)));
        command.arg(("MAX-DELIVERIES", self.max_deliveries.unwrap_or(0)));
        command.arg(("DEAD-LETTER", self.dead_letter.clone().unwrap_or_default()));
        command.arg(("CONSUMER-EXPIRY", self.consumer_expiry_ms.unwrap_or(0)));
        command
    }
}

fn format_yes_no(is_enabled: bool) -> &'static str {
    if is_enabled { "yes" } else { "no" }
}

impl TryFrom<String> for Id {
    type Error = ParseIdError;

    fn try_from(text: String) -> Result<Self, ParseIdError> {
        text.parse().map(Self)
    }
}

impl From<Id> for String {
    fn from(id: Id) -> Self {
        id.to_string()
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl ToRedisArgs for Id {
    fn write_redis_args<W: ?Sized + RedisWrite>(&self, out: &mut W) {
        out.write_arg_fmt(self);
    }
}

impl FromRedisValue for Id {
    fn from_redis_value(value: Value) -> Result<Self, ParsingError> {
        Self::try_from(String::from_redis_value(value)?).map_err(|error| error.to_string().into())
    }
}
