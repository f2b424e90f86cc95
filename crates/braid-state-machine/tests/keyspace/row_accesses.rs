//! The number of rows that commands access, which must not grow with the stream's length.
use braid_protocol::command::*;
use braid_protocol::*;

use crate::test_shard::*;

/// Returns each command's row access count, for a stream of `entry_count` pending entries with
/// non-consecutive IDs.
fn measure_row_accesses(entry_count: u64) -> Vec<u64> {
    let mut home = TestShard::without_cache();
    home.run_command(make_create_group_command());
    for ms in 1..=entry_count {
        home.add_entries(&AddOptions { id: NewId::InMillisecond(ms), ..AddOptions::default() }, 1);
    }
    home.run_command(make_read_group_command(entry_count, None));
    let make_id = |offset| EntryId::new(entry_count / 2 + offset, 0);
    let make_trim_command = |precision| {
        let threshold = Threshold::MaxLen(entry_count - 150);
        make_stream_command(StreamOp::Trim(Trim {
            threshold,
            precision,
            references: References::Delete,
        }))
    };
    let auto_claim = AutoClaim {
        consumer: "d".into(),
        min_idle_ms: 0,
        start: make_id(0),
        count: 10,
        just_ids: false,
    };
    let commands = [
        make_group_command(GroupOp::Ack([make_id(1)].into_iter().collect())),
        make_pending_command(make_id(0), 10),
        make_group_command(GroupOp::PendingSummary),
        make_group_command(GroupOp::AutoClaim(Box::new(auto_claim))),
        make_group_command(GroupOp::Claim(Box::new(Claim {
            ids: vec![make_id(2)],
            ..Claim::default()
        }))),
        make_group_command(GroupOp::AckDelete {
            ids: vec![make_id(3)],
            references: References::Acked,
        }),
        make_group_command(GroupOp::Consumers),
        make_read_group_command(10, Some(0)),
        make_stream_command(StreamOp::Groups),
        make_stream_command(StreamOp::Info),
        make_stream_command(StreamOp::FullInfo { count: 10 }),
        make_stream_command(StreamOp::Range {
            low: EntryId::MIN,
            high: make_id(0),
            count: Some(10),
            descending: true,
        }),
        make_stream_command(StreamOp::Delete([make_id(4)].into_iter().collect())),
        make_trim_command(Precision::Blocks { limit: None }),
        make_group_command(GroupOp::Destroy),
        Command::Delete(vec![make_key("s")]),
    ];
    let access_counts = commands.map(|command| {
        home.store.access_count.set(0);
        home.run_command(command);
        home.store.access_count.get()
    });
    access_counts.into()
}

#[test]
fn row_accesses_are_independent_of_stream_and_pending_list_length() {
    // Both streams are long enough to have index summaries, which a deletion updates.
    assert_eq!(measure_row_accesses(4_000), measure_row_accesses(20_000));
}

#[test]
fn deliver_and_ack_row_accesses_are_independent_of_entry_count() {
    let [small_run_accesses, large_run_accesses] = [2, 1000].map(|count| {
        let mut home = TestShard::without_cache();
        home.run_command(make_create_group_command());
        let first = home.add_entries(&AddOptions::default(), 5000);
        home.store.access_count.set(0);
        home.run_command(make_read_group_command(count, None));
        let ack_output = home.run_command(make_group_command(GroupOp::Ack(
            IdRun { first, count }.iter_ids().collect(),
        )));
        assert_eq!(ack_output.reply, Reply::Integer(count as i64));
        home.store.access_count.get()
    });
    assert_eq!(small_run_accesses, large_run_accesses);
}
