//! Generates sorted set commands.

use rand::RngExt;

use super::arguments::{LEX_KEY_INDEX, SORTED_SET_KEY_INDEXES};
use super::collections::MAX_BULK_ITEMS;
use super::{CommandGenerator, Generator};
use crate::differential::transcript::Command;

pub const GENERATORS: &[(u32, CommandGenerator)] = &[
    (130, Generator::generate_zadd),
    (25, Generator::generate_zincrby),
    (50, Generator::generate_member_lookup),
    (25, Generator::generate_member_count),
    (60, Generator::generate_zrange),
    (50, Generator::generate_legacy_range),
    (25, Generator::generate_zrangestore),
    (25, Generator::generate_zrem),
    (25, Generator::generate_zremrange),
    (35, Generator::generate_zpop),
    (20, Generator::generate_zmpop),
    (20, Generator::generate_short_blocking_zpop),
];

const EDGE_CASE_SCORES: &str = "inf -inf +inf Infinity -INF -0 -0.0 +1 01 1. .5 -.25 0.1 0.2 0.3 1e3 \
    1E-3 1.5e+2 1e15 1e16 1e17 1e21 1e22 1e-5 1e-7 0.000001234 123456789012345678 4611686018427387904 \
    9007199254740993 9223372036854775807 -9223372036854775808 123456789012345678901234567890 \
    1798761600123 1798761600.123456 3.14159265358979323846 0.30000000000000004 \
    1.7976931348623157e308 -1.7976931348623157e308 2.2250738585072014e-308 5e-324 0x10 0x1.8p1";
const INVALID_SCORES: &str =
    "nan -nan \"\" x 1x 1e e1 . - + --1 1,5 1_0 \\x201 1\\x20 1\\x00 1e400 1e-400 infinit 0x (1";

/// The type of a range's bounds.
#[derive(Clone, Copy, PartialEq, Eq)]
enum RangeType {
    Rank,
    Score,
    Lex,
}

impl Generator {
    pub(super) fn pick_sorted_set_key(&mut self) -> String {
        self.pick_collection_key(SORTED_SET_KEY_INDEXES)
    }

    fn get_lex_key(&self) -> String {
        self.keys[LEX_KEY_INDEX].name.clone()
    }

    /// Picks any sorted set, including the lexicographic one, for a command that sets no score.
    fn pick_any_sorted_set_key(&mut self) -> String {
        if self.sample_bool(0.1) { self.get_lex_key() } else { self.pick_sorted_set_key() }
    }

    pub(super) fn generate_score(&mut self) -> String {
        match self.rng.random_range(0..100) {
            0..2 => self.pick_word(INVALID_SCORES),
            2..22 => self.pick_word(EDGE_CASE_SCORES),
            22..26 => format!("{:e}", f64::from_bits(self.rng.random())),
            26..32 => self.rng.random_range(-10.0..10.0_f64).to_string(),
            32..80 if self.has_large_collections => {
                self.rng.random_range(0..MAX_BULK_ITEMS / 4).to_string()
            }
            _ => self.rng.random_range(-2..8).to_string(),
        }
    }

    pub(super) fn generate_zadd(&mut self) -> String {
        let key =
            if self.sample_bool(0.15) { self.get_lex_key() } else { self.pick_sorted_set_key() };
        self.generate_zadd_for_key(&key)
    }

    pub(super) fn generate_zadd_for_key(&mut self, key: &str) -> String {
        let options = self.generate_options(|this| {
            vec![
                (0.3, this.pick_word("NX XX")),
                (0.25, this.pick_word("GT LT")),
                (0.3, "CH".into()),
                (0.12, "INCR".into()),
            ]
        });
        let max_pairs = if self.sample_bool(0.5) || options.contains("INCR") { 1 } else { 6 };
        let pairs = self.generate_many(max_pairs, |this| {
            let score = if key == this.get_lex_key() { "0".into() } else { this.generate_score() };
            format!("{score} {}", this.generate_item())
        });
        format!("ZADD {key} {options} {}", pairs.join(" "))
    }

    fn generate_zincrby(&mut self) -> String {
        format!(
            "ZINCRBY {} {} {}",
            self.pick_sorted_set_key(),
            self.generate_score(),
            self.generate_item()
        )
    }

    fn generate_member_lookup(&mut self) -> String {
        let (key, member) = (self.pick_any_sorted_set_key(), self.generate_item());
        match self.rng.random_range(0..5) {
            0 => format!("ZSCORE {key} {member}"),
            1 => format!("ZMSCORE {key} {}", self.generate_many(5, Self::generate_item).join(" ")),
            _ => {
                let (command_name, option) =
                    (self.pick_word("ZRANK ZREVRANK"), self.pick_word(" WITHSCORE"));
                format!("{command_name} {key} {member} {option}")
            }
        }
    }

    fn pick_range_type(&mut self) -> RangeType {
        [RangeType::Rank, RangeType::Score, RangeType::Lex][self.rng.random_range(0..3)]
    }

    /// Generates one score or member bound. `unbounded` is the argument that means no limit.
    fn generate_range_bound(&mut self, range_type: RangeType, unbounded: &str) -> String {
        match (self.rng.random_range(0..40), range_type) {
            (0..14, _) => unbounded.into(),
            (14, RangeType::Lex) => self.pick_word("- + [ ( a \"\" -a +a"),
            (14, _) => self.pick_word("-inf +inf (-inf (inf ( ((1 [1 (nan"),
            (_, RangeType::Lex) => self.pick_word("[ (") + self.generate_item().trim_matches('"'),
            _ => self.pick_word("  (") + self.generate_score().trim_matches('"'),
        }
    }

    /// Generates a key followed by two range bounds.
    fn generate_key_and_range(&mut self, range_type: RangeType, is_reversed: bool) -> String {
        let (key, unbounded) = match range_type {
            RangeType::Rank => {
                return format!(
                    "{} {}",
                    self.pick_any_sorted_set_key(),
                    self.generate_index_range()
                );
            }
            RangeType::Score => (self.pick_any_sorted_set_key(), ["-inf", "+inf"]),
            RangeType::Lex => (self.get_lex_key(), ["-", "+"]),
        };
        let [low, high] =
            unbounded.map(|unbounded| self.generate_range_bound(range_type, unbounded));
        if is_reversed { format!("{key} {high} {low}") } else { format!("{key} {low} {high}") }
    }

    /// Generates `LIMIT` and `WITHSCORES` candidates, with low probability where they are invalid.
    fn generate_range_options(
        &mut self,
        range_type: RangeType,
        is_store: bool,
    ) -> Vec<(f64, String)> {
        let offset = if self.sample_bool(0.5) {
            self.pick_word("0 0 1 2 -1")
        } else {
            self.generate_item_count()
        };
        vec![
            (
                if range_type == RangeType::Rank { 0.02 } else { 0.4 },
                format!("LIMIT {offset} {}", self.generate_item_count()),
            ),
            (
                if range_type == RangeType::Lex || is_store { 0.02 } else { 0.5 },
                "WITHSCORES".into(),
            ),
        ]
    }

    /// Generates the arguments of `ZRANGE`, which also follow the destination of `ZRANGESTORE`.
    fn generate_zrange_args(&mut self, is_store: bool) -> String {
        let (range_type, is_reversed) = (self.pick_range_type(), self.sample_bool(0.4));
        let options = self.generate_options(|this| {
            let mut options = this.generate_range_options(range_type, is_store);
            let flags = [
                (range_type == RangeType::Score, "BYSCORE"),
                (range_type == RangeType::Lex, "BYLEX"),
                (is_reversed, "REV"),
            ];
            options.extend(flags.map(|(is_set, word)| (f64::from(is_set), word.into())));
            options
        });
        format!("{} {options}", self.generate_key_and_range(range_type, is_reversed))
    }

    fn generate_zrange(&mut self) -> String {
        format!("ZRANGE {}", self.generate_zrange_args(false))
    }

    fn generate_zrangestore(&mut self) -> String {
        format!("ZRANGESTORE {} {}", self.pick_sorted_set_key(), self.generate_zrange_args(true))
    }

    fn generate_legacy_range(&mut self) -> String {
        let (range_type, is_reversed) = (self.pick_range_type(), self.sample_bool(0.5));
        let command_name = if is_reversed { "ZREVRANGE" } else { "ZRANGE" };
        let suffix = match range_type {
            RangeType::Rank => "",
            RangeType::Score => "BYSCORE",
            RangeType::Lex => "BYLEX",
        };
        let options = self.generate_options(|this| this.generate_range_options(range_type, false));
        format!(
            "{command_name}{suffix} {} {options}",
            self.generate_key_and_range(range_type, is_reversed)
        )
    }

    fn generate_member_count(&mut self) -> String {
        match self.pick_range_type() {
            RangeType::Rank => format!("ZCARD {}", self.pick_any_sorted_set_key()),
            RangeType::Score => {
                format!("ZCOUNT {}", self.generate_key_and_range(RangeType::Score, false))
            }
            RangeType::Lex => {
                format!("ZLEXCOUNT {}", self.generate_key_and_range(RangeType::Lex, false))
            }
        }
    }

    fn generate_zrem(&mut self) -> String {
        format!(
            "ZREM {} {}",
            self.pick_any_sorted_set_key(),
            self.generate_many(4, Self::generate_item).join(" ")
        )
    }

    fn generate_zremrange(&mut self) -> String {
        let range_type = self.pick_range_type();
        let suffix = match range_type {
            RangeType::Rank => "RANK",
            RangeType::Score => "SCORE",
            RangeType::Lex => "LEX",
        };
        format!("ZREMRANGEBY{suffix} {}", self.generate_key_and_range(range_type, false))
    }

    fn generate_zpop(&mut self) -> String {
        let key = self.pick_any_sorted_set_key();
        self.generate_zpop_for_key(&key)
    }

    pub(super) fn generate_zpop_for_key(&mut self, key: &str) -> String {
        let count = if self.sample_bool(0.4) { self.generate_item_count() } else { String::new() };
        format!("{} {key} {count}", self.pick_word("ZPOPMIN ZPOPMAX"))
    }

    fn generate_zmpop(&mut self) -> String {
        let key = self.pick_any_sorted_set_key();
        format!(
            "ZMPOP {}",
            self.generate_multi_pop_args(&key, Self::pick_sorted_set_key, "MIN MAX")
        )
    }

    fn generate_short_blocking_zpop(&mut self) -> String {
        let (key, timeout) = (self.pick_sorted_set_key(), self.generate_short_timeout());
        self.generate_blocking_zpop(&key, &timeout)
    }

    pub(super) fn generate_blocking_zpop(&mut self, key: &str, timeout: &str) -> String {
        if self.sample_bool(0.35) {
            return format!(
                "BZMPOP {timeout} {}",
                self.generate_multi_pop_args(key, Self::pick_sorted_set_key, "MIN MAX")
            );
        }
        let keys = self.generate_key_list(key, Self::pick_sorted_set_key).join(" ");
        format!("{} {keys} {timeout}", self.pick_word("BZPOPMIN BZPOPMAX"))
    }

    /// Whether `command` is a `ZADD` to the lexicographic key, whose scores must all stay equal.
    pub(super) fn is_zadd_to_lex_key(&self, command: &Command) -> bool {
        command.get_name() == "ZADD" && command.words().nth(1) == Some(&self.get_lex_key())
    }

    /// Whether Redis's reply would depend on the sorted set's in-memory encoding. This applies to
    /// lexicographic ranges over unequal scores, and to -0, which only a large set preserves.
    pub(super) fn is_encoding_dependent(&self, command: &Command) -> bool {
        let name = command.get_name();
        let is_negative_zero =
            |word: &str| word.parse().is_ok_and(|score: f64| score == 0.0 && word.starts_with('-'));
        if matches!(name.as_str(), "ZADD" | "ZINCRBY") {
            return self.has_large_collections && command.words().any(is_negative_zero);
        }
        let source = command.words().nth(if name == "ZRANGESTORE" { 2 } else { 1 });
        let is_lex_range =
            name.starts_with('Z') && (name.contains("LEX") || command.has_option("BYLEX"));
        is_lex_range && source.is_some_and(|key| key != self.get_lex_key())
    }
}
