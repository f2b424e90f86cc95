//! `braid-lab failover`: injects faults into a real cluster under load, and checks the history.

mod built_in;
mod clients;
mod disks;
mod faults;
mod measurements;
mod proxy;
mod report;
mod resizing;
mod runner;
mod scenario;
mod status_poller;
mod streams;
mod summary;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use braid_harness::find_braid_binary;
use clap::Args;

pub(crate) use self::proxy::Proxy;
use self::scenario::Scenario;
use runner::{FaultWindow, Runner};
use summary::RunSummary;

#[derive(Args)]
pub struct Failover {
    /// Built-in scenarios or TOML files. `quick` expands to a short set, and `all` to every
    /// built-in scenario that sets no limits
    #[arg(value_name = "SCENARIO", required_unless_present = "list")]
    scenarios: Vec<PathBuf>,

    /// Seeds the choice of faults, targets and client actions, but not timing [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,

    /// The output directory for the reports, one NAME.html per scenario
    #[arg(long, value_name = "DIR", default_value = "failover-reports")]
    reports: PathBuf,

    /// The braid executable [default: the one in this executable's directory]
    #[arg(long, value_name = "FILE")]
    braid: Option<PathBuf>,

    /// List the built-in scenarios
    #[arg(long, exclusive = true)]
    list: bool,

    /// Validate and print the parsed scenarios, without running them
    #[arg(long)]
    check: bool,
}

impl Failover {
    pub async fn run(self) -> Result<()> {
        // Clients and the proxy run on separate worker threads, so the runner can't block them.
        let run_on_new_runtime = move || {
            let mut runtime = tokio::runtime::Builder::new_multi_thread();
            runtime.worker_threads(2).enable_all().build()?.block_on(self.run_scenarios())
        };
        tokio::task::spawn_blocking(run_on_new_runtime).await?
    }

    async fn run_scenarios(&self) -> Result<()> {
        if self.list {
            return Ok(write!(io::stdout(), "{}", built_in::format_scenario_list()?)?);
        }
        let names: Vec<_> =
            self.scenarios.iter().flat_map(|name| built_in::expand_set(name)).collect();
        let scenarios =
            names.iter().map(|name| Scenario::load_by_name(name)).collect::<Result<Vec<_>>>()?;
        if self.check {
            return Ok(scenarios.iter().try_for_each(|it| writeln!(io::stdout(), "{it:#?}"))?);
        }
        let (braid_path, report_directory) =
            (find_braid_binary(self.braid.clone())?, &self.reports);
        std::fs::create_dir_all(report_directory)
            .with_context(|| format!("cannot create the report directory {report_directory:?}"))?;
        let mut failed_names = Vec::new();
        for (name, scenario) in names.iter().zip(&scenarios) {
            if !self.run_scenario(name, scenario, &braid_path).await? {
                failed_names.push(name);
            }
        }
        ensure!(failed_names.is_empty(), "these scenarios failed: {failed_names:?}");
        Ok(())
    }

    async fn run_scenario(
        &self,
        name: &Path,
        scenario: &Scenario,
        braid_path: &Path,
    ) -> Result<bool> {
        let name = name.file_stem().unwrap_or_default().to_string_lossy();
        let seed = self.seed.unwrap_or_else(|| rand::random::<u32>().into());
        let mut stdout = io::stdout();
        writeln!(stdout, "{}, with --seed {seed}", name.escape_debug())?;
        let print_fault = |fault_window: &FaultWindow| {
            let _ = writeln!(
                stdout,
                "  {:6.1} s  {}",
                fault_window.started_at.as_secs_f64(),
                fault_window.description
            );
        };
        let run = Runner::start(scenario, braid_path, seed).await?.run_scenario(print_fault).await;
        let summary = RunSummary::new(&name, seed, scenario, &run);
        let path = self.reports.join(format!("{name}.html"));
        let write_result =
            report::render_report(&summary).and_then(|html| Ok(std::fs::write(&path, html)?));
        write!(stdout, "{summary}")?;
        write_result.with_context(|| format!("cannot write {path:?}"))?;
        writeln!(stdout, "  The report is {path:?}\n")?;
        Ok(summary.has_passed())
    }
}
