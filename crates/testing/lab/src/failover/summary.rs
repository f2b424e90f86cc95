//! Summarizes a run's check results and statistics, for both the terminal and the HTML report.

use std::fmt;
use std::time::Duration;

use braid_checker::CheckResults;

use super::measurements::{LimitCheck, Measurements, to_milliseconds};
use super::runner::RunRecord;
use super::scenario::Scenario;

pub struct RunSummary<'a> {
    pub name: &'a str,
    pub seed: u64,
    pub scenario: &'a Scenario,
    pub run: &'a RunRecord,
    pub measurements: Measurements<'a>,
    pub limit_checks: Vec<LimitCheck>,
    /// `None` if the run was aborted.
    pub check_results: Option<CheckResults>,
}

impl<'a> RunSummary<'a> {
    pub fn new(name: &'a str, seed: u64, scenario: &'a Scenario, run: &'a RunRecord) -> Self {
        let measurements = Measurements::from_run(run);
        let check_results =
            run.failure.is_none().then(|| braid_checker::check_history(&run.history));
        let limit_checks = measurements.check_limits(&scenario.limits);
        Self { name, seed, scenario, run, measurements, limit_checks, check_results }
    }

    pub fn has_passed(&self) -> bool {
        let is_history_valid = self
            .check_results
            .as_ref()
            .is_some_and(|check_results| check_results.list_failed_checks().is_empty());
        is_history_valid && self.limit_checks.iter().all(LimitCheck::is_satisfied)
    }

    /// Returns each statistic as a name and a formatted value.
    pub fn format_statistics(&self) -> Vec<(&'static str, String)> {
        let Self { run, measurements, .. } = self;
        let (median, worst) = measurements.summarize_recovery_times().unzip();
        let mut statistics = vec![
            ("Acknowledged writes", format_thousands(measurements.writes.len() as u64)),
            ("Longest pause", format_duration(Some(measurements.longest_pause_duration()))),
            ("Median recovery", format_duration(median)),
            ("Worst recovery", format_duration(worst)),
            ("Elections", format_thousands(measurements.election_count)),
            ("Failed calls", format_thousands(measurements.failed_call_count as u64)),
        ];
        statistics
            .extend(run.repair_count.map(|count| ("Repairs", format_thousands(count as u64))));
        if run.flood_write_count > 0 {
            let rate = run.flood_write_count as f64 / run.duration.as_secs_f64();
            statistics.push(("Flood writes per second", format_thousands(rate as u64)));
            let cores =
                run.cpu_time.map(|cpu| format!("{:.2}", cpu.div_duration_f64(run.duration)));
            statistics.extend(cores.map(|cores| ("Cores used by nodes", cores)));
        }
        statistics
    }
}

pub fn format_duration(duration: Option<Duration>) -> String {
    match duration.map(to_milliseconds) {
        None => "none".to_owned(),
        Some(ms @ ..9.95) => format!("{ms:.1} ms"),
        Some(ms @ ..9999.5) => format!("{ms:.0} ms"),
        Some(ms) => format!("{:.1} s", ms / 1e3),
    }
}

pub fn format_thousands(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", format_thousands(number / 1000), number % 1000),
    }
}

impl fmt::Display for RunSummary<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(failure) = &self.run.failure {
            writeln!(f, "  FAIL  The run was aborted: {failure}")?;
        }
        self.check_results.iter().try_for_each(|check_results| check_results.fmt(f))?;
        for limit_check in &self.limit_checks {
            writeln!(
                f,
                "  {}  {limit_check}",
                if limit_check.is_satisfied() { "ok  " } else { "FAIL" }
            )?;
        }
        self.format_statistics()
            .iter()
            .try_for_each(|(name, value)| writeln!(f, "  {name:<24}{value:>10}"))
    }
}
