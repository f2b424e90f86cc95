//! `braid import`: creates keys from an archive, or from the streams of a live Redis.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use braid_archive::{ConflictPolicy, Endpoint, ImportSummary, Location};
use clap::Args;
use tokio_util::sync::CancellationToken;

use super::transfer::{self, format_key_count};
use crate::text_file;

#[derive(Args)]
pub struct Options {
    /// A file or s3://BUCKET/NAME, optionally compressed with gzip
    #[arg(required_unless_present = "from", conflicts_with_all = ["from", "from_password_file"])]
    archive: Option<OsString>,

    /// Copy streams from this Redis, without writing to it: redis[s]://[USER@]HOST[:PORT][/DB]
    #[arg(long, value_name = "URL")]
    from: Option<String>,

    /// A file that contains the password of the --from server
    #[arg(long, value_name = "FILE")]
    from_password_file: Option<PathBuf>,

    /// Overwrite existing keys
    #[arg(long, conflicts_with = "skip_existing")]
    replace: bool,

    /// Skip existing keys without failing
    #[arg(long)]
    skip_existing: bool,

    #[command(flatten)]
    transfer_flags: transfer::TransferFlags,
}

pub fn run_command(options: Options) -> Result<()> {
    transfer::run_cancellable(move |cancellation| {
        let (summary, non_stream_count) = match &options.from {
            Some(url) => options.import_from_redis(url, cancellation)?,
            None => (options.import_archive(cancellation)?, 0),
        };
        print_summary(&summary, non_stream_count)?;
        let names =
            summary.conflicting_keys.iter().map(|(db, name)| format!("{name} in database {db}"));
        ensure!(
            summary.conflict_count == 0 || options.skip_existing,
            "{} existed already, such as {}. Run it again with --replace or --skip-existing",
            format_key_count(summary.conflict_count),
            Vec::from_iter(names).join(", ")
        );
        Ok(())
    })
}

impl Options {
    fn existing_key_policy(&self) -> ConflictPolicy {
        match (self.replace, self.skip_existing) {
            (true, _) => ConflictPolicy::Replace,
            (_, true) => ConflictPolicy::Skip,
            _ => ConflictPolicy::Report,
        }
    }

    fn import_archive(&self, cancellation: CancellationToken) -> Result<ImportSummary> {
        let archive = self.archive.as_ref().context("specify an archive or --from")?;
        let (target, selection) = (
            self.transfer_flags.resp_flags.build_endpoint(cancellation)?,
            self.transfer_flags.build_selection(&[], false),
        );
        Location::new(archive)
            .and_then(|location| {
                braid_archive::import_archive(
                    &location,
                    &selection,
                    &target,
                    self.existing_key_policy(),
                )
            })
            .with_context(|| {
                format!("cannot import {}", strip_credentials(&archive.to_string_lossy()))
            })
    }

    /// Imports the streams at `url`. Also returns the number of non-stream keys that were skipped.
    fn import_from_redis(
        &self,
        url: &str,
        cancellation: CancellationToken,
    ) -> Result<(ImportSummary, u64)> {
        let password = text_file::read_optional_secret(
            "--from-password-file",
            self.from_password_file.as_deref(),
        )?;
        let redis = Endpoint::new(url, password.as_deref(), cancellation.clone())
            .context("cannot use --from")?;
        let (target, mut selection) = (
            self.transfer_flags.resp_flags.build_endpoint(cancellation)?,
            self.transfer_flags.build_selection(&[], true),
        );
        selection.db = selection.db.or(redis.db());
        ensure!(
            redis.db().is_none_or(|db| Some(db) == selection.db),
            "--from and --db select different databases"
        );
        let (scan_summary, summary) = braid_archive::import_from_redis(
            &redis,
            &selection,
            &target,
            self.existing_key_policy(),
        )
        .with_context(|| format!("cannot import from {redis}"))?;
        Ok((summary, scan_summary.skipped_count))
    }
}

/// Removes the credentials from a Redis URL that was passed as the archive by mistake.
fn strip_credentials(location: &str) -> &str {
    location
        .rsplit_once('@')
        .filter(|_| location.starts_with("redis"))
        .map_or(location, |(_, host)| host)
}

fn print_summary(summary: &ImportSummary, non_stream_count: u64) -> io::Result<()> {
    let mut out = io::stdout();
    writeln!(out, "Imported {}.", format_key_count(summary.created_count))?;
    let skipped_counts = [
        (summary.previously_imported_count, "that an earlier run imported"),
        (summary.conflict_count, "that existed already"),
        (summary.expired_count, "that had expired"),
        (non_stream_count, "of a type other than stream"),
    ];
    let mut skipped_counts = skipped_counts.into_iter().filter(|(count, _)| *count > 0);
    skipped_counts.try_for_each(|(count, reason)| {
        writeln!(out, "Skipped {} {reason}.", format_key_count(count))
    })
}
