//! Runs one shard's state machine on an in-memory store that counts row accesses.

use std::cell::Cell;
use std::ops::Range;

use braid_protocol::command::*;
use braid_protocol::*;
use braid_state_machine::*;
use bytes::Bytes;

#[derive(Default)]
pub struct CountingStore {
    pub rows: MemoryStore,
    pub access_count: Cell<u64>,
}

impl CountingStore {
    fn record_access(&self) {
        self.access_count.set(self.access_count.get() + 1);
    }
}

impl Store for CountingStore {
    fn get(&self, key: &[u8]) -> Result<Option<Row<'_>>, StoreError> {
        self.record_access();
        self.rows.get(key)
    }

    fn scan(
        &self,
        keys: Range<&[u8]>,
        direction: Direction,
        visit: &mut Visitor<'_>,
    ) -> Result<(), StoreError> {
        self.rows.scan(keys, direction, &mut |key, value| {
            self.record_access();
            visit(key, value)
        })
    }

    fn put(&mut self, key: &[u8], value: Bytes) -> Result<(), StoreError> {
        self.record_access();
        self.rows.put(key, value)
    }

    fn put_new(&mut self, key: &[u8], value: Bytes) -> Result<(), StoreError> {
        self.record_access();
        self.rows.put_new(key, value)
    }

    fn delete(&mut self, key: &[u8]) -> Result<(), StoreError> {
        self.record_access();
        self.rows.delete(key)
    }
}

pub struct TestShard {
    state_machine: StateMachine,
    pub store: CountingStore,
    pub leader_context: LeaderContext,
    pub index: u64,
    seq: u64,
    /// The number of batches written, and the number that garbage collection has freed.
    pub batch_counts: (usize, usize),
    pub last_notifications: ChangeNotifications,
}

pub fn make_key(name: &'static str) -> Key {
    Key::new(0, name)
}

pub fn make_stream_command(op: StreamOp) -> Command {
    Command::Stream { key: make_key("s"), op }
}

pub fn make_group_command(op: GroupOp) -> Command {
    Command::Group { key: make_key("s"), group: "g".into(), op }
}

pub fn make_create_group_command() -> Command {
    make_group_command(GroupOp::Create {
        position: Position::Id(EntryId::MIN),
        entries_read: None,
        create_stream: true,
    })
}

pub fn make_read_group_command(count: u64, claim_idle_ms: Option<u64>) -> Command {
    let reader = Reader { group: "g".into(), consumer: "c".into(), no_ack: false, claim_idle_ms };
    let sources = vec![Source { key: make_key("s"), from: ReadFrom::Undelivered }];
    Command::Read(Box::new(Read {
        sources,
        count: Some(count),
        reader: Some(reader),
        has_blocked: false,
    }))
}

pub fn make_pending_command(low: EntryId, count: u64) -> Command {
    let range = PendingRange { low, high: EntryId::MAX, count, min_idle_ms: 0, consumer: None };
    make_group_command(GroupOp::Pending(Box::new(range)))
}

/// Creates a request that appends the first `count` entries of its only batch.
pub fn make_append_request(options: &AddOptions, batch: BatchRef, count: u32) -> ShardRequest {
    let slice = BatchSlice { partition: 0, batch, start: 0, count, size_bytes: count * 10 };
    make_order_request(OrderRecord {
        key: make_key("s"),
        options: options.clone(),
        layout: Layout::default(),
        placement: EntryPlacement::from_slice(slice),
    })
}

fn make_order_request(order_record: OrderRecord) -> ShardRequest {
    ShardRequest {
        batch_count: 1,
        watched_keys: Vec::new(),
        steps: vec![Step::Order(order_record)],
    }
}

pub fn collect_entry_ids(output: &Output) -> Vec<EntryId> {
    output.extents.iter().flat_map(|it| it.id_run().iter_ids()).collect()
}

impl TestShard {
    pub fn new() -> Self {
        Self::from_state_machine(StateMachine::new(ShardId(0)))
    }

    /// Creates a shard in which every row access reaches the store.
    pub fn without_cache() -> Self {
        Self::from_state_machine(StateMachine::with_cache_capacity(ShardId(0), 0))
    }

    fn from_state_machine(state_machine: StateMachine) -> Self {
        let leader_context =
            LeaderContext { wall_ms: 1_000_000, elapsed_ms: 1_000_000, ..LeaderContext::default() };
        let mut home = Self {
            state_machine,
            store: CountingStore::default(),
            leader_context,
            index: 0,
            seq: 0,
            batch_counts: (0, 0),
            last_notifications: ChangeNotifications::default(),
        };
        home.apply_action(Action::OpenSession);
        home
    }

    pub fn advance_time(&mut self, duration_ms: u64) {
        self.leader_context.wall_ms += duration_ms;
        self.leader_context.elapsed_ms += duration_ms;
    }

    pub fn apply_action(&mut self, action: Action) -> ProposalOutcome {
        self.index += 1;
        let output = self
            .state_machine
            .apply(&mut self.store, LogIndex(self.index), self.leader_context, &action)
            .unwrap();
        self.last_notifications = output.notifications;
        output.outcome
    }

    pub fn apply_request(&mut self, request: ShardRequest) -> RequestOutcome {
        let (session, seq) = (SessionId(1), self.seq);
        self.seq += 1;
        let session_request = SessionRequest {
            session,
            seq,
            received_below: seq,
            default_partitions: None,
            requests: vec![request],
            default_limits: <_>::default(),
        };
        let ProposalOutcome::Executed(_, mut outcomes) =
            self.apply_action(Action::SessionRequest(session_request))
        else {
            panic!()
        };
        outcomes.remove(0)
    }

    pub fn run_command(&mut self, command: Command) -> Output {
        unwrap_single_output(self.apply_request(ShardRequest {
            steps: vec![Step::Run(command)],
            ..ShardRequest::default()
        }))
    }

    /// Runs `command` as a read-only query. Returns `None` if it must go through the log.
    pub fn query_command(&mut self, command: Command) -> Option<Output> {
        let request = ShardRequest { steps: vec![Step::Run(command)], ..ShardRequest::default() };
        let QueryResult::Requests(_, mut outcomes) = self.run_query(Query::Requests(vec![request]))
        else {
            panic!()
        };
        Some(outcomes.remove(0))
            .filter(|outcome| *outcome != RequestOutcome::NeedsLog)
            .map(unwrap_single_output)
    }

    /// Applies one order record for `count` entries, and returns the first entry's ID.
    pub fn add_entries(&mut self, options: &AddOptions, count: u32) -> EntryId {
        self.apply_append_request(make_append_request(options, BatchRef::Inline(0), count))
    }

    /// Adds one entry per element of `hashes`, which are hashes of the partition key field `k`.
    pub fn add_keyed_entries(&mut self, hashes: Vec<u32>) -> EntryId {
        let count = hashes.len() as u32;
        let batch_slice = BatchSlice {
            partition: 0,
            batch: BatchRef::Inline(0),
            start: 0,
            count,
            size_bytes: count * 10,
        };
        let key_hashes = Some(KeyHashes { partition_count: 1, keyless_partition: 0, hashes });
        let (placement, options) = (
            EntryPlacement { key_hashes, ..EntryPlacement::from_slice(batch_slice) },
            AddOptions::default(),
        );
        let layout = Layout { partitions: None, partition_by: Some("k".into()) };
        let order_record = OrderRecord { key: make_key("s"), options, layout, placement };
        self.apply_append_request(make_order_request(order_record))
    }

    fn apply_append_request(&mut self, request: ShardRequest) -> EntryId {
        self.batch_counts.0 += 1;
        let Reply::Added { first, .. } = unwrap_single_output(self.apply_request(request)).reply
        else {
            panic!()
        };
        first
    }

    pub fn read_all_ids(&mut self) -> Vec<EntryId> {
        let range_op = StreamOp::Range {
            low: EntryId::MIN,
            high: EntryId::MAX,
            count: None,
            descending: false,
        };
        collect_entry_ids(&self.query_command(make_stream_command(range_op)).unwrap())
    }

    pub fn list_compaction_tasks(&mut self) -> Vec<CompactionTask> {
        let QueryResult::CompactionTasks(tasks) = self.run_query(Query::CompactionTasks) else {
            panic!()
        };
        tasks
    }

    pub fn query_reclamation_backlog(&mut self) -> u32 {
        let result = self.run_query(Query::ReclamationBacklog);
        let QueryResult::ReclamationBacklog(task_count) = result else { panic!("{result:?}") };
        task_count
    }

    /// Applies ticks and reclamation steps until neither has work.
    pub fn apply_due_ticks(&mut self) {
        while self.run_query(Query::NeedsTick) == QueryResult::Flag(true) {
            self.apply_action(Action::Tick);
        }
        while self.query_reclamation_backlog() > 0 {
            self.apply_action(Action::Reclaim);
        }
    }

    pub fn collect_garbage(&mut self) {
        self.apply_due_ticks();
        self.advance_time(GARBAGE_GRACE_PERIOD.as_millis() as u64 + 1);
        let fence =
            Fence { shard: ShardId(0), below: LogIndex(self.index + 1), staged: Vec::new() };
        let ProposalOutcome::Garbage(garbage) = self.apply_action(Action::Fence(fence)) else {
            panic!()
        };
        self.batch_counts.1 += garbage.len();
        self.apply_action(Action::Freed(garbage));
    }

    /// Writes the cached rows to `store`.
    pub fn flush(&mut self) {
        self.state_machine.flush(&mut self.store).unwrap();
    }

    pub fn assert_invariants(&mut self) {
        self.state_machine.assert_invariants(&self.store.rows).unwrap();
    }

    fn run_query(&mut self, query: Query) -> QueryResult {
        self.state_machine
            .execute_query(&self.store, LogIndex(self.index), self.leader_context, &query)
            .unwrap()
    }
}

impl Drop for TestShard {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.assert_invariants();
        }
    }
}

fn unwrap_single_output(outcome: RequestOutcome) -> Output {
    let RequestOutcome::Executed(mut results) = outcome else { panic!("{outcome:?}") };
    results.remove(0).unwrap()
}
