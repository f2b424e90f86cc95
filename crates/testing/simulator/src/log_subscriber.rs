//! Parses the nodes' log lines to detect events that are not externally observable.

use std::fmt::Debug;

use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Metadata, Subscriber};

use crate::coverage::Event;
use crate::raft_monitor::{TraceEvent, Violation};
use crate::run_state::SharedState;

const TRACE_TARGET: &str = "braid_cluster::trace";

const EVENT_PATTERNS: [(&str, Event); 5] = [
    ("moved the damaged data", Event::DamageRepaired),
    ("has changed its voters", Event::ReplicaReplaced),
    ("clock skew exceeds", Event::ClockDistrusted),
    ("sent a snapshot", Event::SnapshotSent),
    ("compacted", Event::Compaction),
];

pub struct LogSubscriber {
    state: SharedState,
}

impl LogSubscriber {
    pub fn new(state: SharedState) -> Self {
        Self { state }
    }

    fn check_trace_event(&self, event: &tracing::Event<'_>) {
        let mut fields = TraceEvent::default();
        event.record(&mut fields);
        let mut state = self.state.lock();
        if let Some(Violation { invariant, details }) = state.raft_monitor.check_event(&fields) {
            state.record_failure(format!("{invariant:?}: {details}"));
        }
    }

    fn handle_line(&self, line: &str) {
        let mut state = self.state.lock();
        let node = state.current_node;
        state.log_message(line);
        EVENT_PATTERNS
            .iter()
            .filter(|pattern| line.contains(pattern.0))
            .for_each(|pattern| state.count_event(pattern.1));
        if line.contains(" differ at entry ") {
            // The cluster replaces the divergent replica, so the final digests would still match.
            state.record_failure(line.into());
        } else if let Some(transfer) = line.strip_prefix("offering a snapshot") {
            state.snapshot_offer_count += 1;
            state.snapshot_transfers.insert((node, transfer.into()), false);
        } else if let Some(group) = line.strip_suffix(" has a joint membership") {
            state.joint_membership =
                state.joint_membership.take().or(node.map(|node| (node, group.into())));
        } else if let Some(group) = line.strip_suffix(" has a uniform membership") {
            state.joint_membership.take_if(|(_, joint_group)| joint_group == group);
        } else if line.starts_with("compacted") {
            state
                .snapshot_transfers
                .iter_mut()
                .filter(|it| it.0.0 == node)
                .for_each(|it| *it.1 = true);
        } else if let Some(transfer) = line.strip_prefix("sent a snapshot")
            && state.snapshot_transfers.remove(&(node, transfer.into())) == Some(true)
        {
            state.count_event(Event::SnapshotDuringCompaction);
        }
    }
}

impl Subscriber for LogSubscriber {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && metadata.target().starts_with("braid")
    }

    fn max_level_hint(&self) -> Option<tracing::level_filters::LevelFilter> {
        Some(tracing::Level::TRACE.into())
    }

    fn event(&self, event: &tracing::Event<'_>) {
        if event.metadata().target() == TRACE_TARGET {
            return self.check_trace_event(event);
        }
        event.record(&mut |_: &Field, value: &dyn Debug| self.handle_line(&format!("{value:?}")));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
