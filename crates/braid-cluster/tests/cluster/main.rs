//! Integration tests that run complete nodes in this process, on real sockets and disks.

#![allow(clippy::unwrap_used)]

mod addresses;
mod bootstrap;
mod comparison;
mod failover;
mod harness;
mod lagging;
mod network;
mod repair;
mod serving;
mod simulated;
mod slow_disks;
mod stream;
mod versions;
