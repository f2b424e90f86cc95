//! The flags with which a command-line tool connects to a node over RESP.

use std::net::SocketAddr;

use anyhow::Result;
use braid_archive::Endpoint;
use clap::Args;
use tokio_util::sync::CancellationToken;

use super::credentials::Credentials;
use crate::server::{listen, settings};

#[derive(Args)]
pub struct RespFlags {
    /// The RESP address of any node
    #[arg(long, global = true, env = "BRAID_RESP", value_name = "ADDR", default_value = settings::DEFAULT_RESP_ADDRESS)]
    resp: String,

    #[command(flatten)]
    credentials: Credentials,
}

impl RespFlags {
    pub fn build_endpoint(&self, cancellation: CancellationToken) -> Result<Endpoint> {
        let Self { resp, credentials } = self;
        let (address, authority) =
            (listen::resolve_address("--resp", resp, None)?, credentials.read_ca_pem()?);
        let url = match authority {
            Some(_) => format!("rediss://{}", get_tls_server_name(resp, address)),
            None => format!("redis://{address}"),
        };
        let mut endpoint =
            Endpoint::new(&url, credentials.read_password()?.as_deref(), cancellation)?;
        if let Some(user) = &credentials.user {
            endpoint = endpoint.with_user(user);
        }
        Ok(endpoint.with_root_certificates(authority))
    }
}

/// Returns the `HOST:PORT` to verify the certificate against, where `host_port` resolved to
/// `address`. A wildcard address becomes `localhost`: a tool that runs beside a node may inherit
/// the node's listen address.
pub fn get_tls_server_name(host_port: &str, address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        format!("localhost:{}", address.port())
    } else {
        host_port.into()
    }
}
