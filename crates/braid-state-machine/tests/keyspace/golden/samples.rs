//! The values that several samples contain.
//!
//! Fields of the same type have distinct values, so that swapping two of them changes the bytes.

use braid_protocol::command::*;
use braid_protocol::*;

pub const LOW_ID: EntryId = EntryId::new(1_700_000_000_000, 1);
pub const HIGH_ID: EntryId = EntryId::new(1_700_000_000_999, 300);
pub const ID_RUN: IdRun = IdRun { first: LOW_ID, count: 4 };
pub const KEY: Key = Key { db: 1, name: bytes::Bytes::from_static(b"key") };
pub const OTHER_KEY: Key = Key { db: 2, name: bytes::Bytes::from_static(b"other") };
pub const BATCH_NAME: BatchName =
    BatchName { shard: ShardId(300), index: LogIndex(70_000), ordinal: 2 };
pub const TRANSACTION_ID: TransactionId = TransactionId { coordinator: ShardId(3), number: 900 };
pub const TRIM: Trim = Trim {
    threshold: Threshold::MaxLen(1000),
    precision: Precision::Exact,
    references: References::Acked,
};

pub fn make_error() -> CommandError {
    CommandError::new(ErrorCode::NoGroup, "message")
}

pub fn make_layout() -> Layout {
    Layout { partitions: Some(256), partition_by: Some("field".into()) }
}

pub fn make_idempotency() -> Box<Idempotency> {
    Box::new(Idempotency { producer: "producer".into(), key: "iid".into() })
}

pub fn make_route() -> DeadLetterRoute {
    DeadLetterRoute { key: KEY, group: "group".into(), target: OTHER_KEY }
}

pub fn make_fence() -> Fence {
    Fence { shard: ShardId(4), below: LogIndex(500), staged: vec![BATCH_NAME] }
}

pub fn make_placement<B>(batch: B) -> EntryPlacement<B> {
    EntryPlacement {
        slices: [BatchSlice { partition: 1, batch, start: 5, count: 2, size_bytes: 400 }].into(),
        key_hashes: Some(KeyHashes {
            partition_count: 3,
            keyless_partition: 1,
            hashes: vec![0, 70_000],
        }),
    }
}

pub fn make_row_name() -> RowName {
    RowName { group: Some("group".into()), name: "row".into() }
}

pub fn make_transfer_row<B>(batch: B) -> TransferRow<B> {
    TransferRow {
        name: make_row_name(),
        value: "value".into(),
        placement: Some(make_placement(batch)),
    }
}

pub fn make_value_header() -> ValueHeader {
    ValueHeader { value: "header".into(), expiry_ms: Some((60_000, 1_700_000_060_000)) }
}

pub fn make_compaction_task() -> CompactionTask {
    let extents = vec![Extent { first: LOW_ID, placement: make_placement(BATCH_NAME) }];
    CompactionTask { key: KEY, due_ms: 700, lineage: (8, 9), extents }
}
