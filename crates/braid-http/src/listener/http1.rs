//! Serves an HTTP/1 connection.

use std::convert::Infallible;
use std::pin::pin;

use axum::http::{Method, Request};
use axum::response::Response;
use hyper::body::Incoming;
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc;

use super::takeover::{SocketHandler, Takeover};
use super::{ConnectionRoutes, MAX_HEADER_BYTES, REQUEST_WAIT_TIMEOUT};

/// If a response takes over the socket, returns its encoded head and its handler.
pub(super) async fn serve_connection(
    socket: impl AsyncRead + AsyncWrite + Unpin,
    routes: ConnectionRoutes,
) -> Option<(Vec<u8>, SocketHandler)> {
    let (takeover_sender, mut takeover_receiver) = mpsc::channel(1);
    let service = service_fn(|request: Request<Incoming>| {
        let (is_get, takeover_sender) = (request.method() == Method::GET, takeover_sender.clone());
        let response_future = routes.dispatch_request(request);
        async move {
            let response = response_future.await;
            let handler = response.extensions().get().and_then(Takeover::take_handler);
            if let Some(handler) = handler.filter(|_| is_get) {
                let _ = takeover_sender.try_send((encode_response_head(&response), handler));
                std::future::pending::<()>().await;
            }
            Ok::<_, Infallible>(response)
        }
    });
    let mut builder = Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(REQUEST_WAIT_TIMEOUT)
        .keep_alive(routes.is_admitted);
    builder.max_buf_size(MAX_HEADER_BYTES as usize);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(socket), service));
    let serve_future = async {
        if routes.state.shutdown.run_until_cancelled(&mut connection).await.is_none() {
            connection.as_mut().graceful_shutdown();
            let _ = connection.await;
        }
    };
    tokio::select! {
        () = serve_future => None,
        takeover = takeover_receiver.recv() => takeover,
    }
}

/// Encodes the status line and headers. The body has no length, and ends with the connection.
fn encode_response_head(response: &Response) -> Vec<u8> {
    let mut head = format!("HTTP/1.1 {}\r\n", response.status()).into_bytes();
    for (name, value) in response.headers().iter().filter(|(name, _)| *name != "content-length") {
        head.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
    }
    head.extend(b"\r\n");
    head
}
