//! Generates list commands.

use rand::RngExt;

use super::arguments::LIST_KEY_INDEXES;
use super::{CommandGenerator, Generator};

pub const GENERATORS: &[(u32, CommandGenerator)] = &[
    (130, Generator::generate_list_push),
    (50, Generator::generate_list_pop),
    (25, Generator::generate_lmpop),
    (50, Generator::generate_lmove),
    (25, Generator::generate_short_blocking_list_pop),
    (60, Generator::generate_list_read),
    (35, Generator::generate_lpos),
    (25, Generator::generate_lset),
    (35, Generator::generate_linsert),
    (30, Generator::generate_lrem),
    (15, Generator::generate_ltrim),
];

impl Generator {
    pub(super) fn pick_list_key(&mut self) -> String {
        self.pick_collection_key(LIST_KEY_INDEXES)
    }

    fn pick_list_end(&mut self) -> String {
        self.pick_word("LEFT RIGHT")
    }

    pub(super) fn generate_list_push(&mut self) -> String {
        let key = self.pick_list_key();
        self.generate_list_push_for_key(&key)
    }

    pub(super) fn generate_list_push_for_key(&mut self, key: &str) -> String {
        let command_name = self.pick_word("LPUSH LPUSH LPUSH RPUSH RPUSH RPUSH LPUSHX RPUSHX");
        let max_items = if self.sample_bool(0.5) { 1 } else { 6 };
        format!(
            "{command_name} {key} {}",
            self.generate_many(max_items, Self::generate_item).join(" ")
        )
    }

    fn generate_list_pop(&mut self) -> String {
        let key = self.pick_list_key();
        self.generate_list_pop_for_key(&key)
    }

    pub(super) fn generate_list_pop_for_key(&mut self, key: &str) -> String {
        let count = if self.sample_bool(0.4) { self.generate_item_count() } else { String::new() };
        format!("{} {key} {count}", self.pick_word("LPOP RPOP"))
    }

    fn generate_lmpop(&mut self) -> String {
        let key = self.pick_list_key();
        format!("LMPOP {}", self.generate_multi_pop_args(&key, Self::pick_list_key, "LEFT RIGHT"))
    }

    fn generate_lmove(&mut self) -> String {
        let (source, destination) = (self.pick_list_key(), self.pick_list_key());
        if self.sample_bool(0.3) {
            format!("RPOPLPUSH {source} {destination}")
        } else {
            format!(
                "LMOVE {source} {destination} {} {}",
                self.pick_list_end(),
                self.pick_list_end()
            )
        }
    }

    /// Generates a list pop that blocks only if the list is empty, with a short timeout.
    fn generate_short_blocking_list_pop(&mut self) -> String {
        let (key, timeout) = (self.pick_list_key(), self.generate_short_timeout());
        self.generate_blocking_list_pop(&key, &timeout)
    }

    pub(super) fn generate_blocking_list_pop(&mut self, key: &str, timeout: &str) -> String {
        match self.rng.random_range(0..6) {
            0 => format!("BRPOPLPUSH {key} {} {timeout}", self.pick_list_key()),
            1 => format!(
                "BLMOVE {key} {} {} {} {timeout}",
                self.pick_list_key(),
                self.pick_list_end(),
                self.pick_list_end()
            ),
            2 => format!(
                "BLMPOP {timeout} {}",
                self.generate_multi_pop_args(key, Self::pick_list_key, "LEFT RIGHT")
            ),
            _ => {
                let keys = self.generate_key_list(key, Self::pick_list_key).join(" ");
                format!("{} {keys} {timeout}", self.pick_word("BLPOP BRPOP"))
            }
        }
    }

    fn generate_list_read(&mut self) -> String {
        match self.rng.random_range(0..6) {
            0 => format!("LLEN {}", self.pick_list_key()),
            1 | 2 => format!("LINDEX {} {}", self.pick_list_key(), self.generate_index()),
            _ => format!("LRANGE {} {}", self.pick_list_key(), self.generate_index_range()),
        }
    }

    fn generate_lpos(&mut self) -> String {
        let options = self.generate_options(|this| {
            let rank =
                this.pick_word("1 2 3 -1 -1 -2 -3 0 9223372036854775807 -9223372036854775808");
            vec![
                (0.5, format!("RANK {rank}")),
                (0.5, format!("COUNT {}", this.pick_count())),
                (0.3, format!("MAXLEN {}", this.generate_item_count())),
            ]
        });
        format!("LPOS {} {} {options}", self.pick_list_key(), self.generate_item())
    }

    fn generate_lset(&mut self) -> String {
        format!("LSET {} {} {}", self.pick_list_key(), self.generate_index(), self.generate_item())
    }

    fn generate_linsert(&mut self) -> String {
        let side = self.pick_word("BEFORE AFTER");
        format!(
            "LINSERT {} {side} {} {}",
            self.pick_list_key(),
            self.generate_item(),
            self.generate_item()
        )
    }

    fn generate_lrem(&mut self) -> String {
        let count =
            self.pick_word("0 0 1 1 2 5 -1 -1 -2 -5 9223372036854775807 -9223372036854775808");
        format!("LREM {} {count} {}", self.pick_list_key(), self.generate_item())
    }

    fn generate_ltrim(&mut self) -> String {
        format!("LTRIM {} {}", self.pick_list_key(), self.generate_index_range())
    }
}
