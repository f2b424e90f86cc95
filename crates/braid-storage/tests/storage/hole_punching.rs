//! The quota counts only used database pages, and free pages are returned to the file system.

use std::os::unix::fs::MetadataExt;

use braid_storage::RealDisk;

use crate::*;

const VALUE_BYTES: usize = 1000;

#[test]
fn deleting_rows_frees_quota_and_disk_space() {
    let directory = tempfile::tempdir().unwrap();
    let disk = RealDisk::new(directory.path());
    let get_disk_bytes = || directory.path().join("state.redb").metadata().unwrap().blocks() * 512;
    let options = Options { quota_bytes: Some(32 << 20), ..make_scrub_options() };
    let mut replica = TestReplica::open(&disk, options.clone()).unwrap();
    replica.storage.set_repairable(true);
    let mut row_count = 0;
    while !replica.storage.is_full() {
        replica.write_rows(row_count..row_count + 1000, Some(VALUE_BYTES));
        row_count += 1000;
        replica.advance_time(1).unwrap();
    }
    // A quarter of the quota is reserved.
    assert!((22_000..=25_000).contains(&row_count), "full at {row_count} rows");
    assert!(get_disk_bytes() > 22 << 20);

    // Retains the newest rows, so that truncating the file cannot free the space.
    let retained_rows = row_count - 1000..row_count;
    replica.write_rows(0..retained_rows.start, None);
    replica.advance_time(5).unwrap();
    assert!(!replica.storage.is_full());
    assert!(get_disk_bytes() < 3 << 20, "{} bytes are in use", get_disk_bytes());
    replica.check_rows(retained_rows.clone(), VALUE_BYTES).unwrap();

    replica.write_rows(0..5000, Some(VALUE_BYTES));
    drop(replica);
    let replica = TestReplica::open(&disk, options).unwrap();
    assert!(!replica.storage.is_full());
    replica
        .check_rows(0..5000, VALUE_BYTES)
        .and(replica.check_rows(retained_rows, VALUE_BYTES))
        .unwrap();
}

#[test]
fn snapshot_pins_pages_until_dropped() {
    let (disk, target_disk) = (SimDisk::new(0), SimDisk::new(1));
    let get_used_bytes = || disk.get_space().map(|it| it.total_bytes - it.available_bytes).unwrap();
    let mut source =
        TestReplica::open(&disk, Options { row_cache_bytes: 0, ..make_options() }).unwrap();
    source.write_rows(0..4000, Some(VALUE_BYTES));
    let mut snapshot = source.group.create_snapshot().unwrap().unwrap();
    source.write_rows(0..4000, None);
    source.write_rows(4000..4001, Some(VALUE_BYTES));
    source.advance_time(5).unwrap();

    let mut target = TestReplica::open(&target_disk, make_options()).unwrap();
    let mut receiver = target.group.receive_snapshot().unwrap();
    while let Some(chunk) = snapshot.read_next_chunk(1 << 20).unwrap() {
        receiver.stage_chunk(chunk).unwrap();
    }
    target.state.install_snapshot(receiver, snapshot.applied().clone()).unwrap();
    target.check_rows(0..4000, VALUE_BYTES).unwrap();

    assert!(get_used_bytes() > 4_000_000);
    drop(snapshot);
    source.advance_time(4).unwrap();
    assert!(get_used_bytes() < 500_000, "{} bytes are in use", get_used_bytes());
}
