//! Simulates the connections between nodes. As with TCP, a connection can delay packets or close,
//! but never drops or reorders them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use braid_cluster::{AcceptHandler, Envelope, EnvelopeStream};
use braid_protocol::NodeId;
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, stream};
use parking_lot::Mutex;
use rand::RngExt;
use rand::rngs::StdRng;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

/// One direction of a connection.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Pipe {
    connection_id: u64,
    from: NodeId,
    to: NodeId,
}

impl Pipe {
    fn to_reversed(self) -> Self {
        Self { from: self.to, to: self.from, ..self }
    }
}

enum Packet {
    Dial,
    Accepted,
    Data(Envelope),
    Close,
}

impl Packet {
    fn size_bytes(&self) -> u64 {
        let Self::Data(envelope) = self else { return 0 };
        envelope.frames.iter().flat_map(|frame| &frame.parts).map(|part| part.len() as u64).sum()
    }
}

type Inbox = UnboundedReceiver<Packet>;

/// The network faults that are currently injected.
#[derive(Default)]
pub struct NetworkFaults {
    /// Directed links, as (sender, receiver), whose packets are queued until the link is unblocked.
    pub blocked_links: BTreeSet<(NodeId, NodeId)>,
    /// The maximum delay of a packet to or from each node.
    pub max_delays_ms: BTreeMap<NodeId, u64>,
    /// The bandwidth of each connection to a node.
    pub ingress_bytes_per_ms: BTreeMap<NodeId, u64>,
}

pub struct Network {
    pub faults: NetworkFaults,
    /// Powered-off machines whose peers are not notified that their connections have closed.
    pub unreachable_nodes: BTreeSet<NodeId>,
    rng: StdRng,
    now_ms: u64,
    connection_count: u64,
    listeners: BTreeMap<NodeId, UnboundedSender<(Pipe, Inbox)>>,
    receivers: BTreeMap<Pipe, UnboundedSender<Packet>>,
    /// The queued packets of each pipe, with their delivery times in milliseconds.
    in_flight: BTreeMap<Pipe, VecDeque<(u64, Packet)>>,
}

impl Network {
    pub fn new(rng: StdRng) -> Self {
        Self {
            faults: NetworkFaults::default(),
            unreachable_nodes: BTreeSet::new(),
            rng,
            now_ms: 0,
            connection_count: 0,
            listeners: BTreeMap::new(),
            receivers: BTreeMap::new(),
            in_flight: BTreeMap::new(),
        }
    }

    fn send_packet(&mut self, pipe: Pipe, packet: Packet) {
        let delays = [pipe.from, pipe.to].map(|node| self.faults.max_delays_ms.get(&node).copied());
        let max_delay_ms = delays.into_iter().flatten().max().unwrap_or(2);
        let mut due_ms = self.now_ms + self.rng.random_range(max_delay_ms / 2..=max_delay_ms);
        let queue = self.in_flight.entry(pipe).or_default();
        if let Some(bytes_per_ms) = self.faults.ingress_bytes_per_ms.get(&pipe.to) {
            let previous_due_ms = queue.back().map_or(0, |(due_ms, _)| *due_ms);
            due_ms = due_ms.max(previous_due_ms) + packet.size_bytes() / bytes_per_ms;
        }
        queue.push_back((due_ms, packet));
    }

    /// Advances to `now_ms`, and delivers all packets that are due.
    pub fn advance_to(&mut self, now_ms: u64) {
        self.now_ms = now_ms;
        let mut due_packets = Vec::new();
        self.in_flight.retain(|&pipe, packets| {
            let is_blocked = self.faults.blocked_links.contains(&(pipe.from, pipe.to))
                || self.unreachable_nodes.contains(&pipe.from)
                || self.unreachable_nodes.contains(&pipe.to);
            while let Some((_, packet)) = packets.pop_front_if(|it| !is_blocked && it.0 <= now_ms) {
                due_packets.push((pipe, packet));
            }
            !packets.is_empty()
        });
        due_packets.into_iter().for_each(|(pipe, packet)| self.deliver_packet(pipe, packet));
    }

    fn deliver_packet(&mut self, pipe: Pipe, packet: Packet) {
        match packet {
            Packet::Dial => {
                let (sender, inbox) = unbounded_channel();
                let listener = self.listeners.get(&pipe.to);
                if listener.is_some_and(|it| it.send((pipe.to_reversed(), inbox)).is_ok()) {
                    self.receivers.insert(pipe, sender);
                    self.send_packet(pipe.to_reversed(), Packet::Accepted);
                } else {
                    self.send_packet(pipe.to_reversed(), Packet::Close);
                }
            }
            Packet::Close => drop(self.receivers.remove(&pipe)),
            packet => {
                if self.receivers.get(&pipe).is_some_and(|it| it.send(packet).is_err()) {
                    self.receivers.remove(&pipe);
                    self.send_packet(pipe.to_reversed(), Packet::Close);
                }
            }
        }
    }

    /// Closes all connections of `node` immediately, and discards their in-flight packets.
    pub fn reset_connections(&mut self, node: NodeId) {
        self.receivers.retain(|pipe, _| pipe.from != node && pipe.to != node);
        self.in_flight.retain(|pipe, _| pipe.from != node && pipe.to != node);
    }
}

pub fn format_address(node: NodeId) -> String {
    format!("node:{node}")
}

/// One node's network interface.
#[derive(Clone)]
pub struct Interface {
    pub node: NodeId,
    pub network: Arc<Mutex<Network>>,
}

/// The write end of a pipe. Dropping it closes the pipe, including when its process crashes.
struct PipeWriter(Arc<Mutex<Network>>, Pipe);

impl PipeWriter {
    async fn forward_envelopes(self, mut envelopes: EnvelopeStream) {
        while let Some(envelope) = envelopes.next().await {
            self.0.lock().send_packet(self.1, Packet::Data(envelope));
        }
    }
}

impl Drop for PipeWriter {
    fn drop(&mut self) {
        self.0.lock().send_packet(self.1, Packet::Close);
    }
}

fn into_envelope_stream(mut inbox: Inbox) -> EnvelopeStream {
    let extract_envelope = |packet| match packet {
        Some(Packet::Data(envelope)) => Some(envelope),
        _ => None,
    };
    stream::poll_fn(move |cx| inbox.poll_recv(cx).map(extract_envelope)).boxed()
}

impl braid_cluster::Network for Interface {
    fn dial(
        &self,
        to: &str,
        outgoing: EnvelopeStream,
    ) -> BoxFuture<'static, io::Result<EnvelopeStream>> {
        let to = to.strip_prefix("node:").and_then(|id| id.parse().ok()).map(NodeId);
        let Self { node: from, network } = self.clone();
        let dial = async move {
            let (sender, mut inbox) = unbounded_channel();
            let writer = {
                let (mut locked_network, to) =
                    (network.lock(), to.ok_or(io::ErrorKind::HostUnreachable)?);
                locked_network.connection_count += 1;
                let pipe = Pipe { connection_id: locked_network.connection_count, from, to };
                locked_network.receivers.insert(pipe.to_reversed(), sender);
                locked_network.send_packet(pipe, Packet::Dial);
                PipeWriter(network.clone(), pipe)
            };
            let first_packet = tokio::time::timeout(Duration::from_secs(2), inbox.recv()).await?;
            first_packet.ok_or(io::ErrorKind::ConnectionRefused)?;
            tokio::spawn(writer.forward_envelopes(outgoing));
            Ok(into_envelope_stream(inbox))
        };
        dial.boxed()
    }

    fn listen(&self, accept: AcceptHandler) -> BoxFuture<'static, io::Error> {
        let (listener, mut backlog) = unbounded_channel();
        let network = self.network.clone();
        network.lock().listeners.insert(self.node, listener);
        let listen = async move {
            while let Some((pipe, inbox)) = backlog.recv().await {
                tokio::spawn(
                    PipeWriter(network.clone(), pipe)
                        .forward_envelopes(accept(into_envelope_stream(inbox))),
                );
            }
            io::ErrorKind::AddrInUse.into()
        };
        listen.boxed()
    }
}
