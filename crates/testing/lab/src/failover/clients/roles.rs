//! Implements the loop that each kind of stream client runs until the run stops.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use braid_checker::{Action, Failure, Tag};
use braid_harness::Value;
use braid_protocol::EntryId;
use rand::RngExt;
use rand::rngs::StdRng;
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::session::{Reply, Session};
use crate::failover::scenario::Load;
use crate::failover::streams::{self, EVENTS, GROUP, PROBE, RESULTS, StreamKeys, VALUE_FIELD};

const READ_COUNT: usize = 500;
const READ_BLOCK_TIMEOUT: Duration = Duration::from_secs(2);
const GROUP_READ_COUNT: usize = 100;
const GROUP_BLOCK_TIMEOUT_MS: u32 = 200;
const CLAIM_MIN_IDLE_MS: u32 = 300;
const SMALL_VALUE_BYTES: usize = 32;
const FLOOD_PIPELINE_DEPTH: usize = 200;

pub struct StreamClient {
    /// The client's writer ID and consumer name.
    pub id: u32,
    pub session: Session,
    pub keys: StreamKeys,
    pub load: Load,
    pub rng: StdRng,
    pub last_serial: u32,
}

impl StreamClient {
    fn is_running(&self) -> bool {
        !self.session.shared.is_stopping()
    }

    fn generate_tag(&mut self) -> Tag {
        self.last_serial += 1;
        Tag { writer: self.id, serial: self.last_serial }
    }

    fn build_xadd(&self, stream_index: usize, tag: Tag) -> Vec<Vec<u8>> {
        let mut args = vec!["XADD".to_owned(), self.keys[stream_index].clone()];
        if stream_index == EVENTS && self.load.idempotent {
            args.extend(["IDMP".to_owned(), tag.writer.to_string(), tag.serial.to_string()]);
        }
        let value_bytes =
            if stream_index == EVENTS { self.load.value_bytes as usize } else { SMALL_VALUE_BYTES };
        let args = args.into_iter().chain(["*".to_owned(), VALUE_FIELD.to_owned()]);
        args.map(String::into_bytes).chain([tag.to_payload(value_bytes)]).collect()
    }

    fn record_add(&mut self, stream_index: usize, tag: Tag, reply: &Reply) -> Result<()> {
        self.session.record_call(
            stream_index,
            reply,
            Action::Add { tag, outcome: reply.parse(streams::parse_id)? },
        );
        Ok(())
    }

    /// Sends a pipeline every `write_interval`. `nodes` are the client's own node, and the node for
    /// idempotent retries.
    pub async fn produce_entries(
        &mut self,
        write_interval: Duration,
        nodes: [(u16, SocketAddr); 2],
    ) -> Result<()> {
        sleep(write_interval.mul_f64(self.rng.random())).await;
        let mut ticker = interval(write_interval);
        ticker.set_missed_tick_behavior(MissedTickBehavior::Skip);
        while self.is_running() {
            ticker.tick().await;
            let mut tags: Vec<_> = (0..self.load.pipeline).map(|_| self.generate_tag()).collect();
            for node in nodes.into_iter().cycle() {
                self.session.switch_node(node);
                let commands: Vec<_> =
                    tags.iter().map(|&tag| self.build_xadd(EVENTS, tag)).collect();
                let replies = self.session.send_pipeline(&commands).await?;
                for (&tag, reply) in tags.iter().zip(&replies) {
                    self.record_add(EVENTS, tag, reply)?;
                }
                let mut replies = replies.iter();
                tags.retain(|_| replies.next().is_none_or(|reply| reply.outcome.is_err()));
                if tags.is_empty() || !self.load.idempotent || !self.is_running() {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Tails the events stream with a blocking `XREAD`.
    pub async fn tail_stream(&mut self) -> Result<()> {
        let mut after = EntryId::MIN;
        while self.is_running() {
            let (block_ms, key) = (READ_BLOCK_TIMEOUT.as_millis(), &self.keys[EVENTS]);
            let command_line =
                format!("XREAD COUNT {READ_COUNT} BLOCK {block_ms} STREAMS {key} {after}");
            let Some(reply) = self.session.send_command(&command_line).await? else { continue };
            let mut outcome = reply.parse(streams::parse_read_reply)?;
            if outcome.as_ref().is_ok_and(Vec::is_empty)
                && reply.latency() < READ_BLOCK_TIMEOUT.mul_f64(0.99)
            {
                outcome = Err(Failure::Rejected(
                    "XREAD returned no entries before its BLOCK timeout".into(),
                ));
            }
            let action = Action::Read { after, count: READ_COUNT, outcome };
            after = action.entries().last().map_or(after, |entry| entry.id);
            self.session.record_call(EVENTS, &reply, action);
        }
        Ok(())
    }

    /// Reads entries, writes a result and acknowledges them. Leaves some pending for `XAUTOCLAIM`.
    pub async fn consume_entries(&mut self) -> Result<()> {
        let (consumer, key) = (self.id, self.keys[EVENTS].clone());
        while self.is_running() {
            let is_claim = self.rng.random_bool(0.1);
            let command_line = if is_claim {
                format!("XAUTOCLAIM {key} {GROUP} {consumer} {CLAIM_MIN_IDLE_MS} 0 COUNT 1000")
            } else {
                let options = format!("COUNT {GROUP_READ_COUNT} BLOCK {GROUP_BLOCK_TIMEOUT_MS}");
                format!("XREADGROUP GROUP {GROUP} {consumer} {options} STREAMS {key} >")
            };
            let Some(reply) = self.session.send_command(&command_line).await? else { continue };
            let action = if is_claim {
                let outcome =
                    reply.parse(|reply| streams::parse_entries(streams::get_element(reply, 1)?))?;
                Action::Claim { consumer, outcome }
            } else {
                let outcome = reply.parse(streams::parse_read_reply)?;
                Action::Deliver { consumer, count: GROUP_READ_COUNT, outcome }
            };
            let ids: Vec<_> = action.entries().iter().map(|entry| entry.id).collect();
            self.session.record_call(EVENTS, &reply, action);
            if !ids.is_empty() && self.rng.random_bool(0.95) {
                self.write_result_and_ack(ids).await?;
            }
        }
        Ok(())
    }

    async fn write_result_and_ack(&mut self, ids: Vec<EntryId>) -> Result<()> {
        let tag = self.generate_tag();
        let ack = ["XACK", &self.keys[EVENTS], GROUP].map(str::to_owned).into_iter();
        let ack = ack.chain(ids.iter().map(EntryId::to_string)).map(String::into_bytes).collect();
        if let [add_reply, ack_reply] =
            &self.session.send_pipeline(&[self.build_xadd(RESULTS, tag), ack]).await?[..]
        {
            self.record_add(RESULTS, tag, add_reply)?;
            let action = Action::Ack {
                ids,
                preceding_writes: vec![tag],
                outcome: ack_reply.parse(parse_count)?,
            };
            self.session.record_call(EVENTS, ack_reply, action);
        }
        Ok(())
    }

    /// Mixes single writes with non-blocking reads, which detect a stale leader.
    pub async fn probe_stream(
        &mut self,
        max_call_count: usize,
        mean_interval: Duration,
    ) -> Result<()> {
        let (mut after, key) = (EntryId::MIN, self.keys[PROBE].clone());
        while self.is_running() && self.session.calls.len() < max_call_count {
            sleep(mean_interval.mul_f64(self.rng.random_range(0.0..2.0))).await;
            match self.rng.random_range(0..3) {
                0 => {
                    let tag = self.generate_tag();
                    for reply in self.session.send_pipeline(&[self.build_xadd(PROBE, tag)]).await? {
                        self.record_add(PROBE, tag, &reply)?;
                    }
                }
                1 => {
                    let Some(reply) = self.session.send_command(&format!("XLEN {key}")).await?
                    else {
                        continue;
                    };
                    self.session.record_call(
                        PROBE,
                        &reply,
                        Action::Length { outcome: reply.parse(parse_count)? },
                    );
                }
                _ => {
                    let command_line = format!("XRANGE {key} ({after} + COUNT {READ_COUNT}");
                    let Some(reply) = self.session.send_command(&command_line).await? else {
                        continue;
                    };
                    let outcome = reply.parse(streams::parse_entries)?;
                    let action = Action::Read { after, count: READ_COUNT, outcome };
                    after = action.entries().last().map_or(after, |entry| entry.id);
                    self.session.record_call(PROBE, &reply, action);
                }
            }
        }
        Ok(())
    }

    /// Writes at the maximum rate, without recording the calls.
    pub async fn write_unthrottled(&mut self) -> Result<()> {
        let value = "x".repeat(self.load.value_bytes as usize);
        let command_line = format!("XADD flood:{} MAXLEN ~ 10000 * {VALUE_FIELD} {value}", self.id);
        let commands = vec![command_line.split(' ').collect::<Vec<_>>(); FLOOD_PIPELINE_DEPTH];
        while self.is_running() {
            let replies = self.session.send_pipeline(&commands).await?;
            self.last_serial += replies.iter().filter(|reply| reply.outcome.is_ok()).count() as u32;
        }
        Ok(())
    }
}

fn parse_count(reply: &Value) -> Result<u64> {
    Ok(reply.as_integer()?.try_into()?)
}
