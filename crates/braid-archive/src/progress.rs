//! Draws progress bars on standard error, only if it is a terminal, and clears them at the end.

use std::io::Read;

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

use crate::line::Line;

/// One bar for the whole operation, and one for the current key.
pub struct Progress {
    total_bar: ProgressBar,
    key_bar: ProgressBar,
    /// Even a hidden bar reads the clock on every update, so its updates per line are skipped.
    is_hidden: bool,
}

impl Progress {
    pub fn from_byte_count(size_bytes: u64) -> Self {
        let total_template = "{wide_bar} {bytes}/{total_bytes}, {eta} left";
        Self::new(size_bytes, total_template, "{human_pos} lines of {wide_msg}")
    }

    pub fn from_key_count(key_count: u64) -> Self {
        let key_template = "{bar:30} {human_pos}/{human_len} of {wide_msg}";
        Self::new(key_count, "{bar:30} {human_pos}/{human_len} keys", key_template)
    }

    fn new(length: u64, total_template: &str, key_template: &str) -> Self {
        let bars = MultiProgress::new();
        let [total_bar, key_bar] = [total_template, key_template].map(|template| {
            let style =
                ProgressStyle::with_template(template).expect("the templates are constants");
            bars.add(
                ProgressBar::new(length).with_style(style).with_finish(ProgressFinish::AndClear),
            )
        });
        Self { total_bar, key_bar, is_hidden: bars.is_hidden() }
    }

    pub fn wrap_reader<R: Read>(&self, input: R) -> impl Read + use<R> {
        self.total_bar.wrap_read(input)
    }

    pub fn advance_keys(&self, key_count: usize) {
        self.total_bar.inc(key_count as u64);
    }

    /// Sets the item count of the next key.
    pub fn set_item_count(&self, item_count: u64) {
        self.key_bar.set_length(item_count);
    }

    pub fn record_line(&self, line: &Line) {
        match line {
            _ if self.is_hidden => {}
            Line::Key(header) => {
                self.key_bar.set_position(0);
                self.key_bar.set_message(header.name.to_string());
            }
            Line::Stream(_)
            | Line::Group(_)
            | Line::Consumer(_)
            | Line::Close { .. }
            | Line::Abort => {}
            _ => self.key_bar.inc(1),
        }
    }
}
