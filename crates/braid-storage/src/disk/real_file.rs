//! Implements [`DiskFile`] on a file of the host's file system.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::DiskFile;

/// Direct I/O requires the buffer, offset and length to be aligned to the device's block size.
const ALIGNMENT_BYTES: usize = 4096;
const MAX_DIRECT_READ_BYTES: usize = 1 << 20;

pub(super) struct RealFile {
    file: File,
    read_mode: ReadMode,
}

enum ReadMode {
    Cached,
    /// Uses direct I/O, which neither reads nor populates the page cache.
    Direct,
    /// Evicts the range from the page cache before each read. For file systems without direct I/O.
    Evicting,
}

impl RealFile {
    pub fn new(file: File) -> Self {
        Self { file, read_mode: ReadMode::Cached }
    }

    pub fn open_uncached(path: &Path) -> io::Result<Self> {
        match system::open_direct(path) {
            Err(cause)
                if matches!(cause.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) =>
            {
                Ok(Self { file: File::open(path)?, read_mode: ReadMode::Evicting })
            }
            result => Ok(Self { file: result?, read_mode: ReadMode::Direct }),
        }
    }

    fn read_direct(&self, mut offset: u64, mut out: &mut [u8]) -> io::Result<()> {
        let mut allocation = vec![0; out.len().min(MAX_DIRECT_READ_BYTES) + 3 * ALIGNMENT_BYTES];
        let padding = allocation.as_ptr().align_offset(ALIGNMENT_BYTES);
        while !out.is_empty() {
            let skipped_bytes = offset as usize % ALIGNMENT_BYTES;
            let end = skipped_bytes + out.len().min(MAX_DIRECT_READ_BYTES);
            let buffer = &mut allocation[padding..][..end.next_multiple_of(ALIGNMENT_BYTES)];
            let end = end.min(self.file.read_at(buffer, offset - skipped_bytes as u64)?);
            if end <= skipped_bytes {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            let (filled, remaining) = out.split_at_mut(end - skipped_bytes);
            filled.copy_from_slice(&buffer[skipped_bytes..end]);
            (offset, out) = (offset + filled.len() as u64, remaining);
        }
        Ok(())
    }
}

impl DiskFile for RealFile {
    fn get_size(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.file.set_len(size)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        match self.read_mode {
            ReadMode::Cached => {}
            ReadMode::Direct => return self.read_direct(offset, out),
            ReadMode::Evicting => {
                system::evict_cache(&self.file, offset..offset + out.len() as u64)?
            }
        }
        self.file.read_exact_at(out, offset)
    }

    fn write(&self, mut offset: u64, mut buffers: &mut [IoSlice<'_>]) -> io::Result<()> {
        IoSlice::advance_slices(&mut buffers, 0);
        while !buffers.is_empty() {
            // rustix passes at most `IOV_MAX` buffers to each system call.
            let written_bytes =
                rustix::io::retry_on_intr(|| rustix::io::pwritev(&self.file, buffers, offset))?;
            if written_bytes == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
            offset += written_bytes as u64;
            IoSlice::advance_slices(&mut buffers, written_bytes);
        }
        Ok(())
    }

    fn punch_hole(&self, range: Range<u64>) -> io::Result<()> {
        system::punch_hole(&self.file, range)
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }
}

#[cfg(target_os = "linux")]
mod system {
    use std::num::NonZeroU64;

    use rustix::fs::{Advice, FallocateFlags, Mode, OFlags};

    use super::*;

    pub fn open_direct(path: &Path) -> io::Result<File> {
        let flags = OFlags::RDONLY | OFlags::DIRECT | OFlags::CLOEXEC;
        Ok(rustix::fs::open(path, flags, Mode::empty())?.into())
    }

    /// Aligns `range` outwards, because the kernel does not evict partially covered pages.
    pub fn evict_cache(file: &File, range: Range<u64>) -> io::Result<()> {
        let start = range.start - range.start % ALIGNMENT_BYTES as u64;
        let length = NonZeroU64::new(range.end.next_multiple_of(ALIGNMENT_BYTES as u64) - start);
        Ok(rustix::fs::fadvise(file, start, length, Advice::DontNeed)?)
    }

    pub fn punch_hole(file: &File, range: Range<u64>) -> io::Result<()> {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let call_fallocate =
            || rustix::fs::fallocate(file, flags, range.start, range.end - range.start);
        match rustix::io::retry_on_intr(call_fallocate) {
            Err(rustix::io::Errno::OPNOTSUPP) => Err(ErrorKind::Unsupported.into()),
            result => Ok(result?),
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use super::*;

    pub fn open_direct(_: &Path) -> io::Result<File> {
        Err(ErrorKind::Unsupported.into())
    }

    pub fn evict_cache(_: &File, _: Range<u64>) -> io::Result<()> {
        Ok(())
    }

    pub fn punch_hole(_: &File, _: Range<u64>) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }
}
