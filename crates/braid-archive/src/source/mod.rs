//! Converts a server's keys to archive lines.
//!
//! Small keys are read with one transaction each, pipelined together. A large key is read in pages:
//! on Braid, from an immutable copy. On Redis, one transaction reads all mutable state and the
//! first entries. The remaining entries can only be deleted, so if the pages total the length that
//! the transaction read, the result is a consistent snapshot. Otherwise the read is retried.

mod pages;
mod probe;
mod replies;
mod snapshot;

use self::pages::PageReader;
use self::probe::KeyProbe;
use self::snapshot::{ReadStrategy, Snapshot};
use crate::line::Line;
use crate::progress::Progress;
use crate::server::{Pipeline, ServerConnection, build_command};
use crate::temporary_keys::{self, TemporaryKeys};
use crate::{Blob, Error, Result, Selection};

/// The target size of one reply, or of one pipeline's replies.
const TARGET_PAGE_BYTES: usize = 2 << 20;
const MAX_PAGE_ITEMS: usize = 10_000;
/// The maximum number of attempts to read a key that is being modified concurrently.
const MAX_READ_ATTEMPTS: u32 = 10;
/// The factor by which each attempt on a live stream increases its transaction's entry count. The
/// transaction eventually covers all entries, so the read succeeds at any deletion rate.
const RETRY_GROWTH_FACTOR: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AccessMode {
    Braid,
    /// Uses only standard, read-only Redis commands.
    ReadOnly,
}

#[derive(Debug, Default)]
pub struct ReadSummary {
    pub key_count: u64,
    /// The number of keys that were skipped because of their type.
    pub skipped_count: u64,
}

type Sink<'a> = &'a mut dyn FnMut(Line) -> Result<()>;

pub struct Source<'a> {
    server: ServerConnection,
    access: AccessMode,
    sink: Sink<'a>,
    temporary_keys: TemporaryKeys,
    summary: ReadSummary,
}

/// The database that is being read, with the selection and the progress bars.
#[derive(Clone, Copy)]
struct ReadContext<'a> {
    db: u16,
    selection: &'a Selection,
    progress: &'a Progress,
}

impl<'a> Source<'a> {
    pub fn new(server: ServerConnection, access: AccessMode, sink: Sink<'a>) -> Self {
        Self {
            server,
            access,
            sink,
            temporary_keys: TemporaryKeys::new("export"),
            summary: ReadSummary::default(),
        }
    }

    pub fn read_selection(mut self, selection: &Selection) -> Result<ReadSummary> {
        if selection.names.is_empty() {
            self.scan_databases(selection)?;
        } else {
            self.read_named_keys(selection)?;
        }
        Ok(self.summary)
    }

    fn read_named_keys(&mut self, selection: &Selection) -> Result<()> {
        let names = std::collections::BTreeSet::from_iter(&selection.names);
        let progress = &Progress::from_key_count(names.len() as u64);
        let context = ReadContext { db: selection.db.unwrap_or(0), selection, progress };
        self.select_database(context.db)?;
        for name in names {
            let previous_key_count = self.summary.key_count;
            self.read_keys(context, vec![name.clone()])?;
            if self.summary.key_count == previous_key_count {
                return Err(Error::Rejected(format!("database {} has no such key", context.db))
                    .with_key(None, name));
            }
        }
        Ok(())
    }

    fn scan_databases(&mut self, selection: &Selection) -> Result<()> {
        let database_sizes = self.list_databases(selection.db)?;
        let progress =
            &Progress::from_key_count(database_sizes.iter().map(|(_, key_count)| key_count).sum());
        for (db, _) in database_sizes {
            self.select_database(db)?;
            let mut cursor = Some(0);
            while let Some(mut names) = self.server.scan_keys(&mut cursor, None)? {
                let scanned_count = names.len();
                names.retain(|name| {
                    selection.matches_key(db, name) && !temporary_keys::is_temporary_key(name)
                });
                progress.advance_keys(scanned_count - names.len());
                self.read_keys(ReadContext { db, selection, progress }, names)?;
            }
        }
        Ok(())
    }

    /// Lists the non-empty databases, each with its key count.
    fn list_databases(&mut self, only_db: Option<u16>) -> Result<Vec<(u16, u64)>> {
        let mut database_sizes = Vec::new();
        for db in only_db.map_or(0..=u16::MAX, |db| db..=db) {
            match self.select_database(db) {
                Err(Error::Rejected(message))
                    if only_db.is_none() && db > 0 && message.starts_with("ERR ") =>
                {
                    break;
                }
                result => result?,
            }
            let key_count: u64 = self.server.run_command(&redis::cmd("DBSIZE"))?;
            database_sizes.extend((key_count > 0).then_some((db, key_count)));
        }
        Ok(database_sizes)
    }

    fn select_database(&mut self, db: u16) -> Result<()> {
        self.server.run_command(&build_command("SELECT", db))
    }

    fn read_keys(&mut self, context: ReadContext<'_>, names: Vec<Blob>) -> Result<()> {
        let requested_count = names.len();
        let (probes, skipped_count) =
            KeyProbe::probe_keys(&mut self.server, names, context.selection)?;
        self.summary.skipped_count += skipped_count;
        context.progress.advance_keys(requested_count - probes.len());
        let mut remaining = &probes[..];
        while let [first, ..] = remaining {
            let mut total_bytes = 0;
            let page_probes = remaining.iter().take_while(|probe| {
                total_bytes += probe.size_bytes;
                total_bytes <= TARGET_PAGE_BYTES
            });
            let probe_count = page_probes.count();
            match probe_count {
                0 => self.read_key_with_retries(context, &first.name)?,
                _ => self.read_small_keys(context, &remaining[..probe_count])?,
            }
            context.progress.advance_keys(probe_count.max(1));
            remaining = &remaining[probe_count.max(1)..];
        }
        Ok(())
    }

    fn read_small_keys(&mut self, context: ReadContext<'_>, probes: &[KeyProbe]) -> Result<()> {
        let mut pipeline = Pipeline::default();
        probes.iter().for_each(|probe| {
            pipeline.push_transaction(&Snapshot::build_commands(
                probe,
                self.access,
                &ReadStrategy::Direct,
            ))
        });
        let mut replies = self.server.run_pipeline(&pipeline)?;
        for probe in probes {
            let snapshot_result = Snapshot::parse(
                &mut replies,
                probe,
                self.access,
                context.db,
                &ReadStrategy::Direct,
            );
            match snapshot_result.map_err(|error| error.with_key(None, &probe.name))? {
                Some(snapshot) if snapshot.is_complete() => {
                    _ = self.emit_snapshot(context, snapshot, None)?
                }
                _ => self.read_key_with_retries(context, &probe.name)?,
            }
        }
        Ok(())
    }

    fn read_key_with_retries(&mut self, context: ReadContext<'_>, name: &Blob) -> Result<()> {
        for attempt_index in 0..MAX_READ_ATTEMPTS {
            let (mut probes, _) =
                KeyProbe::probe_keys(&mut self.server, vec![name.clone()], context.selection)?;
            let Some(probe) = probes.pop() else { return Ok(()) };
            let strategy = self.choose_strategy(&probe, attempt_index)?;
            let read_result = self.try_read_key(context, &probe, &strategy);
            self.server.delete_temporary_keys(strategy.copy_key());
            if read_result.map_err(|error| error.with_key(None, name))? {
                return Ok(());
            }
        }
        Err(Error::Rejected("its type or groups changed during every read attempt".into())
            .with_key(None, name))
    }

    fn choose_strategy(&mut self, probe: &KeyProbe, attempt_index: u32) -> Result<ReadStrategy> {
        Ok(match self.access {
            _ if !probe.has_pages() => ReadStrategy::Direct,
            AccessMode::Braid => {
                ReadStrategy::Copy(self.temporary_keys.generate_staging_key(&probe.name))
            }
            AccessMode::ReadOnly => {
                let length =
                    match self.server.run_command::<usize>(&build_command("XLEN", &probe.name)) {
                        Err(error) if error.is_key_changed() => 0,
                        length => length.map_err(|error| error.with_key(None, &probe.name))?,
                    };
                let page_count = probe.size_bytes.div_ceil(TARGET_PAGE_BYTES).max(1);
                let page_items = (length / page_count).clamp(1, MAX_PAGE_ITEMS);
                ReadStrategy::Live {
                    entry_count: page_items * RETRY_GROWTH_FACTOR.pow(attempt_index),
                }
            }
        })
    }

    /// Returns whether the key still matched `probe`, and was read as a consistent snapshot.
    fn try_read_key(
        &mut self,
        context: ReadContext<'_>,
        probe: &KeyProbe,
        strategy: &ReadStrategy,
    ) -> Result<bool> {
        let mut pipeline = Pipeline::default();
        pipeline.push_transaction(&Snapshot::build_commands(probe, self.access, strategy));
        let mut replies = self.server.run_pipeline(&pipeline)?;
        let snapshot = Snapshot::parse(&mut replies, probe, self.access, context.db, strategy)?;
        snapshot.map_or(Ok(false), |snapshot| {
            self.emit_snapshot(context, snapshot, strategy.copy_key())
        })
    }

    fn emit_snapshot(
        &mut self,
        context: ReadContext<'_>,
        snapshot: Snapshot,
        copy: Option<&Blob>,
    ) -> Result<bool> {
        context.progress.set_item_count(snapshot.count_items());
        let mut sink = |line: Line| {
            context.progress.record_line(&line);
            (self.sink)(line)
        };
        let is_complete = PageReader::emit_key(&mut self.server, snapshot, copy, &mut sink)?;
        self.summary.key_count += u64::from(is_complete);
        Ok(is_complete)
    }
}
