//! Detects commands that can race with a blocked reader.
//!
//! On Braid, a woken reader retries asynchronously after the write. A retry that finds nothing is
//! not observable, so a script cannot wait for it, and it may run after a later command.

use super::transcript::{BlockingPop, Command};

const LIST_WRITES: &str = "LPUSH,RPUSH,LMOVE,RPOPLPUSH,BLMOVE,BRPOPLPUSH";
const SORTED_SET_WRITES: &str = "ZADD,ZINCRBY,ZRANGESTORE";

/// A command that is about to be sent.
pub struct OutgoingCommand<'a> {
    client: &'a str,
    command: &'a Command,
    /// `command` itself and, for `EXEC`, all queued commands.
    executed_commands: Vec<Command>,
}

impl<'a> OutgoingCommand<'a> {
    pub fn new(client: &'a str, command: &'a Command, queued: &[Command]) -> Self {
        let mut executed_commands = vec![command.clone()];
        if command.get_name() == "EXEC" {
            executed_commands.extend_from_slice(queued);
        }
        Self { client, command, executed_commands }
    }

    /// Whether the reply to `reader`'s blocked `read` could depend on when it retries.
    pub fn can_race_with_read(&self, reader: &str, read: &Command) -> bool {
        if let Some(pop) = read.parse_blocking_pop() {
            return self.can_race_with_pop(reader, &pop);
        }
        let Some(group) = get_group_name(read) else {
            // Redis fails the read if one key has the wrong type when another key is written.
            let creates_collection =
                self.has_any_command(LIST_WRITES) || self.has_any_command(SORTED_SET_WRITES);
            return has_multiple_streams(read)
                && (creates_collection && read.words().any(|key| self.references_key(key))
                    || self.has_any_command(
                    "SET,SETNX,SETEX,PSETEX,GETSET,INCR,INCRBY,DECR,DECRBY,RENAME,RENAMENX,COPY",
                ));
        };
        // FIFO order holds only within a node, among readers that have no other reason to retry.
        let has_fifo_order = |read| !has_claim_option(read) && !has_multiple_streams(read);
        let joins_queue =
            self.command.can_block_indefinitely() && get_group_name(self.command) == Some(group);
        let is_fifo_ordered =
            self.is_on_same_node(reader) && has_fifo_order(read) && has_fifo_order(self.command);
        // `XGROUP SETID` and `XCLAIM` can make entries available to a reader without waking it.
        self.has_any_command("XGROUP SETID")
            || has_claim_option(read) && self.has_any_command("XCLAIM")
            || joins_queue && !is_fifo_ordered
    }

    fn can_race_with_pop(&self, waiter: &str, pop: &BlockingPop<'_>) -> bool {
        let references_source = pop.sources.iter().any(|key| self.references_key(key));
        if self.command.can_block_indefinitely() {
            // FIFO order holds only within a node, among clients blocked on the same single key. If
            // one client's move unblocks another, Redis serves the first key before the second.
            let is_fifo_ordered = self.command.parse_blocking_pop().is_some_and(|own_pop| {
                (own_pop.is_list, &own_pop.sources[..]) == (pop.is_list, &pop.sources[..])
            });
            let shares_key =
                references_source || pop.destination.is_some_and(|key| self.references_key(key));
            return shares_key
                && !(is_fifo_ordered && pop.sources.len() == 1 && self.is_on_same_node(waiter));
        }
        // As with streams, a wrong-type key fails the pop only when another key is written.
        let is_push = self.executed_commands.len() == 1
            && self.has_any_command(if pop.is_list { LIST_WRITES } else { SORTED_SET_WRITES });
        pop.sources.len() > 1 && references_source && !is_push
    }

    /// Whether this command could remove the consumer of `read`, which a retry would recreate.
    pub fn can_remove_consumer(&self, read: &Command) -> bool {
        let recreates_group =
            self.has_any_command("EXEC") && self.has_any_command("XGROUP CREATE,RENAMENX");
        get_group_name(read).is_some()
            && (recreates_group || self.has_any_command("XGROUP DELCONSUMER,RENAME,COPY"))
    }

    fn has_any_command(&self, command_names: &str) -> bool {
        self.executed_commands
            .iter()
            .map(Command::get_name)
            .any(|executed_name| command_names.split(',').any(|name| executed_name == name))
    }

    fn references_key(&self, key: &str) -> bool {
        self.executed_commands.iter().flat_map(Command::words).any(|word| word == key)
    }

    fn is_on_same_node(&self, other: &str) -> bool {
        other[..1] == self.client[..1]
    }
}

fn get_group_name(read: &Command) -> Option<&str> {
    read.get_option_values("GROUP").last()
}

fn has_claim_option(read: &Command) -> bool {
    read.get_option_values("CLAIM").next().is_some()
}

fn has_multiple_streams(read: &Command) -> bool {
    read.words().skip_while(|word| !word.eq_ignore_ascii_case("STREAMS")).count() > 3
}
