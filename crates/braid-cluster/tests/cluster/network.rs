//! Wraps the real network with test name resolution, network partitions and bandwidth limits.
//!
//! Nodes listen on a new port at every startup, so each restart also changes their address.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use braid_cluster::{AcceptHandler, Envelope, EnvelopeStream, Network};
use futures_util::future::{BoxFuture, OptionFuture, pending, ready};
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

/// Smaller envelopes, such as heartbeats, do not queue behind bulk data.
const MIN_QUEUED_BYTES: u64 = 4096;

#[derive(Default)]
pub struct NetworkState {
    pub addresses: Mutex<BTreeMap<String, String>>,
    /// Maps the original name of each moved node to the only name that now resolves to it.
    pub renamed: Mutex<BTreeMap<String, String>>,
    /// The nodes whose incoming and outgoing traffic is silently dropped.
    pub partitioned: Mutex<BTreeSet<String>>,
    inbound_links: Mutex<BTreeMap<String, InboundLink>>,
}

/// The inbound bandwidth state, shared by all of a node's connections.
#[derive(Default)]
struct InboundLink {
    received_bytes: u64,
    /// The bandwidth in bytes per second, and when the link is next idle.
    limit: Option<(u64, Instant)>,
}

impl NetworkState {
    /// Limits the inbound bandwidth of the node `name`, and resets its byte count.
    pub fn limit_bandwidth(&self, name: &str, bytes_per_second: u64) {
        let link =
            InboundLink { received_bytes: 0, limit: Some((bytes_per_second, Instant::now())) };
        self.inbound_links.lock().insert(name.to_owned(), link);
    }

    pub fn received_bytes(&self, name: &str) -> u64 {
        self.inbound_links.lock().get(name).map_or(0, |link| link.received_bytes)
    }

    /// Counts `bytes` for the node `name`. Returns their arrival time, or `None` if immediate.
    fn schedule_delivery(&self, name: &str, bytes: u64) -> Option<Instant> {
        let mut links = self.inbound_links.lock();
        let link = links.entry(name.to_owned()).or_default();
        link.received_bytes += bytes;
        let (rate, idle_at) = link.limit.as_mut().filter(|_| bytes >= MIN_QUEUED_BYTES)?;
        *idle_at = Instant::now().max(*idle_at) + Duration::from_micros(bytes * 1_000_000 / *rate);
        Some(*idle_at)
    }

    fn resolve_name(&self, name: &str) -> Option<String> {
        let (renamed, addresses) = (self.renamed.lock(), self.addresses.lock());
        let has_name = |original: &String| renamed.get(original).unwrap_or(original) == name;
        addresses
            .iter()
            .find(|(original, _)| has_name(original))
            .map(|(_, address)| address.clone())
    }
}

#[derive(Clone)]
pub struct TestNetwork {
    pub name: String,
    pub network_state: Arc<NetworkState>,
    pub inner: Arc<dyn Network>,
}

impl TestNetwork {
    fn receive_envelopes(&self, envelopes: EnvelopeStream) -> EnvelopeStream {
        let (name, network_state) = (self.name.clone(), self.network_state.clone());
        let deliver = move |envelope: Envelope| {
            let parts = envelope.frames.iter().flat_map(|frame| &frame.parts);
            let arrival =
                network_state.schedule_delivery(&name, parts.map(|it| it.len() as u64).sum());
            OptionFuture::from(arrival.map(sleep_until)).map(|_| envelope)
        };
        self.block_on_partition(envelopes).then(deliver).boxed()
    }

    fn block_on_partition(&self, envelopes: EnvelopeStream) -> EnvelopeStream {
        let (name, network_state) = (self.name.clone(), self.network_state.clone());
        let forward = move |envelope| match network_state.partitioned.lock().contains(&name) {
            true => pending().left_future(),
            false => ready(envelope).right_future(),
        };
        envelopes.then(forward).boxed()
    }
}

impl Network for TestNetwork {
    fn dial(
        &self,
        name: &str,
        outgoing: EnvelopeStream,
    ) -> BoxFuture<'static, io::Result<EnvelopeStream>> {
        let Some(address) = self.network_state.resolve_name(name) else {
            return ready(Err(io::Error::other("no such host"))).boxed();
        };
        let (network, dial_future) =
            (self.clone(), self.inner.dial(&address, self.block_on_partition(outgoing)));
        async move { Ok(network.receive_envelopes(dial_future.await?)) }.boxed()
    }

    fn listen(&self, accept: AcceptHandler) -> BoxFuture<'static, io::Error> {
        let network = self.clone();
        self.inner.listen(Arc::new(move |incoming| {
            network.block_on_partition(accept(network.receive_envelopes(incoming)))
        }))
    }
}
