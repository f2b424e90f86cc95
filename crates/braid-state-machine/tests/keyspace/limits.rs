//! Tests `MAX-AGE`, `MAX-BYTES` and `KEEP-UNREAD`. Each test entry has a size of 10 bytes.

use braid_protocol::command::*;
use braid_protocol::*;

use crate::test_shard::{
    TestShard, make_create_group_command, make_group_command, make_read_group_command,
    make_stream_command,
};

fn create_shard_with_settings(settings: &[StreamSetting]) -> TestShard {
    let mut home = TestShard::new();
    home.run_command(make_stream_command(StreamOp::Settings(settings.into())));
    home
}

#[test]
fn max_bytes_retains_newest_entries_and_frees_older_batches() {
    let mut home = create_shard_with_settings(&[StreamSetting::MaxBytes(Some(255))]);
    let last_id = (0..10)
        .map(|_| home.add_entries(&AddOptions::default(), 7))
        .last()
        .unwrap()
        .saturating_add(6);
    assert_eq!((home.read_all_ids().len(), home.read_all_ids().pop()), (25, Some(last_id)));
    home.run_command(make_stream_command(StreamOp::Settings(vec![StreamSetting::MaxBytes(Some(
        1,
    ))])));
    assert_eq!(home.read_all_ids(), [last_id]);
    home.collect_garbage();
    assert_eq!(home.batch_counts, (10, 9));
}

#[test]
fn max_age_ignores_entry_id_and_wall_clock() {
    let mut home = create_shard_with_settings(&[StreamSetting::MaxAgeMs(Some(10_000))]);
    let make_exact_id_options =
        |ms| AddOptions { id: NewId::Exact(EntryId::new(ms, 0)), ..AddOptions::default() };
    let old_id = home.add_entries(&make_exact_id_options(1), 1);
    home.advance_time(6000);
    let new_id = home.add_entries(&make_exact_id_options(u64::MAX), 1);
    home.leader_context.wall_ms += 3_600_000;
    for (elapsed_ms, expected_ids) in
        [(3900, vec![old_id, new_id]), (700, vec![new_id]), (6000, vec![])]
    {
        home.advance_time(elapsed_ms);
        home.apply_due_ticks();
        assert_eq!(home.read_all_ids(), expected_ids);
    }
}

#[test]
fn keep_unread_protects_unacknowledged_entries_from_all_trims() {
    let mut home = create_shard_with_settings(&[
        StreamSetting::KeepUnread(true),
        StreamSetting::MaxAgeMs(Some(1000)),
    ]);
    home.run_command(make_create_group_command());
    let first_id = home.add_entries(&AddOptions::default(), 500);
    home.run_command(make_read_group_command(400, None));
    let make_ack_command = |range: std::ops::Range<u64>| {
        make_group_command(GroupOp::Ack(
            range.map(|offset| first_id.saturating_add(offset)).collect(),
        ))
    };
    home.run_command(make_ack_command(0..150));
    home.run_command(make_ack_command(151..400));
    for threshold in [Threshold::MaxLen(0), Threshold::MinId(EntryId::MAX)] {
        for precision in [Precision::Blocks { limit: None }, Precision::Exact] {
            for references in [References::Keep, References::Delete, References::Acked] {
                home.run_command(make_stream_command(StreamOp::Trim(Trim {
                    threshold,
                    precision,
                    references,
                })));
                assert!(home.read_all_ids().len() >= 350);
            }
        }
    }
    for (ack_range, expected_count) in [(0..0, 350), (150..151, 100)] {
        home.run_command(make_ack_command(ack_range));
        home.advance_time(5000);
        home.apply_due_ticks();
        assert_eq!(home.read_all_ids().len(), expected_count);
    }
}
