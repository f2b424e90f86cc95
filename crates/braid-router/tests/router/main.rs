//! Tests the router against real state machines behind a mock cluster, in virtual time.
#![allow(clippy::unwrap_used)]

mod blocking;
mod chunked_reads;
mod feeds;
mod garbage_collection;
mod listing;
mod lists;
mod mock_cluster;
mod outages;
mod partitions;
mod producers;
mod requests;
mod shared_batches;
mod timeouts;
