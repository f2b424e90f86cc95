//! Loads the `--config` file. Its keys are converted to flags, so the same validation applies.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use clap::parser::ValueSource;
use clap::{ArgMatches, Command};
use toml::{Table, Value};

use crate::text_file;

/// Parses the command line again, with the file's settings that `serve_matches` does not set.
/// Returns `None` without `--config`.
pub fn merge_config(cli: Command, serve_matches: &ArgMatches) -> Result<Option<ArgMatches>> {
    let Some(path) = serve_matches.get_one::<PathBuf>("config") else { return Ok(None) };
    let flags = read_flags(&cli, serve_matches, path);
    let flags = flags.with_context(|| format!("cannot use --config {}", path.display()))?;
    Ok(Some(cli.try_get_matches_from(std::env::args_os().chain(flags))?))
}

fn read_flags(cli: &Command, serve_matches: &ArgMatches, path: &Path) -> Result<Vec<OsString>> {
    let serve_command = cli.find_subcommand("serve").context("the serve subcommand is missing")?;
    let list_settings = || serve_command.get_arguments().filter(|arg| arg.get_id() != "config");
    let mut flags = Vec::new();
    for (key, value) in parse_toml(&text_file::read_text(path)?)? {
        let long_name = key.replace('_', "-");
        let Some(setting) = list_settings().find(|arg| arg.get_long() == Some(&long_name)) else {
            let known_keys: Vec<_> = list_settings().filter_map(|arg| arg.get_long()).collect();
            bail!("unknown key {key:?}; the valid keys are {}", known_keys.join(", "));
        };
        let flag = format!("--{long_name}={}", format_flag_value(&value));
        if let Err(error) = serve_command.clone().try_get_matches_from(["serve", &flag]) {
            let message = error.to_string();
            let cause = message.lines().next().unwrap_or_default().trim_start_matches("error: ");
            bail!("key {key:?}: {cause}");
        }
        let source = serve_matches.value_source(setting.get_id().as_str());
        if matches!(source, None | Some(ValueSource::DefaultValue)) {
            flags.push(flag.into());
        }
    }
    Ok(flags)
}

/// Omits the TOML parser's full error message, which quotes a line that may contain a password.
fn parse_toml(text: &str) -> Result<Table> {
    text.parse().map_err(|error: toml::de::Error| {
        let error_offset = error.span().map_or(0, |span| span.start);
        let line_number = 1 + text.bytes().take(error_offset).filter(|&byte| byte == b'\n').count();
        anyhow!("line {line_number} is not valid TOML: {}", error.message())
    })
}

/// Formats `value` as a flag's value. Arrays and tables use the syntax of `--peers`.
fn format_flag_value(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(format_flag_value).collect::<Vec<_>>().join(","),
        Value::Table(table) => {
            let pairs =
                table.iter().map(|(key, value)| format!("{key}={}", format_flag_value(value)));
            pairs.collect::<Vec<_>>().join(",")
        }
        scalar => scalar.to_string(),
    }
}
