//! Timeouts and retry delays. A request has one deadline, which covers all of its waits.

use std::time::Duration;

use tokio::time::Instant;

/// A call to a shard that has not completed within this timeout is retried.
pub(crate) const SHARD_CALL_TIMEOUT: Duration = Duration::from_secs(3);
/// The delay between attempts while a shard has no leader.
pub(crate) const RETRY_DELAY: Duration = Duration::from_millis(5);

/// How long a request may take before it fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestTimeout(Duration);

#[derive(Debug, thiserror::Error)]
#[error(
    "a request timeout of {} ms is outside the range of {} ms (twice the election timeout) to {} ms",
    .timeout.as_millis(), .minimum.as_millis(), RequestTimeout::MAX.as_millis()
)]
pub struct RequestTimeoutError {
    timeout: Duration,
    minimum: Duration,
}

impl Default for RequestTimeout {
    /// redis-py and go-redis resend a command after 5 s without a reply.
    fn default() -> Self {
        Self(Duration::from_secs(4))
    }
}

impl RequestTimeout {
    /// Shorter than the 10 minutes for which a shard deduplicates a session's retries.
    const MAX: Duration = Duration::from_mins(5);

    /// Without a `configured` value, the default grows with `election_timeout`, so that a request
    /// outlasts a failover.
    pub fn new(
        configured: Option<Duration>,
        election_timeout: Duration,
    ) -> Result<Self, RequestTimeoutError> {
        let timeout = configured.unwrap_or(Self::default().0.max(4 * election_timeout));
        let minimum = 2 * election_timeout;
        match (minimum..=Self::MAX).contains(&timeout) {
            true => Ok(Self(timeout)),
            false => Err(RequestTimeoutError { timeout, minimum }),
        }
    }

    pub fn duration(self) -> Duration {
        self.0
    }

    /// The deadline of a request that arrives now.
    pub fn new_deadline(self) -> Instant {
        Instant::now() + self.0
    }

    /// When a request stops waiting for a lock or for memory. A write that started later could
    /// miss `deadline` and have an unknown outcome, whereas one that never starts is safe to retry.
    pub fn queue_deadline(self, deadline: Instant) -> Instant {
        deadline - self.0 / 8
    }

    /// The deadline of a step that follows a commit, such as fetching delivered entries. It is
    /// slightly past `deadline` if the commit was late, so that a known result is not discarded.
    pub(crate) fn completion_deadline(self, deadline: Instant) -> Instant {
        deadline.max(Instant::now() + self.0 / 16)
    }
}

pub(crate) async fn sleep_until_optional_deadline(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}
