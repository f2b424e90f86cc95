//! The scrubber detects damage in data that no request reads.

use std::sync::mpsc::channel;

use braid_storage::{Error, RealDisk};

use super::*;

const BATCH_BYTES: usize = 2000;
const VALUE_BYTES: usize = 1000;

/// Creates rows, batches in a pack and in an old log segment, and records after the recovery point.
fn create_replica(disk: &SimDisk, options: Options) -> TestReplica {
    let mut replica = TestReplica::open(disk, options).unwrap();
    replica.storage.write_history(&"history".into()).unwrap();
    (0..200).for_each(|index| replica.append_and_apply(make_entry(index, BATCH_BYTES)));
    replica.state.free_batches(&(0..60).step_by(2).map(make_batch_name).collect::<Vec<_>>());
    replica.write_rows(0..200, Some(VALUE_BYTES));
    replica.advance_time(8).unwrap();
    replica.group.log().save_vote("the newest vote".into(), Result::unwrap);
    replica.advance_time(3).unwrap();
    assert_eq!(replica.storage.latent_damage(), None);
    replica
}

fn find_batch(disk: &SimDisk, suffix: &str, index: u64) -> (String, usize) {
    find_bytes(disk, suffix, make_batch(index, BATCH_BYTES).as_bytes())
}

#[test]
fn scrubber_detects_on_disk_bit_flip_in_each_kind_of_data() {
    let find_row = |disk: &SimDisk| find_bytes(disk, ".redb", &make_value(77, VALUE_BYTES));
    type FindTarget<'a> = &'a dyn Fn(&SimDisk) -> (String, usize);
    let targets: [FindTarget<'_>; _] = [
        &find_row,
        &|disk| ("state.checksums".into(), find_row(disk).1 / 4096 * 4),
        &|_| ("state.redb".into(), 70),
        &|_| ("identity".into(), 17),
        &|_| ("history".into(), 17),
        &|_| ("log-position".into(), 17),
        &|disk| find_batch(disk, ".pack", 5),
        &|disk| (find_batch(disk, ".pack", 5).0, 20),
        &|disk| find_batch(disk, ".log", 150),
        &|disk| find_bytes(disk, ".log", b"head 150"),
        &|disk| find_bytes(disk, ".log", b"the newest vote"),
    ];
    for find_target in targets {
        let disk = SimDisk::new(0);
        let mut replica = create_replica(&disk, make_scrub_options());
        replica.storage.set_repairable(true);
        let (name, offset) = find_target(&disk);
        // An unsynced write would overwrite the flipped bit.
        disk.open_file(&name).unwrap().sync().unwrap();
        disk.flip_durable_bit(&name, offset);
        println!("flipped a bit of {name} at {offset}");
        let Err(Error::Damaged(damage)) = replica.advance_time(1) else {
            panic!("expected damage")
        };
        assert_eq!(damage.file, disk.format_path(&name));
        assert!((offset.saturating_sub(4096)..=offset).contains(&(damage.offset as usize)));
        drop(replica);
        std::assert_matches!(TestReplica::open(&disk, make_options()).err(), Some(Error::Damaged(it)) if it == damage);
    }
}

#[test]
fn latent_damage_is_fatal_only_when_repairable() {
    let disk = SimDisk::new(0);
    let mut replica = create_replica(&disk, Options { row_cache_bytes: 0, ..make_scrub_options() });
    let (name, offset) = find_bytes(&disk, ".redb", &make_value(77, VALUE_BYTES));
    disk.flip_bit(&name, offset);
    replica.advance_time(3).unwrap();
    let damage = replica.storage.latent_damage().unwrap();
    replica.write_rows(1000..1001, Some(VALUE_BYTES));
    replica.check_rows(100..200, VALUE_BYTES).unwrap();

    replica.storage.set_repairable(true);
    std::assert_matches!(replica.advance_time(1), Err(Error::Damaged(it)) if it == damage);
}

#[test]
fn damaged_metadata_is_rewritten_from_memory() {
    let disk = SimDisk::new(0);
    let mut replica = create_replica(&disk, make_scrub_options());
    let page_number = find_bytes(&disk, ".redb", &make_value(77, VALUE_BYTES)).1 / 4096;
    disk.flip_bit("state.checksums", page_number * 4);
    ["identity", "log-position", "state.redb"].iter().for_each(|name| disk.flip_bit(name, 17));
    replica.storage.run_maintenance(replica.now).unwrap();
    assert!(replica.storage.latent_damage().is_some());
    replica.write_rows(0..0, None);
    replica.advance_time(1).unwrap();
    assert_eq!(replica.storage.latent_damage(), None);
    replica.kill(&disk);
    TestReplica::open(&disk, make_options()).unwrap().check_rows(0..200, VALUE_BYTES).unwrap();
}

#[test]
fn compaction_skips_damaged_batch_and_trim_clears_damage() {
    let disk = SimDisk::new(0);
    let mut replica = create_replica(&disk, make_scrub_options());
    let (segment, offset) = find_batch(&disk, ".log", 151);
    disk.flip_bit(&segment, offset + 100);
    replica.state.free_batches(&(100..200).step_by(2).map(make_batch_name).collect::<Vec<_>>());
    replica.write_rows(0..0, None);
    replica.advance_time(10).unwrap();
    assert_eq!(replica.storage.latent_damage().unwrap().file, disk.format_path(&segment));
    find_batch(&disk, ".pack", 153);
    assert_eq!(
        replica.group.read_batch(make_batch_name(153)).unwrap(),
        Some(make_batch(153, BATCH_BYTES))
    );

    replica.state.free_batches(&[make_batch_name(151)]);
    replica.write_rows(0..0, None);
    replica.advance_time(3).unwrap();
    assert_eq!(replica.storage.latent_damage(), None);
    assert!(disk.get_file_size(&segment).is_err());
}

#[test]
fn scrubber_respects_rate_limit() {
    let disk = SimDisk::new(0);
    let mut replica = TestReplica::open(&disk, make_options()).unwrap();
    replica.write_rows(0..6000, Some(VALUE_BYTES));
    drop(replica);
    let options = Options { scrub_bytes_per_second: 1 << 20, ..make_options() };
    let replica = TestReplica::open(&disk, options).unwrap();
    // Segments are scrubbed after the 6 MB database.
    let (name, offset) = find_bytes(&disk, ".log", b"head 0");
    disk.flip_bit(&name, offset);
    let detected_at = (0..100).map(|tick| Duration::from_millis(100) * tick).find(|&now| {
        replica.storage.run_maintenance(now).unwrap();
        replica.storage.latent_damage().is_some()
    });
    std::assert_matches!(detected_at, Some(now) if (5..8).contains(&now.as_secs()));
}

#[test]
fn scrubber_thread_reports_damage_on_real_disk() {
    let directory = tempfile::tempdir().unwrap();
    let disk = RealDisk::new(directory.path());
    let (sender, failures) = channel();
    let on_fatal = Arc::new(move |error: &Error| sender.send(error.clone()).unwrap());
    let options = Options { use_threads: true, on_fatal, ..make_scrub_options() };
    let mut replica = TestReplica::open(&disk, options).unwrap();
    // Larger than the scrubber's read size.
    replica.append_and_apply(make_entry(0, 3 << 20));
    replica.storage.set_repairable(true);
    let (name, offset) = find_bytes(&disk, ".log", b"head 0");
    overwrite_file(&disk, &name, offset + (2 << 20), b"x");
    let error = failures.recv_timeout(Duration::from_secs(60)).unwrap();
    std::assert_matches!(error, Error::Damaged(it) if it.file == disk.format_path(&name));
}
