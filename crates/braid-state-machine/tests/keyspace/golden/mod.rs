//! Pins the bytes of the log, of shard results and of stored rows, which every later release must
//! decode.
//!
//! Each test compares its samples with a file in `fixtures/`, which has a name and a hex string on
//! each line. To record the files again, run:
//!
//! ```text
//! BRAID_RECORD_GOLDEN=1 cargo test --workspace --test keyspace golden
//! ```
//!
//! The encoding is append-only, so the diff of `commands.txt`, `log.txt` and `results.txt` may only
//! add lines. A changed line means that existing data no longer decodes, unless the sample changed.
//! A changed line of `rows.txt` needs a new `RuleVersion`, or a new row format.

mod commands;
mod fixture;
mod log;
mod results;
mod rows;
mod samples;
