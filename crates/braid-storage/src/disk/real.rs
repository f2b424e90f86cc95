//! Implements [`Disk`] on a directory of the host's file system.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::real_file::RealFile;
use super::{Disk, DiskFile, DiskSpace};

/// The timeout and interval for retrying an open while file descriptors are exhausted.
const DESCRIPTOR_TIMEOUT: Duration = Duration::from_secs(60);
const DESCRIPTOR_RETRY_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Clone, Debug)]
pub struct RealDisk(PathBuf);

impl RealDisk {
    /// The directory is created when the storage is opened.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    fn open_read_write(&self, name: &str, create: bool) -> io::Result<Arc<dyn DiskFile>> {
        let mut options = File::options();
        options.read(true).write(true).create(create).truncate(create).mode(0o600);
        let file = retry_open(|| options.open(self.0.join(name)))?;
        Ok(Arc::new(RealFile::new(file)))
    }
}

/// Retries `open` on `EMFILE` and `ENFILE`. File descriptor exhaustion is usually transient and is
/// not a disk failure, so it is treated as latency.
fn retry_open<T>(open: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let mut deadline = None;
    loop {
        match open() {
            Err(cause)
                if matches!(Errno::from_io_error(&cause), Some(Errno::MFILE | Errno::NFILE)) =>
            {
                let deadline = deadline.get_or_insert_with(|| {
                    tracing::warn!("retrying file open for up to {DESCRIPTOR_TIMEOUT:?}: {cause}");
                    Instant::now() + DESCRIPTOR_TIMEOUT
                });
                if Instant::now() >= *deadline {
                    return Err(cause);
                }
                std::thread::sleep(DESCRIPTOR_RETRY_INTERVAL);
            }
            result => return result,
        }
    }
}

/// Syncs the parent of each new directory, so that the directory survives a power loss.
fn create_directory(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let missing_count = path.ancestors().take_while(|it| !it.exists()).count();
    fs::DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
    path.ancestors()
        .skip(1)
        .take(missing_count)
        .try_for_each(|parent| File::open(parent)?.sync_all())
}

impl Disk for RealDisk {
    fn lock(&self) -> io::Result<Box<dyn Send + Sync>> {
        create_directory(&self.0)?;
        let directory = File::open(&self.0)?;
        directory.try_lock()?;
        Ok(Box::new(directory))
    }

    fn format_path(&self, name: &str) -> String {
        let path = if name.is_empty() { self.0.clone() } else { self.0.join(name) };
        path.display().to_string()
    }

    fn list_files(&self) -> io::Result<Vec<String>> {
        retry_open(|| fs::read_dir(&self.0))?
            .map(|it| Ok(it?.file_name().to_string_lossy().into()))
            .collect()
    }

    fn get_file_size(&self, name: &str) -> io::Result<u64> {
        Ok(fs::metadata(self.0.join(name))?.len())
    }

    fn open_file(&self, name: &str) -> io::Result<Arc<dyn DiskFile>> {
        self.open_read_write(name, false)
    }

    fn open_uncached(&self, name: &str) -> io::Result<Arc<dyn DiskFile>> {
        Ok(Arc::new(retry_open(|| RealFile::open_uncached(&self.0.join(name)))?))
    }

    fn create_file(&self, name: &str) -> io::Result<Arc<dyn DiskFile>> {
        self.open_read_write(name, true)
    }

    fn rename_file(&self, from: &str, to: &str) -> io::Result<()> {
        if let Some((subdirectory, _)) = to.split_once('/') {
            create_directory(&self.0.join(subdirectory))?;
        }
        fs::rename(self.0.join(from), self.0.join(to))
    }

    fn remove_file(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.0.join(name))
    }

    fn remove_directory(&self, name: &str) -> io::Result<()> {
        fs::remove_dir_all(self.0.join(name))
    }

    fn sync(&self) -> io::Result<()> {
        retry_open(|| File::open(&self.0))?.sync_all()
    }

    fn get_space(&self) -> io::Result<DiskSpace> {
        let stat = rustix::fs::statvfs(&self.0)?;
        Ok(DiskSpace {
            available_bytes: stat.f_bavail.saturating_mul(stat.f_frsize),
            total_bytes: stat.f_blocks.saturating_mul(stat.f_frsize),
        })
    }
}
