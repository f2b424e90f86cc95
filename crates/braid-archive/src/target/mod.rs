//! Converts archive lines to keys on Braid.
//!
//! Invariant: a key is renamed to its final name only after all its build commands have succeeded.

mod key_builder;
mod publish;

use std::collections::BTreeSet;
use std::time::Instant;

use self::publish::Publisher;
pub use self::publish::{ConflictPolicy, ImportSummary};
use crate::line::{KeyHeader, Line};
use crate::server::{Pipeline, ServerConnection, build_command};
use crate::temporary_keys::{self, RESUME_STATE_TTL, STAGING_KEY_TTL, TemporaryKeys};
use crate::{Blob, Error, Result, Selection};
use key_builder::{KeyBuilder, StagedKey};

/// Approximately the size that a node commits as one pipeline.
const MAX_PIPELINE_BYTES: usize = 1 << 20;
const MAX_PIPELINE_COMMANDS: usize = 4096;
const MAX_PIPELINE_KEYS: usize = 256;

pub struct Target<'a> {
    server: ServerConnection,
    selection: &'a Selection,
    temporary_keys: TemporaryKeys,
    publisher: Publisher,
    db: Option<u16>,
    pipeline: Pipeline,
    /// The line number and key name of each command in `pipeline`.
    command_origins: Vec<(Option<u64>, Blob)>,
    current_key: Option<(KeyBuilder, AdmissionStatus)>,
    /// Keys whose last commands are in `pipeline`.
    closed_keys: Vec<StagedKey>,
    /// Streams that are published only at the end of their database, because a dead letter could
    /// otherwise create a key that has not been imported yet.
    deferred_keys: Vec<StagedKey>,
    last_renewed_at: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum AdmissionStatus {
    Unknown,
    /// The key spans several pipelines, so it was checked for conflicts early, and passed.
    Admitted,
    /// The key's lines are validated, but not imported.
    Skipped,
}

impl<'a> Target<'a> {
    /// Runs with the same `source` belong to one import, and resume each other.
    pub fn new(
        server: ServerConnection,
        source: &str,
        selection: &'a Selection,
        conflict_policy: ConflictPolicy,
    ) -> Self {
        Self {
            server,
            selection,
            temporary_keys: TemporaryKeys::new(source),
            publisher: Publisher::new(conflict_policy),
            db: None,
            pipeline: Pipeline::default(),
            command_origins: Vec::new(),
            current_key: None,
            closed_keys: Vec::new(),
            deferred_keys: Vec::new(),
            last_renewed_at: Instant::now(),
        }
    }

    /// Imports the lines from `write_lines`. If it fails, the keys completed so far are kept.
    pub fn run_import<T>(
        mut self,
        write_lines: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<(T, ImportSummary)> {
        let result =
            write_lines(&mut self).and_then(|result| self.finish_database().map(|()| result));
        let error = match result {
            Ok(result) => return Ok((result, self.publisher.finish(&mut self.server)?)),
            Err(error) => error,
        };
        let open_key = self.current_key.take().map(|(builder, _)| builder.key);
        // Commands still in `pipeline` come from earlier lines, so their error takes precedence.
        let flush_result =
            if self.command_origins.is_empty() { Ok(()) } else { self.flush_pipeline() };
        let staging_keys = open_key
            .iter()
            .chain(&self.closed_keys)
            .chain(&self.deferred_keys)
            .map(|key| &key.staging_key);
        self.server.delete_temporary_keys(
            staging_keys.chain([&self.temporary_keys.build_run_marker_key()]),
        );
        flush_result.and(Err(error))
    }

    /// Imports one line. `line_number` is `None` unless the source is an archive.
    pub fn import_line(&mut self, line_number: Option<u64>, line: Line) -> Result<()> {
        match line {
            Line::Key(header) => return self.open_key(line_number, header),
            Line::Abort => return self.abort_key(),
            _ => {}
        }
        let Some((builder, status)) = &mut self.current_key else {
            unreachable!("sources open a key first")
        };
        let (name, is_close) =
            (builder.key.header.name.clone(), matches!(line, Line::Close { .. }));
        let commands = builder.add_line(line_number, line).map_err(|cause| Error::Key {
            line: line_number,
            key: name.clone(),
            cause,
        })?;
        if *status == AdmissionStatus::Skipped {
            return self.server.check_cancellation().and_then(|()| self.renew_deferred_keys());
        }
        for (line_number, command) in commands {
            self.pipeline.push(&command);
            self.command_origins.push((line_number, name.clone()));
        }
        self.closed_keys
            .extend(self.current_key.take_if(|_| is_close).map(|(builder, _)| builder.key));
        let is_full = self.pipeline.size_bytes() >= MAX_PIPELINE_BYTES
            || self.command_origins.len() >= MAX_PIPELINE_COMMANDS
            || self.closed_keys.len() >= MAX_PIPELINE_KEYS;
        if is_full { self.flush_pipeline() } else { Ok(()) }
    }

    fn open_key(&mut self, line_number: Option<u64>, header: KeyHeader) -> Result<()> {
        let is_selected = self.selection.matches_key(header.db, &header.name);
        if is_selected && self.db != Some(header.db) {
            self.finish_database()?;
            self.begin_database(header.db)
                .map_err(|error| error.with_key(line_number, &header.name))?;
        }
        let staging_key = self.temporary_keys.generate_staging_key(&header.name);
        // A key that is reread after an abort must not be counted as a conflict twice.
        let was_skipped = matches!(&self.current_key, Some((builder, AdmissionStatus::Skipped))
            if builder.key.header.db == header.db && builder.key.header.name == header.name);
        let status = if is_selected && !was_skipped {
            AdmissionStatus::Unknown
        } else {
            AdmissionStatus::Skipped
        };
        self.current_key = Some((KeyBuilder::new(header, line_number, staging_key), status));
        Ok(())
    }

    fn abort_key(&mut self) -> Result<()> {
        let Some((builder, _)) =
            self.current_key.take_if(|(_, status)| *status != AdmissionStatus::Skipped)
        else {
            return Ok(());
        };
        let flush_result = self.flush_pipeline();
        self.server.delete_temporary_keys([&builder.key.staging_key]);
        flush_result
    }

    fn flush_pipeline(&mut self) -> Result<()> {
        let (pipeline, origins) =
            (std::mem::take(&mut self.pipeline), std::mem::take(&mut self.command_origins));
        let mut replies = self.server.run_pipeline(&pipeline)?;
        for (line_number, name) in origins {
            replies.parse_next::<()>().map_err(|error| error.with_key(line_number, &name))?;
        }
        self.deferred_keys
            .extend(self.closed_keys.extract_if(.., |key| !key.dead_letter_keys.is_empty()));
        self.publisher.publish_keys(&mut self.server, &self.temporary_keys, &self.closed_keys)?;
        self.closed_keys.clear();
        self.admit_or_renew_current_key()?;
        self.renew_deferred_keys()
    }

    fn admit_or_renew_current_key(&mut self) -> Result<()> {
        let Some((builder, status)) =
            self.current_key.as_mut().filter(|(builder, _)| builder.has_staging_key())
        else {
            return Ok(());
        };
        match status {
            AdmissionStatus::Skipped => {}
            AdmissionStatus::Admitted => {
                renew_staging_keys(&mut self.server, std::slice::from_ref(&builder.key))?
            }
            AdmissionStatus::Unknown => {
                *status = AdmissionStatus::Admitted;
                if self.publisher.check_conflicts(
                    &mut self.server,
                    &self.temporary_keys,
                    &[&builder.key],
                )? == [false]
                {
                    *status = AdmissionStatus::Skipped;
                    self.server.delete_temporary_keys([&builder.key.staging_key]);
                }
            }
        }
        Ok(())
    }

    fn renew_deferred_keys(&mut self) -> Result<()> {
        if self.last_renewed_at.elapsed() < STAGING_KEY_TTL / 10 {
            return Ok(());
        }
        self.last_renewed_at = Instant::now();
        renew_staging_keys(&mut self.server, &self.deferred_keys)
    }

    /// Selects `db`. If the run marker exists, a killed run left it, so deletes its staging keys.
    fn begin_database(&mut self, db: u16) -> Result<()> {
        self.server.run_command::<()>(&build_command("SELECT", db))?;
        self.db = Some(db);
        let set_marker = build_command(
            "SET",
            (
                self.temporary_keys.build_run_marker_key(),
                "",
                "GET",
                "EX",
                RESUME_STATE_TTL.as_secs(),
            ),
        );
        let mut cursor = self.server.run_command::<Option<Blob>>(&set_marker)?.map(|_| 0);
        while let Some(stale_keys) = self
            .server
            .scan_keys(&mut cursor, Some(&self.temporary_keys.build_staging_key_pattern()))?
        {
            self.server.delete_temporary_keys(&stale_keys);
        }
        Ok(())
    }

    fn finish_database(&mut self) -> Result<()> {
        self.flush_pipeline()?;
        let dead_letter_keys: BTreeSet<Blob> =
            self.deferred_keys.iter().flat_map(|key| key.dead_letter_keys.clone()).collect();
        self.deferred_keys.sort_by_key(|key| !dead_letter_keys.contains(&key.header.name));
        for keys in self.deferred_keys.chunks(MAX_PIPELINE_KEYS) {
            self.publisher.publish_keys(&mut self.server, &self.temporary_keys, keys)?;
        }
        self.deferred_keys.clear();
        self.server.delete_temporary_keys(
            self.db.take().map(|_| self.temporary_keys.build_run_marker_key()).as_ref(),
        );
        Ok(())
    }
}

fn renew_staging_keys(server: &mut ServerConnection, keys: &[StagedKey]) -> Result<()> {
    let mut replies = server.run_pipeline(
        &keys.iter().map(|key| temporary_keys::build_renew_command(&key.staging_key)).collect(),
    )?;
    keys.iter().try_for_each(|key| {
        temporary_keys::check_renewed(replies.take_raw_reply())
            .map_err(|error| error.with_key(key.line_number, &key.header.name))
    })
}
