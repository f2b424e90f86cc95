//! Lets a handler take over the socket of a live reader from hyper.
//!
//! hyper keeps several buffers per connection. An idle live reader needs none of them, so its
//! socket is detached from hyper as soon as the request has been handled.

use std::io;
use std::sync::Arc;

use axum::Extension;
use axum::response::IntoResponseParts;
use braid_tls::MaybeTlsStream;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;

pub type LiveReaderFuture = BoxFuture<'static, io::Result<()>>;
pub type SocketHandler = Box<dyn FnOnce(MaybeTlsStream) -> LiveReaderFuture + Send>;

#[derive(Clone)]
pub struct Takeover(Arc<Mutex<Option<SocketHandler>>>);

impl Takeover {
    pub fn take_handler(&self) -> Option<SocketHandler> {
        self.0.lock().take()
    }
}

/// Returns a response part that gives `handler` the socket after the response head is sent.
pub fn take_over_socket<F>(
    handler: impl FnOnce(MaybeTlsStream) -> F + Send + 'static,
) -> impl IntoResponseParts
where
    F: Future<Output = io::Result<()>> + Send + 'static,
{
    Extension(Takeover(Arc::new(Mutex::new(Some(Box::new(|socket| handler(socket).boxed()))))))
}
