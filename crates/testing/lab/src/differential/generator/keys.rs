//! Generates generic key commands, expiry commands, string commands and server-wide commands.

use rand::RngExt;

use super::{CommandGenerator, Generator};

pub const GENERATORS: &[(u32, CommandGenerator)] = &[
    (5, Generator::generate_delete),
    (15, Generator::generate_key_query),
    (10, Generator::generate_rename),
    (10, Generator::generate_copy),
    (12, Generator::generate_expire),
    (20, Generator::generate_set),
    (20, Generator::generate_string_command),
    (3, Generator::generate_connection_command),
];

/// The `DIGEST` of the value `v` in both letter cases, a different digest and a malformed one.
const DIGESTS: &str = "f7042be43fb80714 F7042BE43FB80714 0000000000000000 f7";
const VALUES: &str = "v v v 1 41 -1 9223372036854775807 01 1.5 \"\" \\x00\\xff \\x201";
const INCREMENTS: &str = "1 5 -3 0 9223372036854775807 -9223372036854775808";
const PATTERNS: &str = "* * *s ?*t {*}[st] *[^s] *[a-t] u* \\x5c{* *\\xff* \"\" [ *\\x5c";
pub const SECONDS_PER_HOUR: i64 = 3600;

impl Generator {
    fn generate_delete(&mut self) -> String {
        let keys = self.generate_many(3, |this| {
            let key = this.pick_any_key();
            this.mark_possibly_deleted(key)
        });
        format!("{} {}", self.pick_word("DEL UNLINK"), keys.join(" "))
    }

    fn generate_key_query(&mut self) -> String {
        match self.rng.random_range(0..10) {
            0..2 => format!(
                "{} {}",
                self.pick_word("EXISTS EXISTS TOUCH"),
                self.generate_many(4, Self::pick_any_key).join(" ")
            ),
            2 => {
                let samples = self
                    .generate_options(|this| vec![(0.3, format!("SAMPLES {}", this.pick_count()))]);
                format!("MEMORY USAGE {} {samples}", self.pick_any_key())
            }
            _ => {
                let command_name = self.pick_word("TYPE TTL PTTL EXPIRETIME PEXPIRETIME PERSIST");
                format!("{command_name} {}", self.pick_any_key())
            }
        }
    }

    fn generate_rename(&mut self) -> String {
        let (source, destination) = (self.pick_any_key(), self.pick_any_key());
        format!(
            "{} {} {}",
            self.pick_word("RENAME RENAME RENAMENX"),
            self.mark_possibly_deleted(source),
            self.mark_possibly_deleted(destination)
        )
    }

    fn generate_copy(&mut self) -> String {
        let options = self.generate_options(|this| {
            vec![(0.6, "REPLACE".into()), (0.4, format!("DB {}", this.pick_word("0 1 1 1 16 -1")))]
        });
        let (source, destination) = (self.pick_any_key(), self.pick_any_key());
        format!("COPY {source} {} {options}", self.mark_possibly_deleted(destination))
    }

    /// Generates a TTL in seconds or milliseconds. Each is unique, or `GT` would depend on timing.
    fn generate_ttl(&mut self, units_per_second: i64) -> String {
        self.counter += 1;
        if self.sample_bool(0.9) {
            (self.counter * SECONDS_PER_HOUR * units_per_second).to_string()
        } else {
            self.pick_word("0 -1 9223372036854775807 -9223372036854775808")
        }
    }

    fn generate_expiry_timestamp(&mut self, units_per_second: i64) -> String {
        if self.sample_bool(0.9) {
            let start = 9_000_000_000 * units_per_second;
            (start + self.rng.random_range(0..4) * (units_per_second / 3 + 1)).to_string()
        } else {
            self.pick_word("0 1 -1 9223372036854775807")
        }
    }

    fn generate_expire(&mut self) -> String {
        let conditions = self
            .generate_options(|_| ["NX", "XX", "GT", "LT"].map(|word| (0.15, word.into())).into());
        let (command_name, time) = match self.rng.random_range(0..4) {
            0 => ("EXPIRE", self.generate_ttl(1)),
            1 => ("PEXPIRE", self.generate_ttl(1000)),
            2 => ("EXPIREAT", self.generate_expiry_timestamp(1)),
            _ => ("PEXPIREAT", self.generate_expiry_timestamp(1000)),
        };
        let key = self.pick_any_key();
        let key = if time.len() < 3 { self.mark_possibly_deleted(key) } else { key };
        format!("{command_name} {key} {time} {conditions}")
    }

    /// Generates an `EX`, `PX`, `EXAT` or `PXAT` option, or returns `alternative`.
    fn generate_expiry_option(&mut self, alternative: &str) -> String {
        match self.rng.random_range(0..5) {
            0 => format!("EX {}", self.generate_ttl(1)),
            1 => format!("PX {}", self.generate_ttl(1000)),
            2 => format!("EXAT {}", self.generate_expiry_timestamp(1)),
            3 => format!("PXAT {}", self.generate_expiry_timestamp(1000)),
            _ => alternative.into(),
        }
    }

    fn generate_set(&mut self) -> String {
        let expiry_option = self.generate_expiry_option("KEEPTTL");
        let options = self.generate_options(|this| {
            vec![
                (0.3, this.pick_word("NX XX")),
                (0.15, format!("{} {}", this.pick_word("IFEQ IFNE"), this.pick_word(VALUES))),
                (0.1, format!("{} {}", this.pick_word("IFDEQ IFDNE"), this.pick_word(DIGESTS))),
                (0.3, "GET".into()),
                (0.5, expiry_option.clone()),
                (0.03, "KEEPTTL".into()),
            ]
        });
        let key = self.pick_string_key();
        format!("SET {} {} {options}", self.mark_possibly_deleted(key), self.pick_word(VALUES))
    }

    fn generate_string_command(&mut self) -> String {
        let (command_name, argument) = match self.rng.random_range(0..16) {
            0..3 => (self.pick_word("INCRBY DECRBY"), self.pick_word(INCREMENTS)),
            3..5 => (self.pick_word("SETNX GETSET"), self.pick_word(VALUES)),
            5 => ("SETEX".into(), self.generate_ttl(1) + " v"),
            6 => ("PSETEX".into(), self.generate_ttl(1000) + " 1"),
            7..10 => {
                let expiry = self.generate_expiry_option("PERSIST");
                let options = |_: &mut Self| vec![(0.9, expiry.clone()), (0.03, "PERSIST".into())];
                ("GETEX".into(), self.generate_options(options))
            }
            _ => (self.pick_word("GET GET INCR DECR GETDEL"), String::new()),
        };
        let key = self.pick_string_key();
        format!(
            "{command_name} {} {argument}",
            if command_name.ends_with("SETEX") { self.mark_possibly_deleted(key) } else { key }
        )
    }

    fn generate_connection_command(&mut self) -> String {
        format!("{} {}", self.pick_word("PING ECHO NOSUCH"), self.pick_word(VALUES))
    }

    /// Generates a command that has no key arguments and is allowed in a transaction.
    pub(super) fn generate_keyspace_command(&mut self) -> String {
        match self.rng.random_range(0..14) {
            0..8 => {
                for key_index in self.list_collection_indexes().into_iter().chain([0]) {
                    self.keys[key_index].may_be_deleted = true;
                }
                format!("{} {}", self.pick_word("FLUSHDB FLUSHALL"), self.pick_word(" SYNC ASYNC"))
            }
            8..10 => "DBSIZE".into(),
            _ => format!("KEYS {}", self.pick_word(PATTERNS)),
        }
    }

    pub(super) fn generate_server_command(&mut self) -> String {
        match self.rng.random_range(0..25) {
            0..9 | 20.. => self.generate_keyspace_command(),
            9..15 => {
                let options = self.generate_options(|this| {
                    vec![
                        (0.5, format!("MATCH {}", this.pick_word(PATTERNS))),
                        (0.5, format!("COUNT {}", this.pick_count())),
                        (0.4, format!("TYPE {}", this.pick_word("stream STRING list zset nosuch"))),
                    ]
                });
                format!("SCAN 0 {options}")
            }
            15 => format!("CONFIG GET {}", self.pick_config_parameter()),
            _ => {
                let parameter = self.pick_config_parameter();
                let value = match parameter.as_str() {
                    "stream-idmp-duration" => self.pick_word("100 500 86400 86401 0"),
                    _ => self.pick_word("0 1 2 3 5 100 -1 x"),
                };
                format!("CONFIG SET {parameter} {value}")
            }
        }
    }

    fn pick_config_parameter(&mut self) -> String {
        format!("stream-{}", self.pick_word("node-max-entries idmp-maxsize idmp-duration"))
    }
}
