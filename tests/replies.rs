//! Parses RESP2 stream replies into types, and reads whole streams for tests.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result, bail};
use braid_harness::{Client, Value};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct EntryId(pub u64, pub u64);

impl EntryId {
    pub fn from_reply(reply: &Value) -> Result<Self> {
        let (ms, sequence) =
            reply.as_text()?.split_once('-').context("the ID has no '-' separator")?;
        Ok(Self(ms.parse()?, sequence.parse()?))
    }
}

impl fmt::Display for EntryId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.0, self.1)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    pub id: EntryId,
    /// Alternating field names and values.
    pub fields: Vec<String>,
}

/// Parses the entries of an `XRANGE` reply.
pub fn parse_range_reply(reply: &Value) -> Result<Vec<Entry>> {
    let entry = |entry: &Value| {
        let [id, fields] = entry.as_array()? else { bail!("{entry:?} is not an entry") };
        let fields = fields.as_array()?.iter().map(|field| Ok(field.as_text()?.to_owned()));
        Ok(Entry { id: EntryId::from_reply(id)?, fields: fields.collect::<Result<_>>()? })
    };
    reply.as_array()?.iter().map(entry).collect()
}

/// Parses the entries of an `XREAD` or `XREADGROUP` reply for one stream.
pub fn parse_read_reply(reply: &Value) -> Result<Vec<Entry>> {
    if reply.is_null() {
        return Ok(Vec::new());
    }
    let [stream] = reply.as_array()? else { bail!("{reply:?} does not have exactly one stream") };
    parse_range_reply(stream.as_array()?.get(1).context("the reply has no entry list")?)
}

/// Appends `entries` to `key` in one pipeline. Each entry is alternating field names and values.
pub async fn append_entries(
    client: &mut Client,
    key: &str,
    entries: Vec<Vec<String>>,
) -> Result<Vec<Entry>> {
    for fields in &entries {
        let fields = fields.iter().map(String::as_str);
        client.queue_command(&["XADD", key, "*"].into_iter().chain(fields).collect::<Vec<_>>());
    }
    client.flush().await?;
    let mut added_entries = Vec::new();
    for fields in entries {
        added_entries.push(Entry {
            id: EntryId::from_reply(&client.read_reply().await?.into_result()?)?,
            fields,
        });
    }
    Ok(added_entries)
}

/// Reads the whole stream `key`, in pages.
pub async fn read_stream(client: &mut Client, key: &str) -> Result<Vec<Entry>> {
    let mut all_entries: Vec<Entry> = Vec::new();
    loop {
        let last_id = all_entries.last().map_or(EntryId::default(), |entry| entry.id);
        let page = parse_range_reply(
            &client.run_command(&format!("XRANGE {key} ({last_id} + COUNT 500")).await?,
        )?;
        if page.is_empty() {
            return Ok(all_entries);
        }
        all_entries.extend(page);
    }
}

/// Reads all entries that `group` has not yet delivered.
pub async fn drain_group(client: &mut Client, key: &str, group: &str) -> Result<Vec<Entry>> {
    let (read_command, mut all_entries) =
        (format!("XREADGROUP GROUP {group} last COUNT 500 STREAMS {key} >"), vec![]);
    loop {
        let page = parse_read_reply(&client.run_command(&read_command).await?)?;
        if page.is_empty() {
            return Ok(all_entries);
        }
        all_entries.extend(page);
    }
}

/// Returns the owner and delivery count of each pending entry of `group`.
pub async fn fetch_pending_entries(
    client: &mut Client,
    key: &str,
    group: &str,
) -> Result<BTreeMap<EntryId, (String, i64)>> {
    let rows = client.run_command(&format!("XPENDING {key} {group} - + 1000000")).await?;
    let row = |row: &Value| {
        let [id, owner, _, delivery_count] = row.as_array()? else {
            bail!("{row:?} is not a pending row")
        };
        Ok((EntryId::from_reply(id)?, (owner.as_text()?.to_owned(), delivery_count.as_integer()?)))
    };
    rows.as_array()?.iter().map(row).collect()
}

/// A row of the `BRAID.PARTITIONS` reply.
#[derive(Debug)]
pub struct Partition {
    pub shard: i64,
    pub leader: Option<i64>,
    pub replicas: Vec<i64>,
    pub entry_count: usize,
}

pub async fn fetch_partitions(client: &mut Client, key: &str) -> Result<Vec<Partition>> {
    let row = |row: &Value| {
        let replicas = row.get_field("replicas")?.as_array()?.iter().map(Value::as_integer);
        Ok(Partition {
            shard: row.get_field("shard")?.as_integer()?,
            leader: row.get_field("leader")?.as_integer().ok(),
            replicas: replicas.collect::<Result<_>>()?,
            entry_count: row.get_field("entries")?.as_integer()?.try_into()?,
        })
    };
    client
        .run_command(&format!("BRAID.PARTITIONS {key}"))
        .await?
        .as_array()?
        .iter()
        .map(row)
        .collect()
}

/// Asserts that `actual` equals `expected`. Reports only the first difference, as both are long.
#[track_caller]
pub fn assert_entries_equal(label: &str, actual: &[Entry], expected: &[Entry]) {
    for index in 0..actual.len().max(expected.len()) {
        let lengths = (actual.len(), expected.len());
        assert_eq!(
            actual.get(index),
            expected.get(index),
            "{label}, at index {index}; actual and expected lengths: {lengths:?}"
        );
    }
}
