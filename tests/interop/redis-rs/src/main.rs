//! A producer, a group consumer and a tailing reader using the `redis` crate, for
//! `braid-lab interop`.

use anyhow::{Context, Result, bail, ensure};
use redis::streams::StreamReadOptions;
use redis::{Client, Connection, TypedCommands};

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [role, port, key] = &arguments[..] else { bail!("expected ROLE PORT KEY") };
    let mut redis = Client::open(format!("redis://127.0.0.1:{port}"))?.get_connection()?;
    match role.as_str() {
        "produce" => produce_entries(&mut redis, key),
        "work" => consume_entries(&mut redis, key),
        "tail" => tail_stream(&mut redis, key),
        _ => bail!("unknown role {role:?}; expected produce, work or tail"),
    }
}

fn produce_entries(redis: &mut Connection, key: &str) -> Result<()> {
    (0..u64::MAX).try_for_each(|number| {
        let id = redis.xadd(key, "*", &[("n", number)])?.context("XADD returned no ID")?;
        println!("{id} {number}");
        Ok(())
    })
}

fn consume_entries(redis: &mut Connection, key: &str) -> Result<()> {
    redis.xgroup_create_mkstream(key, "workers", "$")?;
    let options = StreamReadOptions::default().group("workers", "rust").count(10).block(1000);
    loop {
        for id in read_entries(redis, key, ">", &options)? {
            ensure!(redis.xack(key, "workers", &[&id])? == 1, "{id} was not pending");
        }
    }
}

fn tail_stream(redis: &mut Connection, key: &str) -> Result<()> {
    let (mut last_id, options) = ("0".to_owned(), StreamReadOptions::default().block(0));
    loop {
        last_id = read_entries(redis, key, &last_id, &options)?
            .pop()
            .context("BLOCK 0 returned no entries")?;
    }
}

/// Reads the entries after `after_id`, prints them, and returns their IDs.
fn read_entries(
    redis: &mut Connection,
    key: &str,
    after_id: &str,
    options: &StreamReadOptions,
) -> Result<Vec<String>> {
    let streams = redis.xread_options(&[key], &[after_id], options)?.unwrap_or_default().keys;
    let entries = streams.into_iter().flat_map(|stream| stream.ids);
    entries
        .map(|entry| {
            println!("{} {}", entry.id, entry.get::<u64>("n").context("field n is missing")?);
            Ok(entry.id)
        })
        .collect()
}
