//! Replays a transcript on a server and stops at the first mismatch.

use std::fmt;
use std::time::Duration;

use anyhow::Result;

use super::reply::{is_matching_reply, to_expected_reply};
use super::session::{Server, Session};
use super::transcript::{Command, Line, Protocol, Transcript};

/// The number of comma-separated elements of a long reply shown before the first difference.
const DIFF_CONTEXT_ELEMENTS: usize = 8;

#[derive(Clone, Debug)]
pub struct Mismatch {
    /// The index of the transcript line that did not match.
    pub line_index: usize,
    pub command: Command,
    pub expected: String,
    pub observed: String,
}

/// Returns the first mismatch, if any. A reply that exceeds `reply_timeout` counts as missing.
pub async fn replay_transcript(
    server: &Server,
    protocol: Protocol,
    transcript: &Transcript,
    reply_timeout: Duration,
) -> Result<Option<Mismatch>> {
    let mut session = Session::new(server, protocol);
    let mut lines = transcript.0.iter().enumerate();
    while let Some((line_index, line)) = lines.next() {
        let (client, expected) = match line {
            Line::Reply { client, only_protocol, text }
                if only_protocol.is_none_or(|only_protocol| only_protocol == protocol) =>
            {
                (client, Some(text))
            }
            Line::Blocked { client } => (client, None),
            Line::Send { command, .. } if command.is_braid_only() && !server.is_braid => {
                lines.next();
                continue;
            }
            Line::Send { client, .. } => {
                let pipeline = Line::get_leading_pipeline(&transcript.0[line_index..]);
                session.send_commands(client, &pipeline).await?;
                lines.by_ref().take(pipeline.len() - 1).for_each(drop);
                continue;
            }
            Line::Sleep { ms } => {
                tokio::time::sleep(Duration::from_millis(*ms)).await;
                continue;
            }
            Line::Comment(_) | Line::Reply { .. } => continue,
        };
        let Some(command) = session.get_pending_command(client).cloned() else {
            anyhow::bail!("line {}: {client} has no pending command", line_index + 1);
        };
        let observed = match expected {
            Some(_) => session.read_reply(client, reply_timeout).await,
            None => session.read_reply_unless_blocked(client).await,
        };
        let observed = match (expected, observed) {
            (None, Ok(None)) => continue,
            (Some(expected), Ok(Some(observed))) if is_matching_reply(expected, &observed) => {
                continue;
            }
            (_, Ok(observed)) => {
                observed.unwrap_or_else(|| format!("no reply within {reply_timeout:?}"))
            }
            (_, Err(error)) => format!("{error:#}"),
        };
        let expected = expected.map_or("to block", String::as_str).into();
        return Ok(Some(Mismatch { line_index, command, expected, observed }));
    }
    let pending_clients = session.list_pending_clients();
    anyhow::ensure!(
        pending_clients.is_empty(),
        "the transcript has no replies for {pending_clients:?}; run diff --record"
    );
    Ok(None)
}

/// Formats the mismatch as transcript comments, so that it can be appended to a transcript.
impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "# {}", self.command.0)?;
        let observed = to_expected_reply(&self.observed);
        let element_pairs = self.expected.split_inclusive(',').zip(observed.split_inclusive(','));
        let equal_count =
            element_pairs.take_while(|(expected, observed)| expected == observed).count();
        let skipped_count = equal_count.saturating_sub(DIFF_CONTEXT_ELEMENTS);
        let skip_prefix =
            |text: &str| text.split_inclusive(',').skip(skipped_count).collect::<String>();
        let ellipsis = if skipped_count > 0 { "..." } else { "" };
        writeln!(f, "#   expected {ellipsis}{}", skip_prefix(&self.expected))?;
        write!(f, "#   observed {ellipsis}{}", skip_prefix(&self.observed))
    }
}
