//! Preallocates the file of the next log segment, with all of its blocks written.
//!
//! Syncing such a file writes no metadata, which makes a small commit about twice as fast.

use std::io::IoSlice;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::{SegmentId, SegmentStore};
use crate::Result;
use crate::disk::File;
use crate::disk::metadata_file::format_temp_name;

pub(crate) const PREALLOCATED_SEGMENT_FILE: &str = "spare";
/// Zero-filling syncs after each chunk of this size, so that it delays log syncs only briefly.
pub(crate) const FILL_CHUNK_BYTES: u64 = 256 << 10;
static ZEROS: [u8; FILL_CHUNK_BYTES as usize] = [0; _];

impl SegmentStore {
    /// A log segment gets its final name only after its header and full size are durable. A crash
    /// therefore cannot leave it short, and truncation cannot be mistaken for a torn tail.
    pub fn create_segment(&self, id: SegmentId, size: u32, previous_end: u32) -> Result<File> {
        let (dir, temp_name) = (self.dir(), format_temp_name(&id.to_file_name()));
        let mut preallocated_bytes = self.preallocated_bytes.lock();
        let file = match std::mem::take(&mut *preallocated_bytes) {
            0 => dir.create_file(&temp_name)?,
            _ => dir
                .rename_file(PREALLOCATED_SEGMENT_FILE, &temp_name)
                .and_then(|()| dir.open_file(&temp_name))?,
        };
        drop(preallocated_bytes);
        id.write_header(&file, previous_end, size)?;
        let size = u64::from(size);
        if file.get_size()? != size {
            file.resize(size)?;
        }
        let file = dir.sync_and_rename(file, &temp_name, &id.to_file_name())?;
        self.total_bytes.fetch_add(size, Relaxed);
        self.add_segment(id, size);
        self.update_disk_usage().map(|()| file)
    }

    /// Reuses a freed segment as the preallocated one if that is smaller than `target_bytes`, and
    /// `size` is 1 to 2 times `target_bytes`. Otherwise deletes it.
    pub fn recycle_or_remove_segment(
        &self,
        id: SegmentId,
        size: u64,
        target_bytes: u64,
    ) -> Result<()> {
        let mut preallocated_bytes = self.preallocated_bytes.lock();
        // Packs are never recycled, because unlike frames their bytes are fully client-controlled.
        if *preallocated_bytes < target_bytes
            && !id.is_pack()
            && (target_bytes..=target_bytes * 2).contains(&size)
        {
            self.dir().rename_file(&id.to_file_name(), PREALLOCATED_SEGMENT_FILE)?;
            *preallocated_bytes = size;
            return Ok(());
        }
        drop(preallocated_bytes);
        self.dir().remove_file(&id.to_file_name())
    }

    pub fn remove_oversized_preallocation(&self, max_bytes: u64) -> Result<()> {
        let mut preallocated_bytes = self.preallocated_bytes.lock();
        if *preallocated_bytes > max_bytes {
            self.dir().remove_file(PREALLOCATED_SEGMENT_FILE)?;
            *preallocated_bytes = 0;
        }
        Ok(())
    }

    /// Extends the preallocated segment towards `size`, by at most `max_growth_bytes`. Deletes it
    /// if the disk is full.
    pub fn grow_preallocated_segment(&self, size: u64, max_growth_bytes: u64) -> Result<()> {
        let (dir, temp_name) = (self.dir(), format_temp_name(PREALLOCATED_SEGMENT_FILE));
        let mut preallocated_bytes = self.preallocated_bytes.lock();
        if *preallocated_bytes >= size {
            return Ok(());
        }
        let start = std::mem::take(&mut *preallocated_bytes);
        if start > 0 {
            dir.rename_file(PREALLOCATED_SEGMENT_FILE, &temp_name)?;
        }
        drop(preallocated_bytes);
        let end = size.min(start + max_growth_bytes);
        let file = if start > 0 { dir.open_file(&temp_name) } else { dir.create_file(&temp_name) };
        match file.and_then(|file| write_zeros(&file, start..end)) {
            Err(error) if error.is_out_of_space() => return dir.remove_file(&temp_name),
            result => result?,
        }
        dir.rename_file(&temp_name, PREALLOCATED_SEGMENT_FILE)?;
        *self.preallocated_bytes.lock() = end;
        Ok(())
    }
}

fn write_zeros(file: &File, range: Range<u64>) -> Result<()> {
    for offset in range.clone().step_by(ZEROS.len()) {
        let length = ZEROS.len().min((range.end - offset) as usize);
        file.write(offset, &mut [IoSlice::new(&ZEROS[..length])])?;
        file.sync()?;
    }
    Ok(())
}
