//! The node's lifecycle phase, which decides whether requests can reach the router.

use braid_router::{Caller, Router};

use crate::error::Error;

/// HTTP is served in every phase, so that probes can distinguish them.
#[derive(Clone)]
pub enum Phase {
    Starting,
    Serving(Router),
    Draining,
}

impl Phase {
    pub(crate) fn get_router(&self, caller: Caller) -> Result<Router, Error> {
        match self {
            Self::Serving(router) => Ok(router.with_caller(caller)),
            Self::Starting => Err(Error::unavailable("starting")),
            Self::Draining => Err(Error::unavailable("draining")),
        }
    }
}
