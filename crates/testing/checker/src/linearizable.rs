//! Cross-checks short histories with Porcupine, which searches for a linearization of the calls.

use std::time::Duration;

use braid_protocol::EntryId;
use porcupine_rs::{Model, Operation, check_operations};

use crate::stream::StreamHistory;
use crate::{Action, Check, CheckResults};

/// The memory of the search is quadratic in the number of calls.
const MAX_CALL_COUNT: usize = 10_000;

/// An append-only stream. Its state is its length, because the IDs are known.
#[derive(Clone, Debug)]
struct LogModel;

#[derive(Clone, Debug)]
enum LogOp {
    Append { position: usize },
    Observe { min_length: usize, max_length: usize },
}

impl Model for LogModel {
    type State = usize;
    type Op = LogOp;
    type Metadata = ();

    fn init() -> usize {
        0
    }

    fn step(&length: &usize, op: &LogOp) -> (bool, usize) {
        match *op {
            LogOp::Append { position } => (position == length, length + 1),
            LogOp::Observe { min_length, max_length } => {
                ((min_length..=max_length).contains(&length), length)
            }
        }
    }
}

pub(crate) fn check_linearizability(stream: &StreamHistory, results: &mut CheckResults) {
    if stream.calls.len() > MAX_CALL_COUNT || stream.is_trimmed() {
        return;
    }
    let mut operations = Vec::new();
    for (position, entry) in stream.log.iter().enumerate() {
        let attempts = entry.tag.and_then(|tag| stream.attempts.get(&tag)).into_iter().flatten();
        let acknowledged = attempts.filter(|call| call.action.failure().is_none());
        let completed_at =
            acknowledged.map(|call| call.completed_at).min().unwrap_or(Duration::MAX);
        // `check_entries` reports an entry that matches no write.
        let sent_at = stream.find_first_send_time(entry).unwrap_or_default();
        operations.push(build_operation(sent_at, completed_at, LogOp::Append { position }));
    }
    for call in &stream.calls {
        let (min_length, max_length) = match &call.action {
            Action::Length { outcome: Ok(length) } => (*length as usize, *length as usize),
            Action::Read { after, count, outcome: Ok(entries) } => {
                let last_id = entries.last().map(|entry| entry.id);
                let read_end = stream.count_entries_through(last_id.unwrap_or(*after));
                let max_length = if entries.len() < *count { read_end } else { usize::MAX };
                (stream.count_entries_through(last_id.unwrap_or(EntryId::MIN)), max_length)
            }
            _ => continue,
        };
        operations.push(build_operation(
            call.sent_at,
            call.completed_at,
            LogOp::Observe { min_length, max_length },
        ));
    }
    if !operations.is_empty() {
        results.add_examined(Check::Linearizable, operations.len());
        if !check_operations(&operations) {
            let stream_index = stream.index;
            results.record_violation(Check::Linearizable, || {
                format!("the history of stream {stream_index} is not linearizable")
            });
        }
    }
}

/// Invocations get even ticks and replies odd ticks, so equal timestamps count as concurrent.
fn build_operation(sent_at: Duration, completed_at: Duration, op: LogOp) -> Operation<LogModel> {
    let to_ticks =
        |time: Duration, parity| i64::try_from(time.as_nanos() * 2 + parity).unwrap_or(i64::MAX);
    let (call_time, return_time) = (to_ticks(sent_at, 0), to_ticks(completed_at, 1));
    Operation { client_id: None, call_time, return_time, op, metadata: None }
}
