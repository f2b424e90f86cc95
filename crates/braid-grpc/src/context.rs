//! What a call's handler knows about its call: the caller, its memory, and when it must end.

use braid_http::{AuthContext, Phase, WebState};
use braid_router::Router;
use tokio::sync::watch;
use tonic::{Code, Extensions};

use crate::memory::CallReservation;
use crate::status::{CallError, Result};

pub struct CallContext {
    /// A router that enforces the client's permissions.
    pub router: Router,
    pub reservation: CallReservation,
    auth: AuthContext,
    phase: watch::Receiver<Phase>,
}

impl CallContext {
    /// `extensions` holds what the middleware attached to the request.
    pub fn new(web: &WebState, mut extensions: Extensions) -> Result<Self> {
        let (auth, reservation) = (extensions.remove::<AuthContext>().zip(extensions.remove()))
            .ok_or_else(|| {
                CallError::new(Code::Unauthenticated, "the call is not authenticated")
            })?;
        Ok(Self { router: web.get_router(&auth)?, reservation, auth, phase: web.phase.clone() })
    }

    /// Resolves with the reason when an open call must be terminated.
    pub fn wait_for_termination(&self) -> impl Future<Output = CallError> + use<> {
        let auth_termination = self.auth.wait_for_termination();
        let mut phase = self.phase.clone();
        async move {
            tokio::select! {
                reason = auth_termination => {
                    let code = match reason.is_temporary() {
                        true => Code::Unavailable,
                        false => Code::Unauthenticated,
                    };
                    CallError::new(code, reason.message())
                }
                _ = phase.wait_for(|it| matches!(it, Phase::Draining)) => {
                    CallError::new(Code::Unavailable, "draining")
                }
            }
        }
    }
}
