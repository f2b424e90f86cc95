//! The file system interface of the storage, which a simulated disk can also implement.

mod data_dir;
pub mod metadata_file;
mod monitor;
mod real;
mod real_file;
#[cfg(feature = "sim")]
pub mod sim;

use std::io::{self, IoSlice};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use data_dir::{DataDir, File};
pub(crate) use monitor::DiskMonitor;
pub use real::RealDisk;

/// A directory. Changes to its entries are durable after [`Disk::sync`].
pub trait Disk: Send + Sync + 'static {
    /// Creates the directory if it is missing, and locks it until the result is dropped.
    /// Fails with `WouldBlock` if it is already locked.
    fn lock(&self) -> io::Result<Box<dyn Send + Sync>>;
    /// Returns the path of `name` for messages. An empty `name` denotes the directory itself.
    fn format_path(&self, name: &str) -> String;
    fn list_files(&self) -> io::Result<Vec<String>>;
    fn get_file_size(&self, name: &str) -> io::Result<u64>;
    fn open_file(&self, name: &str) -> io::Result<Arc<dyn DiskFile>>;
    /// Opens a file read-only, bypassing the page cache. The cache can mask on-disk damage, and
    /// can hold data whose writeback failed.
    fn open_uncached(&self, name: &str) -> io::Result<Arc<dyn DiskFile>>;
    /// Truncates the file if it exists.
    fn create_file(&self, name: &str) -> io::Result<Arc<dyn DiskFile>>;
    /// Atomically replaces `to`. Creates the subdirectory of `to` if it is missing.
    fn rename_file(&self, from: &str, to: &str) -> io::Result<()>;
    fn remove_file(&self, name: &str) -> io::Result<()>;
    /// Removes the subdirectory `name` recursively.
    fn remove_directory(&self, name: &str) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
    fn get_space(&self) -> io::Result<DiskSpace>;

    /// The delay that a single-threaded caller must insert before each blocking call, or
    /// `Duration::MAX` while the disk hangs. A simulated disk cannot block its caller, because that
    /// would stall the whole node.
    fn simulated_latency(&self) -> Duration {
        Duration::ZERO
    }
}

/// An open file. Changes to its contents or size are durable after [`DiskFile::sync`].
pub trait DiskFile: Send + Sync + 'static {
    fn get_size(&self) -> io::Result<u64>;
    fn resize(&self, size: u64) -> io::Result<()>;
    /// Fills `out`, or fails with `UnexpectedEof`.
    fn read(&self, offset: u64, out: &mut [u8]) -> io::Result<()>;
    /// Writes all of `buffers` contiguously at `offset`.
    fn write(&self, offset: u64, buffers: &mut [IoSlice<'_>]) -> io::Result<()>;
    /// Deallocates the byte range `range`, which then reads as zeros. The file size is unchanged.
    /// Fails with `Unsupported` if the file system does not support hole punching.
    fn punch_hole(&self, range: Range<u64>) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DiskSpace {
    pub available_bytes: u64,
    pub total_bytes: u64,
}
