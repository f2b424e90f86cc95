//! Manages one client's connection to a node: reconnects when it closes, and records the calls.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use braid_checker::queues::{Op, OpResult, QueueCall};
use braid_checker::{Action, Call, Failure, Outcome};
use braid_harness::{Client, Value};
use braid_protocol::NodeId;
use tokio::sync::watch;

const RETRY_DELAY: Duration = Duration::from_millis(20);
/// Prefixes of the errors that a fault may cause and that guarantee that nothing was applied.
const REJECTION_PREFIXES: [&str; 3] = ["CLUSTERDOWN ", "TRYAGAIN ", "ERR not run, "];
/// The reply to `RENAME` when another client has already renamed the key.
const NO_SUCH_KEY: &str = "ERR no such key";
pub const DISK_FULL: &str = "is out of disk space";

/// The state that all clients of a run share with the runner.
pub struct SharedState {
    pub started_at: Instant,
    pub is_stopping: AtomicBool,
    /// While set, clients discard the reply to every second write and close the connection.
    pub is_dropping_replies: AtomicBool,
    connection_count: AtomicU32,
}

impl SharedState {
    pub fn new() -> Arc<Self> {
        let (is_stopping, is_dropping_replies, connection_count) = Default::default();
        Arc::new(Self {
            started_at: Instant::now(),
            is_stopping,
            is_dropping_replies,
            connection_count,
        })
    }

    pub fn elapsed(&self) -> Duration {
        self.started_at.elapsed()
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping.load(Ordering::Relaxed)
    }
}

pub struct Session {
    pub shared: Arc<SharedState>,
    pub calls: Vec<Call>,
    pub queue_calls: Vec<QueueCall>,
    /// The send time of the last pipeline in which every command succeeded.
    pub last_success: watch::Sender<Duration>,
    node: (u16, SocketAddr),
    client: Option<(u32, Client)>,
    has_dropped_last_reply: bool,
}

/// The outcome and timing of one command.
pub struct Reply {
    pub outcome: Outcome<Value>,
    connection_id: u32,
    sent_at: Duration,
    completed_at: Duration,
}

impl Session {
    pub fn new(shared: &Arc<SharedState>, node: (u16, SocketAddr)) -> Self {
        let (calls, queue_calls, last_success) = Default::default();
        Self {
            shared: shared.clone(),
            calls,
            queue_calls,
            last_success,
            node,
            client: None,
            has_dropped_last_reply: false,
        }
    }

    pub fn switch_node(&mut self, node: (u16, SocketAddr)) {
        if std::mem::replace(&mut self.node, node) != node {
            self.client = None;
        }
    }

    /// Returns one reply per command, or no replies if connecting to the node fails.
    pub async fn send_pipeline<A: AsRef<[u8]>>(
        &mut self,
        commands: &[Vec<A>],
    ) -> Result<Vec<Reply>> {
        let Some((connection_id, mut client)) = self.take_or_open_connection().await else {
            return Ok(Vec::new());
        };
        let sent_at = self.shared.elapsed();
        commands.iter().for_each(|args| client.queue_command(args));
        let mut close_reason = client.flush().await.err().map(|error| format!("{error:#}"));
        let is_write = !matches!(commands[0][0].as_ref(), b"XREAD" | b"XRANGE" | b"XLEN");
        let should_drop_reply = is_write
            && self.shared.is_dropping_replies.load(Ordering::Relaxed)
            && !self.has_dropped_last_reply;
        self.has_dropped_last_reply = should_drop_reply;
        let mut replies = Vec::with_capacity(commands.len());
        for _ in commands {
            let mut outcome = None;
            if close_reason.is_none() {
                match client.read_reply().await {
                    Ok(_) if should_drop_reply => {
                        close_reason = Some("the client dropped the reply".to_owned())
                    }
                    Ok(value) => outcome = Some(classify_reply(value)?),
                    Err(error) => close_reason = Some(format!("{error:#}")),
                }
            }
            let build_unknown_outcome =
                || Err(Failure::Unknown(close_reason.as_deref().unwrap_or_default().into()));
            let (outcome, completed_at) =
                (outcome.unwrap_or_else(build_unknown_outcome), self.shared.elapsed());
            replies.push(Reply { outcome, connection_id, sent_at, completed_at });
        }
        self.client = close_reason.is_none().then_some((connection_id, client));
        if replies.iter().all(|reply| reply.outcome.is_ok()) {
            self.last_success.send_replace(sent_at);
        } else if !should_drop_reply {
            tokio::time::sleep(RETRY_DELAY).await;
        }
        Ok(replies)
    }

    pub async fn send_command(&mut self, command_line: &str) -> Result<Option<Reply>> {
        Ok(self.send_pipeline(&[command_line.split(' ').collect()]).await?.pop())
    }

    async fn take_or_open_connection(&mut self) -> Option<(u32, Client)> {
        if self.client.is_some() {
            return self.client.take();
        }
        let client = Client::connect(self.node.1).await.ok();
        if client.is_none() {
            tokio::time::sleep(RETRY_DELAY).await;
        }
        Some((self.shared.connection_count.fetch_add(1, Ordering::Relaxed), client?))
    }

    pub fn record_call(&mut self, stream_index: usize, reply: &Reply, action: Action) {
        let (Reply { connection_id, sent_at, completed_at, .. }, node) =
            (reply, NodeId(self.node.0.into()));
        let (connection_id, sent_at, completed_at) = (*connection_id, *sent_at, *completed_at);
        self.calls.push(Call { connection_id, node, stream_index, sent_at, completed_at, action });
    }

    pub fn record_queue_call(
        &mut self,
        reply: &Reply,
        ops: Vec<Op>,
        outcome: Outcome<Vec<OpResult>>,
    ) -> &QueueCall {
        let (node, sent_at, completed_at) =
            (NodeId(self.node.0.into()), reply.sent_at, reply.completed_at);
        self.queue_calls.push_mut(QueueCall { node, sent_at, completed_at, ops, outcome })
    }
}

impl Reply {
    /// Parses a successful reply. A malformed reply is an error, which ends the run.
    pub fn parse<T>(&self, parse: impl FnOnce(&Value) -> Result<T>) -> Result<Outcome<T>> {
        Ok(match &self.outcome {
            Ok(value) => Ok(parse(value)?),
            Err(failure) => Err(failure.clone()),
        })
    }

    pub fn latency(&self) -> Duration {
        self.completed_at - self.sent_at
    }
}

/// Classifies a reply. An error that no fault can cause, such as `NOGROUP`, ends the run.
fn classify_reply(value: Value) -> Result<Outcome<Value>> {
    let Value::Error(text) = &value else { return Ok(Ok(value)) };
    let text = String::from_utf8_lossy(text);
    if text == NO_SUCH_KEY {
        Ok(Ok(value))
    } else if text.starts_with("UNKNOWN ") {
        Ok(Err(Failure::Unknown(text.into())))
    } else if REJECTION_PREFIXES.iter().any(|prefix| text.starts_with(prefix))
        || text.contains(DISK_FULL)
    {
        Ok(Err(Failure::Rejected(text.into())))
    } else {
        bail!("a client received an error that no fault can cause: {value:?}")
    }
}
