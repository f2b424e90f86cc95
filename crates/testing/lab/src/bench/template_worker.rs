//! Workers that expand a command template, send the commands and validate each reply.

use anyhow::{Result, ensure};
use braid_harness::Client;
use braid_harness::wire::{self, Token};

use super::driver::{Target, Worker};

/// A template for the commands that each connection sends.
pub struct WorkloadTemplate {
    /// Steps that run before the first iteration, each with its repeat count.
    pub setup: &'static [(u64, Step)],
    /// Each iteration sends one pipeline per phase, which repeats its steps `repeat_count` times.
    pub phases: &'static [&'static [Step]],
    pub repeat_count: u64,
    /// The number of entries that one repetition processes.
    pub entries_per_repeat: u64,
    pub has_writes: bool,
    /// Whether the steps contain `KEY_A` and `KEY_B`.
    pub uses_cross_shard_keys: bool,
    /// A pipeline that is sent after the last iteration, repeated `repeat_count` times.
    pub verification: &'static [Step],
}

/// A command and its expected reply. Both may contain these placeholders:
///
/// | Placeholder | Value |
/// |---|---|
/// | `KEY` | The key shared by all connections |
/// | `KEY_A`, `KEY_B` | Two keys on different home shards, shared by all connections |
/// | `OWN`, `SLOT` | The key of this connection, and of this index in its pipeline |
/// | `INDEX`, `VALUE` | The connection's index and its payload |
/// | `N`, `ID` | The repetition number across all iterations, and the entry ID `N-0` |
/// | `PREVIOUS` | The first scalar of the last reply at this pipeline index, initially `0` |
/// | `COMPLETED` | The number of repetitions that this connection has completed |
/// | `TOTAL` | The entry count of all connections. Set only during verification |
pub struct Step(pub &'static str, pub ExpectedReply);

pub enum ExpectedReply {
    /// A single integer, status or string with this value.
    Equals(&'static str),
    /// A reply with this many bulk strings, at any nesting depth.
    StringCount(usize),
}

pub struct TemplateWorker<'a> {
    template: &'a WorkloadTemplate,
    client: Client,
    variables: TemplateVariables<'a>,
    command_buffer: Vec<u8>,
}

struct TemplateVariables<'a> {
    target: &'a Target,
    cross_shard_keys: [&'a str; 2],
    connection_index: u64,
    value: String,
    repeat_count: u64,
    completed_repeats: u64,
    total_entries: u64,
    previous_replies: Vec<Vec<u8>>,
}

impl WorkloadTemplate {
    pub async fn connect_worker<'a>(
        &'a self,
        target: &'a Target,
        index: usize,
        cross_shard_keys: [&'a str; 2],
    ) -> Result<TemplateWorker<'a>> {
        let (connection_index, repeat_count, client) =
            (index as u64, self.repeat_count, target.connect(index).await?);
        let value = target.generate_value(connection_index);
        let variables = TemplateVariables {
            target,
            cross_shard_keys,
            connection_index,
            value,
            repeat_count,
            completed_repeats: 0,
            total_entries: 0,
            previous_replies: Vec::new(),
        };
        let mut worker =
            TemplateWorker { template: self, client, variables, command_buffer: Vec::new() };
        for (step_repeats, step) in self.setup {
            worker.run_steps(std::slice::from_ref(step), *step_repeats, true).await?;
        }
        worker.variables.previous_replies.clear();
        Ok(worker)
    }

    /// Runs the `verification` steps. `total_entries` is the entry count of all iterations.
    pub async fn verify_final_state(
        &self,
        workers: &mut [TemplateWorker<'_>],
        total_entries: u64,
    ) -> Result<()> {
        for worker in workers {
            worker.variables.total_entries = total_entries;
            worker.run_steps(self.verification, self.repeat_count, false).await?;
        }
        Ok(())
    }
}

impl TemplateVariables<'_> {
    /// Appends the value of `word` for repetition `repeat_index` of a pipeline to `output`.
    fn expand_placeholder(&self, word: &str, repeat_index: u64, output: &mut Vec<u8>) {
        let (key, number) = (self.target.key.as_bytes(), self.completed_repeats + repeat_index + 1);
        let mut digits = itoa::Buffer::new();
        let mut append_number = |number: u64, prefix: &[&[u8]], suffix: &[u8]| {
            prefix.iter().for_each(|part| output.extend_from_slice(part));
            output.extend_from_slice(digits.format(number).as_bytes());
            output.extend_from_slice(suffix);
        };
        match word {
            "OWN" => append_number(self.connection_index, &[key, b":"], b""),
            "SLOT" => append_number(
                self.connection_index * self.repeat_count + repeat_index,
                &[key, b":"],
                b"",
            ),
            "INDEX" => append_number(self.connection_index, &[], b""),
            "N" => append_number(number, &[], b""),
            "ID" => append_number(number, &[], b"-0"),
            "COMPLETED" => append_number(self.completed_repeats, &[], b""),
            "TOTAL" => append_number(self.total_entries, &[], b""),
            "KEY" => output.extend_from_slice(key),
            "KEY_A" => output.extend_from_slice(self.cross_shard_keys[0].as_bytes()),
            "KEY_B" => output.extend_from_slice(self.cross_shard_keys[1].as_bytes()),
            "VALUE" => output.extend_from_slice(self.value.as_bytes()),
            "PREVIOUS" => output.extend_from_slice(
                self.previous_replies.get(repeat_index as usize).map_or(b"0", |reply| &reply[..]),
            ),
            _ => output.extend_from_slice(word.as_bytes()),
        }
    }
}

impl TemplateWorker<'_> {
    async fn run_steps(
        &mut self,
        steps: &[Step],
        repeat_count: u64,
        has_writes: bool,
    ) -> Result<()> {
        let Self { client, variables, command_buffer, .. } = self;
        let lines: Vec<Vec<_>> = steps.iter().map(|step| step.0.split(' ').collect()).collect();
        let mut expanded = Vec::new();
        command_buffer.clear();
        for (repeat_index, line) in (0..repeat_count)
            .flat_map(|repeat_index| lines.iter().map(move |line| (repeat_index, line)))
        {
            wire::encode_header(command_buffer, b'*', line.len());
            for word in line {
                expanded.clear();
                variables.expand_placeholder(word, repeat_index, &mut expanded);
                wire::encode_bulk_string(command_buffer, &expanded);
            }
        }
        let wait_reply_count =
            if has_writes { variables.target.append_wait(command_buffer) } else { 0 };
        client.send_encoded_commands(command_buffer).await?;

        variables.previous_replies.resize(repeat_count as usize, Vec::new());
        for repeat_index in 0..repeat_count {
            for Step(line, expected) in steps {
                let (scalar_count, string_count) = read_reply_summary(
                    client,
                    &mut variables.previous_replies[repeat_index as usize],
                )
                .await?;
                let reply = &variables.previous_replies[repeat_index as usize];
                let is_expected = match *expected {
                    ExpectedReply::StringCount(count) => string_count == count,
                    ExpectedReply::Equals(word) => {
                        expanded.clear();
                        variables.expand_placeholder(word, repeat_index, &mut expanded);
                        scalar_count == 1 && *reply == expanded
                    }
                };
                ensure!(
                    is_expected,
                    "unexpected reply to {line}: {scalar_count} values, first {}",
                    reply.escape_ascii()
                );
            }
        }
        client.scan_replies(wait_reply_count, |_| ()).await
    }
}

/// Reads one reply and stores its `first_scalar`. Returns its scalar and bulk string counts.
async fn read_reply_summary(
    client: &mut Client,
    first_scalar: &mut Vec<u8>,
) -> Result<(usize, usize)> {
    let (mut scalar_count, mut string_count) = (0, 0);
    first_scalar.clear();
    let visit = |token: Token| {
        let (Token::Line(_, bytes) | Token::Blob(_, bytes)) = token else { return };
        if scalar_count == 0 {
            first_scalar.extend_from_slice(bytes);
        }
        scalar_count += 1;
        string_count += usize::from(matches!(token, Token::Blob(..)));
    };
    client.scan_replies(1, visit).await?;
    Ok((scalar_count, string_count))
}

impl Worker for TemplateWorker<'_> {
    async fn run_iteration(&mut self) -> Result<u64> {
        let WorkloadTemplate { phases, repeat_count, entries_per_repeat, has_writes, .. } =
            *self.template;
        for steps in phases {
            self.run_steps(steps, repeat_count, has_writes).await?;
        }
        self.variables.completed_repeats += repeat_count;
        Ok(repeat_count * entries_per_repeat)
    }
}
