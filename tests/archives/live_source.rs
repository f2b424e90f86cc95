//! Tests of `braid import --from` while the source stream is being modified.

use std::collections::VecDeque;
use std::net::SocketAddr;

use braid_harness::{Client, Cluster, Value};

use super::ArchiveHarness;
use super::samples::run_script;
use crate::fixture;

const ENTRY_COUNT: usize = 2000;
const MAX_STEP_COUNT: usize = 200_000;

/// Each step is one transaction that adds and reads an entry, and acknowledges and deletes another.
/// So in any consistent snapshot, the pending IDs equal the stream's entry IDs.
pub async fn assert_import_is_consistent_snapshot(
    harness: &mut ArchiveHarness,
    source_address: SocketAddr,
) {
    let mut source = Client::connect(source_address).await.unwrap();
    let padding = "x".repeat(3000);
    let build_xadd = |sequence| format!("XADD live 1-{sequence} n {padding}\n");
    let read_command = "XREADGROUP GROUP g c STREAMS live >";
    // Deleting the oldest entry acts like a trim. Deleting a newer one affects uncopied entries.
    for deleted_index in [0, ENTRY_COUNT / 2] {
        let entries: String = (1..=ENTRY_COUNT).map(build_xadd).collect();
        let setup = format!("DEL live\n{entries}XGROUP CREATE live g 0\n{read_command}");
        run_script(&mut source, &setup).await;
        let mut sequences = VecDeque::from_iter(1..=ENTRY_COUNT);
        let mut last_sequence = ENTRY_COUNT;
        let mut import = harness
            .spawn_braid(&format!("import --from redis://{source_address} --match live --replace"));
        while import.check_running().is_ok() {
            last_sequence += 1;
            assert!(last_sequence < MAX_STEP_COUNT, "the import did not finish");
            sequences.push_back(last_sequence);
            let deleted_sequence = sequences.remove(deleted_index).unwrap();
            let step = format!("{read_command}\nXACKDEL live g IDS 1 1-{deleted_sequence}");
            run_script(&mut source, &format!("MULTI\n{}{step}\nEXEC", build_xadd(last_sequence)))
                .await;
        }
        assert!(import.wait_for_exit().await.unwrap().success(), "{}", import.read_log());

        let entry_ids = extract_ids(&harness.run_commands("XRANGE live - +").await);
        let pending_ids = extract_ids(&harness.run_commands("XPENDING live g - + 9000").await);
        assert_eq!((entry_ids.len(), pending_ids.len()), (ENTRY_COUNT, ENTRY_COUNT));
        assert!(entry_ids == pending_ids, "the pending IDs differ from the entry IDs");
        let groups = harness.run_commands("XINFO GROUPS live").await;
        let last_delivered = groups.as_array().unwrap()[0].get_field("last-delivered-id").unwrap();
        assert_eq!(entry_ids.last(), Some(last_delivered));
        assert_ne!(last_delivered.as_text().unwrap(), format!("1-{last_sequence}"));
        assert_eq!(harness.run_and_format("KEYS __braid-archive:*").await, "[]");
    }
}

fn extract_ids(rows: &Value) -> Vec<Value> {
    rows.as_array().unwrap().iter().map(|row| row.as_array().unwrap()[0].clone()).collect()
}

/// The source is a Braid node, which is Redis-compatible. `servers.rs` tests a real Redis.
#[tokio::test]
async fn import_snapshots_source_stream_under_concurrent_writes() {
    let mut harness = ArchiveHarness::start(1).await;
    let source = Cluster::start(fixture::get_braid_path(), 1, &[]).await.unwrap();
    assert_import_is_consistent_snapshot(&mut harness, source.nodes[0].resp_address).await;
}
