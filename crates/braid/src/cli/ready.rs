//! `braid ready`: requests a node's `/readyz`, for health checks where no HTTP client is installed.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use braid_tls::{CaBundle, MaybeTlsStream};
use clap::Args;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::resp_flags;
use crate::server::{listen, settings};

/// Longer than the 1 s for which `/readyz` waits for the shards.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_RESPONSE_BYTES: u64 = 1024;

#[derive(Args)]
pub struct Options {
    /// The node's HTTP address
    #[arg(long, env = "BRAID_HTTP", value_name = "ADDR", default_value = settings::DEFAULT_HTTP_ADDRESS)]
    http: String,

    /// Use TLS, and trust the CA certificates in this PEM file
    #[arg(long, env = "BRAID_TLS_CA_FILE", value_name = "FILE")]
    tls_ca_file: Option<PathBuf>,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run_command(options: &Options) -> Result<()> {
    let address = listen::resolve_address("--http", &options.http, None)?;
    let authority = options.tls_ca_file.as_deref().map(CaBundle::read).transpose()?;
    let server_name = resp_flags::get_tls_server_name(&options.http, address);
    let result = check_readiness(address, &server_name, authority.as_ref()).await;
    result.with_context(|| format!("the node at {address} is not ready"))
}

/// Returns an error with the reason unless the node at `address` is ready. With `authority`, uses
/// TLS and verifies the certificate against `server_name`.
pub async fn check_readiness(
    address: SocketAddr,
    server_name: &str,
    authority: Option<&CaBundle>,
) -> Result<()> {
    let mut response = String::new();
    let exchange = async {
        let socket = TcpStream::connect(address).await?;
        let mut socket = match authority {
            Some(authority) => authority.connect(server_name, socket).await?,
            None => MaybeTlsStream::Plain(socket),
        };
        socket.write_all(b"GET /readyz HTTP/1.0\r\n\r\n").await?;
        socket.flush().await?;
        socket.take(MAX_RESPONSE_BYTES).read_to_string(&mut response).await
    };
    timeout(RESPONSE_TIMEOUT, exchange).await.ok().context("the HTTP request timed out")??;
    let parts = response.strip_prefix("HTTP/").and_then(|rest| rest.split_once("\r\n\r\n"));
    let (head, body) = parts.context("the response is not valid HTTP")?;
    ensure!(head.split(' ').nth(1) == Some("200"), "{}", body.trim());
    Ok(())
}
