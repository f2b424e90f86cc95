//! `braid add`: appends entries from the arguments or from JSON Lines on standard input.

use std::ffi::OsString;
use std::io::{self, BufWriter, IsTerminal, Stdout, Write};
use std::os::unix::ffi::OsStrExt;
use std::pin::pin;

use anyhow::{Context, Result, ensure};
use braid_client::{Error, Field, Producer, Receipt};
use clap::Args;
use futures_util::FutureExt;
use serde_json::json;
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use super::output::{self, EscapedBytes};
use super::{ClientFlags, is_broken_pipe, json_lines};

/// The maximum number of lines that have been sent but whose IDs have not been printed.
const MAX_IN_FLIGHT_LINES: usize = 8192;

#[derive(Args)]
pub struct Options {
    /// The stream's name. It is created if it does not exist
    stream: String,

    /// The entry's fields, as NAME=VALUE or as NAME VALUE. Without any, each line of standard input
    /// is an entry: {"item":"tea"}, or the output of `braid tail --json`
    #[arg(value_name = "FIELD", allow_negative_numbers = true)]
    fields: Vec<OsString>,

    /// Report each invalid line and add the others, instead of stopping at the first
    #[arg(long, conflicts_with = "fields")]
    keep_going: bool,

    /// Do not print the new entries' IDs
    #[arg(short, long)]
    quiet: bool,

    #[command(flatten)]
    client_flags: ClientFlags,
}

#[derive(Debug, thiserror::Error)]
#[error("write every field as NAME=VALUE, or every field as NAME VALUE")]
pub struct FieldSyntaxError;

/// A sent line's number and receipt, or the error that stopped the input.
type SendResult = Result<(u64, Receipt)>;

pub async fn run_command(options: Options) -> Result<()> {
    let fields = parse_fields(&options.fields)?;
    let producer = options.client_flags.connect().await?.producer(&options.stream);
    let out = (!options.quiet).then(|| BufWriter::new(io::stdout()));
    let mut printer = IdPrinter { out, is_json: options.client_flags.json };
    let add_result = match fields.is_empty() {
        true => add_lines(producer, options.keep_going, &mut printer).await,
        false => async { printer.print_id(&producer.send(fields).await?.await?) }.await,
    };
    let flush_result = printer.write_output(Write::flush);
    add_result
        .with_context(|| format!("cannot add to {}", EscapedBytes(options.stream.as_bytes())))
        .and(flush_result)
}

fn parse_fields(arguments: &[OsString]) -> Result<Vec<Field>, FieldSyntaxError> {
    let parse_assignment = |argument: &OsString| {
        let mut parts = argument.as_bytes().splitn(2, |&byte| byte == b'=');
        Some(Field::new(parts.next()?, parts.next()?))
    };
    let parse_pair = |pair: &[OsString]| match pair {
        [name, value] if parse_assignment(name).is_none() => {
            Some(Field::new(name.as_bytes(), value.as_bytes()))
        }
        _ => None,
    };
    let fields: Option<Vec<Field>> = arguments.iter().map(parse_assignment).collect();
    fields.or_else(|| arguments.chunks(2).map(parse_pair).collect()).ok_or(FieldSyntaxError)
}

async fn add_lines(producer: Producer, keep_going: bool, printer: &mut IdPrinter) -> Result<()> {
    if io::stdin().is_terminal() {
        output::print_warning("reading one JSON object per line, until Ctrl-D");
    }
    let (runtime, (sender, mut receiver)) = (Handle::current(), mpsc::channel(MAX_IN_FLIGHT_LINES));
    // The thread is detached, because a blocking read cannot be cancelled after a failure.
    std::thread::spawn(move || {
        runtime.block_on(async {
            if let Err(error) = send_lines(&producer, keep_going, &sender).await {
                let _ = sender.send(Err(error)).await;
            }
        });
    });
    while let Some(send_result) = printer.flush_and_await(receiver.recv()).await? {
        let (line_number, receipt) = send_result?;
        let id = printer.flush_and_await(receipt).await?.map_err(|error| {
            let remainder_status = match error {
                Error::Unknown(_) => "up to 1024 entries from that line on have an unknown outcome",
                _ => "no entry from that line on was added",
            };
            anyhow::Error::new(error).context(format!(
                "failed at line {line_number}; earlier lines were processed; {remainder_status}"
            ))
        })?;
        printer.print_id(&id)?;
    }
    Ok(())
}

async fn send_lines(
    producer: &Producer,
    keep_going: bool,
    sender: &mpsc::Sender<SendResult>,
) -> Result<()> {
    let mut invalid_count: u64 = 0;
    for line in json_lines::read_entries(io::stdin().lock()) {
        let (number, fields) = line.context("cannot read standard input")?;
        match async { anyhow::Ok(producer.send(fields?).await?) }.await {
            Ok(receipt) => sender.send(Ok((number, receipt))).await.map_err(|_| Error::Stopped)?,
            // An earlier line's receipt carries the cause.
            Err(error) if error.downcast_ref() == Some(&Error::Stopped) => return Ok(()),
            Err(error) if keep_going => {
                output::print_warning(format_args!("line {number}: {error}"));
                invalid_count += 1;
            }
            Err(error) => {
                return Err(error
                    .context(format!("stopped at line {number}; all earlier lines were added")));
            }
        }
    }
    ensure!(invalid_count == 0, "invalid lines skipped: {invalid_count}. The others were added");
    Ok(())
}

/// Prints the new IDs. If standard output is a closed pipe, the entries are still added.
struct IdPrinter {
    out: Option<BufWriter<Stdout>>,
    is_json: bool,
}

impl IdPrinter {
    fn print_id(&mut self, id: &str) -> Result<()> {
        match self.is_json {
            true => self.write_output(|out| output::write_json_line(out, &json!({ "id": id }))),
            false => self.write_output(|out| writeln!(out, "{}", EscapedBytes(id.as_bytes()))),
        }
    }

    /// Awaits `future`, flushing the buffered IDs first if it is not ready.
    async fn flush_and_await<T>(&mut self, future: impl Future<Output = T>) -> Result<T> {
        let mut future = pin!(future);
        if let Some(value) = future.as_mut().now_or_never() {
            return Ok(value);
        }
        self.write_output(Write::flush)?;
        Ok(future.await)
    }

    fn write_output(
        &mut self,
        write: impl FnOnce(&mut BufWriter<Stdout>) -> io::Result<()>,
    ) -> Result<()> {
        match self.out.as_mut().map_or(Ok(()), write) {
            Err(error) if is_broken_pipe(&error) => self.out = None,
            write_result => write_result.context("cannot print the IDs")?,
        }
        Ok(())
    }
}
