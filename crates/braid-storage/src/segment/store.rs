//! Tracks and reads the segment files, which hold records and batches.
//!
//! A *log segment* holds frames. A *pack* holds unframed batches from compaction or a snapshot. A
//! file that is removed from the segment table stays on disk until no [`SegmentPin`] references it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use braid_protocol::Batch;
use bytes::Bytes;
use parking_lot::Mutex;

use super::{BatchLocation, SegmentId, Span, open_segment};
use crate::cache::Cache;
use crate::disk::{DataDir, DiskMonitor, File};
use crate::{Disk, Options, Result};

const MAX_OPEN_FILES: u64 = 64;

/// Prevents the deletion of the segments that existed when it was created. Each value is a
/// segment's size, in an `Arc` whose reference count tracks the pins.
#[derive(Clone, Default)]
pub(crate) struct SegmentPin(Arc<BTreeMap<SegmentId, Arc<u64>>>);

impl SegmentPin {
    pub fn iter_sizes(&self) -> impl DoubleEndedIterator<Item = (SegmentId, u64)> {
        self.0.iter().map(|(&id, size)| (id, **size))
    }

    pub fn contains(&self, id: SegmentId) -> bool {
        self.0.contains_key(&id)
    }

    /// Reads the adjacent `spans` with one system call. `decode` returns `None` for corrupt bytes.
    pub fn read_adjacent_spans(
        &self,
        store: &SegmentStore,
        spans: &[Span],
        mut decode: impl FnMut(Span, Bytes) -> Option<()>,
    ) -> Result<()> {
        let (Some(first), Some(last)) = (spans.first(), spans.last()) else { return Ok(()) };
        let file = store.get_or_open_file(first.segment)?;
        let length = last.offset + last.length - first.offset;
        let bytes = file.read(first.offset.into(), length as usize)?;
        spans.iter().try_for_each(|&span| {
            let start = (span.offset - first.offset) as usize;
            decode(span, bytes.slice(start..start + span.length as usize))
                .ok_or_else(|| file.make_damage_error(span.offset, "record checksum mismatch"))
        })
    }

    pub fn read_batch(&self, store: &SegmentStore, location: BatchLocation) -> Result<Batch> {
        let Span { segment, offset, length } = location.span;
        let file = store.get_or_open_file(segment)?;
        location.decode_batch(&file, file.read(offset.into(), length as usize)?)
    }
}

pub(crate) struct SegmentStore {
    disk: Arc<dyn Disk>,
    current: Mutex<SegmentPin>,
    retired: Mutex<Vec<(SegmentId, Arc<u64>)>>,
    open_files: Mutex<Cache<SegmentId, File>>,
    /// The total size of all segments on disk, including retired segments and unregistered packs.
    pub(super) total_bytes: AtomicU64,
    pub(super) next_pack_id: AtomicU32,
    /// The size of the preallocated segment, or zero if there is none.
    pub(super) preallocated_bytes: Mutex<u64>,
    pub disk_monitor: DiskMonitor,
    /// Returns the size of the database, which shares the disk and the quota with the segments.
    get_database_bytes: Box<dyn Fn() -> u64 + Send + Sync>,
}

impl SegmentStore {
    /// `referenced_ids` are the segments that the database references. No new pack gets one of
    /// those IDs, even if its file is missing.
    pub fn load(
        disk: Arc<dyn Disk>,
        options: &Options,
        referenced_ids: impl Iterator<Item = SegmentId>,
        get_database_bytes: impl Fn() -> u64 + Send + Sync + 'static,
    ) -> Result<Self> {
        let dir = DataDir(&*disk);
        let mut table = BTreeMap::new();
        for name in dir.list_files()? {
            if let Some(id) = SegmentId::from_file_name(&name) {
                table.insert(id, Arc::new(dir.map_io_error(&name, dir.0.get_file_size(&name))?));
            }
        }
        let last_pack =
            table.keys().copied().chain(referenced_ids).fold(SegmentId::FIRST_PACK, Ord::max);
        Ok(Self {
            disk,
            total_bytes: AtomicU64::new(table.values().map(|size| **size).sum()),
            current: Mutex::new(SegmentPin(Arc::new(table))),
            retired: Mutex::default(),
            open_files: Mutex::new(Cache::new(MAX_OPEN_FILES)),
            next_pack_id: AtomicU32::new(last_pack.0 + 1),
            preallocated_bytes: Mutex::new(0),
            disk_monitor: DiskMonitor::new(options),
            get_database_bytes: Box::new(get_database_bytes),
        })
    }

    pub(super) fn dir(&self) -> DataDir<'_> {
        DataDir(&*self.disk)
    }

    /// Measures the used and free disk space, and updates `disk_monitor`.
    pub fn update_disk_usage(&self) -> Result<()> {
        let space = self.dir().map_io_error("", self.disk.get_space())?;
        let preallocated_bytes = *self.preallocated_bytes.lock();
        let used_bytes =
            self.total_bytes.load(Relaxed) + preallocated_bytes + (self.get_database_bytes)();
        self.disk_monitor.record_usage(&*self.disk, space, used_bytes, preallocated_bytes);
        Ok(())
    }

    /// Returns the size for new log segments, at a write rate of `bytes_per_second`.
    pub fn compute_segment_size(&self, bytes_per_second: u64) -> u32 {
        self.disk_monitor.compute_segment_size(self.total_bytes.load(Relaxed), bytes_per_second)
    }

    /// Call it under the lock that protects the spans to read, so that it covers their segments.
    pub fn pin(&self) -> SegmentPin {
        self.current.lock().clone()
    }

    /// The caller must already have added `size` to `total_bytes`.
    pub(super) fn add_segment(&self, id: SegmentId, size: u64) {
        Arc::make_mut(&mut self.current.lock().0).insert(id, Arc::new(size));
    }

    pub fn retire_segment(&self, id: SegmentId) {
        let size = Arc::make_mut(&mut self.current.lock().0).remove(&id);
        self.retired.lock().extend(size.map(|size| (id, size)));
    }

    /// Schedules the deletion of a pack that was never added to the table.
    pub(super) fn discard_pack(&self, id: SegmentId, size: u64) {
        self.retired.lock().push((id, Arc::new(size)));
    }

    /// Removes and returns a retired segment without pins, for the caller to delete or recycle.
    pub fn pop_unpinned_segment(&self) -> Option<(SegmentId, u64)> {
        let mut retired = self.retired.lock();
        let position = retired.iter().position(|(_, size)| Arc::strong_count(size) == 1)?;
        let (id, size) = retired.swap_remove(position);
        self.open_files.lock().remove(&id);
        self.total_bytes.fetch_sub(*size, Relaxed);
        Some((id, *size))
    }

    fn get_or_open_file(&self, id: SegmentId) -> Result<File> {
        if let Some(file) = self.open_files.lock().get(&id) {
            return Ok(file.clone());
        }
        let (file, _) = open_segment(self.dir(), id)?;
        self.open_files.lock().insert(id, file.clone(), 1);
        Ok(file)
    }
}
