//! Resolves a peer's address, and races TCP connections to the results (happy eyeballs, RFC 8305).

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;

/// The system resolver waits 5 s for each unresponsive name server, in each search domain.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(30);
/// Applies to each resolved address separately.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// The next address is tried after this delay, or as soon as an attempt fails.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

/// Resolves `host:port` to socket addresses, in order of preference.
pub type Resolver =
    Arc<dyn Fn(String) -> BoxFuture<'static, io::Result<Vec<SocketAddr>>> + Send + Sync>;

pub(crate) fn create_system_resolver() -> Resolver {
    Arc::new(|address| async move { Ok(lookup_host(address).await?.collect()) }.boxed())
}

/// Returns the first connection that succeeds, or the error of the last attempt to fail.
pub(super) async fn connect_tcp(resolver: &Resolver, address: &str) -> io::Result<TcpStream> {
    let resolution = timeout(RESOLVE_TIMEOUT, resolver(address.to_owned()));
    let resolved = resolution.await.map_err(|_| {
        let message = format!("name resolution timed out after {RESOLVE_TIMEOUT:?}");
        io::Error::new(ErrorKind::TimedOut, message)
    })??;
    let mut remaining = interleave_families(resolved).into_iter();
    let mut attempts = FuturesUnordered::new();
    let mut last_error = io::Error::new(ErrorKind::NotFound, "the host name has no IP address");
    loop {
        attempts.extend(remaining.next().map(connect_with_timeout));
        match timeout(ATTEMPT_DELAY, attempts.next()).await {
            Ok(Some(Ok(socket))) => return Ok(socket),
            Ok(Some(Err(error))) => last_error = error,
            Ok(None) => return Err(last_error),
            Err(_) => {}
        }
    }
}

async fn connect_with_timeout(address: SocketAddr) -> io::Result<TcpStream> {
    timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await.map_err(|_| {
        let message = format!("connecting to {address} timed out after {CONNECT_TIMEOUT:?}");
        io::Error::new(ErrorKind::TimedOut, message)
    })?
}

/// Alternates IPv6 and IPv4, so that an unreachable family delays a connection by one attempt.
fn interleave_families(addresses: Vec<SocketAddr>) -> Vec<SocketAddr> {
    let mut family_counts = [0, 0];
    let mut ranked = Vec::with_capacity(addresses.len());
    for address in addresses {
        let count = &mut family_counts[usize::from(address.is_ipv6())];
        *count += 1;
        ranked.push((*count, address));
    }
    ranked.sort_by_key(|&(rank, _)| rank);
    ranked.into_iter().map(|(_, address)| address).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn address_families_alternate_in_resolver_order() {
        let parse_addresses =
            |addresses: [&str; 5]| addresses.map(|address| address.parse().unwrap()).to_vec();
        let resolved =
            parse_addresses(["[::1]:1", "[::1]:2", "[::1]:3", "127.0.0.1:4", "127.0.0.1:5"]);
        let expected =
            parse_addresses(["[::1]:1", "127.0.0.1:4", "[::1]:2", "127.0.0.1:5", "[::1]:3"]);
        assert_eq!(interleave_families(resolved), expected);
    }
}
