//! Tracks whether the storage is running, closed or failed, and decides when damage stops it.
//!
//! Stopping triggers a repair from the other replicas. If no repair is possible, stopping would
//! only turn partial data loss into an outage, so the storage keeps serving.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use braid_protocol::Batch;
use metrics::{counter, gauge};
use parking_lot::Mutex;

use crate::disk::DataDir;
use crate::{Damage, Disk, Error, FatalHook, Result, directory};

pub(crate) struct Health {
    /// Receives the damage file.
    disk: Arc<dyn Disk>,
    on_fatal: FatalHook,
    fatal_error: Arc<OnceLock<Error>>,
    is_closed: AtomicBool,
    pub latent_damage: LatentDamage,
}

impl Health {
    pub fn new(
        disk: Arc<dyn Disk>,
        on_fatal: FatalHook,
        fatal_error: Arc<OnceLock<Error>>,
    ) -> Self {
        let (is_closed, latent_damage) = Default::default();
        Self { disk, on_fatal, fatal_error, is_closed, latent_damage }
    }

    /// Returns false if the storage was already closed.
    pub fn mark_closed(&self) -> bool {
        !self.is_closed.swap(true, Relaxed)
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    pub fn check_not_failed(&self) -> Result<()> {
        self.fatal_error.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    pub fn check_running(&self) -> Result<()> {
        self.check_not_failed()?;
        if self.is_closed() { Err(Error::Closed) } else { Ok(()) }
    }

    /// Stops the storage permanently if `result` is damage or an I/O error. Returns `result`.
    pub fn stop_if_fatal<T>(&self, result: Result<T>) -> Result<T> {
        if let Err(error @ (Error::Damaged(_) | Error::Io { .. })) = &result
            && self.fatal_error.set(error.clone()).is_ok()
        {
            if let Error::Damaged(damage) = error
                && !self.is_closed()
            {
                record_damage_metrics();
                if let Err(cause) = directory::save_damage(DataDir(&*self.disk), damage) {
                    tracing::error!("failed to write the damage file: {cause}");
                }
            }
            (self.on_fatal)(error);
        }
        result
    }

    /// Like [`Self::stop_if_fatal`], but records damage as latent if a peer can serve the batch.
    /// Stopping immediately could cost a Raft group its quorum while another replica is in repair.
    pub fn check_batch_read(&self, result: Result<Batch>) -> Result<Batch> {
        match &result {
            Err(Error::Damaged(damage)) if self.latent_damage.has_peers.load(Relaxed) => {
                // Every read of this batch fails, so only the first failure is logged.
                if self.latent_damage.first_damage().is_none() {
                    self.latent_damage.record(damage.clone());
                }
                result
            }
            _ => self.stop_if_fatal(result),
        }
    }
}

/// Damage found by a background task, or in a batch that another replica can serve.
#[derive(Default)]
pub(crate) struct LatentDamage {
    pub has_peers: AtomicBool,
    pub is_repairable: AtomicBool,
    first_damage: Mutex<Option<Damage>>,
}

impl LatentDamage {
    pub fn record(&self, damage: Damage) {
        tracing::error!("{damage}");
        record_damage_metrics();
        self.first_damage.lock().get_or_insert(damage);
    }

    pub fn first_damage(&self) -> Option<Damage> {
        self.first_damage.lock().clone()
    }

    /// Call after a scrub pass has verified all stored data.
    pub fn clear(&self) {
        *self.first_damage.lock() = None;
        reset_damage_metrics();
    }

    /// Returns the recorded damage as a fatal error if `is_repairable` is set.
    pub fn check_fatal(&self) -> Result<()> {
        let fatal_damage = self.first_damage().filter(|_| self.is_repairable.load(Relaxed));
        fatal_damage.map_or(Ok(()), |damage| Err(damage.into()))
    }
}

pub(crate) fn record_damage_metrics() {
    counter!("braid_disk_damage_reports_total").increment(1);
    gauge!("braid_disk_damaged").set(1);
}

/// Also registers the counter, because PromQL's `increase()` ignores a series' first sample.
pub(crate) fn reset_damage_metrics() {
    counter!("braid_disk_damage_reports_total").increment(0);
    gauge!("braid_disk_damaged").set(0);
}
