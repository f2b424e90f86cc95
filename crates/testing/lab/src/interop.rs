//! Runs a client library's producer and consumers while the leader of their key is killed.
//!
//! The program is started as `PROGRAM ROLE PORT KEY`, and runs until it is killed. It prints `ID N`
//! for each message that it sends or receives. Any other output is a failure. The producer numbers
//! messages consecutively from 0. `ID` is checked only for a stream.
//!
//! | Queue | Role | Behaviour |
//! |---|---|---|
//! | `stream` | `produce` | Appends entries, one at a time. |
//! | | `work` | Creates the stream and the group `workers`, then reads and acknowledges. |
//! | | `tail` | Reads the stream from its first entry, blocking for new entries. |
//! | `list` | `push`, `pop` | Send and receive through a list. |
//! | `channel` | `publish`, `listen` | Send and receive through a channel. |
//! | `delayed` | `produce`, `work` | As for `stream`, but the worker deletes processed entries. |
//!
//! With `delayed`, messages that are not yet due are stored in the sorted set `KEY__queue`.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use braid_harness::{Client, Cluster, Node, Process, find_braid_binary, wait_until};

/// The number of messages that each role must process before the kill, and again after it.
const MESSAGES_PER_PHASE: usize = 100;
/// Retries are needed because leadership may move to a node with clients just after startup.
const MAX_ATTEMPTS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum QueueType {
    Stream,
    List,
    Channel,
    Delayed,
}

impl QueueType {
    /// The role names of the producer and the worker.
    fn role_names(self) -> [&'static str; 2] {
        match self {
            Self::Stream | Self::Delayed => ["produce", "work"],
            Self::List => ["push", "pop"],
            Self::Channel => ["publish", "listen"],
        }
    }

    /// Whether the worker would receive a message that is sent now.
    async fn is_worker_ready(self, client: &mut Client, key: &str) -> Result<bool> {
        Ok(match self {
            Self::Stream | Self::Delayed => {
                !client.send_command(&["XPENDING", key, "workers"]).await?.is_error()
            }
            Self::List => true,
            Self::Channel => {
                client
                    .run_command(&format!("PUBSUB NUMSUB {key}"))
                    .await?
                    .get_field(key)?
                    .as_integer()?
                    > 0
            }
        })
    }

    /// Whether the `consumers` have printed all of `sent_ids`, and the queue is drained.
    async fn is_drained(
        self,
        client: &mut Client,
        key: &str,
        sent_ids: &[String],
        consumers: &mut [Process],
    ) -> Result<bool> {
        let length_commands = match self {
            Self::Stream => return is_stream_consumed(client, key, sent_ids, consumers).await,
            Self::List => vec![format!("LLEN {key}")],
            Self::Channel => vec![],
            Self::Delayed => vec![format!("ZCARD {key}__queue"), format!("XLEN {key}")],
        };
        let mut is_drained = has_reached_message_count(consumers, sent_ids.len())?;
        for command in length_commands {
            is_drained &= client.run_command(&command).await?.as_integer()? == 0;
        }
        Ok(is_drained)
    }
}

#[derive(Debug, clap::Args)]
pub struct InteropTest {
    /// The type of queue that carries the messages
    #[arg(long, value_enum, default_value_t = QueueType::Stream)]
    queue: QueueType,
    /// The braid binary [default: braid, in this binary's directory]
    #[arg(long, value_name = "PROGRAM")]
    braid: Option<PathBuf>,
    /// The client program, or its interpreter
    program: PathBuf,
    /// The script to pass to the interpreter
    script: Option<PathBuf>,
}

impl InteropTest {
    pub async fn run(&self) -> Result<()> {
        let (start, binary) = (Instant::now(), find_braid_binary(self.braid.clone())?);
        let mut cluster = Cluster::start(&binary, 3, &["--partitions", "3"]).await?;
        for attempt in 1..=MAX_ATTEMPTS {
            let result = self.run_attempt(&mut cluster, &format!("jobs{attempt}")).await;
            if let Some(message_count) = result.with_context(|| cluster.sandbox.read_log_tails())? {
                println!(
                    "{message_count} messages, none lost or duplicated, in {:.1?}",
                    start.elapsed()
                );
                return Ok(());
            }
        }
        bail!("the home shard's leader changed before the kill in all {MAX_ATTEMPTS} attempts")
    }

    /// Returns the number of messages sent, or `None` if the key's leader changed before the kill.
    async fn run_attempt(&self, cluster: &mut Cluster, key: &str) -> Result<Option<usize>> {
        let target_index = find_home_leader(&mut cluster.nodes[0].connect().await?, key).await?;
        let [consumer_node, producer_node] =
            [1, 2].map(|offset| &cluster.nodes[(target_index + offset) % 3]);
        let mut client = consumer_node.connect().await?;

        let [producer_role, worker_role] = self.queue.role_names();
        let mut worker = self.spawn_role(cluster, worker_role, consumer_node, key)?;
        wait_until("the worker to be ready", async || {
            worker.check_running()?;
            Ok(self.queue.is_worker_ready(&mut client, key).await?.then_some(()))
        })
        .await?;
        let mut processes =
            vec![self.spawn_role(cluster, producer_role, producer_node, key)?, worker];
        if self.queue == QueueType::Stream {
            processes.push(self.spawn_role(cluster, "tail", consumer_node, key)?);
        }

        wait_for_message_count(&mut processes, MESSAGES_PER_PHASE).await?;
        if find_home_leader(&mut client, key).await? != target_index {
            return Ok(None);
        }
        cluster.nodes[target_index].kill()?;
        let sent_before_kill = read_printed_ids(&mut processes[0])?.len();
        wait_for_message_count(&mut processes, sent_before_kill + MESSAGES_PER_PHASE).await?;

        let sent_ids = read_printed_ids(&mut processes.remove(0))?;
        wait_until("the consumers to receive exactly the sent messages", async || {
            Ok(self
                .queue
                .is_drained(&mut client, key, &sent_ids, &mut processes)
                .await?
                .then_some(()))
        })
        .await?;
        Ok(Some(sent_ids.len()))
    }

    fn spawn_role(&self, cluster: &Cluster, role: &str, node: &Node, key: &str) -> Result<Process> {
        let mut command = cluster.sandbox.build_command(&self.program);
        command.args(self.script.as_ref().map(std::path::absolute).transpose()?);
        command.args([role, &node.resp_address.port().to_string(), key]);
        cluster.sandbox.spawn(&format!("{key}-{role}"), &mut command)
    }
}

/// Returns the index of the node that leads the home shard of `key`, without creating `key`.
async fn find_home_leader(client: &mut Client, key: &str) -> Result<usize> {
    client.run_command(&format!("XADD {{{key}}}neighbour * n 0")).await?;
    let leader = wait_until("the home shard to have a leader", async || {
        let partitions =
            client.run_command(&format!("BRAID.PARTITIONS {{{key}}}neighbour")).await?;
        let home = partitions.as_array()?.first().context("the stream has no partition")?;
        Ok(home.get_field("leader")?.as_integer().ok())
    });
    Ok(usize::try_from(leader.await? - 1)?)
}

/// Reads the IDs that `process` has printed. Fails if it exited, or skipped or repeated a number.
fn read_printed_ids(process: &mut Process) -> Result<Vec<String>> {
    process.check_running()?;
    let log = process.read_log();
    let lines = log.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'));
    let ids = lines.enumerate().map(|(number, line)| {
        let id = line.strip_suffix(&format!(" {number}"));
        id.map(Into::into).with_context(|| format!("expected entry {number}, got {line:?}"))
    });
    ids.collect()
}

fn has_reached_message_count(processes: &mut [Process], message_count: usize) -> Result<bool> {
    processes.iter_mut().try_fold(true, |has_reached, process| {
        Ok(has_reached & (read_printed_ids(process)?.len() >= message_count))
    })
}

async fn wait_for_message_count(processes: &mut [Process], message_count: usize) -> Result<()> {
    let description = format!("every role to process {message_count} messages");
    wait_until(&description, async || {
        Ok(has_reached_message_count(processes, message_count)?.then_some(()))
    })
    .await
}

/// Whether every consumer has printed the whole stream, and no entry is pending.
async fn is_stream_consumed(
    client: &mut Client,
    key: &str,
    sent_ids: &[String],
    consumers: &mut [Process],
) -> Result<bool> {
    let entries = client.run_command(&format!("XRANGE {key} - +")).await?;
    let ids = entries.as_array()?.iter().map(|entry| {
        Ok(entry.as_array()?.first().context("an entry has no ID")?.as_text()?.to_owned())
    });
    let stream_ids = ids.collect::<Result<Vec<_>>>()?;
    ensure!(
        stream_ids.starts_with(sent_ids),
        "the stream does not start with the IDs that XADD returned"
    );
    let pending = client.run_command(&format!("XPENDING {key} workers - + 1")).await?;
    let mut is_drained = pending.as_array()?.is_empty();
    for consumer in consumers {
        is_drained &= read_printed_ids(consumer)? == stream_ids;
    }
    Ok(is_drained)
}
