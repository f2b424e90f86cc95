//! Braid's HTTP front end: JSON routes, live streams for browsers, the console, metrics and
//! readiness. Its listener also serves one [`MountedService`], which is the gRPC API.

mod auth;
mod console;
mod error;
pub mod json;
mod listener;
mod metrics;
mod names;
mod phase;
mod rest;
mod server;
mod sse;
mod state;
mod websocket;

pub use crate::auth::{AuthContext, Origin, TerminationReason, TokenKey};
pub use crate::error::Error;
pub use crate::listener::MountedService;
pub use crate::metrics::install_metrics_recorder;
pub use crate::phase::Phase;
pub use crate::rest::{BODY_READ_TIMEOUT, OUT_OF_MEMORY_MESSAGE};
pub use crate::server::{Options, serve_http};
pub use crate::state::WebState;
