//! The encoding of commands and their arguments.

use braid_protocol::command::*;

use super::fixture::Fixture;
use super::samples::*;

#[test]
fn command_encoding_matches_fixture() {
    let mut fixture = Fixture::default();
    add_commands(&mut fixture);
    add_stream_ops(&mut fixture);
    add_group_ops(&mut fixture);
    add_key_ops(&mut fixture);
    add_list_ops(&mut fixture);
    add_sorted_set_ops(&mut fixture);
    add_settings(&mut fixture);
    add_flags(&mut fixture);
    #[cfg(feature = "next-version")]
    assert_eq!(fixture.remove_line("Command::Touch"), "1a01036b6579");
    fixture.assert_matches_file("commands.txt");
}

fn make_selection() -> Box<Selection> {
    let interval = Interval::Ranks { start: 1, stop: -2 };
    Box::new(Selection { interval, descending: true, skip: 3, limit: 4 })
}

fn add_commands(fixture: &mut Fixture) {
    let transfer = Box::new(Transfer { from: KEY, to: OTHER_KEY, replace: true });
    let reader = Reader {
        group: "group".into(),
        consumer: "consumer".into(),
        no_ack: true,
        claim_idle_ms: Some(500),
    };
    fixture.add_variants([
        Command::Partitions { key: KEY },
        Command::Stream { key: KEY, op: StreamOp::Info },
        Command::Group { key: KEY, group: "group".into(), op: GroupOp::Destroy },
        Command::Read(Box::new(Read {
            sources: vec![Source { key: KEY, from: ReadFrom::Undelivered }],
            count: Some(10),
            reader: Some(reader),
            has_blocked: true,
        })),
        Command::Key { key: KEY, op: KeyOp::Persist },
        Command::Delete(vec![KEY, OTHER_KEY]),
        Command::Exists(vec![KEY, OTHER_KEY]),
        Command::Rename(transfer.clone()),
        Command::Copy(transfer),
        Command::Scan(Box::new(Scan {
            db: 1,
            cursor: 1 << 40,
            pattern: Some("k*".into()),
            count: 10,
            type_name: Some("list".into()),
        })),
        Command::Keys { db: 1, pattern: "k*".into() },
        Command::DbSize { db: 1 },
        Command::Databases,
        Command::Multi { count: 3 },
        Command::Flush { db: Some(2) },
        Command::ConfigGet(vec![Setting::IdmpDuration]),
        Command::ConfigSet(vec![(Setting::IdmpDuration, 300)]),
        Command::DbSize { db: 1 }.with_deferred_error(make_error()),
        Command::List { key: KEY, ops: vec![ListOp::Len] },
        Command::Sorted { key: KEY, ops: vec![SortedOp::Len] },
        Command::Pop(Box::new(Pop {
            keys: vec![KEY],
            value_type: ValueType::List,
            end: End::Front,
            count: Some(3),
            has_blocked: true,
        })),
        Command::Move(Box::new(Move {
            from: KEY,
            to: OTHER_KEY,
            from_end: End::Front,
            to_end: End::Back,
            count: Some(3),
            has_blocked: false,
        })),
        Command::StoreRange { from: KEY, to: OTHER_KEY, selection: make_selection() },
        Command::Policy {
            key: KEY,
            group: "group".into(),
            changes: vec![GroupSetting::Ordered(true)],
        },
        Command::PopDeadLetters { route: Box::new(make_route()), count: 300 },
        Command::Export { key: KEY, from: make_row_name() },
        Command::Install {
            key: KEY,
            value_header: Box::new(make_value_header()),
            object_number: Some(7),
        },
        #[cfg(feature = "next-version")]
        Command::Touch { key: KEY },
    ]);
    fixture.add_variants([
        ReadFrom::After(LOW_ID),
        ReadFrom::End,
        ReadFrom::LastEntry,
        ReadFrom::Undelivered,
    ]);
}

fn add_stream_ops(fixture: &mut Fixture) {
    fixture.add_variants([
        StreamOp::Len,
        StreamOp::Range { low: LOW_ID, high: HIGH_ID, count: Some(10), descending: true },
        StreamOp::Delete([LOW_ID, HIGH_ID].into_iter().collect()),
        StreamOp::DeleteEach { ids: vec![LOW_ID], references: References::Delete },
        StreamOp::Trim(TRIM),
        StreamOp::SetId(Box::new(SetId {
            last: HIGH_ID,
            entries_added: Some(9),
            max_deleted: Some(LOW_ID),
        })),
        StreamOp::Info,
        StreamOp::FullInfo { count: 10 },
        StreamOp::Groups,
        StreamOp::SetIdempotency { duration_s: Some(300), max_size: Some(50) },
        StreamOp::RecordIdempotency { name: make_idempotency(), id: LOW_ID },
        StreamOp::Settings(vec![StreamSetting::KeepUnread(true)]),
        StreamOp::Tail(Box::new(Tail {
            after: LOW_ID,
            selection: TailSelection::Newest,
            count: 10,
            max_bytes: 4096,
        })),
        StreamOp::SetIdempotencyCounts { added: 5, duplicates: 2 },
        StreamOp::Overview,
        StreamOp::GroupOverviews { after: Some("group".into()), count: 300 },
        StreamOp::Count { low: LOW_ID, high: HIGH_ID },
        StreamOp::OpenProducer("producer".into()),
    ]);
    fixture.add_variants([
        NewId::Auto,
        NewId::InMillisecond(1000),
        NewId::Exact(LOW_ID),
        NewId::AfterSequence(7),
    ]);
    fixture.add_variants([Threshold::MaxLen(1000), Threshold::MinId(LOW_ID)]);
    fixture.add_variants([Precision::Exact, Precision::Blocks { limit: Some(200) }]);
    fixture.add_variants([References::Keep, References::Delete, References::Acked]);
    fixture.add_variants([
        TailSelection::Oldest,
        TailSelection::Newest,
        TailSelection::PositionOnly,
    ]);
}

fn add_group_ops(fixture: &mut Fixture) {
    let consumer = || "consumer".into();
    fixture.add_variants([
        GroupOp::Create {
            position: Position::Id(LOW_ID),
            entries_read: Some(5),
            create_stream: true,
        },
        GroupOp::SetId { position: Position::End, entries_read: Some(5) },
        GroupOp::Destroy,
        GroupOp::CreateConsumer(consumer()),
        GroupOp::DeleteConsumer(consumer()),
        GroupOp::Ack(ID_RUN.iter_ids().collect()),
        GroupOp::AckDelete { ids: vec![LOW_ID], references: References::Acked },
        GroupOp::Nack(Box::new(Nack {
            mode: NackMode::Fatal,
            ids: vec![LOW_ID],
            delivery_count: Some(3),
            force: true,
        })),
        GroupOp::PendingSummary,
        GroupOp::Pending(Box::new(PendingRange {
            low: LOW_ID,
            high: HIGH_ID,
            count: 10,
            min_idle_ms: 500,
            consumer: Some(consumer()),
        })),
        GroupOp::Claim(Box::new(Claim {
            consumer: consumer(),
            min_idle_ms: 500,
            ids: vec![LOW_ID],
            time: Some(DeliveryTime::IdleMs(20)),
            delivery_count: Some(3),
            force: true,
            just_ids: false,
            last_delivered: Some(HIGH_ID),
        })),
        GroupOp::AutoClaim(Box::new(AutoClaim {
            consumer: consumer(),
            min_idle_ms: 500,
            start: LOW_ID,
            count: 100,
            just_ids: true,
        })),
        GroupOp::Consumers,
        GroupOp::Policy(vec![GroupSetting::MaxDeliveries(Some(5))]),
        GroupOp::Deliveries { low: LOW_ID, count: 10 },
        GroupOp::SetSeen { consumer: consumer(), seen_unix_ms: 2000, active_unix_ms: Some(1000) },
        GroupOp::Overview,
    ]);
    fixture.add_variants([Position::Id(LOW_ID), Position::End]);
    fixture.add_variants([NackMode::Silent, NackMode::Fail, NackMode::Fatal]);
    fixture.add_variants([DeliveryTime::IdleMs(-20), DeliveryTime::UnixMs(2000)]);
}

fn add_key_ops(fixture: &mut Fixture) {
    fixture.add_variants([
        KeyOp::Type,
        KeyOp::Expire {
            expiry: Expiry::InMs(1000),
            only_if: ExpireIf { is_later: true, ..ExpireIf::default() },
        },
        KeyOp::Persist,
        KeyOp::TimeToLive(TimeUnit::Seconds),
        KeyOp::ExpireTime(TimeUnit::Milliseconds),
        KeyOp::MemoryUsage,
        KeyOp::Get { ttl: Ttl::Keep },
        KeyOp::GetDelete,
        KeyOp::Set(Box::new(Set {
            value: "value".into(),
            only_if: vec![SetIf::Present],
            ttl: Ttl::Clear,
            reply_format: SetReplyFormat::Flag,
        })),
        KeyOp::Increment(-300),
    ]);
    fixture.add_variants([
        ValueType::String,
        ValueType::Stream,
        ValueType::List,
        ValueType::SortedSet,
    ]);
    fixture.add_variants([TimeUnit::Seconds, TimeUnit::Milliseconds]);
    fixture.add_variants([Expiry::InMs(-1000), Expiry::AtUnixMs(2000)]);
    fixture.add_variants([Ttl::Clear, Ttl::Keep, Ttl::Set(Expiry::InMs(1000))]);
    fixture.add_variants([
        SetIf::Missing,
        SetIf::Present,
        SetIf::Equal("value".into()),
        SetIf::NotEqual("value".into()),
        SetIf::DigestEqual("digest".into()),
        SetIf::DigestNotEqual("digest".into()),
    ]);
    fixture.add_variants([SetReplyFormat::Status, SetReplyFormat::Previous, SetReplyFormat::Flag]);
}

fn add_list_ops(fixture: &mut Fixture) {
    fixture.add_variants([
        ListOp::Push { end: End::Front, items: ["item".into()].into(), create: true },
        ListOp::Pop { end: End::Back, count: Some(3) },
        ListOp::Len,
        ListOp::Range { start: 1, stop: -2 },
        ListOp::Index(-2),
        ListOp::Set { index: -2, item: "item".into() },
        ListOp::Insert { pivot: "pivot".into(), after: true, item: "item".into() },
        ListOp::Remove { count: -2, item: "item".into() },
        ListOp::Trim { start: 1, stop: -2 },
        ListOp::Find(Box::new(Find {
            item: "item".into(),
            rank: -2,
            count: Some(4),
            max_len: 300,
        })),
    ]);
    fixture.add_variants([End::Front, End::Back]);
}

fn add_sorted_set_ops(fixture: &mut Fixture) {
    let interval = Interval::Between(SortedBound::Start, SortedBound::End);
    fixture.add_variants([
        SortedOp::Add {
            options: AddIf { only_greater: true, ..AddIf::default() },
            members: [("member".into(), 1.5)].into(),
        },
        SortedOp::Pop { end: End::Back, count: Some(3) },
        SortedOp::Len,
        SortedOp::Score("member".into()),
        SortedOp::Scores(vec!["member".into()]),
        SortedOp::Count(Box::new(interval.clone())),
        SortedOp::Rank { member: "member".into(), descending: true, with_score: false },
        SortedOp::Range { selection: make_selection(), with_scores: true },
        SortedOp::Remove(vec!["member".into()]),
        SortedOp::RemoveRange(Box::new(interval.clone())),
    ]);
    fixture.add_variants([Interval::Ranks { start: 1, stop: -2 }, interval]);
    fixture.add_variants([
        SortedBound::Start,
        SortedBound::End,
        SortedBound::BeforeScore(-1.5),
        SortedBound::AfterScore(f64::INFINITY),
        SortedBound::BeforeName("member".into()),
        SortedBound::AfterName("member".into()),
    ]);
}

fn add_settings(fixture: &mut Fixture) {
    fixture.add_variants(Setting::ALL);
    fixture.add_variants([
        StreamSetting::Partitions(Some(256)),
        StreamSetting::PartitionBy(Some("field".into())),
        StreamSetting::MaxAgeMs(Some(1000)),
        StreamSetting::MaxBytes(Some(4096)),
        StreamSetting::KeepUnread(true),
    ]);
    fixture.add_variants([
        GroupSetting::Ordered(true),
        GroupSetting::AckTimeoutMs(Some(1000)),
        GroupSetting::MaxDeliveries(Some(5)),
        GroupSetting::DeadLetter(Some(OTHER_KEY)),
        GroupSetting::ConsumerExpiryMs(Some(2000)),
    ]);
}

/// One sample per flag, because a single sample cannot pin the order of several `bool` fields.
fn add_flags(fixture: &mut Fixture) {
    let unset = ExpireIf::default();
    fixture.add_value("ExpireIf/NX", &ExpireIf { is_persistent: true, ..unset });
    fixture.add_value("ExpireIf/XX", &ExpireIf { has_expiry: true, ..unset });
    fixture.add_value("ExpireIf/GT", &ExpireIf { is_later: true, ..unset });
    fixture.add_value("ExpireIf/LT", &ExpireIf { is_earlier: true, ..unset });
    let unset = AddIf::default();
    fixture.add_value("AddIf/NX", &AddIf { only_missing: true, ..unset });
    fixture.add_value("AddIf/XX", &AddIf { only_existing: true, ..unset });
    fixture.add_value("AddIf/GT", &AddIf { only_greater: true, ..unset });
    fixture.add_value("AddIf/LT", &AddIf { only_less: true, ..unset });
    fixture.add_value("AddIf/CH", &AddIf { counts_changes: true, ..unset });
    fixture.add_value("AddIf/INCR", &AddIf { is_increment: true, ..unset });
}
