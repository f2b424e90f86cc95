//! Checks the invariants of Raft and the catalog at each trace event of any node.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;

use tracing::field::{Field, Visit};

/// The fields of an event from `braid_cluster::trace`. Absent fields keep their defaults.
#[derive(Default)]
pub struct TraceEvent {
    kind: String,
    group: String,
    replica: String,
    cluster: u64,
    index: u64,
    term: u64,
    hash: u64,
    has_voted: bool,
    is_elected: bool,
}

impl Visit for TraceEvent {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        match field.name() {
            "group" => self.group = format!("{value:?}"),
            "replica" => self.replica = format!("{value:?}"),
            name => panic!("unknown trace field {name}"),
        }
    }

    fn record_str(&mut self, _: &Field, kind: &str) {
        self.kind = kind.into();
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        match field.name() {
            "cluster" => self.cluster = value,
            "index" => self.index = value,
            "term" => self.term = value,
            "hash" => self.hash = value,
            name => panic!("unknown trace field {name}"),
        }
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        match field.name() {
            "has_voted" => self.has_voted = value,
            "is_elected" => self.is_elected = value,
            name => panic!("unknown trace field {name}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Invariant {
    CommittedEntriesAgree,
    CommittedEntriesKept,
    IndexesMonotonic,
    TermsMonotonic,
    TermWonOnce,
    RaftIdNeverReused,
    CatalogsAgree,
}

pub struct Violation {
    pub invariant: Invariant,
    pub details: String,
}

macro_rules! require {
    ($condition:expr, $invariant:ident, $($details:tt)*) => {
        if !$condition {
            let details = format!($($details)*);
            return Err(Violation { invariant: Invariant::$invariant, details });
        }
    };
}

/// The history of all replicas of one Raft group since the cluster was bootstrapped.
#[derive(Default)]
struct RaftGroupHistory {
    /// The term and the hash of each applied entry, by index.
    entries: BTreeMap<u64, (u64, u64)>,
    replicas: BTreeMap<String, ReplicaHistory>,
}

#[derive(Default)]
struct ReplicaHistory {
    /// The term of the replica's last durable vote.
    term: Option<u64>,
    won_terms: BTreeSet<u64>,
    /// Whether the replica voted, and was later opened with no stored vote.
    has_lost_vote: bool,
    /// This and `applied_end` are exclusive bounds, and reset to 0 when the replica is opened.
    commit_end: u64,
    applied_end: u64,
}

#[derive(Default)]
pub struct RaftMonitor {
    groups: BTreeMap<String, RaftGroupHistory>,
    cluster_id: Option<u64>,
    catalog_hashes: BTreeMap<u64, u64>,
    violated_invariants: BTreeSet<Invariant>,
}

impl RaftMonitor {
    /// Returns only the first violation of each invariant, because violations cascade.
    pub fn check_event(&mut self, event: &TraceEvent) -> Option<Violation> {
        let result = match event.kind.as_str() {
            "catalog" => self.check_catalog(event),
            _ => self.groups.entry(event.group.clone()).or_default().check_event(event),
        };
        result.err().filter(|violation| self.violated_invariants.insert(violation.invariant))
    }

    fn check_catalog(&mut self, event: &TraceEvent) -> Result<(), Violation> {
        let &TraceEvent { cluster, index: version, hash, .. } = event;
        let expected_cluster = *self.cluster_id.get_or_insert(cluster);
        require!(
            cluster == expected_cluster,
            CatalogsAgree,
            "cluster ID is {cluster:x}, expected {expected_cluster:x}"
        );
        let expected_hash = *self.catalog_hashes.entry(version).or_insert(hash);
        require!(
            hash == expected_hash,
            CatalogsAgree,
            "two different catalogs have version {version}"
        );
        Ok(())
    }
}

impl RaftGroupHistory {
    fn check_event(&mut self, event: &TraceEvent) -> Result<(), Violation> {
        self.replicas.entry(event.replica.clone()).or_default().check_event(event)?;
        let &TraceEvent { ref kind, ref group, ref replica, index, term, hash, .. } = event;
        if kind != "apply" {
            return Ok(());
        }
        let (expected_term, expected_hash) = *self.entries.entry(index).or_insert((term, hash));
        require!(
            hash == expected_hash,
            CommittedEntriesAgree,
            "replica {replica} of {group} applied an entry of term {term} at index {index}, \
             where a different entry of term {expected_term} was applied before"
        );
        let previous_term = self.entries.range(..index).next_back().map_or(0, |(_, it)| it.0);
        require!(
            term >= previous_term,
            TermsMonotonic,
            "entry {index} of {group} has term {term}, after an entry of term {previous_term}"
        );
        Ok(())
    }
}

impl ReplicaHistory {
    fn check_event(&mut self, event: &TraceEvent) -> Result<(), Violation> {
        let &TraceEvent { ref kind, ref group, ref replica, index, .. } = event;
        let (is_monotonic, previous_index) = match kind.as_str() {
            "open" => {
                self.has_lost_vote = self.term.is_some() && !event.has_voted;
                (self.commit_end, self.applied_end) = (0, 0);
                return Ok(());
            }
            "vote" => return self.check_vote(event),
            "truncate" => {
                let end = self.commit_end.max(self.applied_end);
                require!(
                    index >= end,
                    CommittedEntriesKept,
                    "replica {replica} of {group} truncated from index {index}, \
                     although all entries below {end} are committed"
                );
                return Ok(());
            }
            "commit" => (index >= self.commit_end, std::mem::replace(&mut self.commit_end, index)),
            "restore" => {
                (index >= self.applied_end, std::mem::replace(&mut self.applied_end, index))
            }
            "apply" => {
                (index == self.applied_end, std::mem::replace(&mut self.applied_end, index + 1))
            }
            _ => panic!("unknown trace event {kind}"),
        };
        require!(
            is_monotonic,
            IndexesMonotonic,
            "replica {replica} of {group} went from index {previous_index} to {index} in a {kind} event"
        );
        Ok(())
    }

    fn check_vote(&mut self, event: &TraceEvent) -> Result<(), Violation> {
        let &TraceEvent { ref group, ref replica, term, is_elected, .. } = event;
        let previous_term = self.term.replace(term).unwrap_or(0);
        require!(
            !self.has_lost_vote,
            RaftIdNeverReused,
            "replica {replica} of {group} voted in term {previous_term}, lost its data and voted again"
        );
        require!(
            term >= previous_term,
            TermsMonotonic,
            "replica {replica} of {group} voted in term {term} after term {previous_term}"
        );
        require!(
            !is_elected || self.won_terms.insert(term),
            TermWonOnce,
            "replica {replica} of {group} won term {term} twice"
        );
        Ok(())
    }
}
