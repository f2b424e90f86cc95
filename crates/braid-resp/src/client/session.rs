//! The session state that `AUTH`, `SELECT`, `WATCH` and `SUBSCRIBE` set, and that `RESET` clears.

use std::sync::Arc;
use std::time::Duration;

use braid_protocol::{CommandError, Key, WatchedKey};
use braid_pubsub::{Subscriber, TopicKind};
use braid_router::{Caller, DEFAULT_USER};
use futures_util::FutureExt;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use crate::server::Options;
use crate::server::clients::ClientHandle;

const MAX_WATCHED_BYTES: usize = 8 << 20;
pub const LOGIN_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Session {
    pub db: u8,
    pub is_authenticated: bool,
    pub caller: Caller,
    /// Closes the connection if `LOGIN_TIMEOUT` expires, or if its user loses a permission.
    auth_watchdog: Option<AbortOnDropHandle<()>>,
    pub subscriber: Option<Box<Subscriber>>,
    /// The client is subscribed and uses RESP2, which cannot distinguish messages from replies.
    pub is_subscriber_mode: bool,
    watched_keys: Vec<WatchedKey>,
    watched_bytes: usize,
    /// A `WATCH` failed, so the state of its keys is unknown.
    has_watch_failed: bool,
}

impl Session {
    pub fn new(options: &Options, handle: &Arc<ClientHandle>) -> Self {
        let auth_watchdog = options.password.as_ref().map(|_| {
            let handle = handle.clone();
            AbortOnDropHandle::new(tokio::spawn(sleep(LOGIN_TIMEOUT).map(move |()| handle.close())))
        });
        Self {
            db: 0,
            is_authenticated: options.password.is_none(),
            caller: Caller::default(),
            auth_watchdog,
            subscriber: None,
            is_subscriber_mode: false,
            watched_keys: Vec::new(),
            watched_bytes: 0,
            has_watch_failed: false,
        }
    }

    /// Resets the session. An unauthenticated connection keeps its original login deadline.
    pub fn reset(&mut self, options: &Options, handle: &Arc<ClientHandle>) {
        let previous = std::mem::replace(self, Self::new(options, handle));
        if !previous.is_authenticated {
            self.auth_watchdog = previous.auth_watchdog;
        }
    }

    pub fn log_in(&mut self, caller: Caller, handle: &Arc<ClientHandle>) {
        self.auth_watchdog = caller.user_name().map(|_| {
            let handle = handle.clone();
            AbortOnDropHandle::new(tokio::spawn(
                caller.wait_for_revocation().map(move |_| handle.close()),
            ))
        });
        (self.is_authenticated, self.caller) = (true, caller);
    }

    pub fn user_name(&self) -> &str {
        self.caller.user_name().map_or(DEFAULT_USER, |name| name)
    }

    /// The number of subscriptions to channels, patterns and shard channels, in that order.
    pub fn subscription_counts(&self) -> [usize; 3] {
        let count = |kind| self.subscriber.as_ref().map_or(0, |it| it.topic_count(kind));
        [TopicKind::Channel, TopicKind::Pattern, TopicKind::ShardChannel].map(count)
    }

    /// The memory used by the watched keys.
    pub fn watched_bytes(&self) -> usize {
        self.watched_bytes
    }

    /// Whether the next `EXEC` depends on a `WATCH`.
    pub fn is_watching(&self) -> bool {
        self.has_watch_failed || !self.watched_keys.is_empty()
    }

    pub fn watched_key_count(&self) -> usize {
        self.watched_keys.len()
    }

    /// Counts `keys` against `MAX_WATCHED_BYTES`, and marks the watch as failed until
    /// [`Self::finish_watch`] is called. Returns whether it had already failed.
    pub fn begin_watch(&mut self, keys: &[Key]) -> Result<bool, CommandError> {
        let had_failed = std::mem::replace(&mut self.has_watch_failed, true);
        self.watched_bytes +=
            keys.iter().map(|key| size_of::<WatchedKey>() + key.name.len()).sum::<usize>();
        if self.watched_bytes > MAX_WATCHED_BYTES {
            let limit_mib = MAX_WATCHED_BYTES >> 20;
            return Err(CommandError::from_message(format!(
                "a connection may watch at most {limit_mib} MiB of keys"
            )));
        }
        Ok(had_failed)
    }

    pub fn finish_watch(&mut self, watched_keys: Vec<WatchedKey>, had_failed: bool) {
        self.watched_keys.extend(watched_keys);
        self.has_watch_failed = had_failed;
    }

    /// Clears and returns the watched keys. Returns `None` if a `WATCH` failed.
    pub fn take_watched_keys(&mut self) -> Option<Vec<WatchedKey>> {
        self.watched_bytes = 0;
        let watched_keys = std::mem::take(&mut self.watched_keys);
        (!std::mem::take(&mut self.has_watch_failed)).then_some(watched_keys)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::server::clients::ClientRegistry;

    #[tokio::test(start_paused = true)]
    async fn reset_restarts_login_timeout_only_if_authenticated() {
        let options = Options { password: Some("secret".into()), ..Options::default() };
        for has_logged_in in [false, true] {
            let address = ([127, 0, 0, 1], 1).into();
            let handle = ClientRegistry::default().register(address, address, 0);
            let mut session = Session::new(&options, &handle);
            if has_logged_in {
                session.log_in(Caller::default(), &handle);
            }
            sleep(LOGIN_TIMEOUT * 3 / 4).await;
            session.reset(&options, &handle);
            sleep(LOGIN_TIMEOUT * 3 / 4).await;
            assert_eq!(handle.is_closing(), !has_logged_in);
            sleep(LOGIN_TIMEOUT / 2).await;
            assert!(handle.is_closing());
        }
    }
}
