//! The flags and signal handling that `braid export` and `braid import` share.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use braid_archive::{Blob, Selection};
use clap::Args;
use tokio_util::sync::CancellationToken;

use super::resp_flags::RespFlags;
use crate::signals;

/// How long an interrupted export or import may take to remove its temporary keys and files.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct TransferFlags {
    #[command(flatten)]
    pub resp_flags: RespFlags,

    /// Include only the keys that match this glob pattern, as in SCAN
    #[arg(long = "match", value_name = "PATTERN")]
    pattern: Option<OsString>,

    /// Include only this database
    #[arg(long, value_name = "N")]
    db: Option<u16>,
}

impl TransferFlags {
    pub fn build_selection(&self, names: &[OsString], only_streams: bool) -> Selection {
        let to_blob = |text: &OsString| Blob::from(text.clone().into_vec());
        let (names, pattern) =
            (names.iter().map(to_blob).collect(), self.pattern.as_ref().map(to_blob));
        Selection { names, pattern, db: self.db, only_streams }
    }
}

/// Runs the blocking function `task`, and cancels its token on SIGINT or SIGTERM.
pub fn run_cancellable(
    task: impl FnOnce(CancellationToken) -> Result<()> + Send + 'static,
) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(async {
        let (shutdown_signal, cancellation) = (signals::listen_for_shutdown()?, CancellationToken::new());
        let task_cancellation = cancellation.clone();
        let cleanup_deadline = async {
            shutdown_signal.await;
            cancellation.cancel();
            tokio::time::sleep(CLEANUP_TIMEOUT).await;
        };
        tokio::select! {
            task_result = tokio::task::spawn_blocking(|| task(task_cancellation)) => task_result.context("the task panicked")?,
            () = cleanup_deadline => bail!("interrupted, and cleanup timed out after {CLEANUP_TIMEOUT:?}"),
        }
    });
    runtime.shutdown_background();
    result
}

pub fn format_key_count(count: u64) -> String {
    format!("{count} key{}", if count == 1 { "" } else { "s" })
}
