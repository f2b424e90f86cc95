//! `braid streams` and `braid groups`: list streams and consumer groups as tables or JSON Lines.

use std::io;

use anyhow::{Context, Result};
use braid_client::{Code, Error, Group, Stream};
use clap::Args;
use serde_json::json;

use super::ClientFlags;
use super::output::{self, EscapedBytes};

#[derive(Args)]
pub struct StreamsOptions {
    /// List only the streams that match this glob pattern, as in SCAN
    #[arg(default_value = "*")]
    pattern: String,

    #[command(flatten)]
    client_flags: ClientFlags,
}

#[derive(Args)]
pub struct GroupsOptions {
    /// The streams whose groups to list [default: every stream]
    #[arg(value_name = "STREAM")]
    streams: Vec<String>,

    #[command(flatten)]
    client_flags: ClientFlags,
}

pub async fn list_streams(StreamsOptions { pattern, client_flags }: StreamsOptions) -> Result<()> {
    let streams = client_flags.connect().await?.streams(&pattern).await?;
    if !client_flags.json {
        let headers = ["STREAM", "ENTRIES", "SIZE", "PARTITIONS", "GROUPS", "LAST ID"];
        return Ok(output::print_table(headers, streams.into_iter().map(format_stream_row))?);
    }
    for stream in streams {
        let [first_id, last_id] =
            [stream.first_id, stream.last_id].map(|id| Some(id).filter(|id| !id.is_empty()));
        let line = json!({
            "stream": stream.name,
            "entries": stream.length,
            "bytes": stream.bytes,
            "entries_added": stream.entries_added,
            "partitions": stream.partitions.len(),
            "groups": stream.groups,
            "first_id": first_id,
            "last_id": last_id,
        });
        output::write_json_line(&mut io::stdout(), &line)?;
    }
    Ok(())
}

pub async fn list_groups(
    GroupsOptions { streams: mut stream_names, client_flags }: GroupsOptions,
) -> Result<()> {
    let (client, is_all_streams) = (client_flags.connect().await?, stream_names.is_empty());
    if is_all_streams {
        let streams = client.streams("*").await?.into_iter();
        stream_names =
            streams.filter(|stream| stream.groups > 0).map(|stream| stream.name).collect();
    }
    let mut groups: Vec<(&str, Group)> = Vec::new();
    for name in &stream_names {
        let context = || format!("cannot list the groups of {}", EscapedBytes(name.as_bytes()));
        match client.groups(name).await {
            Err(Error::Refused { code: Code::NotFound, .. }) if is_all_streams => {
                output::print_warning(format_args!(
                    "{}: it was deleted or has a non-UTF-8 name",
                    context()
                ));
            }
            result => {
                groups.extend(result.with_context(context)?.into_iter().map(|it| (&name[..], it)))
            }
        }
    }
    if !client_flags.json {
        let headers = ["STREAM", "GROUP", "CONSUMERS", "PENDING", "LAG", "LAST DELIVERED"];
        return Ok(output::print_table(headers, groups.into_iter().map(format_group_row))?);
    }
    for (stream, group) in groups {
        let line = json!({
            "stream": stream,
            "group": group.name,
            "consumers": group.consumers,
            "pending": group.pending,
            "lag": group.lag,
            "lag_is_partial": group.lag_is_partial,
            "last_delivered_id": group.last_delivered_id,
        });
        output::write_json_line(&mut io::stdout(), &line)?;
    }
    Ok(())
}

fn format_stream_row(stream: Stream) -> [String; 6] {
    [
        EscapedBytes(stream.name.as_bytes()).to_string(),
        stream.length.to_string(),
        format_size(stream.bytes),
        stream.partitions.len().to_string(),
        stream.groups.to_string(),
        if stream.last_id.is_empty() {
            "-".into()
        } else {
            EscapedBytes(stream.last_id.as_bytes()).to_string()
        },
    ]
}

fn format_group_row((stream, group): (&str, Group)) -> [String; 6] {
    [
        EscapedBytes(stream.as_bytes()).to_string(),
        EscapedBytes(group.name.as_bytes()).to_string(),
        group.consumers.to_string(),
        group.pending.to_string(),
        format!("{}{}", if group.lag_is_partial { ">=" } else { "" }, group.lag),
        EscapedBytes(group.last_delivered_id.as_bytes()).to_string(),
    ]
}

fn format_size(bytes: u64) -> String {
    match (bytes.checked_ilog(1024).unwrap_or(0) as usize).min(4) {
        0 => format!("{bytes} B"),
        power => {
            let amount = bytes as f64 / 1024_f64.powi(power as i32);
            format!("{amount:.1} {}", ["KiB", "MiB", "GiB", "TiB"][power - 1])
        }
    }
}
