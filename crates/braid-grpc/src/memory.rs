//! Limits the total memory used by large gRPC messages across all calls.
//!
//! A request reserves memory before it is read, and a page shrinks if its reservation fails. The
//! memory is released when the call's next response has been sent. Requests and pages use separate
//! pools, so that stalled readers do not block writers.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, BodyDataStream, Bytes};
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use braid_api::MAX_REQUEST_BYTES;
use braid_http::{BODY_READ_TIMEOUT, OUT_OF_MEMORY_MESSAGE};
use braid_memory::{MemoryBudget, PoolId, Reservation};
use futures_util::{FutureExt, StreamExt, stream};
use http_body_util::BodyExt;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout, timeout_at};
use tonic::{Code, Status};

use crate::status::{CallError, Result};

/// A gRPC message starts with a 1-byte compression flag and a 4-byte length.
const PREFIX_BYTES: usize = 5;
/// Short, because the input of waiting calls fills the connection's flow-control window, which
/// blocks the calls that already have a reservation.
const MEMORY_WAIT_TIMEOUT: Duration = Duration::from_millis(250);
/// The maximum time that a client that stops reading can hold a request's reservation.
const LEASE_TTL: Duration = Duration::from_secs(60);

/// The memory reserved by one call.
#[derive(Clone)]
pub struct CallReservation {
    memory: MemoryBudget,
    state: Arc<Mutex<ReservationState>>,
}

#[derive(Default)]
struct ReservationState {
    request: Option<Lease>,
    page: Option<Reservation>,
}

/// Releases its memory when it is dropped, or after [`LEASE_TTL`].
type Lease = oneshot::Sender<()>;

impl CallReservation {
    /// Reserves `bytes` for a response page without waiting. Returns whether it succeeded.
    pub fn try_reserve_page(&self, bytes: usize) -> bool {
        let result = self.memory.pool(PoolId::GrpcPages).reserve(bytes as u64).now_or_never();
        result.map(|page_reservation| self.state.lock().page = page_reservation).is_some()
    }
}

/// Middleware that attaches a [`CallReservation`] to the request, and tracks its messages' memory.
pub async fn track_call_memory(
    State(memory): State<MemoryBudget>,
    mut request: Request,
    next: Next,
) -> Response {
    let reservation = CallReservation { memory, state: Arc::default() };
    request.extensions_mut().insert(reservation.clone());
    let request = request.map(|body| {
        let chunks = body.into_data_stream();
        let input = RequestReader {
            chunks,
            reservation: reservation.clone(),
            prefix: Vec::new(),
            remaining_bytes: 0,
            pending_message: None,
        };
        Body::from_stream(stream::try_unfold(input, async |mut input| {
            Ok::<_, Status>(input.next_chunk().await?.map(|chunk| (chunk, input)))
        }))
    });
    next.run(request).await.map(|body| {
        Body::new(body.map_frame(move |frame| {
            frame.map_data(|bytes| match std::mem::take(&mut *reservation.state.lock()) {
                ReservationState { request: None, page: None } => bytes,
                _reservation => Bytes::from_owner(ReservedBytes { bytes, _reservation }),
            })
        }))
    })
}

struct ReservedBytes {
    bytes: Bytes,
    _reservation: ReservationState,
}

impl AsRef<[u8]> for ReservedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// A call's request body, and the read position within the current message.
struct RequestReader {
    chunks: BodyDataStream,
    reservation: CallReservation,
    prefix: Vec<u8>,
    remaining_bytes: usize,
    /// The lease of the large message being received, and the deadline for receiving all of it.
    pending_message: Option<(Lease, Instant)>,
}

impl RequestReader {
    async fn next_chunk(&mut self) -> Result<Option<Bytes>> {
        let chunk = match self.pending_message {
            None => self.chunks.next().await,
            Some((_, deadline)) => {
                timeout_at(deadline, self.chunks.next()).await.map_err(|_| {
                    let message = format!("message read timed out after {BODY_READ_TIMEOUT:?}");
                    CallError::new(Code::DeadlineExceeded, message)
                })?
            }
        };
        let chunk = chunk.transpose().map_err(|error| Status::from_error(error.into_inner()))?;
        let mut rest = chunk.as_deref().unwrap_or_default();
        while let Some((&byte, remainder)) = rest.split_first() {
            if self.remaining_bytes == 0 {
                rest = remainder;
                self.prefix.push(byte);
                if let Ok([_, length @ ..]) = <[u8; PREFIX_BYTES]>::try_from(&self.prefix[..]) {
                    self.begin_message(u32::from_be_bytes(length) as usize).await?;
                }
                continue;
            }
            let length = self.remaining_bytes.min(rest.len());
            (rest, self.remaining_bytes) = (&rest[length..], self.remaining_bytes - length);
            if let Some((lease, _)) = self.pending_message.take_if(|_| self.remaining_bytes == 0) {
                self.reservation.state.lock().request = Some(lease);
            }
        }
        Ok(chunk)
    }

    async fn begin_message(&mut self, length: usize) -> Result<()> {
        self.prefix.clear();
        self.remaining_bytes = length;
        // The decoder rejects an oversized message immediately, so it needs no reservation.
        if length > MAX_REQUEST_BYTES {
            return Ok(());
        }
        // Release first: calls that hold one reservation and wait for another could deadlock.
        self.reservation.state.lock().request = None;
        let pool = self.reservation.memory.pool(PoolId::GrpcRequests);
        let result = timeout(MEMORY_WAIT_TIMEOUT, pool.reserve(length as u64)).await;
        if let Some(reservation) =
            result.map_err(|_| CallError::new(Code::Unavailable, OUT_OF_MEMORY_MESSAGE))?
        {
            let (lease, lease_dropped) = oneshot::channel();
            tokio::spawn(timeout(LEASE_TTL, lease_dropped).map(|_| drop(reservation)));
            self.pending_message = Some((lease, Instant::now() + BODY_READ_TIMEOUT));
        }
        Ok(())
    }
}
