//! Reads and writes an archive's storage location: a local file or an S3 object.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Write};
use std::path::PathBuf;
use std::sync::Arc;

use object_store::aws::AmazonS3Builder;
use object_store::buffered::{BufReader, BufWriter};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use tokio::runtime::Handle;
use tokio_util::io::SyncIoBridge;

use crate::syncing_file::write_and_sync;
use crate::{Error, Result};

/// S3 allows 10,000 parts, which limits an archive to 156 GiB.
const PART_BYTES: usize = 16 << 20;
const MAX_PARTS_IN_FLIGHT: usize = 2;
const READ_BUFFER_BYTES: usize = 8 << 20;

pub struct Location {
    store: Arc<dyn ObjectStore>,
    path: Path,
    /// The absolute path of a local archive.
    file_path: Option<PathBuf>,
}

impl Location {
    /// Parses a file path, or `s3://BUCKET/NAME`, which is configured by the `AWS_*` variables.
    pub fn new(location: &OsStr) -> Result<Self> {
        match location.to_str().and_then(|location| location.split_once("://")) {
            Some(("s3", bucket_and_name)) => Self::from_s3_path(bucket_and_name),
            Some(_) => Err(Error::InvalidAddress(
                "an archive must be a file or s3://BUCKET/NAME. To copy from Redis, use `braid import --from`",
            )),
            None => Self::from_file_path(location.as_ref()),
        }
    }

    fn from_s3_path(bucket_and_name: &str) -> Result<Self> {
        let is_valid = |(bucket, name): &(&str, &str)| {
            !bucket.is_empty() && !name.is_empty() && !name.ends_with('/')
        };
        let (bucket, name) = (bucket_and_name.split_once('/').filter(is_valid)).ok_or(
            Error::InvalidAddress("an S3 URL needs a bucket and a name: s3://BUCKET/NAME"),
        )?;
        crate::tls::install_crypto_provider();
        let store = AmazonS3Builder::from_env().with_bucket_name(bucket).build()?;
        Ok(Self { store: Arc::new(store), path: Path::parse(name)?, file_path: None })
    }

    fn from_file_path(path: &std::path::Path) -> Result<Self> {
        // An export ends with a rename, which must not replace a device or a symbolic link.
        let is_special = path.exists() && !path.is_file();
        let is_directory = path.as_os_str().as_encoded_bytes().ends_with(b"/");
        if is_special || is_directory || path == "-" {
            return Err(Error::InvalidAddress("an archive must be a regular file"));
        }
        let path = std::path::absolute(path)?;
        let path = match (path.exists(), path.parent(), path.file_name()) {
            (false, Some(directory), Some(name)) => directory.canonicalize()?.join(name),
            _ => path.canonicalize()?,
        };
        let store = Arc::new(LocalFileSystem::new());
        Ok(Self { store, path: Path::from_absolute_path(&path)?, file_path: Some(path) })
    }

    /// Returns a reader of the archive, and its size in bytes.
    pub(crate) fn open(&self) -> Result<(impl Read + use<>, u64)> {
        let metadata = Handle::current().block_on(self.store.head(&self.path))?;
        let reader = BufReader::with_capacity(self.store.clone(), &metadata, READ_BUFFER_BYTES);
        Ok((SyncIoBridge::new(reader), metadata.size))
    }

    /// Replaces the archive with what `write` produces, but only if `write` succeeds.
    pub(crate) fn write_atomically<T>(
        &self,
        write: impl FnOnce(&mut dyn Write) -> Result<T>,
    ) -> Result<T> {
        if let Some(path) = &self.file_path {
            return write_private_file(path, write);
        }
        let upload = BufWriter::with_capacity(self.store.clone(), self.path.clone(), PART_BYTES);
        let mut upload = SyncIoBridge::new(upload.with_max_concurrency(MAX_PARTS_IN_FLIGHT));
        let result = write(&mut upload);
        match result {
            Ok(_) => upload.shutdown()?,
            // If the abort fails too, the uploaded parts remain invisible to readers.
            Err(_) => drop(Handle::current().block_on(upload.into_inner().abort())),
        }
        result
    }
}

/// Writes `path` atomically, with mode 0600 from creation, which `LocalFileSystem` can't provide.
fn write_private_file<T>(
    path: &std::path::Path,
    write: impl FnOnce(&mut dyn Write) -> Result<T>,
) -> Result<T> {
    let directory = path.parent().unwrap_or(path);
    let mut prefix = path.file_name().unwrap_or_default().to_owned();
    prefix.push("#");
    let file = tempfile::NamedTempFile::with_prefix_in(prefix, directory)?;
    let result = write_and_sync(file.as_file(), write)?;
    file.persist(path).map_err(|failure| failure.error)?;
    File::open(directory)?.sync_all()?;
    Ok(result)
}
