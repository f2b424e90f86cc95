//! Measures the impact of a run's faults on its producers, and checks the scenario's limits.

use std::fmt;
use std::time::Duration;

use braid_checker::{Action, Call};

use super::runner::{FaultWindow, RunRecord};
use super::scenario::Limits;
use super::streams::EVENTS;

pub struct Measurements<'a> {
    /// The acknowledged writes to the events stream, in order of completion.
    pub writes: Vec<&'a Call>,
    /// One element per fault window.
    pub impacts: Vec<FaultImpact>,
    /// The start and end of the longest interval with no acknowledged write.
    pub longest_pause: (Duration, Duration),
    /// The total increase of the shards' terms, which includes leadership transfers.
    pub election_count: u64,
    pub failed_call_count: usize,
}

pub struct FaultImpact {
    /// The time from the fault's start to the reply to the first write sent after it took effect.
    pub recovery_time: Option<Duration>,
    /// The longest interval with no acknowledged write, up to the next fault.
    pub longest_pause: Duration,
    /// The maximum latency of a write through a node that the fault did not affect.
    pub max_write_latency: Option<Duration>,
    pub failed_call_count: usize,
}

/// A limit of the scenario, and the measured value.
pub struct LimitCheck {
    pub name: &'static str,
    pub unit: &'static str,
    pub limit: u32,
    pub measured: Option<f64>,
}

impl<'a> Measurements<'a> {
    pub fn from_run(run: &'a RunRecord) -> Self {
        let calls = &run.history.calls;
        let is_write = |call: &&Call| matches!(call.action, Action::Add { outcome: Ok(_), .. });
        let mut writes: Vec<_> =
            calls.iter().filter(|call| call.stream_index == EVENTS).filter(is_write).collect();
        writes.sort_by_key(|call| call.completed_at);
        let failure_times =
            calls.iter().filter(|it| it.action.failure().is_some()).map(|it| it.completed_at);
        let failed_queue_calls =
            run.history.queue_calls.iter().filter(|call| call.outcome.is_err());
        let failure_times: Vec<_> =
            failure_times.chain(failed_queue_calls.map(|call| call.completed_at)).collect();
        let costs = run.fault_windows.iter().map(|fault_window| {
            let next_fault_at = run
                .fault_windows
                .iter()
                .map(|it| it.started_at)
                .find(|&started_at| started_at > fault_window.recovered_at);
            measure_impact(
                fault_window,
                next_fault_at.unwrap_or(Duration::MAX),
                &writes,
                &failure_times,
            )
        });
        let term_increases = run
            .leader_terms
            .values()
            .filter_map(|shard_terms| Some(shard_terms.last()?.term - shard_terms.first()?.term));
        Self {
            impacts: costs.collect(),
            longest_pause: find_longest_gap(&writes),
            election_count: term_increases.sum(),
            failed_call_count: failure_times.len(),
            writes,
        }
    }

    pub fn longest_pause_duration(&self) -> Duration {
        self.longest_pause.1 - self.longest_pause.0
    }

    /// Returns the median and maximum recovery times, if every fault has one.
    pub fn summarize_recovery_times(&self) -> Option<(Duration, Duration)> {
        let mut recovery_times =
            self.impacts.iter().map(|impact| impact.recovery_time).collect::<Option<Vec<_>>>()?;
        recovery_times.sort();
        Some((*recovery_times.get(recovery_times.len() / 2)?, *recovery_times.last()?))
    }

    pub fn check_limits(&self, limits: &Limits) -> Vec<LimitCheck> {
        let (median, worst) = self
            .summarize_recovery_times()
            .map(|(median, worst)| (to_milliseconds(median), to_milliseconds(worst)))
            .unzip();
        // A stall counts even if it affected the clients of only one node.
        let pause = self
            .impacts
            .iter()
            .filter_map(|impact| impact.max_write_latency)
            .fold(self.longest_pause_duration(), Duration::max);
        let candidates = [
            ("Median recovery", " ms", limits.median_recovery_ms, median),
            ("Worst recovery", " ms", limits.worst_recovery_ms, worst),
            (
                "Longest pause or slowest write",
                " ms",
                limits.longest_pause_ms,
                Some(to_milliseconds(pause)),
            ),
            ("Elections", "", limits.elections, Some(self.election_count as f64)),
        ];
        let build_check = |(name, unit, limit, measured): (_, _, Option<u32>, _)| {
            Some(LimitCheck { name, unit, limit: limit?, measured })
        };
        candidates.into_iter().filter_map(build_check).collect()
    }
}

fn measure_impact(
    fault_window: &FaultWindow,
    until: Duration,
    writes: &[&Call],
    failure_times: &[Duration],
) -> FaultImpact {
    let [start_index, end_index] = [fault_window.started_at, until]
        .map(|time| writes.partition_point(|it| it.completed_at < time));
    let first_write =
        writes[start_index..].iter().find(|call| call.sent_at >= fault_window.active_at);
    let (start, end_time) = find_longest_gap(&writes[start_index.saturating_sub(1)..end_index]);
    let is_unaffected = |call: &&&Call| {
        !fault_window.affected_nodes.iter().any(|&node| call.node.0 == u32::from(node))
    };
    FaultImpact {
        recovery_time: first_write.map(|call| call.completed_at - fault_window.started_at),
        longest_pause: end_time - start,
        max_write_latency: writes[start_index..end_index]
            .iter()
            .filter(is_unaffected)
            .map(|it| it.completed_at - it.sent_at)
            .max(),
        failed_call_count: failure_times
            .iter()
            .filter(|&completed_at| (fault_window.started_at..until).contains(completed_at))
            .count(),
    }
}

fn find_longest_gap(writes: &[&Call]) -> (Duration, Duration) {
    let gaps = writes.windows(2).map(|pair| (pair[0].completed_at, pair[1].completed_at));
    gaps.max_by_key(|&(start, end_time)| end_time - start).unwrap_or_default()
}

pub fn to_milliseconds(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}

impl LimitCheck {
    pub fn is_satisfied(&self) -> bool {
        self.measured.is_some_and(|measured| measured <= self.limit.into())
    }
}

impl fmt::Display for LimitCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, unit, limit, measured } = self;
        let measured = measured.map_or("unknown".to_owned(), |value| format!("{value:.0}{unit}"));
        write!(f, "{name}: {measured}, and the limit is {limit}{unit}")
    }
}
