//! The handlers of the `braid.v1.Braid` calls, which convert messages to router operations.

pub mod append;
pub mod cluster;
pub mod consume;
pub mod groups;
pub mod read;
pub mod settings;
pub mod streams;
