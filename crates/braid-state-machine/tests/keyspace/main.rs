//! Home shard behaviour that differential tests against Redis cannot cover: entry runs, stored
//! rows, access costs and clocks.
#![allow(clippy::unwrap_used)]

mod clocks;
mod collections;
mod entry_ids;
mod entry_runs;
mod golden;
mod index_blocks;
mod large_commands;
mod limits;
mod locks;
mod ordered;
mod properties;
mod row_accesses;
mod rule_versions;
mod test_shard;
