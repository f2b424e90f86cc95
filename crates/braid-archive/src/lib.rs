//! Exports keys from Braid to archives, and imports them from archives or Redis, as a RESP client.
//!
//! A `Source` converts a server's keys to lines, and a `Target` converts lines to keys. An archive
//! stores those lines. All functions block, and need a thread with a Tokio runtime context.

mod blob;
mod checksum;
mod error;
mod format_v1;
mod line;
mod location;
mod progress;
mod reader;
mod reply_reader;
mod selection;
mod server;
mod source;
mod syncing_file;
mod target;
mod temporary_keys;
mod tls;
mod transport;
mod writer;

pub use blob::Blob;
pub use error::{Error, Result};
pub use location::Location;
pub use selection::Selection;
pub use server::{Endpoint, ServerConnection};
pub use source::ReadSummary;
pub use target::{ConflictPolicy, ImportSummary};

use progress::Progress;
use reader::Reader;
use source::{AccessMode, Source};
use target::Target;
use writer::Writer;

/// Exports the selected keys to an archive. On failure, `destination` is unchanged.
pub fn export_archive(
    braid: &Endpoint,
    selection: &Selection,
    destination: &Location,
    compress: bool,
) -> Result<ReadSummary> {
    let server = braid.connect()?;
    Writer::write_archive(destination, compress, |writer| {
        Source::new(server, AccessMode::Braid, &mut |line| writer.write_line(line))
            .read_selection(selection)
    })
}

/// Imports an archive. Each key is created atomically, so a failed import can be rerun.
pub fn import_archive(
    source: &Location,
    selection: &Selection,
    braid: &Endpoint,
    conflict_policy: ConflictPolicy,
) -> Result<ImportSummary> {
    let (mut reader, archive_id, mut progress) = open_archive(source)?;
    if reader.needs_verification_pass() {
        let server = braid.connect()?;
        while reader.read_next_line(&archive_id)?.is_some() {
            server.check_cancellation()?;
        }
        drop((reader, progress));
        let reopened_id;
        (reader, reopened_id, progress) = open_archive(source)?;
        if reopened_id != archive_id {
            return Err(Error::Storage("the archive was replaced while it was verified".into()));
        }
    }
    let ((), summary) = Target::new(braid.connect()?, &archive_id, selection, conflict_policy)
        .run_import(|target| {
            while let Some((line_number, line)) = reader.read_next_line(&archive_id)? {
                progress.record_line(&line);
                target.import_line(Some(line_number), line)?;
            }
            Ok(())
        })?;
    Ok(summary)
}

/// Opens an archive and reads its header. Returns the reader, archive ID and progress bars.
fn open_archive(location: &Location) -> Result<(Reader, String, Progress)> {
    let (input, size_bytes) = location.open()?;
    let progress = Progress::from_byte_count(size_bytes);
    let mut reader = Reader::new(progress.wrap_reader(input))?;
    let archive_id = reader.read_header()?;
    Ok((reader, archive_id, progress))
}

/// Like [`import_archive`], but reads the keys from a Redis server, without writing to it.
pub fn import_from_redis(
    redis: &Endpoint,
    selection: &Selection,
    braid: &Endpoint,
    conflict_policy: ConflictPolicy,
) -> Result<(ReadSummary, ImportSummary)> {
    let server = redis.connect()?;
    Target::new(braid.connect()?, &redis.to_string(), selection, conflict_policy).run_import(
        |target| {
            Source::new(server, AccessMode::ReadOnly, &mut |line| target.import_line(None, line))
                .read_selection(selection)
        },
    )
}
