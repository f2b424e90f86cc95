//! Resolves and binds listening sockets. A non-loopback address requires a credential.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, ToSocketAddrs};

use anyhow::{Context, Result, anyhow, ensure};
use tokio::net::{TcpListener, TcpSocket};

/// Sized for many clients reconnecting at once. The kernel clamps it to its own limit.
const LISTEN_BACKLOG: u32 = 65_535;

/// Resolves `address`, the value of `flag`. `missing_credential` is the credential flag for this
/// listener if that flag is unset, in which case `address` must be a loopback address.
pub fn resolve_address(
    flag: &str,
    address: &str,
    missing_credential: Option<&str>,
) -> Result<SocketAddr> {
    let candidates = address.to_socket_addrs().with_context(|| {
        format!("{flag} needs HOST:PORT, such as 127.0.0.1:6379, and cannot use {address:?}")
    })?;
    // `localhost` often resolves to both IPv4 and IPv6, and most clients try IPv4.
    let preferred_address = candidates.min_by_key(SocketAddr::is_ipv6);
    let socket_address =
        preferred_address.with_context(|| format!("{flag} {address} resolves to no address"))?;
    if let Some(credential) = missing_credential {
        ensure!(
            socket_address.ip().to_canonical().is_loopback(),
            "{flag} {address} is not a loopback address, so it requires {credential}"
        );
    }
    Ok(socket_address)
}

pub fn bind_listener(flag: &str, address: SocketAddr) -> Result<TcpListener> {
    open_socket(address).map_err(|error| {
        let advice = match error.kind() {
            ErrorKind::AddrInUse => "stop the process on that port, or choose another port",
            _ => "choose another address",
        };
        anyhow!("cannot listen on {address}: {error}; {advice} with {flag}")
    })
}

fn open_socket(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(LISTEN_BACKLOG)
}
