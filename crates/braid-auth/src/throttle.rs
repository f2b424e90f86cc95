//! Limits the rate of failed logins, for each pair of client address and user.
//!
//! A throttled attempt waits before its password is checked, even if the password is correct.
//! Otherwise a slow reply would reveal a wrong guess just as an error does. Attempts wait in a FIFO
//! queue instead of being rejected, so a client that shares an attacker's address can still log in.

use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use quick_cache::sync::Cache;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::error::LoginError;
use crate::password::Password;

/// The sustained rate is one failure per interval.
const FAILURE_INTERVAL: Duration = Duration::from_millis(100);
/// Allows a burst of `BURST_WINDOW / FAILURE_INTERVAL` (10) failures without delay.
const BURST_WINDOW: Duration = Duration::from_secs(1);
/// Delays the reply to a throttled failure, which keeps a client in a retry loop out of the queue.
const FAILURE_REPLY_DELAY: Duration = Duration::from_secs(1);
const QUEUE_TIMEOUT: Duration = Duration::from_secs(3);
/// Each limiter uses about 300 bytes.
const MAX_LIMITERS: usize = 16 << 10;

/// All unknown user names share `None`, so that varying the name neither evades the limit nor
/// evicts other limiters.
type LimiterKey = (IpAddr, Option<Arc<str>>);

/// The login rate limiters of one node. Cheap to clone.
#[derive(Clone)]
pub struct LoginThrottle(Arc<Cache<LimiterKey, Arc<Mutex<Limiter>>>>);

/// A rate limiter that uses the generic cell rate algorithm (GCRA).
struct Limiter {
    /// The time at which the recorded failures will have drained at the sustained rate.
    drained_at: Instant,
    last_wrong_password: Option<Password>,
}

/// The login state of one client connection.
pub struct LoginSource {
    throttle: LoginThrottle,
    network: IpAddr,
    /// HTTP repeats the password with each request, and a repeat is not throttled.
    last_accepted_password: parking_lot::Mutex<Option<Password>>,
}

impl Default for LoginThrottle {
    fn default() -> Self {
        Self(Arc::new(Cache::new(MAX_LIMITERS)))
    }
}

impl LoginThrottle {
    async fn run_attempt(
        &self,
        key: LimiterKey,
        password: Password,
        verification: impl Future<Output = Result<(), LoginError>>,
    ) -> Result<(), LoginError> {
        let create_limiter = || {
            let limiter = Limiter { drained_at: Instant::now(), last_wrong_password: None };
            Ok::<_, LoginError>(Arc::new(Mutex::new(limiter)))
        };
        let queue = self.0.get_or_insert_with(&key, create_limiter)?;
        let mut limiter =
            timeout(QUEUE_TIMEOUT, queue.lock()).await.map_err(|_| LoginError::Throttled)?;
        // Clients that repeat an outdated password are not guessing, and must not fill the queue.
        let is_repeat = limiter.last_wrong_password.is_some_and(|it| it.matches(&password));
        if !is_repeat && !limiter.required_delay().is_zero() {
            sleep(limiter.required_delay()).await;
        }
        let result = verification.await;
        if result == Err(LoginError::InvalidCredentials) {
            limiter.record_failure(password);
            if !limiter.required_delay().is_zero() {
                drop(limiter);
                sleep(FAILURE_REPLY_DELAY).await;
            }
        }
        result
    }
}

impl Limiter {
    fn required_delay(&self) -> Duration {
        self.drained_at.saturating_duration_since(Instant::now() + BURST_WINDOW)
    }

    fn record_failure(&mut self, password: Password) {
        let now = Instant::now();
        self.drained_at = self.drained_at.clamp(now, now + BURST_WINDOW) + FAILURE_INTERVAL;
        self.last_wrong_password = Some(password);
    }
}

impl LoginSource {
    pub fn new(throttle: &LoginThrottle, address: IpAddr) -> Self {
        // An IPv6 host can usually choose any address of its /64.
        let network = match address.to_canonical() {
            IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
            ipv4 => ipv4,
        };
        Self { throttle: throttle.clone(), network, last_accepted_password: Default::default() }
    }

    /// Runs `verification` of `password` once the throttle allows it. `user` is `None` for an
    /// unknown user name.
    pub(crate) async fn verify_login(
        &self,
        user: Option<Arc<str>>,
        password: Password,
        verification: impl Future<Output = Result<(), LoginError>>,
    ) -> Result<(), LoginError> {
        let is_repeat = {
            let mut last_accepted = self.last_accepted_password.lock();
            last_accepted.take_if(|it| !it.matches(&password));
            last_accepted.is_some()
        };
        let result = match is_repeat {
            true => verification.await,
            false => self.throttle.run_attempt((self.network, user), password, verification).await,
        };
        *self.last_accepted_password.lock() = result.is_ok().then_some(password);
        result
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;

    use super::*;

    const CORRECT_PASSWORD: u32 = 0;

    async fn try_password(
        source: &LoginSource,
        user: &str,
        password_number: u32,
    ) -> Result<(), LoginError> {
        let verification = async {
            (password_number == CORRECT_PASSWORD)
                .then_some(())
                .ok_or(LoginError::InvalidCredentials)
        };
        source
            .verify_login(
                Some(user.into()),
                Password::new(&password_number.to_be_bytes()),
                verification,
            )
            .await
    }

    fn connect_from(throttle: &LoginThrottle, address: &str) -> LoginSource {
        LoginSource::new(throttle, address.parse().unwrap())
    }

    #[tokio::test(start_paused = true)]
    async fn concurrent_guesses_are_throttled_without_delaying_other_clients() {
        let throttle = LoginThrottle::default();
        let established_source = connect_from(&throttle, "2001:db8::1");
        try_password(&established_source, "ada", CORRECT_PASSWORD).await.unwrap();
        let guesses = join_all((1..=1000).map(async |password_number| {
            let source = connect_from(&throttle, &format!("2001:db8::{password_number}"));
            try_password(&source, "ada", password_number).await
        }));
        let other_logins = async {
            sleep(Duration::from_millis(500)).await;
            let started_at = Instant::now();
            try_password(&established_source, "ada", CORRECT_PASSWORD).await.unwrap();
            for (address, user) in [("2001:db8:0:1::1", "ada"), ("2001:db8::1", "grace")] {
                try_password(&connect_from(&throttle, address), user, CORRECT_PASSWORD)
                    .await
                    .unwrap();
            }
            assert_eq!(started_at.elapsed(), Duration::ZERO);
        };
        let (results, ()) = tokio::join!(guesses, other_logins);
        let checked_count =
            results.iter().filter(|it| **it == Err(LoginError::InvalidCredentials)).count();
        assert!((35..=45).contains(&checked_count), "{checked_count} guesses were checked");
    }

    #[tokio::test(start_paused = true)]
    async fn repeated_outdated_password_does_not_lock_out_address() {
        let throttle = LoginThrottle::default();
        let log_in = async |password_number| {
            try_password(&connect_from(&throttle, "192.0.2.1"), "ada", password_number).await
        };
        let (_, result) =
            tokio::join!(join_all((0..1000).map(|_| log_in(7))), log_in(CORRECT_PASSWORD));
        assert_eq!(result, Ok(()));
    }

    #[tokio::test(start_paused = true)]
    async fn limiter_count_is_bounded() {
        let throttle = LoginThrottle::default();
        for password_number in 1..2 * MAX_LIMITERS as u32 {
            let source = LoginSource::new(&throttle, IpAddr::V4(password_number.into()));
            try_password(&source, "ada", password_number).await.unwrap_err();
        }
        assert!(throttle.0.len() <= MAX_LIMITERS);
    }
}
