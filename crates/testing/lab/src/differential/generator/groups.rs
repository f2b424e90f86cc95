//! Generates consumer group commands.

use rand::RngExt;

use super::{CommandGenerator, Generator};

pub const GENERATORS: &[(u32, CommandGenerator)] = &[
    (110, Generator::generate_xreadgroup),
    (15, Generator::generate_xgroup_create),
    (20, Generator::generate_xgroup_setid),
    (14, Generator::generate_group_admin_command),
    (30, Generator::generate_xack),
    (25, Generator::generate_xackdel),
    (30, Generator::generate_xnack),
    (50, Generator::generate_xclaim),
    (35, Generator::generate_xautoclaim),
    (45, Generator::generate_xpending),
    (45, Generator::generate_xinfo_groups),
];

impl Generator {
    /// Picks a stream and a group. Returns the key index and the arguments `KEY GROUP`.
    fn pick_stream_and_group(&mut self) -> (usize, String) {
        let (key_index, name) = self.pick_stream();
        (key_index, format!("{name} {}", self.pick_group_name()))
    }

    fn generate_xreadgroup(&mut self) -> String {
        let block_option = self.generate_short_block_option();
        self.generate_xreadgroup_with_block(&block_option)
    }

    pub(super) fn generate_xreadgroup_with_block(&mut self, block_option: &str) -> String {
        let group_clause =
            format!("GROUP {} {}", self.pick_group_name(), self.pick_consumer_name());
        let options = self.generate_options(|this| {
            vec![
                (0.995, group_clause.clone()),
                (1.0, block_option.into()),
                (0.7, format!("COUNT {}", this.pick_count())),
                (0.2, format!("CLAIM {}", this.pick_min_idle_time())),
                (0.1, "NOACK".into()),
            ]
        });
        format!("XREADGROUP {options} {}", self.generate_streams_clause("> > > > > > > 0", 0.1))
    }

    fn generate_group_start_id(&mut self, key_index: usize) -> String {
        if self.sample_bool(0.5) {
            self.pick_id(key_index)
        } else {
            self.pick_word("0 0 0 0-0 $ $ $ - +")
        }
    }

    fn generate_entries_read_option(&mut self) -> (f64, String) {
        (0.4, format!("ENTRIESREAD {}", self.pick_word("0 1 2 3 5 8 12 20 1000 -1 -2")))
    }

    fn generate_xgroup_create(&mut self) -> String {
        let (key_index, key_and_group) = self.pick_stream_and_group();
        let options = self.generate_options(|this| {
            vec![(0.5, "MKSTREAM".into()), this.generate_entries_read_option()]
        });
        format!(
            "XGROUP CREATE {key_and_group} {} {options}",
            self.generate_group_start_id(key_index)
        )
    }

    fn generate_xgroup_setid(&mut self) -> String {
        let (key_index, key_and_group) = self.pick_stream_and_group();
        let options = self.generate_options(|this| {
            vec![(0.01, "MKSTREAM".into()), this.generate_entries_read_option()]
        });
        format!(
            "XGROUP SETID {key_and_group} {} {options}",
            self.generate_group_start_id(key_index)
        )
    }

    fn generate_group_admin_command(&mut self) -> String {
        let (key_index, key_and_group) = self.pick_stream_and_group();
        match self.rng.random_range(0..40) {
            0..3 => format!("{} HELP", self.pick_word("XGROUP XINFO")),
            3 => format!("{} NOSUCH {key_and_group}", self.pick_word("XGROUP XINFO")),
            4..10 => {
                self.keys[key_index].may_be_deleted = true;
                format!("XGROUP DESTROY {key_and_group}")
            }
            10..22 => {
                format!("XGROUP CREATECONSUMER {key_and_group} {}", self.pick_consumer_name())
            }
            _ => format!("XGROUP DELCONSUMER {key_and_group} {}", self.pick_consumer_name()),
        }
    }

    fn generate_xack(&mut self) -> String {
        let (key_index, key_and_group) = self.pick_stream_and_group();
        format!("XACK {key_and_group} {}", self.pick_ids(key_index).join(" "))
    }

    fn generate_xackdel(&mut self) -> String {
        let (key_index, key_and_group) = self.pick_stream_and_group();
        format!("XACKDEL {key_and_group} {}", self.generate_deletion_args(key_index))
    }

    fn generate_retry_count_option(&mut self) -> (f64, String) {
        (0.25, format!("RETRYCOUNT {}", self.pick_word("0 0 1 2 5 5 9 -1 9223372036854775807")))
    }

    fn generate_xnack(&mut self) -> String {
        let (key_index, key_and_group) = self.pick_stream_and_group();
        let options = self.generate_options(|this| {
            vec![
                (0.99, this.generate_ids_clause(key_index)),
                this.generate_retry_count_option(),
                (0.3, "FORCE".into()),
            ]
        });
        format!(
            "XNACK {key_and_group} {} {options}",
            self.pick_word("SILENT SILENT FAIL FAIL FATAL")
        )
    }

    fn generate_xclaim(&mut self) -> String {
        let (key_index, key_and_group) = self.pick_stream_and_group();
        let options = self.generate_options(|this| {
            vec![
                (0.4, format!("IDLE {}", this.pick_idle_time())),
                (0.15, format!("TIME {}", this.pick_word("0 1 1000 1000 2000 -1 9000000000000"))),
                this.generate_retry_count_option(),
                (0.3, "FORCE".into()),
                (0.3, "JUSTID".into()),
                (0.1, format!("LASTID {}", this.pick_id(key_index))),
            ]
        });
        let (consumer, min_idle) = (self.pick_consumer_name(), self.pick_min_idle_time());
        format!(
            "XCLAIM {key_and_group} {consumer} {min_idle} {} {options}",
            self.pick_ids(key_index).join(" ")
        )
    }

    fn generate_xautoclaim(&mut self) -> String {
        let (key_index, key_and_group) = self.pick_stream_and_group();
        let options = self.generate_options(|this| {
            vec![(0.7, format!("COUNT {}", this.pick_count())), (0.3, "JUSTID".into())]
        });
        let (consumer, min_idle) = (self.pick_consumer_name(), self.pick_min_idle_time());
        format!(
            "XAUTOCLAIM {key_and_group} {consumer} {min_idle} {} {options}",
            self.generate_id_bound(key_index, "0")
        )
    }

    fn generate_xpending(&mut self) -> String {
        let (key_index, key_and_group) = self.pick_stream_and_group();
        if self.sample_bool(0.3) {
            return format!("XPENDING {key_and_group}");
        }
        let idle = self
            .generate_options(|this| vec![(0.3, format!("IDLE {}", this.pick_min_idle_time()))]);
        let (start, end) =
            (self.generate_id_bound(key_index, "-"), self.generate_id_bound(key_index, "+"));
        let count = if self.sample_bool(0.5) { "100".into() } else { self.pick_count() };
        let consumer =
            if self.sample_bool(0.3) { self.pick_consumer_name() } else { String::new() };
        format!("XPENDING {key_and_group} {idle} {start} {end} {count} {consumer}")
    }

    fn generate_xinfo_groups(&mut self) -> String {
        if self.sample_bool(0.7) {
            format!("XINFO GROUPS {}", self.pick_stream().1)
        } else {
            format!("XINFO CONSUMERS {}", self.pick_stream_and_group().1)
        }
    }
}
