//! Opens a blocking TCP or TLS connection to a server.

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use redis::ConnectionAddr;

use crate::tls;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Much longer than a failover, and long enough to copy a very large stream's index.
const REPLY_TIMEOUT: Duration = Duration::from_mins(5);

pub trait Transport: Read + Write + Send {}

impl<T: Read + Write + Send> Transport for T {}

/// For a TLS `address`, the PEM `root_certificates` replace the system's.
pub fn open_transport(
    address: &ConnectionAddr,
    root_certificates: Option<&[u8]>,
) -> io::Result<Box<dyn Transport>> {
    match address {
        ConnectionAddr::Tcp(host, port) => Ok(Box::new(connect_socket(host, *port)?)),
        ConnectionAddr::TcpTls { insecure: true, .. } => {
            Err(io::Error::other("certificate verification cannot be disabled"))
        }
        ConnectionAddr::TcpTls { host, port, .. } => {
            let session = tls::create_session(host, root_certificates)?;
            Ok(Box::new(rustls::StreamOwned::new(session, connect_socket(host, *port)?)))
        }
        _ => Err(io::Error::other("the address must be HOST:PORT")),
    }
}

/// Tries each address of `host` in order, and returns the last error if all fail.
fn connect_socket(host: &str, port: u16) -> io::Result<TcpStream> {
    let mut last_error = io::Error::other("the host name has no address");
    for address in (host, port).to_socket_addrs()? {
        match TcpStream::connect_timeout(&address, CONNECT_TIMEOUT) {
            Ok(socket) => {
                socket.set_nodelay(true)?;
                socket.set_read_timeout(Some(REPLY_TIMEOUT))?;
                socket.set_write_timeout(Some(REPLY_TIMEOUT))?;
                return Ok(socket);
            }
            Err(error) => last_error = error,
        }
    }
    Err(last_error)
}
