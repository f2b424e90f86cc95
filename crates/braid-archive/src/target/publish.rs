//! Publishes staged keys by renaming them to their final names.
//!
//! The transaction that renames a key also adds it to an imported set, by which a rerun of the same
//! import recognizes its own keys. The sets are deleted when a run ends with no conflict to report.

use std::collections::{BTreeMap, BTreeSet};

use redis::Cmd;

use super::key_builder::StagedKey;
use crate::server::{Pipeline, Replies, ServerConnection, build_command};
use crate::temporary_keys::{self, RESUME_STATE_TTL, TemporaryKeys};
use crate::{Blob, Result};

const MAX_REPORTED_CONFLICTS: usize = 5;

/// How to handle an existing key that this import did not create.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ConflictPolicy {
    /// Leaves the key unchanged, and keeps the imported sets for a rerun.
    Report,
    Skip,
    Replace,
}

#[derive(Debug, Default)]
pub struct ImportSummary {
    pub created_count: u64,
    /// The number of keys that an earlier run created, which are left unchanged.
    pub previously_imported_count: u64,
    pub expired_count: u64,
    /// The number of existing keys that this import did not create, which are left unchanged.
    pub conflict_count: u64,
    /// The database and name of the first `MAX_REPORTED_CONFLICTS` conflicting keys.
    pub conflicting_keys: Vec<(u16, Blob)>,
}

pub struct Publisher {
    conflict_policy: ConflictPolicy,
    pub summary: ImportSummary,
    /// The names of the imported sets that may exist, by database. There is at most one per slot.
    imported_sets: BTreeMap<u16, BTreeSet<Blob>>,
}

impl Publisher {
    pub fn new(conflict_policy: ConflictPolicy) -> Self {
        Self { conflict_policy, summary: ImportSummary::default(), imported_sets: BTreeMap::new() }
    }

    /// Returns whether each key may be created, and counts the others in `summary`.
    pub fn check_conflicts(
        &mut self,
        server: &mut ServerConnection,
        temporary_keys: &TemporaryKeys,
        keys: &[&StagedKey],
    ) -> Result<Vec<bool>> {
        let mut pipeline = Pipeline::default();
        for StagedKey { header, staging_key, .. } in keys {
            let imported_set = temporary_keys.build_imported_set_key(&header.name);
            pipeline.push(&temporary_keys::build_renew_command(staging_key));
            pipeline.push(&build_command("EXISTS", &header.name));
            pipeline.push(&build_command("ZSCORE", (&imported_set, &header.name)));
            self.imported_sets.entry(header.db).or_default().insert(imported_set);
        }
        let (mut replies, mut admitted) = (server.run_pipeline(&pipeline)?, BTreeSet::new());
        let mut can_create = |key: &StagedKey| {
            temporary_keys::check_renewed(replies.take_raw_reply())?;
            let (exists, imported_score): (bool, Option<f64>) =
                (replies.parse_next()?, replies.parse_next()?);
            if self.conflict_policy == ConflictPolicy::Replace {
                return Ok(true);
            }
            // Redis's `SCAN` can return a key twice.
            if !exists && admitted.insert(key.header.name.clone()) {
                return Ok(true);
            }
            if exists && imported_score.is_none() {
                self.record_conflict(key)
            } else {
                self.summary.previously_imported_count += 1
            }
            Ok(false)
        };
        keys.iter()
            .map(|key| {
                can_create(key).map_err(|error: crate::Error| {
                    error.with_key(key.line_number, &key.header.name)
                })
            })
            .collect()
    }

    /// Renames the admitted `keys` and deletes the others, so that no staging key remains.
    pub fn publish_keys(
        &mut self,
        server: &mut ServerConnection,
        temporary_keys: &TemporaryKeys,
        keys: &[StagedKey],
    ) -> Result<()> {
        let admissions = self.check_conflicts(server, temporary_keys, &Vec::from_iter(keys))?;
        let (admitted, rejected): (Vec<_>, Vec<_>) =
            keys.iter().zip(admissions).partition(|(_, is_admitted)| *is_admitted);
        server.delete_temporary_keys(rejected.iter().map(|(key, _)| &key.staging_key));
        let mut pipeline = Pipeline::default();
        admitted.iter().for_each(|(key, _)| {
            pipeline.push_transaction(&self.build_publish_commands(temporary_keys, key))
        });
        let mut replies = server.run_pipeline(&pipeline)?;
        for (key, _) in admitted {
            let result = self.handle_publish_reply(server, temporary_keys, key, &mut replies);
            result.map_err(|error| error.with_key(key.line_number, &key.header.name))?;
        }
        Ok(())
    }

    fn build_publish_commands(&self, temporary_keys: &TemporaryKeys, key: &StagedKey) -> Vec<Cmd> {
        let StagedKey { header, staging_key, .. } = key;
        let imported_set = temporary_keys.build_imported_set_key(&header.name);
        let rename_command =
            if self.conflict_policy == ConflictPolicy::Replace { "RENAME" } else { "RENAMENX" };
        let mut commands = vec![temporary_keys::build_renew_command(staging_key)];
        commands.extend_from_slice(&key.deferred_commands);
        commands.extend([
            match header.expires_at {
                Some(unix_ms) => build_command("PEXPIREAT", (staging_key, unix_ms)),
                None => build_command("PERSIST", staging_key),
            },
            build_command("EXISTS", staging_key),
            build_command(rename_command, (staging_key, &header.name)),
            build_command("DEL", staging_key),
            build_command("ZADD", (&imported_set, 0, &header.name)),
            temporary_keys::build_expire_command(&imported_set, RESUME_STATE_TTL),
        ]);
        commands
    }

    /// Parses the reply to [`Self::build_publish_commands`], and updates `summary`.
    fn handle_publish_reply(
        &mut self,
        server: &mut ServerConnection,
        temporary_keys: &TemporaryKeys,
        key: &StagedKey,
        pipeline_replies: &mut Replies,
    ) -> Result<()> {
        let mut replies = pipeline_replies.take_transaction_replies()?;
        temporary_keys::check_renewed(replies.take_raw_reply())?;
        (0..=key.deferred_commands.len()).try_for_each(|_| replies.parse_next::<()>())?;
        if !replies.parse_next::<bool>()? {
            self.summary.expired_count += 1;
        } else if replies.parse_next()? {
            self.summary.created_count += 1;
        } else {
            // Another client created the key after the conflict check.
            self.record_conflict(key);
            server.run_command::<()>(&build_command(
                "ZREM",
                (temporary_keys.build_imported_set_key(&key.header.name), &key.header.name),
            ))?;
        }
        Ok(())
    }

    fn record_conflict(&mut self, key: &StagedKey) {
        self.summary.conflict_count += 1;
        if self.summary.conflicting_keys.len() < MAX_REPORTED_CONFLICTS {
            self.summary.conflicting_keys.push((key.header.db, key.header.name.clone()));
        }
    }

    /// Deletes the imported sets, unless a rerun needs them. Call it after the last key.
    pub fn finish(self, server: &mut ServerConnection) -> Result<ImportSummary> {
        if self.conflict_policy != ConflictPolicy::Report || self.summary.conflict_count == 0 {
            for (db, imported_sets) in &self.imported_sets {
                server.run_command::<()>(&build_command("SELECT", db))?;
                server.delete_temporary_keys(imported_sets);
            }
        }
        Ok(self.summary)
    }
}
