//! Starts real Braid, Redis and Kafka processes for tests and benchmarks, and provides clients.

mod client;
mod cluster;
pub mod http;
mod kafka;
pub mod network;
mod ports;
mod process;
mod redis;
pub mod usage;
mod value;
mod wait;
pub mod wire;

pub use client::Client;
pub use cluster::{Cluster, Node, find_braid_binary};
pub use http::{Event, HttpConnection, get_http_status};
pub use kafka::{Kafka, KafkaInstallation, KafkaMode};
pub use network::Host;
pub use ports::Ports;
pub use process::{Process, Sandbox};
pub use redis::{Redis, RedisBinary, RedisMode};
pub use value::Value;
pub use wait::{DEFAULT_TIMEOUT, wait_until};
