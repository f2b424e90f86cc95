//! The registry of the node's open connections, used to inspect, unblock and close them.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::task::{Context, Poll};
use std::time::Instant;

use dashmap::DashMap;
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;

use crate::codec::Protocol;

/// How `CLIENT UNBLOCK` ends a blocked command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnblockReason {
    Timeout,
    Error,
}

/// A connection's client-supplied metadata, and its session state after its last pipeline.
pub struct ClientInfo {
    pub name: Box<str>,
    pub library_name: Box<str>,
    pub library_version: Box<str>,
    /// `None` for the default user.
    pub user: Option<Arc<str>>,
    pub db: u8,
    pub protocol: Protocol,
    /// The number of queued commands, or `None` outside `MULTI`.
    pub queued_count: Option<usize>,
    pub watched_key_count: usize,
    /// The number of subscriptions to channels, patterns and shard channels, in that order.
    pub subscription_counts: [usize; 3],
    pub command_count: u64,
    pub last_command_name: Option<&'static str>,
    pub last_active_at: Instant,
    pub is_blocked: bool,
    unblock_reason: Option<UnblockReason>,
}

impl ClientInfo {
    pub fn user_name(&self) -> &str {
        self.user.as_deref().unwrap_or(braid_router::DEFAULT_USER)
    }
}

/// The shared state of one connection, which other connections can read and signal.
pub struct ClientHandle {
    pub id: u64,
    pub address: SocketAddr,
    pub local_address: SocketAddr,
    pub file_descriptor: i32,
    pub opened_at: Instant,
    pub info: Mutex<ClientInfo>,
    is_closing: AtomicBool,
    waker: AtomicWaker,
}

impl ClientHandle {
    /// Signals the connection to close after it has replied to its current pipeline.
    pub fn close(&self) {
        self.is_closing.store(true, Ordering::Release);
        self.waker.wake();
    }

    pub fn is_closing(&self) -> bool {
        self.is_closing.load(Ordering::Acquire)
    }

    /// Polled by the connection's own task. Registers the waker that [`Self::unblock`] also uses.
    pub fn poll_closing(&self, cx: &Context<'_>) -> Poll<()> {
        self.waker.register(cx.waker());
        if self.is_closing() { Poll::Ready(()) } else { Poll::Pending }
    }

    pub fn is_subscriber(&self) -> bool {
        self.info.lock().subscription_counts != [0; 3]
    }

    pub fn begin_blocking(&self) {
        self.info.lock().is_blocked = true;
    }

    /// Clears `is_blocked`. Returns the reason if another connection sent `CLIENT UNBLOCK`.
    pub fn end_blocking(&self) -> Option<UnblockReason> {
        let mut info = self.info.lock();
        info.is_blocked = false;
        info.unblock_reason.take()
    }

    /// Interrupts the connection's blocking command. Returns whether there was one to interrupt.
    pub fn unblock(&self, reason: UnblockReason) -> bool {
        let mut info = self.info.lock();
        let is_waiting = info.is_blocked && info.unblock_reason.is_none();
        if is_waiting {
            info.unblock_reason = Some(reason);
            self.waker.wake();
        }
        is_waiting
    }

    pub fn is_unblocked(&self) -> bool {
        self.info.lock().unblock_reason.is_some()
    }
}

#[derive(Default)]
pub struct ClientRegistry {
    last_id: AtomicU64,
    handles: DashMap<u64, Arc<ClientHandle>>,
}

impl ClientRegistry {
    pub fn register(
        &self,
        address: SocketAddr,
        local_address: SocketAddr,
        file_descriptor: i32,
    ) -> Arc<ClientHandle> {
        let id = self.last_id.fetch_add(1, Ordering::Relaxed) + 1;
        let opened_at = Instant::now();
        let info = Mutex::new(ClientInfo {
            name: Box::default(),
            library_name: Box::default(),
            library_version: Box::default(),
            user: None,
            db: 0,
            protocol: Protocol::default(),
            queued_count: None,
            watched_key_count: 0,
            subscription_counts: [0; 3],
            command_count: 0,
            last_command_name: None,
            last_active_at: opened_at,
            is_blocked: false,
            unblock_reason: None,
        });
        let (is_closing, waker) = Default::default();
        let handle = ClientHandle {
            id,
            address,
            local_address,
            file_descriptor,
            opened_at,
            info,
            is_closing,
            waker,
        };
        self.handles.entry(id).insert(Arc::new(handle)).clone()
    }

    pub fn unregister(&self, id: u64) {
        self.handles.remove(&id);
    }

    pub fn get(&self, id: u64) -> Option<Arc<ClientHandle>> {
        self.handles.get(&id).map(|handle| handle.clone()).filter(|handle| !handle.is_closing())
    }

    /// Returns the connections that are not closing, oldest first.
    pub fn list_open(&self) -> Vec<Arc<ClientHandle>> {
        let open_handles = self.handles.iter().filter(|handle| !handle.is_closing());
        let mut handles: Vec<_> = open_handles.map(|handle| handle.clone()).collect();
        handles.sort_unstable_by_key(|handle| handle.id);
        handles
    }
}
