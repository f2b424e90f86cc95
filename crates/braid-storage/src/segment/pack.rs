//! Writes batches into packs, for compaction or for an incoming snapshot.

use std::io::IoSlice;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use braid_protocol::Batch;

use super::{BatchLocation, SEGMENT_HEADER_BYTES, SegmentId, SegmentStore};
use crate::disk::File;
use crate::{Error, Result};

/// Dropping it before [`PackWriter::register_packs`] discards its packs.
pub(crate) struct PackWriter {
    store: Arc<SegmentStore>,
    /// The ID and size of each pack. The last pack is open in `file` until it is synced.
    packs: Vec<(SegmentId, u32)>,
    file: Option<File>,
}

impl PackWriter {
    pub fn new(store: Arc<SegmentStore>) -> Self {
        Self { store, packs: Vec::new(), file: None }
    }

    /// Running out of space is the non-fatal [`Error::DiskFull`], because nothing references the
    /// packs yet.
    pub fn append_batch(&mut self, batch: &Batch) -> Result<BatchLocation> {
        self.write_batch(batch)
            .map_err(|error| if error.is_out_of_space() { Error::DiskFull } else { error })
    }

    fn write_batch(&mut self, batch: &Batch) -> Result<BatchLocation> {
        let max_pack_bytes = self.store.disk_monitor.max_segment_bytes();
        if self.packs.last().is_some_and(|&(_, size)| size >= max_pack_bytes) {
            self.sync()?;
        }
        let file = match self.file.take() {
            Some(file) => file,
            None => self.create_pack()?,
        };
        let last_index = self.packs.len() - 1;
        let (id, size) = &mut self.packs[last_index];
        let location = BatchLocation::new(batch, *id, *size);
        self.file.insert(file).write((*size).into(), &mut [IoSlice::new(batch.as_bytes())])?;
        *size += location.span.length;
        self.store.total_bytes.fetch_add(location.span.length.into(), Relaxed);
        Ok(location)
    }

    fn create_pack(&mut self) -> Result<File> {
        let id = SegmentId(self.store.next_pack_id.fetch_add(1, Relaxed));
        self.packs.push((id, SEGMENT_HEADER_BYTES));
        self.store.total_bytes.fetch_add(SEGMENT_HEADER_BYTES.into(), Relaxed);
        let file = self.store.dir().create_file(&id.to_file_name())?;
        id.write_header(&file, 0, SEGMENT_HEADER_BYTES).map(|()| file)
    }

    /// Makes all appended batches durable.
    pub fn sync(&mut self) -> Result<()> {
        self.file.take().map_or(Ok(()), |file| file.sync().and_then(|()| self.store.dir().sync()))
    }

    /// Adds the packs to the segment table. The caller must hold the database lock until it has
    /// committed the references, because a registered pack without references is reclaimed.
    pub fn register_packs(&mut self) {
        self.packs.drain(..).for_each(|(id, size)| self.store.add_segment(id, size.into()));
    }
}

impl Drop for PackWriter {
    fn drop(&mut self) {
        self.packs.drain(..).for_each(|(id, size)| self.store.discard_pack(id, size.into()));
    }
}
