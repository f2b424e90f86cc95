//! Tracks the current node, and fails over to the others.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use braid_api::v1::braid_client::BraidClient;
use tokio::time::{Instant, sleep, timeout};
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::error::AttemptFailure;
use crate::{Error, Options};

/// The timeout of one attempt. It exceeds a node's default request timeout.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(20);
/// The backoff after all nodes have failed starts here, and doubles up to `MAX_RETRY_DELAY`.
pub(crate) const INITIAL_RETRY_DELAY: Duration = Duration::from_millis(20);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);

pub(crate) type Stub = BraidClient<InterceptedService<Channel, Credentials>>;

#[derive(Clone)]
pub(crate) struct Credentials(Option<AsciiMetadataValue>);

impl Interceptor for Credentials {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(header) = &self.0 {
            request.metadata_mut().insert("authorization", header.clone());
        }
        Ok(request)
    }
}

/// The kind of a call. Every call must be idempotent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CallKind {
    /// A read, or a write whose effect is irrelevant if the call fails.
    Read,
    Write,
    /// Uses a dedicated connection, so that a stalled reader does not block other calls.
    Streaming,
}

/// A channel to one node.
#[derive(Clone)]
pub(crate) struct NodeConnection {
    pub node_index: usize,
    pub channel: Channel,
}

struct Node {
    address: String,
    endpoint: Endpoint,
    shared_channel: Channel,
}

pub(crate) struct NodePool {
    nodes: Vec<Node>,
    current_index: AtomicUsize,
    credentials: Credentials,
    retry_timeout: Duration,
}

impl NodePool {
    /// Starts with the first of `addresses` that responds to a health check, ready or not.
    pub async fn connect(addresses: Vec<String>, options: &Options) -> Result<Self, Error> {
        let credentials = Credentials(options.build_authorization_header()?);
        let create_node = |address: String| {
            let endpoint = options.build_endpoint(&address)?;
            Ok(Node { address, shared_channel: endpoint.connect_lazy(), endpoint })
        };
        let nodes = addresses.into_iter().map(create_node).collect::<Result<Vec<Node>, Error>>()?;
        if nodes.is_empty() {
            return Err(Error::Invalid("the address list is empty".into()));
        }
        let mut causes = Vec::new();
        for (index, node) in nodes.iter().enumerate() {
            match check_health(node.shared_channel.clone()).await {
                Ok(_) => {
                    let (current_index, retry_timeout) = (index.into(), options.retry_timeout);
                    return Ok(Self { nodes, current_index, credentials, retry_timeout });
                }
                Err(status) => causes.push(format!(
                    "{}: {}",
                    node.address,
                    AttemptFailure::from_status(&status).cause
                )),
            }
        }
        Err(Error::Unavailable(causes.join("; ")))
    }

    /// Switches to the node after `node_index`, unless another call has already done so.
    pub fn fail_over_from(&self, node_index: usize) {
        let _ = self.current_index.compare_exchange(
            node_index,
            (node_index + 1) % self.nodes.len(),
            Relaxed,
            Relaxed,
        );
    }

    /// Retries `attempt` across nodes until it succeeds, is rejected, or `retry_timeout` expires.
    pub async fn call_with_failover<T, F: Future<Output = Result<T, Status>>>(
        &self,
        kind: CallKind,
        attempt: impl Fn(Stub) -> F,
    ) -> Result<(T, NodeConnection), Error> {
        let (started_at, mut retry_delay) = (Instant::now(), INITIAL_RETRY_DELAY);
        let (mut failure_count, mut is_in_doubt) = (0, false);
        loop {
            let connection = self.get_connection(kind);
            let stub =
                BraidClient::with_interceptor(connection.channel.clone(), self.credentials.clone());
            // A Redis client can append an entry of any size, so responses have no size limit.
            let status =
                match run_with_timeout(attempt(stub.max_decoding_message_size(usize::MAX))).await {
                    Ok(result) => return Ok((result, connection)),
                    Err(status) => status,
                };
            let AttemptFailure { is_retryable, may_have_applied, cause } =
                AttemptFailure::from_status(&status);
            is_in_doubt |= may_have_applied && kind == CallKind::Write;
            failure_count += 1;
            if is_retryable {
                self.fail_over_from(connection.node_index);
            }
            if !is_retryable
                || (failure_count >= self.nodes.len() && started_at.elapsed() >= self.retry_timeout)
            {
                let message_with_address =
                    format!("{}: {cause}", self.nodes[connection.node_index].address);
                return Err(match (is_in_doubt, is_retryable) {
                    (true, _) => Error::Unknown(message_with_address),
                    (false, true) => Error::Unavailable(message_with_address),
                    (false, false) => Error::Refused { code: status.code(), message: cause },
                });
            }
            if failure_count % self.nodes.len() == 0 {
                sleep(retry_delay.mul_f64(rand::random_range(0.5..1.0))).await;
                retry_delay = MAX_RETRY_DELAY.min(retry_delay * 2);
            }
        }
    }

    fn get_connection(&self, kind: CallKind) -> NodeConnection {
        let node_index = self.current_index.load(Relaxed);
        let Node { endpoint, shared_channel, .. } = &self.nodes[node_index];
        let channel = if kind == CallKind::Streaming {
            endpoint.connect_lazy()
        } else {
            shared_channel.clone()
        };
        NodeConnection { node_index, channel }
    }
}

pub(crate) async fn check_health(channel: Channel) -> Result<ServingStatus, Status> {
    let mut stub = HealthClient::new(channel);
    Ok(run_with_timeout(stub.check(HealthCheckRequest::default())).await?.get_ref().status())
}

async fn run_with_timeout<T>(
    attempt: impl Future<Output = Result<T, Status>>,
) -> Result<T, Status> {
    timeout(ATTEMPT_TIMEOUT, attempt)
        .await
        .map_err(|_| Status::deadline_exceeded("no response within the attempt timeout"))?
}
