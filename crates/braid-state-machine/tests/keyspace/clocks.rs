//! Behaviour that depends on the wall clock or on elapsed time.
use braid_protocol::command::*;
use braid_protocol::*;

use crate::test_shard::*;

const HOUR_MS: u64 = 3_600_000;

fn make_key_command(op: KeyOp) -> Command {
    Command::Key { key: make_key("s"), op }
}

#[test]
fn wall_clock_jump_preserves_id_order_idle_time_and_ttl() {
    let mut home = TestShard::new();
    home.run_command(make_create_group_command());
    let mut last_id = home.add_entries(&AddOptions::default(), 1);
    home.run_command(make_read_group_command(1, None));
    home.run_command(make_key_command(KeyOp::Expire {
        expiry: Expiry::InMs(1000),
        only_if: ExpireIf::default(),
    }));
    for wall_ms in [5, 100 * HOUR_MS, 7] {
        home.leader_context.wall_ms = wall_ms;
        let id = home.add_entries(&AddOptions::default(), 1);
        assert!(std::mem::replace(&mut last_id, id) < id);
        let Reply::Pending(runs) = home.run_command(make_pending_command(EntryId::MIN, 1)).reply
        else {
            panic!()
        };
        assert_eq!(runs[0].time_ms, 0);
        assert_eq!(
            home.run_command(make_key_command(KeyOp::TimeToLive(TimeUnit::Milliseconds))).reply,
            Reply::Integer(1000)
        );
    }
}

#[test]
fn key_expiry_is_observed_only_through_log() {
    let mut home = TestShard::new();
    home.add_entries(&AddOptions::default(), 1);
    home.run_command(make_key_command(KeyOp::Expire {
        expiry: Expiry::InMs(10),
        only_if: ExpireIf::default(),
    }));
    let watched_key = WatchedKey { key: make_key("s"), since: LogIndex(home.index) };
    home.advance_time(11);
    assert_eq!(home.query_command(make_stream_command(StreamOp::Len)), None);
    home.apply_due_ticks();
    assert_eq!(home.query_command(Command::DbSize { db: 0 }).unwrap().reply, Reply::Integer(0));
    assert_eq!(
        home.apply_request(ShardRequest {
            watched_keys: vec![watched_key],
            ..ShardRequest::default()
        }),
        RequestOutcome::WatchedKeyModified
    );
}

#[test]
fn empty_poll_is_logged_once_per_minute_and_resets_idle_time() {
    let mut home = TestShard::new();
    home.run_command(make_create_group_command());
    assert_eq!(
        home.query_command(make_read_group_command(1, None)),
        None,
        "creating a consumer requires the log"
    );
    home.run_command(make_read_group_command(1, None));
    home.advance_time(59_000);
    assert!(home.query_command(make_read_group_command(1, None)).unwrap().reply.is_empty_result());
    home.advance_time(1_000);
    let Reply::Consumers(consumers) =
        home.query_command(make_group_command(GroupOp::Consumers)).unwrap().reply
    else {
        panic!()
    };
    assert_eq!((consumers[0].idle_ms, consumers[0].inactive_ms), (1_000, -1));
    assert_eq!(home.query_command(make_read_group_command(1, None)), None);
}

#[test]
fn idempotency_key_expires_exactly_after_ttl() {
    let mut home = TestShard::new();
    let idempotency = Idempotency { producer: "p".into(), key: "k".into() };
    let options = AddOptions { idempotency: Some(Box::new(idempotency)), ..AddOptions::default() };
    let first_id = home.add_entries(&options, 1);
    home.leader_context.wall_ms += HOUR_MS;
    home.advance_time(100_000);
    home.apply_due_ticks();
    assert_eq!(home.add_entries(&options, 1), first_id);
    home.advance_time(1);
    home.apply_due_ticks();
    assert!(home.add_entries(&options, 1) > first_id);
}
