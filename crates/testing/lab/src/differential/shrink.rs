//! Shrinks a failing transcript to a minimal set of commands that reproduces the mismatch.

use std::time::Duration;

use anyhow::Result;

use super::record::{ScriptSource, record_script};
use super::replay::{Mismatch, replay_transcript};
use super::session::{DEFAULT_BLOCK_ENTRIES, Server};
use super::transcript::{Line, Protocol, Transcript};

/// Shorter than the normal reply timeout, because no other scripts run during shrinking.
const SHRINK_REPLY_TIMEOUT: Duration = Duration::from_secs(2);

/// The Redis reference server, the candidate server that must match it, and their protocol.
#[derive(Clone, Debug)]
pub struct ServerPair {
    pub redis: Server,
    pub candidate: Server,
    pub protocol: Protocol,
}

/// A transcript and the candidate's first mismatch with it.
#[derive(Debug)]
pub struct Failure {
    pub transcript: Transcript,
    pub mismatch: Mismatch,
}

impl ServerPair {
    pub async fn reset(&self, block_entries: u32) -> Result<()> {
        self.redis.reset(block_entries).await?;
        self.candidate.reset(block_entries).await
    }

    /// Records `script` on Redis and replays it on the candidate. Returns the transcript and the
    /// first mismatch, if any.
    pub async fn compare_script(
        &self,
        script: &Transcript,
        reply_timeout: Duration,
    ) -> Result<(Transcript, Option<Mismatch>)> {
        let transcript =
            record_script(&self.redis, self.protocol, script, ScriptSource::Generated).await?;
        let mismatch =
            replay_transcript(&self.candidate, self.protocol, &transcript, reply_timeout).await?;
        Ok((transcript, mismatch))
    }

    /// Removes ever smaller chunks of commands while the same command still mismatches. Flushes
    /// both servers repeatedly. A `failure` that does not reproduce is returned without shrinking.
    pub async fn shrink_failure(
        &self,
        mut failure: Failure,
        block_entries: u32,
    ) -> Result<Failure> {
        let config_command = format!("CONFIG SET stream-node-max-entries {block_entries}");
        let reply = Line::Reply { client: "a".into(), only_protocol: None, text: "+OK".into() };
        failure.transcript.0.splice(..0, [Line::from_command("a", config_command), reply]);
        failure.mismatch.line_index += 2;
        let mut script = failure.to_script();
        match self.reproduce_failure(&script, &failure).await? {
            Some(reproduced) => failure = reproduced,
            None => {
                println!("# The mismatch did not reproduce, so the full script is shown.");
                return Ok(failure);
            }
        }
        let mut chunk_len = script.len().div_ceil(2);
        loop {
            let (previous_len, mut end) = (script.len(), script.len());
            while end > 0 {
                let start = end.saturating_sub(chunk_len);
                let reduced_script = [&script[..start], &script[end..]].concat();
                if let Some(reduced_failure) =
                    self.reproduce_failure(&reduced_script, &failure).await?
                {
                    (script, failure) = (reduced_script, reduced_failure);
                }
                end = start;
            }
            if chunk_len == 1 && script.len() == previous_len {
                return Ok(failure);
            }
            chunk_len = chunk_len.div_ceil(2);
        }
    }

    async fn reproduce_failure(
        &self,
        script: &[Line],
        original: &Failure,
    ) -> Result<Option<Failure>> {
        self.reset(DEFAULT_BLOCK_ENTRIES).await?;
        let (transcript, mismatch) =
            self.compare_script(&Transcript(script.into()), SHRINK_REPLY_TIMEOUT).await?;
        let mismatch = mismatch.filter(|mismatch| mismatch.command == original.mismatch.command);
        Ok(mismatch.map(|mismatch| Failure { transcript, mismatch }))
    }
}

impl Failure {
    /// Returns the script lines that precede the mismatch, without the recorded replies.
    pub fn to_script(&self) -> Vec<Line> {
        let preceding_lines = self.transcript.0.iter().take(self.mismatch.line_index);
        preceding_lines.filter(|line| !line.is_recorded()).cloned().collect()
    }
}
