//! Server-streaming calls.
//!
//! Each call runs as its own task, so a client that stops reading holds no wait-queue position in
//! the router. One message is buffered, and the next is not built until that one has been sent.

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};

use crate::status::{CallError, Result};

pub type ResponseStream<T> = ReceiverStream<Result<T, Status>>;

pub struct ResponseSender<T> {
    sender: mpsc::Sender<Result<T, Status>>,
    /// Resolves with the reason when the call must be terminated.
    termination: BoxFuture<'static, CallError>,
}

/// Spawns `handler`, which must return at the first error from its [`ResponseSender`].
pub fn spawn_call<T, F>(
    termination: impl Future<Output = CallError> + Send + 'static,
    handler: impl FnOnce(ResponseSender<T>) -> F,
) -> ResponseStream<T>
where
    T: Send + 'static,
    F: Future<Output = Result<()>> + Send + 'static,
{
    let (sender, receiver) = mpsc::channel(1);
    let call_future =
        handler(ResponseSender { sender: sender.clone(), termination: termination.boxed() });
    tokio::spawn(async move {
        if let Err(error) = call_future.await {
            let _ = sender.send(Err(error.into())).await;
        }
    });
    ReceiverStream::new(receiver)
}

impl<T> ResponseSender<T> {
    /// Awaits `future`, or fails if the call is terminated or the client disconnects first.
    pub async fn run_until_terminated<R>(&mut self, future: impl Future<Output = R>) -> Result<R> {
        tokio::select! {
            biased;
            reason = &mut self.termination => Err(reason),
            () = self.sender.closed() => Err(build_disconnect_error()),
            output = future => Ok(output),
        }
    }

    /// Waits until the previous message has been taken from the channel.
    pub async fn wait_for_capacity(&mut self) -> Result<()> {
        let sender = self.sender.clone();
        self.run_until_terminated(sender.reserve())
            .await?
            .map(drop)
            .map_err(|_| build_disconnect_error())
    }

    /// Sends `message` even if the call is being terminated, so that completed work is reported.
    pub async fn send(&mut self, message: T) -> Result<()> {
        self.sender.send(Ok(message)).await.map_err(|_| build_disconnect_error())
    }
}

fn build_disconnect_error() -> CallError {
    CallError::new(Code::Cancelled, "the client has disconnected")
}
