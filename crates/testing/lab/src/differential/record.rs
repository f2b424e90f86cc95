//! Runs a script on Redis and records the replies as a transcript.
//!
//! Redis serves a blocked reader synchronously with the write that wakes it, and Braid does so
//! asynchronously. So while a reader is blocked, commands are sent one at a time, and each is
//! followed by the replies that it unblocked.

use std::time::Duration;

use anyhow::{Context, Result};
use braid_harness::DEFAULT_TIMEOUT;

use super::races::OutgoingCommand;
use super::reply::{is_matching_reply, to_expected_reply};
use super::session::{DEFAULT_BLOCK_ENTRIES, Server, Session};
use super::transcript::{Command, Line, Protocol, Transcript};

struct Recorder<'a> {
    session: Session<'a>,
    lines: Vec<Line>,
    /// The previously recorded replies to the current command. Their bounds are kept if they match.
    previous_replies: &'a [Line],
    source: ScriptSource,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ScriptSource {
    /// The script is run unmodified.
    Fixed,
    /// The script may race with a blocked reader, so commands are inserted to prevent the race.
    Generated,
}

/// Records `script` in each protocol, flushing Redis before each recording.
pub async fn record_both_protocols(redis: &Server, script: &Transcript) -> Result<Transcript> {
    let record_protocol = async |protocol| {
        redis.reset(DEFAULT_BLOCK_ENTRIES).await?;
        record_script(redis, protocol, script, ScriptSource::Fixed).await
    };
    Transcript::merge(
        record_protocol(Protocol::Resp2).await?,
        record_protocol(Protocol::Resp3).await?,
    )
}

/// Runs `script` and returns it with the observed replies, which replace any existing ones.
pub async fn record_script(
    redis: &Server,
    protocol: Protocol,
    script: &Transcript,
    source: ScriptSource,
) -> Result<Transcript> {
    let session = Session::new(redis, protocol);
    let mut recorder = Recorder { session, lines: Vec::new(), previous_replies: &[], source };
    let mut remaining_lines = &script.0[..];
    while let Some(line) = remaining_lines.first() {
        let pipeline = Line::get_leading_pipeline(remaining_lines);
        remaining_lines = &remaining_lines[pipeline.len().max(1)..];
        recorder.previous_replies = &remaining_lines
            [..remaining_lines.iter().take_while(|line| line.is_recorded()).count()];
        match line {
            Line::Comment(_) => recorder.lines.push(line.clone()),
            Line::Sleep { ms } => {
                tokio::time::sleep(Duration::from_millis(*ms)).await;
                recorder.lines.push(line.clone());
                recorder.collect_pending_replies().await?;
            }
            Line::Send { client, .. } => recorder.record_pipeline(client, &pipeline).await?,
            Line::Reply { .. } | Line::Blocked { .. } => {}
        }
    }
    for client in recorder.session.list_pending_clients() {
        recorder.unblock_client(&client).await?;
    }
    Ok(Transcript(recorder.lines))
}

impl Recorder<'_> {
    async fn record_pipeline(&mut self, client: &str, pipeline: &[&Command]) -> Result<()> {
        let can_pipeline = self.session.list_pending_clients().is_empty()
            && pipeline.iter().filter(|command| command.can_block_indefinitely()).count() < 2
            && !pipeline.iter().any(|command| command.is_braid_only());
        for chunk in pipeline.chunks(if can_pipeline { pipeline.len() } else { 1 }) {
            self.unblock_client(client).await?;
            match chunk {
                [setting] if setting.is_braid_only() => {
                    self.record_braid_setting(client, setting).await?
                }
                [command] if self.source == ScriptSource::Generated => {
                    self.send_without_races(client, command).await?;
                }
                _ => self.send_commands(client, chunk).await?,
            }
        }
        Ok(())
    }

    /// Sends `command`. Unblocks readers that it could race with first, and afterwards reissues
    /// reads whose consumer it may have removed.
    async fn send_without_races(&mut self, client: &str, command: &Command) -> Result<()> {
        let outgoing =
            OutgoingCommand::new(client, command, self.session.get_queued_commands(client));
        for (reader, read) in self.list_blocked_reads() {
            if outgoing.can_race_with_read(&reader, &read) {
                self.unblock_client(&reader).await?;
            }
        }
        self.send_commands(client, &[command]).await?;
        for (reader, read) in self.list_blocked_reads() {
            if outgoing.can_remove_consumer(&read) {
                self.unblock_client(&reader).await?;
                self.send_commands(&reader, &[&read]).await?;
            }
        }
        Ok(())
    }

    fn list_blocked_reads(&self) -> Vec<(String, Command)> {
        let waiting = self.session.list_pending_clients().into_iter();
        waiting
            .filter_map(|name| {
                Some((name.clone(), self.session.get_pending_command(&name)?.clone()))
            })
            .collect()
    }

    /// Records a Braid-only `setting` only for an existing stream, where it affects no later reply.
    async fn record_braid_setting(&mut self, client: &str, setting: &Command) -> Result<()> {
        let key = setting.words().nth(1).context("a BRAID command has no key argument")?;
        if self.session.has_stream(client, key).await? {
            self.lines.push(Line::from_command(client, &setting.0));
            self.record_reply(client, "+OK");
        }
        Ok(())
    }

    async fn unblock_client(&mut self, client: &str) -> Result<()> {
        while self.session.get_pending_command(client).is_some() {
            let unblock_command = Command(format!("CLIENT UNBLOCK @{client}"));
            self.send_commands(&format!("{client:.1}0"), &[&unblock_command]).await?;
        }
        Ok(())
    }

    async fn send_commands(&mut self, client: &str, pipeline: &[&Command]) -> Result<()> {
        self.session.send_commands(client, pipeline).await?;
        self.lines.extend(pipeline.iter().enumerate().map(|(index, &command)| Line::Send {
            client: client.into(),
            command: command.clone(),
            is_pipelined: index > 0,
        }));
        self.collect_replies(client).await?;
        if self.session.get_pending_command(client).is_some() {
            self.lines.push(Line::Blocked { client: client.into() });
        }
        self.collect_pending_replies().await
    }

    async fn collect_pending_replies(&mut self) -> Result<()> {
        for client in self.session.list_pending_clients() {
            self.collect_replies(&client).await?;
        }
        Ok(())
    }

    /// Records the replies of `client` until none is pending or the connection is blocked.
    async fn collect_replies(&mut self, client: &str) -> Result<()> {
        while let Some(command) = self.session.get_pending_command(client) {
            let reply = if command.can_block_indefinitely() {
                self.session.read_reply_unless_blocked(client).await?
            } else {
                Some(
                    self.session
                        .read_reply(client, DEFAULT_TIMEOUT)
                        .await?
                        .context("Redis reply timed out")?,
                )
            };
            let Some(reply) = reply else { break };
            self.record_reply(client, &reply);
        }
        Ok(())
    }

    fn record_reply(&mut self, client: &str, observed: &str) {
        let previous_text = self.previous_replies.iter().find_map(|line| match line {
            Line::Reply { text, .. } if is_matching_reply(text, observed) => Some(text.clone()),
            _ => None,
        });
        let text = previous_text.unwrap_or_else(|| to_expected_reply(observed));
        self.lines.push(Line::Reply { client: client.into(), only_protocol: None, text });
    }
}
