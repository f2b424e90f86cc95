//! `braid cluster recover`: shows what a recovery may lose, and executes it after confirmation.

use std::io::Write;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, bail};
use braid_archive::ServerConnection;
use braid_protocol::DATABASE_COUNT;

use super::status::{ReplyMap, parse_field, parse_list};

const DATA_LOSS_WARNING: &str = "\
If one lost data directory can be restored, start its node instead: then no data is lost.

A recovery may lose every write that was acknowledged after a survivor's last write:
  - Entries, items and values may be missing, and deleted ones may return.
  - Consumer groups may deliver acknowledged entries again.
  - A transaction over several shards may be left applied in only some of them.
  - With the catalog, changes of users and members may be undone.

Keep the lost nodes stopped. If one restarts, it deletes its replicas of the listed Raft groups.";

struct LostRaftGroup {
    /// `None` for the catalog's Raft group.
    shard: Option<u16>,
    survivor: Option<u32>,
    lost_nodes: Vec<u32>,
    last_write_unix_ms: Option<u64>,
}

impl LostRaftGroup {
    fn parse(reply: &ReplyMap) -> Result<Self> {
        Ok(Self {
            shard: parse_field(reply, "shard")?,
            survivor: parse_field(reply, "survivor")?,
            lost_nodes: parse_field(reply, "lost-nodes")?,
            last_write_unix_ms: parse_field(reply, "last-write-ms")?,
        })
    }

    fn format_name(&self) -> String {
        self.shard.map_or("catalog".to_owned(), |shard| format!("shard {shard}"))
    }
}

pub fn show_plan(server: &mut ServerConnection, out: &mut impl Write) -> Result<()> {
    let plan: ReplyMap = server.run_command(&redis::cmd("BRAID.RECOVER"))?;
    let groups = parse_list(&plan, "groups", LostRaftGroup::parse)?;
    if groups.is_empty() {
        return Ok(writeln!(out, "no shard has lost its majority")?);
    }
    let mut table = tabwriter::TabWriter::new(&mut *out);
    writeln!(table, "NO MAJORITY\tLOST NODES\tSURVIVOR\tITS LAST WRITE")?;
    for group in &groups {
        let lost_nodes = Vec::from_iter(group.lost_nodes.iter().map(u32::to_string)).join(", ");
        let survivor = group.survivor.map_or("none".to_owned(), |node| format!("node {node}"));
        let last_write = group.last_write_unix_ms.map_or("-".to_owned(), |unix_ms| {
            let time = UNIX_EPOCH + Duration::from_millis(unix_ms);
            humantime::format_rfc3339_millis(time).to_string()
        });
        writeln!(table, "{}\t{lost_nodes}\t{survivor}\t{last_write}", group.format_name())?;
    }
    table.flush()?;
    writeln!(out, "\n{DATA_LOSS_WARNING}")?;
    let token: String = parse_field(&plan, "confirmation")?;
    bail!("nothing was changed: to accept this loss, run the command again with --confirm {token}")
}

pub fn execute_plan(
    server: &mut ServerConnection,
    token: &str,
    out: &mut impl Write,
) -> Result<()> {
    let plan: ReplyMap =
        server.run_command(redis::cmd("BRAID.RECOVER").arg("CONFIRM").arg(token))?;
    for group in parse_list(&plan, "groups", LostRaftGroup::parse)? {
        match group.survivor {
            Some(node) => writeln!(out, "{}: rebuilt from node {node}", group.format_name())?,
            None => writeln!(out, "{}: remains down: no surviving replica", group.format_name())?,
        }
    }
    let dropped_count = drop_lost_entries(server)
        .context("cannot check every stream for lost entries: run the same command again")?;
    writeln!(out, "stream entries dropped because their data was lost: {dropped_count}")?;
    Ok(writeln!(
        out,
        "start each lost node with an empty data directory, or `braid cluster remove` it: \
         the rebuilt shards are then replicated again"
    )?)
}

/// Drops the entries that a home shard has ordered but their partition's surviving replica lacks.
/// Returns how many were dropped.
fn drop_lost_entries(server: &mut ServerConnection) -> Result<u64> {
    let mut dropped_count = 0;
    for database in 0..DATABASE_COUNT {
        server.run_command::<()>(redis::cmd("SELECT").arg(database))?;
        let mut cursor = 0;
        loop {
            let (next_cursor, streams): (u64, Vec<Vec<u8>>) = server.run_command(
                redis::cmd("SCAN").arg(cursor).arg(&["COUNT", "1000", "TYPE", "stream"]),
            )?;
            for stream in streams {
                let mut next_id = Some("0-0".to_owned());
                while let Some(after_id) = next_id {
                    let page_count: u64;
                    (next_id, page_count) = server
                        .run_command(redis::cmd("BRAID.DROPLOST").arg(&stream).arg(after_id))?;
                    dropped_count += page_count;
                }
            }
            cursor = next_cursor;
            if cursor == 0 {
                break;
            }
        }
    }
    Ok(dropped_count)
}
