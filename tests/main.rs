//! End-to-end tests, which run real `braid` processes through their client and operator interfaces.
//!
//! Tests unwrap instead of returning errors, because the nodes' logs are printed only on a panic.
#![allow(clippy::unwrap_used, reason = "this crate contains only tests")]

mod archives;
mod bench;
mod client;
mod command_line;
mod configuration;
mod credentials;
mod disk;
mod disk_full;
mod doc_examples;
mod failover;
mod failover_scenarios;
mod fixture;
mod grpc;
mod integrity;
mod lifecycle;
mod local;
mod logs;
mod membership;
mod partitions;
mod policies;
mod protocol;
mod pubsub;
mod recovery;
mod releases;
mod replica_identity;
mod replies;
mod retention;
mod shutdown;
mod startup;
mod timeouts;
mod tls;
mod traffic;
mod transcripts;
mod upgrade;
mod users;
mod web;
