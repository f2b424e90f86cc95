//! `braid tail`: prints a stream's newest entries, and optionally follows it.

use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use braid_client::{Client, Entry, Event, Gap, RangeRequest, Start};
use braid_http::json::Id;
use clap::Args;
use tokio::io::Interest;
use tokio::net::unix::pipe;
use tokio_util::task::AbortOnDropHandle;

use super::ClientFlags;
use super::output::{self, EscapedBytes};

/// The default capacity of a pipe on Linux.
const OUTPUT_BUFFER_BYTES: usize = 64 << 10;

#[derive(Args)]
pub struct Options {
    /// The stream's name
    stream: String,

    /// Keep printing entries as they are added. The stream need not exist yet
    #[arg(short, long)]
    follow: bool,

    /// Start with the newest N entries, up to 10000
    #[arg(short = 'n', long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u32).range(..=10_000))]
    last: u32,

    /// Start after this ID instead. 0 selects the whole stream
    #[arg(long, value_name = "ID", conflicts_with = "last", value_parser = |id: &str| Id::try_from(id.to_owned()))]
    after: Option<Id>,

    #[command(flatten)]
    client_flags: ClientFlags,
}

pub async fn run_command(options: Options) -> Result<()> {
    let client = options.client_flags.connect().await?;
    let start =
        options.after.map_or(Start::Last(options.last), |Id(id)| Start::After(id.to_string()));
    let printer = &mut EntryPrinter {
        out: BufWriter::with_capacity(OUTPUT_BUFFER_BYTES, io::stdout()),
        is_json: options.client_flags.json,
        json_buffer: Vec::new(),
    };
    let printing = async {
        match options.follow {
            true => follow_stream(&client, &options, start, printer).await,
            false => print_existing_entries(&client, &options, start, printer).await,
        }
    };
    tokio::select! {
        result = printing => {
            result.with_context(|| format!("cannot read {}", EscapedBytes(options.stream.as_bytes())))
        }
        () = wait_for_broken_pipe() => Ok(()),
    }
}

async fn follow_stream(
    client: &Client,
    options: &Options,
    start: Start,
    printer: &mut EntryPrinter,
) -> Result<()> {
    let mut subscription = client.subscribe(&options.stream, start).await?;
    loop {
        match subscription.next().await? {
            Event::Entry(entry) => printer.print_entry(&entry)?,
            Event::Gap(Gap { after, through }) => output::print_warning(format_args!(
                "the entries after {after}, up to {through}, were trimmed before they were read"
            )),
        }
        if subscription.ready() == 0 {
            printer.out.flush()?;
        }
    }
}

/// Prints the entries up to the stream's current last ID, so it ends even if the stream is growing.
async fn print_existing_entries(
    client: &Client,
    options: &Options,
    start: Start,
    printer: &mut EntryPrinter,
) -> Result<()> {
    let stream = options.stream.clone();
    let after = match start {
        Start::After(id) => id,
        start => client.subscribe(&stream, start).await?.position().to_owned(),
    };
    let last_id = client.stream(&stream).await?.last_id;
    if last_id.is_empty() {
        return Ok(());
    }
    let before =
        Id::try_from(last_id)?.0.checked_next().map(|id| id.to_string()).unwrap_or_default();
    let request = RangeRequest { stream, before, count: 1000, ..RangeRequest::default() };
    // Spawned, so that the worker thread fetches the next page while this thread prints.
    let spawn_fetch = |after: String, remaining_count: usize| {
        (remaining_count > 0 && !after.is_empty()).then(|| {
            let (client, request) = (client.clone(), RangeRequest { after, ..request.clone() });
            AbortOnDropHandle::new(tokio::spawn(async move { client.range(request).await }))
        })
    };
    let mut remaining_count =
        if options.after.is_some() { usize::MAX } else { options.last as usize };
    let mut next_fetch = spawn_fetch(after, remaining_count);
    while let Some(fetch) = next_fetch {
        let mut page = fetch.await??;
        page.entries.truncate(remaining_count);
        remaining_count -= page.entries.len();
        next_fetch = spawn_fetch(page.next, remaining_count);
        page.entries.iter().try_for_each(|entry| printer.print_entry(entry))?;
    }
    Ok(printer.out.flush()?)
}

struct EntryPrinter {
    out: BufWriter<io::Stdout>,
    is_json: bool,
    /// Reused for each entry.
    json_buffer: Vec<u8>,
}

impl EntryPrinter {
    fn print_entry(&mut self, entry: &Entry) -> io::Result<()> {
        let Self { out, is_json, json_buffer } = self;
        if *is_json {
            let strings = entry.fields.iter().flat_map(|field| [&field.name[..], &field.value[..]]);
            json_buffer.clear();
            json_buffer.extend_from_slice(br#"{"id":"#);
            braid_json::write_bytes(json_buffer, entry.id.as_bytes());
            json_buffer.extend_from_slice(br#","fields":"#);
            braid_json::write_field_pairs(json_buffer, strings);
            json_buffer.push(b'}');
            return output::write_encoded_json_line(out, json_buffer);
        }
        write!(out, "{} ", EscapedBytes(entry.id.as_bytes()))?;
        for field in &entry.fields {
            write!(out, " {}={}", EscapedBytes(&field.name), EscapedBytes(&field.value))?;
        }
        writeln!(out)
    }
}

/// Resolves when standard output is a pipe whose reader has closed. An idle stream causes no
/// writes, so no write error would reveal that.
async fn wait_for_broken_pipe() {
    // The checked constructor would make the pipe non-blocking for its other writers too.
    let out = io::stdout().as_fd().try_clone_to_owned();
    match out.and_then(pipe::Sender::from_owned_fd_unchecked) {
        Ok(out) if out.ready(Interest::ERROR).await.is_ok() => {}
        // A regular file cannot be polled, and has no reader that could close it.
        _ => std::future::pending().await,
    }
}
