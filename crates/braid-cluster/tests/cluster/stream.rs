//! Writes and reads one stream through [`Shards`], like a router, and tracks its expected contents.

use std::sync::Arc;

use braid_cluster::{FetchRange, Shards};
use braid_protocol::command::{AddOptions, StreamOp};
use braid_protocol::{
    Action, BatchBuilder, BatchRef, BatchSlice, Command, EntryId, EntryPlacement, Key, Layout,
    OrderRecord, Output, Proposal, ProposalOutcome, Query, QueryResult, Reply, RequestOutcome,
    SessionId, SessionRequest, ShardId, ShardRequest, Step,
};

use crate::harness::wait_until;

pub struct TestStream {
    pub shard: ShardId,
    pub key: Key,
    session: SessionId,
    sequence_number: u64,
    expected_values: Vec<Vec<u8>>,
}

async fn commit_proposal(
    client: &dyn Shards,
    shard: ShardId,
    proposal: Proposal,
) -> ProposalOutcome {
    let proposal = Arc::new(proposal);
    wait_until("a commit", async || client.propose(shard, proposal.clone()).await.ok()).await
}

fn extract_output(query_result: QueryResult) -> Output {
    let QueryResult::Requests(_, mut outcomes) = query_result else { panic!("{query_result:?}") };
    let Some(RequestOutcome::Executed(mut results)) = outcomes.pop() else {
        panic!("the request did not run")
    };
    results.remove(0).unwrap()
}

impl TestStream {
    pub async fn open(client: &dyn Shards, shard: ShardId) -> Self {
        let outcome = commit_proposal(client, shard, Action::OpenSession.into()).await;
        let ProposalOutcome::Opened(session) = outcome else { panic!("{outcome:?}") };
        let key = Key::new(0, format!("stream{}", session.0));
        Self { shard, key, session, sequence_number: 0, expected_values: Vec::new() }
    }

    /// Opens one stream in each shard.
    pub async fn open_per_shard(client: &dyn Shards) -> Vec<Self> {
        let topology = client.topology();
        futures_util::future::join_all(topology.shards().map(|shard| Self::open(client, shard)))
            .await
    }

    fn build_next_value(&self, value_bytes: usize) -> Vec<u8> {
        format!("{} ", self.sequence_number)
            .into_bytes()
            .into_iter()
            .cycle()
            .take(value_bytes)
            .collect()
    }

    /// Builds the proposal that [`Self::append_entry`] would submit next.
    pub fn build_next_proposal(&self, value_bytes: usize) -> Proposal {
        let mut batch = BatchBuilder::default();
        batch.push([&b"field"[..], &self.build_next_value(value_bytes)].into_iter());
        let (batch, value_bytes) = (batch.finish(), value_bytes as u32);
        let batch_slice = BatchSlice {
            partition: 0,
            batch: BatchRef::Inline(0),
            start: 0,
            count: 1,
            size_bytes: value_bytes,
        };
        let order_record = OrderRecord {
            key: self.key.clone(),
            options: AddOptions::default(),
            layout: Layout::default(),
            placement: EntryPlacement::from_slice(batch_slice),
        };
        let requests = vec![ShardRequest {
            batch_count: 1,
            watched_keys: Vec::new(),
            steps: vec![Step::Order(order_record)],
        }];
        let (session, seq) = (self.session, self.sequence_number);
        let session_request = SessionRequest {
            session,
            seq,
            received_below: seq,
            default_partitions: None,
            requests,
            default_limits: <_>::default(),
        };
        Proposal { action: Action::SessionRequest(session_request), batches: vec![batch] }
    }

    /// Appends an entry, retrying across failovers. Returns `None` if the disk is full.
    pub async fn try_append_entry(
        &mut self,
        client: &dyn Shards,
        value_bytes: usize,
    ) -> Option<EntryId> {
        let value = self.build_next_value(value_bytes);
        let outcome =
            commit_proposal(client, self.shard, self.build_next_proposal(value_bytes)).await;
        let ProposalOutcome::Executed(index, outcomes) = outcome else { panic!("{outcome:?}") };
        self.sequence_number += 1;
        (outcomes != [RequestOutcome::DiskFull]).then(|| {
            self.expected_values.push(value);
            let reply = extract_output(QueryResult::Requests(index, outcomes)).reply;
            let Reply::Added { first, count: 1 } = reply else { panic!("{reply:?}") };
            first
        })
    }

    pub async fn append_entry(&mut self, client: &dyn Shards, value_bytes: usize) -> EntryId {
        self.try_append_entry(client, value_bytes).await.expect("the disk must not be full")
    }

    /// Commits a batch that no order record will reference.
    pub async fn stage_unreferenced_batch(self, client: &dyn Shards) {
        let mut proposal = self.build_next_proposal(10);
        let Action::SessionRequest(session_request) = &mut proposal.action else { unreachable!() };
        session_request.requests[0].steps = vec![Step::Stage { home: self.shard }];
        commit_proposal(client, self.shard, proposal).await;
    }

    pub fn build_full_range_query(&self) -> Query {
        let (low, high) = (EntryId::MIN, EntryId::MAX);
        let op = StreamOp::Range { low, high, count: None, descending: false };
        let steps = vec![Step::Run(Command::Stream { key: self.key.clone(), op })];
        Query::Requests(vec![ShardRequest { steps, ..ShardRequest::default() }])
    }

    /// Asserts that a linearizable read through `client` returns exactly the appended entries.
    pub async fn assert_readable(&self, client: &dyn Shards) {
        let query = Arc::new(self.build_full_range_query());
        let result = wait_until("a query result", async || {
            client.query(self.shard, query.clone()).await.ok()
        });
        self.assert_entries(client, extract_output(result.await)).await;
    }

    /// Asserts the same for the local replica of `client`, after waiting for it to catch up.
    pub async fn assert_replicated(&self, client: &dyn Shards) {
        let local_output = wait_until("the replica to apply", async || {
            let output = extract_output(
                client.query_local_replica(self.shard, &self.build_full_range_query())?,
            );
            let entry_count: u32 = output.extents.iter().map(|extent| extent.entry_count()).sum();
            (entry_count as usize >= self.expected_values.len()).then_some(output)
        });
        self.assert_entries(client, local_output.await).await;
    }

    async fn assert_entries(&self, client: &dyn Shards, output: Output) {
        let batch_slices = output.extents.iter().flat_map(|extent| &extent.placement.slices);
        let to_fetch_range = |it: &BatchSlice| FetchRange {
            batch: it.batch,
            positions: it.start..it.start + it.count,
        };
        let ranges: Vec<FetchRange> = batch_slices.map(to_fetch_range).collect();
        let fetch = wait_until("the batches", async || {
            client.fetch_batches(self.shard, ranges.clone()).await.ok()
        });
        let batches = fetch.await;
        let values = batches
            .iter()
            .map(|(batch, position)| batch.get_entry(*position).find_value(b"field").unwrap());
        assert_eq!(batches.len(), self.expected_values.len());
        assert!(
            values.eq(&self.expected_values),
            "the fetched entries differ from the appended ones"
        );
    }
}
