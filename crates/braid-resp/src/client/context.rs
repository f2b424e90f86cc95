//! What a command handler can access. It has no access to the socket or to other commands.

use std::sync::Arc;

use braid_protocol::CommandAccess;
use braid_pubsub::Subscriber;
use braid_router::{Client, Error, Router};

use super::Session;
use crate::codec::Writer;
use crate::server::Server;
use crate::server::clients::ClientHandle;

/// The parts of a connection that are borrowed for one command.
pub struct ClientContext<'a> {
    pub server: &'a Server,
    pub handle: &'a Arc<ClientHandle>,
    pub router_client: &'a mut Client,
    pub session: &'a mut Session,
    pub output: &'a mut Writer,
    /// The command was queued behind one that timed out.
    pub is_behind_timeout: bool,
}

impl ClientContext<'_> {
    /// Returns a router that enforces the permissions of this client's user.
    pub fn get_user_router(&self) -> Router {
        self.server.router.with_caller(self.session.caller.clone())
    }

    /// Returns the client's subscriber, created on first use, and its output writer.
    pub fn get_subscriber_and_output(&mut self) -> (&mut Subscriber, &mut Writer) {
        let subscriber = self.session.subscriber.get_or_insert_with(|| {
            let handle = self.handle.clone();
            Box::new(self.server.pubsub.create_subscriber(move || {
                let client = handle.address;
                tracing::warn!(%client, "closing a subscriber that missed messages");
                handle.close();
            }))
        });
        (subscriber, self.output)
    }

    /// Fails if the current command, which makes `accesses`, is queued behind one that timed out.
    pub fn check_timeout(
        &mut self,
        accesses: impl IntoIterator<Item = CommandAccess>,
    ) -> Result<(), Error> {
        if self.is_behind_timeout {
            return Err(self
                .router_client
                .reject_requests(accesses, Error::EarlierCommandTimedOut));
        }
        Ok(())
    }
}
