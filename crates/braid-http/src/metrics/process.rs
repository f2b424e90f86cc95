//! The global recorder, to which every crate reports, and the process-wide gauges.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, UNIX_EPOCH};
use std::{io, thread};

use metrics::gauge;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::sync::Semaphore;

const HISTOGRAM_BUCKETS_S: &[f64] = &[
    0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5,
    5.0, 10.0,
];
/// How often buffered histogram samples are drained, so that they stay bounded without scrapes.
const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(1);

static PROCESS_METRICS: OnceLock<ProcessMetrics> = OnceLock::new();

struct ProcessMetrics {
    recorder: PrometheusHandle,
    connection_permits: Arc<Semaphore>,
    max_connections: usize,
    read_resident_bytes: fn() -> Option<u64>,
}

/// Call once, before any metric is registered. `connection_permits` has one permit per client.
pub fn install_metrics_recorder(
    connection_permits: Arc<Semaphore>,
    read_resident_bytes: fn() -> Option<u64>,
) -> io::Result<()> {
    let builder = PrometheusBuilder::new().set_buckets(HISTOGRAM_BUCKETS_S);
    let recorder =
        builder.and_then(PrometheusBuilder::install_recorder).map_err(io::Error::other)?;
    let max_connections = connection_permits.available_permits();
    super::help::describe_metrics();
    gauge!("braid_connections_limit").set(max_connections as f64);
    gauge!("process_start_time_seconds").set(UNIX_EPOCH.elapsed().unwrap_or_default());
    let process = PROCESS_METRICS.get_or_init(|| ProcessMetrics {
        recorder,
        connection_permits,
        max_connections,
        read_resident_bytes,
    });
    let run_maintenance = || {
        loop {
            thread::sleep(MAINTENANCE_INTERVAL);
            process.recorder.run_upkeep();
        }
    };
    thread::Builder::new().name("metrics".into()).spawn(run_maintenance).map(drop)
}

pub(super) fn render_metrics() -> String {
    let Some(ProcessMetrics { recorder, connection_permits, max_connections, read_resident_bytes }) =
        PROCESS_METRICS.get()
    else {
        return String::new();
    };
    gauge!("braid_connections")
        .set(max_connections.saturating_sub(connection_permits.available_permits()) as f64);
    if let Some(bytes) = read_resident_bytes() {
        gauge!("process_resident_memory_bytes").set(bytes as f64);
    }
    recorder.render()
}
