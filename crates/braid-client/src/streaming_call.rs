//! An open streaming call, with health checks of its node while no messages arrive.

use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};
use tonic::{Response, Status, Streaming};
use tonic_health::pb::health_check_response::ServingStatus;

use crate::Error;
use crate::error::AttemptFailure;
use crate::node_pool::{INITIAL_RETRY_DELAY, NodeConnection, NodePool, check_health};

/// A node that is partitioned from its cluster still responds to pings, so its health is checked
/// after this long without a message.
const HEALTH_CHECK_INTERVAL: Duration = Duration::from_secs(5);

pub(crate) struct StreamingCall<T> {
    messages: Streaming<T>,
    connection: NodeConnection,
    next_health_check_at: Instant,
}

/// Waits for the first message, which confirms that the call is established.
pub(crate) async fn receive_first_message<T>(
    call: Response<Streaming<T>>,
) -> Result<(T, Streaming<T>), Status> {
    let mut messages = call.into_inner();
    Ok((messages.message().await?.ok_or_else(build_call_ended_status)?, messages))
}

fn build_call_ended_status() -> Status {
    Status::unavailable("the node ended the call")
}

impl<T> StreamingCall<T> {
    pub fn new(messages: Streaming<T>, connection: NodeConnection) -> Self {
        Self { messages, connection, next_health_check_at: Instant::now() + HEALTH_CHECK_INTERVAL }
    }

    /// Returns the next message. On failure clears `call`, and returns `None` if it is retryable.
    pub async fn next_message(
        call: &mut Option<Self>,
        nodes: &NodePool,
    ) -> Result<Option<T>, Error> {
        let Some(open_call) = call else { return Ok(None) };
        let status = tokio::select! {
            biased;
            message = open_call.messages.message() => match message {
                Ok(Some(message)) => {
                    open_call.next_health_check_at = Instant::now() + HEALTH_CHECK_INTERVAL;
                    return Ok(Some(message));
                }
                Ok(None) => build_call_ended_status(),
                Err(status) => status,
            },
            () = wait_until_unhealthy(&open_call.connection, &mut open_call.next_health_check_at) => build_call_ended_status(),
        };
        let (node_index, failure) =
            (open_call.connection.node_index, AttemptFailure::from_status(&status));
        *call = None;
        if !failure.is_retryable {
            return Err(Error::Refused { code: status.code(), message: failure.cause });
        }
        nodes.fail_over_from(node_index);
        sleep(INITIAL_RETRY_DELAY).await;
        Ok(None)
    }
}

async fn wait_until_unhealthy(connection: &NodeConnection, next_health_check_at: &mut Instant) {
    loop {
        sleep_until(*next_health_check_at).await;
        if matches!(check_health(connection.channel.clone()).await, Ok(ServingStatus::NotServing)) {
            return;
        }
        *next_health_check_at = Instant::now() + HEALTH_CHECK_INTERVAL;
    }
}
