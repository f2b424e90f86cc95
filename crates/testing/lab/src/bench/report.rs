//! Formats benchmark results as a table or as JSON.

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;

use super::chart::bars::{self, Bar};
use super::systems::System;

/// The measurements of one run. Each latency covers a whole iteration: a pipeline, pushes and
/// their pops, or a read and its XACK.
#[derive(Clone, Serialize)]
pub struct Sample {
    pub entries: u64,
    pub seconds: f64,
    pub entries_per_second: f64,
    pub p50_ms: f64,
    pub p99_ms: f64,
    pub server_cpu_us_per_entry: Option<f64>,
}

/// The result of one workload on one system. Each metric is the median across runs.
#[derive(Serialize)]
pub struct ResultRow {
    load: &'static str,
    system: System,
    entries_per_second: f64,
    /// Braid's throughput divided by this system's.
    braid_ratio: Option<f64>,
    p50_ms: f64,
    p99_ms: f64,
    server_cpu_us_per_entry: Option<f64>,
    runs: Vec<Sample>,
}

/// Builds the result rows of one workload. Every system must have at least one sample.
pub fn build_rows(workload: &'static str, results: Vec<(System, Vec<Sample>)>) -> Vec<ResultRow> {
    let build_row = |(system, runs): (System, Vec<Sample>)| {
        let median_of = |get_metric: fn(&Sample) -> f64| {
            compute_median(runs.iter().map(get_metric)).unwrap_or(f64::NAN)
        };
        ResultRow {
            load: workload,
            system,
            entries_per_second: median_of(|run| run.entries_per_second),
            braid_ratio: None,
            p50_ms: median_of(|run| run.p50_ms),
            p99_ms: median_of(|run| run.p99_ms),
            server_cpu_us_per_entry: compute_median(
                runs.iter().flat_map(|run| run.server_cpu_us_per_entry),
            ),
            runs,
        }
    };
    let mut rows: Vec<ResultRow> = results.into_iter().map(build_row).collect();
    let braid_rate =
        rows.iter().find(|row| row.system == System::Braid).map(|row| row.entries_per_second);
    for row in rows.iter_mut().filter(|row| row.system != System::Braid) {
        row.braid_ratio = braid_rate.map(|braid_rate| braid_rate / row.entries_per_second);
    }
    rows
}

/// Plots Braid's throughput ratios. A label names its baseline system unless that is the first.
pub fn plot_ratios(path: &Path, rows: &[ResultRow]) -> Result<()> {
    let compared_rows = || rows.iter().filter_map(|row| Some((row, row.braid_ratio?)));
    let baseline = compared_rows()
        .next()
        .context("--svg requires results for Braid and at least one other system")?
        .0
        .system;
    let build_bar = |(row, ratio): (&ResultRow, f64)| {
        let label_suffix = (row.system != baseline).then(|| format!(", to {}", row.system.name()));
        Bar { label: row.load.to_owned() + &label_suffix.unwrap_or_default(), ratio }
    };
    let title = format!("Braid's throughput relative to {}", baseline.name());
    bars::save_bar_chart(path, &title, &compared_rows().map(build_bar).collect::<Vec<_>>())
}

/// Returns the `percent` percentile of `sorted`, which must be sorted and non-empty.
pub fn compute_percentile<T: Copy>(sorted: &[T], percent: usize) -> T {
    sorted[(sorted.len() * percent / 100).min(sorted.len() - 1)]
}

pub fn compute_median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    let upper = values.get(values.len() / 2)?;
    Some(upper.midpoint(values[(values.len() - 1) / 2]))
}

/// Returns the range of `rates` as a percentage of their `median`.
pub fn compute_spread_percent(rates: &[f64], median: f64) -> f64 {
    let [max, min] =
        [f64::max, f64::min].map(|select| rates.iter().copied().fold(f64::NAN, select));
    100.0 * (max - min) / median
}

pub fn format_header() -> String {
    format_columns([
        "load",
        "system",
        "entries/s",
        "Braid is",
        "p50 ms",
        "p99 ms",
        "CPU µs/entry",
        "spread",
    ])
}

fn format_columns([workload, system, rate, ratio, p50, p99, cpu, spread]: [&str; 8]) -> String {
    format!("{workload:<23}{system:<17}{rate:>10}{ratio:>10}{p50:>9}{p99:>9}{cpu:>14}{spread:>8}")
}

impl fmt::Display for ResultRow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rates: Vec<_> = self.runs.iter().map(|run| run.entries_per_second).collect();
        f.write_str(&format_columns([
            self.load,
            &self.system.name(),
            &format!("{:.0}", self.entries_per_second),
            &self.braid_ratio.map_or(String::new(), |ratio| format!("{ratio:.2}x")),
            &format!("{:.2}", self.p50_ms),
            &format!("{:.2}", self.p99_ms),
            &self.server_cpu_us_per_entry.map_or(String::new(), |cpu| format!("{cpu:.2}")),
            &format!("{:.0}%", compute_spread_percent(&rates, self.entries_per_second)),
        ]))
    }
}
