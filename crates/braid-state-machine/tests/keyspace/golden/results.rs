//! The encoding of outcomes and replies, which peers exchange and sessions store.

use braid_protocol::command::*;
use braid_protocol::reply::*;
use braid_protocol::*;
use braid_state_machine::ChangeNotifications;

use super::fixture::Fixture;
use super::samples::*;

const USAGE: Usage = Usage { entries: 4, bytes: 400 };

#[test]
fn result_encoding_matches_fixture() {
    let mut fixture = Fixture::default();
    add_outcomes(&mut fixture);
    add_query_results(&mut fixture);
    fixture.add_variants(
        [make_generic_replies(), make_stream_replies(), make_group_replies()].concat(),
    );
    add_reply_parts(&mut fixture);
    fixture.assert_matches_file("results.txt");
}

fn add_outcomes(fixture: &mut Fixture) {
    let extents = vec![Extent { first: LOW_ID, placement: make_placement(BATCH_NAME) }];
    let results = vec![Ok(Output { reply: Reply::Nil, extents }), Err(make_error())];
    fixture.add_variants([
        ProposalOutcome::Done,
        ProposalOutcome::Opened(SessionId(200)),
        ProposalOutcome::Executed(LogIndex(500), vec![RequestOutcome::Fenced]),
        ProposalOutcome::OutOfSequence,
        ProposalOutcome::SessionExpired,
        ProposalOutcome::Garbage(vec![BATCH_NAME]),
    ]);
    fixture.add_variants([
        RequestOutcome::Executed(results.clone()),
        RequestOutcome::Staged(BATCH_NAME),
        RequestOutcome::WatchedKeyModified,
        RequestOutcome::Fenced,
        RequestOutcome::StaleLayouts(vec![(KeyDigest(1 << 60), make_layout())]),
        RequestOutcome::DiskFull,
        RequestOutcome::NeedsLog,
        RequestOutcome::Locked(Some(KEY), Some(600)),
        RequestOutcome::Begun(TRANSACTION_ID, results),
        RequestOutcome::Aborted,
        RequestOutcome::Full(make_error()),
    ]);
    fixture.add_variants([
        ErrorCode::Err,
        ErrorCode::WrongType,
        ErrorCode::NoGroup,
        ErrorCode::BusyGroup,
        ErrorCode::Full,
        ErrorCode::Forgotten,
    ]);
    fixture.add_variants([
        ChangeNotifications::Keys(vec![KeyDigest(1 << 60)]),
        ChangeNotifications::AllKeys,
    ]);
}

fn add_query_results(fixture: &mut Fixture) {
    fixture.add_variants([
        QueryResult::Requests(LogIndex(500), vec![RequestOutcome::NeedsLog]),
        QueryResult::Fence(make_fence()),
        QueryResult::Flag(true),
        QueryResult::OrphanedTransactions(vec![OrphanedTransaction::Locks(TRANSACTION_ID)]),
        QueryResult::TransactionStatus(TransactionStatus::Committed),
        QueryResult::CompactionTasks(vec![make_compaction_task()]),
        QueryResult::DeadLetterRoutes(vec![make_route()]),
        QueryResult::ReclamationBacklog(300),
    ]);
    fixture.add_variants([
        OrphanedTransaction::Locks(TRANSACTION_ID),
        OrphanedTransaction::Decision(TRANSACTION_ID, vec![ShardId(4)]),
        OrphanedTransaction::ExpiredLease(TRANSACTION_ID),
    ]);
    fixture.add_variants([
        TransactionStatus::Open,
        TransactionStatus::Committed,
        TransactionStatus::Aborted,
    ]);
}

fn make_generic_replies() -> Vec<Reply> {
    vec![
        Reply::Ok,
        Reply::Nil,
        Reply::Integer(-300),
        Reply::NilArray,
        Reply::Bytes("value".into()),
        Reply::Integers(vec![1, -2]),
        Reply::ValueType(Some(ValueType::List)),
        Reply::Strings(vec!["a".into(), "b".into()]),
        Reply::Scanned { cursor: 1 << 40, names: vec!["key".into()] },
        Reply::Databases(vec![Database { keys: 5, expires: 2, total_ttl_ms: 1 << 70 }]),
        Reply::Config(vec![(Setting::IdmpDuration, 300)]),
        Reply::PerCommand(vec![Ok(Reply::Nil), Err(make_error())]),
        Reply::Array(vec![Reply::Ok, Reply::Nil]),
        Reply::Score(1.5),
        Reply::Scored(vec![("member".into(), -1.5)]),
        Reply::TransferPage(Box::new(TransferPage {
            rows: vec![make_transfer_row(BATCH_NAME)],
            next: Some(make_row_name()),
            value_header: make_value_header(),
        })),
    ]
}

fn make_stream_replies() -> Vec<Reply> {
    let idempotency = IdempotencyInfo {
        duration_s: 100,
        max_size: 50,
        producers: 1,
        tracked: 2,
        added: 3,
        duplicates: 4,
    };
    let unlisted = UnlistedRange {
        key: KEY,
        lineage: (1, 2),
        low: LOW_ID,
        high: HIGH_ID,
        count: 200_000,
        descending: true,
    };
    let rows = StreamReadResult::Rows(vec![ReplyRows::Entries(4)]);
    vec![
        Reply::Added { first: LOW_ID, count: 4 },
        Reply::Partitions { layout: make_layout(), usage: vec![USAGE] },
        Reply::Entries { count: 4, descending: true },
        Reply::Ids(vec![ID_RUN]),
        Reply::Streams(vec![StreamRead { name: "key".into(), result: rows }]),
        Reply::StreamInfo(Box::new(StreamInfo {
            length: 4,
            index_keys: 1,
            index_nodes: 2,
            last_generated: HIGH_ID,
            max_deleted: EntryId::new(5, 6),
            entries_added: 9,
            recorded_first: LOW_ID,
            idempotency,
            detail: StreamDetail::Summary { groups: 3 },
        })),
        Reply::StreamSettings(vec![StreamSetting::KeepUnread(true)]),
        Reply::Tail(Box::new(TailInfo {
            count: 4,
            start: LOW_ID,
            lineage: Some((1, 2)),
            last_generated: HIGH_ID,
            removed_through: EntryId::new(7, 8),
            trimmed_through: EntryId::new(5, 6),
        })),
        Reply::LongRange(Box::new(LongRange { count: 300_000, unlisted })),
        Reply::Overview(Box::new(StreamOverview {
            length: 4,
            entries_added: 9,
            bounds: Some((LOW_ID, HIGH_ID)),
            groups: 3,
            layout: make_layout(),
            usage: vec![USAGE],
        })),
        Reply::Counted { entry_count: 4, uncounted_from: Some(HIGH_ID) },
    ]
}

fn make_group_replies() -> Vec<Reply> {
    let overview = GroupOverview {
        name: "group".into(),
        consumers: 2,
        pending: 4,
        last_delivered: LOW_ID,
        dead_letter: Some(OTHER_KEY),
        lag: 6,
        uncounted_from: Some(HIGH_ID),
    };
    let removals = Removals { lineage: (1, 2), count: 3, removed_through: LOW_ID };
    vec![
        Reply::AutoClaimed(Box::new(AutoClaimed {
            next: HIGH_ID,
            claimed: Reply::Entries { count: 2, descending: false },
            deleted: vec![ID_RUN],
        })),
        Reply::PendingSummary(Box::new(PendingSummary {
            count: 4,
            bounds: Some((LOW_ID, HIGH_ID)),
            consumers: vec![("consumer".into(), 3)],
        })),
        Reply::Pending(vec![make_pending_run()]),
        Reply::Groups(vec![make_group_info()]),
        Reply::Consumers(vec![ConsumerInfo {
            name: "consumer".into(),
            pending: 4,
            idle_ms: 500,
            inactive_ms: -1,
        }]),
        Reply::Policy(vec![GroupSetting::Ordered(true)]),
        Reply::DeadLetters(vec![(ID_RUN, 5)]),
        Reply::GroupOverviews(Box::new(GroupOverviews {
            groups: vec![overview],
            has_more: true,
            last_generated: HIGH_ID,
            removals,
        })),
    ]
}

fn add_reply_parts(fixture: &mut Fixture) {
    let consumer = ConsumerDetail {
        name: "consumer".into(),
        seen_unix_ms: 2000,
        active_unix_ms: 1000,
        pending_count: 4,
        pending: vec![make_pending_run()],
    };
    let group = GroupDetail {
        info: make_group_info(),
        released_count: 3,
        pending: vec![make_pending_run()],
        consumers: vec![consumer],
    };
    fixture.add_variants([
        StreamDetail::Summary { groups: 3 },
        StreamDetail::Full { entry_count: 4, groups: vec![group] },
    ]);
    fixture.add_variants([
        StreamReadResult::Empty { after: LOW_ID, retry_ms: Some(500) },
        StreamReadResult::Rows(vec![ReplyRows::Entries(4)]),
    ]);
    fixture.add_variants([
        ReplyRows::Entries(4),
        ReplyRows::Deleted(ID_RUN),
        ReplyRows::Claimed { count: 4, idle_ms: 500, delivery_count: 2 },
    ]);
}

fn make_pending_run() -> PendingRun {
    PendingRun { ids: ID_RUN, consumer: "consumer".into(), time_ms: 500, delivery_count: 2 }
}

fn make_group_info() -> GroupInfo {
    GroupInfo {
        name: "group".into(),
        consumers: 2,
        pending: 4,
        last_delivered: LOW_ID,
        entries_read: Some(9),
        lag: Some(-1),
    }
}
