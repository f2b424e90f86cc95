//! `braid-lab bench-idle`: measures each server process's resource usage with no clients.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use braid_harness::usage::to_mib;
use clap::Args;
use tokio::time::sleep;

use super::setup::ServerOptions;

/// Measurement starts after `--seconds` divided by this, so that startup work has finished.
const STARTUP_DELAY_DIVISOR: u32 = 4;

#[derive(Args)]
pub struct IdleBenchmark {
    /// The measurement duration for each system, in seconds
    #[arg(long, value_name = "S", default_value = "20", value_parser = super::parse_seconds)]
    seconds: Duration,

    #[command(flatten)]
    setup: ServerOptions,
}

impl IdleBenchmark {
    pub async fn run(&self) -> Result<()> {
        let (launchers, mut stdout) = (self.setup.create_launchers()?, io::stdout());
        writeln!(stdout, "system            node  CPU of a core  RSS MiB  disk MiB")?;
        for launcher in launchers {
            let (name, servers) = (launcher.system.name(), launcher.start_servers().await?);
            sleep(self.seconds / STARTUP_DELAY_DIVISOR).await;
            let (before, start) = (servers.read_usage()?, Instant::now());
            ensure!(!before.is_empty(), "cannot measure the resource usage of --address servers");
            sleep(self.seconds).await;
            let (after, elapsed) = (servers.read_usage()?, start.elapsed());
            for ((before, after), node_number) in before.iter().zip(after).zip(1..) {
                let cpu_percent =
                    100.0 * (after.cpu_time - before.cpu_time).div_duration_f64(elapsed);
                let [memory_mib, disk_mib] = [after.resident_bytes, after.disk_bytes].map(to_mib);
                writeln!(
                    stdout,
                    "{name:<17}{node_number:>5}{cpu_percent:>14.2}%{memory_mib:>9.1}{disk_mib:>10.1}"
                )?;
            }
        }
        Ok(())
    }
}
