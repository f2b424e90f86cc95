//! The counters for `INFO` and `/metrics`. Consecutive `XADD`s are counted with one addition.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use metrics::counter;
use parking_lot::Mutex;

#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    fn reset(&self) {
        self.0.store(0, Relaxed);
    }
}

#[derive(Default)]
pub struct CommandStats {
    pub name: &'static str,
    pub call_count: Counter,
    /// A pipeline's time is divided equally among its commands.
    pub time_ns: Counter,
    /// Commands rejected before execution, which `call_count` does not include.
    pub rejected_count: Counter,
    pub failed_count: Counter,
    /// `call_count` for `/metrics`, unaffected by `CONFIG RESETSTAT`. Registered on first use.
    exported_calls: OnceLock<metrics::Counter>,
}

impl CommandStats {
    pub fn record_calls(&self, count: u64) {
        self.call_count.add(count);
        let register = || counter!("braid_resp_commands_total", "command" => self.name);
        self.exported_calls.get_or_init(register).increment(count);
    }
}

pub struct Stats {
    pub accepted_connection_count: Counter,
    pub rejected_connection_count: Counter,
    exported_rejections: metrics::Counter,
    /// In the order of the command table.
    pub commands: Box<[CommandStats]>,
    /// Counts by error code. Clients cannot choose the codes, so the map stays small.
    errors: Mutex<BTreeMap<&'static str, u64>>,
}

impl Stats {
    pub fn new(command_names: impl Iterator<Item = &'static str>) -> Self {
        Self {
            accepted_connection_count: Counter::default(),
            rejected_connection_count: Counter::default(),
            exported_rejections: counter!("braid_resp_refused_connections_total"),
            commands: command_names
                .map(|name| CommandStats { name, ..Default::default() })
                .collect(),
            errors: Mutex::default(),
        }
    }

    pub fn record_connection(&self, is_admitted: bool) {
        if is_admitted { &self.accepted_connection_count } else { &self.rejected_connection_count }
            .add(1);
        self.exported_rejections.increment((!is_admitted).into());
    }

    pub fn record_errors(&self, code: &'static str, count: u64) {
        *self.errors.lock().entry(code).or_default() += count;
        counter!("braid_resp_errors_total", "code" => code).increment(count);
    }

    pub fn get_error_counts(&self) -> BTreeMap<&'static str, u64> {
        self.errors.lock().clone()
    }

    pub fn reset(&self) {
        self.accepted_connection_count.reset();
        self.rejected_connection_count.reset();
        self.errors.lock().clear();
        for CommandStats { call_count, time_ns, rejected_count, failed_count, .. } in &self.commands
        {
            [call_count, time_ns, rejected_count, failed_count]
                .into_iter()
                .for_each(Counter::reset);
        }
    }
}
