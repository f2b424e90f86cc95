//! Interrupted snapshot transfers, and log retention during a transfer.

use std::ops::Range;

use braid_storage::{Snapshot, SnapshotReceiver};

use super::*;

const BATCH_BYTES: usize = 5000;
const CHUNK_BYTES: usize = 20_000;

fn open_replica(options: Options) -> TestReplica {
    TestReplica::open(&SimDisk::new(0), options).unwrap()
}

/// Adds a batch and a row for each index, and returns a snapshot.
fn add_entries(source: &mut TestReplica, indexes: Range<u64>) -> Snapshot {
    for index in indexes {
        source.state.put(&index.to_be_bytes(), vec![1; 1000].into()).unwrap();
        source.append_and_apply(make_entry(index, BATCH_BYTES));
    }
    source.state.freeze().write().unwrap().unwrap()
}

/// Resumes a transfer for at most `max_chunks`, and returns the number of bytes sent.
fn transfer_chunks(
    snapshot: &Snapshot,
    receiver: &mut SnapshotReceiver,
    max_chunks: usize,
) -> usize {
    let mut snapshot = snapshot.clone();
    snapshot.seek(receiver.resume(snapshot.applied()));
    let mut sent_bytes = 0;
    for chunk in
        std::iter::from_fn(|| snapshot.read_next_chunk(CHUNK_BYTES).unwrap()).take(max_chunks)
    {
        sent_bytes += chunk.size_bytes();
        receiver.stage_chunk(chunk).unwrap();
    }
    sent_bytes
}

#[test]
fn resumed_transfer_does_not_resend_chunks() {
    let (mut source, mut target) = (open_replica(make_options()), open_replica(make_options()));
    let snapshot = add_entries(&mut source, 0..60);
    let expected =
        transfer_chunks(&snapshot, &mut target.group.receive_snapshot().unwrap(), usize::MAX);
    let mut receiver = target.group.receive_snapshot().unwrap();
    let sent_bytes: usize = (0..40).map(|_| transfer_chunks(&snapshot, &mut receiver, 1)).sum();
    assert_eq!(sent_bytes, expected);
    target.state.install_snapshot(receiver, snapshot.applied().clone()).unwrap();
    assert_eq!(target.state.compute_digest().unwrap(), source.state.compute_digest().unwrap());
}

#[test]
fn later_snapshot_reuses_staged_batches_and_drops_deleted_data() {
    // Interrupts the transfer during the batches, during the rows, and after the last chunk.
    for (chunk_count, max_resent_batches) in [(10, 50), (22, 20), (usize::MAX, 20)] {
        let (mut source, mut target) = (open_replica(make_options()), open_replica(make_options()));
        let mut receiver = target.group.receive_snapshot().unwrap();
        transfer_chunks(&add_entries(&mut source, 0..60), &mut receiver, chunk_count);

        source.state.free_batches(&[0, 1, 17, 29, 30, 59].map(make_batch_name));
        source.state.delete(&3_u64.to_be_bytes()).unwrap();
        let mut sent_bytes = transfer_chunks(&add_entries(&mut source, 60..62), &mut receiver, 1);
        source.state.free_batches(&[2, 60].map(make_batch_name));
        let snapshot = add_entries(&mut source, 62..64);
        sent_bytes += transfer_chunks(&snapshot, &mut receiver, usize::MAX);
        assert!(sent_bytes < max_resent_batches * BATCH_BYTES, "{chunk_count}: {sent_bytes}");

        target.state.install_snapshot(receiver, snapshot.applied().clone()).unwrap();
        assert_eq!(target.state.compute_digest().unwrap(), source.state.compute_digest().unwrap());
        assert_eq!(
            target.group.read_batch(make_batch_name(7)).unwrap(),
            Some(make_batch(7, BATCH_BYTES))
        );
        assert_eq!(target.group.read_batch(make_batch_name(17)).unwrap(), None);
    }
}

#[test]
fn earlier_snapshot_replaces_all_staged_data() {
    let (mut source, mut target) = (open_replica(make_options()), open_replica(make_options()));
    let earlier = add_entries(&mut source, 0..20);
    let expected = source.state.compute_digest().unwrap();
    source.state.free_batches(&[make_batch_name(5)]);
    let mut receiver = target.group.receive_snapshot().unwrap();
    transfer_chunks(&add_entries(&mut source, 20..40), &mut receiver, 10);
    transfer_chunks(&earlier, &mut receiver, usize::MAX);
    target.state.install_snapshot(receiver, earlier.applied().clone()).unwrap();
    assert_eq!(target.state.compute_digest().unwrap(), expected);
}

#[test]
fn repair_log_retention_is_bounded_by_limit_and_free_space() {
    let disk = SimDisk::new(0);
    let options = Options { retained_log_bytes: 0, reserve_bytes: 1 << 20, ..make_options() };
    let mut replica = TestReplica::open(&disk, options).unwrap();
    add_entries(&mut replica, 0..100);
    assert!(replica.group.can_retain_log(80, 0));
    assert!(!replica.group.can_retain_log(0, 0));
    assert!(replica.group.can_retain_log(0, 500_000));

    disk.set_available_bytes(Some((1 << 20) + 200_000));
    replica.storage.run_maintenance(Duration::from_secs(1)).unwrap();
    assert!(!replica.storage.is_full());
    assert!(!replica.group.can_retain_log(0, 500_000));
}
