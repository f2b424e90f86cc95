//! Runs the queue workload over RESP.

use anyhow::{Context, Result, ensure};
use braid_checker::Tag;
use braid_checker::queues::{self, Dataset, Item, KeyType, Op, OpResult, Origin, QueueKey, Script};
use braid_checker::queues::{ACK_TIMEOUT, MAX_DELIVERIES};
use braid_harness::{Client, Value};
use std::time::Duration;
use tokio::time::sleep;

use super::session::Session;
use crate::failover::streams::{self, GROUP, VALUE_FIELD};

/// The unit of a script's think time.
const THINK_TIME_UNIT: Duration = Duration::from_millis(40);
const KEY_FIELD: &str = "k";
const VALUE_BYTES: usize = 32;

/// The keys of the queue workload.
#[derive(Clone)]
pub struct QueueWorkload {
    /// One hash tag per home shard.
    hash_tags: Vec<String>,
}

impl QueueWorkload {
    /// The first home shard is the events stream's, so its faults also affect transactions.
    pub async fn create(client: &mut Client, shard_count: u16) -> Result<Self> {
        let home_count = QueueKey::HOME_COUNT.min(shard_count.into());
        let queues = Self { hash_tags: streams::find_hash_tags(client, home_count).await? };
        for op in queues::build_setup_ops() {
            client
                .send_command(&queues.build_command(op))
                .await?
                .into_result()
                .with_context(|| format!("{op:?}"))?;
        }
        Ok(queues)
    }

    /// Runs `script` until it ends or `should_stop` returns true.
    pub async fn run_script(
        &self,
        mut script: Script,
        session: &mut Session,
        should_stop: impl Fn(&Session) -> bool,
    ) -> Result<()> {
        while !should_stop(session) {
            sleep(THINK_TIME_UNIT.mul_f64(script.draw_think_time())).await;
            let Some(ops) = script.generate_call() else { break };
            let mut commands: Vec<_> = ops.iter().map(|&op| self.build_command(op)).collect();
            if ops.len() > 1 {
                commands.insert(0, vec!["MULTI".into()]);
                commands.push(vec!["EXEC".into()]);
            }
            let Some(reply) = session.send_pipeline(&commands).await?.pop() else { continue };
            let outcome = reply.parse(|reply| {
                let replies =
                    if ops.len() > 1 { reply.as_array()? } else { std::slice::from_ref(reply) };
                ensure!(replies.len() == ops.len(), "wrong reply count for {ops:?}: {reply:?}");
                ops.iter().zip(replies).map(|(&op, reply)| parse_op_result(op, reply)).collect()
            })?;
            script.handle_reply(session.record_queue_call(&reply, ops, outcome));
        }
        Ok(())
    }

    fn build_command(&self, op: Op) -> Vec<Vec<u8>> {
        let format_key = |key: QueueKey| key.format_name(&self.hash_tags);
        let format_data_key = |dataset, side| format_key(QueueKey::Data(dataset, side));
        let task_key = format_key(QueueKey::Tasks);
        let command_line = match op {
            Op::Add(key, tag) if key.key_type() == KeyType::Stream => {
                format!(
                    "XADD {} * {KEY_FIELD} {} {VALUE_FIELD}",
                    format_key(key),
                    queues::get_partition_key(tag)
                )
            }
            Op::Add(key, _) => format!("RPUSH {}", format_key(key)),
            Op::Increment => format!("INCR {}", format_key(QueueKey::Counter)),
            Op::Count(key) => match key.key_type() {
                KeyType::String => format!("GET {}", format_key(key)),
                KeyType::List => format!("LLEN {}", format_key(key)),
                KeyType::Stream => format!("XLEN {}", format_key(key)),
            },
            Op::List(key) if key.key_type() == KeyType::Stream => {
                format!("XRANGE {} - +", format_key(key))
            }
            Op::List(key) => format!("LRANGE {} 0 -1", format_key(key)),
            Op::Move { from, is_blocking } => {
                let [from, to] =
                    [from, from.to_opposite()].map(|side| format_data_key(Dataset::Items, side));
                match is_blocking {
                    true => format!("BLMOVE {from} {to} LEFT RIGHT 0.1"),
                    false => format!("LMOVE {from} {to} LEFT RIGHT"),
                }
            }
            Op::Rename { dataset, from } => {
                format!(
                    "RENAME {} {}",
                    format_data_key(dataset, from),
                    format_data_key(dataset, from.to_opposite())
                )
            }
            Op::Copy { dataset, from } => {
                format!(
                    "COPY {} {} REPLACE",
                    format_data_key(dataset, from),
                    format_key(QueueKey::CopyTarget(dataset))
                )
            }
            Op::Resize(key, count) => {
                format!("BRAID.STREAM {} PARTITIONS {count}", format_key(key))
            }
            Op::PartitionByKey => format!("BRAID.STREAM {task_key} PARTITION-BY {KEY_FIELD}"),
            Op::CreateGroup(key) => format!("XGROUP CREATE {} {GROUP} 0 MKSTREAM", format_key(key)),
            Op::SetPolicy => format!(
                "BRAID.GROUP {task_key} {GROUP} ORDERED yes ACK-TIMEOUT {} \
                 MAX-DELIVERIES {MAX_DELIVERIES} DEAD-LETTER {}",
                ACK_TIMEOUT.as_millis(),
                format_key(QueueKey::DeadLetters)
            ),
            Op::Deliver => {
                format!("XREADGROUP GROUP {GROUP} everyone COUNT 10 BLOCK 200 STREAMS {task_key} >")
            }
            Op::Ack(id) => format!("XACK {task_key} {GROUP} {id}"),
            Op::CountPending => format!("XPENDING {task_key} {GROUP}"),
        };
        let payload =
            if let Op::Add(_, tag) = op { Some(tag.to_payload(VALUE_BYTES)) } else { None };
        command_line.split(' ').map(Vec::from).chain(payload).collect()
    }
}

fn parse_op_result(op: Op, reply: &Value) -> Result<OpResult> {
    let (mut number, mut items) = (0, Vec::new());
    let parse_array = |array: &Value, parse_item: fn(&Value) -> Result<Item>| {
        array.as_array()?.iter().map(parse_item).collect::<Result<_>>()
    };
    match (op, reply) {
        (Op::Rename { .. }, _) => number = u64::from(!reply.is_error()),
        (_, _) if reply.is_null() => {}
        (_, Value::Integer(count)) => number = u64::try_from(*count)?,
        (Op::Count(_), _) => number = reply.as_text()?.parse()?,
        (Op::CountPending, _) => {
            number = streams::get_element(reply, 0)?.as_integer()?.try_into()?
        }
        (Op::List(key), _) if key.key_type() == KeyType::Stream => {
            items = parse_array(reply, parse_entry)?
        }
        (Op::List(_), _) => items = parse_array(reply, parse_list_item)?,
        (Op::Move { .. }, _) => items.push(parse_list_item(reply)?),
        (Op::Deliver, _) => {
            items =
                parse_array(streams::get_element(streams::get_element(reply, 0)?, 1)?, parse_entry)?
        }
        _ => ensure!(!reply.is_error(), "{op:?} failed with {reply:?}"),
    }
    Ok(OpResult { number, items })
}

fn parse_list_item(value: &Value) -> Result<Item> {
    Ok(Item { tag: Tag::from_payload(value.as_bytes()?), ..Item::default() })
}

fn parse_entry(entry: &Value) -> Result<Item> {
    let fields = streams::get_element(entry, 1)?;
    let get_field = |field_name| fields.get_field(field_name).and_then(Value::as_bytes).ok();
    let origin = get_field("braid-id").zip(get_field("braid-deliveries"));
    Ok(Item {
        id: streams::parse_id(streams::get_element(entry, 0)?)?,
        tag: get_field(VALUE_FIELD).and_then(Tag::from_payload),
        origin: origin.and_then(|(id, deliveries)| Origin::parse(id, deliveries)),
    })
}
