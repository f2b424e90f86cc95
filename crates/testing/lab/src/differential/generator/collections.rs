//! Generators shared by lists and sorted sets: items, indexes and queue operations.

use std::ops::Range;

use rand::RngExt;

use super::Generator;
use super::arguments::{LEX_KEY_INDEX, LIST_KEY_INDEXES, SORTED_SET_KEY_INDEXES};

/// The maximum initial item count of a collection when `has_large_collections` is set.
pub const MAX_BULK_ITEMS: i64 = 3000;
const ITEMS_PER_COMMAND: usize = 250;

const ITEMS: &str =
    "a a a a b b b c c d e ab aa B 1 1 01 -1 1.0 \"\" \\x00 a\\x00 \\xff \\x0d\\x0a";
/// Item sizes on both sides of 4 KiB, at which Braid starts a new page.
const LARGE_ITEM_BYTES: [usize; 5] = [1500, 4000, 4096, 4200, 9000];

impl Generator {
    /// Picks a key from `keys`, biased towards the first, or occasionally a key of any type.
    pub(super) fn pick_collection_key(&mut self, keys: Range<usize>) -> String {
        let key_index = match self.rng.random_range(0..100) {
            0..3 => {
                let arbitrary_key = self.pick_any_key();
                return self.mark_possibly_deleted(arbitrary_key);
            }
            3..50 => self.rng.random_range(keys),
            _ => keys.start,
        };
        self.keys[key_index].name.clone()
    }

    pub(super) fn generate_item(&mut self) -> String {
        match self.rng.random_range(0..20) {
            0 | 1 if self.has_large_collections => {
                let bytes = LARGE_ITEM_BYTES[self.rng.random_range(0..LARGE_ITEM_BYTES.len())];
                format!("{:i>bytes$}", self.pick_word("a b"))
            }
            2..14 if self.has_large_collections => self.generate_bulk_item(),
            0..4 => format!("i{}", self.rng.random_range(0..20)),
            _ => self.pick_word(ITEMS),
        }
    }

    fn generate_bulk_item(&mut self) -> String {
        format!("item-{}", self.rng.random_range(0..MAX_BULK_ITEMS))
    }

    /// Generates an index, counted from the head or, if negative, from the tail.
    pub(super) fn generate_index(&mut self) -> String {
        match self.rng.random_range(0..20) {
            0 => self.pick_word("100 -100 4294967296 9223372036854775807 -9223372036854775808"),
            1..12 if self.has_large_collections => {
                self.rng.random_range(-MAX_BULK_ITEMS..MAX_BULK_ITEMS).to_string()
            }
            _ => self.rng.random_range(-6..7).to_string(),
        }
    }

    /// Generates the start and stop indexes of a range.
    pub(super) fn generate_index_range(&mut self) -> String {
        match self.rng.random_range(0..5) {
            0 => "0 -1".into(),
            1 => format!("{} {}", self.pick_word("0 1 2"), self.pick_word("-1 -2 -3")),
            2 => format!("{} {}", self.pick_word("0 1 2"), self.generate_index()),
            _ => format!("{} {}", self.generate_index(), self.generate_index()),
        }
    }

    /// Generates a number of items to pop or skip.
    pub(super) fn generate_item_count(&mut self) -> String {
        if self.has_large_collections && self.sample_bool(0.3) {
            self.rng.random_range(0..MAX_BULK_ITEMS / 4).to_string()
        } else {
            self.pick_count()
        }
    }

    /// Generates a timeout in seconds that either expires within the script or is invalid.
    pub(super) fn generate_short_timeout(&mut self) -> String {
        self.pick_word("0.001 0.001 0.002 .005 1e-3 0.0001 -1 nan 1e30")
    }

    /// Generates a key list that contains `key` and, occasionally, keys from `pick_other_key`.
    pub(super) fn generate_key_list(
        &mut self,
        key: &str,
        pick_other_key: fn(&mut Self) -> String,
    ) -> Vec<String> {
        let mut keys =
            if self.sample_bool(0.3) { self.generate_many(3, pick_other_key) } else { Vec::new() };
        keys.insert(self.rng.random_range(0..=keys.len()), key.into());
        keys
    }

    /// Generates the arguments of `LMPOP` or `ZMPOP`.
    pub(super) fn generate_multi_pop_args(
        &mut self,
        key: &str,
        pick_other_key: fn(&mut Self) -> String,
        directions: &str,
    ) -> String {
        let keys = self.generate_key_list(key, pick_other_key);
        let count = self
            .generate_options(|this| vec![(0.5, format!("COUNT {}", this.generate_item_count()))]);
        format!("{} {} {} {count}", keys.len(), keys.join(" "), self.pick_word(directions))
    }

    /// Populates a list or sorted set, possibly with many pages if `has_large_collections` is set.
    pub(super) fn populate_collection(&mut self, key_index: usize) {
        let (client, name) = (self.pick_client(), self.keys[key_index].name.clone());
        let is_bulk = self.has_large_collections && self.sample_bool(0.6);
        let count = self.rng.random_range(1..if is_bulk { MAX_BULK_ITEMS } else { 12 });
        let items = (0..count).map(|_| {
            let item = if is_bulk && self.sample_bool(0.97) {
                self.generate_bulk_item()
            } else {
                self.generate_item()
            };
            match key_index {
                LEX_KEY_INDEX => format!("0 {item}"),
                _ if LIST_KEY_INDEXES.contains(&key_index) => item,
                _ => format!("{} {item}", self.rng.random_range(0..=count / 4)),
            }
        });
        for items in items.collect::<Vec<_>>().chunks(ITEMS_PER_COMMAND) {
            let command_name = self.pick_word(if LIST_KEY_INDEXES.contains(&key_index) {
                "LPUSH RPUSH"
            } else {
                "ZADD"
            });
            self.emit_command(client, &format!("{command_name} {name} {}", items.join(" ")), true);
        }
    }

    /// Picks a queue key for the script's data types. Also returns whether it is a list key.
    fn pick_queue(&mut self) -> (String, bool) {
        let is_list = self.data_types.has_lists()
            && (!self.data_types.has_sorted_sets() || self.sample_bool(0.5));
        (
            self.pick_collection_key(if is_list {
                LIST_KEY_INDEXES
            } else {
                SORTED_SET_KEY_INDEXES
            }),
            is_list,
        )
    }

    fn generate_enqueue(&mut self, (key, is_list): &(String, bool)) -> String {
        self.generate_comparable_command(|this| {
            if *is_list {
                this.generate_list_push_for_key(key)
            } else {
                this.generate_zadd_for_key(key)
            }
        })
    }

    fn generate_dequeue(&mut self, (key, is_list): &(String, bool)) -> String {
        self.generate_comparable_command(|this| {
            if *is_list {
                this.generate_list_pop_for_key(key)
            } else {
                this.generate_zpop_for_key(key)
            }
        })
    }

    fn generate_blocking_dequeue(&mut self, (key, is_list): &(String, bool)) -> String {
        let timeout = self.pick_word("0 0 0 0.0 600 600.5");
        let generate_pop =
            if *is_list { Self::generate_blocking_list_pop } else { Self::generate_blocking_zpop };
        self.generate_comparable_command(|this| generate_pop(this, key, &timeout))
    }

    pub(super) fn generate_blocking_pop(&mut self) -> String {
        let queue = self.pick_queue();
        self.generate_blocking_dequeue(&queue)
    }

    /// Emits pipelined pushes and pops on one key, which Braid may combine into one order record.
    pub(super) fn emit_queue_pipeline(&mut self) {
        let (client, queue) = (self.pick_client(), self.pick_queue());
        let push_probability = [1.0, 0.6, 0.0][self.rng.random_range(0..3)];
        let commands = self.generate_many(20, |this| {
            if this.sample_bool(push_probability) {
                this.generate_enqueue(&queue)
            } else {
                this.generate_dequeue(&queue)
            }
        });
        self.emit_pipeline(client, &commands);
    }

    /// Emits blocking pops on a queue that is usually empty, followed by up to three pushes.
    pub(super) fn emit_blocking_pops(&mut self) {
        let (client, queue) = (self.pick_client(), self.pick_queue());
        if self.sample_bool(if self.has_large_collections { 0.2 } else { 0.8 }) {
            self.emit_command(client, &format!("DEL {}", queue.0), false);
        }
        for pop in self.generate_many(3, |this| this.generate_blocking_dequeue(&queue)) {
            self.emit_blocking_command(client, &pop);
        }
        for _ in 0..self.rng.random_range(0..4) {
            let (client, push) = (self.pick_client(), self.generate_enqueue(&queue));
            self.emit_command(client, &push, false);
        }
    }
}
