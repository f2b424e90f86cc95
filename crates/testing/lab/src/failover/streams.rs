//! Creates the streams that a run checks, parses their replies and reads their final state.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use braid_checker::{Entry, FinalState, Tag};
use braid_harness::{Client, Value};
use braid_protocol::EntryId;

/// The stream that producers write, and that readers and the consumer group read.
pub const EVENTS: usize = 0;
/// The stream that consumers write before acknowledging. It uses another home shard if possible.
pub const RESULTS: usize = 1;
/// The stream with a short history for linearizability checks, in the home shard of `EVENTS`.
pub const PROBE: usize = 2;
pub const GROUP: &str = "workers";
pub const VALUE_FIELD: &str = "v";
const PAGE_ENTRY_COUNT: usize = 2_000;

pub type StreamKeys = [String; 3];

/// Returns the keys, and the shard of each partition of `EVENTS`. The first is its home shard.
pub async fn create_streams(
    client: &mut Client,
    shard_count: u16,
) -> Result<(StreamKeys, Vec<u16>)> {
    let partitions = create_stream(client, "events").await?;
    // The idempotency window must outlast any fault, so that every retry is deduplicated.
    client.run_command("XCFGSET events IDMP-DURATION 86400 IDMP-MAXSIZE 10000").await?;
    create_stream(client, "{events}:probe").await?;
    let mut hash_tags = find_hash_tags(client, shard_count.min(2).into()).await?;
    let results = format!("{{{}}}:results", hash_tags.pop().unwrap_or_default());
    create_stream(client, &results).await?;
    Ok((["events".to_owned(), results, "{events}:probe".to_owned()], partitions))
}

/// Finds `count` hash tags with distinct home shards. The first maps to that of `EVENTS`.
pub async fn find_hash_tags(client: &mut Client, count: usize) -> Result<Vec<String>> {
    let (mut hash_tags, mut homes) = (Vec::new(), BTreeSet::new());
    for hash_tag in ["events".to_owned()].into_iter().chain((1..100).map(|it| format!("home{it}")))
    {
        let key = format!("{{{hash_tag}}}:trial");
        if homes.insert(create_stream(client, &key).await?[0]) {
            hash_tags.push(hash_tag);
        }
        client.run_command(&format!("DEL {key}")).await?;
        if hash_tags.len() == count {
            return Ok(hash_tags);
        }
    }
    anyhow::bail!("100 hash tags map to fewer than {count} home shards")
}

async fn create_stream(client: &mut Client, key: &str) -> Result<Vec<u16>> {
    client.run_command(&format!("XGROUP CREATE {key} {GROUP} 0 MKSTREAM")).await?;
    let partitions = client.run_command(&format!("BRAID.PARTITIONS {key}")).await?;
    partitions.as_array()?.iter().map(|partition| partition.get_number("shard")).collect()
}

pub async fn read_final_state(client: &mut Client, key: &str) -> Result<FinalState> {
    let mut final_state = FinalState::default();
    loop {
        let after = final_state.entries.last().map_or(EntryId::MIN, |entry| entry.id);
        let page = parse_entries(
            &client
                .run_command(&format!("XRANGE {key} ({after} + COUNT {PAGE_ENTRY_COUNT}"))
                .await?,
        )?;
        let has_advanced = page.last().is_some_and(|entry| entry.id > after);
        final_state.entries.extend(page);
        if !has_advanced {
            break;
        }
    }
    let groups = client.run_command(&format!("XINFO GROUPS {key}")).await?;
    let group = get_element(&groups, 0)?;
    final_state.last_delivered = parse_id(group.get_field("last-delivered-id")?)?;
    let count = group.get_number::<u64>("pending")? + 1;
    for row in
        client.run_command(&format!("XPENDING {key} {GROUP} - + {count}")).await?.as_array()?
    {
        final_state
            .pending
            .push((parse_id(get_element(row, 0)?)?, get_element(row, 1)?.as_text()?.parse()?));
    }
    Ok(final_state)
}

pub fn get_element(array: &Value, index: usize) -> Result<&Value> {
    array
        .as_array()?
        .get(index)
        .with_context(|| format!("{array:?} has no element at index {index}"))
}

pub fn parse_id(value: &Value) -> Result<EntryId> {
    Ok(value.as_text()?.parse()?)
}

pub fn parse_entries(array: &Value) -> Result<Vec<Entry>> {
    let entry = |entry: &Value| {
        let tag = match get_element(entry, 1)?.as_array() {
            Ok([field, value]) if field.as_bytes()? == VALUE_FIELD.as_bytes() => {
                Tag::from_payload(value.as_bytes()?)
            }
            _ => None,
        };
        Ok(Entry { id: parse_id(get_element(entry, 0)?)?, tag })
    };
    array.as_array()?.iter().map(entry).collect()
}

/// Parses the reply to an `XREAD` or `XREADGROUP` of one stream.
pub fn parse_read_reply(reply: &Value) -> Result<Vec<Entry>> {
    if reply.is_null() {
        Ok(Vec::new())
    } else {
        parse_entries(get_element(get_element(reply, 0)?, 1)?)
    }
}
