//! The state that all request handlers share.

use braid_memory::MemoryBudget;
use braid_router::{RequestTimeout, Router};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::auth::{AuthContext, TokenKey};
use crate::error::Error;
use crate::phase::Phase;

pub struct WebState {
    pub phase: watch::Receiver<Phase>,
    pub memory: MemoryBudget,
    /// Cancelled when the listener stops, which is after [`Phase::Draining`] begins.
    pub shutdown: CancellationToken,
    pub(crate) request_timeout: RequestTimeout,
    pub(crate) token_key: Option<TokenKey>,
}

impl WebState {
    /// Returns a router that enforces the permissions of `auth`. Fails unless the node is serving.
    pub fn get_router(&self, auth: &AuthContext) -> Result<Router, Error> {
        self.phase.borrow().get_router(auth.caller.clone())
    }

    /// Fails with the reason unless the node can serve every key.
    pub async fn check_readiness(&self) -> Result<(), Error> {
        let readiness = self.get_router(&AuthContext::default())?.check_readiness().await;
        readiness.map_err(|cause| Error::unavailable(cause.to_string()))
    }
}
