//! Simulates one machine: a disk, a wall clock and, while it is powered on, a Braid process.
//!
//! Each process has its own tokio runtime with a paused clock. Dropping the runtime ends all of its
//! tasks at once, which simulates a crash. Not polling the runtime simulates a pause.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;
use braid_cluster::{Cluster, Config, Platform, WallClock};
use braid_protocol::NodeId;
use braid_router::Router;
use braid_storage::Storage;
use braid_storage::sim::SimDisk;
use futures_util::FutureExt;
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinHandle;
use tokio::time::{Instant, advance, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use crate::clients::Workload;
use crate::interceptor::Interceptor;
use crate::run_state::SharedState;

const EPOCH_MS: u64 = 1_800_000_000_000;
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Clock {
    pub state: SharedState,
    pub skew_ms: AtomicI64,
}

impl WallClock for Clock {
    fn unix_ms(&self) -> u64 {
        (EPOCH_MS + self.state.lock().now_ms()).saturating_add_signed(self.skew_ms.load(Relaxed))
    }
}

pub struct Machine {
    pub id: NodeId,
    pub disk: SimDisk,
    pub clock: Arc<Clock>,
    pub process: Option<Process>,
    /// When the supervisor restarts the process, if it exited on its own.
    pub restarts_at_ms: Option<u64>,
    /// Whether an injected disk failure may stop the current process.
    pub may_stop: bool,
    /// Whether the disk reserve is exhausted too, which may stop any process on this machine.
    pub is_reserve_exhausted: bool,
    /// Whether the data was ever damaged, wiped or rolled back.
    pub may_lose_data: bool,
    /// The ID of the disk whose older copy was restored.
    pub restored_disk_id: Option<u64>,
    pub is_being_removed: bool,
    /// Whether the process exited because the node is no longer a member.
    pub was_rejected_as_removed: bool,
}

impl Machine {
    pub fn new(id: NodeId, disk_seed: u64, state: SharedState, skew_ms: i64) -> Self {
        Self {
            id,
            disk: SimDisk::new(disk_seed),
            clock: Arc::new(Clock { state, skew_ms: skew_ms.into() }),
            process: None,
            restarts_at_ms: None,
            may_stop: false,
            is_reserve_exhausted: false,
            may_lose_data: false,
            restored_disk_id: None,
            is_being_removed: false,
            was_rejected_as_removed: false,
        }
    }

    pub fn cluster(&self) -> Option<&Arc<Cluster>> {
        Some(&self.process.as_ref()?.services.get()?.0)
    }

    pub fn router(&self) -> Option<Router> {
        Some(self.process.as_ref()?.services.get()?.1.clone())
    }

    pub fn read_disk_id(&self) -> Option<u64> {
        Storage::read_identity(&self.disk).map(|identity| identity.disk_id)
    }

    /// Whether the data directory is a restored copy that the node has not yet quarantined.
    pub fn is_rolled_back(&self) -> bool {
        self.restored_disk_id.is_some() && self.restored_disk_id == self.read_disk_id()
    }

    pub fn send_sigterm(&self) {
        self.clock.state.lock().log_message(&format!("sending SIGTERM to node {}", self.id));
        self.process.iter().for_each(|process| process.sigterm.cancel());
    }

    pub fn is_stopping(&self) -> bool {
        self.process.as_ref().is_some_and(|process| process.sigterm.is_cancelled())
    }

    /// Kills the process. Its unsynced writes stay in the page cache.
    pub fn kill_process(&mut self) {
        // Fail the disk first, so that no destructor can sync.
        self.disk.fail_after_operations(0);
        (self.process, self.restarts_at_ms, self.may_stop) = (None, None, false);
        self.disk.clear_failure();
        self.clock.state.lock().close_connections(self.id);
    }
}

type ServiceHandles = Arc<OnceLock<(Arc<Cluster>, Router)>>;

pub struct Process {
    pub is_paused: bool,
    /// Simulates SIGTERM when cancelled.
    sigterm: CancellationToken,
    services: ServiceHandles,
    main_task: JoinHandle<Result<()>>,
    /// The start time, on the runtime's clock and in simulation milliseconds.
    start_time: (Instant, u64),
    pub runtime: Runtime,
}

impl Process {
    pub fn start(
        config: Config,
        platform: Platform,
        workload: Workload,
        now_ms: u64,
    ) -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_time().start_paused(true).build()?;
        let (sigterm, services) = (CancellationToken::new(), Arc::default());
        let start_time = (runtime.block_on(async { Instant::now() }), now_ms);
        let main_future =
            run_node(config, platform, workload, Arc::clone(&services), sigterm.clone());
        let main_task = runtime.spawn(main_future);
        Ok(Self { is_paused: false, sigterm, services, main_task, start_time, runtime })
    }

    /// Runs from `from_ms` to `to_ms` in simulation time. Returns the exit result, if it exited.
    pub fn run_interval(&mut self, from_ms: u64, to_ms: u64) -> Option<Result<()>> {
        let to_instant =
            |ms: u64| self.start_time.0 + Duration::from_millis(ms - self.start_time.1);
        self.runtime.block_on(async {
            let paused_duration = to_instant(from_ms).saturating_duration_since(Instant::now());
            if !paused_duration.is_zero() {
                advance(paused_duration).await;
            }
            sleep_until(to_instant(to_ms)).await;
        });
        let result =
            self.main_task.is_finished().then(|| (&mut self.main_task).now_or_never())??;
        Some(result.unwrap_or_else(|panic| Err(panic.into())))
    }
}

/// The equivalent of `braid serve`, with workload clients instead of the front ends.
async fn run_node(
    config: Config,
    platform: Platform,
    workload: Workload,
    services: ServiceHandles,
    sigterm: CancellationToken,
) -> Result<()> {
    let node = config.node_id;
    let startup = sigterm.run_until_cancelled(Cluster::start_on_platform(config, platform));
    let Some(cluster) = startup.await.transpose()? else { return Ok(()) };
    let interceptor = Interceptor { node, cluster: cluster.clone(), state: workload.state.clone() };
    let router = Router::start(Arc::new(interceptor), braid_router::Options::default());
    services.get_or_init(|| (cluster.clone(), router.clone()));
    let drain_signal = workload.stop_signal.child_token();
    let clients = workload.spawn_clients(node, &router, &drain_signal);
    if let Some(cause) = sigterm.run_until_cancelled(cluster.wait_for_fatal_error()).await {
        return Err(cause.into());
    }
    cluster.transfer_leadership().await;
    drain_signal.cancel();
    let _ = timeout(DRAIN_TIMEOUT, clients.join_all()).await;
    cluster.shutdown().await;
    Ok(())
}
