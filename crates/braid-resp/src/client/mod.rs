//! The state of one client that commands read and change.

mod context;
mod session;

pub use context::ClientContext;
pub use session::{LOGIN_TIMEOUT, Session};
