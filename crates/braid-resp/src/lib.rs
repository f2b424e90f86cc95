//! Braid's Redis protocol (RESP) front end. It translates requests and contains no stream logic.
//!
//! Each of these modules imports only from those after it:
//!
//! - `listener` accepts sockets.
//! - `connection` parses a socket's input into pipelines, routes them, and writes the replies.
//! - `commands` has the command table, and each command's parser or handler.
//! - `client` is the state of one client, which handlers receive as a `ClientContext`.
//! - `server` is the state that all clients share.
//! - `codec` parses requests and encodes replies.

mod client;
mod clock;
mod codec;
mod commands;
mod connection;
mod error;
mod listener;
mod server;

pub use commands::server::info::read_resident_bytes;
pub use listener::serve_clients;
pub use server::Options;
