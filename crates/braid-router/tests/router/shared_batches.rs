use std::time::Duration;

use braid_protocol::command::Transfer;
use braid_protocol::{Command, Key};
use braid_router::{Client, Request};
use braid_state_machine::{COMPACTION_DELAY, GARBAGE_GRACE_PERIOD};
use tokio::time::sleep;

use crate::mock_cluster::MockCluster;
use crate::requests::*;

const PIPELINE_COUNT: usize = 50;
const COLLECTION_DELAY: Duration = Duration::from_secs(8);

/// Appends one entry to each of 20 streams with the same home shard, in each of several pipelines.
async fn write_interleaved_streams(client: &mut Client) -> Vec<Key> {
    let keys: Vec<Key> = (0..20).map(|index| Key::new(0, format!("{{tag}}{index}"))).collect();
    for number in 0..PIPELINE_COUNT {
        let appends = keys.iter().map(|key| build_append(key, [format_value(key, number)]));
        assert!(client.run_pipeline(appends.collect()).await.iter().all(Result::is_ok));
    }
    keys
}

fn format_value(key: &Key, number: usize) -> String {
    format!("{}:{number}", key.name.escape_ascii())
}

async fn assert_values(client: &mut Client, key: &Key, written_key: &Key) {
    let expected = (0..PIPELINE_COUNT).map(|number| format_value(written_key, number));
    assert_eq!(read_all_values(client, key).await, Vec::from_iter(expected));
}

#[tokio::test(start_paused = true)]
async fn surviving_stream_is_compacted_and_shared_batches_are_freed() {
    let cluster = MockCluster::new(3, 0);
    let mut client = cluster.start_router().create_client();
    let keys = write_interleaved_streams(&mut client).await;
    assert_eq!(cluster.state.lock().batches.len(), PIPELINE_COUNT);
    for key in &keys {
        assert_values(&mut client, key, key).await;
    }
    run_request(&mut client, Request::Command(Command::Delete(keys[1..].to_vec()))).await.unwrap();

    cluster.state.lock().fault_rate = 0.3;
    sleep(COMPACTION_DELAY + COLLECTION_DELAY).await;
    cluster.state.lock().fault_rate = 0.0;
    sleep(GARBAGE_GRACE_PERIOD + COLLECTION_DELAY).await;
    let batch_sizes =
        Vec::from_iter(cluster.state.lock().batches.values().map(|it| it.entry_count()));
    assert_eq!(batch_sizes, [PIPELINE_COUNT as u32]);
    assert_values(&mut client, &keys[0], &keys[0]).await;

    let idle_log_entry_count = cluster.count_log_entries();
    sleep(3 * COMPACTION_DELAY).await;
    assert_eq!(
        cluster.count_log_entries(),
        idle_log_entry_count,
        "an idle cluster wrote to its log"
    );
}

#[tokio::test(start_paused = true)]
async fn renamed_and_copied_streams_release_shared_batches() {
    let cluster = MockCluster::new(3, 0);
    let mut client = cluster.start_router().create_client();
    let keys = write_interleaved_streams(&mut client).await;
    let mut destinations = vec![Key::new(0, "{tag}copy"), Key::new(0, "{tag}renamed")];
    destinations.extend((0..3).map(|shard| cluster.find_key_in_shard(shard)));
    for (index, (from, to)) in keys.iter().zip(&destinations).enumerate() {
        let transfer = Box::new(Transfer { from: from.clone(), to: to.clone(), replace: true });
        let command =
            if index % 2 == 0 { Command::Copy(transfer) } else { Command::Rename(transfer) };
        run_request(&mut client, Request::Command(command)).await.unwrap();
    }
    run_request(&mut client, Request::Command(Command::Delete(keys.clone()))).await.unwrap();

    sleep(COMPACTION_DELAY + GARBAGE_GRACE_PERIOD + COLLECTION_DELAY).await;
    assert_eq!(cluster.state.lock().batches.len(), destinations.len());
    for (from, to) in keys.iter().zip(&destinations) {
        assert_values(&mut client, to, from).await;
    }
}
