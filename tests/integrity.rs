//! Tests that a single node detects damage before it returns a wrong reply, and tolerates
//! recoverable faults.

use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use braid_harness::{Client, Node, wait_until};
use memchr::memmem;

use crate::fixture::{self, assert_contains_all};
use crate::replies;
use crate::web::metrics::scrape_metrics;

const PAGE_BYTES: usize = 4096;
const BRANCH_PAGE_TYPE: u8 = 2;

fn list_segments(node: &Node) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(&node.data_dir).unwrap().map(|file| file.unwrap().path());
    let mut paths: Vec<_> = paths.filter(|it| it.extension() == Some("log".as_ref())).collect();
    paths.sort();
    paths
}

fn flip_bit(path: &Path, offset: usize) {
    let file = std::fs::File::options().read(true).write(true).open(path).unwrap();
    let mut byte = [0];
    file.read_exact_at(&mut byte, offset as u64).unwrap();
    file.write_all_at(&[byte[0] ^ 1], offset as u64).unwrap();
}

/// Returns the end offset of the middle separator key, or `None` unless `page` is a branch page of
/// a large table. The layout is an 8-byte header, 24 bytes per child, then each key's end offset.
fn find_middle_separator_end(page: &[u8]) -> Option<usize> {
    let key_count = usize::from(u16::from_le_bytes([page[2], page[3]]));
    let entry = page.get(8 + 24 * (key_count + 1) + 4 * (key_count / 2)..)?.first_chunk()?;
    let end = u32::from_le_bytes(*entry) as usize;
    (page[0] == BRANCH_PAGE_TYPE && key_count >= 20 && (2..PAGE_BYTES).contains(&end))
        .then_some(end)
}

async fn add_entries(client: &mut Client, key: &str, entry_count: usize, value: &str) {
    let entries = vec![vec!["field".into(), value.into()]; entry_count];
    replies::append_entries(client, key, entries).await.unwrap();
}

#[tokio::test]
async fn corrupt_separator_key_is_detected_before_wrong_reply() {
    let mut cluster = fixture::start_cluster(1, &["--partitions", "1"]).await;
    let node = &mut cluster.nodes[0];
    let mut client = node.connect().await.unwrap();
    let keys: Vec<_> = (0..5000).map(|number| format!("stream:{number:04}")).collect();
    let commands: Vec<_> = keys.iter().map(|key| vec!["XADD", key, "*", "a", "b"]).collect();
    client.send_pipeline(&commands).await.unwrap();
    let (path, value) = (node.data_dir.join("state.redb"), "x".repeat(1_000_000));
    for number in 0..150 {
        client
            .send_command(&["SET", &format!("padding:{number}"), &value])
            .await
            .unwrap()
            .into_result()
            .unwrap();
    }
    node.terminate().await.unwrap();

    // It is unknown which copies of a branch page are live, so flip one bit in each.
    let (database, mut flip_count) = (std::fs::read(&path).unwrap(), 0);
    assert!(database.len() > 128 << 20);
    for (page_number, page) in database.chunks(PAGE_BYTES).enumerate() {
        if let Some(separator_end) = find_middle_separator_end(page) {
            flip_bit(&path, page_number * PAGE_BYTES + separator_end - 2);
            flip_count += 1;
        }
    }
    assert!(flip_count > 0);

    node.start().unwrap();
    if node.wait_until_ready().await.is_ok()
        && let Ok(mut client) = node.connect().await
    {
        for key in &keys {
            let Ok(length) = client.run_command(&format!("XLEN {key}")).await else { break };
            assert_eq!(length.as_integer().unwrap(), 1, "the length of {key}");
        }
    }
    assert_eq!(node.wait_for_exit().await.unwrap().code(), Some(1));
    assert_contains_all(
        &node.read_log(),
        &["state.redb is damaged", "does not match its checksum"],
    );
}

#[tokio::test]
async fn startup_fails_if_newest_segment_was_deleted() {
    let mut cluster = fixture::start_cluster(1, &[]).await;
    let node = &mut cluster.nodes[0];
    add_entries(&mut node.connect().await.unwrap(), "s", 100, "old").await;
    node.terminate().await.unwrap();
    node.start().unwrap();
    node.wait_until_ready().await.unwrap();
    add_entries(&mut node.connect().await.unwrap(), "s", 1000, "new").await;
    node.kill().unwrap();
    let newest_segment = list_segments(node).pop().unwrap();
    std::fs::remove_file(&newest_segment).unwrap();
    assert_contains_all(
        &fixture::get_startup_error(node).await,
        &[newest_segment.to_str().unwrap(), "is missing"],
    );
}

#[tokio::test]
async fn single_node_reports_unread_damage_and_keeps_serving() {
    let mut cluster = fixture::start_cluster(1, &[]).await;
    let node = &mut cluster.nodes[0];
    let mut client = node.connect().await.unwrap();
    add_entries(&mut client, "unread", 1, "nobody reads this").await;
    // After this much log, startup no longer replays the first segment.
    for _ in 0..80 {
        add_entries(&mut client, "padding", 1, &"x".repeat(1 << 20)).await;
    }
    assert_eq!(scrape_metrics(node, "").await["braid_disk_damaged"], 0.0);
    node.terminate().await.unwrap();
    let path = &list_segments(node)[0];
    flip_bit(path, memmem::find(&std::fs::read(path).unwrap(), b"nobody reads this").unwrap());

    node.start().unwrap();
    node.wait_until_ready().await.unwrap();
    let scrub_wait = wait_until("the scrubber to report the damage", async || {
        Ok((scrape_metrics(node, "").await["braid_disk_damaged"] == 1.0).then_some(()))
    });
    scrub_wait.await.unwrap();
    assert_contains_all(&node.read_log(), &[&format!("{} is damaged", path.display())]);
    let mut client = node.connect().await.unwrap();
    add_entries(&mut client, "other", 1, "value").await;
    assert_eq!(replies::read_stream(&mut client, "other").await.unwrap().len(), 1);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn node_retries_open_after_descriptor_exhaustion() {
    use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

    let mut cluster = fixture::start_cluster(1, &[]).await;
    let node = &mut cluster.nodes[0];
    let mut client = node.connect().await.unwrap();
    let pid = Pid::from_raw(node.process_mut().unwrap().pid() as i32);
    let no_descriptors = Rlimit { current: Some(0), ..getrlimit(Resource::Nofile) };
    let original_limit = prlimit(pid, Resource::Nofile, no_descriptors).unwrap();
    // Too large for the first segment, so the node must create another.
    let value = "x".repeat(2 << 20);
    tokio::join!(add_entries(&mut client, "s", 1, &value), async {
        let is_waiting = async || Ok(node.read_log().contains("retrying file open").then_some(()));
        wait_until("an open to fail", is_waiting).await.unwrap();
        prlimit(pid, Resource::Nofile, original_limit).unwrap();
    });
    assert_eq!(replies::read_stream(&mut client, "s").await.unwrap().len(), 1);
}
