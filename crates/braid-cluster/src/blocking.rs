//! Runs blocking disk operations on threads, or inline in a simulation.

use std::sync::Arc;
use std::time::Duration;

use braid_storage::Disk;
use tokio::time::{Instant, sleep};

/// Runs operations that block on disk I/O.
#[derive(Clone)]
pub(crate) enum BlockingExecutor {
    Threads,
    /// Runs them in the calling task, after this disk's simulated latency.
    Inline(Arc<dyn Disk>),
}

impl BlockingExecutor {
    /// How often a waiting call checks whether the simulated latency has changed.
    const LATENCY_POLL_INTERVAL: Duration = Duration::from_millis(20);

    pub fn is_inline(&self) -> bool {
        matches!(self, Self::Inline(_))
    }

    pub async fn wait_for_simulated_disk(&self) {
        let Self::Inline(disk) = self else { return };
        let started_at = Instant::now();
        loop {
            let remaining = disk.simulated_latency().saturating_sub(started_at.elapsed());
            if remaining.is_zero() {
                return;
            }
            sleep(remaining.min(Self::LATENCY_POLL_INTERVAL)).await;
        }
    }

    pub async fn run<T: Send + 'static>(
        &self,
        operation: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        if self.is_inline() {
            self.wait_for_simulated_disk().await;
            return operation();
        }
        match tokio::task::spawn_blocking(operation).await.map_err(|error| error.try_into_panic()) {
            Ok(result) => result,
            Err(Ok(panic)) => std::panic::resume_unwind(panic),
            // The runtime is shutting down, and is about to drop this task too.
            Err(Err(_)) => std::future::pending().await,
        }
    }
}
