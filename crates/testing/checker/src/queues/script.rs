//! Generates the calls of each queue client role.

use std::collections::VecDeque;

use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use super::tasks::is_poisoned;
use super::transactions::TRANSACTION_KEYS;
use super::{Dataset, KeyType, Op, QueueCall, QueueKey, Side};
use crate::Tag;

/// After this many consecutive failed calls, the finalizer stops draining tasks.
const MAX_CONSECUTIVE_FAILURES: u32 = 3;
/// The same limit for consecutive reads that return no task.
const MAX_IDLE_CALLS: u32 = 150;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Moves, renames and copies datasets, and reads both keys of each pair.
    Mover,
    /// Runs transactions across three home shards, and reads their keys together and individually.
    Transactor,
    /// Adds tasks, and changes the partition count of the task stream.
    Producer,
    /// Consumes tasks. It never acknowledges a poisoned task, and skips 5% of the others.
    Worker,
    /// Runs alone after the faults: consumes all remaining tasks, and then reads every key.
    Finalizer,
}

impl Role {
    /// The roles that run on each node.
    pub const PER_NODE: [Self; 4] = [Self::Mover, Self::Transactor, Self::Producer, Self::Worker];
}

/// Returns the setup ops, which must run one at a time before any client starts.
pub fn build_setup_ops() -> Vec<Op> {
    let mut ops = vec![Op::CreateGroup(QueueKey::Tasks), Op::PartitionByKey, Op::SetPolicy];
    // A group makes the stream's transfer span several pages, and partitions several shards.
    let stream = QueueKey::Data(Dataset::Stream, Side::First);
    ops.extend([Op::CreateGroup(stream), Op::Resize(stream, 3)]);
    for dataset in Dataset::ALL {
        ops.extend(
            dataset
                .list_tags()
                .into_iter()
                .map(|tag| Op::Add(QueueKey::Data(dataset, Side::First), tag)),
        );
    }
    ops
}

/// Returns the ops of the run's last call, which reads every key.
pub fn build_final_read_ops() -> Vec<Op> {
    let build_read_op =
        |it: QueueKey| if it.key_type() == KeyType::String { Op::Count(it) } else { Op::List(it) };
    QueueKey::iter_all().map(build_read_op).collect()
}

pub struct Script {
    role: Role,
    rng: StdRng,
    last_tag: Tag,
    /// Follow-up calls to the last reply, which are sent without delay.
    queued_calls: VecDeque<Vec<Op>>,
    /// Whether the finalizer's last call was an `XPENDING` that returned 0.
    is_pending_list_empty: bool,
    failure_count: u32,
    idle_call_count: u32,
    is_done: bool,
}

impl Script {
    /// `writer` must be greater than 0, and unique among the clients.
    pub fn new(role: Role, writer: u32, seed: u64) -> Self {
        Self {
            role,
            rng: StdRng::seed_from_u64(seed),
            last_tag: Tag { writer, serial: 0 },
            queued_calls: VecDeque::new(),
            is_pending_list_empty: false,
            failure_count: 0,
            idle_call_count: 0,
            is_done: false,
        }
    }

    /// Draws the delay before the next call, as a multiple of a unit that the caller chooses.
    pub fn draw_think_time(&mut self) -> f64 {
        let max_delay = match self.role {
            _ if !self.queued_calls.is_empty() => 0.0,
            Role::Finalizer => 0.0,
            // Producers must not outpace the workers, which each poisoned task stalls.
            Role::Producer => 5.0,
            _ => 1.0,
        };
        max_delay * self.rng.random::<f64>()
    }

    /// Returns the ops of the next call. Only a finalizer returns `None`, when it is done.
    pub fn generate_call(&mut self) -> Option<Vec<Op>> {
        if self.is_done {
            return None;
        }
        Some(self.queued_calls.pop_front().unwrap_or_else(|| match self.role {
            Role::Mover => self.generate_mover_ops(),
            Role::Transactor => self.generate_transactor_ops(),
            Role::Producer => self.generate_producer_ops(),
            Role::Worker | Role::Finalizer => vec![Op::Deliver],
        }))
    }

    pub fn handle_reply(&mut self, call: &QueueCall) {
        let tasks = call.find_result(Op::Deliver).map_or(&[][..], |result| &result.items);
        if !tasks.is_empty() {
            // The count shows whether the preceding tasks had already been dead-lettered.
            self.queued_calls.push_back(vec![Op::Count(QueueKey::DeadLetters)]);
            let unpoisoned = tasks.iter().filter(|task| !task.tag.is_some_and(is_poisoned));
            let completed =
                unpoisoned.filter(|_| self.role == Role::Finalizer || self.rng.random_bool(0.95));
            let acks: Vec<_> = completed.map(|task| Op::Ack(task.id)).collect();
            self.queued_calls.extend(Some(acks).filter(|acks| !acks.is_empty()));
            self.queued_calls.push_back(vec![Op::Deliver]);
            self.idle_call_count = 0;
        }
        if self.role == Role::Finalizer {
            self.advance_finalizer(call);
        }
    }

    fn advance_finalizer(&mut self, call: &QueueCall) {
        self.failure_count = if call.outcome.is_ok() { 0 } else { self.failure_count + 1 };
        if call.ops == build_final_read_ops() {
            self.is_done = call.outcome.is_ok() || self.failure_count >= MAX_CONSECUTIVE_FAILURES;
            return self.queued_calls = [build_final_read_ops()].into();
        }
        let is_idle = call.find_result(Op::Deliver).is_some_and(|result| result.items.is_empty());
        self.idle_call_count += u32::from(is_idle);
        // `XPENDING` must precede the empty read, because a pending task blocks later ones.
        let is_drained = is_idle && self.is_pending_list_empty;
        self.is_pending_list_empty =
            call.find_result(Op::CountPending).is_some_and(|it| it.number == 0);
        if is_drained
            || self.failure_count >= MAX_CONSECUTIVE_FAILURES
            || self.idle_call_count >= MAX_IDLE_CALLS
        {
            (self.queued_calls, self.failure_count) = ([build_final_read_ops()].into(), 0);
        } else if is_idle {
            self.queued_calls.push_back(vec![Op::CountPending]);
        }
    }

    fn generate_tag(&mut self) -> Tag {
        self.last_tag.serial += 1;
        self.last_tag
    }

    fn generate_mover_ops(&mut self) -> Vec<Op> {
        let dataset = Dataset::ALL[self.rng.random_range(0..Dataset::ALL.len())];
        let from = if self.rng.random() { Side::First } else { Side::Second };
        match (self.rng.random_range(0..10), dataset) {
            (0..3, _) => {
                let copy_target =
                    (dataset != Dataset::Items).then_some(QueueKey::CopyTarget(dataset));
                let data_keys =
                    [from, from.to_opposite()].map(|side| QueueKey::Data(dataset, side));
                data_keys.into_iter().chain(copy_target).map(Op::List).collect()
            }
            (_, Dataset::Items) => vec![Op::Move { from, is_blocking: self.rng.random() }],
            (3, _) => vec![Op::Copy { dataset, from }],
            _ => vec![Op::Rename { dataset, from }],
        }
    }

    fn generate_transactor_ops(&mut self) -> Vec<Op> {
        let kind = self.rng.random_range(0..4);
        let mut ops = if kind < 2 {
            let tag = self.generate_tag();
            vec![Op::Increment, Op::Add(QueueKey::Journal, tag), Op::Add(QueueKey::Log, tag)]
        } else {
            TRANSACTION_KEYS.map(Op::Count).into()
        };
        ops.shuffle(&mut self.rng);
        if kind == 3 {
            self.queued_calls.extend(ops.drain(1..).map(|op| vec![op]));
        }
        ops
    }

    fn generate_producer_ops(&mut self) -> Vec<Op> {
        if self.rng.random_bool(0.1) {
            return vec![Op::Resize(QueueKey::Tasks, self.rng.random_range(1..6))];
        }
        (0..self.rng.random_range(1..5))
            .map(|_| Op::Add(QueueKey::Tasks, self.generate_tag()))
            .collect()
    }
}
