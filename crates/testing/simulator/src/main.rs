//! A seeded simulation of a whole cluster: the real router, shards and log, in virtual time, on a
//! simulated network and disks.

mod clients;
mod connection;
mod coverage;
mod crash_points;
mod entropy;
mod faults;
mod interceptor;
mod interceptor_state;
mod invariants;
mod log_subscriber;
mod machine;
mod network;
mod queues;
mod raft_monitor;
mod recovery;
mod run;
mod run_state;
mod streams;
mod world;

use std::num::NonZero;
use std::ops::Range;
use std::process::{Command, ExitCode};
use std::thread;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};
use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, setrlimit};

use coverage::{CoverageKey, Event, Fault};
use crash_points::CrashPoint;
use run::{Report, RunOptions};

/// The CPU time limit per seed. Exceeding it indicates a loop that does not advance virtual time.
const MAX_SEED_CPU_SECONDS: u64 = 300;

/// Runs a Braid cluster in virtual time under seeded faults, and checks the client history
#[derive(Parser)]
struct Arguments {
    /// One seed, or a range such as 0..1000
    #[arg(value_parser = parse_seed_range)]
    seeds: Range<u64>,
    #[command(flatten)]
    options: RunOptions,
    /// The number of seeds to run in parallel [default: the number of cores, or 1 with --verbose]
    #[arg(long, short)]
    jobs: Option<NonZero<usize>>,
    /// Print the faults, the nodes' logs and the check results to standard error
    #[arg(long, short)]
    verbose: bool,
    /// Run this seed in the current process, and print its report as JSON
    #[arg(long, hide = true)]
    child: Option<u64>,
}

fn parse_seed_range(text: &str) -> Result<Range<u64>> {
    let range = match text.split_once("..") {
        Some((start, end)) => start.parse()?..end.parse()?,
        None => text.parse().map(|seed: u64| seed..seed.saturating_add(1))?,
    };
    Some(range).filter(|range| !range.is_empty()).context("the seed range is empty")
}

fn main() -> Result<ExitCode> {
    let arguments = Arguments::parse();
    if let Some(seed) = arguments.child {
        return run_in_current_process(seed, &arguments).map(|()| ExitCode::SUCCESS);
    }
    let core_count = thread::available_parallelism().ok().filter(|_| !arguments.verbose);
    let reports =
        run_seeds(arguments.seeds, arguments.jobs.or(core_count).map_or(1, NonZero::get))?;
    print_coverage("fault", Fault::value_variants(), &reports);
    print_coverage("reached", Event::value_variants(), &reports);
    print_coverage("reached in a transaction", &CrashPoint::list_all(), &reports);
    let passed_count = reports.iter().filter(|report| report.failures.is_empty()).count();
    println!("\n{passed_count} of {} seeds passed", reports.len());
    Ok(if passed_count == reports.len() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Runs `seeds` on `job_count` threads, and prints each seed's result as it finishes.
fn run_seeds(seeds: Range<u64>, job_count: usize) -> Result<Vec<Report>> {
    let seeds = Mutex::new(seeds);
    let run_worker = || {
        let remaining_seeds = std::iter::from_fn(|| seeds.lock().next());
        let run_seed =
            |seed| run_in_child_process(seed).inspect(|report| print_seed_result(seed, report));
        remaining_seeds.map(run_seed).collect::<Vec<_>>()
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..job_count).map(|_| scope.spawn(run_worker)).collect();
        workers
            .into_iter()
            .flat_map(|worker| worker.join().expect("a worker thread does not panic"))
            .collect()
    })
}

fn print_seed_result(
    seed: u64,
    Report { call_count, virtual_ms, fingerprint, failures, .. }: &Report,
) {
    let (status, seconds) = (if failures.is_empty() { "ok" } else { "FAILED" }, virtual_ms / 1000);
    let details: String = failures.iter().map(|failure| format!("\n    {failure}")).collect();
    println!(
        "seed {seed}: {status}, {call_count} calls in {seconds} s, history {fingerprint:016x}{details}"
    );
}

fn run_in_current_process(seed: u64, arguments: &Arguments) -> Result<()> {
    let cpu_limit = Some(MAX_SEED_CPU_SECONDS);
    setrlimit(Resource::Cpu, Rlimit { current: cpu_limit, maximum: cpu_limit })?;
    // As in a release build, a panic in any task ends the process.
    let state = run_state::SharedState::default();
    let hook_state = state.clone();
    std::panic::set_hook(Box::new(move |panic| {
        // Earlier `failures` often cause the panic. `try_lock`, because the panicking code may hold
        // `hook_state`.
        let mut failures = hook_state.try_lock().map(|it| it.failures.clone()).unwrap_or_default();
        failures.push(panic.to_string().replace('\n', " "));
        print_report(&Report { failures, ..Report::default() });
        if std::env::var_os("RUST_BACKTRACE").is_some() {
            eprintln!("{}", std::backtrace::Backtrace::capture());
        }
        std::process::exit(0);
    }));
    print_report(&run::run_simulation(seed, &arguments.options, arguments.verbose, state));
    Ok(())
}

fn print_report(report: &Report) {
    println!("{}", serde_json::json!(report));
}

fn run_in_child_process(seed: u64) -> Result<Report> {
    let mut child = Command::new(std::env::current_exe()?);
    child.args(std::env::args_os().skip(1)).arg(format!("--child={seed}"));
    let output = child.stderr(std::process::Stdio::inherit()).output()?;
    Ok(serde_json::from_slice(&output.stdout).unwrap_or_else(|_| Report {
        failures: vec![format!("the child process for seed {seed} exited with {}", output.status)],
        ..Report::default()
    }))
}

fn print_coverage(heading: &str, rows: &[impl CoverageKey], reports: &[Report]) {
    println!("\n{heading:36}{:>8}{:>10}", "seeds", "times");
    for row in rows {
        let hit_counts = reports.iter().map(|report| report.coverage.get_count(row));
        let (seed_count, total_count) =
            (hit_counts.clone().filter(|&it| it > 0).count(), hit_counts.sum::<u64>());
        println!("{:36}{seed_count:8}{total_count:10}", row.name());
    }
}
