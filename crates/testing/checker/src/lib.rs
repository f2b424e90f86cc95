//! Checks a history of client calls against Braid's guarantees.
//!
//! It does no I/O and reads no clock, so it checks both real clusters and simulations.

mod availability;
mod entries;
mod groups;
mod history;
mod linearizable;
mod order;
mod outcome;
mod pipelines;
pub mod queues;
mod results;
mod running_max;
mod stream;
mod tag;

pub use history::{Action, AllowedOutage, Call, Entry, FinalState, History, Replica};
pub use outcome::{Failure, Outcome};
pub use results::{Check, CheckResult, CheckResults};
pub use tag::Tag;

/// Runs every check.
///
/// # Panics
/// If a call's `stream_index` has no element in `history.final_states`.
pub fn check_history(history: &History) -> CheckResults {
    let stream_count = history.final_states.len();
    assert!(
        history.calls.iter().all(|call| call.stream_index < stream_count),
        "a call references a stream with no final state"
    );
    let streams: Vec<_> =
        (0..stream_count).map(|index| stream::StreamHistory::new(history, index)).collect();
    let mut results = CheckResults::new();
    for stream in &streams {
        entries::check_entries(stream, &mut results);
        order::check_real_time_order(stream, &mut results);
        groups::check_consumer_group(stream, &mut results);
        linearizable::check_linearizability(stream, &mut results);
    }
    pipelines::check_pipelines(&streams, &mut results);
    queues::check_queue_workload(&history.queue_calls, &mut results);
    availability::check_availability_and_convergence(history, &mut results);
    results
}
