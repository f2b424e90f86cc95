//! Manages the named connections of one session with a server.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use braid_harness::{Client, Cluster, DEFAULT_TIMEOUT, Redis, Value};
use tokio::time::{sleep, timeout};

use super::reply::ReplyFormatter;
use super::transcript::{Command, Protocol, unescape_word};

/// Redis's default for `stream-node-max-entries`.
pub const DEFAULT_BLOCK_ENTRIES: u32 = 100;

/// A server that the tester started and may flush.
#[derive(Clone, Debug)]
pub struct Server {
    addresses: Vec<SocketAddr>,
    pub(super) is_braid: bool,
}

impl Server {
    pub fn from_cluster(cluster: &Cluster) -> Self {
        Self { addresses: cluster.addresses(), is_braid: true }
    }

    pub async fn from_redis(redis: &Redis) -> Result<Self> {
        // Braid limits a block only by entry count, so disable Redis's byte limit.
        redis.connect().await?.run_command("CONFIG SET stream-node-max-bytes 0").await?;
        Ok(Self { addresses: vec![redis.address()], is_braid: false })
    }

    /// Deletes all keys, sets the block size to `block_entries` and restores the other settings.
    pub async fn reset(&self, block_entries: u32) -> Result<()> {
        let mut client = self.connect("a").await?;
        client.run_command("FLUSHALL").await?;
        client.run_command(&format!("CONFIG SET stream-node-max-entries {block_entries}")).await?;
        client.run_command("CONFIG SET stream-idmp-duration 100 stream-idmp-maxsize 100").await?;
        Ok(())
    }

    /// Connects to the node selected by the first letter of the connection's `name`.
    async fn connect(&self, name: &str) -> Result<Client> {
        let letter_index = name.bytes().next().unwrap_or_default().wrapping_sub(b'a');
        Client::connect(self.addresses[usize::from(letter_index) % self.addresses.len()]).await
    }
}

struct Connection {
    client: Client,
    client_id: i64,
    pending_commands: VecDeque<Command>,
    /// The commands queued since `MULTI`, whose replies `EXEC` returns.
    queued_commands: Vec<Command>,
}

pub struct Session<'a> {
    server: &'a Server,
    protocol: Protocol,
    connections: BTreeMap<String, Connection>,
    formatter: ReplyFormatter,
}

impl<'a> Session<'a> {
    pub fn new(server: &'a Server, protocol: Protocol) -> Self {
        Self {
            server,
            protocol,
            connections: BTreeMap::new(),
            formatter: ReplyFormatter::default(),
        }
    }

    async fn get_or_open_connection(&mut self, name: &str) -> Result<&mut Connection> {
        if !self.connections.contains_key(name) {
            let mut client = self.server.connect(name).await?;
            if self.protocol == Protocol::Resp3 {
                client.run_command("HELLO 3").await?;
            }
            let client_id = client.run_command("CLIENT ID").await?.as_integer()?;
            let (pending_commands, queued_commands) = Default::default();
            self.connections.insert(
                name.into(),
                Connection { client, client_id, pending_commands, queued_commands },
            );
        }
        self.connections.get_mut(name).context("connection not found in the session")
    }

    async fn encode_arguments(&mut self, command: &Command) -> Result<Vec<Vec<u8>>> {
        let mut arguments = Vec::new();
        for word in command.words() {
            arguments.push(match word.strip_prefix('@') {
                Some(other_name) => {
                    self.get_or_open_connection(other_name).await?.client_id.to_string().into()
                }
                None => unescape_word(word)?,
            });
        }
        Ok(arguments)
    }

    /// Sends `commands` on connection `name` in one write.
    pub async fn send_commands(&mut self, name: &str, commands: &[&Command]) -> Result<()> {
        for &command in commands {
            let arguments = self.encode_arguments(command).await?;
            let connection = self.get_or_open_connection(name).await?;
            connection.client.queue_command(&arguments);
            connection.pending_commands.push_back(command.clone());
        }
        self.get_or_open_connection(name).await?.client.flush().await
    }

    /// Returns the oldest command on connection `name` that has no reply yet.
    pub fn get_pending_command(&self, name: &str) -> Option<&Command> {
        self.connections.get(name)?.pending_commands.front()
    }

    /// Returns the commands that `EXEC` would run on connection `name`.
    pub fn get_queued_commands(&self, name: &str) -> &[Command] {
        self.connections.get(name).map_or(&[], |connection| &connection.queued_commands)
    }

    /// Lists the names of the connections that have a pending command.
    pub fn list_pending_clients(&self) -> Vec<String> {
        self.connections
            .keys()
            .filter(|name| self.get_pending_command(name).is_some())
            .cloned()
            .collect()
    }

    /// Whether `key` holds a stream in the database that connection `name` has selected.
    pub async fn has_stream(&mut self, name: &str, key: &str) -> Result<bool> {
        let client = &mut self.get_or_open_connection(name).await?.client;
        Ok(client.send_command(&[&b"TYPE"[..], &unescape_word(key)?]).await?.as_bytes()?
            == b"stream")
    }

    /// Reads the next reply in transcript format, or returns `None` after `reply_timeout`.
    pub async fn read_reply(
        &mut self,
        name: &str,
        reply_timeout: Duration,
    ) -> Result<Option<String>> {
        match timeout(reply_timeout, self.get_or_open_connection(name).await?.client.read_reply())
            .await
        {
            Ok(reply) => self.process_reply(name, reply?).await.map(Some),
            Err(_) => Ok(None),
        }
    }

    /// Reads the next reply, or returns `None` once the server reports the connection as blocked.
    pub async fn read_reply_unless_blocked(&mut self, name: &str) -> Result<Option<String>> {
        let start = Instant::now();
        while !self.is_blocked(name).await? {
            ensure!(
                start.elapsed() < DEFAULT_TIMEOUT,
                "connection {name} got no reply and did not block within {DEFAULT_TIMEOUT:?}"
            );
            if let Some(reply) = self.read_reply(name, Duration::from_millis(1)).await? {
                return Ok(Some(reply));
            }
        }
        Ok(None)
    }

    async fn is_blocked(&mut self, name: &str) -> Result<bool> {
        let list_command =
            format!("CLIENT LIST ID {}", self.get_or_open_connection(name).await?.client_id);
        // The observer uses the same node. Its name has a space, so no transcript can use it.
        let observer_name = format!("{name:.1} observer");
        let client_list = self
            .get_or_open_connection(&observer_name)
            .await?
            .client
            .run_command(&list_command)
            .await?;
        let flags =
            client_list.as_text()?.split(' ').find_map(|field| field.strip_prefix("flags="));
        Ok(flags.with_context(|| format!("the server closed connection {name}"))?.contains('b'))
    }

    async fn process_reply(&mut self, name: &str, reply: Value) -> Result<String> {
        let connection = self.get_or_open_connection(name).await?;
        let command = connection
            .pending_commands
            .pop_front()
            .context("received a reply with no pending command")?;
        let command_name = command.get_name();
        if matches!(&reply, Value::Simple(text) if text == "QUEUED") {
            connection.queued_commands.push(command);
            return Ok("+QUEUED".into());
        }
        let queued = match command_name.as_str() {
            "EXEC" | "DISCARD" | "RESET" => std::mem::take(&mut connection.queued_commands),
            _ => Vec::new(),
        };
        let previous_id_count = self.formatter.clock_id_count();
        let text = match (command_name.as_str(), reply) {
            ("EXEC", Value::Array(replies)) if replies.len() == queued.len() => {
                self.formatter.format_exec_reply(&queued, replies)
            }
            ("SCAN", Value::Array(page)) => {
                let merged_page = self.finish_scan(name, &command, page).await?;
                self.formatter.format_reply(&command, merged_page)
            }
            (_, reply) => self.formatter.format_reply(&command, reply),
        };
        if self.formatter.clock_id_count() > previous_id_count {
            // Advance the clock, so that a recreated stream cannot reuse an ID on only one server.
            sleep(Duration::from_millis(1)).await;
        }
        Ok(text)
    }

    /// Follows the server-specific cursor to its end, and returns all keys as one final page.
    async fn finish_scan(
        &mut self,
        name: &str,
        scan: &Command,
        mut page: Vec<Value>,
    ) -> Result<Value> {
        let (mut arguments, mut all_keys) = (self.encode_arguments(scan).await?, Vec::new());
        let start = Instant::now();
        loop {
            let [cursor, keys] = &page[..] else { return Ok(Value::Array(page)) };
            all_keys.extend_from_slice(keys.as_array()?);
            if cursor.as_bytes()? == b"0" {
                return Ok(Value::Array(vec![cursor.clone(), Value::Array(all_keys)]));
            }
            ensure!(
                start.elapsed() < DEFAULT_TIMEOUT,
                "SCAN did not return cursor 0 within {DEFAULT_TIMEOUT:?}"
            );
            *arguments.get_mut(1).context("SCAN has no cursor argument")? =
                cursor.as_bytes()?.into();
            page = self
                .get_or_open_connection(name)
                .await?
                .client
                .send_command(&arguments)
                .await?
                .as_array()?
                .into();
        }
    }
}
