//! Space reclamation, segment preallocation, and snapshot installation.

use super::*;

fn sum_payload_bytes(disk: &SimDisk) -> u64 {
    let names = disk.list_files().unwrap().into_iter().filter(|name| !name.starts_with("state."));
    names.map(|name| disk.get_file_size(&name).unwrap()).sum()
}

#[test]
fn full_disk_reclaims_space_despite_idle_group() {
    let disk = SimDisk::new(0);
    disk.set_capacity(8 << 20);
    let mut replica = TestReplica::open(&disk, make_options()).unwrap();
    let (idle_group, mut idle_state) = replica.storage.open_group(RaftGroupId::Catalog).unwrap();
    idle_group.log().append([make_entry(0, 1)], Result::unwrap);
    idle_state.set_applied(0, Bytes::new());
    let mut entry_count = 0;
    while !replica.storage.is_full() {
        replica.append_and_apply(make_entry(entry_count, 5000));
        entry_count += 1;
    }
    let full_bytes = sum_payload_bytes(&disk);
    replica.state.free_batches(
        &(0..entry_count).filter(|it| it % 10 > 0).map(make_batch_name).collect::<Vec<_>>(),
    );
    replica.append_and_apply(make_entry(entry_count, 1));
    replica.advance_time(1).unwrap();
    assert!(idle_group.is_checkpoint_due());
    idle_state.freeze().write().unwrap();
    replica.advance_time(6).unwrap();
    assert_eq!(idle_group.get_purge_index(None), Some(0));
    assert!(!replica.storage.is_full() && sum_payload_bytes(&disk) < full_bytes / 5);
    disk.simulate_power_loss();
    let replica = TestReplica::open(&disk, make_options()).unwrap();
    for index in 0..entry_count {
        let expected = (index % 10 == 0).then(|| make_batch(index, 5000));
        assert_eq!(replica.group.read_batch(make_batch_name(index)).unwrap(), expected);
    }
}

#[test]
fn compaction_reclaims_segments_more_than_half_live() {
    let disk = SimDisk::new(0);
    let mut replica = TestReplica::open(&disk, make_options()).unwrap();
    (0..900).for_each(|index| replica.append_and_apply(make_entry(index, 2000)));
    replica.state.free_batches(&(0..900).step_by(3).map(make_batch_name).collect::<Vec<_>>());
    replica.append_and_apply(make_entry(900, 1));
    replica.advance_time(6).unwrap();
    assert!(sum_payload_bytes(&disk) < 700 * 2000, "{} bytes in use", sum_payload_bytes(&disk));
    for index in 0..900 {
        let expected = (index % 3 > 0).then(|| make_batch(index, 2000));
        assert_eq!(replica.group.read_batch(make_batch_name(index)).unwrap(), expected);
    }
}

#[test]
fn preallocation_is_incremental_and_only_for_small_commits() {
    let disk = SimDisk::new(0);
    let mut replica =
        TestReplica::open(&disk, Options { max_segment_bytes: 32 << 20, ..make_options() })
            .unwrap();
    let mut append_and_get_preallocated_size = |indexes: std::ops::Range<u64>, value_bytes| {
        indexes.for_each(|index| replica.append_and_apply(make_entry(index, value_bytes)));
        replica.advance_time(1).unwrap();
        disk.get_file_size("spare").unwrap_or(0)
    };
    assert_eq!(append_and_get_preallocated_size(0..100, 100_000), 0);
    let sizes = [100, 101, 102].map(|index| append_and_get_preallocated_size(index..index + 1, 10));
    assert_eq!(sizes, [256 << 10, 512 << 10, 768 << 10]);
    // A partially preallocated segment is also usable.
    append_and_get_preallocated_size(103..120, 100_000);
    disk.simulate_power_loss();
    let replica = TestReplica::open(&disk, make_options()).unwrap();
    assert_eq!(replica.group.log().last_index(), Some(119));
}

#[test]
fn snapshot_pins_freed_batches_and_installs_atomically() {
    let (source_disk, target_disk) = (SimDisk::new(0), SimDisk::new(1));
    let [mut source, mut target] =
        [&source_disk, &target_disk].map(|it| TestReplica::open(it, make_options()).unwrap());
    for index in 0..100 {
        source.state.put(&[index as u8], vec![1; 300].into()).unwrap();
        source.append_and_apply(make_entry(index, 5000));
    }
    let digest = source.state.compute_digest().unwrap();
    let mut snapshot = source.state.freeze().write().unwrap().unwrap();
    source.state.free_batches(&(0..100).map(make_batch_name).collect::<Vec<_>>());
    source.append_and_apply(make_entry(100, 1));
    source.advance_time(8).unwrap();
    let applied = snapshot.applied().clone();
    let chunks: Vec<_> = std::iter::from_fn(|| snapshot.read_next_chunk(20_000).unwrap()).collect();
    drop(snapshot);
    source.advance_time(1).unwrap();
    assert!(sum_payload_bytes(&source_disk) < 200_000);

    target.state.put(b"stale", Bytes::new()).unwrap();
    for chunk_count in [chunks.len() - 1, chunks.len()] {
        let mut receiver = target.group.receive_snapshot().unwrap();
        for chunk in &chunks[..chunk_count] {
            receiver.stage_chunk(chunk.clone()).unwrap();
            target.advance_time(1).unwrap();
        }
        assert_eq!(
            target.state.install_snapshot(receiver, applied.clone()).is_ok(),
            chunk_count == chunks.len()
        );
        assert_eq!(target.state.compute_digest().unwrap() == digest, chunk_count == chunks.len());
    }
    target_disk.simulate_power_loss();
    let mut target = TestReplica::open(&target_disk, make_options()).unwrap();
    target.advance_time(4).unwrap();
    assert_eq!(
        (target.state.compute_digest().unwrap(), target.state.applied()),
        (digest, Some(&applied))
    );
    assert_eq!(target.group.read_batch(make_batch_name(7)).unwrap(), Some(make_batch(7, 5000)));
    target.storage.remove_group(target.group.id()).unwrap();
    assert!(target.group.read_batch(make_batch_name(7)).is_err());
    target.storage.run_maintenance(target.now * 2).unwrap();
    assert!(sum_payload_bytes(&target_disk) < 200_000);
}
