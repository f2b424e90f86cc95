//! Mutates generated commands. A mutated command never writes a key outside its script, and its
//! reply never depends on timing.

use rand::RngExt;

use super::Generator;
use super::arguments::FUTURE_MS;
use super::keys::SECONDS_PER_HOUR;
use crate::differential::transcript::{Command, MIN_LONG_BLOCK_MS};

const EDGE_CASE_NUMBERS: &str = "0 1 2 -1 -0 +1 01 1.0 1e3 0x1 \\x201 1\\x20 1\\x00 \"\" x 4294967296 \
    9223372036854775807 9223372036854775808 -9223372036854775808 18446744073709551616";
const EDGE_CASE_IDS: &str = "- + $ > * ( (- (+ (1 1- -1-1 1--1 1-1-1 1-x x-1 1-* *-1 *-* 0-0 01-01 +1-+1 \
    1-\\x201 1-18446744073709551616 18446744073709551616-0 (18446744073709551615-18446744073709551615";
const KEYWORDS: &str = "COUNT BLOCK STREAMS GROUP NOACK CLAIM MAXLEN MINID LIMIT ~ = NOMKSTREAM \
    KEEPREF DELREF ACKED IDS IDMP IDMPAUTO IDLE TIME RETRYCOUNT FORCE JUSTID LASTID MKSTREAM \
    ENTRIESREAD ENTRIESADDED MAXDELETEDID FULL FAIL NX XX GET EX DB REPLACE LEFT RIGHT BEFORE RANK \
    MIN MAX GT LT CH INCR BYSCORE BYLEX REV WITHSCORE WITHSCORES NOSUCH \\xff\\x0a";

/// The minimum idle threshold that even a slow run cannot reach.
const MIN_SAFE_IDLE_MS: i64 = 1_800_000;
/// The maximum `BLOCK` timeout that a script allows to expire.
const MAX_SHORT_BLOCK_MS: i64 = 9;

impl Generator {
    /// Applies up to three mutations with probability `mutation_rate`, and varies keyword case.
    pub(super) fn mutate_command(&mut self, original: &str) -> Command {
        let original = Command(original.into());
        let fixed_count = self.count_fixed_words(&original);
        let mut words: Vec<String> = original.words().map(Into::into).collect();
        if self.sample_bool(self.mutation_rate) {
            for _ in 0..[1, 1, 1, 2, 2, 3][self.rng.random_range(0..6)] {
                self.apply_mutation(&mut words, fixed_count);
            }
        }
        if self.sample_bool(0.1) {
            for word in words.iter_mut().filter(|word| word.len() > 1) {
                if word.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'-') {
                    let index = self.rng.random_range(0..word.len());
                    word[index..].make_ascii_lowercase();
                }
            }
        }
        Command(words.join(" "))
    }

    /// Counts the leading words that must not be mutated, because they select what is accessed.
    fn count_fixed_words(&self, command: &Command) -> usize {
        match command.get_name().as_str() {
            _ if self.is_zadd_to_lex_key(command) => usize::MAX,
            "CONFIG GET" | "CONFIG SET" => usize::MAX,
            "XREAD" | "XREADGROUP" | "FLUSHDB" | "FLUSHALL" | "PING" | "ECHO" => 1,
            "LMPOP" | "BLMPOP" | "ZMPOP" | "BZMPOP" => 1,
            "RENAME" | "RENAMENX" | "COPY" | "ZRANGESTORE" => 3,
            "LMOVE" | "BLMOVE" | "RPOPLPUSH" | "BRPOPLPUSH" => 3,
            name => name.split(' ').count() + 1,
        }
    }

    fn apply_mutation(&mut self, words: &mut Vec<String>, fixed_count: usize) {
        let candidates = [EDGE_CASE_NUMBERS, EDGE_CASE_IDS, KEYWORDS][self.rng.random_range(0..3)];
        let replacement = self.pick_word(candidates);
        let length = words.len();
        let mutation_kind = self.rng.random_range(0..12);
        if mutation_kind == 0 || length < fixed_count {
            return words.truncate(self.rng.random_range(1..=length));
        }
        if mutation_kind == 1 || length == fixed_count {
            return words.push(replacement);
        }
        let index = self.rng.random_range(fixed_count..length);
        match mutation_kind {
            2 => drop(words.pop()),
            3 => drop(words.remove(index)),
            4 => words.insert(index, replacement),
            5 => words.insert(index, words[index].clone()),
            6 => words.swap(index, self.rng.random_range(fixed_count..length)),
            7 => words.insert(index, self.pick_word(KEYWORDS)),
            8 | 9 if words[index].parse::<i64>().is_ok() => {
                words[index] = self.pick_word(EDGE_CASE_NUMBERS)
            }
            8 | 9 if words[index].contains('-') => words[index] = self.pick_word(EDGE_CASE_IDS),
            _ => words[index] = replacement,
        }
    }

    /// Whether the reply to `command`, or a later reply, could depend on execution speed.
    pub(super) fn is_timing_dependent(&self, command: &Command) -> bool {
        let get_word = |index| command.words().nth(index).unwrap_or_default();
        let get_number = |index| get_word(index).parse::<i64>().ok();
        let is_reachable_idle = |ms: i64| (1..MIN_SAFE_IDLE_MS).contains(&ms);
        // Only the most recently generated TTL is known to differ from all the others.
        let is_reused_ttl = |ttl: i64, units_per_second: i64| {
            (1..i64::MAX).contains(&ttl)
                && ttl != self.counter * SECONDS_PER_HOUR * units_per_second
        };
        let has_timing_argument = match command.get_name().as_str() {
            "XCLAIM" | "XAUTOCLAIM" => get_number(4).is_some_and(is_reachable_idle),
            "EXPIRE" | "SETEX" => get_number(2).is_some_and(|ttl| is_reused_ttl(ttl, 1)),
            "PEXPIRE" | "PSETEX" => get_number(2).is_some_and(|ttl| is_reused_ttl(ttl, 1000)),
            // If XADD fails because IDs are exhausted, Redis counts its producer until cleanup.
            "XADD" => self.may_exhaust_ids && command.0.to_ascii_uppercase().contains(" IDMP"),
            // Redis expires the record at an unspecified time once the entry's ID is old.
            "XIDMPRECORD" => {
                let ms = get_word(4).split('-').next().unwrap_or_default();
                ms.parse().is_ok_and(|ms: u64| ms < FUTURE_MS)
            }
            _ => false,
        };
        // With both a short and a long `BLOCK`, the short one may apply and expire unexpectedly.
        let max_short_block_ms =
            if command.can_block_indefinitely() { 0 } else { MAX_SHORT_BLOCK_MS };
        let may_expire = |ms: i64| (max_short_block_ms + 1..MIN_LONG_BLOCK_MS).contains(&ms);
        has_timing_argument
            || command
                .get_numeric_option_values("IDLE")
                .chain(command.get_numeric_option_values("CLAIM"))
                .any(is_reachable_idle)
            || command.get_numeric_option_values("BLOCK").any(may_expire)
            || command.parse_blocking_pop().and_then(|pop| pop.timeout_ms).is_some_and(may_expire)
            || command
                .get_numeric_option_values("IDMP-DURATION")
                .any(|seconds| (1..100).contains(&seconds))
            || command.get_numeric_option_values("EX").any(|ttl| is_reused_ttl(ttl, 1))
            || command.get_numeric_option_values("PX").any(|ttl| is_reused_ttl(ttl, 1000))
    }
}

/// Whether `command` triggers a Redis bug that Braid does not reproduce.
///
/// For `SET ... GET` with a malformed digest, Redis sends both the old value and an error, which
/// desynchronizes every later reply. For a small list, it truncates the `LSET` index to 32 bits
/// and overwrites the wrong item.
pub fn triggers_redis_bug(command: &Command) -> bool {
    let mut digests = command.get_option_values("IFDEQ").chain(command.get_option_values("IFDNE"));
    let index = command.words().nth(2).and_then(|index| index.parse::<i64>().ok());
    (command.has_option("GET") && digests.any(|digest| digest.len() != 16))
        || (command.get_name() == "LSET"
            && index.is_some_and(|index| i32::try_from(index).is_err()))
}
