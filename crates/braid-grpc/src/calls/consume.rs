//! The `Consume` call, which connects the client's messages to a router [`Consumer`].

use std::pin::{Pin, pin};
use std::time::Duration;

use braid_api::v1::{ConsumeRequest, ConsumeResponse, Join};
use braid_router::consumer::{Consumer, ConsumerOptions, ConsumerUpdate, MAX_IN_FLIGHT};
use futures_util::stream::Peekable;
use futures_util::{FutureExt, StreamExt};
use tokio::time::timeout;
use tonic::Streaming;

use crate::context::CallContext;
use crate::memory::CallReservation;
use crate::messages;
use crate::status::{CallError, Result};
use crate::streaming::{self, ResponseSender, ResponseStream};

const JOIN_TIMEOUT: Duration = Duration::from_secs(10);

type RequestStream<'a> = Pin<&'a mut Peekable<Streaming<ConsumeRequest>>>;

pub async fn start_consumer(
    context: CallContext,
    mut requests: Streaming<ConsumeRequest>,
) -> Result<ResponseStream<ConsumeResponse>> {
    let first_request = timeout(JOIN_TIMEOUT, requests.message()).await.unwrap_or(Ok(None))?;
    let mut first_request = first_request.unwrap_or_default();
    let join = first_request
        .join
        .take()
        .ok_or_else(|| CallError::invalid_argument("the first message must set join"))?;
    let (mut consumer, lost_ids) =
        Consumer::join(context.router.clone(), parse_join(join)?).await?;
    let (termination, reservation) = (context.wait_for_termination(), context.reservation);
    Ok(streaming::spawn_call(termination, async move |mut sender| {
        let lost = messages::format_ids(lost_ids);
        sender.send(ConsumeResponse { lost, ..Default::default() }).await?;
        apply_acknowledgements(&mut consumer, first_request, &mut sender).await?;
        serve_requests(&mut consumer, &reservation, pin!(requests.peekable()), &mut sender).await
    }))
}

fn parse_join(join: Join) -> Result<ConsumerOptions> {
    let (key, group) = messages::parse_group(join.stream, join.group)?;
    Ok(ConsumerOptions {
        key,
        group,
        name: messages::parse_name("consumer", join.consumer)?,
        max_in_flight: messages::parse_count("max_in_flight", join.max_in_flight, MAX_IN_FLIGHT)?,
        held_ids: messages::parse_ids("holding", join.holding)?,
    })
}

async fn serve_requests(
    consumer: &mut Consumer,
    reservation: &CallReservation,
    mut requests: RequestStream<'_>,
    sender: &mut ResponseSender<ConsumeResponse>,
) -> Result<()> {
    loop {
        sender.wait_for_capacity().await?;
        let (request, is_closed) = drain_requests(requests.as_mut())?;
        apply_acknowledgements(consumer, request, sender).await?;
        if is_closed {
            return Ok(());
        }
        sender.wait_for_capacity().await?;
        let mut wait_result = Ok(());
        let interrupt = async {
            wait_result = sender.run_until_terminated(requests.as_mut().peek()).await.map(drop);
        };
        let ConsumerUpdate { entries, lost_ids } =
            consumer.next_update(reservation, interrupt).await?;
        wait_result?;
        if !entries.is_empty() || !lost_ids.is_empty() {
            let lost = messages::format_ids(lost_ids);
            sender.send(ConsumeResponse { entries, lost, ..Default::default() }).await?;
        }
    }
}

async fn apply_acknowledgements(
    consumer: &mut Consumer,
    ConsumeRequest { ack, nack, .. }: ConsumeRequest,
    sender: &mut ResponseSender<ConsumeResponse>,
) -> Result<()> {
    let (acked_ids, nacked_ids) =
        (messages::parse_ids("ack", ack.clone())?, messages::parse_ids("nack", nack)?);
    if !acked_ids.is_empty() {
        consumer.acknowledge(acked_ids).await?;
        sender.send(ConsumeResponse { acked: ack, ..Default::default() }).await?;
    }
    if !nacked_ids.is_empty() {
        consumer.nack(nacked_ids).await?;
    }
    Ok(())
}

/// Merges the messages received so far. Also returns whether the client has closed its side.
fn drain_requests(mut requests: RequestStream<'_>) -> Result<(ConsumeRequest, bool)> {
    let mut merged = ConsumeRequest::default();
    while merged.ack.len() + merged.nack.len() < MAX_IN_FLIGHT
        && let Some(request) = requests.next().now_or_never()
    {
        let Some(mut request) = request.transpose()? else { return Ok((merged, true)) };
        if request.join.is_some() {
            return Err(CallError::invalid_argument("only the first message may set join"));
        }
        merged.ack.append(&mut request.ack);
        merged.nack.append(&mut request.nack);
    }
    Ok((merged, false))
}
