//! Generates a script from a seed: an ordered list of commands and the clients that send them.
//!
//! Except for clock values, Redis's replies to a script do not depend on execution speed.

mod arguments;
mod collections;
mod data_types;
mod groups;
mod keys;
mod lists;
mod mutations;
mod sorted_sets;
mod streams;

use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};

use super::transcript::{Command, Line, Transcript};
use arguments::{IdRange, KeyState, LIST_KEY_INDEXES, STREAM_KEY_COUNT};
use data_types::DataTypes;

/// The approximate number of commands in a script before the final state dump.
const COMMANDS_PER_SCRIPT: usize = 300;
const CLIENT_NAMES: [&str; 3] = ["a", "b", "c"];

/// The server state that a script may access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Only keys derived from the script's seed, so that scripts can run concurrently.
    OwnKeys,
    /// Also server-wide commands such as `FLUSHALL`, `KEYS` and `CONFIG SET`.
    WholeServer,
}

type CommandGenerator = fn(&mut Generator) -> String;
type SequenceEmitter = fn(&mut Generator);

struct Generator {
    rng: Xoshiro256PlusPlus,
    scope: Scope,
    data_types: DataTypes,
    id_range: IdRange,
    /// Whether lists and sorted sets may have thousands of items, and items thousands of bytes.
    has_large_collections: bool,
    keys: Vec<KeyState>,
    command_generators: Vec<(u32, CommandGenerator)>,
    mutation_rate: f64,
    /// Whether the next command is inside `MULTI`, where commands never block.
    is_in_transaction: bool,
    /// Whether a stream may have reached the maximum entry ID.
    may_exhaust_ids: bool,
    /// A counter that makes generated values and TTLs unique.
    counter: i64,
    lines: Vec<Line>,
}

pub fn generate_script(seed: u64, scope: Scope) -> Transcript {
    let mut generator = Generator::new(seed, scope);
    let data_types = generator.data_types;
    let emitters = randomize_weights(&mut generator.rng, &data_types.list_emitters());
    for key_index in 0..STREAM_KEY_COUNT {
        if key_index == 0 || data_types.has_streams() && generator.sample_bool(0.9) {
            generator.populate_stream(key_index);
        }
    }
    for key_index in generator.list_collection_indexes() {
        generator.populate_collection(key_index);
    }
    if data_types.has_streams() && generator.sample_bool(0.04) {
        generator.populate_large_stream();
    }
    let target_line_count = generator.lines.len() + COMMANDS_PER_SCRIPT;
    while generator.lines.len() < target_line_count {
        choose_by_weight(&mut generator.rng, &emitters).unwrap_or(Generator::emit_random_command)(
            &mut generator,
        );
        if scope == Scope::WholeServer && generator.sample_bool(0.4) {
            let (client, command) = (
                generator.pick_client(),
                generator.generate_comparable_command(Generator::generate_server_command),
            );
            generator.emit_command(client, &command, false);
        }
        generator.repopulate_deleted_keys();
    }
    generator.emit_state_dump();
    Transcript(generator.lines)
}

/// Randomly disables some `choices` and boosts others, but never the first. A script with no trims,
/// or with mostly claims, reaches states that a fixed distribution never does.
fn randomize_weights<T: Copy>(rng: &mut impl RngExt, choices: &[(u32, T)]) -> Vec<(u32, T)> {
    let mut choices = choices.to_vec();
    for (weight, _) in choices.iter_mut().skip(1) {
        *weight *= [0, 0, 1, 1, 1, 3][rng.random_range(0..6)];
    }
    choices
}

fn choose_by_weight<T: Copy>(rng: &mut impl RngExt, choices: &[(u32, T)]) -> Option<T> {
    choices.choose_weighted(rng, |choice| choice.0).ok().map(|choice| choice.1)
}

impl Generator {
    fn new(seed: u64, scope: Scope) -> Self {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        let (id_range, data_types) = (IdRange::choose(&mut rng), DataTypes::choose(&mut rng));
        Self {
            command_generators: randomize_weights(&mut rng, &data_types.list_command_generators()),
            mutation_rate: [0.0, 0.03, 0.1, 0.4][rng.random_range(0..4)],
            keys: arguments::create_key_states(seed, id_range, scope),
            has_large_collections: rng.random_bool(0.25),
            rng,
            scope,
            data_types,
            id_range,
            is_in_transaction: false,
            may_exhaust_ids: id_range == IdRange::NearMax,
            counter: 0,
            lines: Vec::new(),
        }
    }

    fn sample_bool(&mut self, probability: f64) -> bool {
        self.rng.random_bool(probability)
    }

    /// Picks a random space-separated word of `choices`. Repeating a word increases its weight.
    fn pick_word(&mut self, choices: &str) -> String {
        let words: Vec<_> = choices.split(' ').collect();
        words[self.rng.random_range(0..words.len())].into()
    }

    fn generate_many(
        &mut self,
        max_count: usize,
        mut generate: impl FnMut(&mut Self) -> String,
    ) -> Vec<String> {
        (0..self.rng.random_range(1..=max_count)).map(|_| generate(self)).collect()
    }

    /// Includes each candidate option with its probability, in random order, occasionally twice.
    fn generate_options(
        &mut self,
        generate_candidates: impl Fn(&mut Self) -> Vec<(f64, String)>,
    ) -> String {
        let mut candidates = generate_candidates(self);
        if self.sample_bool(0.08) {
            candidates.extend(generate_candidates(self));
        }
        candidates.retain(|(probability, _)| self.rng.random_bool(*probability));
        candidates.shuffle(&mut self.rng);
        candidates.into_iter().map(|(_, option)| option).collect::<Vec<_>>().join(" ")
    }

    fn pick_client(&mut self) -> &'static str {
        CLIENT_NAMES[self.rng.random_range(0..CLIENT_NAMES.len())]
    }

    /// Appends `command`. Outside `MULTI`, one that may block indefinitely gets its own connection.
    fn emit_command(&mut self, client: &str, command: &str, is_pipelined: bool) {
        let command = Command(command.split_ascii_whitespace().collect::<Vec<_>>().join(" "));
        let client = if command.can_block_indefinitely() && !self.is_in_transaction {
            self.pick_blocking_client(&command)
        } else {
            client.into()
        };
        self.lines.push(Line::Send { client, command, is_pipelined });
    }

    fn emit_pipeline(&mut self, client: &str, commands: &[String]) {
        for (index, command) in commands.iter().enumerate() {
            self.emit_command(client, command, index > 0);
        }
    }

    /// Appends a command that may block indefinitely, occasionally followed by a pipelined `PING`.
    fn emit_blocking_command(&mut self, client: &str, command: &str) {
        self.emit_command(client, command, false);
        if let Some(Line::Send { client, .. }) = self.lines.last().cloned()
            && self.sample_bool(0.1)
        {
            self.emit_command(&client, "PING", true);
        }
    }

    /// Picks a connection for a blocking `command`. Clients that block on the same group or key use
    /// the same node, because FIFO order is guaranteed only within a node.
    fn pick_blocking_client(&mut self, command: &Command) -> String {
        let source_key = command.parse_blocking_pop().and_then(|pop| pop.sources.first().copied());
        let node = match source_key.or(command.get_option_values("GROUP").next()) {
            Some(queue) => {
                CLIENT_NAMES[queue.bytes().map(usize::from).sum::<usize>() % CLIENT_NAMES.len()]
            }
            None => self.pick_client(),
        };
        format!("{node}{}", self.pick_word("1 2 3"))
    }

    /// Calls `generate` and may mutate the result. Returns `PING` if no attempt is comparable.
    fn generate_comparable_command(&mut self, generate: impl Fn(&mut Self) -> String) -> String {
        for _ in 0..20 {
            let original = generate(self);
            let command = self.mutate_command(&original);
            if !self.is_timing_dependent(&command)
                && !self.is_encoding_dependent(&command)
                && !mutations::triggers_redis_bug(&command)
            {
                self.may_exhaust_ids |= matches!(command.get_name().as_str(), "XADD" | "XSETID")
                    && command.0.contains(" 18446744073709551615");
                return command.0;
            }
        }
        "PING".into()
    }

    fn generate_any_command(&mut self) -> String {
        let generate = choose_by_weight(&mut self.rng, &self.command_generators)
            .unwrap_or(Self::generate_xadd);
        self.generate_comparable_command(generate)
    }

    /// Populates the stream at `key_index` with entries and consumer groups.
    fn populate_stream(&mut self, key_index: usize) {
        let (client, name) = (self.pick_client(), self.keys[key_index].name.clone());
        if self.sample_bool(0.8) {
            for _ in 0..self.rng.random_range(1..10) {
                let (id, fields) =
                    (self.generate_next_id(key_index, false), self.generate_fields());
                self.emit_command(client, &format!("XADD {name} {id} {fields}"), true);
            }
        }
        for (group, probability) in [("g", 0.98), ("h", 0.85)] {
            if self.sample_bool(probability) {
                let start_id = self.pick_word("0 0 0 $");
                self.emit_command(
                    client,
                    &format!("XGROUP CREATE {name} {group} {start_id} MKSTREAM"),
                    true,
                );
            }
        }
    }

    /// Repopulates keys that may have been deleted, so that later commands do not all miss.
    fn repopulate_deleted_keys(&mut self) {
        for key_index in 0..STREAM_KEY_COUNT {
            if std::mem::take(&mut self.keys[key_index].may_be_deleted) && self.sample_bool(0.95) {
                let (client, name) = (self.pick_client(), self.keys[key_index].name.clone());
                self.emit_command(client, &format!("XINFO STREAM {name} FULL"), false);
                // Each command deletes the key only if it holds one specific non-stream type.
                self.emit_command(client, &format!("GETDEL {name}"), true);
                self.emit_command(client, &format!("LTRIM {name} 1 0"), true);
                self.emit_command(client, &format!("ZREMRANGEBYRANK {name} 0 -1"), true);
                self.populate_stream(key_index);
            }
        }
        // Repopulate with low probability, so that a collection moved to this key is used first.
        for key_index in self.list_collection_indexes() {
            if self.keys[key_index].may_be_deleted && self.sample_bool(0.1) {
                self.keys[key_index].may_be_deleted = false;
                let client = self.pick_client();
                self.emit_key_dump(client, key_index);
                self.emit_command(client, &format!("DEL {}", self.keys[key_index].name), true);
                self.populate_collection(key_index);
            }
        }
    }

    fn emit_random_command(&mut self) {
        let (client, command) = (self.pick_client(), self.generate_any_command());
        self.emit_command(client, &command, false);
    }

    fn emit_random_pipeline(&mut self) {
        let (client, commands) =
            (self.pick_client(), self.generate_many(12, Self::generate_any_command));
        self.emit_pipeline(client, &commands);
    }

    /// Emits pipelined `XADD`s with the same options, which Braid combines into one order record.
    fn emit_xadd_pipeline(&mut self) {
        let (client, (key_index, name)) = (self.pick_client(), self.pick_stream());
        let command_prefix = format!("XADD {name} {}", self.generate_xadd_options(key_index));
        for index in 0..self.rng.random_range(2..16) {
            let (id, fields) = (self.generate_next_id(key_index, true), self.generate_fields());
            self.emit_command(client, &format!("{command_prefix} {id} {fields}"), index > 0);
        }
    }

    /// Populates a stream with several blocks of the default size, and makes many entries pending.
    fn populate_large_stream(&mut self) {
        let (client, name) = (self.pick_client(), self.keys[0].name.clone());
        for _ in 0..self.rng.random_range(200..500) {
            let is_auto_id = self.sample_bool(0.9);
            let (id, fields, is_pipelined) = (
                self.generate_next_id(0, is_auto_id),
                self.generate_fields(),
                self.sample_bool(0.97),
            );
            self.emit_command(client, &format!("XADD {name} {id} {fields}"), is_pipelined);
        }
        for _ in 0..4 {
            let group_clause =
                format!("GROUP {} {}", self.pick_group_name(), self.pick_consumer_name());
            let options = self.pick_word("1 30 99 150") + " " + &self.pick_word("  NOACK");
            self.emit_command(
                client,
                &format!("XREADGROUP {group_clause} COUNT {options} STREAMS {name} >"),
                true,
            );
        }
    }

    fn emit_transaction(&mut self) {
        let client_index = self.rng.random_range(0..CLIENT_NAMES.len());
        let (client, other_client) =
            (CLIENT_NAMES[client_index], CLIENT_NAMES[(client_index + 1) % CLIENT_NAMES.len()]);
        if self.sample_bool(0.6) {
            let watched_keys = self.generate_many(3, Self::pick_any_key).join(" ");
            self.emit_command(client, &format!("WATCH {watched_keys}"), false);
            let (interfering_client, command) = (self.pick_client(), self.generate_any_command());
            self.emit_command(interfering_client, &command, false);
            if self.sample_bool(0.1) {
                self.emit_command(client, "UNWATCH", false);
            }
        }
        let is_pipelined = self.sample_bool(0.5);
        self.emit_command(client, "MULTI", false);
        for _ in 0..self.rng.random_range(0..7) {
            self.is_in_transaction = true;
            let command = match self.rng.random_range(0..60) {
                0 => self.pick_word("MULTI UNWATCH WATCH NOSUCH PING"),
                1 => format!("WATCH {}", self.pick_any_key()),
                2 if self.data_types.has_streams() => {
                    self.generate_comparable_command(Self::generate_blocking_read)
                }
                3..6 if self.data_types != DataTypes::Streams => self.generate_blocking_pop(),
                6..20 if self.scope == Scope::WholeServer => {
                    self.generate_comparable_command(Self::generate_keyspace_command)
                }
                _ => self.generate_any_command(),
            };
            self.emit_command(client, &command, is_pipelined);
            self.is_in_transaction = false;
            if !is_pipelined && self.sample_bool(0.1) {
                let command = self.generate_any_command();
                self.emit_command(other_client, &command, false);
            }
        }
        let final_command = self.pick_word("EXEC EXEC EXEC EXEC EXEC EXEC EXEC exec DISCARD");
        self.emit_command(client, &final_command, is_pipelined);
        if self.sample_bool(0.05) {
            let unmatched_command = self.pick_word("EXEC DISCARD UNWATCH");
            self.emit_command(client, &unmatched_command, is_pipelined);
        }
    }

    fn generate_blocking_read(&mut self) -> String {
        let block_option = format!("BLOCK {}", self.pick_word("0 0 600000"));
        if self.sample_bool(0.6) {
            self.generate_xreadgroup_with_block(&block_option)
        } else {
            self.generate_xread_with_block(&block_option)
        }
    }

    fn emit_blocking_reads(&mut self) {
        let client = self.pick_client();
        if self.sample_bool(0.5) {
            let drain_command = format!("XREADGROUP GROUP g x STREAMS {} >", self.keys[0].name);
            self.emit_command(client, &drain_command, false);
        }
        for read in self
            .generate_many(3, |this| this.generate_comparable_command(Self::generate_blocking_read))
        {
            self.emit_blocking_command(client, &read);
        }
    }

    fn emit_client_unblock(&mut self) {
        let node = self.pick_client();
        let (number, reason) =
            (self.pick_word("1 2 3"), self.pick_word(" TIMEOUT ERROR error never"));
        self.emit_command(node, &format!("CLIENT UNBLOCK @{node}{number} {reason}"), false);
    }

    fn emit_database_switch(&mut self) {
        let (client, is_pipelined) = (self.pick_client(), self.sample_bool(0.5));
        let select = format!("SELECT {}", self.pick_word("1 1 1 1 1 15 16 -1 01 x"));
        self.emit_command(client, &select, false);
        for command in self.generate_many(8, Self::generate_any_command) {
            self.emit_command(client, &command, is_pipelined);
        }
        self.emit_command(client, "SELECT 0", is_pipelined);
    }

    fn emit_partitioning_change(&mut self) {
        let (client, key_index) = (self.pick_client(), self.pick_stream_index());
        let setting = if self.sample_bool(0.8) {
            "PARTITION-BY f".into()
        } else {
            format!("PARTITIONS {}", self.pick_word("1 2 5"))
        };
        self.emit_command(
            client,
            &format!("BRAID.STREAM {} {setting}", self.keys[key_index].name),
            false,
        );
    }

    /// Emits reads of all state that the script may have changed.
    fn emit_state_dump(&mut self) {
        let client = self.pick_client();
        for database in [0, 1] {
            self.emit_command(client, &format!("SELECT {database}"), false);
            for key_index in (0..LIST_KEY_INDEXES.start).chain(self.list_collection_indexes()) {
                self.emit_key_dump(client, key_index);
            }
        }
    }

    /// Emits a full read of the key at `key_index` for each type that it may hold.
    fn emit_key_dump(&mut self, client: &str, key_index: usize) {
        let name = self.keys[key_index].name.clone();
        let reads = [
            (true, format!("XINFO STREAM {name} FULL COUNT 0")),
            (true, format!("GET {name}")),
            (self.data_types.has_lists(), format!("LRANGE {name} 0 -1")),
            (self.data_types.has_sorted_sets(), format!("ZRANGE {name} 0 -1 WITHSCORES")),
            (true, format!("PEXPIRETIME {name}")),
        ];
        let reads = reads.into_iter().filter_map(|(is_possible, read)| is_possible.then_some(read));
        self.emit_pipeline(client, &Vec::from_iter(reads));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn script_is_deterministic_and_round_trips_through_text() {
        for seed in 0..50 {
            let text = generate_script(seed, Scope::WholeServer).to_string();
            assert_eq!(
                text.parse::<Transcript>().unwrap(),
                generate_script(seed, Scope::WholeServer)
            );
        }
    }

    #[test]
    fn read_with_both_short_and_long_block_is_timing_dependent() {
        let generator = Generator::new(0, Scope::OwnKeys);
        let is_excluded = |read: &str| generator.is_timing_dependent(&Command(read.into()));
        assert!(is_excluded("XREAD BLOCK 600000 BLOCK 5 STREAMS s $"));
        assert!(!is_excluded("XREAD BLOCK 600000 STREAMS s $"));
        assert!(!is_excluded("XREAD BLOCK 5 STREAMS s $"));
    }
}
