//! Runs the queue workload against a router.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use braid_checker::queues::{
    self, ACK_TIMEOUT, Dataset, Item, KeyType, MAX_DELIVERIES, Op, OpResult, Origin, QueueCall,
    QueueKey, Script,
};
use braid_checker::{Outcome, Tag};
use braid_cluster::Topology;
use braid_protocol::command::{
    AddOptions, End, GroupOp, GroupSetting, KeyOp, ListOp, Move, StreamOp, Transfer, Ttl,
};
use braid_protocol::{BatchBuilder, Command, Key, Reply};
use braid_router::{Append, BlockTimeout, Error, Request, Response};
use tokio::time::sleep;

use crate::connection::{Connection, build_unknown_outcome};
use crate::run_state::NOT_ENDED;
use crate::streams::{GROUP, PARTITION_KEY, Stream, VALUE_FIELD};

const VALUE_BYTES: usize = 32;
const BLOCK_TIMEOUT: BlockTimeout = BlockTimeout::For(Duration::from_millis(200));

/// The hash tags of the workload's keys. They are set after bootstrap, if the workload is enabled.
#[derive(Clone, Default)]
pub struct QueueWorkload(Arc<OnceLock<Vec<String>>>);

impl QueueWorkload {
    /// Spreads the keys over as many home shards as possible. `salt` varies their order per seed.
    pub fn assign_hash_tags(&self, topology: &Topology, salt: u16) {
        let (mut hash_tags, mut homes) = (Vec::new(), Vec::new());
        for hash_tag in (0..100).map(|number| format!("{salt}.{number}")) {
            let home = topology.home_shard(&Key::new(0, hash_tag.clone()));
            if homes.len() < QueueKey::HOME_COUNT && !homes.contains(&home) {
                homes.push(home);
                hash_tags.push(hash_tag);
            }
        }
        self.0.get_or_init(|| hash_tags);
    }

    pub fn is_enabled(&self) -> bool {
        self.0.get().is_some()
    }

    pub fn build_key(&self, queue_key: QueueKey) -> Key {
        Key::new(
            0,
            queue_key
                .format_name(self.0.get().expect("the hash tags are assigned before any call")),
        )
    }

    pub fn list_streams(&self) -> Vec<Stream> {
        let queue_keys =
            QueueKey::iter_all().filter(|it| self.is_enabled() && it.key_type() == KeyType::Stream);
        queue_keys.map(|queue_key| self.build_stream(queue_key)).collect()
    }

    fn build_stream(&self, queue_key: QueueKey) -> Stream {
        Stream::from_key(self.build_key(queue_key))
    }

    /// Runs `script` until it ends or the connection drains. `get_think_time` scales its delays.
    pub async fn run_script(
        &self,
        mut script: Script,
        mut connection: Connection,
        get_think_time: impl Fn() -> Duration,
    ) {
        while self.is_enabled() {
            sleep(get_think_time().mul_f64(script.draw_think_time())).await;
            let Some(ops) =
                script.generate_call().filter(|_| !connection.drain_signal.is_cancelled())
            else {
                return;
            };
            let call_index = {
                let state = &mut *connection.state.lock();
                let (node, sent_at, ops) = (connection.node, state.next_timestamp(), ops.clone());
                state.queue_calls.push(QueueCall {
                    node,
                    sent_at,
                    completed_at: NOT_ENDED,
                    ops,
                    outcome: build_unknown_outcome(),
                });
                state.queue_calls.len() - 1
            };
            let outcome = self.execute_ops(&mut connection, &ops).await;
            let state = &mut *connection.state.lock();
            let completed_at = state.next_timestamp();
            if outcome.is_err() {
                state
                    .allow_slow_transaction(connection.node, state.queue_calls[call_index].sent_at);
            }
            let call = &mut state.queue_calls[call_index];
            (call.completed_at, call.outcome) = (completed_at, outcome);
            script.handle_reply(call);
        }
    }

    async fn execute_ops(&self, connection: &mut Connection, ops: &[Op]) -> Outcome<Vec<OpResult>> {
        let Connection { client, drain_signal, .. } = connection;
        let results = match (ops, self.build_request(ops[0])) {
            ([Op::Deliver | Op::Move { is_blocking: true, .. }], Request::Command(command)) => {
                Ok(vec![
                    client
                        .run_blocking_read(command, BLOCK_TIMEOUT, || {}, drain_signal.cancelled())
                        .await,
                ])
            }
            ([_], request) => Ok(client.run_pipeline(vec![request]).await),
            _ => {
                let requests = ops.iter().map(|&op| self.build_request(op)).collect();
                let results = client.run_transaction(Vec::new(), requests).await;
                results.map(|results| results.expect("no key is watched"))
            }
        };
        client.clear_failed_write();
        let parse_result = |(&op, result): (&Op, Result<Response, Error>)| match (op, result) {
            (Op::Rename { .. }, Err(Error::Rejected(it))) if it.message == "no such key" => {
                Ok(OpResult::default())
            }
            (_, result) => result.map(|response| parse_op_result(op, &response)),
        };
        let op_results =
            results.and_then(|results| ops.iter().zip(results).map(parse_result).collect());
        op_results.map_err(|error| connection.state.lock().classify_error(connection.node, &error))
    }

    pub fn build_request(&self, op: Op) -> Request {
        let build_list_command =
            |queue_key, op| Command::List { key: self.build_key(queue_key), ops: vec![op] };
        let build_counter_command =
            |op| Command::Key { key: self.build_key(QueueKey::Counter), op };
        let build_data_key = |dataset, side| self.build_key(QueueKey::Data(dataset, side));
        let tasks = self.build_stream(QueueKey::Tasks);
        Request::Command(match op {
            Op::Add(queue_key, tag) if queue_key.key_type() == KeyType::Stream => {
                let (key, value) =
                    (queues::get_partition_key(tag).to_string(), tag.to_payload(VALUE_BYTES));
                let mut entries = BatchBuilder::default();
                entries.push([PARTITION_KEY, key.as_bytes(), VALUE_FIELD, &value].into_iter());
                let (key, options) = (self.build_key(queue_key), AddOptions::default());
                return Request::Append(Append { key, options, entries });
            }
            Op::Add(queue_key, tag) => {
                let items = [tag.to_payload(VALUE_BYTES).into()].into();
                build_list_command(queue_key, ListOp::Push { end: End::Back, items, create: true })
            }
            Op::Increment => build_counter_command(KeyOp::Increment(1)),
            Op::Count(queue_key) => match queue_key.key_type() {
                KeyType::String => build_counter_command(KeyOp::Get { ttl: Ttl::Keep }),
                KeyType::List => build_list_command(queue_key, ListOp::Len),
                KeyType::Stream => self.build_stream(queue_key).build_command(StreamOp::Len),
            },
            Op::List(queue_key) if queue_key.key_type() == KeyType::Stream => {
                self.build_stream(queue_key).build_full_xrange()
            }
            Op::List(queue_key) => {
                build_list_command(queue_key, ListOp::Range { start: 0, stop: -1 })
            }
            Op::Move { from, .. } => {
                let [from, to] =
                    [from, from.to_opposite()].map(|side| build_data_key(Dataset::Items, side));
                let (from_end, to_end) = (End::Front, End::Back);
                Command::Move(Box::new(Move {
                    from,
                    to,
                    from_end,
                    to_end,
                    count: None,
                    has_blocked: false,
                }))
            }
            Op::Rename { dataset, from } => {
                let [from, to] =
                    [from, from.to_opposite()].map(|side| build_data_key(dataset, side));
                Command::Rename(Box::new(Transfer { from, to, replace: true }))
            }
            Op::Copy { dataset, from } => {
                let (from, to) =
                    (build_data_key(dataset, from), self.build_key(QueueKey::CopyTarget(dataset)));
                Command::Copy(Box::new(Transfer { from, to, replace: true }))
            }
            Op::Resize(queue_key, partition_count) => {
                self.build_stream(queue_key).build_set_partitions(partition_count)
            }
            Op::PartitionByKey => tasks.build_partition_by_key(),
            Op::CreateGroup(queue_key) => self.build_stream(queue_key).build_create_group(),
            Op::SetPolicy => {
                let changes = vec![
                    GroupSetting::Ordered(true),
                    GroupSetting::AckTimeoutMs(Some(ACK_TIMEOUT.as_millis() as u64)),
                    GroupSetting::MaxDeliveries(Some(MAX_DELIVERIES)),
                    GroupSetting::DeadLetter(Some(self.build_key(QueueKey::DeadLetters))),
                ];
                Command::Policy { key: tasks.key().clone(), group: GROUP.into(), changes }
            }
            Op::Deliver => tasks.build_xreadgroup(0, 10),
            Op::Ack(id) => tasks.build_group_command(GroupOp::Ack([id].into_iter().collect())),
            Op::CountPending => tasks.build_group_command(GroupOp::PendingSummary),
        })
    }
}

fn parse_op_result(op: Op, response: &Response) -> OpResult {
    let parse_list_item = |bytes: &[u8]| Item { tag: Tag::from_payload(bytes), ..Item::default() };
    let entries = response.iter().map(|(id, fields)| {
        let get_field = |name: &[u8]| fields.clone().find_value(name);
        let origin = get_field(b"braid-id").zip(get_field(b"braid-deliveries"));
        let origin = origin.and_then(|(id, deliveries)| Origin::parse(id, deliveries));
        Item { id, tag: get_field(VALUE_FIELD).and_then(Tag::from_payload), origin }
    });
    let (mut number, mut items) = (0, entries.collect::<Vec<_>>());
    match (op, &response.reply) {
        (Op::Rename { .. }, Reply::Ok) => number = 1,
        (Op::Count(_), Reply::Bytes(digits)) => {
            number = String::from_utf8_lossy(digits).parse().expect("the counter holds an integer");
        }
        (_, &Reply::Integer(count)) => number = count as u64,
        (_, Reply::PendingSummary(summary)) => number = summary.count,
        (_, Reply::Bytes(item)) => items.push(parse_list_item(item)),
        (_, Reply::Strings(values)) => {
            items.extend(values.iter().map(|item| parse_list_item(item)))
        }
        _ => {}
    }
    OpResult { number, items }
}
