//! Establishes links, runs them, and reconnects them after a failure.
//!
//! Between two storage nodes, the lower ID dials the data channel and the higher ID dials the
//! control channel, so each verifies the other's address. An edge dials both.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use braid_protocol::NodeId;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use rand::RngExt;
use tokio::task::unconstrained;
use tokio::time::{Instant, sleep, timeout};

use super::framing::{Inbox, Kind, Sender};
use super::handshake::{DialError, Hello, check_compatibility, run_handshake};
use super::status::StatusBroadcast;
use super::{
    ChannelKind, Connection, EnvelopeStream, Link, MessageParts, NodeIdentity, Peers, ReplySender,
    decode_header,
};
use crate::config::TICKS_PER_TIMEOUT;
use crate::encoding::encode_value;

const MIN_REDIAL_DELAY: Duration = Duration::from_millis(5);
pub(crate) const MAX_REDIAL_DELAY: Duration = Duration::from_millis(500);
/// A data channel may stall on a congested network, so its ticks are longer by this factor.
const DATA_TICK_FACTOR: u32 = 6;
const BROADCAST_INTERVAL_TICKS: u32 = 2;
/// The limit on requests in progress per link. Further requests get an empty reply.
const MAX_CONCURRENT_REQUESTS: usize = 16 << 10;

/// Handles the requests and connections that a node receives from its peers.
pub(crate) trait PeerService: Send + Sync + 'static {
    /// Called in the order in which requests were sent. The returned future is polled once
    /// immediately, in the same order, and then until it completes or the link closes.
    fn handle_request(
        self: Arc<Self>,
        parts: MessageParts,
        reply: ReplySender,
    ) -> Option<BoxFuture<'static, ()>>;

    fn handle_snapshot(self: Arc<Self>, connection: Connection) -> BoxFuture<'static, ()>;

    fn handle_join(self: Arc<Self>, connection: Connection) -> BoxFuture<'static, ()>;
}

impl Peers {
    /// Sets the address of `node`. For a new peer, returns the tasks that maintain its links.
    pub fn add_peer(
        self: &Arc<Self>,
        node: NodeId,
        address: &str,
        service: &Arc<dyn PeerService>,
    ) -> Vec<BoxFuture<'static, ()>> {
        if self.is_local(node) || self.is_removed(node) {
            return Vec::new();
        }
        let mut table = self.table.write();
        let is_new = !table.contains_key(&node);
        let listed = self.listed_addresses.get(&node).map(String::as_str);
        table.entry(node).or_default().set_address(listed, address);
        let dialed_channel =
            if self.identity.node < node { ChannelKind::Data } else { ChannelKind::Control };
        let channels = [ChannelKind::Control, ChannelKind::Data].into_iter();
        let channels = channels
            .filter(|&channel| is_new && (self.identity.is_edge || channel == dialed_channel));
        channels
            .map(|channel| self.clone().maintain_link(node, channel, service.clone()).boxed())
            .collect()
    }

    /// Returns the outgoing stream for a new incoming connection, and the task that serves it.
    pub fn accept_connection(
        self: Arc<Self>,
        incoming: EnvelopeStream,
        service: Arc<dyn PeerService>,
    ) -> (EnvelopeStream, impl Future<Output = ()>) {
        let (sender, outgoing) = Sender::new();
        let serve_task = async move {
            let mut connection = Connection::new(sender, incoming);
            let handshake_result = match self.handshake_permits.try_acquire() {
                Ok(_permit) => self.authenticate_connection(&mut connection, None).await,
                Err(_) => return,
            };
            match handshake_result {
                Ok(Hello { dial_target: Some((_, ChannelKind::Snapshot)), .. }) => {
                    service.handle_snapshot(connection).await;
                }
                Ok(Hello { dial_target: Some((_, ChannelKind::Join)), .. }) => {
                    service.handle_join(connection).await
                }
                Ok(Hello { dial_target: Some((_, channel)), identity, .. }) => {
                    self.run_link(connection, identity, channel, &service).await;
                }
                // The dialer detects the same failure, and logs it.
                Ok(_) | Err(_) => {}
            }
        };
        (outgoing, serve_task)
    }

    pub async fn dial_node(
        &self,
        node: NodeId,
        channel: ChannelKind,
    ) -> Result<(Connection, NodeIdentity), DialError> {
        self.connect_to_address(
            &self.get_dial_address(node).ok_or(DialError::NoResponse)?,
            node,
            channel,
        )
        .await
    }

    pub async fn dial_join_contact(&self, address: &str) -> Result<Connection, DialError> {
        Ok(self.connect_to_address(address, NodeId::default(), ChannelKind::Join).await?.0)
    }

    pub async fn connect_to_address(
        &self,
        address: &str,
        node: NodeId,
        channel: ChannelKind,
    ) -> Result<(Connection, NodeIdentity), DialError> {
        let (sender, outgoing) = Sender::new();
        let incoming = self.network.dial(address, outgoing).await?;
        let mut connection = Connection::new(sender, incoming);
        let hello = self.authenticate_connection(&mut connection, Some((node, channel))).await?;
        Ok((connection, hello.identity))
    }

    async fn authenticate_connection(
        &self,
        connection: &mut Connection,
        dial_target: Option<(NodeId, ChannelKind)>,
    ) -> Result<Hello, DialError> {
        let create_hello = |peer: NodeId| {
            let cluster = self.cluster.lock().clone();
            Hello {
                identity: self.identity.clone(),
                cluster_version: cluster.as_ref().map(|_| self.cluster_version()),
                cluster,
                dial_target,
                observed_progress: self
                    .history
                    .iter()
                    .flat_map(|history| history.get_peer_progress(peer))
                    .collect(),
            }
        };
        let (challenge, target_node) =
            (self.random.lock().random(), dial_target.map(|(node, _)| node));
        let (local, remote) = run_handshake(
            connection,
            &self.secret,
            &self.supported_versions,
            challenge,
            target_node,
            create_hello,
        )
        .await?;
        if self.foreign_peers.record_peer(&local, &remote) {
            self.changed.send_replace(());
        }
        check_compatibility(&local, &remote)?;
        let history = self.history.as_ref();
        if !history
            .is_none_or(|it| it.verify_progress(remote.identity.node, &remote.observed_progress))
        {
            return Err(DialError::RolledBack);
        }
        connection.mark_authenticated();
        Ok(remote)
    }

    async fn maintain_link(
        self: Arc<Self>,
        node: NodeId,
        channel: ChannelKind,
        service: Arc<dyn PeerService>,
    ) {
        let Some(redial) = self.table.read().get(&node).map(|peer| peer.redial_notify.clone())
        else {
            return;
        };
        let mut delay = MIN_REDIAL_DELAY;
        while let Some(address) = self.get_dial_address(node).filter(|_| !self.is_removed(node)) {
            // An incoming connection shows that the peer is up again, which ends the backoff.
            let (peer_connected, started_at) = (redial.notified(), Instant::now());
            match self.connect_to_address(&address, node, channel).await {
                Ok((connection, identity)) => {
                    self.record_dial_success(node, &address);
                    self.run_link(connection, identity, channel, &service).await;
                    let was_stable = started_at.elapsed() > self.tick_interval;
                    delay =
                        if was_stable { MIN_REDIAL_DELAY } else { MAX_REDIAL_DELAY.min(delay * 2) };
                    sleep(delay).await;
                }
                Err(error) => {
                    if self.record_dial_failure(node, &address, error) {
                        continue;
                    }
                    delay = MAX_REDIAL_DELAY.min(delay * 2);
                    let _ = timeout(delay, peer_connected).await;
                }
            }
        }
    }

    async fn run_link(
        &self,
        connection: Connection,
        peer: NodeIdentity,
        channel: ChannelKind,
        service: &Arc<dyn PeerService>,
    ) {
        let Connection { sender, inbox } = connection;
        let version = peer.max_version.min(self.identity.max_version);
        let link = Link::new(peer, version, sender.0.clone());
        let _link_guard = LinkGuard::new(self, channel, &link);
        let has_received = inbox.has_received.clone();
        tokio::select! {
            biased;
            () = link.wait_until_closed() => {}
            () = self.receive_messages(inbox, &link, service) => {}
            () = self.run_keepalive(&link, channel, &has_received) => {}
        }
    }

    async fn receive_messages(
        &self,
        mut inbox: Inbox,
        link: &Arc<Link>,
        service: &Arc<dyn PeerService>,
    ) {
        let mut active_requests = FuturesUnordered::new();
        loop {
            let message = tokio::select! {
                biased;
                Some(()) = active_requests.next() => continue,
                message = inbox.next() => message,
            };
            let Some(message) = message else { return };
            match message.kind {
                Kind::Reply => link.complete_call(message.call_id, message.parts),
                Kind::Request => {
                    let reply = ReplySender::new(link, message.call_id);
                    // Unconstrained, or tokio's cooperative budget could reorder requests.
                    if active_requests.len() < MAX_CONCURRENT_REQUESTS
                        && let Some(mut handler) =
                            service.clone().handle_request(message.parts, reply)
                        && unconstrained(&mut handler).now_or_never().is_none()
                    {
                        active_requests.push(handler);
                    }
                }
                Kind::Notice => match decode_header::<StatusBroadcast>(&message.parts) {
                    Some(broadcast) if !self.is_same_cluster(&broadcast) => return,
                    Some(broadcast) if !link.peer.is_edge => self.record_broadcast(link, broadcast),
                    _ => {}
                },
            }
        }
    }

    /// The handshake cannot check this if either side had no catalog at that time.
    fn is_same_cluster(&self, broadcast: &StatusBroadcast) -> bool {
        let versions =
            self.local_status.borrow().catalog_version.zip(broadcast.status.catalog_version);
        versions.is_none_or(|((local_cluster_id, _), (remote_cluster_id, _))| {
            local_cluster_id == remote_cluster_id
        })
    }

    /// Sends status broadcasts, and returns after `TICKS_PER_TIMEOUT` ticks without input, or
    /// once the peer is too old for the cluster version.
    async fn run_keepalive(&self, link: &Link, channel: ChannelKind, has_received: &AtomicBool) {
        let is_control = channel == ChannelKind::Control;
        let mut ticker = self
            .clock
            .create_ticker(self.tick_interval * if is_control { 1 } else { DATA_TICK_FACTOR });
        let mut status_watch = self.local_status.subscribe();
        let (mut idle_ticks, mut ticks_since_broadcast) = (0, 0);
        while idle_ticks < TICKS_PER_TIMEOUT && self.cluster_version() <= link.version {
            if ticks_since_broadcast == 0 {
                let broadcast = is_control.then(|| {
                    let status = status_watch.borrow_and_update().clone();
                    let progress =
                        self.history.as_ref().map(|history| history.get_local_progress());
                    encode_value(&StatusBroadcast {
                        status,
                        wall_ms: self.clock.now().wall_ms,
                        progress,
                    })
                });
                if !link.outbox.push(Kind::Notice, 0, broadcast.into_iter().collect()) {
                    return;
                }
            }
            tokio::select! {
                biased;
                _ = ticker.tick() => {
                    ticks_since_broadcast = (ticks_since_broadcast + 1) % BROADCAST_INTERVAL_TICKS;
                    let was_active = has_received.swap(false, Ordering::Relaxed);
                    idle_ticks = if was_active { 0 } else { idle_ticks + 1 };
                }
                _ = status_watch.changed(), if is_control => ticks_since_broadcast = 0,
            }
        }
    }
}

/// Registers a link in the peer table, and unregisters and closes it on drop.
struct LinkGuard<'a> {
    peers: &'a Peers,
    channel: ChannelKind,
    link: &'a Arc<Link>,
}

impl<'a> LinkGuard<'a> {
    fn new(peers: &'a Peers, channel: ChannelKind, link: &'a Arc<Link>) -> Self {
        if link.peer.is_edge {
            peers.update_edge_link_count(link.peer.max_version, 1);
        } else {
            peers.add_fallback_address(link.peer.node, &link.peer.address);
            peers.attach_link(channel, link);
        }
        Self { peers, channel, link }
    }
}

impl Drop for LinkGuard<'_> {
    fn drop(&mut self) {
        if self.link.peer.is_edge {
            self.peers.update_edge_link_count(self.link.peer.max_version, -1);
        } else {
            self.peers.detach_link(self.channel, self.link);
        }
        self.link.close();
    }
}
