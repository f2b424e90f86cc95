//! Polls a condition until it holds or a timeout expires.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

/// The timeout after which an operation counts as hung. Allows for debug builds on loaded CPUs.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// Calls `poll` until it returns `Some` or an error, or [`DEFAULT_TIMEOUT`] elapses.
pub async fn wait_until<T>(
    description: &str,
    mut poll: impl AsyncFnMut() -> Result<Option<T>>,
) -> Result<T> {
    let start = Instant::now();
    loop {
        if let Some(value) = poll().await? {
            return Ok(value);
        }
        ensure!(
            start.elapsed() < DEFAULT_TIMEOUT,
            "timed out after {DEFAULT_TIMEOUT:?} waiting for {description}"
        );
        let poll_interval =
            (start.elapsed() / 8).clamp(Duration::from_millis(5), Duration::from_millis(200));
        tokio::time::sleep(poll_interval).await;
    }
}
