//! Damage detection, disk failures, and data directory validation.

use std::sync::mpsc::channel;

use braid_storage::{Error, RealDisk};

use super::*;

const FIRST_SEGMENT: &str = "0000000001.log";

fn get_open_error(disk: &(impl Disk + Clone)) -> Error {
    TestReplica::open(disk, make_options()).err().expect("expected the open to fail")
}

/// Appends two entries and simulates a power loss. Returns the offset of the second entry's frame.
fn crash_after_two_entries(disk: &SimDisk, is_sealed: bool) -> usize {
    let mut replica = TestReplica::open(disk, make_options()).unwrap();
    replica.append_and_apply(make_entry(0, 20));
    let second_frame_offset = 64 + replica.group.log().size_bytes().next_multiple_of(8) as usize;
    replica.append_and_apply(make_entry(1, 20));
    if is_sealed {
        replica.storage.close().unwrap();
    }
    disk.discard_unsynced_writes();
    disk.simulate_power_loss();
    second_frame_offset
}

#[test]
fn corruption_is_treated_as_torn_tail_only_in_last_frame() {
    for offset in (0..250).step_by(9) {
        for is_sealed in [false, true] {
            let disk = SimDisk::new(0);
            let second_frame_offset = crash_after_two_entries(&disk, is_sealed);
            disk.flip_bit(FIRST_SEGMENT, offset);
            match TestReplica::open(&disk, make_options()) {
                Ok(replica) => {
                    assert!(offset >= second_frame_offset && !is_sealed, "{offset}");
                    assert_eq!(replica.group.log().read(0..9, 999).unwrap(), [make_entry(0, 20)]);
                }
                Err(Error::Damaged(damage)) => {
                    assert!(offset < second_frame_offset || is_sealed, "{offset}");
                    assert!(damage.file.ends_with(FIRST_SEGMENT) && damage.offset <= offset as u64);
                }
                Err(error) => panic!("{error}"),
            }
        }
    }
}

#[test]
fn truncated_segment_is_damage_even_at_frame_boundary() {
    for extra_bytes in [0, 9, 4000] {
        let disk = SimDisk::new(0);
        let end = (crash_after_two_entries(&disk, false) + extra_bytes) as u64;
        disk.open_file(FIRST_SEGMENT).unwrap().resize(end).unwrap();
        let Error::Damaged(damage) = get_open_error(&disk) else { panic!("expected damage") };
        assert_eq!((&*damage.file, damage.offset), ("sim/0000000001.log", end));
    }
}

#[test]
fn runtime_damage_is_reported_until_files_are_moved() {
    let disk = SimDisk::new(0);
    let mut replica = TestReplica::open(&disk, make_options()).unwrap();
    (0..40).for_each(|index| replica.append_and_apply(make_entry(index, 5000)));
    replica.advance_time(2).unwrap();
    disk.flip_bit(FIRST_SEGMENT, 1000);
    std::assert_matches!(replica.group.read_batch(make_batch_name(0)), Err(Error::Damaged(_)));
    drop(replica);
    std::assert_matches!(get_open_error(&disk), Error::Damaged(it) if it.file.ends_with(FIRST_SEGMENT));
    assert_eq!(Storage::move_damaged_files(&disk).unwrap(), "sim/damaged-1");
    assert_eq!(TestReplica::open(&disk, make_options()).unwrap().state.applied(), None);
}

#[test]
fn missing_file_is_reported_as_damage() {
    for file in ["identity", "state.redb", "state.checksums", "log-position", FIRST_SEGMENT] {
        let disk = SimDisk::new(0);
        crash_after_two_entries(&disk, true);
        disk.remove_file(file).unwrap();
        std::assert_matches!(get_open_error(&disk), Error::Damaged(it) if it.file.ends_with(file));
    }
}

const SECOND_SEGMENT: &str = "0000000002.log";

/// Syncs entries to a second segment, which no checkpoint references, and then kills the node.
fn kill_after_restart_and_write(disk: &SimDisk) {
    crash_after_two_entries(disk, true);
    let mut replica = TestReplica::open(disk, make_options()).unwrap();
    (2..5).for_each(|index| replica.append_and_apply(make_entry(index, 100)));
    replica.kill(disk);
}

#[test]
fn deleted_newest_segment_is_detected_at_open() {
    for loses_power in [false, true] {
        let disk = SimDisk::new(0);
        kill_after_restart_and_write(&disk);
        if loses_power {
            disk.discard_unsynced_writes();
            disk.simulate_power_loss();
        }
        disk.remove_file(SECOND_SEGMENT).unwrap();
        std::assert_matches!(get_open_error(&disk), Error::Damaged(it) if it.file.ends_with(SECOND_SEGMENT));
    }
}

#[test]
fn zeroed_end_of_newest_segment_is_detected_at_open() {
    // Starts in the header, at the first frame, and within each of the three entries.
    for start in [0, 32, 100, 300, 500] {
        let disk = SimDisk::new(0);
        kill_after_restart_and_write(&disk);
        overwrite_file(&disk, SECOND_SEGMENT, start, &[0; 4096]);
        std::assert_matches!(get_open_error(&disk), Error::Damaged(it) if it.file.ends_with(SECOND_SEGMENT));
    }
}

#[test]
fn truncated_database_files_are_detected_at_open() {
    for name in ["state.redb", "state.checksums"] {
        for size in [0, 6] {
            let disk = SimDisk::new(0);
            crash_after_two_entries(&disk, true);
            disk.open_file(name).unwrap().resize(size).unwrap();
            std::assert_matches!(get_open_error(&disk), Error::Damaged(_));
        }
    }
    let disk = SimDisk::new(0);
    crash_after_two_entries(&disk, true);
    disk.open_file("state.redb")
        .unwrap()
        .resize(disk.get_file_size("state.redb").unwrap() - 4096)
        .unwrap();
    std::assert_matches!(get_open_error(&disk), Error::Damaged(it) if it.reason.contains("truncated"));
}

#[test]
fn failed_sync_is_never_acknowledged_or_retried() {
    let (disk, (sender, results)) = (SimDisk::new(0), channel());
    let replica = TestReplica::open(&disk, make_options()).unwrap();
    disk.fail_next_sync();
    for index in 0..2 {
        let sender = sender.clone();
        replica
            .group
            .log()
            .append([make_entry(index, 1)], move |it| sender.send(it.is_ok()).unwrap());
        assert!(replica.storage.flush_log().is_err());
    }
    assert_eq!(results.try_iter().collect::<Vec<_>>(), [false, false]);
}

#[test]
fn open_fails_on_newer_format_version() {
    let disk = SimDisk::new(0);
    let mut header = b"braid\0\0\0\x03\0\0\0\0\0\0\0".to_vec();
    header.extend(crc32fast::hash(&header).to_le_bytes());
    disk.create_file("identity").unwrap().write(0, &mut [IoSlice::new(&header)]).unwrap();
    std::assert_matches!(
        get_open_error(&disk),
        Error::NewerFormat { found: 3, max_supported: 2, .. }
    );
}

#[test]
fn real_directory_persists_data_and_rejects_other_nodes() {
    let directory = tempfile::tempdir().unwrap();
    let disk = RealDisk::new(directory.path().join("a/b"));
    let replica = TestReplica::open(&disk, Options::new(NodeId(1), 5)).unwrap();
    let (log, (sender, sync_results)) = (replica.group.log(), channel());
    // Needs more buffers than one `pwritev` call accepts.
    let entries: Vec<_> = (0..1500).map(|index| make_entry(index, 2100)).collect();
    log.append(entries.clone(), Result::unwrap);
    log.save_vote("vote".into(), move |result| sender.send(result).unwrap());
    sync_results.recv_timeout(Duration::from_secs(60)).unwrap().unwrap();
    log.save_committed("committed".into());
    replica.storage.set_cluster("cluster".into()).unwrap();
    std::assert_matches!(get_open_error(&disk), Error::Locked(_));
    drop(replica);
    std::assert_matches!(log.truncate(0), Err(Error::Closed));

    let other_node_result = TestReplica::open(&disk, Options::new(NodeId(2), 6));
    assert!(matches!(other_node_result, Err(Error::NodeIdMismatch { .. })));
    std::assert_matches!(
        get_open_error(&RealDisk::new(directory.path())),
        Error::UnknownFile { .. }
    );
    let replica = TestReplica::open(&disk, make_options()).unwrap();
    let (log, identity) = (replica.group.log(), replica.storage.identity());
    assert_eq!((identity.disk_id, identity.cluster), (5, Some("cluster".into())));
    assert_eq!((log.vote(), log.committed()), (Some("vote".into()), Some("committed".into())));
    assert_eq!(log.read(0..u64::MAX, usize::MAX).unwrap(), entries);
}

#[test]
fn repeated_opens_do_not_advance_the_recovered_position() {
    // The larger log makes an open save a recovery point.
    for entry_count in [1, 80] {
        let disk = SimDisk::new(0);
        let mut replica = TestReplica::open(&disk, make_options()).unwrap();
        for index in 0..entry_count {
            replica.append_and_apply(make_entry(index, 1000));
        }
        replica.storage.close().unwrap();
        let position = replica.storage.synced_position();
        drop(replica);
        for _ in 0..3 {
            let storage = Storage::open(Arc::new(disk.clone()), make_options()).unwrap();
            assert_eq!(storage.recovered_position(), position);
            storage.close().unwrap();
        }
    }
}
