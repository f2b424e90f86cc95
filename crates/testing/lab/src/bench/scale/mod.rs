//! `braid-lab scale`: measures scaling with node count and data size. An incorrect or error reply
//! fails the run.

mod balance;
mod bandwidth;
mod footprint;
mod trim;

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Result;
use braid_harness::find_braid_binary;
use clap::{Args, Subcommand};

use super::driver::Target;
use super::setup::warn_if_results_unreliable;

const VALUE_BYTES: usize = 100;

#[derive(Args)]
pub struct ScaleBenchmark {
    /// The braid binary [default: braid, in this binary's directory]
    #[arg(long, value_name = "PROGRAM", global = true)]
    braid: Option<PathBuf>,

    #[command(subcommand)]
    experiment: Experiment,
}

#[derive(Subcommand)]
enum Experiment {
    /// Single-key throughput by node count, with each node's link rate-limited
    Links(bandwidth::BandwidthExperiment),
    /// CPU time and disk usage per node with one hot key
    Balance(balance::BalanceExperiment),
    /// One node's memory usage and restart time after kill -9, by stored entry count
    Footprint(footprint::FootprintExperiment),
    /// The time until every replica reclaims disk space after a trim
    Trim(trim::TrimExperiment),
}

impl ScaleBenchmark {
    pub async fn run(&self) -> Result<()> {
        let binary = find_braid_binary(self.braid.clone())?;
        warn_if_results_unreliable();
        match &self.experiment {
            Experiment::Links(links) => links.run(&binary).await,
            Experiment::Balance(balance) => balance.run(&binary).await,
            Experiment::Footprint(footprint) => footprint.run(&binary).await,
            Experiment::Trim(trim) => trim.run(&binary).await,
        }
    }
}

fn build_resp_target(addresses: Vec<SocketAddr>, key: &str) -> Target {
    Target::new(addresses, key, VALUE_BYTES)
}
