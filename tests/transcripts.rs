//! Replays transcripts recorded from Redis 8.8, and checks that Braid returns the same replies.

use std::path::{Path, PathBuf};

use braid_lab::replay_file;

use crate::fixture;

/// Replays the `time-*` transcripts if `is_timed`, and otherwise the rest. The `time-*` transcripts
/// mostly sleep, so they run on a separate cluster.
async fn replay_transcripts(node_count: u16, args: &[&str], is_timed: bool) {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/transcripts");
    let files = std::fs::read_dir(directory).unwrap().map(Result::unwrap);
    let files =
        files.filter(|file| file.file_name().to_string_lossy().starts_with("time-") == is_timed);
    let mut files: Vec<PathBuf> = files.map(|file| file.path()).collect();
    files.sort();
    assert!(!files.is_empty(), "no transcript files were found");

    let (cluster, mut failures) = (fixture::start_cluster(node_count, args).await, Vec::new());
    for file in files {
        failures.extend(replay_file(&cluster, &file).await.err().map(|error| format!("{error:#}")));
    }
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

#[tokio::test]
async fn single_node_matches_redis_transcripts() {
    replay_transcripts(1, &[], false).await;
}

#[tokio::test]
async fn cluster_with_eight_partitions_matches_redis_transcripts() {
    replay_transcripts(3, &["--partitions", "8"], false).await;
}

#[tokio::test]
async fn cluster_matches_time_dependent_redis_transcripts() {
    replay_transcripts(3, &["--partitions", "3"], true).await;
}
