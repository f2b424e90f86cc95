//! The rows that a fixed workload writes, in every table.
//!
//! A line is a row that one stage of the workload changed: `stage/key value`. The value is
//! `deleted` or `empty` if it has no bytes, and a length and a hash if it is long.

use std::collections::BTreeSet;

use braid_protocol::command::*;
use braid_protocol::*;
use braid_state_machine::{GARBAGE_GRACE_PERIOD, MemoryStore};
use xxhash_rust::xxh3::xxh3_128;

use super::fixture::{Fixture, encode_hex};
use super::samples::{BATCH_NAME, make_idempotency};
use crate::test_shard::{
    TestShard, make_append_request, make_create_group_command, make_group_command, make_key,
    make_read_group_command, make_stream_command,
};

const MAX_HEX_VALUE_BYTES: usize = 512;
/// The highest discriminants of `Table` and `ObjectTable`.
const TABLE_COUNT: u8 = 28;
const OBJECT_TABLE_COUNT: u8 = 21;
/// The key of an object's row is this byte, an 8-byte object ID, and the object table.
const OBJECT_ROW_PREFIX: u8 = 12;

#[test]
fn stored_rows_match_fixture() {
    let (mut recorder, home) = (RowRecorder::default(), &mut TestShard::new());
    run_workload(&mut recorder, home);
    recorder.run_stage("shared_batches", home, write_shared_batches);
    recorder.run_stage("detached_rows", home, detach_rows);
    recorder.run_stage("flushed_generation", home, flush_large_database);
    recorder.fixture.assert_matches_file("rows.txt");
    assert_eq!(recorder.tables, (1..=TABLE_COUNT).collect(), "tables with a sample");
    assert_eq!(
        recorder.object_tables,
        (1..=OBJECT_TABLE_COUNT).collect(),
        "object tables with a sample"
    );
}

/// Replicas replay the log of release 0.1.0 from different checkpoints, and must not diverge.
#[test]
fn rows_written_under_rule_version_1_match_fixture() {
    let (mut recorder, home) = (RowRecorder::default(), &mut TestShard::new());
    home.leader_context.rule_version = RuleVersion::V1;
    run_workload(&mut recorder, home);
    recorder.fixture.assert_matches_file("rows_rule_version_1.txt");
}

fn run_workload(recorder: &mut RowRecorder, home: &mut TestShard) {
    // The two clocks differ, so that swapping them changes the bytes.
    home.leader_context.wall_ms = 1_700_000_000_000;
    recorder.run_stage("strings", home, write_strings);
    recorder.run_stage("lists", home, write_lists);
    recorder.run_stage("sorted_sets", home, write_sorted_sets);
    recorder.run_stage("stream", home, write_stream);
    recorder.run_stage("group", home, deliver_entries);
    recorder.run_stage("dead_letters", home, exceed_delivery_limit);
    recorder.run_stage("deletion", home, delete_stream);
    recorder.run_stage("garbage", home, fence_batches);
    recorder.run_stage("ordered_window", home, deliver_in_key_order);
    recorder.run_stage("ordered_spill", home, spill_entries);
    recorder.run_stage("transactions", home, open_transactions);
}

#[derive(Default)]
struct RowRecorder {
    fixture: Fixture,
    previous_rows: MemoryStore,
    stage_count: usize,
    tables: BTreeSet<u8>,
    object_tables: BTreeSet<u8>,
}

impl RowRecorder {
    fn run_stage(&mut self, stage_name: &str, home: &mut TestShard, run: fn(&mut TestShard)) {
        home.advance_time(7);
        run(home);
        home.flush();
        self.stage_count += 1;
        let (old_rows, new_rows) = (&self.previous_rows.0, &home.store.rows.0);
        let keys: BTreeSet<&Vec<u8>> = old_rows.keys().chain(new_rows.keys()).collect();
        for key in keys.into_iter().filter(|&key| old_rows.get(key) != new_rows.get(key)) {
            let value = match new_rows.get(key) {
                None => "deleted".into(),
                Some(value) if value.is_empty() => "empty".into(),
                Some(value) if value.len() <= MAX_HEX_VALUE_BYTES => encode_hex(value),
                Some(value) => format!("length={},xxh3={:032x}", value.len(), xxh3_128(value)),
            };
            let name = format!("{:02}_{stage_name}/{}", self.stage_count, encode_hex(key));
            self.fixture.add_line(name, value);
            self.tables.insert(key[0]);
            if key[0] == OBJECT_ROW_PREFIX {
                self.object_tables.insert(key[9]);
            }
        }
        self.previous_rows = home.store.rows.clone();
    }
}

fn apply_steps(home: &mut TestShard, steps: impl Into<Vec<Step>>) -> RequestOutcome {
    home.apply_request(ShardRequest { steps: steps.into(), ..ShardRequest::default() })
}

fn write_strings(home: &mut TestShard) {
    let set =
        Set { value: "value".into(), ttl: Ttl::Set(Expiry::InMs(86_400_000)), ..Set::default() };
    home.run_command(Command::Key { key: make_key("string"), op: KeyOp::Set(Box::new(set)) });
    home.run_command(Command::Key { key: Key::new(3, "counter"), op: KeyOp::Increment(-5) });
    home.run_command(Command::ConfigSet(vec![
        (Setting::NodeMaxEntries, 4),
        (Setting::IdmpMaxSize, 50),
    ]));
}

/// The long list and the large sorted set have several pages, so each has a branch page.
fn write_lists(home: &mut TestShard) {
    for (name, item_count) in [("short_list", 3), ("long_list", 600)] {
        let items = (0..item_count).map(|index| format!("item-{index}").into()).collect();
        let ops = vec![ListOp::Push { end: End::Back, items, create: true }];
        home.run_command(Command::List { key: make_key(name), ops });
    }
}

fn write_sorted_sets(home: &mut TestShard) {
    for (name, member_count) in [("small_set", 3), ("large_set", 30)] {
        let build_member = |index| (format!("{index:040}").into(), f64::from(index) - 1.5);
        let members = (0..member_count).map(build_member).collect();
        let ops = vec![SortedOp::Add { options: AddIf::default(), members }];
        home.run_command(Command::Sorted { key: make_key(name), ops });
    }
}

fn write_stream(home: &mut TestShard) {
    let first_id = home.add_entries(&AddOptions::default(), 10);
    home.run_command(make_stream_command(StreamOp::Settings(vec![
        StreamSetting::MaxAgeMs(Some(86_400_000)),
        StreamSetting::MaxBytes(Some(1 << 20)),
        StreamSetting::KeepUnread(true),
    ])));
    home.advance_time(3);
    let options = AddOptions { idempotency: Some(make_idempotency()), ..AddOptions::default() };
    home.add_entries(&options, 1);
    let deleted_ids = [first_id, first_id.saturating_add(8)].into_iter().collect();
    home.run_command(make_stream_command(StreamOp::Delete(deleted_ids)));
}

/// Fills one index block, and starts another.
fn write_shared_batches(home: &mut TestShard) {
    for _ in 0..34 {
        home.advance_time(2);
        let mut request = make_append_request(&AddOptions::default(), BatchRef::Shared(0), 2);
        let Step::Order(order) = &mut request.steps[0] else { panic!() };
        order.key = make_key("small_appends");
        home.apply_request(request);
    }
}

/// Leaves a partly reclaimed list, and a stream with a summary and detached nodes.
fn detach_rows(home: &mut TestShard) {
    let key = make_key("trimmed_list");
    let items = std::iter::repeat_n(vec![0; 3000].into(), 275).collect();
    let push = ListOp::Push { end: End::Back, items, create: true };
    home.run_command(Command::List { key, ops: vec![push, ListOp::Trim { start: 0, stop: 0 }] });
    home.apply_action(Action::Reclaim);
    let key = make_key("trimmed_stream");
    let mut request = make_append_request(&AddOptions::default(), BatchRef::Inline(0), 1);
    let Step::Order(order) = &mut request.steps[0] else { panic!() };
    order.key = key.clone();
    request.steps = vec![request.steps[0].clone(); 2100];
    home.apply_request(request);
    let (precision, references) = (Precision::Exact, References::Keep);
    let trim = Trim { threshold: Threshold::MaxLen(1000), precision, references };
    home.run_command(Command::Stream { key, op: StreamOp::Trim(trim) });
}

fn flush_large_database(home: &mut TestShard) {
    let make_increment =
        |number: u8| Command::Key { key: Key::new(5, vec![number]), op: KeyOp::Increment(1) };
    apply_steps(home, Vec::from_iter((0..129).map(make_increment).map(Step::Run)));
    home.run_command(Command::Flush { db: Some(5) });
    home.run_command(make_increment(0));
}

fn deliver_entries(home: &mut TestShard) {
    home.run_command(make_create_group_command());
    home.run_command(make_group_command(GroupOp::CreateConsumer("idle".into())));
    home.advance_time(3);
    let first_id = home.run_command(make_read_group_command(5, None)).extents[0].first;
    home.run_command(make_group_command(GroupOp::Ack([first_id].into_iter().collect())));
    let ids = vec![first_id.saturating_add(2)];
    let nack = Nack { mode: NackMode::Fail, ids, delivery_count: None, force: false };
    home.run_command(make_group_command(GroupOp::Nack(Box::new(nack))));
}

fn exceed_delivery_limit(home: &mut TestShard) {
    home.run_command(make_group_command(GroupOp::Policy(vec![
        GroupSetting::AckTimeoutMs(Some(100)),
        GroupSetting::MaxDeliveries(Some(1)),
        GroupSetting::DeadLetter(Some(make_key("dead"))),
        GroupSetting::ConsumerExpiryMs(Some(3_600_000)),
    ])));
    home.advance_time(200);
    home.apply_due_ticks();
}

fn delete_stream(home: &mut TestShard) {
    home.run_command(Command::Delete(vec![make_key("s")]));
}

fn fence_batches(home: &mut TestShard) {
    home.apply_due_ticks();
    let steps = vec![Step::Stage { home: ShardId(1) }];
    home.apply_request(ShardRequest { batch_count: 2, steps, ..ShardRequest::default() });
    home.advance_time(GARBAGE_GRACE_PERIOD.as_millis() as u64 + 1);
    let (shard, below) = (BATCH_NAME.shard, LogIndex(BATCH_NAME.index.0 + 1));
    home.apply_action(Action::Fence(Fence { shard, below, staged: vec![BATCH_NAME] }));
}

fn deliver_in_key_order(home: &mut TestShard) {
    home.run_command(make_create_group_command());
    let partition_by = StreamSetting::PartitionBy(Some("k".into()));
    home.run_command(make_stream_command(StreamOp::Settings(vec![partition_by])));
    home.run_command(make_group_command(GroupOp::Policy(vec![GroupSetting::Ordered(true)])));
    home.add_keyed_entries(vec![1, 1, 2, 2, 3]);
    home.run_command(make_read_group_command(10, None));
}

/// Rewinding the cursor spills the keys that have a pending entry. The acknowledgement then makes
/// one of them ready.
fn spill_entries(home: &mut TestShard) {
    let position = Position::Id(EntryId::MIN);
    home.run_command(make_group_command(GroupOp::SetId { position, entries_read: Some(0) }));
    home.run_command(make_read_group_command(10, None));
    let first_id = home.read_all_ids()[0];
    home.run_command(make_group_command(GroupOp::Ack([first_id].into_iter().collect())));
}

/// Leaves one committed transaction, one open transaction and one waiter for its lock.
fn open_transactions(home: &mut TestShard) {
    let increment = Step::Run(Command::Key { key: make_key("locked"), op: KeyOp::Increment(1) });
    let begin = Step::Transaction(TransactionStep::Begin {
        keys: Some(vec![make_key("locked")]),
        participants: vec![ShardId(1)],
    });
    let outcome = apply_steps(home, [begin.clone(), increment.clone()]);
    let RequestOutcome::Begun(id, _) = outcome else { panic!("{outcome:?}") };
    apply_steps(home, [Step::Transaction(TransactionStep::Commit(id))]);
    apply_steps(home, [begin, increment.clone()]);
    apply_steps(home, [increment]);
}
