//! The node's most recent slow pipelines, each recorded as its first command.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use super::clients::ClientHandle;
use crate::clock::get_unix_time;
use crate::codec::{Args, KeywordExt};

const MAX_ARGUMENTS: usize = 32;
const MAX_ARGUMENT_BYTES: usize = 128;

pub struct SlowLogEntry {
    pub id: u64,
    pub unix_time: Duration,
    pub elapsed: Duration,
    pub args: Vec<Vec<u8>>,
    pub client_address: SocketAddr,
    pub client_name: Box<str>,
}

pub struct SlowLog {
    /// A negative value disables the log.
    pub threshold_us: AtomicI64,
    pub max_length: AtomicI64,
    /// The logged entries, newest first.
    pub entries: Mutex<VecDeque<SlowLogEntry>>,
    next_id: AtomicI64,
}

impl Default for SlowLog {
    fn default() -> Self {
        Self {
            threshold_us: AtomicI64::new(10_000),
            max_length: AtomicI64::new(128),
            entries: Mutex::default(),
            next_id: AtomicI64::new(0),
        }
    }
}

impl SlowLog {
    pub fn is_slow(&self, elapsed: Duration) -> bool {
        u64::try_from(self.threshold_us.load(Relaxed))
            .is_ok_and(|threshold| elapsed >= Duration::from_micros(threshold))
    }

    pub fn record(&self, args: Vec<Vec<u8>>, elapsed: Duration, handle: &ClientHandle) {
        let client_name = handle.info.lock().name.clone();
        let mut entries = self.entries.lock();
        let id = self.next_id.fetch_add(1, Relaxed) as u64;
        let (unix_time, client_address) = (get_unix_time(), handle.address);
        entries.push_front(SlowLogEntry {
            id,
            unix_time,
            elapsed,
            args,
            client_address,
            client_name,
        });
        entries.truncate(self.max_length.load(Relaxed) as usize);
    }
}

/// Redacts and truncates `args` for the log. `None` for `EXEC`, which is logged when it runs.
pub fn sanitize_args(args: Args<'_>) -> Option<Vec<Vec<u8>>> {
    match args.peek(0) {
        name if name.is_keyword("exec") => None,
        name if name.is_keyword("auth") || name.is_keyword("hello") || name.is_keyword("acl") => {
            Some(vec![name.to_vec(), b"(redacted)".to_vec()])
        }
        _ => Some(truncate_args(args)),
    }
}

fn truncate_args(mut args: Args<'_>) -> Vec<Vec<u8>> {
    let kept_count = if args.len() > MAX_ARGUMENTS { MAX_ARGUMENTS - 1 } else { args.len() };
    let truncate_arg = |arg: &[u8]| match arg.split_at_checked(MAX_ARGUMENT_BYTES) {
        Some((prefix, rest)) if !rest.is_empty() => {
            [prefix, format!("... ({} more bytes)", rest.len()).as_bytes()].concat()
        }
        _ => arg.to_vec(),
    };
    let mut kept_args: Vec<_> = args.take_many(kept_count).iter().map(truncate_arg).collect();
    if !args.is_empty() {
        kept_args.push(format!("... ({} more arguments)", args.len()).into_bytes());
    }
    kept_args
}
