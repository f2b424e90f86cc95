//! Subscribes to a stream or one partition, and resumes from its position after a failover.

use std::collections::VecDeque;

use braid_api::v1::subscribe_request::Start as StartRequest;
use braid_api::v1::{Entry, Gap, ReadPartitionRequest, SubscribeRequest, SubscribeResponse};

use crate::node_pool::CallKind;
use crate::streaming_call::{StreamingCall, receive_first_message};
use crate::{Client, Error};

/// The start position of a subscription.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Start {
    Now,
    /// Starts after this ID. `"0"` selects the whole stream.
    After(String),
    /// Starts with this many of the newest entries, up to 10,000.
    Last(u32),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Entry(Entry),
    /// These entries were trimmed before the subscription received them.
    Gap(Gap),
}

/// Yields every entry exactly once, in order.
pub struct Subscription {
    client: Client,
    stream: String,
    partition: Option<u32>,
    call: Option<StreamingCall<SubscribeResponse>>,
    /// The unconsumed events of the last message, and the position after that message.
    events: VecDeque<Event>,
    received_position: String,
    position: String,
}

impl Client {
    /// Subscribes to `stream`, which need not exist yet.
    pub async fn subscribe(&self, stream: &str, start: Start) -> Result<Subscription, Error> {
        let start = match start {
            Start::Now => None,
            Start::After(id) => Some(StartRequest::After(id)),
            Start::Last(count) => Some(StartRequest::Last(count)),
        };
        Subscription::start(self, stream, None, start).await
    }

    /// Subscribes to `partition` of `stream`, after the ID `after`, or else from the end.
    pub async fn read_partition(
        &self,
        stream: &str,
        partition: u32,
        after: Option<&str>,
    ) -> Result<Subscription, Error> {
        let start = after.map(|id| StartRequest::After(id.into()));
        Subscription::start(self, stream, Some(partition), start).await
    }
}

impl Subscription {
    async fn start(
        client: &Client,
        stream: &str,
        partition: Option<u32>,
        start: Option<StartRequest>,
    ) -> Result<Self, Error> {
        let mut subscription = Self {
            client: client.clone(),
            stream: stream.into(),
            partition,
            call: None,
            events: VecDeque::new(),
            received_position: String::new(),
            position: String::new(),
        };
        subscription.open_call(start).await?;
        Ok(subscription)
    }

    /// The ID after which a new subscription must start to continue from this one.
    pub fn position(&self) -> &str {
        if self.events.is_empty() { &self.received_position } else { &self.position }
    }

    /// The number of buffered events, which [`Self::next`] returns without waiting.
    pub fn ready(&self) -> usize {
        self.events.len()
    }

    /// Waits for the next event. It is cancel-safe, and can be called again after an error.
    pub async fn next(&mut self) -> Result<Event, Error> {
        loop {
            if let Some(event) = self.events.pop_front() {
                let (Event::Entry(Entry { id, .. }) | Event::Gap(Gap { through: id, .. })) = &event;
                self.position.clone_from(id);
                return Ok(event);
            }
            match StreamingCall::next_message(&mut self.call, &self.client.nodes).await? {
                Some(message) => self.buffer_response(message),
                None => {
                    self.open_call(Some(StartRequest::After(self.received_position.clone())))
                        .await?
                }
            }
        }
    }

    fn buffer_response(&mut self, SubscribeResponse { entries, gap, position }: SubscribeResponse) {
        self.events.extend(gap.map(Event::Gap));
        self.events.extend(entries.into_iter().map(Event::Entry));
        self.position = std::mem::replace(&mut self.received_position, position);
    }

    async fn open_call(&mut self, start: Option<StartRequest>) -> Result<(), Error> {
        let open_future = self.client.nodes.call_with_failover(CallKind::Streaming, |mut stub| {
            let (stream, partition, start) = (self.stream.clone(), self.partition, start.clone());
            async move {
                let call = match partition {
                    None => stub.subscribe(SubscribeRequest { stream, start }).await?,
                    Some(partition) => {
                        let after =
                            if let Some(StartRequest::After(id)) = start { id } else { "".into() };
                        stub.read_partition(ReadPartitionRequest { stream, partition, after })
                            .await?
                    }
                };
                receive_first_message(call).await
            }
        });
        let ((first_response, messages), connection) = open_future.await?;
        self.call = Some(StreamingCall::new(messages, connection));
        self.buffer_response(first_response);
        Ok(())
    }
}
