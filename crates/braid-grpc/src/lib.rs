//! The public gRPC API, `braid.v1`, and the standard health and reflection services.
//!
//! They share the listener and the authentication of `braid-http`: see [`build_service`].

mod calls;
mod context;
mod health;
mod memory;
mod messages;
mod service;
mod status;
mod streaming;

use std::sync::Arc;

use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::from_fn_with_state;
use braid_api::server::BraidServer;
use braid_http::{MountedService, WebState};
use tonic::server::NamedService;
use tonic_health::pb::health_server::HealthServer;

/// Builds the gRPC services, for `braid_http::serve_http` to serve on its listener.
pub fn build_service(web: &Arc<WebState>) -> MountedService {
    MountedService {
        authenticated_routes: build_api_routes(web),
        public_routes: build_health_routes(web),
        readiness_path: health::CHECK_PATH,
        matches_request: is_grpc_request,
        convert_rejection: |response| Box::pin(status::convert_rejection_to_status(response)),
    }
}

fn build_api_routes(web: &Arc<WebState>) -> axum::Router {
    let api = BraidServer::new(service::ApiService(web.clone()))
        .max_decoding_message_size(braid_api::MAX_REQUEST_BYTES);
    let configure_reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(braid_api::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_reflection::pb::v1::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(
                tonic_reflection::pb::v1alpha::FILE_DESCRIPTOR_SET,
            )
            .include_reflection_service(false)
    };
    let (v1, v1alpha) =
        (configure_reflection().build_v1().ok().zip(configure_reflection().build_v1alpha().ok()))
            .expect("descriptors generated at build time are valid");
    axum::Router::new()
        .route_service(&format_service_path(&api), api)
        .route_service(&format_service_path(&v1), v1)
        .route_service(&format_service_path(&v1alpha), v1alpha)
        .route_layer(from_fn_with_state(web.memory.clone(), memory::track_call_memory))
}

/// Builds the health routes, which need no credentials, like `/readyz`.
fn build_health_routes(web: &Arc<WebState>) -> axum::Router {
    let health = HealthServer::new(health::HealthService(web.clone()))
        .max_decoding_message_size(health::MAX_REQUEST_BYTES);
    axum::Router::new().route_service(&format_service_path(&health), health)
}

fn format_service_path<S: NamedService>(_: &S) -> String {
    format!("/{}/{{method}}", S::NAME)
}

fn is_grpc_request(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(b"application/grpc"))
}
