//! Appends entries to one stream, in order and exactly once.
//!
//! One batch is in flight, and entries sent meanwhile form the next. Batches have sequence numbers,
//! and a stream accepts one only while it retains the previous number. So a duplicate is either
//! deduplicated or rejected, even if a stalled node submits it long after the producer failed over.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use braid_api::MAX_REQUEST_BYTES;
use braid_api::v1::append_request::Idempotency;
use braid_api::v1::{AppendRequest, Field, NewEntry, OpenProducerRequest, Sequence};
use prost::Message;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::Instant;
use tonic::Code;

use crate::client::call;
use crate::{Client, Error};

/// The batch limits, which equal those of a node's own batches.
const MAX_BATCH_ENTRIES: usize = 1024;
const MAX_BATCH_BYTES: usize = 128 << 10;
/// `send` waits while the unacknowledged entries are at either of these limits.
const MAX_QUEUE_ENTRIES: usize = 8192;
const MAX_QUEUE_BYTES: usize = 8 << 20;
/// The bytes reserved in a request for everything except its entry and the stream name.
const ENVELOPE_BYTES: usize = 128;
/// How many new sequences one batch may open, if the stream immediately expires each of them.
const MAX_OPEN_ATTEMPTS: usize = 3;

/// Appends entries to one stream. Clones share one ordered queue. Queued entries are still appended
/// after the last clone is dropped, as long as the runtime is running.
///
/// The first failure stops the producer permanently, so the stream gets a prefix of the entries.
#[derive(Clone)]
pub struct Producer {
    queue: mpsc::Sender<QueueItem>,
    byte_permits: Arc<Semaphore>,
    max_entry_bytes: usize,
}

/// Resolves to an entry's ID once the entry is durable. Dropping it does not cancel the append.
pub struct Receipt(oneshot::Receiver<Result<String, Error>>);

enum QueueItem {
    Entry(NewEntry, PendingEntry),
    Flush(oneshot::Sender<Result<(), Error>>),
}

struct PendingEntry {
    receipt_sender: oneshot::Sender<Result<String, Error>>,
    /// Holds one permit per byte of the entry.
    reservation: OwnedSemaphorePermit,
}

impl Client {
    /// Creates a producer. If `stream` does not exist, the first entry creates it.
    pub fn producer(&self, stream: &str) -> Producer {
        let (queue, receiver) = mpsc::channel(MAX_QUEUE_ENTRIES);
        let task =
            ProducerTask { client: self.clone(), stream: stream.into(), sequence_state: None };
        tokio::spawn(task.run(receiver));
        let max_entry_bytes = MAX_REQUEST_BYTES.saturating_sub(ENVELOPE_BYTES + stream.len());
        Producer { queue, byte_permits: Arc::new(Semaphore::new(MAX_QUEUE_BYTES)), max_entry_bytes }
    }
}

impl Producer {
    /// Queues an entry, and waits only if the queue is full. An entry that fails with
    /// [`Error::Invalid`] is skipped, and does not stop the producer.
    pub async fn send(&self, fields: impl IntoIterator<Item = Field>) -> Result<Receipt, Error> {
        let entry = NewEntry { fields: fields.into_iter().collect() };
        let (bytes, max_bytes) = (entry.encoded_len(), self.max_entry_bytes);
        if entry.fields.is_empty() {
            return Err(Error::Invalid("an entry needs a field".into()));
        } else if bytes > max_bytes {
            return Err(Error::Invalid(format!(
                "entry size of {bytes} bytes exceeds the limit of {max_bytes} bytes"
            )));
        }
        let reservation = self.byte_permits.clone().acquire_many_owned(bytes as u32).await;
        let (reservation, (receipt_sender, result_receiver)) =
            (reservation.map_err(|_| Error::Stopped)?, oneshot::channel());
        let item = QueueItem::Entry(entry, PendingEntry { receipt_sender, reservation });
        self.queue.send(item).await.map_err(|_| Error::Stopped)?;
        Ok(Receipt(result_receiver))
    }

    /// Waits until all queued entries are durable, or returns the error that stopped the producer.
    pub async fn flush(&self) -> Result<(), Error> {
        let (flush_sender, result_receiver) = oneshot::channel();
        self.queue.send(QueueItem::Flush(flush_sender)).await.map_err(|_| Error::Stopped)?;
        result_receiver.await.unwrap_or(Err(Error::Stopped))
    }
}

impl Future for Receipt {
    type Output = Result<String, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let task_cancelled_error =
            |_| Err(Error::Unknown("the producer task was cancelled".into()));
        Pin::new(&mut self.0).poll(cx).map(|outcome| outcome.unwrap_or_else(task_cancelled_error))
    }
}

struct ProducerTask {
    client: Client,
    stream: String,
    sequence_state: Option<SequenceState>,
}

/// The last batch that was appended in the current sequence.
struct SequenceState {
    sequence: Sequence,
    sent_at: Instant,
    /// How long the stream retains the batch's sequence number.
    deduplication_ttl: Duration,
}

impl ProducerTask {
    async fn run(mut self, mut receiver: mpsc::Receiver<QueueItem>) {
        let (mut producer_status, mut deferred_item) = (Ok(()), None);
        while let Some(item) =
            if deferred_item.is_some() { deferred_item.take() } else { receiver.recv().await }
        {
            let (entries, pending_entries) = match item {
                QueueItem::Flush(flush_sender) => {
                    let _ = flush_sender.send(producer_status.clone());
                    continue;
                }
                first_item => collect_batch(first_item, &mut receiver, &mut deferred_item),
            };
            let outcome = if producer_status.is_ok() {
                self.append_batch(entries).await
            } else {
                Err(Error::Stopped)
            };
            producer_status = producer_status.and(outcome.as_ref().map(drop).map_err(Error::clone));
            let mut ids = outcome.map(Vec::into_iter);
            for PendingEntry { receipt_sender, reservation } in pending_entries {
                let id = match &mut ids {
                    Ok(ids) => ids.next().ok_or_else(|| {
                        Error::Unknown("the append response has no ID for this entry".into())
                    }),
                    Err(error) => {
                        reservation.semaphore().close();
                        Err(error.clone())
                    }
                };
                let _ = receipt_sender.send(id);
            }
        }
    }

    async fn append_batch(&mut self, entries: Vec<NewEntry>) -> Result<Vec<String>, Error> {
        let mut request =
            AppendRequest { stream: self.stream.clone(), entries, ..Default::default() };
        let mut open_count = 0;
        loop {
            // An in-doubt batch can be resolved only while the stream retains the previous number.
            let mut sequence_state = match self.sequence_state.take() {
                Some(sequence_state)
                    if sequence_state.sent_at.elapsed() < sequence_state.deduplication_ttl / 2 =>
                {
                    sequence_state
                }
                _ => {
                    open_count += 1;
                    self.open_sequence().await?
                }
            };
            (sequence_state.sequence.number, sequence_state.sent_at) =
                (sequence_state.sequence.number + 1, Instant::now());
            request.idempotency = Some(Idempotency::Sequence(sequence_state.sequence.clone()));
            match call!(self.client, Write, append, request) {
                Ok(response) => {
                    self.sequence_state = Some(sequence_state);
                    return Ok(response.ids);
                }
                // A rejection means that no attempt is in doubt, so retry in a new sequence.
                Err(Error::Refused { code: Code::Aborted, .. })
                    if open_count < MAX_OPEN_ATTEMPTS => {}
                Err(error) => return Err(error),
            }
        }
    }

    async fn open_sequence(&self) -> Result<SequenceState, Error> {
        let (request, sent_at) =
            (OpenProducerRequest { stream: self.stream.clone() }, Instant::now());
        let response = call!(self.client, Read, open_producer, request)?;
        let sequence = Sequence { producer: response.producer, number: 0 };
        Ok(SequenceState {
            sequence,
            sent_at,
            deduplication_ttl: Duration::from_secs(response.memory_seconds),
        })
    }
}

/// Builds a batch from `first_item` and the entries queued behind it. The first item that does not
/// belong to the batch is stored in `deferred_item`.
fn collect_batch(
    first_item: QueueItem,
    receiver: &mut mpsc::Receiver<QueueItem>,
    deferred_item: &mut Option<QueueItem>,
) -> (Vec<NewEntry>, Vec<PendingEntry>) {
    let (mut batch, mut bytes): ((Vec<NewEntry>, Vec<PendingEntry>), usize) = Default::default();
    for item in std::iter::once(first_item).chain(std::iter::from_fn(|| receiver.try_recv().ok())) {
        match item {
            QueueItem::Entry(entry, pending_entry)
                if bytes == 0
                    || (batch.0.len() < MAX_BATCH_ENTRIES
                        && bytes + pending_entry.reservation.num_permits() <= MAX_BATCH_BYTES) =>
            {
                bytes += pending_entry.reservation.num_permits();
                batch.extend([(entry, pending_entry)]);
            }
            other => {
                *deferred_item = Some(other);
                break;
            }
        }
    }
    batch
}
