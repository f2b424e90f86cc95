//! The subcommands that read and write streams through the gRPC API.

mod add;
mod json_lines;
mod listings;
mod output;
mod tail;

use std::io;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use braid_client::{Client, Code, Error, Tls};
use clap::{Args, Subcommand};

use super::credentials::Credentials;
use super::resp_flags;
use crate::server::settings;

const EXIT_CODES_HELP: &str = "\
Exit codes:
  0  Success
  1  Request rejected, or invalid input
  2  Usage error
  3  No node was available, and no further write was applied
  4  A write may or may not have been applied
  5  No such stream
  6  Invalid credentials, or insufficient permissions";

#[derive(Subcommand)]
pub enum Command {
    /// Add one entry to a stream, or many from JSON Lines on standard input
    #[command(after_help = EXIT_CODES_HELP)]
    Add(add::Options),
    /// Print a stream's newest entries, and with -f keep printing new ones
    #[command(after_help = EXIT_CODES_HELP)]
    Tail(tail::Options),
    /// List streams
    #[command(after_help = EXIT_CODES_HELP)]
    Streams(listings::StreamsOptions),
    /// List consumer groups, with their lag
    #[command(after_help = EXIT_CODES_HELP)]
    Groups(listings::GroupsOptions),
}

#[derive(Args)]
struct ClientFlags {
    /// Print one JSON object per line
    #[arg(long)]
    json: bool,

    /// The HTTP address of any node, or a comma-separated list of addresses for failover
    #[arg(long, env = "BRAID_HTTP", value_name = "ADDR", value_delimiter = ',', default_value = settings::DEFAULT_HTTP_ADDRESS)]
    http: Vec<String>,

    /// How many seconds to keep retrying after the current node has failed
    #[arg(long, env = "BRAID_RETRY_SECONDS", value_name = "N", default_value_t = 30)]
    retry_seconds: u64,

    #[command(flatten)]
    credentials: Credentials,
}

impl ClientFlags {
    async fn connect(&self) -> Result<Client> {
        let options = braid_client::Options {
            user: self.credentials.user.clone(),
            password: self.credentials.read_password()?,
            tls: self.credentials.read_ca_pem()?.map_or(Tls::Off, Tls::Authority),
            retry_timeout: Duration::from_secs(self.retry_seconds),
            ..Default::default()
        };
        let uses_tls = self.credentials.tls_ca_file.is_some();
        let addresses = self.http.iter().map(|host_port| match host_port.trim().parse() {
            Ok(address) if uses_tls => resp_flags::get_tls_server_name(host_port.trim(), address),
            _ => host_port.trim().to_owned(),
        });
        Client::connect(addresses, options)
            .await
            .context("cannot connect; check --http, and --tls-ca-file if the cluster uses TLS")
    }
}

/// Uses a worker thread, which keeps the connections alive while this thread blocks on a full pipe.
#[tokio::main(worker_threads = 1)]
pub async fn run_command(command: Command) -> Result<()> {
    let result = match command {
        Command::Add(options) => add::run_command(options).await,
        Command::Tail(options) => tail::run_command(options).await,
        Command::Streams(options) => listings::list_streams(options).await,
        Command::Groups(options) => listings::list_groups(options).await,
    };
    ignore_broken_pipe(result).map_err(|error| match error.downcast_ref() {
        Some(Error::Refused { code: Code::Unauthenticated, .. }) => {
            error.context("check --password-file and --user")
        }
        _ => error,
    })
}

/// Treats a broken pipe as success: a reader such as `head` closes it once it has read enough.
pub fn ignore_broken_pipe(result: Result<()>) -> Result<()> {
    match result {
        Err(error) if error.downcast_ref().is_some_and(is_broken_pipe) => Ok(()),
        result => result,
    }
}

fn is_broken_pipe(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::BrokenPipe
}

pub fn get_exit_code(error: &anyhow::Error) -> ExitCode {
    ExitCode::from(match error.downcast_ref() {
        _ if error.is::<add::FieldSyntaxError>() => 2,
        Some(Error::Unavailable(_)) => 3,
        Some(Error::Unknown(_)) => 4,
        Some(Error::Refused { code: Code::NotFound, .. }) => 5,
        Some(Error::Refused { code: Code::Unauthenticated | Code::PermissionDenied, .. }) => 6,
        _ => 1,
    })
}
