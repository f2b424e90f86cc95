//! Implements redb's storage backend on a [`PageFile`].

use std::fmt;
use std::io;
use std::sync::{Arc, OnceLock};

use redb::{BackendError, StorageBackend};

use super::pages::PageFile;
use super::tables::TableAccessor;
use crate::{Error, Result};

/// Once `fatal_error` is set, all writes by redb fail.
pub(crate) fn open_redb(
    builder: &redb::Builder,
    pages: &Arc<PageFile>,
    fatal_error: Arc<OnceLock<Error>>,
) -> Result<redb::Database> {
    let backend = PageFileBackend { pages: pages.clone(), fatal_error };
    TableAccessor(pages.clone()).map_error(builder.create_with_backend(backend))
}

struct PageFileBackend {
    pages: Arc<PageFile>,
    fatal_error: Arc<OnceLock<Error>>,
}

impl PageFileBackend {
    /// redb writes when it is dropped, which must be prevented after a fatal error.
    fn get_writable_pages(&self) -> io::Result<&PageFile> {
        self.fatal_error.get().map_or(Ok(&self.pages), |error| Err(error.clone().into()))
    }
}

impl fmt::Debug for PageFileBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.pages.file.path)
    }
}

/// [`TableAccessor::map_error`] unwraps the error again.
fn wrap_error(error: Error) -> BackendError {
    io::Error::from(error).into()
}

impl StorageBackend for PageFileBackend {
    fn len(&self) -> Result<u64, BackendError> {
        self.pages.file.get_size().map_err(wrap_error)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.pages.read(offset, out).map_err(wrap_error)
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.get_writable_pages()?.set_len(len).map_err(wrap_error)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        self.get_writable_pages()?.sync().map_err(wrap_error)
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.get_writable_pages()?.write(offset, data).map_err(wrap_error)
    }
}
