//! A loopback proxy between peers, which can block, delay or drop traffic in each direction.
//!
//! Each node dials each peer on a dedicated port, which identifies both ends. A blocked link
//! buffers bytes without closing the connection, and delivers them when it is unblocked.

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use braid_harness::Node;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

const CHUNK_BYTES: usize = 32 * 1024;
const MAX_CHUNKS_IN_FLIGHT: usize = 256;

/// The state of one direction of the link between two nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkState {
    Open,
    Blocked,
    Delayed(Duration),
    /// Bytes are dropped. A connection that dropped any is closed when this state ends.
    Lossy,
}

#[derive(Default)]
pub struct Proxy {
    links: BTreeMap<(u16, u16), watch::Sender<LinkState>>,
    listeners: JoinSet<io::Result<()>>,
    received_bytes: Arc<AtomicU64>,
}

impl Proxy {
    /// Starts a proxy and redirects the peer addresses of `nodes` to it. They must not be running.
    pub async fn start_for_nodes(nodes: &mut [Node]) -> Result<Self> {
        let mut proxy = Self::default();
        for node in nodes {
            for (&peer, address) in node.peers.iter_mut().filter(|(peer, _)| **peer != node.id) {
                *address = proxy.add_listener(node.id, peer, *address).await?;
            }
        }
        Ok(proxy)
    }

    /// Returns the proxy address at which `dialer` reaches `peer`, which listens on `address`.
    pub async fn add_listener(
        &mut self,
        dialer: u16,
        peer: u16,
        address: SocketAddr,
    ) -> Result<SocketAddr> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let proxy_address = listener.local_addr()?;
        let [forward_link, reverse_link] = [(dialer, peer), (peer, dialer)].map(|pair| {
            self.links
                .entry(pair)
                .or_insert_with(|| watch::Sender::new(LinkState::Open))
                .subscribe()
        });
        let received_bytes = self.received_bytes.clone();
        self.listeners.spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                let (socket, _) = listener.accept().await?;
                connections.spawn(relay_connection(
                    socket,
                    address,
                    forward_link.clone(),
                    reverse_link.clone(),
                    received_bytes.clone(),
                ));
                while connections.try_join_next().is_some() {}
            }
        });
        Ok(proxy_address)
    }

    /// The total number of bytes received, in both directions.
    pub fn received_bytes(&self) -> u64 {
        self.received_bytes.load(Relaxed)
    }

    /// Sets the state of each link for which `is_selected(from, to)` is true.
    pub fn set_link_state(&self, link_state: LinkState, is_selected: impl Fn(u16, u16) -> bool) {
        for (_, link) in self.links.iter().filter(|((from, to), _)| is_selected(*from, *to)) {
            link.send_replace(link_state);
        }
    }
}

async fn relay_connection(
    dialer: TcpStream,
    address: SocketAddr,
    mut forward_link: watch::Receiver<LinkState>,
    mut reverse_link: watch::Receiver<LinkState>,
    received_bytes: Arc<AtomicU64>,
) -> io::Result<()> {
    // A TCP handshake, even a refused one, needs both directions.
    for link_state in [&mut forward_link, &mut reverse_link] {
        let _ = link_state.wait_for(|link_state| *link_state != LinkState::Blocked).await;
    }
    let peer = TcpStream::connect(address).await?;
    dialer.set_nodelay(true)?;
    peer.set_nodelay(true)?;
    let ((from_dialer, to_dialer), (from_peer, to_peer)) = (dialer.into_split(), peer.into_split());
    tokio::try_join!(
        forward_bytes(from_dialer, to_peer, forward_link, &received_bytes),
        forward_bytes(from_peer, to_dialer, reverse_link, &received_bytes)
    )
    .map(drop)
}

/// Forwards `input` to `output`. EOF is sent as an empty chunk, so a blocked link delays it too.
async fn forward_bytes(
    mut input: OwnedReadHalf,
    mut output: OwnedWriteHalf,
    mut link_state: watch::Receiver<LinkState>,
    received_bytes: &AtomicU64,
) -> io::Result<()> {
    let (sender, mut chunks) = mpsc::channel(MAX_CHUNKS_IN_FLIGHT);
    let read_input = async move {
        let mut buffer = vec![0; CHUNK_BYTES];
        loop {
            let byte_count = input.read(&mut buffer).await.unwrap_or(0);
            received_bytes.fetch_add(byte_count as u64, Relaxed);
            if sender.send((Instant::now(), buffer[..byte_count].to_vec())).await.is_err()
                || byte_count == 0
            {
                return Ok(());
            }
        }
    };
    let write_output = async move {
        while let Some((received_at, chunk)) = chunks.recv().await {
            let current_state = *link_state
                .wait_for(|link_state| *link_state != LinkState::Blocked)
                .await
                .map_err(io::Error::other)?;
            match current_state {
                LinkState::Delayed(delay) => sleep_until(received_at + delay).await,
                LinkState::Lossy => {
                    let _ = link_state.wait_for(|link_state| *link_state != LinkState::Lossy).await;
                    return Err(io::ErrorKind::ConnectionReset.into());
                }
                LinkState::Open | LinkState::Blocked => {}
            }
            output.write_all(&chunk).await?;
        }
        Ok(())
    };
    tokio::try_join!(read_input, write_output).map(drop)
}
