//! Accepts RESP connections, and starts a task for each.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use braid_pubsub::PubSub;
use braid_router::Router;
use braid_tls::{MaybeTlsStream, Port};
use futures_util::FutureExt;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::commands::table::COMMANDS;
use crate::connection::{ClientMemory, Connection, Socket};
use crate::server::clients::ClientRegistry;
use crate::server::slowlog::SlowLog;
use crate::server::stats::Stats;
use crate::server::{Options, Server};

/// An accept usually fails because file descriptors are exhausted, so an immediate retry fails too.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
const KEEPALIVE_IDLE_TIMEOUT: Duration = Duration::from_secs(300);
const MAX_CLIENTS_REPLY: &[u8] = b"-ERR max number of clients reached\r\n";
/// Sending `MAX_CLIENTS_REPLY` over TLS needs a handshake. Beyond this limit, sockets are closed.
const MAX_REJECTION_HANDSHAKES: usize = 64;

/// Serves Redis clients until `shutdown`. Each connection then replies to its current pipeline and
/// closes (immediately if it is idle or blocked), and this returns. Each connection holds one of
/// `connection_permits`, whose [`Options::max_connections`] permits all listeners share.
pub async fn serve_clients(
    listener: TcpListener,
    router: Router,
    pubsub: PubSub,
    options: Options,
    connection_permits: Arc<Semaphore>,
    shutdown: CancellationToken,
) {
    let memory = Arc::new(ClientMemory::new(&options.memory, pubsub.clone()));
    let acceptor = Arc::new(Acceptor {
        server: Arc::new(Server {
            router,
            pubsub,
            options,
            started_at: Instant::now(),
            clients: ClientRegistry::default(),
            stats: Stats::new(COMMANDS.iter().map(|spec| spec.name)),
            slowlog: SlowLog::default(),
        }),
        memory,
        connection_permits,
        rejection_permits: Arc::new(Semaphore::new(MAX_REJECTION_HANDSHAKES)),
        connections: TaskTracker::new(),
        shutdown,
    });
    while let Some(accepted) = acceptor.shutdown.run_until_cancelled(listener.accept()).await {
        match accepted {
            Ok((stream, address)) => {
                if let Err(error) = acceptor.admit_connection(stream, address) {
                    tracing::debug!(%error, client = %address, "connection setup failed");
                }
            }
            Err(error) => {
                tracing::warn!(%error, "failed to accept a Redis client; check `ulimit -n`");
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            }
        }
    }
    drop(listener);
    acceptor.server.clients.list_open().iter().for_each(|handle| handle.close());
    acceptor.connections.close();
    acceptor.connections.wait().await;
}

/// Applies the connection limit and the TLS handshake to accepted sockets.
struct Acceptor {
    server: Arc<Server>,
    memory: Arc<ClientMemory>,
    connection_permits: Arc<Semaphore>,
    rejection_permits: Arc<Semaphore>,
    connections: TaskTracker,
    shutdown: CancellationToken,
}

impl Acceptor {
    fn admit_connection(
        self: &Arc<Self>,
        stream: TcpStream,
        address: SocketAddr,
    ) -> io::Result<()> {
        let permit = self.connection_permits.clone().try_acquire_owned();
        self.server.stats.record_connection(permit.is_ok());
        stream.set_nodelay(true)?;
        // A blocked reader sends nothing, so only keepalive probes detect that its host is down.
        SockRef::from(&stream)
            .set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE_IDLE_TIMEOUT))?;
        match (self.server.options.tls.clone(), permit) {
            (None, Ok(permit)) => {
                self.spawn_connection(MaybeTlsStream::Plain(stream), address, permit)?
            }
            // The reply fits in a new socket's send buffer, so the write does not block.
            (None, Err(_)) => stream.into_std()?.write_all(MAX_CLIENTS_REPLY)?,
            (Some(tls), Ok(permit)) => {
                let acceptor = self.clone();
                self.connections.spawn(async move {
                    let handshake =
                        acceptor.shutdown.run_until_cancelled(tls.accept(Port::Resp, stream));
                    let Some(tls_stream) = handshake.await else { return };
                    if let Err(error) =
                        tls_stream.and_then(|it| acceptor.spawn_connection(it, address, permit))
                    {
                        tracing::debug!(%error, client = %address, "TLS connection setup failed");
                    }
                });
            }
            (Some(tls), Err(_)) => {
                let rejection_permit =
                    self.rejection_permits.clone().try_acquire_owned().map_err(io::Error::other)?;
                tokio::spawn(async move {
                    let (_permit, mut tls_stream) =
                        (rejection_permit, tls.accept(Port::Resp, stream).await?);
                    tls_stream.write_all(MAX_CLIENTS_REPLY).await?;
                    tls_stream.shutdown().await
                });
            }
        }
        Ok(())
    }

    fn spawn_connection(
        &self,
        stream: MaybeTlsStream,
        address: SocketAddr,
        permit: OwnedSemaphorePermit,
    ) -> io::Result<()> {
        let handle = self.server.clients.register(
            address,
            stream.as_tcp_stream().local_addr()?,
            stream.as_tcp_stream().as_raw_fd(),
        );
        // A TLS handshake may complete after shutdown has signaled the registered connections.
        if self.shutdown.is_cancelled() {
            handle.close();
        }
        let socket = Socket::new(stream, handle.clone(), self.memory.clone());
        let connection = Box::new(Connection::new(self.server.clone(), handle, socket));
        self.connections.spawn(connection.run().map(|()| drop(permit)));
        Ok(())
    }
}
