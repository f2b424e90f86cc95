//! `INFO`. Every section except `Keyspace` describes this node, and queries no other node.

use std::fmt::Display;
use std::time::Duration;

use braid_protocol::{Command, Reply};
use braid_pubsub::TopicKind;
use braid_router::Router;

use super::config::run_command;
use crate::client::ClientContext;
use crate::clock::get_unix_time;
use crate::codec::KeywordExt;
use crate::commands::{Call, HandlerResult};

/// The Redis version that Braid reports. Clients use it to choose which commands to send.
pub const REDIS_VERSION: &str = "8.8.0";
/// Short, because clients send `INFO` on connect, and monitoring tools send it during outages.
const KEYSPACE_TIMEOUT: Duration = Duration::from_millis(500);

type SectionWriter = fn(&ClientContext<'_>, &mut InfoReport);

const SECTIONS: [(&str, SectionWriter); 9] = [
    ("Server", write_server_section),
    ("Clients", write_clients_section),
    ("Memory", write_memory_section),
    ("Persistence", write_persistence_section),
    ("Stats", write_stats_section),
    ("Replication", |_, report| {
        _ = report.add_field("role", "master").add_field("connected_slaves", 0)
    }),
    ("Commandstats", write_command_stats_section),
    ("Errorstats", write_error_stats_section),
    ("Cluster", |_, report| _ = report.add_field("cluster_enabled", 0)),
];

#[derive(Default)]
struct InfoReport(String);

impl InfoReport {
    fn begin_section(&mut self, title: &str) -> &mut Self {
        let separator = if self.0.is_empty() { "" } else { "\r\n" };
        self.0.extend([separator, "# ", title, "\r\n"]);
        self
    }

    fn add_field(&mut self, name: impl Display, value: impl Display) -> &mut Self {
        self.0 += &format!("{name}:{value}\r\n");
        self
    }
}

pub async fn info(context: &mut ClientContext<'_>, call: Call<'_>) -> HandlerResult {
    let has_argument = |name: &str| call.iter().any(|arg| arg.is_keyword(name));
    let (includes_all, includes_defaults) = (
        has_argument("all") || has_argument("everything"),
        call.is_empty() || has_argument("default"),
    );
    let is_requested = |title: &str| {
        includes_all || has_argument(title) || (includes_defaults && title != "Commandstats")
    };
    let mut report = InfoReport::default();
    for (title, write_section) in SECTIONS {
        if is_requested(title) {
            write_section(context, report.begin_section(title));
        }
    }
    if is_requested("Keyspace") {
        write_keyspace_section(&context.server.router, &mut report).await;
    }
    context.output.write_verbatim(&report.0);
    Ok(())
}

fn write_server_section(context: &ClientContext<'_>, report: &mut InfoReport) {
    let uptime_s = context.server.started_at.elapsed().as_secs();
    report
        .add_field("redis_version", REDIS_VERSION)
        .add_field("braid_version", env!("CARGO_PKG_VERSION"))
        .add_field("redis_mode", "standalone")
        .add_field("os", format_args!("{} {}", std::env::consts::OS, std::env::consts::ARCH))
        .add_field("arch_bits", usize::BITS)
        .add_field("process_id", std::process::id())
        .add_field("tcp_port", context.handle.local_address.port())
        .add_field("server_time_usec", get_unix_time().as_micros())
        .add_field("uptime_in_seconds", uptime_s)
        .add_field("uptime_in_days", uptime_s / 86_400);
}

fn write_clients_section(context: &ClientContext<'_>, report: &mut InfoReport) {
    let (feed_count, feed_reader_count) = context.server.router.count_feeds_and_readers();
    let (blocked_count, blocking_key_count) =
        context.server.router.count_blocked_clients_and_keys();
    report
        .add_field("connected_clients", context.server.clients.list_open().len())
        .add_field("maxclients", context.server.options.max_connections)
        .add_field("braid_feeds", feed_count)
        .add_field("braid_feed_readers", feed_reader_count)
        .add_field("blocked_clients", blocked_count)
        .add_field("total_blocking_keys", blocking_key_count)
        .add_field(
            "total_blocking_keys_on_nokey",
            context.server.router.count_keys_with_group_waiters(),
        );
}

fn write_memory_section(_: &ClientContext<'_>, report: &mut InfoReport) {
    if let Some(bytes) = read_resident_bytes() {
        report.add_field("used_memory", bytes).add_field("used_memory_rss", bytes);
    }
    report.add_field("maxmemory", 0).add_field("maxmemory_policy", "noeviction");
}

/// Test fixtures poll these fields until background saves finish. Braid never starts one.
fn write_persistence_section(_: &ClientContext<'_>, report: &mut InfoReport) {
    report
        .add_field("loading", 0)
        .add_field("rdb_bgsave_in_progress", 0)
        .add_field("aof_enabled", 1)
        .add_field("aof_rewrite_in_progress", 0)
        .add_field("aof_rewrite_scheduled", 0);
}

/// Returns the process's resident set size, or `None` on platforms other than Linux.
pub fn read_resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(line.strip_suffix("kB")?.trim().parse::<u64>().ok()? << 10)
}

fn write_stats_section(context: &ClientContext<'_>, report: &mut InfoReport) {
    let (stats, topic_counts) = (&context.server.stats, context.server.pubsub.count_local_topics());
    let call_count: u64 = stats.commands.iter().map(|command| command.call_count.get()).sum();
    report
        .add_field("total_connections_received", stats.accepted_connection_count.get())
        .add_field("total_commands_processed", call_count)
        .add_field("rejected_connections", stats.rejected_connection_count.get())
        .add_field("pubsub_channels", topic_counts[&TopicKind::Channel])
        .add_field("pubsub_patterns", topic_counts[&TopicKind::Pattern])
        .add_field("pubsubshard_channels", topic_counts[&TopicKind::ShardChannel])
        .add_field("total_error_replies", stats.get_error_counts().values().sum::<u64>());
}

fn write_command_stats_section(context: &ClientContext<'_>, report: &mut InfoReport) {
    for stats in &context.server.stats.commands {
        let (call_count, rejected_count, failed_count) =
            (stats.call_count.get(), stats.rejected_count.get(), stats.failed_count.get());
        if call_count + rejected_count > 0 {
            let usec = stats.time_ns.get() / 1000;
            let usec_per_call = usec as f64 / call_count.max(1) as f64;
            report.add_field(
                format_args!("cmdstat_{}", stats.name),
                format_args!(
                    "calls={call_count},usec={usec},usec_per_call={usec_per_call:.2},\
                     rejected_calls={rejected_count},failed_calls={failed_count}"
                ),
            );
        }
    }
}

fn write_error_stats_section(context: &ClientContext<'_>, report: &mut InfoReport) {
    for (code, count) in context.server.stats.get_error_counts() {
        report.add_field(format_args!("errorstat_{code}"), format_args!("count={count}"));
    }
}

/// Omits the section if a home shard is unavailable, because an empty section means no keys.
async fn write_keyspace_section(router: &Router, report: &mut InfoReport) {
    // Use a separate router client, because the timeout may cancel the request.
    let mut client = router.create_client();
    let query =
        tokio::time::timeout(KEYSPACE_TIMEOUT, run_command(&mut client, Command::Databases));
    let Ok(Ok(Reply::Databases(databases))) = query.await else { return };
    report.begin_section("Keyspace");
    for (db, database) in databases.iter().enumerate().filter(|(_, database)| database.keys > 0) {
        let (keys, expires, ttl) = (database.keys, database.expires, database.average_ttl_ms());
        report.add_field(
            format_args!("db{db}"),
            format_args!("keys={keys},expires={expires},avg_ttl={ttl},subexpiry=0"),
        );
    }
}
