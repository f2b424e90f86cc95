//! Paces the appends to a follower that is not needed for the quorum.
//!
//! A majority needs only the faster of two followers, yet each append still costs the slower one a
//! message, a sync and a reply. So appends to a follower that repeatedly replies after the commit
//! are delayed and batched. Pacing ends as soon as one of its replies is needed for a commit.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, Sleep, sleep_until};

/// The delay between paced appends. Also the maximum commit delay if the faster follower fails.
const PACING_DELAY: Duration = Duration::from_millis(2);
/// Pacing starts after this many consecutive late replies, since a single one may be noise.
const MIN_LATE_REPLIES: u8 = 3;

pub(super) struct AppendPacing<'a> {
    late_reply_count: u8,
    /// Has one permit per group. Otherwise both followers could be paced, each making the other
    /// appear faster.
    semaphore: &'a Semaphore,
    permit: Option<SemaphorePermit<'a>>,
    delay_timer: Timer,
}

impl<'a> AppendPacing<'a> {
    pub fn new(semaphore: &'a Semaphore) -> Self {
        Self { late_reply_count: 0, semaphore, permit: None, delay_timer: Timer::default() }
    }

    pub fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.permit.is_some() { self.delay_timer.poll(cx) } else { Poll::Ready(()) }
    }

    pub fn record_send(&mut self) {
        if self.permit.is_some() {
            self.delay_timer.reset(PACING_DELAY);
        }
    }

    pub fn record_reply(&mut self, was_needed: bool) {
        self.late_reply_count =
            if was_needed { 0 } else { self.late_reply_count.saturating_add(1) };
        self.permit = match self.late_reply_count {
            ..MIN_LATE_REPLIES => None,
            _ => self.permit.take().or_else(|| self.semaphore.try_acquire().ok()),
        };
    }
}

/// A resettable timer. A timer that was never set is expired.
#[derive(Default)]
pub(super) struct Timer(Option<Pin<Box<Sleep>>>);

impl Timer {
    pub fn reset(&mut self, delay: Duration) {
        let deadline = Instant::now() + delay;
        self.0.get_or_insert_with(|| Box::pin(sleep_until(deadline))).as_mut().reset(deadline);
    }

    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.0.as_mut().map_or(Poll::Ready(()), |sleep| sleep.poll_unpin(cx))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::task::noop_waker_ref;

    use super::*;

    fn is_paced_after(pacing: &mut AppendPacing<'_>, replies: &[bool]) -> bool {
        replies.iter().for_each(|&was_needed| pacing.record_reply(was_needed));
        pacing.record_send();
        pacing.poll_ready(&mut Context::from_waker(noop_waker_ref())).is_pending()
    }

    #[tokio::test(start_paused = true)]
    async fn at_most_one_follower_is_paced_and_only_while_replies_are_late() {
        let semaphore = Semaphore::new(1);
        let (mut first, mut second) =
            (AppendPacing::new(&semaphore), AppendPacing::new(&semaphore));
        assert!(!is_paced_after(&mut first, &[false, false, true, false, false]));
        assert!(is_paced_after(&mut first, &[false]));
        assert!(!is_paced_after(&mut second, &[false; 5]));
        assert!(!is_paced_after(&mut first, &[true]));
        assert!(is_paced_after(&mut second, &[false]));
        std::future::poll_fn(|cx| second.poll_ready(cx)).await;
    }
}
