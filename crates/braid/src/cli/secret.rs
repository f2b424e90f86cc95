//! `braid secret`: creates files for `--password-file` and `--cluster-secret-file`.

use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use tempfile::NamedTempFile;

use crate::text_file;

#[derive(Args)]
pub struct Options {
    /// The files to create, each with its own secret. An existing file is left unchanged
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,

    /// Print each file's secret instead of creating files
    #[arg(long)]
    show: bool,
}

pub fn run_command(options: &Options) -> Result<()> {
    for path in &options.files {
        if !options.show && !path.exists() {
            create_secret_file(path)
                .with_context(|| format!("cannot create {}", path.display()))?;
        }
        let secret = text_file::read_secret("the secret in", path)?;
        if options.show {
            writeln!(io::stdout(), "{secret}")?;
        }
    }
    Ok(())
}

/// Atomically creates a file that only its owner can read. Never overwrites an existing file.
fn create_secret_file(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let directory = path.parent().unwrap_or(&path);
    let mut file = NamedTempFile::new_in(directory)?;
    writeln!(file, "{:032x}", rand::random::<u128>())?;
    file.as_file().sync_all()?;
    match file.persist_noclobber(&path) {
        Err(persist_error) if persist_error.error.kind() != ErrorKind::AlreadyExists => {
            Err(persist_error.error)
        }
        _ => std::fs::File::open(directory)?.sync_all(),
    }
}
