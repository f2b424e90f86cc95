//! Syncs a file in the background while it is written, so that the final sync has little to flush.

use std::fs::File;
use std::io::{self, Write};
use std::sync::mpsc::{self, SyncSender};
use std::{panic, thread};

use crate::Result;

const SYNC_INTERVAL_BYTES: usize = 2 << 20;

struct SyncingFile<'a> {
    file: &'a File,
    /// The bytes written since the last sync request.
    unsynced_bytes: usize,
    sync_requests: SyncSender<()>,
}

/// Runs `write` on `file`. On success, all of its output is durable.
pub fn write_and_sync<T>(
    file: &File,
    write: impl FnOnce(&mut dyn Write) -> Result<T>,
) -> Result<T> {
    let (sync_requests, receiver) = mpsc::sync_channel(1);
    thread::scope(|scope| {
        let sync_thread = scope.spawn(|| receiver.into_iter().try_for_each(|()| file.sync_data()));
        let result = write(&mut SyncingFile { file, unsynced_bytes: 0, sync_requests })?;
        // The kernel reports a writeback error only once, so the final sync would miss it.
        sync_thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload))?;
        file.sync_all()?;
        Ok(result)
    })
}

impl Write for SyncingFile<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written_bytes = self.file.write(bytes)?;
        self.unsynced_bytes += written_bytes;
        if self.unsynced_bytes >= SYNC_INTERVAL_BYTES {
            self.unsynced_bytes = 0;
            // Fails if a request is already queued, or if the thread has ended with an error.
            let _ = self.sync_requests.try_send(());
        }
        Ok(written_bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
