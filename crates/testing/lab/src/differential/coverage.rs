//! Counts the successful replies for each command and option in Redis's `COMMAND DOCS`.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;

use anyhow::Result;
use braid_harness::{Client, Value};

use super::transcript::{Command, Line, Transcript};

/// Every command in these groups must be covered, except for `UNSUPPORTED_COMMANDS`.
const REQUIRED_COMMAND_GROUPS: [&str; 4] = ["stream", "list", "sorted-set", "transactions"];
const UNSUPPORTED_COMMANDS: &str =
    "ZDIFF ZDIFFSTORE ZINTER ZINTERCARD ZINTERSTORE ZRANDMEMBER ZSCAN ZUNION ZUNIONSTORE";
/// Commands in other groups that must also be covered.
const OTHER_REQUIRED_COMMANDS: &str = "DEL UNLINK EXISTS TYPE SCAN KEYS DBSIZE RENAME RENAMENX COPY EXPIRE \
    PEXPIRE EXPIREAT PEXPIREAT TTL PTTL EXPIRETIME PEXPIRETIME PERSIST MEMORY|USAGE FLUSHDB \
    FLUSHALL TOUCH SET SETEX PSETEX SETNX GET GETDEL GETEX GETSET INCR INCRBY DECR DECRBY SELECT \
    PING ECHO CLIENT|UNBLOCK";

#[derive(Debug, Default)]
struct CommandCounts {
    success_count: u64,
    error_count: u64,
    option_counts: BTreeMap<String, u64>,
}

#[derive(Debug, Default)]
pub struct Coverage {
    commands: BTreeMap<String, CommandCounts>,
    sent_count: u64,
    blocked_count: u64,
}

impl Coverage {
    pub async fn from_docs(redis: &mut Client) -> Result<Self> {
        redis.run_command("HELLO 3").await?;
        let mut coverage = Self::default();
        coverage.register_commands(&redis.run_command("COMMAND DOCS").await?)?;
        Ok(coverage)
    }

    fn register_commands(&mut self, docs: &Value) -> Result<()> {
        let Value::Map(commands) = docs else { anyhow::bail!("COMMAND DOCS did not return a map") };
        for (name, doc) in commands {
            let name = name.as_text()?.to_ascii_uppercase();
            let is_listed_in = |names: &str| names.split(' ').any(|other| other == name);
            if let Ok(subcommands) = doc.get_field("subcommands") {
                self.register_commands(subcommands)?;
            } else if REQUIRED_COMMAND_GROUPS.contains(&doc.get_field("group")?.as_text()?)
                && !is_listed_in(UNSUPPORTED_COMMANDS)
                || is_listed_in(OTHER_REQUIRED_COMMANDS)
            {
                let counts = self.commands.entry(name.replace('|', " ")).or_default();
                register_options(doc, &mut counts.option_counts)?;
            }
        }
        Ok(())
    }

    /// The number of commands compared.
    pub fn sent_count(&self) -> u64 {
        self.sent_count
    }

    /// Counts the commands of a `transcript` that the candidate server replayed completely.
    pub fn count_transcript(&mut self, transcript: &Transcript) {
        let mut pending_commands = BTreeMap::<&str, VecDeque<&Command>>::new();
        for line in &transcript.0 {
            match line {
                Line::Send { client, command, .. } => {
                    self.sent_count += u64::from(!command.is_braid_only());
                    pending_commands.entry(client).or_default().push_back(command);
                }
                Line::Reply { client, text, .. } => {
                    if let Some(command) = pending_commands.entry(client).or_default().pop_front() {
                        self.count_reply(command, text);
                    }
                }
                Line::Blocked { .. } => self.blocked_count += 1,
                Line::Comment(_) | Line::Sleep { .. } => {}
            }
        }
    }

    fn count_reply(&mut self, command: &Command, reply: &str) {
        let Some(counts) = self.commands.get_mut(&command.get_name()) else { return };
        if reply.starts_with('-') && reply.parse::<i64>().is_err() {
            counts.error_count += 1;
        } else if reply != "+QUEUED" {
            counts.success_count += 1;
            for (option, count) in &mut counts.option_counts {
                *count += u64::from(command.has_option(option));
            }
        }
    }

    /// Lists the commands and options that never succeeded.
    pub fn list_uncovered(&self) -> Vec<String> {
        let mut uncovered = Vec::new();
        for (name, counts) in &self.commands {
            uncovered.extend((counts.success_count == 0).then(|| name.clone()));
            let options = counts.option_counts.iter().filter(|(_, count)| **count == 0);
            uncovered.extend(options.map(|(option, _)| format!("{name} {option}")));
        }
        uncovered
    }
}

fn register_options(doc: &Value, options: &mut BTreeMap<String, u64>) -> Result<()> {
    if let Ok(token) = doc.get_field("token") {
        options.insert(token.as_text()?.into(), 0);
    }
    let Ok(arguments) = doc.get_field("arguments") else { return Ok(()) };
    arguments.as_array()?.iter().try_for_each(|argument| register_options(argument, options))
}

impl fmt::Display for Coverage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:<22}{:>9}{:>9}  successes with each option", "", "successes", "errors")?;
        for (name, counts) in &self.commands {
            write!(f, "{name:<22}{:>9}{:>9}", counts.success_count, counts.error_count)?;
            counts
                .option_counts
                .iter()
                .try_for_each(|(option, count)| write!(f, "  {option} {count}"))?;
            writeln!(f)?;
        }
        write!(f, "{} commands stayed blocked until another connection acted", self.blocked_count)
    }
}
