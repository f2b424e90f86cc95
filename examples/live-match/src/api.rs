//! A password-authenticated client for Braid's JSON routes, which fails over between nodes.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, bail};
use braid_harness::HttpConnection;
use serde_json::Value;
use tokio::time::{sleep, timeout};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_millis(100);

pub struct ApiClient {
    pub nodes: Vec<SocketAddr>,
    authorization: String,
}

impl ApiClient {
    pub fn new(nodes: Vec<SocketAddr>, password: &str) -> Self {
        Self { nodes, authorization: format!("Authorization: Bearer {password}") }
    }

    /// Posts `body` to `path`, retrying on each node in turn, so the request must be idempotent.
    pub async fn post_json(&self, path: &str, body: &Value) -> Result<Value> {
        let (request, body) = (format!("POST {path}"), body.to_string());
        let headers = [&self.authorization, "Content-Type: application/json"];
        for &node in self.nodes.iter().cycle() {
            let exchange = async {
                let response =
                    HttpConnection::send_request(node, &request, &headers, &body).await?;
                anyhow::Ok((response.status, response.read_body().await?))
            };
            match timeout(REQUEST_TIMEOUT, exchange).await {
                Ok(Ok((200..300, response_body))) => {
                    return Ok(serde_json::from_str(&response_body)?);
                }
                Ok(Ok((400..500, error_body))) => bail!("{request} was rejected: {error_body}"),
                _ => sleep(RETRY_DELAY).await,
            }
        }
        bail!("the node list is empty")
    }
}
