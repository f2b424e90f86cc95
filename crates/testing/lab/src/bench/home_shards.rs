//! Selects keys by their home shard.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use braid_harness::{Client, Value};

use crate::shard_status::query_shards;

/// Bounds the search for hash tags, because a shard may be the home of no key.
const CANDIDATE_TAGS_PER_SHARD: usize = 32;

/// Selects two `keys` with different home shards, or any two on Redis or a single node.
pub async fn select_cross_shard_keys<'a>(
    client: &mut Client,
    keys: &'a [String],
) -> Result<[&'a str; 2]> {
    let first_home = get_home_shard(client, &keys[0]).await?;
    for key in &keys[1..] {
        if first_home.is_none() || get_home_shard(client, key).await? != first_home {
            return Ok([&keys[0], key]);
        }
    }
    eprintln!("warning: all keys have the same home shard, so no command is cross-shard");
    Ok([&keys[0], &keys[1]])
}

/// Returns one hash tag, including its braces, for each home shard of a Braid cluster.
pub async fn list_home_shard_tags(client: &mut Client) -> Result<Vec<String>> {
    let shard_count = query_shards(client).await.context("BRAID.CLUSTER failed")?.len();
    let mut tags = BTreeMap::new();
    for index in 0..shard_count * CANDIDATE_TAGS_PER_SHARD {
        let tag = format!("{{{index}}}");
        tags.entry(get_home_shard(client, &tag).await?).or_insert(tag);
        if tags.len() == shard_count {
            break;
        }
    }
    Ok(tags.into_values().collect())
}

/// Returns the home shard of `key`, or `None` on Redis. Creates a temporary stream at `key`,
/// because `BRAID.PARTITIONS` accepts only streams.
async fn get_home_shard(client: &mut Client, key: &str) -> Result<Option<i64>> {
    client.run_command(&format!("XADD {key} * f v")).await?;
    let partitions = client.send_command(&["BRAID.PARTITIONS", key]).await?;
    client.run_command(&format!("DEL {key}")).await?;
    if matches!(&partitions, Value::Error(text) if text.starts_with(b"ERR unknown command")) {
        return Ok(None);
    }
    let home = partitions.as_array()?.first().context("the stream has no partition")?;
    home.get_field("shard")?.as_integer().map(Some)
}
