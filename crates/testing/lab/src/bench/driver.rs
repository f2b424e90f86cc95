//! Runs and times workload iterations on many connections from one thread.
//!
//! The load generator shares CPU cores with the servers, so iterations minimize allocation and
//! parsing.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::Result;
use braid_harness::Client;
use braid_harness::wire::{self, Token};
use futures_util::future::try_join_all;
use rand::SeedableRng;
use rand::distr::{Alphanumeric, SampleString};
use rand::rngs::Xoshiro256PlusPlus;

/// The servers that a workload connects to, and the key and value size that it writes.
pub struct Target {
    pub addresses: Vec<SocketAddr>,
    /// Whether a write counts as complete only after `WAIT 1 0` returns.
    pub uses_wait: bool,
    /// The key, or the key prefix if the workload uses several keys.
    pub key: String,
    pub value_bytes: usize,
    pub password: Option<String>,
}

impl Target {
    /// Creates a target that needs neither `WAIT` nor a password.
    pub fn new(addresses: Vec<SocketAddr>, key: &str, value_bytes: usize) -> Self {
        Self { addresses, uses_wait: false, key: key.to_owned(), value_bytes, password: None }
    }

    /// Opens connection number `index`. Connections are assigned to `addresses` round-robin.
    pub async fn connect(&self, index: usize) -> Result<Client> {
        let mut client = Client::connect(self.addresses[index % self.addresses.len()]).await?;
        if let Some(password) = &self.password {
            client.send_command(&["AUTH", password]).await?.into_result()?;
        }
        Ok(client)
    }

    pub fn format_key(&self, index: usize) -> String {
        format!("{}:{index}", self.key)
    }

    pub fn generate_value(&self, seed: u64) -> String {
        generate_value(seed, self.value_bytes)
    }

    /// Appends `WAIT` to a write pipeline if `uses_wait` is set. Returns the added reply count.
    pub fn append_wait(&self, pipeline: &mut Vec<u8>) -> usize {
        if self.uses_wait {
            wire::encode_command(pipeline, &["WAIT", "1", "0"]);
        }
        usize::from(self.uses_wait)
    }

    /// Sends and clears a `pipeline` of `write_count` writes, and passes their replies to `visit`.
    pub async fn send_writes(
        &self,
        client: &mut Client,
        pipeline: &mut Vec<u8>,
        write_count: u64,
        visit: impl FnMut(Token),
    ) -> Result<()> {
        let wait_reply_count = self.append_wait(pipeline);
        client.send_encoded_commands(pipeline).await?;
        pipeline.clear();
        client.scan_replies(write_count as usize, visit).await?;
        client.scan_replies(wait_reply_count, |_| ()).await
    }
}

/// Generates a random alphanumeric value, which no interface needs to escape.
pub fn generate_value(seed: u64, value_bytes: usize) -> String {
    Alphanumeric.sample_string(&mut Xoshiro256PlusPlus::seed_from_u64(seed), value_bytes)
}

/// The client side of a workload on one connection.
pub trait Worker {
    /// Writes or reads entries and validates the replies. Returns the number of entries processed.
    async fn run_iteration(&mut self) -> Result<u64>;
}

/// Bounds a run: no iteration starts after `duration` elapses or `iterations` have started.
#[derive(Clone, Copy)]
pub struct RunLimit {
    pub duration: Duration,
    pub iterations: u64,
}

pub struct Measurement {
    /// The time from the start of the run to the end of its last iteration.
    pub elapsed: Duration,
    pub entry_count: u64,
    /// The latency of each iteration.
    pub latencies: Vec<Duration>,
}

impl RunLimit {
    pub fn from_duration(duration: Duration) -> Self {
        Self { duration, iterations: u64::MAX }
    }

    pub fn from_iterations(iterations: u64) -> Self {
        Self { duration: Duration::MAX, iterations }
    }
}

impl Measurement {
    pub fn entries_per_second(&self) -> f64 {
        self.entry_count as f64 / self.elapsed.as_secs_f64()
    }

    pub fn iteration_count(&self) -> u64 {
        self.latencies.len() as u64
    }
}

pub async fn run_workers(workers: &mut [impl Worker], limit: RunLimit) -> Result<Measurement> {
    let (start, remaining_iterations) = (Instant::now(), Cell::new(limit.iterations));
    let (entry_count, latencies) = (Cell::new(0), RefCell::new(Vec::new()));
    try_join_all(workers.iter_mut().map(async |worker| {
        let mut iteration_start = Instant::now();
        while iteration_start - start < limit.duration && remaining_iterations.get() > 0 {
            remaining_iterations.set(remaining_iterations.get() - 1);
            let processed_count = worker.run_iteration().await?;
            entry_count.set(entry_count.get() + processed_count);
            let iteration_end = Instant::now();
            latencies.borrow_mut().push(iteration_end - iteration_start);
            iteration_start = iteration_end;
        }
        anyhow::Ok(())
    }))
    .await?;
    Ok(Measurement {
        elapsed: start.elapsed(),
        entry_count: entry_count.get(),
        latencies: latencies.into_inner(),
    })
}
