//! Wraps [`Disk`] to add file paths to errors, and implements the header of Braid's own files.
//!
//! ```text
//! header = "braid\0\0\0"  version:u32  length:u32  contents  crc32:u32
//! ```

use std::io::{self, IoSlice};
use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};

use super::{Disk, DiskFile};
use crate::{Damage, Error, Result};

const MAGIC: &[u8; 8] = b"braid\0\0\0";

#[derive(Clone, Copy)]
pub(crate) struct DataDir<'a>(pub &'a dyn Disk);

impl DataDir<'_> {
    pub fn map_io_error<T>(self, name: &str, result: io::Result<T>) -> Result<T> {
        result.map_err(|cause| Error::Io { file: self.0.format_path(name), cause: Arc::new(cause) })
    }

    pub fn make_missing_file_error(self, name: &str) -> Error {
        Damage { file: self.0.format_path(name), offset: 0, reason: "the file is missing".into() }
            .into()
    }

    /// Returns the file names sorted, so that simulations are deterministic.
    pub fn list_files(self) -> Result<Vec<String>> {
        let mut names = self.map_io_error("", self.0.list_files())?;
        names.sort();
        Ok(names)
    }

    /// Reports a missing file as damage.
    pub fn open_file(self, name: &str) -> Result<File> {
        self.map_open_result(name, self.0.open_file(name))
    }

    /// Like [`Self::open_file`], but read-only and bypassing the page cache.
    pub fn open_uncached(self, name: &str) -> Result<File> {
        self.map_open_result(name, self.0.open_uncached(name))
    }

    fn map_open_result(self, name: &str, result: io::Result<Arc<dyn DiskFile>>) -> Result<File> {
        match result {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                Err(self.make_missing_file_error(name))
            }
            result => Ok(File {
                inner: self.map_io_error(name, result)?,
                path: self.0.format_path(name).into(),
            }),
        }
    }

    pub fn create_file(self, name: &str) -> Result<File> {
        Ok(File {
            inner: self.map_io_error(name, self.0.create_file(name))?,
            path: self.0.format_path(name).into(),
        })
    }

    pub fn rename_file(self, from: &str, to: &str) -> Result<()> {
        self.map_io_error(from, self.0.rename_file(from, to))
    }

    /// Succeeds if the file does not exist.
    pub fn remove_file(self, name: &str) -> Result<()> {
        match self.0.remove_file(name) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
            result => self.map_io_error(name, result),
        }
    }

    pub fn sync(self) -> Result<()> {
        self.map_io_error("", self.0.sync())
    }

    /// Syncs `file`, and durably renames it from `from` to `to`.
    pub fn sync_and_rename(self, file: File, from: &str, to: &str) -> Result<File> {
        file.sync()?;
        self.rename_file(from, to)?;
        self.sync()?;
        Ok(File { path: self.0.format_path(to).into(), ..file })
    }
}

#[derive(Clone)]
pub(crate) struct File {
    pub inner: Arc<dyn DiskFile>,
    pub path: Arc<str>,
}

impl File {
    pub const FORMAT_VERSION: u32 = 2;
    /// The size of a header without its contents.
    pub const HEADER_BYTES: usize = 20;

    pub fn make_io_error(&self, cause: io::Error) -> Error {
        Error::Io { file: self.path.to_string(), cause: Arc::new(cause) }
    }

    pub fn make_damage_error(&self, offset: impl Into<u64>, reason: impl Into<String>) -> Error {
        Damage { file: self.path.to_string(), offset: offset.into(), reason: reason.into() }.into()
    }

    pub fn get_size(&self) -> Result<u64> {
        self.inner.get_size().map_err(|cause| self.make_io_error(cause))
    }

    pub fn resize(&self, size: u64) -> Result<()> {
        self.inner.resize(size).map_err(|cause| self.make_io_error(cause))
    }

    pub fn read(&self, offset: u64, length: usize) -> Result<Bytes> {
        let mut bytes = vec![0; length];
        self.read_into(offset, &mut bytes).map(|()| bytes.into())
    }

    pub fn read_into(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        match self.inner.read(offset, out) {
            Ok(()) => Ok(()),
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => {
                Err(self.make_damage_error(offset, "unexpected end of file"))
            }
            Err(cause) => Err(self.make_io_error(cause)),
        }
    }

    pub fn write(&self, offset: u64, buffers: &mut [IoSlice<'_>]) -> Result<()> {
        self.inner.write(offset, buffers).map_err(|cause| self.make_io_error(cause))
    }

    pub fn punch_hole(&self, range: Range<u64>) -> Result<()> {
        self.inner.punch_hole(range).map_err(|cause| self.make_io_error(cause))
    }

    pub fn sync(&self) -> Result<()> {
        self.inner.sync().map_err(|cause| self.make_io_error(cause))
    }

    pub fn write_header(&self, contents: &[u8]) -> Result<()> {
        let mut header = MAGIC.to_vec();
        header.put_u32_le(Self::FORMAT_VERSION);
        header.put_u32_le(contents.len() as u32);
        header.put_slice(contents);
        header.put_u32_le(crc32fast::hash(&header));
        self.write(0, &mut [IoSlice::new(&header)])
    }

    pub fn read_header(&self) -> Result<Bytes> {
        Ok(self.read_versioned_header()?.1)
    }

    /// Verifies the checksum first, so that a corrupt version field is not reported as a newer
    /// format.
    pub fn read_versioned_header(&self) -> Result<(u32, Bytes)> {
        let mut fixed_fields = self.read(0, Self::HEADER_BYTES)?.split_off(MAGIC.len());
        let (version, length) = (fixed_fields.get_u32_le(), fixed_fields.get_u32_le() as usize);
        let size = Self::HEADER_BYTES + length;
        if size as u64 <= self.get_size()? {
            let mut header = self.read(0, size)?;
            let crc = header.split_off(size - 4).get_u32_le();
            if header.starts_with(MAGIC) && crc == crc32fast::hash(&header) {
                self.check_format_version(version)?;
                return Ok((version, header.split_off(Self::HEADER_BYTES - 4)));
            }
        }
        Err(self.make_damage_error(0u32, "header checksum mismatch"))
    }

    pub fn check_format_version(&self, found: u32) -> Result<()> {
        if found > Self::FORMAT_VERSION {
            let file = self.path.to_string();
            return Err(Error::NewerFormat { file, found, max_supported: Self::FORMAT_VERSION });
        }
        Ok(())
    }
}
