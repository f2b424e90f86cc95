//! `braid export`: writes keys into an archive.

use std::ffi::OsString;
use std::io::{self, Write};

use anyhow::{Context, Result};
use braid_archive::Location;
use clap::Args;

use super::transfer::{self, format_key_count};

#[derive(Args)]
pub struct Options {
    /// A file or s3://BUCKET/NAME. An existing archive is replaced once the new one is complete
    archive: OsString,

    /// Keys of any type, in database 0 or --db [default: every stream of every database]
    #[arg(value_name = "KEY", conflicts_with_all = ["all", "pattern"])]
    names: Vec<OsString>,

    /// Back up strings, lists and sorted sets as well as streams
    #[arg(long)]
    all: bool,

    /// Compress the archive with gzip
    #[arg(long)]
    compress: bool,

    #[command(flatten)]
    transfer_flags: transfer::TransferFlags,
}

pub fn run_command(options: Options) -> Result<()> {
    transfer::run_cancellable(move |cancellation| {
        let Options { archive, names, all, compress, transfer_flags } = options;
        let (source, selection) = (
            transfer_flags.resp_flags.build_endpoint(cancellation)?,
            transfer_flags.build_selection(&names, !all && names.is_empty()),
        );
        let summary = Location::new(&archive)
            .and_then(|location| {
                braid_archive::export_archive(&source, &selection, &location, compress)
            })
            .with_context(|| format!("cannot export to {}", archive.display()))?;
        writeln!(io::stdout(), "Exported {}.", format_key_count(summary.key_count))?;
        if summary.skipped_count > 0 {
            writeln!(
                io::stdout(),
                "Skipped {} of a type other than stream; use --all to export every type.",
                format_key_count(summary.skipped_count)
            )?;
        }
        Ok(())
    })
}
