//! Holds the shared state of a run: simulation time, call history, coverage counters and failures.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use braid_checker::queues::QueueCall;
use braid_checker::{AllowedOutage, Call, Failure, Tag};
use braid_protocol::{EntryId, NodeId};
use braid_router::Error;
use parking_lot::Mutex;

use crate::coverage::{Coverage, Event};
use crate::interceptor_state::InterceptorState;
use crate::raft_monitor::RaftMonitor;

pub type SharedState = Arc<Mutex<RunState>>;

/// The end time of a call that is still in flight, or of an allowed outage that is still active.
pub const NOT_ENDED: Duration = Duration::MAX;

#[derive(Default)]
pub struct RunState {
    now: Duration,
    pub calls: Vec<Call>,
    pub queue_calls: Vec<QueueCall>,
    pub allowed_outages: Vec<AllowedOutage>,
    pub coverage: Coverage,
    pub interceptor: InterceptorState,
    pub raft_monitor: RaftMonitor,
    /// Violations that the history checks don't cover.
    pub failures: Vec<String>,
    /// The node whose code is currently executing.
    pub current_node: Option<NodeId>,
    /// The node that last entered a joint membership, and the group, until that group leaves it.
    pub joint_membership: Option<(NodeId, String)>,
    /// Active transfers, by sender and log text. The value is whether the sender has compacted.
    pub snapshot_transfers: BTreeMap<(Option<NodeId>, String), bool>,
    pub snapshot_offer_count: u32,
    /// Whether writes may be rejected for lack of disk space.
    pub has_full_disk: bool,
    /// The end of the last fault during which a transaction could exceed the request timeout.
    pub transaction_outage_end: Duration,
    /// Whether clients use a reduced think time.
    pub is_peak_load: bool,
    pub is_verbose: bool,
    /// A hash of every log line and its timestamp, for comparing two runs.
    pub fingerprint: DefaultHasher,
    /// The number of clients that have connected.
    pub connection_count: u32,
    /// Idempotent writes that have no ID yet. Any producer may retry them.
    pub unconfirmed_tags: BTreeSet<Tag>,
    /// The highest ID that each stream has returned to a producer.
    pub latest_ids: [EntryId; crate::streams::STREAM_COUNT],
}

impl RunState {
    /// Returns a strictly increasing timestamp. Execution is serial, so this gives the exact order.
    pub fn next_timestamp(&mut self) -> Duration {
        self.now += Duration::from_nanos(1);
        self.now
    }

    pub fn now_ms(&self) -> u64 {
        self.now.as_millis() as u64
    }

    pub fn set_time_ms(&mut self, now_ms: u64) {
        (self.now, self.current_node) = (Duration::from_millis(now_ms), None);
    }

    pub fn log_message(&mut self, line: &str) {
        (self.now, line).hash(&mut self.fingerprint);
        if self.is_verbose {
            let source = self.current_node.map_or("sim".into(), |node| format!("node {node}"));
            eprintln!("{:8.3} {source:6} {line}", self.now.as_secs_f64());
        }
    }

    pub fn count_event(&mut self, event: Event) {
        self.coverage.add_count(event, 1);
    }

    pub fn record_failure(&mut self, failure: String) {
        self.log_message(&failure);
        self.failures.push(format!("at {:.3} s: {failure}", self.now.as_secs_f64()));
    }

    /// Classifies `error` for a call through `node`, and allows it if a full disk caused it.
    pub fn classify_error(&mut self, node: NodeId, error: &Error) -> Failure {
        if self.has_full_disk && matches!(error, Error::DiskFull(_) | Error::EarlierWriteFailed) {
            self.allowed_outages.push(AllowedOutage {
                node: Some(node),
                start: self.now,
                end: self.now,
            });
        }
        match error {
            Error::Unknown(_) | Error::PartlyLocked => {
                return Failure::Unknown(error.to_string().into());
            }
            Error::DiskFull(_) => self.count_event(Event::WriteRefusedOnFullDisk),
            Error::EarlierWriteFailed => self.count_event(Event::AckHeldBackByFailedWrite),
            Error::Unavailable(_) | Error::Locked | Error::Busy | Error::EarlierCommandTimedOut => {
            }
            Error::Rejected(_) | Error::Denied(_) => {
                self.record_failure(format!("a valid command was rejected: {error}"))
            }
        }
        Failure::Rejected(error.to_string().into())
    }

    /// Records that the process of `node` exited with the error `cause`.
    pub fn record_node_exit(&mut self, node: NodeId, cause: &str, is_expected: bool) {
        let line = format!("node {node} stopped: {cause}");
        if !is_expected {
            return self.record_failure(line);
        }
        self.log_message(&line);
        if cause.contains("simulated sync failure") {
            self.count_event(Event::SyncFailureStoppedNode);
        } else if cause.contains("simulated disk failure") {
            self.count_event(Event::PowerCutInWrite);
        }
    }

    /// Allows calls through `node`, or all calls if `None`, to fail until [`Self::end_outages`].
    pub fn allow_outage(&mut self, node: Option<NodeId>) {
        self.allowed_outages.push(AllowedOutage { node, start: self.now, end: NOT_ENDED });
    }

    /// Allows a queue workload call to fail if `sent_at` is before `transaction_outage_end`.
    pub fn allow_slow_transaction(&mut self, node: NodeId, sent_at: Duration) {
        if sent_at < self.transaction_outage_end {
            self.allowed_outages.push(AllowedOutage {
                node: Some(node),
                start: self.now,
                end: self.now,
            });
        }
    }

    pub fn end_outages(&mut self) {
        let now = self.next_timestamp();
        self.allowed_outages.iter_mut().for_each(|outage| outage.end = outage.end.min(now));
    }

    pub fn record_power_loss(&mut self, node: NodeId) {
        if self.joint_membership.take_if(|(leader, _)| *leader == node).is_some() {
            self.count_event(Event::CrashInJointMembership);
        }
        let receiver_suffix = format!("to node {node}");
        let interrupted_transfers = self
            .snapshot_transfers
            .extract_if(.., |(_, transfer), _| transfer.ends_with(&receiver_suffix));
        self.coverage.add_count(Event::CrashInSnapshotTransfer, interrupted_transfers.count());
    }

    /// Completes the in-flight calls of `node`, whose process has exited, and allows them to fail.
    pub fn close_connections(&mut self, node: NodeId) {
        let now = self.next_timestamp();
        let in_flight =
            self.calls.iter_mut().filter(|it| it.node == node && it.completed_at == NOT_ENDED);
        in_flight.for_each(|call| call.completed_at = now);
        let in_flight = self
            .queue_calls
            .iter_mut()
            .filter(|it| it.node == node && it.completed_at == NOT_ENDED);
        in_flight.for_each(|call| call.completed_at = now);
        self.allowed_outages.push(AllowedOutage { node: Some(node), start: now, end: now });
    }

    pub fn compute_fingerprint(&mut self) -> u64 {
        for call in &self.calls {
            let last_id = call.action.entries().last().map(|entry| entry.id);
            (call.connection_id, call.sent_at, call.completed_at, last_id)
                .hash(&mut self.fingerprint);
        }
        for call in &self.queue_calls {
            (call.sent_at, call.completed_at).hash(&mut self.fingerprint);
        }
        self.fingerprint.finish()
    }
}
