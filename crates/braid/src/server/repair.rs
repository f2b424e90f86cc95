//! Restarts a node whose data is damaged or rolled back, so that its repair needs no supervisor.

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Error, Result};
use braid_cluster::{FatalError, StartError};

/// If `error` is repairable, re-executes the program with the same PID, arguments and environment.
/// Startup then repairs the node from its peers, or reports the damage and exits if the peers do
/// not form a majority.
pub fn restart_if_repairable(error: Error) -> Result<()> {
    let fatal = match error.downcast_ref() {
        Some(StartError::Fatal(fatal)) => Some(fatal),
        _ => error.downcast_ref::<FatalError>(),
    };
    if !fatal.is_some_and(FatalError::is_repairable) {
        return Err(error);
    }
    tracing::error!("{error:#}; restarting to repair the node");
    let program = std::env::current_exe().context("cannot find the executable to restart")?;
    let exec_error = Command::new(&program).args(std::env::args_os().skip(1)).exec();
    Err(exec_error).with_context(|| format!("cannot restart {}", program.display()))
}
