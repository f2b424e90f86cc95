//! Defines the settings of `braid serve` once, as flags, environment variables and TOML keys.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use braid_memory::MemoryBudget;
use braid_protocol::MAX_PARTITIONS;
use clap::builder::BoolishValueParser;
use clap::{ArgAction, Args, value_parser};
use tracing_subscriber::filter::Targets;

use super::peers::Peers;
use super::tls::TlsFlags;
use crate::logging;

pub const DEFAULT_RESP_ADDRESS: &str = "127.0.0.1:6379";
pub const DEFAULT_HTTP_ADDRESS: &str = "127.0.0.1:6380";
const MAX_THREADS: i64 = 1024;
/// Bounds `--max-age` and `--max-bytes`, which `BRAID.STREAM` returns as signed integers.
const MAX_RETENTION_LIMIT: u64 = i64::MAX as u64;

#[derive(Args)]
#[command(
    after_help = "A flag overrides its environment variable, which overrides the --config file."
)]
pub struct Settings {
    /// The node's data directory
    #[arg(long, env = "BRAID_DATA_DIR", value_name = "DIR", default_value = "./braid-data")]
    pub data_dir: PathBuf,

    /// The listen address for Redis clients
    #[arg(long, env = "BRAID_RESP", value_name = "ADDR", default_value = DEFAULT_RESP_ADDRESS)]
    pub resp: String,

    /// The listen address for HTTP and gRPC clients
    #[arg(long, env = "BRAID_HTTP", value_name = "ADDR", default_value = DEFAULT_HTTP_ADDRESS)]
    pub http: String,

    /// The listen address for peers [default: this node's entry in --peers, or 127.0.0.1:6381]
    #[arg(long, env = "BRAID_PEER", value_name = "ADDR")]
    pub peer: Option<String>,

    /// This node's ID in --peers [default with --join: the next unused ID]
    #[arg(long, env = "BRAID_NODE_ID", value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub node_id: Option<u32>,

    /// The cluster's initial members, including this node [default: only this node]
    #[arg(long, env = "BRAID_PEERS", value_name = "1=ADDR,2=ADDR,...")]
    pub peers: Option<Peers>,

    /// Join a running cluster through the node with this peer address
    #[arg(long, env = "BRAID_JOIN", value_name = "PEER_ADDR")]
    pub join: Option<String>,

    /// The address at which peers connect to this node [default: its entry in --peers, or --peer]
    #[arg(long, env = "BRAID_ADVERTISE", value_name = "ADDR")]
    pub advertise: Option<String>,

    /// This node's rack or data centre. A shard's replicas are placed in different zones
    #[arg(long, env = "BRAID_ZONE", value_name = "NAME")]
    pub zone: Option<String>,

    /// Serve clients for the cluster in --peers or --join, without storing data
    #[arg(
        long,
        env = "BRAID_EDGE",
        value_name = "BOOL",
        action = ArgAction::Set,
        value_parser = BoolishValueParser::new(),
        num_args = 0..=1,
        require_equals = true,
        default_value = "false",
        default_missing_value = "true",
        hide_possible_values = true
    )]
    pub edge: bool,

    /// Spread every new stream over N partitions [default: one per storage node]
    #[arg(long, env = "BRAID_PARTITIONS", value_name = "N", value_parser = build_partition_count_parser())]
    pub partitions: Option<u16>,

    /// The MAX-AGE of every new stream, in milliseconds [default: 0, which is no limit]
    #[arg(long, env = "BRAID_MAX_AGE", value_name = "MS", value_parser = value_parser!(u64).range(..=MAX_RETENTION_LIMIT))]
    pub max_age: Option<u64>,

    /// The MAX-BYTES of every new stream [default: 0, which is no limit]
    #[arg(long, env = "BRAID_MAX_BYTES", value_name = "N", value_parser = value_parser!(u64).range(..=MAX_RETENTION_LIMIT))]
    pub max_bytes: Option<u64>,

    /// A file with the client password. Required if --resp or --http is not a loopback address
    #[arg(long, env = "BRAID_PASSWORD_FILE", value_name = "FILE")]
    pub password_file: Option<PathBuf>,

    /// A file with the secret that all nodes share. Required if --peer is not a loopback address
    #[arg(long, env = "BRAID_CLUSTER_SECRET_FILE", value_name = "FILE")]
    pub cluster_secret_file: Option<PathBuf>,

    /// A file with the secret that signs read-only tokens for browsers
    #[arg(long, env = "BRAID_TOKEN_SECRET_FILE", value_name = "FILE")]
    pub token_secret_file: Option<PathBuf>,

    #[command(flatten)]
    pub tls: TlsFlags,

    /// The origins allowed to send cross-origin HTTP requests, or * for all [default: none]
    #[arg(long, env = "BRAID_ALLOW_ORIGIN", value_name = "ORIGIN,...", value_delimiter = ',')]
    pub allow_origin: Vec<braid_http::Origin>,

    /// The number of threads for clients and peers [default: half of the cores, or all on an edge]
    #[arg(long, env = "BRAID_THREADS", value_name = "N", value_parser = value_parser!(u16).range(1..=MAX_THREADS))]
    pub threads: Option<u16>,

    /// The maximum number of concurrent client connections, over RESP and HTTP combined
    #[arg(long, env = "BRAID_MAX_CONNECTIONS", value_name = "N")]
    pub max_connections: Option<NonZeroUsize>,

    /// The memory budget for requests, replies, feeds and published messages
    #[arg(long, env = "BRAID_MEMORY_MIB", value_name = "MIB", default_value_t = MemoryBudget::DEFAULT_MIB)]
    #[arg(value_parser = value_parser!(u32).range(i64::from(MemoryBudget::MIN_MIB)..))]
    pub memory_mib: u32,

    /// Memory for Redis clients' input, transactions and unsent replies [default: 40% of the budget]
    #[arg(long, env = "BRAID_CLIENT_MEMORY_MIB", value_name = "MIB", value_parser = value_parser!(u32).range(8..))]
    pub client_memory_mib: Option<u32>,

    /// How long followers wait for a leader's heartbeat before they start an election. Use the same
    /// value on all nodes [default: 500]
    #[arg(long, env = "BRAID_ELECTION_TIMEOUT_MS", value_name = "MS")]
    pub election_timeout_ms: Option<u64>,

    /// How long a request may wait before it fails. Keep it below the clients' read timeout
    /// [default: 4000, or 4 election timeouts if that is longer]
    #[arg(long, env = "BRAID_REQUEST_TIMEOUT_MS", value_name = "MS")]
    pub request_timeout_ms: Option<u64>,

    /// Treat the data directory as full near this size, regardless of the free disk space
    #[arg(long, env = "BRAID_MAX_DISK_MIB", value_name = "MIB", value_parser = value_parser!(u32).range(16..))]
    pub max_disk_mib: Option<u32>,

    /// The log filter: a level, and TARGET=LEVEL overrides
    #[arg(
        long,
        env = "BRAID_LOG",
        value_name = "FILTER",
        default_value = "warn,braid=info",
        value_parser = logging::parse_filter
    )]
    pub log: Targets,

    /// The format of each log line
    #[arg(long, env = "BRAID_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    pub log_format: logging::Format,

    /// A TOML file whose keys are these flags, without the leading dashes
    #[arg(long, env = "BRAID_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
}

pub fn build_partition_count_parser() -> clap::builder::RangedI64ValueParser<u16> {
    value_parser!(u16).range(1..=i64::from(MAX_PARTITIONS))
}

/// Returns the default thread count of each node, when `node_count` nodes share this machine. Half
/// of the cores are reserved for the threads that write, sync and apply the log.
pub fn get_default_thread_count(node_count: u16) -> usize {
    (get_core_count() / 2 / usize::from(node_count)).max(1)
}

pub fn get_core_count() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
