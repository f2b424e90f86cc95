//! One consumer in a consumer group. After a failover it reports its pending IDs and resends its
//! unconfirmed acknowledgements, so no entry is duplicated or skipped.

use std::collections::{HashSet, VecDeque};

use braid_api::v1::{ConsumeRequest, ConsumeResponse, Entry, Join};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::node_pool::CallKind;
use crate::streaming_call::{StreamingCall, receive_first_message};
use crate::{Client, Error};

/// `ack` waits while more than this many are unconfirmed, which bounds the request queue.
const MAX_UNCONFIRMED_ACKS: usize = 10_000;

/// Unacknowledged entries stay pending, and are redelivered to the next consumer of the same name.
pub struct Consumer {
    client: Client,
    join: Join,
    call: Option<StreamingCall<ConsumeResponse>>,
    request_sender: Option<mpsc::UnboundedSender<ConsumeRequest>>,
    /// Entries that were received and not yet returned by [`Self::next`].
    entries: VecDeque<Entry>,
    /// The IDs of received entries that are still pending, as far as this client knows.
    pending_ids: HashSet<String>,
    unconfirmed_acks: HashSet<String>,
}

impl Client {
    /// Joins `group` as `name`, which no other running consumer may use. At most `max_in_flight`
    /// entries (up to 10,000) are unacknowledged at a time.
    pub async fn consume(
        &self,
        stream: &str,
        group: &str,
        name: &str,
        max_in_flight: u32,
    ) -> Result<Consumer, Error> {
        let (stream, group, consumer) = (stream.into(), group.into(), name.into());
        let mut consumer = Consumer {
            client: self.clone(),
            join: Join { stream, group, consumer, max_in_flight, holding: Vec::new() },
            call: None,
            request_sender: None,
            entries: VecDeque::new(),
            pending_ids: HashSet::new(),
            unconfirmed_acks: HashSet::new(),
        };
        consumer.receive_response().await?;
        Ok(consumer)
    }
}

impl Consumer {
    /// Waits for the next entry. An entry with no fields was deleted while it was pending. This
    /// method is cancel-safe, and can be called again after an error.
    pub async fn next(&mut self) -> Result<Entry, Error> {
        loop {
            if let Some(entry) = self.entries.pop_front() {
                return Ok(entry);
            }
            self.receive_response().await?;
        }
    }

    /// Acknowledges `entry`. The acknowledgement is durable once [`Self::flush`] has returned.
    pub async fn ack(&mut self, entry: &Entry) -> Result<(), Error> {
        if self.unconfirmed_acks.insert(entry.id.clone()) {
            self.send_request(ConsumeRequest { ack: vec![entry.id.clone()], ..Default::default() });
        }
        self.wait_for_ack_confirmations(MAX_UNCONFIRMED_ACKS).await
    }

    /// Reports that processing `entry` failed. A group with a policy redelivers it. In other groups
    /// it stays pending until claimed. If a failover loses the nack, this consumer gets it again.
    pub fn nack(&mut self, entry: &Entry) {
        if self.pending_ids.remove(&entry.id) {
            self.send_request(ConsumeRequest {
                nack: vec![entry.id.clone()],
                ..Default::default()
            });
        }
    }

    /// Waits until every acknowledgement so far is durable.
    pub async fn flush(&mut self) -> Result<(), Error> {
        self.wait_for_ack_confirmations(0).await
    }

    async fn wait_for_ack_confirmations(
        &mut self,
        max_unconfirmed_count: usize,
    ) -> Result<(), Error> {
        while self.unconfirmed_acks.len() > max_unconfirmed_count {
            self.receive_response().await.map_err(|error| Error::Unknown(error.to_string()))?;
        }
        Ok(())
    }

    /// Ignores a broken call: the next call's first request resends the consumer's state.
    fn send_request(&self, request: ConsumeRequest) {
        if let Some(request_sender) = &self.request_sender {
            let _ = request_sender.send(request);
        }
    }

    async fn receive_response(&mut self) -> Result<(), Error> {
        let ConsumeResponse { entries, acked, lost } =
            match StreamingCall::next_message(&mut self.call, &self.client.nodes).await? {
                Some(message) => message,
                None => self.open_call().await?,
            };
        for id in &acked {
            self.unconfirmed_acks.remove(id);
        }
        for id in acked.iter().chain(&lost) {
            self.pending_ids.remove(id);
        }
        if !lost.is_empty() {
            self.entries.retain(|entry| self.pending_ids.contains(&entry.id));
        }
        self.pending_ids.extend(entries.iter().map(|entry| entry.id.clone()));
        self.entries.extend(entries);
        Ok(())
    }

    async fn open_call(&mut self) -> Result<ConsumeResponse, Error> {
        let first_request = ConsumeRequest {
            join: Some(Join {
                holding: self.pending_ids.iter().cloned().collect(),
                ..self.join.clone()
            }),
            ack: self.unconfirmed_acks.iter().cloned().collect(),
            nack: Vec::new(),
        };
        let open_future = self.client.nodes.call_with_failover(CallKind::Streaming, |mut stub| {
            let (request_sender, request_receiver) = mpsc::unbounded_channel();
            let _ = request_sender.send(first_request.clone());
            async move {
                Ok((
                    receive_first_message(
                        stub.consume(UnboundedReceiverStream::new(request_receiver)).await?,
                    )
                    .await?,
                    request_sender,
                ))
            }
        });
        let (((first_response, messages), request_sender), connection) = open_future.await?;
        (self.call, self.request_sender) =
            (Some(StreamingCall::new(messages, connection)), Some(request_sender));
        Ok(first_response)
    }
}
