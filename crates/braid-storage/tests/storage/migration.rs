//! Migration from format 1. The release fixtures cover directories written by actual releases.

use braid_storage::Error;

use super::*;

const ROWS: Range<u32> = 0..500;
const VALUE_BYTES: usize = 1000;
const VERSION_OFFSET: usize = 8;

/// Populates a directory, kills its node, and removes everything that format 2 adds.
fn create_format_1_disk(seed: u64) -> SimDisk {
    let disk = SimDisk::new(seed);
    let mut replica = TestReplica::open(&disk, make_options()).unwrap();
    replica.write_rows(ROWS, Some(VALUE_BYTES));
    replica.append_and_apply(make_entry(1, 100));
    replica.kill(&disk);
    disk.remove_file("state.checksums")
        .and(disk.remove_file("log-position"))
        .and(disk.sync())
        .unwrap();
    overwrite_file(&disk, "state.redb", 508, &[0; 4]);
    let mut identity = read_file(&disk, "identity");
    identity[VERSION_OFFSET] = 1;
    identity.truncate(identity.len() - 4);
    identity.extend(crc32fast::hash(&identity).to_le_bytes());
    overwrite_file(&disk, "identity", 0, &identity);
    disk
}

fn get_format_version(disk: &SimDisk) -> u8 {
    read_file(disk, "identity")[VERSION_OFFSET]
}

fn assert_opens_with_all_data(disk: &SimDisk) {
    let mut replica = TestReplica::open(disk, make_scrub_options()).unwrap();
    assert_eq!(get_format_version(disk), 2);
    replica.check_rows(ROWS, VALUE_BYTES).unwrap();
    assert_eq!(replica.group.log().read(1..9, usize::MAX).unwrap(), [make_entry(1, 100)]);
    replica.storage.set_repairable(true);
    replica.advance_time(1).unwrap();
}

/// In format 1, redb opens the file directly, without page checksums.
fn assert_valid_in_format_1(disk: &SimDisk) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, read_file(disk, "state.redb")).unwrap();
    redb::Database::builder().set_check_integrity_on_open(true).open(&file).unwrap();
}

#[test]
fn migration_survives_power_loss_at_each_step() {
    for change_count in 0.. {
        let disk = create_format_1_disk(change_count);
        disk.fail_after_operations(change_count);
        let has_opened = TestReplica::open(&disk, make_options()).is_ok();
        disk.simulate_power_loss();
        if get_format_version(&disk) == 1 {
            assert_valid_in_format_1(&disk);
        }
        assert_opens_with_all_data(&disk);
        if has_opened {
            assert!(change_count > 20);
            break;
        }
    }
}

#[test]
fn migration_fails_on_damaged_page() {
    let disk = create_format_1_disk(0);
    let (name, offset) = find_bytes(&disk, ".redb", &make_value(250, VALUE_BYTES));
    disk.flip_bit(&name, offset);
    let error = TestReplica::open(&disk, make_options()).err().unwrap();
    std::assert_matches!(error, Error::Damaged(it) if it.file.ends_with("state.redb"));
    assert_eq!(get_format_version(&disk), 1);
}

#[test]
fn migration_on_full_disk_reports_required_space() {
    let disk = create_format_1_disk(0);
    disk.set_available_bytes(Some(4096));
    let error = TestReplica::open(&disk, make_options()).err().unwrap();
    let Error::MigrationNeedsSpace { needed_bytes, .. } = error else { panic!("{error}") };
    assert_eq!(get_format_version(&disk), 1);
    disk.set_available_bytes(Some(needed_bytes));
    assert_opens_with_all_data(&disk);
}
