//! `CONFIG`: cluster-wide stream settings, this node's slow log settings, and read-only constants.

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use braid_protocol::command::Setting;
use braid_protocol::{Command, CommandError, DATABASE_COUNT, Reply, matches_glob};
use braid_router::{Client, Error, Request};

use crate::client::ClientContext;
use crate::codec::{KeywordExt, Limits, parse_integer};
use crate::commands::{Call, HandlerResult};
use crate::error;
use crate::server::Server;

enum Parameter<'a> {
    Cluster(Setting),
    Node(&'a AtomicI64, RangeInclusive<i64>),
    Fixed(String),
}

fn list_parameters(server: &Server) -> Vec<(&'static str, Parameter<'_>)> {
    let build_fixed = |name, value: &dyn ToString| (name, Parameter::Fixed(value.to_string()));
    let mut parameters = vec![
        ("slowlog-log-slower-than", Parameter::Node(&server.slowlog.threshold_us, -1..=i64::MAX)),
        ("slowlog-max-len", Parameter::Node(&server.slowlog.max_length, 0..=10_000)),
        build_fixed("appendfsync", &"always"),
        build_fixed("appendonly", &"yes"),
        build_fixed("cluster-enabled", &"no"),
        build_fixed("databases", &DATABASE_COUNT),
        build_fixed("maxclients", &server.options.max_connections),
        build_fixed("maxmemory", &0),
        build_fixed("maxmemory-policy", &"noeviction"),
        build_fixed("notify-keyspace-events", &""),
        build_fixed("proto-max-bulk-len", &Limits::MAX_REQUEST_BYTES),
        build_fixed("save", &""),
        build_fixed("timeout", &0),
    ];
    parameters.extend(Setting::ALL.map(|setting| (setting.name(), Parameter::Cluster(setting))));
    parameters
}

/// Handles `CONFIG GET`.
pub async fn get_config(context: &mut ClientContext<'_>, call: Call<'_>) -> HandlerResult {
    let (mut name_values, mut settings, mut names) = (Vec::new(), Vec::new(), Vec::new());
    for (name, parameter) in list_parameters(context.server) {
        let is_match =
            |pattern: &&[u8]| matches_glob(&pattern.to_ascii_lowercase(), name.as_bytes());
        let Some(pattern) = call.iter().find(is_match) else { continue };
        // If `pattern` is the exact name, the reply keeps the client's letter case.
        let name = if pattern.is_keyword(name) { pattern } else { name.as_bytes() };
        match parameter {
            Parameter::Fixed(value) => name_values.push((name, value)),
            Parameter::Node(value, _) => name_values.push((name, value.load(Relaxed).to_string())),
            Parameter::Cluster(setting) => {
                settings.push(setting);
                names.push(name);
            }
        }
    }
    if !settings.is_empty()
        && let Reply::Config(values) =
            run_command(context.router_client, Command::ConfigGet(settings)).await?
    {
        name_values
            .extend(names.into_iter().zip(values.iter().map(|(_, value)| value.to_string())));
    }
    let out = context.output.begin_map(name_values.len());
    for (name, value) in name_values {
        out.write_bulk(name).write_bulk(value);
    }
    Ok(())
}

/// Handles `CONFIG SET`.
pub async fn set_config(context: &mut ClientContext<'_>, mut call: Call<'_>) -> HandlerResult {
    if !call.len().is_multiple_of(2) {
        return Err(error::build_syntax_error().into());
    }
    let (parameters, mut assignments) =
        (list_parameters(context.server), Vec::<(&[u8], _, _)>::new());
    while let (Some(name), Some(value)) = (call.next(), call.next()) {
        let message_prefix = "Unknown option or number of arguments for CONFIG SET - '";
        let matching_entry = parameters.iter().find(|(known_name, _)| name.is_keyword(known_name));
        let (known_name, parameter) = matching_entry
            .ok_or_else(|| error::build_error_with_client_text(message_prefix, name, "'"))?;
        if assignments.iter().any(|(previous_name, ..)| previous_name.is_keyword(known_name)) {
            return Err(build_set_error(name, "duplicate parameter").into());
        }
        assignments.push((name, parameter, value));
    }
    let (mut cluster_changes, mut node_changes) = (Vec::new(), Vec::new());
    for (name, parameter, text) in assignments {
        match parameter {
            // Test fixtures set the parameters they rely on, so setting the current value succeeds.
            Parameter::Fixed(fixed_value) if text.is_keyword(fixed_value) => {}
            Parameter::Fixed(_) => {
                return Err(build_set_error(name, "can't set immutable config").into());
            }
            Parameter::Node(cell, range) => {
                node_changes.push((cell, parse_value(name, text, range.clone())?))
            }
            Parameter::Cluster(setting) => {
                let (low, high) = setting.valid_range().into_inner();
                cluster_changes
                    .push((*setting, parse_value(name, text, low as i64..=high as i64)? as u64));
            }
        }
    }
    if !cluster_changes.is_empty() {
        run_command(context.router_client, Command::ConfigSet(cluster_changes)).await?;
    }
    node_changes.into_iter().for_each(|(cell, value)| cell.store(value, Relaxed));
    context.output.write_ok();
    Ok(())
}

/// Handles `CONFIG RESETSTAT`.
pub fn reset_stats(context: &mut ClientContext<'_>, _: Call<'_>) -> HandlerResult {
    context.server.stats.reset();
    context.output.write_ok();
    Ok(())
}

pub(crate) async fn run_command(client: &mut Client, command: Command) -> Result<Reply, Error> {
    let result = client.run_pipeline(vec![Request::Command(command)]).await.pop();
    Ok(result
        .ok_or_else(|| {
            CommandError::from_message("the router returned no result for this command")
        })??
        .reply)
}

fn parse_value(name: &[u8], text: &[u8], range: RangeInclusive<i64>) -> Result<i64, CommandError> {
    let value = if name.is_keyword(Setting::NodeMaxBytes.name()) {
        parse_memory_size(text)
            .ok_or_else(|| build_set_error(name, "argument must be a memory value"))?
    } else {
        parse_integer(text)
            .ok_or_else(|| build_set_error(name, "argument couldn't be parsed into an integer"))?
    };
    if !range.contains(&value) {
        let (low, high) = range.into_inner();
        return Err(build_set_error(
            name,
            &format!("argument must be between {low} and {high} inclusive"),
        ));
    }
    Ok(value)
}

/// Parses a memory size such as `4096` or `4kb`.
fn parse_memory_size(text: &[u8]) -> Option<i64> {
    let (number, unit) =
        text.split_at(text.iter().take_while(|byte| byte.is_ascii_digit()).count());
    let multiplier = match &unit.to_ascii_lowercase()[..] {
        b"" | b"b" => 1,
        b"k" => 1_000,
        b"m" => 1_000_000,
        b"g" => 1_000_000_000,
        b"kb" => 1 << 10,
        b"mb" => 1 << 20,
        b"gb" => 1 << 30,
        _ => return None,
    };
    parse_integer(number)?.checked_mul(multiplier)
}

fn build_set_error(name: &[u8], reason: &str) -> CommandError {
    let prefix = "CONFIG SET failed (possibly related to argument '";
    error::build_error_with_client_text(prefix, name, &format!("') - {reason}"))
}
