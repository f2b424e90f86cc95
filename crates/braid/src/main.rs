//! The `braid` binary: parses the command line and dispatches the subcommand.

mod cli;
mod escape;
mod logging;
mod server;
mod signals;
mod text_file;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run one node
    Serve(Box<server::settings::Settings>),
    /// Run a whole cluster on this machine, until Ctrl-C
    Local(cli::local::Options),
    #[command(flatten)]
    Data(cli::data::Command),
    /// Write streams, or every key, into an archive
    Export(cli::export::Options),
    /// Create keys from an archive, or copy streams from Redis
    Import(cli::import::Options),
    /// Exit with 0 if a node can serve every key, and otherwise print the reason
    Ready(cli::ready::Options),
    /// Show a cluster's status, drain or remove a node, or recover shards
    Cluster(cli::cluster::Options),
    /// Create files that contain a random password or cluster secret
    Secret(cli::secret::Options),
    /// Print a shell completion script
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    match run_cli() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            logging::log_fatal_error(&error);
            cli::data::get_exit_code(&error)
        }
    }
}

fn run_cli() -> Result<()> {
    let mut matches = Cli::command().get_matches();
    if let Some(serve_matches) = matches.subcommand_matches("serve")
        && let Some(merged_matches) =
            server::config_file::merge_config(Cli::command(), serve_matches)?
    {
        matches = merged_matches;
    }
    match Cli::from_arg_matches(&matches)?.command {
        Command::Serve(settings) => server::run_command(&settings),
        Command::Local(options) => cli::local::run_command(&options),
        Command::Data(command) => cli::data::run_command(command),
        Command::Export(options) => cli::export::run_command(options),
        Command::Import(options) => cli::import::run_command(options),
        Command::Ready(options) => cli::ready::run_command(&options),
        Command::Cluster(options) => cli::cluster::run_command(&options),
        Command::Secret(options) => cli::secret::run_command(&options),
        Command::Completions { shell } => cli::data::ignore_broken_pipe(print_completions(shell)),
    }
}

fn print_completions(shell: clap_complete::Shell) -> Result<()> {
    // Generate into a buffer, because the generator panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "braid", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
