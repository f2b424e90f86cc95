//! Upgrades a data directory from format 1. This is the only module that handles that format.
//!
//! Format 2 adds two files, and a checksum in bytes of the database's header sector that redb does
//! not use. No data is copied, and segment headers are unchanged. The directory remains valid in
//! format 1 until `identity` is replaced, so an interrupted migration restarts from the beginning.

use std::sync::Arc;

use crate::checkpoint::{HEADER_BYTES, PAGE_BYTES, PageFile, TableAccessor, open_redb};
use crate::directory::{self, CHECKSUMS_FILE, DATABASE_FILE, LOG_POSITION_FILE};
use crate::disk::DataDir;
use crate::wal::PositionFile;
use crate::{Error, Identity, Options, Result};

const READ_CHUNK_BYTES: u64 = 1 << 20;
/// Disk space for the commit after redb's integrity check, and for the first log segment.
const FIXED_OVERHEAD_BYTES: u64 = 4 << 20;

/// Does nothing if the directory has the current format.
pub(crate) fn migrate_directory(
    dir: DataDir<'_>,
    identity: &Identity,
    options: &Options,
) -> Result<()> {
    if directory::read_format_version(dir)? > 1 {
        return Ok(());
    }
    let (path, database_bytes) = (dir.0.format_path(""), dir.open_file(DATABASE_FILE)?.get_size()?);
    tracing::info!(
        "upgrading {path} to format 2: verifying {database_bytes} bytes of {DATABASE_FILE}"
    );
    let needed_bytes = database_bytes / 1024 + FIXED_OVERHEAD_BYTES;
    let make_space_error = || Error::MigrationNeedsSpace { directory: path.clone(), needed_bytes };
    if dir.map_io_error("", dir.0.get_space())?.available_bytes < needed_bytes {
        return Err(make_space_error());
    }
    let result = add_checksums(dir, identity.disk_id)
        .and_then(|pages| verify_database(pages, options.row_cache_bytes))
        .and_then(|()| PositionFile::create(dir));
    if let Err(error) = result {
        dir.remove_file(CHECKSUMS_FILE)?;
        dir.remove_file(LOG_POSITION_FILE)?;
        return Err(if error.is_out_of_space() { make_space_error() } else { error });
    }
    directory::save_identity(dir, identity)
}

/// Computes the checksum of each page from its on-disk contents, without validating them.
fn add_checksums(dir: DataDir<'_>, disk_id: u64) -> Result<Arc<PageFile>> {
    let pages =
        PageFile::new(dir.open_file(DATABASE_FILE)?, dir.create_file(CHECKSUMS_FILE)?, disk_id);
    let source = dir.open_uncached(DATABASE_FILE)?;
    let (header, file_bytes) = (source.read(0, HEADER_BYTES)?, source.get_size()?);
    if !file_bytes.is_multiple_of(PAGE_BYTES as u64) {
        return Err(source.make_damage_error(file_bytes, "the file size is not page-aligned"));
    }
    pages.set_len(file_bytes)?;
    for offset in (0..file_bytes).step_by(READ_CHUNK_BYTES as usize) {
        let data = source.read(offset, READ_CHUNK_BYTES.min(file_bytes - offset) as usize)?;
        pages.record_checksums(offset, &data, || Ok(()))?;
    }
    pages.write(0, &header)?;
    pages.sync()?;
    PageFile::open(dir, disk_id).map(Arc::new)
}

/// Runs redb's integrity check on all live pages. redb's reads are verified against the new
/// checksums, so success proves that those checksums describe intact pages.
fn verify_database(pages: Arc<PageFile>, cache_bytes: usize) -> Result<()> {
    let mut builder = redb::Database::builder();
    builder.set_cache_size(cache_bytes).set_check_integrity_on_open(true);
    let database = open_redb(&builder, &pages, Arc::default())?;
    TableAccessor(pages).map_error(database.close())
}
