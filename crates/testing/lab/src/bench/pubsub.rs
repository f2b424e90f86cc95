//! Pub/sub workload: publisher-subscriber pairs on different nodes, with one channel per pair.

use anyhow::{Result, ensure};
use braid_harness::Client;
use braid_harness::wire::{self, Token};

use super::driver::{Target, Worker};

const SEQUENCE_NUMBER_BYTES: usize = size_of::<u64>();

pub struct PubSubPair {
    publisher: Client,
    subscriber: Client,
    channel: String,
    pipeline_depth: u64,
    /// The message payload, which starts with its sequence number.
    message: Vec<u8>,
    command_buffer: Vec<u8>,
    received_count: u64,
}

impl PubSubPair {
    pub async fn connect(target: &Target, index: usize, pipeline_depth: u64) -> Result<Self> {
        let (publisher, channel) = (target.connect(index).await?, target.format_key(index));
        let mut subscriber = target.connect(index + 1).await?;
        subscriber.run_command(&format!("SUBSCRIBE {channel}")).await?;
        let message = vec![b'm'; target.value_bytes.max(SEQUENCE_NUMBER_BYTES)];
        Ok(Self {
            publisher,
            subscriber,
            channel,
            pipeline_depth,
            message,
            command_buffer: vec![],
            received_count: 0,
        })
    }
}

impl Worker for PubSubPair {
    /// Sends no `WAIT`, because neither system persists messages.
    async fn run_iteration(&mut self) -> Result<u64> {
        let (end_sequence, message_count) =
            (self.received_count + self.pipeline_depth, self.pipeline_depth as usize);
        self.command_buffer.clear();
        for sequence in self.received_count..end_sequence {
            self.message[..SEQUENCE_NUMBER_BYTES].copy_from_slice(&sequence.to_le_bytes());
            wire::encode_command(
                &mut self.command_buffer,
                &[b"PUBLISH", self.channel.as_bytes(), &self.message],
            );
        }
        self.publisher.send_encoded_commands(&self.command_buffer).await?;
        let mut delivered_count = 0;
        let count_delivery =
            |token: Token| delivered_count += usize::from(token == Token::Line(b':', b"1"));
        self.publisher.scan_replies(message_count, count_delivery).await?;
        ensure!(
            delivered_count == message_count,
            "{delivered_count} of {message_count} messages had exactly one subscriber"
        );

        // Each push has three strings: the literal `message`, the channel and the payload.
        let mut string_count = 0;
        let count_message = |token: Token| {
            let Token::Blob(_, payload) = token else { return };
            string_count += 1;
            self.received_count += u64::from(
                string_count % 3 == 0 && payload.starts_with(&self.received_count.to_le_bytes()),
            );
        };
        self.subscriber.scan_replies(message_count, count_message).await?;
        ensure!(
            self.received_count == end_sequence,
            "message {} was lost or out of order",
            self.received_count
        );
        Ok(self.pipeline_depth)
    }
}
