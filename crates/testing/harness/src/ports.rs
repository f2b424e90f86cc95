//! Reserves loopback TCP ports, including while nothing listens on them.
//!
//! The ports are below the kernel's ephemeral range. A UDP socket bound to the same port number is
//! an advisory lock that other lab processes check. It is released when this process exits.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::ops::Range;

use anyhow::{Context, Result};
use tokio::net::TcpSocket;

const PORT_RANGE: Range<u16> = 10_000..32_000;

/// A reserved range of consecutive ports.
#[derive(Debug)]
pub struct Ports {
    first_port: u16,
    lock_sockets: Vec<UdpSocket>,
}

impl Ports {
    pub fn reserve(count: u16) -> Result<Self> {
        let try_reserve = |_| {
            let first_port = rand::random_range(PORT_RANGE);
            let lock_sockets = (first_port
                ..first_port.checked_add(count).filter(|&end| end <= PORT_RANGE.end)?)
                .map(try_lock_port);
            Some(Self { first_port, lock_sockets: lock_sockets.collect::<Option<_>>()? })
        };
        (0..1000)
            .find_map(try_reserve)
            .with_context(|| format!("cannot reserve {count} consecutive ports in {PORT_RANGE:?}"))
    }

    pub fn address(&self, index: u16) -> SocketAddr {
        assert!(
            usize::from(index) < self.lock_sockets.len(),
            "port index {index} was not reserved"
        );
        (Ipv4Addr::LOCALHOST, self.first_port + index).into()
    }
}

fn try_lock_port(port: u16) -> Option<UdpSocket> {
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
    let lock_socket = UdpSocket::bind(address).ok()?;
    // `probe` never listens, so a descriptor inherited by a forking child cannot block the port.
    let probe = TcpSocket::new_v4().ok()?;
    probe.set_reuseaddr(true).ok()?;
    probe.bind(address).ok()?;
    Some(lock_socket)
}
