//! Generates commands that write, trim and read streams.

use rand::RngExt;

use super::arguments::IdRange;
use super::{CommandGenerator, Generator};

pub const GENERATORS: &[(u32, CommandGenerator)] = &[
    (150, Generator::generate_xadd),
    (20, Generator::generate_idempotent_xadd),
    (8, Generator::generate_xidmprecord),
    (5, Generator::generate_xcfgset),
    (25, Generator::generate_xtrim),
    (25, Generator::generate_xdel),
    (25, Generator::generate_xdelex),
    (12, Generator::generate_xsetid),
    (8, Generator::generate_xlen),
    (35, Generator::generate_xrange),
    (30, Generator::generate_xread),
    (30, Generator::generate_xinfo_stream),
];

impl Generator {
    pub(super) fn generate_xadd(&mut self) -> String {
        let (key_index, name) = self.pick_stream();
        let id = match self.rng.random_range(0..40) {
            0 => self.pick_recent_id(key_index, 3),
            1 => self.pick_word("0-0 0-* 0 1-* 0-1"),
            _ => self.generate_next_id(key_index, false),
        };
        format!(
            "XADD {name} {} {id} {}",
            self.generate_xadd_options(key_index),
            self.generate_fields()
        )
    }

    pub(super) fn generate_xadd_options(&mut self, key_index: usize) -> String {
        let trim_probability = if self.sample_bool(0.25) { 1.0 } else { 0.0 };
        self.generate_options(|this| {
            let mut options = this.generate_trim_options(key_index, trim_probability);
            options.push((0.1, "NOMKSTREAM".into()));
            options
        })
    }

    fn generate_trim_options(&mut self, key_index: usize, probability: f64) -> Vec<(f64, String)> {
        let precision = self.pick_word("  = ~ ~ ~");
        let threshold = if self.sample_bool(0.6) {
            format!(
                "MAXLEN {precision} {}",
                self.pick_word("0 1 2 3 4 5 6 8 10 12 15 20 30 150 1000")
            )
        } else {
            format!("MINID {precision} {}", self.pick_id(key_index))
        };
        let limit = format!("LIMIT {}", self.pick_word("0 1 2 3 4 5 6 10 100 250"));
        let limit_probability = if precision == "~" { 0.35 * probability } else { 0.01 };
        vec![
            (probability, threshold),
            (limit_probability, limit),
            (0.02 + 0.5 * probability, self.pick_deletion_policy()),
        ]
    }

    fn pick_producer_id(&mut self) -> String {
        self.pick_word("p p p p p q q \\x00\\xff \"\"")
    }

    fn pick_idempotency_id(&mut self) -> String {
        self.pick_word("1 1 2 2 3 3 4 5 6 7 \\x00 \"\"")
    }

    fn generate_idempotent_xadd(&mut self) -> String {
        let (key_index, name) = self.pick_stream();
        // `IDMP` requires `*`, and a clock-based ID would make all later small IDs invalid.
        let name = if self.id_range == IdRange::Small { self.keys[1].name.clone() } else { name };
        let producer = self.pick_producer_id();
        let (idempotency_option, fields) = if self.sample_bool(0.5) {
            (format!("IDMP {producer} {}", self.pick_idempotency_id()), self.generate_fields())
        } else {
            let pairs = self.generate_many(3, |this| {
                this.pick_word("f f g fg \"\"") + " " + &this.pick_word("1 g \"\"")
            });
            (format!("IDMPAUTO {producer}"), pairs.join(" "))
        };
        let options = self.generate_xadd_options(key_index);
        let id = if self.id_range == IdRange::Small {
            "*".into()
        } else {
            self.generate_next_id(key_index, true)
        };
        if self.sample_bool(0.5) {
            format!("XADD {name} {options} {idempotency_option} {id} {fields}")
        } else {
            format!("XADD {name} {idempotency_option} {options} {id} {fields}")
        }
    }

    fn generate_xidmprecord(&mut self) -> String {
        let (key_index, name) = self.pick_stream();
        let id = match self.id_range {
            IdRange::Small | IdRange::Clock => self.pick_word("9000000000000-0 + x"),
            IdRange::Future | IdRange::NearMax => self.pick_id(key_index),
        };
        format!(
            "XIDMPRECORD {name} {} {} {id}",
            self.pick_producer_id(),
            self.pick_idempotency_id()
        )
    }

    fn generate_xcfgset(&mut self) -> String {
        let options = self.generate_options(|this| {
            vec![
                (0.5, format!("IDMP-DURATION {}", this.pick_word("100 100 1000 86400 86401 0"))),
                (0.8, format!("IDMP-MAXSIZE {}", this.pick_word("1 2 2 3 3 100 10000 10001 0"))),
            ]
        });
        format!("XCFGSET {} {options}", self.pick_stream().1)
    }

    fn generate_xtrim(&mut self) -> String {
        let (key_index, name) = self.pick_stream();
        format!(
            "XTRIM {name} {}",
            self.generate_options(|this| this.generate_trim_options(key_index, 0.98))
        )
    }

    fn generate_xdel(&mut self) -> String {
        let (key_index, name) = self.pick_stream();
        format!("XDEL {name} {}", self.pick_ids(key_index).join(" "))
    }

    fn generate_xdelex(&mut self) -> String {
        let (key_index, name) = self.pick_stream();
        format!("XDELEX {name} {}", self.generate_deletion_args(key_index))
    }

    /// Generates the policy and `IDS` arguments of `XDELEX` and `XACKDEL`.
    pub(super) fn generate_deletion_args(&mut self, key_index: usize) -> String {
        self.generate_options(|this| {
            vec![(0.8, this.pick_deletion_policy()), (0.99, this.generate_ids_clause(key_index))]
        })
    }

    fn generate_xsetid(&mut self) -> String {
        let (key_index, name) = self.pick_stream();
        let id = match self.rng.random_range(0..4) {
            0 => self.pick_id(key_index),
            1 => self.generate_next_id(key_index, false),
            _ => self.pick_recent_id(key_index, 1),
        };
        let options = self.generate_options(|this| {
            vec![
                (0.5, format!("ENTRIESADDED {}", this.pick_word("0 1 3 5 10 15 20 30 50 1000 -1"))),
                (0.5, format!("MAXDELETEDID {}", this.pick_id(key_index))),
            ]
        });
        format!("XSETID {name} {id} {options}")
    }

    fn generate_xlen(&mut self) -> String {
        format!("XLEN {}", self.pick_stream().1)
    }

    fn generate_xrange(&mut self) -> String {
        let (key_index, name) = self.pick_stream();
        let (start, end) =
            (self.generate_id_bound(key_index, "-"), self.generate_id_bound(key_index, "+"));
        let count =
            self.generate_options(|this| vec![(0.5, format!("COUNT {}", this.pick_count()))]);
        if self.sample_bool(0.5) {
            format!("XRANGE {name} {start} {end} {count}")
        } else {
            format!("XREVRANGE {name} {end} {start} {count}")
        }
    }

    fn generate_xread(&mut self) -> String {
        let block_option = self.generate_short_block_option();
        self.generate_xread_with_block(&block_option)
    }

    pub(super) fn generate_short_block_option(&mut self) -> String {
        if self.sample_bool(0.08) {
            format!("BLOCK {}", self.pick_word("1 2 -1"))
        } else {
            String::new()
        }
    }

    pub(super) fn generate_xread_with_block(&mut self, block_option: &str) -> String {
        let options = self.generate_options(|this| {
            vec![
                (1.0, block_option.into()),
                (0.5, format!("COUNT {}", this.pick_count())),
                (0.004, "NOACK".into()),
                (0.004, "CLAIM 0".into()),
                (0.004, "GROUP g x".into()),
            ]
        });
        let start_ids = if block_option.is_empty() { "$ + + 0 0-0" } else { "$ $ $ $ $ + 0" };
        format!("XREAD {options} {}", self.generate_streams_clause(start_ids, 0.4))
    }

    /// Generates the `STREAMS` clause. Each ID is an entry's ID with probability
    /// `entry_probability`, or else one of `default_ids`.
    pub(super) fn generate_streams_clause(
        &mut self,
        default_ids: &str,
        entry_probability: f64,
    ) -> String {
        let max_streams = if self.sample_bool(0.3) { 4 } else { 1 };
        let (mut names, mut ids) = (Vec::new(), Vec::new());
        for _ in 0..self.rng.random_range(1..=max_streams) {
            let (key_index, name) = self.pick_stream();
            names.push(name);
            ids.push(if self.sample_bool(0.01) {
                self.pick_word("> $ + - (0 0-*")
            } else if self.sample_bool(entry_probability) {
                self.pick_id(key_index)
            } else {
                self.pick_word(default_ids)
            });
        }
        format!("STREAMS {} {}", names.join(" "), ids.join(" "))
    }

    fn generate_xinfo_stream(&mut self) -> String {
        let form = match self.rng.random_range(0..3) {
            0 => String::new(),
            1 => "FULL".into(),
            _ => format!("FULL COUNT {}", self.pick_count()),
        };
        format!("XINFO STREAM {} {form}", self.pick_stream().1)
    }
}
