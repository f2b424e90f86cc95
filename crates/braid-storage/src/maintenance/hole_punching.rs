//! Returns the database's free pages to the file system by punching holes.
//!
//! No data is moved, so this needs no free space and never blocks a database reader.

use std::io::ErrorKind;
use std::time::Duration;

use crate::checkpoint::{CheckpointStore, PageFile};
use crate::disk::DiskMonitor;
use crate::{Error, Result};

/// How long a page must stay free before it is punched. Checkpoints reuse most free pages sooner.
const PUNCH_DELAY: Duration = Duration::from_secs(10);
/// Free pages are not punched while their size is below the used size divided by this value.
const FREE_SPACE_DIVISOR: u64 = 8;

#[derive(Default)]
pub(super) struct HolePuncher {
    /// The time at which the pages to punch were selected.
    selected_at: Option<Duration>,
    /// The database's commit count at the last selection, and after the last empty commit.
    commit_count_at_selection: u64,
    commit_count_at_empty_commit: u64,
    is_unsupported: bool,
}

impl HolePuncher {
    /// Selects the free pages to punch, if they total at least `min_bytes`. Call it about once per
    /// second.
    pub fn select_free_pages(
        &mut self,
        checkpoints: &CheckpointStore,
        disk_monitor: &DiskMonitor,
        min_bytes: u64,
        now: Duration,
    ) -> Result<()> {
        let mut database = checkpoints.lock_database()?;
        // redb frees a commit's old pages in a later commit, so an idle node needs an empty one.
        if database.commit_count == self.commit_count_at_selection
            && database.commit_count != self.commit_count_at_empty_commit
            && checkpoints.pages.allocation().unreachable_bytes >= min_bytes
            && !database.has_stale_readers()
        {
            checkpoints.commit(&mut database, |_| Ok(()))?;
            self.commit_count_at_empty_commit = database.commit_count;
        }
        self.commit_count_at_selection = database.commit_count;
        if self.selected_at.is_none() && !self.is_unsupported {
            let threshold_bytes = match disk_monitor.is_full() {
                true => 0,
                false => checkpoints.pages.used_bytes() / FREE_SPACE_DIVISOR,
            };
            let is_due =
                checkpoints.pages.select_punchable_pages() >= threshold_bytes.max(min_bytes);
            self.selected_at = is_due.then_some(now);
        }
        Ok(())
    }

    /// Punches a bounded number of holes. Returns true if more are due.
    pub fn punch_due_holes(
        &mut self,
        pages: &PageFile,
        disk_monitor: &DiskMonitor,
        now: Duration,
    ) -> Result<bool> {
        if !self
            .selected_at
            .is_some_and(|selected_at| disk_monitor.is_full() || now >= selected_at + PUNCH_DELAY)
        {
            return Ok(false);
        }
        match pages.punch_holes() {
            Ok(true) => return Ok(true),
            Ok(false) => {}
            // Splitting a file extent can allocate a block. The pages are selected again later.
            Err(error) if error.is_out_of_space() => {}
            Err(Error::Io { file, cause }) if cause.kind() == ErrorKind::Unsupported => {
                tracing::warn!("hole punching is unsupported for {file}; it will not shrink");
                self.is_unsupported = true;
            }
            Err(error) => return Err(error),
        }
        self.selected_at = None;
        Ok(false)
    }
}
