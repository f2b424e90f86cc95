//! Verifies all stored data in the background, at a limited rate and bypassing every cache.
//!
//! A pass covers every byte that a read or recovery could need. It skips free pages and trimmed
//! batches, which are unreferenced and may have been torn by a crash.

mod segment;

use std::collections::VecDeque;
use std::time::Duration;

use metrics::counter;
use parking_lot::Mutex;
use rustix::io::Errno;
use segment::SegmentScan;

use crate::checkpoint::{CheckpointStore, PAGE_BYTES};
use crate::disk::DataDir;
use crate::health::Health;
use crate::segment::{SegmentId, SegmentStore};
use crate::wal::{PositionFile, Wal};
use crate::{Damage, Error, Identity, Options, Result, directory};

/// The size of one read, unless a single record is larger.
const READ_CHUNK_BYTES: u32 = 1 << 20;
/// The rate limiter counts each read as at least this size, which bounds the rate of small reads.
const MIN_READ_COST_BYTES: u64 = 32 << 10;
/// The rate limiter's burst allowance, as a duration at the configured rate.
const MAX_BURST_DURATION: Duration = Duration::from_millis(200);
/// The delay after a pass is this multiple of the pass's duration, up to [`MAX_PASS_DELAY`].
const PASS_DELAY_FACTOR: u32 = 9;
const MAX_PASS_DELAY: Duration = Duration::from_hours(24);

/// The stored data that a pass verifies, and the recipient of the damage that it finds.
pub(crate) struct ScrubTarget<'a> {
    pub dir: DataDir<'a>,
    pub identity: &'a Mutex<Identity>,
    pub segments: &'a SegmentStore,
    pub wal: &'a Wal,
    pub checkpoints: &'a CheckpointStore,
    pub health: &'a Health,
}

enum ScrubTask {
    Identity,
    History,
    LogPosition,
    DatabaseHeader,
    /// The database pages, starting at this page number.
    Pages(usize),
    Segment(SegmentId),
    SegmentScan(SegmentScan),
}

#[derive(Default)]
struct ScrubPass {
    tasks: VecDeque<ScrubTask>,
    /// The total time that the rate limiter has allotted to this pass's reads.
    duration: Duration,
    has_errors: bool,
    has_damaged_pages: bool,
}

pub(crate) struct Scrubber {
    bytes_per_second: u64,
    min_pass_delay: Duration,
    pass: Option<ScrubPass>,
    next_read_at: Duration,
}

impl Scrubber {
    pub fn new(options: &Options) -> Self {
        Self {
            bytes_per_second: options.scrub_bytes_per_second.max(1),
            min_pass_delay: options.min_scrub_delay,
            pass: None,
            next_read_at: Duration::ZERO,
        }
    }

    /// Performs the reads that are due at `now`. Any error is fatal.
    pub fn run_due_reads(&mut self, target: &ScrubTarget<'_>, now: Duration) -> Result<()> {
        self.next_read_at = self.next_read_at.max(now.saturating_sub(MAX_BURST_DURATION));
        while self.next_read_at <= now {
            target.health.check_running()?;
            target.health.latent_damage.check_fatal()?;
            let pass = self.pass.get_or_insert_with(|| ScrubPass::new(target.segments));
            let Some(task) = pass.tasks.pop_front() else {
                self.next_read_at = now + pass.finish(target.health).max(self.min_pass_delay);
                self.pass = None;
                break;
            };
            let read_bytes = pass.run_task(target, task)?;
            counter!("braid_scrub_read_bytes_total").increment(read_bytes);
            let cost_bytes = read_bytes.max(MIN_READ_COST_BYTES) as f64;
            let duration = Duration::from_secs_f64(cost_bytes / self.bytes_per_second as f64);
            pass.duration += duration;
            self.next_read_at += duration;
        }
        target.health.latent_damage.check_fatal()
    }
}

impl ScrubPass {
    /// Covers only the existing segments, so that the pass terminates.
    fn new(segments: &SegmentStore) -> Self {
        let file_tasks = [
            ScrubTask::Identity,
            ScrubTask::History,
            ScrubTask::LogPosition,
            ScrubTask::DatabaseHeader,
            ScrubTask::Pages(0),
        ];
        let pin = segments.pin();
        let segment_tasks = pin.iter_sizes().map(|(id, _)| ScrubTask::Segment(id));
        Self { tasks: file_tasks.into_iter().chain(segment_tasks).collect(), ..Self::default() }
    }

    /// Returns the delay before the next pass.
    fn finish(&self, health: &Health) -> Duration {
        counter!("braid_scrub_passes_total").increment(1);
        if !self.has_errors {
            health.latent_damage.clear();
        }
        (self.duration * PASS_DELAY_FACTOR).min(MAX_PASS_DELAY)
    }

    /// Performs one read of `task`, requeues the remainder, and returns the number of bytes read.
    fn run_task(&mut self, target: &ScrubTarget<'_>, task: ScrubTask) -> Result<u64> {
        let dir = target.dir;
        let result = match task {
            ScrubTask::Identity => verify_identity(target),
            ScrubTask::History => directory::load_history(dir).map(|_| 0),
            ScrubTask::LogPosition => {
                let verify = || PositionFile::read_position(dir).map(|_| 0);
                verify_concurrently(verify, || Ok(target.wal.writer.lock()))
            }
            ScrubTask::DatabaseHeader => {
                let verify = || target.checkpoints.pages.read_header_from_disk(dir).map(|_| 0);
                verify_concurrently(verify, || target.checkpoints.lock_database())
            }
            ScrubTask::Pages(start) => {
                let end = start + READ_CHUNK_BYTES as usize / PAGE_BYTES;
                if end < target.checkpoints.pages.allocation().live.len() {
                    self.tasks.push_front(ScrubTask::Pages(end));
                }
                let verify = || target.checkpoints.pages.verify_on_disk(dir, start..end);
                let result = verify_concurrently(verify, || target.checkpoints.lock_database());
                self.has_damaged_pages |= result.is_err();
                result
            }
            ScrubTask::Segment(id) => {
                // redb fails permanently after reading a damaged page, so skip the batch index.
                let batches = match self.has_damaged_pages {
                    true => Vec::new(),
                    false => target.checkpoints.list_live_batches(id)?,
                };
                let locations = batches.into_iter().map(|batch| batch.location);
                SegmentScan::new(target, id, locations).map(|scan| self.requeue_scan(scan, 0))
            }
            ScrubTask::SegmentScan(mut scan) => {
                scan.verify_next_chunk(target).map(|read_bytes| self.requeue_scan(scan, read_bytes))
            }
        };
        result.or_else(|error| self.record_error(target.health, error).map(|()| 0))
    }

    fn requeue_scan(&mut self, scan: SegmentScan, read_bytes: u64) -> u64 {
        if !scan.is_finished() {
            self.tasks.push_front(ScrubTask::SegmentScan(scan));
        }
        read_bytes
    }

    fn record_error(&mut self, health: &Health, error: Error) -> Result<()> {
        health.check_running()?;
        self.has_errors = true;
        match error {
            Error::Damaged(damage) => health.latent_damage.record(damage),
            // A bad sector, or a mismatch in the file system's own checksum.
            Error::Io { file, cause } if Errno::from_io_error(&cause) == Some(Errno::IO) => {
                let reason = format!("read failed: {cause}");
                health.latent_damage.record(Damage { file, offset: 0, reason });
            }
            error => tracing::warn!("scrub task failed; retrying in the next pass: {error}"),
        }
        Ok(())
    }
}

/// Rewrites a damaged identity file from memory, because a repair needs its peer addresses.
fn verify_identity(target: &ScrubTarget<'_>) -> Result<u64> {
    let result = directory::load_identity(target.dir);
    if let Err(Error::Damaged(_)) = result {
        let _database = target.checkpoints.lock_database()?;
        let identity = target.identity.lock().clone();
        directory::save_identity(target.dir, &identity)?;
    }
    result.map(|_| 0)
}

/// Verifies data that is overwritten in place. A failure counts only if it recurs while `lock`
/// excludes the writer, so verifying intact data never blocks the writer.
fn verify_concurrently<Guard>(
    verify: impl Fn() -> Result<u64>,
    lock: impl FnOnce() -> Result<Guard>,
) -> Result<u64> {
    verify().or_else(|_| lock().and_then(|_guard| verify()))
}
