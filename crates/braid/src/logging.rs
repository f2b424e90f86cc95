//! Writes logs to standard error. Each event is one line, regardless of its field values.

use std::io::{self, IsTerminal, Write};
use std::sync::OnceLock;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use tracing::Level;
use tracing_subscriber::field::MakeExt;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::format::debug_fn;
use tracing_subscriber::prelude::*;

use crate::escape::{self, EscapedLine};

static FORMAT: OnceLock<Format> = OnceLock::new();

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// Parses `--log`. Validates each level, because `Targets` would parse a misspelled level as a
/// target name and log nothing.
pub fn parse_filter(text: &str) -> Result<Targets> {
    let directives: Vec<_> = text.split(',').map(str::trim).collect();
    for directive in &directives {
        let level = directive.rsplit('=').next().unwrap_or_default();
        ensure!(
            !level.is_empty() && level.parse::<LevelFilter>().is_ok(),
            "{level:?} is not one of off, error, warn, info, debug and trace"
        );
    }
    Ok(format!("{},{}", braid_cluster::OPENRAFT_LOG_FILTER, directives.join(",")).parse()?)
}

pub fn init_subscriber(filter: Targets, format: Format) {
    let field_formatter = debug_fn(|out, field, value| {
        if field.name() != "message" {
            write!(out, "{field}=")?;
        }
        write!(out, "{}", EscapedLine(format_args!("{value:?}")))
    });
    // Otherwise a failed write to standard error is reported on standard error, which panics.
    let layer = tracing_subscriber::fmt::layer().log_internal_errors(false);
    let layer = match FORMAT.get_or_init(|| format) {
        Format::Text => layer
            .with_writer(io::stderr)
            .with_ansi(io::stderr().is_terminal())
            .with_target(false)
            .fmt_fields(field_formatter.delimited(" "))
            .boxed(),
        Format::Json => layer.json().flatten_event(true).with_writer(|| JsonLineWriter).boxed(),
    };
    tracing_subscriber::registry().with(layer).with(filter).init();
}

/// Logs the error that ends the program, in the configured log format.
pub fn log_fatal_error(error: &anyhow::Error) {
    if FORMAT.get() == Some(&Format::Json) && tracing::enabled!(Level::ERROR) {
        tracing::error!("{error:#}");
    } else {
        eprintln!("error: {}", EscapedLine(format_args!("{error:#}")));
    }
}

/// Escapes JSON events and writes them to standard error. Each `write` must be one complete event.
struct JsonLineWriter;

impl Write for JsonLineWriter {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let line = format!("{}\n", escape::escape_json(String::from_utf8_lossy(event).trim_end()));
        io::stderr().write_all(line.as_bytes()).map(|()| event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
