//! The `Append`, `AppendStream` and `OpenProducer` calls.
//!
//! A batch is one order record, so it has one idempotency key regardless of its entry count.

use braid_api::v1::append_request::Idempotency as IdempotencyMode;
use braid_api::v1::{AppendRequest, AppendResponse, OpenProducerRequest, OpenProducerResponse};
use braid_protocol::BatchBuilder;
use braid_protocol::command::{
    AddOptions, IdRun, Idempotency, Precision, References, Threshold, Trim,
};
use braid_router::{Append, Router};
use futures_util::{FutureExt, Stream, StreamExt};
use tonic::Streaming;

use crate::context::CallContext;
use crate::messages;
use crate::status::{CallError, Result};
use crate::streaming::{self, ResponseSender, ResponseStream};

const MAX_ENTRIES: usize = 10_000;
/// Batches already received are sent to the home shard together, until either limit is reached.
const MAX_COALESCED_BYTES: usize = 1 << 20;
const MAX_COALESCED_ENTRIES: u32 = 4096;

pub async fn append_batch(context: CallContext, request: AppendRequest) -> Result<AppendResponse> {
    let deadline = context.router.request_timeout().new_deadline();
    Ok(build_response(context.router.append(parse_request(request)?, deadline).await?))
}

pub async fn append_stream(
    context: CallContext,
    requests: Streaming<AppendRequest>,
) -> Result<ResponseStream<AppendResponse>> {
    let batches = requests.map(|request| parse_request(request?));
    Ok(streaming::spawn_call(context.wait_for_termination(), |sender| {
        process_batch_stream(context.router, batches, sender)
    }))
}

pub async fn open_producer(
    context: CallContext,
    request: OpenProducerRequest,
) -> Result<OpenProducerResponse> {
    // The server generates the name, so that a retried call cannot reopen an expired producer.
    let producer = format!("{:032x}", rand::random::<u128>());
    let key = messages::parse_key(request.stream)?;
    let memory_seconds = context.router.open_producer(key, producer.clone().into()).await?;
    Ok(OpenProducerResponse { producer, memory_seconds })
}

async fn process_batch_stream(
    router: Router,
    batches: impl Stream<Item = Result<Append>> + Unpin,
    mut sender: ResponseSender<AppendResponse>,
) -> Result<()> {
    let mut batches = std::pin::pin!(batches.peekable());
    while let Some(first) = sender.run_until_terminated(batches.next()).await? {
        let (mut coalesced, mut next) = (Vec::new(), Some(first?));
        let (mut total_bytes, mut entry_count) = (0, 0);
        while let Some(batch) = next {
            total_bytes += batch.entries.size_bytes();
            entry_count += batch.entries.entry_count();
            let can_add = |later: &Result<Append>| {
                total_bytes < MAX_COALESCED_BYTES
                    && entry_count < MAX_COALESCED_ENTRIES
                    && later.as_ref().is_ok_and(|later| batch.can_precede(later))
            };
            next = batches.as_mut().next_if(can_add).now_or_never().flatten().transpose()?;
            coalesced.push(batch);
        }
        for result in router.append_batches(coalesced).await? {
            sender.send(build_response(result?)).await?;
        }
    }
    Ok(())
}

fn build_response(ids: IdRun) -> AppendResponse {
    AppendResponse { ids: messages::format_ids(ids.iter_ids()) }
}

fn parse_request(request: AppendRequest) -> Result<Append> {
    let key = messages::parse_key(request.stream)?;
    if !(1..=MAX_ENTRIES).contains(&request.entries.len()) {
        return Err(CallError::invalid_argument(format!(
            "a batch must have 1 to {MAX_ENTRIES} entries"
        )));
    }
    let (mut entries, mut strings) = (BatchBuilder::default(), Vec::new());
    for (index, entry) in request.entries.iter().enumerate() {
        if entry.fields.is_empty() {
            return Err(CallError::invalid_argument(format!("entries[{index}] has no fields")));
        }
        strings.extend(entry.fields.iter().flat_map(|field| [&field.name[..], &field.value[..]]));
        entries.push(strings.drain(..));
    }
    let mut options = match request.idempotency {
        None => AddOptions::default(),
        Some(IdempotencyMode::Key(params)) => {
            let producer = messages::parse_name("key.producer", params.producer)?;
            let idempotency =
                Idempotency { producer, key: messages::parse_name("key.key", params.key)? };
            AddOptions { idempotency: Some(Box::new(idempotency)), ..AddOptions::default() }
        }
        Some(IdempotencyMode::Sequence(sequence)) => {
            let previous_number = sequence.number.checked_sub(1);
            let previous_number = previous_number
                .ok_or_else(|| CallError::invalid_argument("sequence.number must be at least 1"))?;
            AddOptions::from_previous_sequence(
                messages::parse_name("sequence.producer", sequence.producer)?,
                previous_number,
            )
        }
    };
    options.trim = request.max_length.map(|length| Trim {
        threshold: Threshold::MaxLen(length),
        precision: Precision::Exact,
        references: References::Keep,
    });
    Ok(Append { key, options, entries })
}
