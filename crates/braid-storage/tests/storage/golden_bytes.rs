//! Pins the stored formats. An intended difference needs a new format version and a migration.

use braid_storage::Log;
use redb::{ReadableDatabase, ReadableTable, TableDefinition};

use super::*;

const FIRST_SEGMENT_FILE: &str = "0000000001.log";

fn encode_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Joins the hexadecimal `fields`, and removes their spaces.
fn join_hex(fields: &[&str]) -> String {
    fields.concat().replace(' ', "")
}

/// Queues one record of each kind. Entry 1 remains in the log.
fn write_each_record_kind(log: &Log) {
    let empty_entry = Entry { index: 0, data: Bytes::new(), batches: Vec::new() };
    log.append([empty_entry, make_entry(1, 2)], Result::unwrap);
    log.save_vote("vote".into(), Result::unwrap);
    log.save_committed("committed".into());
    log.truncate(2).unwrap();
    log.purge(0, "purged".into()).unwrap();
}

#[test]
fn identity_file_matches_golden_bytes() {
    let disk = SimDisk::new(0);
    let replica = TestReplica::open(&disk, make_options()).unwrap();
    replica.storage.set_cluster("cluster".into()).unwrap();
    let expected = [
        // Magic, format version, length.
        "6272616964000000 02000000 0b000000",
        // Node ID, disk ID, cluster, checksum.
        "01 4d 0107636c7573746572 22aa7b6a",
    ];
    assert_eq!(encode_hex(&read_file(&disk, "identity")), join_hex(&expected));
}

#[test]
fn log_frame_with_each_record_kind_matches_golden_bytes() {
    let disk = SimDisk::new(0);
    let replica = TestReplica::open(&disk, make_options()).unwrap();
    write_each_record_kind(&replica.group.log());
    replica.storage.flush_log().unwrap();
    let end_offset = replica.storage.synced_position() as u32 as usize;
    let expected = [
        // The segment header: magic, version, length, segment ID, previous end, size, checksum.
        "6272616964000000 02000000 0c000000 01000000 00000000 00800000 f9c61ccd",
        // The empty frame that each open writes: segment ID, offset, length, checksum.
        "01000000 20000000 10000000 d709d3e7",
        // The frame header.
        "01000000 30000000 e0000000 5b2e0e1d",
        // An empty entry. A record is: checksum, kind, group, index, data length, batch count.
        "a37fc7c5 01 01000000 0000000000000000 00000000 00000000",
        // An entry, followed by its batch's length and checksum, its data, and the batch.
        "fc08fbce 01 01000000 0100000000000000 06000000 01000000",
        "19000000 1426956c 686561642031 020801000000000000000201010d000000010000001426956c",
        // The vote.
        "8234fdd3 02 01000000 0000000000000000 04000000 00000000 766f7465",
        // The truncation.
        "bb72a15a 04 01000000 0200000000000000 00000000 00000000",
        // The committed marker, which follows the next write.
        "515069aa 03 01000000 0000000000000000 09000000 00000000 636f6d6d6974746564",
        // The purge.
        "51f27bad 05 01000000 0000000000000000 06000000 00000000 707572676564",
    ];
    assert_eq!(
        encode_hex(&read_file(&disk, FIRST_SEGMENT_FILE)[..end_offset]),
        join_hex(&expected)
    );
}

#[test]
fn database_rows_match_golden_bytes() {
    let disk = SimDisk::new(0);
    // With this limit, the first maintenance step saves a recovery point.
    let options = Options { checkpoint_log_bytes: 1, ..make_options() };
    let mut replica = TestReplica::open(&disk, options).unwrap();
    write_each_record_kind(&replica.group.log());
    replica.state.put(b"key", "value".into()).unwrap();
    replica.state.retain_batches(1, &make_entry(1, 2).batches).unwrap();
    replica.state.set_applied(1, "meta".into());
    replica.state.freeze().write().unwrap();
    replica.storage.run_maintenance(Duration::ZERO).unwrap();
    drop(replica);

    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, read_file(&disk, "state.redb")).unwrap();
    let database = redb::Database::open(&file).unwrap();
    let transaction = database.begin_read().unwrap();
    let read_table = |name: &str| -> Vec<_> {
        let table = transaction.open_table(TableDefinition::<&[u8], &[u8]>::new(name)).unwrap();
        let rows = table.iter().unwrap().map(|row| row.unwrap());
        rows.map(|(key, value)| (encode_hex(key.value()), encode_hex(value.value()))).collect()
    };
    // Each table has one row. A value ends with its 4-byte checksum.
    for (table_name, key, value) in [
        ("version", "", "02 00e27c53"),
        // Recovery point, synced position, last ID.
        ("meta", "", "019002 019002 01 2f223580"),
        // Group ID, generation, last applied index and metadata.
        ("groups", "01", "0100 01 0101046d657461 5ba643dc"),
        // Vote, committed marker, last purged marker, first index, spans, size.
        (
            "logs",
            "01",
            "0104766f7465 0109636f6d6d6974746564 0106707572676564 01 01015940 40 d22f3a3e",
        ),
        // Keyed by segment and generation: live bytes, index bounds.
        ("usage", "0101", "19 0101 f1dd5101"),
        ("rows-1", "6b6579", "76616c7565 8e11112e"),
        // Keyed by log index and ordinal: span, batch checksum.
        ("batches-1", "000000000000000100000000", "01800119 94ccd4e406 2059c2fb"),
    ] {
        assert_eq!(read_table(table_name), [(key.to_owned(), join_hex(&[value]))], "{table_name}");
    }
}
