//! The subcommands other than `serve`: tools that use, inspect or launch a cluster.

pub(crate) mod cluster;
mod credentials;
pub(crate) mod data;
pub(crate) mod export;
pub(crate) mod import;
pub(crate) mod local;
pub(crate) mod ready;
mod resp_flags;
pub(crate) mod secret;
mod transfer;
