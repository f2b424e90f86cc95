//! The help text of every metric, from all crates.

use metrics::{describe_counter, describe_gauge, describe_histogram};

const COUNTERS: &[(&str, &str)] = &[
    ("braid_appended_entries_total", "Entries appended by this node's clients."),
    (
        "braid_disk_damage_reports_total",
        "Times that damaged data was detected by a read, a scrub or startup.",
    ),
    ("braid_elections_won_total", "Times that this node became the leader of a Raft group."),
    ("braid_failed_requests_total", "Requests failed by an outage, a full disk or a lock."),
    ("braid_log_written_bytes_total", "Bytes written to this node's log."),
    (
        "braid_replica_comparisons_total",
        "Replica comparisons that this node completed as a shard's leader.",
    ),
    ("braid_replica_digest_mismatches_total", "Ranges of a shard in which its replicas differed."),
    ("braid_resp_commands_total", "Redis commands executed."),
    ("braid_resp_errors_total", "Error replies to Redis clients, by error code."),
    ("braid_resp_refused_connections_total", "Redis clients rejected at the connection limit."),
    ("braid_scrub_passes_total", "Passes that the scrubber has completed over all stored data."),
    ("braid_scrub_read_bytes_total", "Bytes that the scrubber has read from the disk."),
    ("braid_stream_added_entries_total", "Total entries added to the stream."),
];

const GAUGES: &[(&str, &str)] = &[
    ("braid_connections", "Connected clients, over every protocol."),
    ("braid_connections_limit", "The maximum number of connected clients."),
    ("braid_disk_damaged", "1 while this node has damaged data that is not repaired."),
    ("braid_disk_full", "1 while this node's disk is considered full."),
    ("braid_disk_slow", "1 while this node's disk is too slow for it to be a Raft leader."),
    ("braid_disk_room_bytes", "Bytes available before this node's disk is considered full."),
    ("braid_disk_used_bytes", "The size of this node's data."),
    ("braid_group_consumers", "The number of consumers in the group."),
    ("braid_group_lag_entries", "Entries in the stream not yet delivered to the group."),
    ("braid_group_pending_entries", "Entries delivered to the group and not acknowledged."),
    ("braid_info", "Always 1. The node label is 0 on an edge."),
    ("braid_inventory_failed", "1 if streams or groups are missing because a home shard failed."),
    (
        "braid_inventory_limit_hit",
        "1 if streams or groups are missing because of the listing limit.",
    ),
    ("braid_inventory_unfinished_lags", "Groups whose lag is a lower bound, still being counted."),
    ("braid_node_reachable", "1 if the labeled node is reachable from this node."),
    ("braid_rebalance_steps", "Steps remaining until the placement is balanced."),
    ("braid_replica_lag_entries", "How many Raft log entries a replica is behind its leader."),
    ("braid_shard_leader", "The node that leads the shard, or 0 if there is none."),
    ("braid_shard_term", "The shard's Raft term."),
    ("braid_stream_bytes", "The size of the stream's entries, in one replica."),
    ("braid_stream_entries", "The stream's length."),
    ("process_resident_memory_bytes", "Resident memory."),
    ("process_start_time_seconds", "When the process started, in Unix time."),
];

const HISTOGRAMS: &[(&str, &str)] = &[
    ("braid_log_sync_duration_seconds", "The time to write and fsync one group commit."),
    ("braid_wave_duration_seconds", "The time that the router takes to run one pipeline."),
];

pub fn describe_metrics() {
    COUNTERS.iter().for_each(|&(name, help)| describe_counter!(name, help));
    GAUGES.iter().for_each(|&(name, help)| describe_gauge!(name, help));
    HISTOGRAMS.iter().for_each(|&(name, help)| describe_histogram!(name, help));
}
