//! The encoding of log entries and queries.

use braid_protocol::command::*;
use braid_protocol::*;

use super::fixture::{Fixture, encode_hex};
use super::samples::*;

#[test]
fn log_encoding_matches_fixture() {
    let mut fixture = Fixture::default();
    add_actions(&mut fixture);
    add_steps(&mut fixture);
    add_queries(&mut fixture);
    add_leader_contexts(&mut fixture);
    add_batch(&mut fixture);
    add_hashes(&mut fixture);
    fixture.assert_matches_file("log.txt");
}

fn make_request() -> ShardRequest {
    let watched_keys = vec![WatchedKey { key: KEY, since: LogIndex(400) }];
    ShardRequest { batch_count: 2, watched_keys, steps: vec![Step::Multi] }
}

fn add_actions(fixture: &mut Fixture) {
    let session_request = SessionRequest {
        session: SessionId(200),
        seq: 9,
        received_below: 7,
        default_partitions: Some(3),
        requests: vec![make_request()],
        default_limits: Extra::default(),
    };
    let default_limits = Extra(Limits { max_age_ms: Some(1000), max_bytes: Some(4096) });
    fixture.add_value(
        "SessionRequest/default_limits",
        &SessionRequest { default_limits, ..session_request.clone() },
    );
    fixture.add_variants([
        Action::OpenSession,
        Action::SessionRequest(session_request),
        Action::Fence(make_fence()),
        Action::Free { home: ShardId(4), below: LogIndex(500), garbage: vec![BATCH_NAME] },
        Action::Freed(vec![BATCH_NAME]),
        Action::Tick,
        Action::Digest("cursor".into()),
        Action::Compact(vec![make_compaction_task().into()]),
        Action::Reclaim,
    ]);
}

fn add_steps(fixture: &mut Fixture) {
    let id = TRANSACTION_ID;
    let options = AddOptions {
        no_create: true,
        id: NewId::Exact(LOW_ID),
        trim: Some(TRIM),
        idempotency: Some(make_idempotency()),
    };
    let placement = make_placement(BatchRef::Staged(BATCH_NAME));
    fixture.add_variants([
        Step::Stage { home: ShardId(4) },
        Step::Order(OrderRecord { key: KEY, options, layout: make_layout(), placement }),
        Step::Run(Command::Databases),
        Step::Multi,
        Step::Transaction(TransactionStep::Commit(id)),
        Step::Ticket(600),
    ]);
    fixture.add_variants([
        TransactionStep::Begin {
            keys: Some(vec![KEY]),
            participants: vec![ShardId(4), ShardId(5)],
        },
        TransactionStep::Join { id, keys: None },
        TransactionStep::Prepare(id),
        TransactionStep::Import {
            id,
            object_number: Some(7),
            rows: vec![make_transfer_row(BatchRef::Inline(1))],
        },
        TransactionStep::Renew(id),
        TransactionStep::Commit(id),
        TransactionStep::Finish { id, commit: true },
        TransactionStep::Forget(id),
    ]);
    fixture.add_variants([BatchRef::Inline(1), BatchRef::Staged(BATCH_NAME), BatchRef::Shared(2)]);
}

fn add_queries(fixture: &mut Fixture) {
    fixture.add_variants([
        Query::Requests(vec![make_request()]),
        Query::NextFence { home: ShardId(4) },
        Query::HasGarbage(ShardId(4)),
        Query::NeedsTick,
        Query::OrphanedTransactions,
        Query::TransactionStatus(TRANSACTION_ID),
        Query::DeadLetterRoutes,
        Query::CompactionTasks,
        Query::ReclamationBacklog,
    ]);
}

fn add_leader_contexts(fixture: &mut Fixture) {
    for rule_version in [RuleVersion::V1, RuleVersion::V2] {
        // Exhaustive, so that a new rule version does not compile until it has a sample.
        let version_name = match rule_version {
            RuleVersion::V1 => "V1",
            RuleVersion::V2 => "V2",
        };
        for is_disk_full in [false, true] {
            fixture.add_value(
                &format!("LeaderContext/{version_name}/is_disk_full={is_disk_full}"),
                &LeaderContext {
                    wall_ms: 1_700_000_000_000,
                    elapsed_ms: 5000,
                    is_disk_full,
                    rule_version,
                },
            );
        }
    }
}

fn add_batch(fixture: &mut Fixture) {
    let mut builder = BatchBuilder::default();
    builder.push([&b"field"[..], b"value", b"empty", b""].into_iter());
    // The length of this value needs a two-byte varint.
    builder.push([&b"long"[..], &[0xab; 130]].into_iter());
    let batch = builder.finish();
    fixture.add_line("Batch/stored".into(), encode_hex(batch.as_bytes()));
    fixture.add_value("Batch/serialized", &batch);
}

/// Stored data depends on these hashes: they select shards and partitions, and appear in rows.
fn add_hashes(fixture: &mut Fixture) {
    fixture.add_value("hash/slot", &KEY.hash_slot());
    fixture.add_value("hash/key_digest", &KEY.digest());
    fixture.add_value("hash/scan_position", &compute_scan_position(&KEY.name));
    fixture.add_value("hash/partition_key", &KeyHashes::hash_key(Some(b"value")));
    let strings = [&b"field"[..], b"value"].into_iter();
    fixture.add_value("hash/idempotency", &Idempotency::from_content("producer".into(), strings));
}
