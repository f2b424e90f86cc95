//! Damages a stopped node's log, and fills the disks of running nodes.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use braid_harness::{Node, Value, wait_until};
use rand::RngExt;
use rand::rngs::StdRng;
use tokio::time::sleep;

use super::clients::DISK_FULL;
use super::streams::{self, EVENTS, RESULTS, StreamKeys};

const FLIPPED_BIT_COUNT: usize = 8;
/// The key shares the events stream's home shard, so that writes of events are rejected too.
const FILLER_KEY: &str = "{events}:filler";
const FILLER_ENTRY_BYTES: usize = 256 << 10;
/// Enough entries for twice the largest `max-disk-mib` that a scenario may set.
const MAX_FILLER_ENTRIES: usize = (8 << 30) / FILLER_ENTRY_BYTES;
/// A node whose disk has just filled compacts its log, which may free space within seconds.
const MIN_CONSECUTIVE_REJECTIONS: u32 = 10;
const REJECTION_RETRY_DELAY: Duration = Duration::from_millis(500);

/// Finds the newest segment with records, and their end offset. The remaining bytes are zero.
fn find_newest_segment(data_dir: &Path) -> Result<(PathBuf, u64)> {
    let mut paths =
        fs::read_dir(data_dir)?.map(|file| Ok(file?.path())).collect::<Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "log"));
    paths.sort();
    for path in paths.into_iter().rev() {
        let last_offset = fs::read(&path)?.iter().rposition(|&byte| byte != 0).unwrap_or(0);
        if last_offset > 1 << 10 {
            return Ok((path, last_offset as u64 + 1));
        }
    }
    bail!("{data_dir:?} has no segment with records; let the load run for longer first")
}

/// Counts how many times `node` has quarantined its data as damaged.
pub fn count_repairs(node: &Node) -> usize {
    node.read_log().matches("moved the damaged data").count()
}

pub fn flip_bits(data_dir: &Path, rng: &mut StdRng) -> Result<String> {
    let (path, written_bytes) = find_newest_segment(data_dir)?;
    let file = File::options().read(true).write(true).open(path)?;
    for _ in 0..FLIPPED_BIT_COUNT {
        let (offset, mut byte) = (rng.random_range(0..written_bytes), [0]);
        file.read_exact_at(&mut byte, offset)?;
        file.write_all_at(&[byte[0] ^ 1 << rng.random_range(0..8)], offset)?;
    }
    Ok(format!("flip {FLIPPED_BIT_COUNT} bits of its log"))
}

pub fn truncate_log(data_dir: &Path, rng: &mut StdRng) -> Result<String> {
    let (path, written_bytes) = find_newest_segment(data_dir)?;
    let new_length = rng.random_range(written_bytes / 4..written_bytes * 3 / 4);
    File::options().write(true).open(path)?.set_len(new_length)?;
    Ok(format!("truncate its log by {} bytes", written_bytes - new_length))
}

/// Writes until writes are consistently rejected, then checks reads. Returns the MiB written.
pub async fn fill_disk(node: &Node) -> Result<usize> {
    let (mut client, value) = (node.connect().await?, "x".repeat(FILLER_ENTRY_BYTES));
    let (mut written_count, mut rejection_count) = (0, 0);
    while rejection_count < MIN_CONSECUTIVE_REJECTIONS {
        let reply =
            client.send_command(&["XADD", FILLER_KEY, "*", streams::VALUE_FIELD, &value]).await?;
        if let Value::Error(text) = &reply {
            let is_disk_full_error = String::from_utf8_lossy(text).contains(DISK_FULL);
            ensure!(is_disk_full_error, "expected a disk-full error, got {reply:?}");
            rejection_count += 1;
            sleep(REJECTION_RETRY_DELAY).await;
        } else {
            (written_count, rejection_count) = (written_count + 1, 0);
            ensure!(
                written_count < MAX_FILLER_ENTRIES,
                "the disk quota rejected none of {written_count} writes"
            );
        }
    }
    let length = client.run_command(&format!("XLEN {FILLER_KEY}")).await?.as_integer()?;
    ensure!(
        length == written_count as i64,
        "{written_count} writes were acknowledged, but XLEN is {length}"
    );
    let range_reply = client
        .run_command("XRANGE events - + COUNT 1")
        .await
        .context("reading from a full disk")?;
    ensure!(
        streams::parse_entries(&range_reply)?.len() == 1,
        "expected 1 entry from a full disk, got {range_reply:?}"
    );
    Ok((written_count * FILLER_ENTRY_BYTES) >> 20)
}

/// Trims, and waits until each key's home shard accepts writes. Nodes free space independently.
pub async fn free_disk_space(node: &Node, keys: &StreamKeys) -> Result<()> {
    let mut client = node.connect().await?;
    client
        .run_command(&format!("XTRIM {FILLER_KEY} MAXLEN 0"))
        .await
        .context("trimming a full disk")?;
    for hash_tag in [&keys[EVENTS], &keys[RESULTS]] {
        let write_command =
            ["XADD", &format!("{{{hash_tag}}}:write-test"), "*", streams::VALUE_FIELD, ""];
        wait_until("free disk space", async || {
            Ok((!client.send_command(&write_command).await?.is_error()).then_some(()))
        })
        .await?;
    }
    Ok(())
}
