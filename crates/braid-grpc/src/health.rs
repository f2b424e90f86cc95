//! `grpc.health.v1`, which reports the same readiness as `/readyz`.

use std::sync::Arc;
use std::time::Duration;

use braid_http::WebState;
use futures_util::FutureExt;
use tokio::time::sleep;
use tonic::{Code, Request, Response, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_server::Health;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};

use crate::status::CallError;
use crate::streaming::{self, ResponseStream};

pub const CHECK_PATH: &str = "/grpc.health.v1.Health/Check";
pub const MAX_REQUEST_BYTES: usize = 1024;
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

pub struct HealthService(pub Arc<WebState>);

async fn get_serving_status(web: &WebState, service: &str) -> ServingStatus {
    if !["", braid_api::server::SERVICE_NAME].contains(&service) {
        return ServingStatus::ServiceUnknown;
    }
    match web.check_readiness().await {
        Ok(()) => ServingStatus::Serving,
        Err(_) => ServingStatus::NotServing,
    }
}

#[tonic::async_trait]
impl Health for HealthService {
    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        match get_serving_status(&self.0, &request.get_ref().service).await {
            ServingStatus::ServiceUnknown => {
                Err(CallError::new(Code::NotFound, "unknown service").into())
            }
            status => Ok(Response::new(HealthCheckResponse { status: status.into() })),
        }
    }

    type WatchStream = ResponseStream<HealthCheckResponse>;

    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let (web, service) = (self.0.clone(), request.into_inner().service);
        let shutdown = web.shutdown.clone().cancelled_owned();
        let termination = shutdown.map(|()| CallError::new(Code::Unavailable, "draining"));
        Ok(Response::new(streaming::spawn_call(termination, async move |mut sender| {
            let (mut last_status, mut wait_result) = (None, Ok(()));
            loop {
                let status = get_serving_status(&web, &service).await;
                if last_status.replace(status) != Some(status) {
                    sender.send(HealthCheckResponse { status: status.into() }).await?;
                }
                // Checked after the send, so that a stopping node reports `NOT_SERVING` first.
                wait_result?;
                wait_result = sender.run_until_terminated(sleep(WATCH_INTERVAL)).await;
            }
        })))
    }
}
