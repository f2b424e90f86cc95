//! `braid serve`: runs one node. Validates settings and binds ports before it accesses any data.

pub(crate) mod config_file;
pub(crate) mod listen;
mod peers;
mod repair;
pub(crate) mod settings;
pub(crate) mod tls;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use braid_cluster::{Cluster, Config, FatalError, JoinConfig, Shards};
use braid_http::{Origin, Phase, TokenKey};
use braid_memory::MemoryBudget;
use braid_protocol::NodeId;
use braid_pubsub::PubSub;
use braid_router::{RequestTimeout, Router};
use braid_tls::Tls;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpListener;
use tokio::runtime::Builder;
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use self::settings::Settings;
use crate::text_file::read_optional_secret;
use crate::{logging, signals};

/// Together with [`DRAIN_TIMEOUT`], well below the 10 s after which Docker sends SIGKILL.
const LEADER_TRANSFER_TIMEOUT: Duration = Duration::from_secs(2);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
const DEFAULT_PEER_ADDRESS: &str = "127.0.0.1:6381";

/// File descriptors reserved for segments and peer connections, which clients cannot use.
const RESERVED_DESCRIPTOR_COUNT: usize = 512;

pub fn run_command(settings: &Settings) -> Result<()> {
    logging::init_subscriber(settings.log.clone(), settings.log_format);
    install_abort_hook();
    let default_thread_count = if settings.edge {
        settings::get_core_count()
    } else {
        settings::get_default_thread_count(1)
    };
    let mut runtime_builder = match settings.threads.map_or(default_thread_count, usize::from) {
        1 => Builder::new_current_thread(),
        thread_count => {
            let mut builder = Builder::new_multi_thread();
            builder.worker_threads(thread_count);
            builder
        }
    };
    let runtime = runtime_builder.enable_all().build().context("cannot start the runtime")?;
    let result = runtime.block_on(run_node(settings));
    // A DNS lookup or storage recovery may still be running. Both are safe to abandon.
    runtime.shutdown_background();
    result.or_else(repair::restart_if_repairable)
}

async fn run_node(settings: &Settings) -> Result<()> {
    let mut shutdown_signal = pin!(signals::listen_for_shutdown()?);
    let password = read_optional_secret("--password-file", settings.password_file.as_deref())?;
    let config = build_cluster_config(settings)?;
    let (router_options, tls) = (build_router_options(settings, &config)?, config.tls.clone());
    let mut web_options = build_web_options(settings, password.clone(), tls.clone())?;
    let memory = router_options.memory.clone();
    web_options.request_timeout = router_options.request_timeout;
    web_options.memory = memory.clone();
    let Listeners { resp, http, peer } = Listeners::bind(settings, &config)?;
    let tls_suffix = if tls.is_some() { ", with TLS" } else { "" };
    let login_throttle = web_options.login_throttle.clone();
    let mut resp_options =
        braid_resp::Options { password, tls, login_throttle, memory, ..Default::default() };
    let requested_limit =
        settings.max_connections.map_or(resp_options.max_connections, usize::from);
    resp_options.max_connections = requested_limit.min(raise_open_file_limit());
    if settings.max_connections.is_some() && resp_options.max_connections < requested_limit {
        warn!("the open-file limit allows only {} connections", resp_options.max_connections);
    }

    let addresses = format!("RESP on {}, HTTP on {}", resp.local_addr()?, http.local_addr()?);
    let (phase_sender, phase_receiver) = watch::channel(Phase::Starting);
    let connection_permits =
        Arc::new(Semaphore::new(resp_options.max_connections.min(Semaphore::MAX_PERMITS)));
    braid_http::install_metrics_recorder(
        connection_permits.clone(),
        braid_resp::read_resident_bytes,
    )
    .context("cannot record metrics")?;
    let drain_token = CancellationToken::new();
    let http_server = tokio::spawn(braid_http::serve_http(
        http,
        phase_receiver,
        web_options,
        connection_permits.clone(),
        drain_token.clone(),
        braid_grpc::build_service,
    ));
    let cluster = tokio::select! {
        cluster = Cluster::start(config, peer) => cluster?,
        () = &mut shutdown_signal => return Ok(()),
    };
    let name =
        if settings.edge { "edge".to_owned() } else { format!("node {}", cluster.local_node_id()) };
    let router = Router::start(cluster.clone(), router_options);
    let pubsub = PubSub::start(cluster.clone(), &resp_options.memory);
    let mut resp_server = tokio::spawn(braid_resp::serve_clients(
        resp,
        router.clone(),
        pubsub,
        resp_options,
        connection_permits,
        drain_token.clone(),
    ));
    phase_sender.send_replace(Phase::Serving(router));
    info!("{name} serves {addresses}{tls_suffix}");

    tokio::select! {
        () = shutdown_signal => {}
        cause = cluster.wait_for_fatal_error() => match cause {
            FatalError::Removed => info!("{cause}"),
            _ => return Err(cause).with_context(|| format!("{name} has stopped")),
        },
        result = &mut resp_server => bail!("the RESP listener has stopped: {result:?}"),
    }
    phase_sender.send_replace(Phase::Draining);
    if timeout(LEADER_TRANSFER_TIMEOUT, cluster.transfer_leadership()).await.is_err() {
        warn!(
            "leadership transfer timed out after {LEADER_TRANSFER_TIMEOUT:?}; an election follows"
        );
    }
    drain_token.cancel();
    if timeout(DRAIN_TIMEOUT, async { tokio::join!(resp_server, http_server) }).await.is_err() {
        warn!("drain timed out after {DRAIN_TIMEOUT:?}; closing connections with pending replies");
    }
    cluster.shutdown().await;
    Ok(())
}

fn build_cluster_config(settings: &Settings) -> Result<Config> {
    let is_initial_member = !settings.edge && settings.join.is_none();
    let node_id = settings
        .node_id
        .map_or(if is_initial_member { NodeId(1) } else { Config::EDGE_NODE_ID }, NodeId);
    let mut peers = match &settings.peers {
        Some(_) if settings.node_id.is_none() && !settings.edge => {
            bail!("--peers needs --node-id, to identify this node in the list")
        }
        Some(peers) => peers.0.clone(),
        None => BTreeMap::new(),
    };
    let candidates = [settings.advertise.as_ref(), peers.get(&node_id), settings.peer.as_ref()];
    let address = candidates
        .into_iter()
        .flatten()
        .next()
        .map_or(DEFAULT_PEER_ADDRESS, String::as_str)
        .to_owned();
    if is_initial_member && (peers.is_empty() || peers.contains_key(&node_id)) {
        peers.insert(node_id, address.clone());
    }
    let is_unreachable =
        address.parse::<SocketAddr>().is_ok_and(|it| it.ip().is_unspecified() || it.port() == 0);
    if settings.join.is_some() && !settings.edge && is_unreachable {
        bail!("peers cannot connect to {address}: set --advertise to a reachable address");
    }
    let mut config = Config::new(node_id, settings.data_dir.clone(), peers);
    config.join =
        settings.join.clone().map(|seed_address| JoinConfig { contact: seed_address, address });
    config.zone.clone_from(&settings.zone);
    config.secret =
        read_optional_secret("--cluster-secret-file", settings.cluster_secret_file.as_deref())?;
    config.is_edge = settings.edge;
    config.quota_bytes = settings.max_disk_mib.map(|mib| u64::from(mib) << 20);
    if let Some(timeout_ms) = settings.election_timeout_ms {
        config.election_timeout = Duration::from_millis(timeout_ms);
    }
    config.validate()?;
    let has_peers = !is_initial_member || config.peers.len() > 1;
    config.tls = settings.tls.get_files(has_peers)?.map(Tls::start).transpose()?;
    Ok(config)
}

fn build_router_options(settings: &Settings, config: &Config) -> Result<braid_router::Options> {
    let [max_age_ms, max_bytes] =
        [settings.max_age, settings.max_bytes].map(|limit| limit.filter(|&limit| limit > 0));
    let default_limits = braid_protocol::Limits { max_age_ms, max_bytes };
    let configured_timeout = settings.request_timeout_ms.map(Duration::from_millis);
    let request_timeout = RequestTimeout::new(configured_timeout, config.election_timeout)
        .context("cannot use --request-timeout-ms")?;
    Ok(braid_router::Options {
        default_partitions: settings.partitions,
        default_limits,
        request_timeout,
        memory: MemoryBudget::new(settings.memory_mib, settings.client_memory_mib),
    })
}

fn build_web_options(
    settings: &Settings,
    password: Option<String>,
    tls: Option<Tls>,
) -> Result<braid_http::Options> {
    let origins = settings.allow_origin.clone();
    if origins.contains(&Origin::Any) && password.is_none() {
        bail!("--allow-origin * allows requests from every site, so it requires --password-file");
    }
    let secret =
        read_optional_secret("--token-secret-file", settings.token_secret_file.as_deref())?;
    let token_key = secret.as_deref().map(TokenKey::new).transpose();
    let token_key = token_key.context("cannot use --token-secret-file")?;
    Ok(braid_http::Options { password, token_key, origins, tls, ..Default::default() })
}

struct Listeners {
    resp: TcpListener,
    http: TcpListener,
    peer: TcpListener,
}

impl Listeners {
    fn bind(settings: &Settings, config: &Config) -> Result<Self> {
        let peer = match (&settings.peer, config.peers.get(&config.node_id)) {
            (Some(flag_address), _) => flag_address,
            (None, Some(peer_list_address)) if !config.is_edge => peer_list_address,
            (None, None) if let Some(join) = config.join.as_ref().filter(|_| !config.is_edge) => {
                &join.address
            }
            // No peer connects to an edge, so use an ephemeral port and leave the default free.
            (None, _) => "127.0.0.1:0",
        };
        let missing_password_flag = settings.password_file.is_none().then_some("--password-file");
        let missing_secret_flag = config.secret.is_none().then_some("--cluster-secret-file");
        let resp = listen::resolve_address("--resp", &settings.resp, missing_password_flag)?;
        let http = listen::resolve_address("--http", &settings.http, missing_password_flag)?;
        let peer = listen::resolve_address("--peer", peer, missing_secret_flag)?;
        Ok(Self {
            resp: listen::bind_listener("--resp", resp)?,
            http: listen::bind_listener("--http", http)?,
            peer: listen::bind_listener("--peer", peer)?,
        })
    }
}

/// Raises the soft open-file limit to the hard limit. Returns how many descriptors clients may use.
fn raise_open_file_limit() -> usize {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // On failure, keep the current limit.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let descriptor_limit = getrlimit(Resource::Nofile)
        .current
        .and_then(|descriptor_limit| usize::try_from(descriptor_limit).ok());
    descriptor_limit.map_or(usize::MAX, |descriptor_limit| {
        descriptor_limit - RESERVED_DESCRIPTOR_COUNT.min(descriptor_limit / 2)
    })
}

/// Makes a panic abort the process in every build profile, instead of ending only its task.
fn install_abort_hook() {
    let previous_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic_info| {
        previous_hook(panic_info);
        std::process::abort();
    }));
}
